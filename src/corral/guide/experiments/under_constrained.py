"""Section 7.3: a problem with no best answer, and one with infinitely many."""

import math
from collections.abc import Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.optimize import brentq

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, copies, linear_path, weight_path
from corral.guide.experiments.problems import exact, strengths_between

STRENGTH = 0.01
STEPS = 1000
RATE = 2.0
ROWS = 5
FEATURES = 20


def run(figure: Figure) -> Iterator[Comparison]:
    left, right = figure.subplots(1, 2)
    yield from _separable(left)
    yield from _underdetermined(right)


def _separable(axes: Axes) -> Iterator[Comparison]:
    data = exact([[-1.0], [1.0]]), exact([0.0, 1.0])
    path = linear_path(corral.L2([0.0, STRENGTH]), data, 2, steps=STEPS, lr=RATE, loss="binary_cross_entropy")
    resting = brentq(lambda w: 1 / (1 + math.exp(w)) - STRENGTH * w, 0, 50)
    steps = strengths_between(3, STEPS, 14).round().long()
    theory_and_measurement(axes, steps, (RATE * steps).log(), path[steps, 0, 0], ORANGE, "no penalty: ln(εt)")
    axes.axhline(resting, color=BLUE, lw=1.3)
    axes.plot(steps, path[steps, 1, 0], "o", color=BLUE, label=f"L2, α = {STRENGTH}")
    axes.set(
        xscale="log", xlabel="step t", ylabel="weight", title="Separable classes: the weight never stops"
    )
    theory_legend(axes)

    for step in (STEPS // 10, STEPS):
        growth = math.log(RATE * step)
        yield close("growth", growth, path[step, 0, 0], growth / (RATE * step), step=step)  # the next order
    yield close("resting", resting, path[-1, 1, 0], SETTLED, alpha=STRENGTH)


def _underdetermined(axes: Axes) -> Iterator[Comparison]:
    x, y = torch.randn(ROWS, FEATURES).double(), torch.randn(ROWS).double()
    shortest, strengths = torch.linalg.pinv(x) @ y, strengths_between(0.1, 3, 7)
    population = copies(lambda: torch.nn.Linear(FEATURES, 1, bias=False), len(strengths) + 1)
    objective = corral.Objective(population, corral.L2([*strengths.tolist(), 0.0]), "mse")
    rate = ROWS / (2 * float(torch.linalg.matrix_norm(x, 2)) ** 2) * 1.3
    # Nothing but the penalty acts on what the data cannot see, so the weakest one sets the length.
    path = weight_path(objective, x, y, steps=round(8 / (rate * float(strengths[0]))), lr=rate)
    distances = (path[-1] - shortest).norm(dim=1)
    ridge = torch.linalg.solve(x @ x.T + ROWS / 2 * strengths[:, None, None] * torch.eye(ROWS), y) @ x
    predicted = (ridge - shortest).norm(dim=1)
    unseen = (path[0, -1] - torch.linalg.pinv(x) @ x @ path[0, -1]).norm()

    theory_and_measurement(axes, strengths, predicted, distances[:-1], BLUE, "L2, from a random start")
    axes.axhline(float(distances[-1]), color=GREY, ls="--", label="no penalty, from a random start")
    axes.set(xscale="log", yscale="log", xlabel="α", ylabel="distance from X⁺y")
    axes.set(title="More weights than rows: ridge tends to the pseudoinverse")
    theory_legend(axes, "lower right")

    for member in (6, 3, 0):
        yield close("distance", predicted[member], distances[member], SETTLED, alpha=float(strengths[member]))
    yield close("unseen", unseen, distances[-1], SETTLED)
