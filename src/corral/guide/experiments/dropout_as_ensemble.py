"""Section 7.12: dropout spreads the weight over redundant features, and one pass averages all masks."""

from collections.abc import Iterator

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import nn

import corral
from corral.guide.comparisons import Comparison, below, close
from corral.guide.drawing import BLUE, GREY, ORANGE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import copies, fresh_seed, margin, weight_path, zero_linear
from corral.guide.experiments.problems import exact, white_rows

CORRELATION = 0.9
SHOWN = 4
DROP = 0.3
MASKS = 200


def run(figure: Figure) -> Iterator[Comparison]:
    left, right = figure.subplots(1, 2)
    yield from _redundant_features(left)
    yield from _weight_scaling(right)


def _on_inputs(layer: nn.Module) -> nn.Module:
    """The identity gives dropout a place in front of the layer."""
    return nn.Sequential(nn.Identity(), layer)


def _redundant_features(axes: Axes) -> Iterator[Comparison]:
    covariance, rates = (
        exact([[1, CORRELATION], [CORRELATION, 1]]),
        exact([0, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6]),
    )
    x = white_rows(256, 2) @ torch.linalg.cholesky(covariance).T
    population = copies(lambda: _on_inputs(zero_linear(2)), len(rates))
    recipe = corral.Dropout(rates.tolist(), on=nn.Identity)
    objective = corral.Objective(population, recipe, "mse", seed=fresh_seed())
    path = weight_path(objective, x, x[:, 0], steps=500, lr=0.2)[200:]
    stretches = path[1:].unflatten(0, (20, -1)).mean(1)  # each long enough to forget the one before
    odds = rates / (1 - rates)
    predicted = torch.linalg.solve(covariance + odds[:, None, None] * torch.eye(2), covariance[0])

    for index, (name, colour) in enumerate((("original", BLUE), ("copy", ORANGE))):
        label = ("the feature that y equals", "a noisy copy of it")[index]
        theory_and_measurement(axes, rates, predicted[:, index], path.mean(0)[:, index], colour, label)
        own = stretches[:, SHOWN, index]
        yield close(name, predicted[SHOWN, index], own.mean(), margin(own), p=float(rates[SHOWN]))
    axes.set(xlabel="drop probability p", ylabel="weight", title="No feature can be relied on alone")
    theory_legend(axes)


def _weight_scaling(axes: Axes) -> Iterator[Comparison]:
    layer, x = nn.Linear(10, 1, bias=False), torch.randn(300, 10)
    nn.init.constant_(layer.weight, 1.0)
    model, recipe = _on_inputs(layer), corral.Dropout(DROP, on=nn.Identity)
    scaled = model(x).detach().sigmoid()
    geometric, arithmetic = (
        corral.monte_carlo(
            model, x, recipe=recipe, loss="binary_cross_entropy", samples=MASKS, mean=mean, seed=fresh_seed()
        ).mean
        for mean in ("geometric", "arithmetic")
    )
    axes.plot([0, 1], [0, 1], color=GREY, lw=1)
    axes.plot(scaled, geometric, ".", color=BLUE, label="geometric mean")
    axes.plot(scaled, arithmetic, ".", color=ORANGE, label="arithmetic mean")
    axes.set(xlabel="probability from one pass without dropout", ylabel=f"mean over {MASKS} masks")
    axes.set(title="One pass gives the ensemble's geometric mean")
    axes.legend()

    confident = scaled[:, 0] > 0.8
    gaps = (geometric - scaled)[confident]
    yield close("geometric", scaled[confident].mean(), geometric[confident].mean(), margin(gaps))
    yield below("arithmetic", scaled[confident].mean() - margin(gaps), arithmetic[confident].mean())
