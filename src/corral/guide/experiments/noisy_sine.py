"""A few noisy points on a sine curve, and networks that can overfit them."""

import torch
from matplotlib.axes import Axes
from torch import Tensor, nn

ROWS = 20
NOISE = 0.4
X = torch.linspace(-3, 3, ROWS)[:, None]
GRID = torch.linspace(-3, 3, 200)[:, None]


def truth(x: Tensor) -> Tensor:
    return torch.sin(1.5 * x[:, 0])


def noisy_targets(draws: int) -> Tensor:
    return truth(X) + NOISE * torch.randn(draws, ROWS)


def network(width: int) -> nn.Module:
    """Its units start steep and spread over the inputs' range, so that it can fit the noise soon."""
    first = nn.Linear(1, width)
    with torch.no_grad():
        first.weight.fill_(4)
        first.bias.copy_(4 * torch.linspace(-3, 3, width + 2)[1:-1])
    return nn.Sequential(first, nn.Tanh(), nn.Linear(width, 1))


def draw_fits(axes: Axes, curves: Tensor, targets: Tensor, colour: str) -> None:
    axes.plot(GRID, curves.T, color=colour, lw=0.7, alpha=0.5)
    axes.plot(GRID, truth(GRID), "k--", label="truth")
    axes.plot(X, targets, "k.", label="a training set")
    axes.set(xlabel="x", ylim=(-2.3, 2.9))
