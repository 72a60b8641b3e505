"""Section 7: a small network, a large one and a large regularized one, on many draws of the data."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure
from torch import Tensor

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import BLUE, GREEN, GREY, ORANGE
from corral.guide.experiments.fitting import fresh_seed, margin, predict
from corral.guide.experiments.noisy_sine import GRID, NOISE, ROWS, X, draw_fits, network, noisy_targets, truth

DRAWS = 16
STRENGTH = 0.004
NAMES = ("small", "large", "large with L2")


def run(figure: Figure) -> Iterator[Comparison]:
    targets = noisy_targets(DRAWS)
    small = _fit(targets, width=1, strengths=[0.0])
    fits = torch.cat([small, _fit(targets, width=64, strengths=[0.0, STRENGTH])])
    bias = (fits.mean(1) - truth(GRID)).square().mean(1)
    variance = fits.var(1, correction=0).mean(1)
    errors = (fits - truth(GRID) - NOISE * torch.randn_like(fits)).square().flatten(1)

    *panels, bars = figure.subplots(1, 4)
    for axes, name, curves, colour in zip(panels, NAMES, fits, (GREEN, ORANGE, BLUE), strict=True):
        draw_fits(axes, curves, targets[0], colour)
        axes.set(title=name)
    panels[0].legend(loc="upper left")
    bars.bar(NAMES, NOISE**2, color=GREY, label="noise")
    bars.bar(NAMES, bias.numpy(), bottom=NOISE**2, color=GREEN, label="bias²")
    bars.bar(NAMES, variance.numpy(), bottom=NOISE**2 + bias.numpy(), color=ORANGE, label="variance")
    bars.set(title="test error")
    bars.legend()

    for name, member in (("small", 0), ("large", 1), ("regularized", 2)):
        parts = bias[member] + variance[member] + NOISE**2
        yield close(name, parts, errors[member].mean(), margin(errors[member]))
    yield above("bias", bias[2], bias[0])
    yield above("variance", variance[2], variance[1])


def _fit(targets: Tensor, width: int, strengths: list[float]) -> Tensor:
    """``[strengths, draws, grid]``: the curve that each strength learns from each draw of the targets."""
    population = corral.Stack([network(width)] * (len(strengths) * DRAWS))  # only the data differs
    corral.train(
        population,
        (X.repeat(DRAWS, 1), targets.flatten()),
        rows=list(torch.arange(DRAWS * ROWS).view(DRAWS, ROWS)) * len(strengths),
        recipe=corral.L2([strength for strength in strengths for _ in range(DRAWS)]),
        loss="mse",
        epochs=600 // DRAWS,
        batch_size=ROWS,
        lr=0.05,
        schedule=corral.flat_then_linear,
        seed=fresh_seed(),
    )
    return predict(population, GRID).view(len(strengths), DRAWS, -1)
