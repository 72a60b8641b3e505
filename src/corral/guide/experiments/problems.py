"""Problems whose answers are known in closed form."""

import math
from dataclasses import dataclass

import torch
from matplotlib.axes import Axes
from torch import Tensor

from corral.guide.drawing import contours, grid_points, mark_point


@dataclass(frozen=True)
class Quadratic:
    """The loss ½(w − ŵ)ᵀH(w − ŵ).

    Attributes:
        curvatures: The eigenvalues of H.
        directions: Its eigenvectors, as columns.
        optimum: ŵ.
    """

    curvatures: Tensor
    directions: Tensor
    optimum: Tensor

    @classmethod
    def along_axes(cls, curvatures: list[float], optimum: list[float]) -> "Quadratic":
        return cls(exact(curvatures), torch.eye(len(optimum)).double(), exact(optimum))

    def data(self) -> tuple[Tensor, Tensor]:
        """Rows on which a linear model's mean squared error is this loss."""
        x = (self.directions * (self.curvatures * len(self.optimum) / 2).sqrt()).T
        return x, x @ self.optimum

    def loss(self, weights: Tensor) -> Tensor:
        return ((weights - self.optimum) @ self.directions).square() @ self.curvatures / 2

    def shares(self, weights: Tensor) -> Tensor:
        """How much of the optimum ``weights`` have along each eigen-direction."""
        return (weights @ self.directions) / (self.optimum @ self.directions)

    def ridge_shares(self, strengths: Tensor) -> Tensor:
        return self.curvatures / (self.curvatures + strengths[..., None])

    def ridge(self, strengths: Tensor) -> Tensor:
        """The optimum under L2 of each strength."""
        return (self.ridge_shares(strengths) * (self.optimum @ self.directions)) @ self.directions.T

    def descent_shares(self, steps: Tensor, lr: float) -> Tensor:
        return 1 - (1 - lr * self.curvatures) ** steps[..., None]

    def draw(self, axes: Axes) -> None:
        """Contours of a loss in two weights, around the origin and the optimum."""
        across, up = (-0.5, 2.6), (-0.5, 2.1)
        points = grid_points(across, up)
        contours(axes, points, self.loss(points), torch.linspace(0.15, 2.4, 9).square())
        mark_point(axes, self.optimum, "unregularized optimum")
        axes.plot(0, 0, "+", color="black")
        axes.set(xlabel="weight 1", ylabel="weight 2", xlim=across, ylim=up)


def valley() -> Quadratic:
    """Two weights, with a loss that is ten times steeper across a tilted valley than along it."""
    cos, sin = math.cos(-0.35), math.sin(-0.35)
    return Quadratic(exact([2.0, 0.2]), exact([[-sin, cos], [cos, sin]]), exact([2.1, 0.6]))


def exact(values: object) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def strengths_between(low: float, high: float, count: int) -> Tensor:
    """Evenly spaced on a log scale."""
    return torch.logspace(math.log10(low), math.log10(high), count, dtype=torch.float64)


def white_rows(rows: int, features: int) -> Tensor:
    """Random inputs whose features have exactly mean 0, variance 1 and no correlation."""
    x = torch.randn(rows, features, dtype=torch.float64)
    return torch.linalg.qr(x - x.mean(0)).Q * rows**0.5
