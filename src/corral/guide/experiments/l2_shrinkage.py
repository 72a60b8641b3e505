"""Section 7.1.1: L2 shrinks each eigen-direction by λ / (λ + α)."""

from collections.abc import Iterator

from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import BLUE, ORANGE, PURPLE, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, linear_path
from corral.guide.experiments.problems import strengths_between, valley


def run(figure: Figure) -> Iterator[Comparison]:
    problem, strengths = valley(), strengths_between(0.02, 20, 13)
    weights = linear_path(corral.L2(strengths.tolist()), problem.data(), len(strengths), steps=600, lr=0.08)[
        -1
    ]
    predicted, measured = problem.ridge_shares(strengths), problem.shares(weights)

    left, right = figure.subplots(1, 2)
    problem.draw(left)
    left.plot(*weights.T, "o-", color=PURPLE, label="optimum as α grows")
    left.set(title="The weights first give way along the valley")
    left.legend(loc="upper right", frameon=True)
    for direction, (name, colour) in enumerate((("steep", BLUE), ("flat", ORANGE))):
        curvature = float(problem.curvatures[direction])
        label = f"{name} direction, λ = {curvature:g}"
        theory_and_measurement(
            right, strengths, predicted[:, direction], measured[:, direction], colour, label
        )
        for member in (4, 8):
            pair = predicted[member, direction], measured[member, direction]
            yield close(name, *pair, SETTLED, curvature=curvature, alpha=float(strengths[member]))
    right.set(xscale="log", xlabel="α", ylabel="share kept", title="Each direction keeps λ / (λ + α)")
    theory_legend(right)
