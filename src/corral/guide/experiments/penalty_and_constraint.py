"""Section 7.2: a penalty and a constraint meet at one point, and differ everywhere else."""

from collections.abc import Iterator

from matplotlib.figure import Figure
from matplotlib.patches import Circle

import corral
from corral.guide.comparisons import Comparison, above, close
from corral.guide.drawing import BLUE, GREEN, GREY, ORANGE
from corral.guide.experiments.fitting import (
    SETTLED,
    copies,
    each_member,
    linear_path,
    weight_path,
    zero_linear,
)
from corral.guide.experiments.problems import exact, valley

STRENGTH = 0.5
LOOSE_RADIUS = 3.0
UNSTABLE_RATE = 1.2


def run(figure: Figure) -> Iterator[Comparison]:
    problem = valley()
    meeting = problem.ridge(exact(STRENGTH))
    radius = float(meeting.norm())
    parts = [corral.L2(STRENGTH), corral.NormBall(radius), corral.NormBall(LOOSE_RADIUS)]
    recipe = each_member([*parts, corral.NormBudget(radius**2 / 2, rate=0.02)])
    objective = corral.Objective(copies(lambda: zero_linear(2), 4), recipe, "mse")
    path = weight_path(objective, *problem.data(), steps=700, lr=0.08)
    unstable = linear_path(each_member(parts[:2]), problem.data(), 2, steps=20, lr=UNSTABLE_RATE).norm(dim=2)

    left, right = figure.subplots(1, 2)
    problem.draw(left)
    left.add_patch(Circle((0, 0), radius, color=BLUE, alpha=0.12))
    left.plot(*path[:, 0].T, color=ORANGE, lw=2, label="penalty")
    left.plot(*path[:, 1].T, "--", color=BLUE, lw=2, label="constraint: stay in the disc")
    left.plot(*meeting, "o", color=GREEN, markersize=8, label="predicted meeting point")
    left.set(title="Two routes to one point")
    left.legend(loc="upper right", frameon=True)
    right.plot(range(1, 21), unstable[1:, 0], "o-", color=ORANGE, label="penalty")
    right.plot(range(1, 21), unstable[1:, 1], "o-", color=BLUE, label="constraint")
    right.axhline(radius, color=GREY, ls=":")
    right.set(yscale="log", xlabel="step", ylabel="‖w‖", title="With too high a learning rate")
    right.set_xticks(range(0, 21, 5))
    right.legend()

    penalised, constrained, loose, _ = path[-1]
    yield close("radius", radius, penalised.norm(), SETTLED, alpha=STRENGTH)
    for index in range(2):
        yield close("weight", meeting[index], constrained[index], SETTLED, index=index + 1)
    yield close("multiplier", STRENGTH, objective.state["NormBudget"].get_buffer("multiplier")[3], SETTLED)
    yield close("loose", problem.optimum.norm(), loose.norm(), SETTLED, radius=LOOSE_RADIUS)
    yield above("exploded", radius, unstable[-1, 0])
    yield close("held", radius, unstable[-1, 1], SETTLED)
