"""Section 7.11: averaging removes the part of the error that the members do not share."""

from collections.abc import Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, below, close
from corral.guide.drawing import BLUE, GREEN, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments import noisy_sine
from corral.guide.experiments.fitting import copies, fresh_seed, margin, predict, zero_linear
from corral.guide.experiments.problems import exact, white_rows

MEMBERS, ROWS, FEATURES, PROBLEMS = 16, 40, 30, 100


def run(figure: Figure) -> Iterator[Comparison]:
    left, right = figure.subplots(1, 2)
    yield from _correlated_members(left)
    yield from _bootstrap_samples(right)


def _correlated_members(axes: Axes) -> Iterator[Comparison]:
    """The truth is zero, so whatever a regression learns from its noisy targets is error."""
    x, correlations = white_rows(ROWS, FEATURES), exact([0, 0.25, 0.5, 0.75, 1])
    shape, shared = (ROWS, len(correlations), PROBLEMS), correlations[:, None]
    noise = shared.sqrt() * torch.randn(shape) + (1 - shared).sqrt() * torch.randn(MEMBERS, *shape)
    outputs = len(correlations) * PROBLEMS
    population = copies(lambda: zero_linear(FEATURES, outputs), MEMBERS)
    corral.train(
        population,
        (x.repeat(MEMBERS, 1), noise.view(-1, outputs)),
        rows=list(torch.arange(MEMBERS * ROWS).view(MEMBERS, ROWS)),
        loss="mse",
        optimizer=torch.optim.SGD,
        lr=outputs / 2,  # the inverse of the curvature, so that one step is enough
        epochs=1,
        batch_size=ROWS,
    )
    errors = predict(population, x).view(noise.shape)
    for size, colour in ((1, GREY), (2, ORANGE), (4, GREEN), (MEMBERS, BLUE)):
        relative = errors[:size].mean(0).square().mean(0) / (FEATURES / ROWS)
        predicted = correlations + (1 - correlations) / size
        theory_and_measurement(axes, correlations, predicted, relative.mean(1), colour, f"k = {size}")
    for index in (0, 2, 4):
        own, rho = relative[index], float(correlations[index])
        yield close("average", predicted[index], own.mean(), margin(own), members=MEMBERS, rho=rho)
    axes.set(xlabel="correlation ρ of the members' errors", ylabel="error, relative to one member's")
    axes.set(title="Averaging k members leaves ρ + (1 − ρ)/k")
    theory_legend(axes, "lower right")


def _bootstrap_samples(axes: Axes) -> Iterator[Comparison]:
    x, grid, (y,) = noisy_sine.X, noisy_sine.GRID, noisy_sine.noisy_targets(1)
    samples = torch.randint(len(x), (MEMBERS, len(x)))
    population = corral.Stack([noisy_sine.network(64) for _ in samples])
    corral.train(population, (x, y), rows=list(samples), loss="mse", epochs=400, lr=0.02, seed=fresh_seed())
    curves = predict(population, grid)[..., 0]

    noisy_sine.draw_fits(axes, curves, y, ORANGE)
    axes.plot(grid, curves.mean(0), color=BLUE, lw=2.5, label="mean of the members")
    axes.set(title="Bagging: each thin curve saw one resample")
    axes.legend(loc="upper center", ncols=3)

    distinct = exact([len(sample.unique()) / len(x) for sample in samples])
    yield close("distinct", 1 - (1 - 1 / len(x)) ** len(x), distinct.mean(), margin(distinct))
    errors = curves - noisy_sine.truth(grid)
    yield below("bagged", errors.square().mean(), errors.mean(0).square().mean())
