"""Section 7.11: averaging removes the part of the error that the members do not share."""

from collections.abc import Iterable, Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor, nn

import corral
from corral.guide.comparisons import Comparison, below, close
from corral.guide.drawing import BLUE, GREEN, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import copies, fresh_seed, margin, predict, zero_linear
from corral.guide.experiments.noisy_sine import GRID, X, draw_fits, network, noisy_targets, truth
from corral.guide.experiments.problems import exact, white_rows

MEMBERS = 16
ROWS = 40
FEATURES = 30
PROBLEMS = 100
ROUNDS = 24


def run(figure: Figure) -> Iterator[Comparison]:
    figure.set_figwidth(12)
    left, middle, right = figure.subplots(1, 3)
    yield from _correlated_members(left)
    (targets,) = noisy_targets(1)
    yield from _bagging(middle, targets)
    yield from _boosting(right, targets)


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
    axes.set(title="A mean of k leaves ρ + (1 − ρ)/k")
    theory_legend(axes, "lower right")


def _bagging(axes: Axes, y: Tensor) -> Iterator[Comparison]:
    bagged = corral.bag(
        lambda: network(64), (X, y), members=MEMBERS, loss="mse", epochs=400, lr=0.02, seed=fresh_seed()
    )
    curves, mean = _curves(bagged.members, GRID), _curves([bagged], GRID)[0]
    _draw(axes, curves, mean, y, "Bagging: flexible members, averaged")

    distinct = exact([len(sample.unique()) / len(X) for sample in bagged.samples])
    yield close("distinct", 1 - (1 - 1 / len(X)) ** len(X), distinct.mean(), margin(distinct))
    yield below("bagged", (curves - truth(GRID)).square().mean(), (mean - truth(GRID)).square().mean())


def _boosting(axes: Axes, y: Tensor) -> Iterator[Comparison]:
    boosted = corral.boost(
        _one_step, (X, y), rounds=ROUNDS, loss="mse", epochs=60, lr=0.05, seed=fresh_seed()
    )
    _draw(
        axes,
        _curves(boosted.members, GRID),
        _curves([boosted], GRID)[0],
        y,
        "Boosting: weak members, added up",
    )

    first, whole = _curves([boosted.members[0], boosted], X)
    yield below("boosted", (y.mean() + first - y).square().mean(), (whole - y).square().mean(), rounds=ROUNDS)


def _one_step() -> nn.Module:
    """A network of one hidden unit, which starts at a random place in the inputs' range."""
    model = network(1)
    nn.init.uniform_(model.get_parameter("0.bias"), -10, 10)
    return model


@torch.no_grad()
def _curves(models: Iterable[nn.Module], x: Tensor) -> Tensor:
    return torch.stack([model(x).flatten() for model in models])


def _draw(axes: Axes, members: Tensor, ensemble: Tensor, y: Tensor, title: str) -> None:
    draw_fits(axes, members, y, ORANGE)
    axes.plot(GRID, ensemble, color=BLUE, lw=2.5, label="ensemble")
    axes.set(title=title)
    axes.legend(loc="upper left")
