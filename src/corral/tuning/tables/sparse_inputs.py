"""Which inputs a small network keeps under the strongest L1 penalty that costs it nothing measurable."""

from dataclasses import replace

import numpy as np
from torch import nn

from corral.core import Recipe
from corral.regularizers import L1, WeightDecay
from corral.training.parallel import run_side_by_side
from corral.tuning.scoring import standard_error
from corral.tuning.tables.arms import Bench

_STRENGTHS = (0.0005, 0.002, 0.006, 0.02)
_WIDTH, _MOST_STEPS = 32, 200


def sparse_inputs(bench: Bench) -> tuple[L1, np.ndarray]:
    """The penalty, and the size of each input's scale under it: numbers, then flags."""
    # Lookups and waves would read past the scales, and without decay the next layer would undo them.
    architecture = replace(
        bench.candidate.architecture, width=_WIDTH, depth=2, step_functions=0, level_size=0, waves=0
    )
    candidate = replace(
        bench.candidate, architecture=architecture, steps=min(bench.candidate.steps, _MOST_STEPS)
    )
    bench = replace(
        bench, problem=replace(bench.problem, splits=bench.problem.splits[:1]), candidate=candidate
    )
    penalties = [L1(strength, on="input_scale") for strength in _STRENGTHS]
    loop = bench.start([Recipe(penalty, WeightDecay(0.3, on=nn.Linear)) for penalty in penalties])
    run_side_by_side([loop.advance], workers=1)
    scored = [
        bench.losses(index, each, bench.held) for index, each in bench.opinions(loop, bench.held).items()
    ]
    losses = sum((each[:, 0] * weights for each, weights in scored), np.zeros(1))
    excess, alike = losses - losses[losses.mean(1).argmin()], np.ones(len(bench.held))
    chosen = max(
        (k for k, each in enumerate(excess) if each.mean() <= standard_error(each, alike)), default=0
    )
    sizes = loop.objective.model.get_parameter("input_scale")[chosen].detach().abs()
    return penalties[chosen], sizes.nan_to_num().cpu().numpy()
