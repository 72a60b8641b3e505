"""Section 7.1: the best strength of a penalty, and the harm in penalising the bias."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, copies, margin, zero_linear
from corral.guide.experiments.problems import strengths_between, white_rows

ROWS = 40
FEATURES = 30
PROBLEMS = 200
SPREAD = 0.2
OFFSET = 3.0


def run(figure: Figure) -> Iterator[Comparison]:
    x = white_rows(ROWS, FEATURES)
    truth = SPREAD * torch.randn(PROBLEMS, FEATURES).double()
    y = x @ truth.T + OFFSET + torch.randn(ROWS, PROBLEMS)
    best = 2 / (ROWS * SPREAD**2)
    strengths = strengths_between(best / 64, best * 16, 11)
    count, off = len(strengths), [0.0] * len(strengths)

    # Each output is a problem of its own. The loss is their mean, so strength and rate are rescaled.
    scaled = (strengths / PROBLEMS).tolist()
    recipe = corral.Recipe(corral.L2(scaled * 2), corral.L2(off + scaled, on="*bias"))
    population = copies(lambda: zero_linear(FEATURES, PROBLEMS, bias=True), 2 * count)
    lr = PROBLEMS / (2 + float(strengths[-1]))
    corral.train(population, (x, y), recipe=recipe, loss="mse", optimizer=torch.optim.SGD, lr=lr, epochs=120)
    weights, biases = (parameter.detach() for parameter in population.parameters())

    errors = 1 + (weights - truth).square().sum(2) + (biases - OFFSET).square()
    training = (x @ weights.mT + biases[:, None] - y).square().mean((1, 2))
    kept = 2 / (2 + strengths)
    predicted = 1 + 1 / ROWS + FEATURES * ((1 - kept).square() * SPREAD**2 + kept.square() / ROWS)

    left, right = figure.subplots(1, 2)
    theory_and_measurement(left, strengths, predicted, errors[:count].mean(1), BLUE, "test error")
    left.plot(strengths, training[:count], "o", color=GREY, label="training error")
    left.axvline(best, ls=":", color="black", label="predicted best α")
    left.set(xscale="log", xlabel="α", title="Training error only rises; test error has a minimum")
    theory_legend(left)
    free, shrunk = biases.mean(1).split(count)
    theory_and_measurement(right, strengths, y.mean().expand(count), free, BLUE, "bias left alone")
    theory_and_measurement(right, strengths, y.mean() * kept, shrunk, ORANGE, "bias penalised too")
    right.set(xscale="log", xlabel="α", ylabel="learned bias", title="Penalising the bias only underfits")
    theory_legend(right)

    chosen = int(errors[:count].mean(1).argmin())
    yield close("best", best, strengths[chosen], best / 4)
    for member in (0, chosen, count - 1):
        own = errors[member]
        yield close("error", predicted[member], own.mean(), margin(own), alpha=float(strengths[member]))
    yield close("free_bias", y.mean(), free[chosen], SETTLED)
    yield close("shrunk_bias", y.mean() * kept[chosen], shrunk[chosen], SETTLED)
