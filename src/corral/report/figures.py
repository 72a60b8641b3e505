"""The page's plots, as SVG whose text stays text, so that the browser's fonts draw any script."""

import io
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.backends.backend_svg import FigureCanvasSVG
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from corral.report.contents import Findings, StrengthCurve
from corral.report.wording import number, short_name

_COLOURS = {"plain": "#c2571a", "regularized": "#1f6f8b"}
_GREY = "#66707a"
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "corral",
    "text.parse_math": False,
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "font.family": "sans-serif",
    "font.size": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    **dict.fromkeys(["axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"], _GREY),
}


def learning_curves(findings: Findings) -> str:
    def draw(axes: Axes) -> None:
        for name, curve in findings.curves.items():
            axes.plot(curve.steps, curve.held_out, color=_COLOURS[name], lw=2, label=f"{name}, held out")
            axes.plot(curve.steps, curve.training, "--", color=_COLOURS[name], label=f"{name}, training")
            axes.plot(curve.stop, curve.held_out[curve.steps.index(curve.stop)], "o", color=_COLOURS[name])
        if axes.get_ylim()[1] > 4 * findings.constant_loss > 0:  # a run that blows up would flatten the rest
            axes.set_ylim(0, 4 * findings.constant_loss)
        axes.legend(loc="center left", bbox_to_anchor=(1.02, 0.5))

    return _plot(draw, "step", findings.loss_name, wide=True)


def strength_curve(curve: StrengthCurve, loss_name: str) -> str:
    def draw(axes: Axes) -> None:
        places, (values, lows, highs) = range(len(curve.strengths)), zip(*curve.losses, strict=True)
        axes.vlines(places, lows, highs, color=_COLOURS["regularized"], alpha=0.3, lw=5)
        axes.plot(places, values, "o-", color=_COLOURS["regularized"], markerfacecolor="white")
        chosen = curve.strengths.index(curve.chosen)
        axes.plot(chosen, values[chosen], "o", color=_COLOURS["regularized"])
        axes.set_xticks(places, ["off", *(f"{each:.3g}" for each in curve.strengths[1:])])

    return _plot(draw, f"strength of {short_name(curve.part)}", f"held-out {loss_name}")


def calibration(bins: Mapping[str, Sequence[float]]) -> str:
    def draw(axes: Axes) -> None:
        lowest = min(*bins["confidence"], *bins["accuracy"], 0.9)
        axes.plot([lowest, 1], [lowest, 1], ":", color=_GREY)
        axes.plot(bins["confidence"], bins["accuracy"], "o-", color=_COLOURS["regularized"])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1, decimals=0))

    return _plot(draw, "confidence in the predicted class", "share that was right")


def residuals(points: Mapping[str, Sequence[float]]) -> str:
    def draw(axes: Axes) -> None:
        axes.axhline(0, ls=":", color=_GREY)
        axes.plot(points["predicted"], points["residual"], ".", color=_COLOURS["regularized"], alpha=0.4)

    return _plot(draw, "predicted", "actual − predicted", wide=True)


def _plot(draw: Callable[[Axes], None], x_label: str, y_label: str, wide: bool = False) -> str:
    """Margins are fixed, since fitting them would draw everything twice."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # from the font that only measures the text
        figure = Figure((8.2 if wide else 4.0, 2.7))
        axes = figure.add_axes((0.1, 0.18, 0.64, 0.78) if wide else (0.2, 0.18, 0.76, 0.78))
        axes.set(xlabel=x_label, ylabel=y_label)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
            axis.set_major_formatter(_tick)
        draw(axes)
        text = io.StringIO()
        # The canvas is asked directly, as savefig would lay the figure out in a pass of its own.
        FigureCanvasSVG(figure).print_svg(text, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return "<svg" + text.getvalue().partition("<svg")[2]


def _tick(value: float, position: float) -> str:
    return number(value) if abs(value) >= 1000 else f"{value:.4g}".replace("-", "−")
