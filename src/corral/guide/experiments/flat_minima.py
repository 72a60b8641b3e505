"""Section 7.5: among equally good solutions, weight noise moves to the least sensitive."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import (
    BLUE,
    ORANGE,
    contours,
    grid_points,
    mark_point,
    theory_and_measurement,
    theory_legend,
)
from corral.guide.experiments.fitting import SETTLED, copies, fresh_seed, margin, weight_path
from corral.guide.experiments.problems import exact

START = 3.0
NOISE = 0.3
RUNS = 32
STEPS = 1200


def run(figure: Figure) -> Iterator[Comparison]:
    recipe = corral.WeightNoise([0.0] + [NOISE] * RUNS)
    objective = corral.Objective(copies(_two_weights, 1 + RUNS), recipe, "mse", seed=fresh_seed())
    path = weight_path(objective, exact([[1.0]]), exact([1.0]), steps=STEPS, lr=0.02)
    sharp, ends = path[-1, 0], path[-STEPS // 4 :, 1:].mean(0)
    flat, balanced = ends.mean(0), (1 - NOISE**2) ** 0.5

    left, right = figure.subplots(1, 2)
    points = grid_points((0, 3.4), (0, 2.4))
    contours(left, points, (points.prod(-1) - 1).abs(), exact([0.2, 0.5, 0.8, 1.5, 2.5, 4]))
    along = torch.linspace(1 / 2.4, 3.4, 100)
    left.plot(along, 1 / along, "k--", lw=1, label="zero loss: ab = 1")
    left.plot(*path[:, 1:].mean(1).T, color=BLUE, lw=2, label="training with weight noise")
    mark_point(left, sharp, "without noise: stays at the start", "s", ORANGE)
    mark_point(left, exact([balanced, balanced]), "predicted end")
    left.set(xlabel="a", ylabel="b", title="Noise moves the weights to where the valley is widest")
    left.legend(loc="upper right", frameon=True)

    yield close("still", START, sharp[0], SETTLED)
    for name, values in zip("ab", ends.T, strict=True):
        # Steps of finite size add a jitter of their own, which moves the mean by under 2%.
        yield close(name, balanced, values.mean(), margin(values) + 0.02 * balanced)
    deviations = torch.linspace(0, NOISE, 7).double()
    for name, weights, colour in (("sharp", sharp, ORANGE), ("flat", flat, BLUE)):
        losses = _losses_when_shaken(weights, deviations)
        predicted = (weights.prod() - 1) ** 2 + deviations**2 * weights.square().sum() + deviations**4
        theory_and_measurement(right, deviations, predicted, losses.mean(1), colour, f"{name} minimum")
        yield close(name, predicted[-1], losses[-1].mean(), margin(losses[-1]), sigma=NOISE)
    right.set(
        xlabel="noise σ on the weights", ylabel="mean loss", title="There, an error in a weight costs less"
    )
    theory_legend(right)


def _two_weights() -> nn.Module:
    """ŷ = a·b·x, at a perfect but lopsided fit to y = x."""
    layers = [nn.Linear(1, 1, bias=False) for _ in range(2)]
    nn.init.constant_(layers[0].weight, START)
    nn.init.constant_(layers[1].weight, 1 / START)
    return nn.Sequential(*layers)


def _losses_when_shaken(weights: Tensor, deviations: Tensor) -> Tensor:
    shaken = weights + deviations[:, None, None] * torch.randn(20_000, 2)
    return (shaken.prod(-1) - 1).square()
