"""The look that the figures share. Labels are in English, as matplotlib ships no Chinese font."""

from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from torch import Tensor

BLUE = "#1f6f8b"
ORANGE = "#d1611c"
GREEN = "#3f8f4f"
PURPLE = "#8556a3"
GREY = "#8a939c"
COLOURS = (BLUE, ORANGE, GREEN, PURPLE)
STYLE: dict[str, Any] = {
    "figure.figsize": (10.5, 4.0),
    "figure.constrained_layout.use": True,
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 5,
}


def bands(figure: Figure, heights: tuple[float, ...], inches: float) -> list[SubFigure]:
    """Make the figure this tall, and split it from top to bottom in these proportions."""
    figure.set_figheight(inches)
    grid = figure.add_gridspec(len(heights), height_ratios=heights)
    return [figure.add_subfigure(grid[row]) for row in range(len(heights))]


def theory_and_measurement(
    axes: Axes, x: Tensor, predicted: Tensor, measured: Tensor, colour: str, label: str
) -> None:
    """The theory as a line, and the measurements as dots."""
    axes.plot(x, predicted, color=colour, lw=1.3, alpha=0.8)
    axes.plot(x, measured, "o", color=colour, label=label)


def theory_legend(axes: Axes, place: Any = "best") -> None:
    axes.legend(title="lines: theory; dots: measured", title_fontsize=8.5, loc=place)


def mark_point(axes: Axes, point: Tensor, label: str, marker: str = "*", colour: str = "black") -> None:
    axes.plot(*point, marker, color=colour, markersize=11 if marker == "*" else 7, label=label, zorder=5)


def grid_points(across: tuple[float, float], up: tuple[float, float]) -> Tensor:
    """``[n, n, 2]``: points that cover a rectangle."""
    sides = [torch.linspace(*limits, 120, dtype=torch.float64) for limits in (across, up)]
    return torch.stack(torch.meshgrid(*sides, indexing="xy"), -1)


def contours(axes: Axes, points: Tensor, heights: Tensor, levels: Tensor) -> None:
    axes.contour(*points.unbind(-1), heights, levels=levels, colors=GREY, linewidths=0.6, alpha=0.7)
    axes.set_aspect("equal")


def show_image(axes: Axes, image: Tensor, title: str, limit: float) -> None:
    """White at zero, blue above it and red below."""
    axes.imshow(image.numpy(), cmap="RdBu", vmin=-limit, vmax=limit)
    axes.set(xticks=[], yticks=[])
    axes.set_title(title, fontsize=9.5)
    axes.spines[:].set(visible=True, color=GREY, linewidth=0.5)
