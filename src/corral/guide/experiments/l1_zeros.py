"""Section 7.1.2: L1 takes weights to exactly zero, and L2 does not."""

from collections.abc import Iterator

import torch
from matplotlib.figure import Figure

import corral
from corral.guide.comparisons import Comparison, close
from corral.guide.drawing import COLOURS, GREY, theory_and_measurement, theory_legend
from corral.guide.experiments.fitting import SETTLED, linear_path
from corral.guide.experiments.problems import Quadratic

SHOWN = 5


def run(figure: Figure) -> Iterator[Comparison]:
    problem = Quadratic.along_axes([1.0, 1.0, 1.0, 1.0], [1.4, 0.8, 0.3, -0.45])
    strengths = torch.linspace(0, 1.5, 16).double()
    lasso, ridge = (
        linear_path(penalty(strengths.tolist()), problem.data(), len(strengths), steps=60, lr=0.3)[-1]
        for penalty in (corral.L1, corral.L2)
    )
    thresholds = strengths[:, None] / problem.curvatures
    predicted = problem.optimum.sign() * (problem.optimum.abs() - thresholds).clamp_min(0)

    left, right = figure.subplots(1, 2, sharey=True)
    for axes, theory, measured in ((left, predicted, lasso), (right, problem.ridge(strengths), ridge)):
        axes.axhline(0, color=GREY, lw=0.8)
        for index, colour in enumerate(COLOURS):
            label = f"weight {index + 1}"
            theory_and_measurement(axes, strengths, theory[:, index], measured[:, index], colour, label)
    left.set(xlabel="α", ylabel="weight", title="L1 subtracts: weights reach zero and stay")
    right.set(xlabel="α", title="L2 divides: weights never reach zero")
    theory_legend(left)

    alpha = float(strengths[SHOWN])
    for index, before in enumerate(problem.optimum.tolist()):
        yield close(
            "weight", predicted[SHOWN, index] + 0, lasso[SHOWN, index], SETTLED, before=before, alpha=alpha
        )
    yield close("l1_zeros", (predicted[SHOWN] == 0).sum(), (lasso[SHOWN] == 0).sum(), 0, alpha=alpha)
    yield close("l2_zeros", 0, (ridge[SHOWN] == 0).sum(), 0, alpha=alpha)
