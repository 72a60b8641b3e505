"""Which inputs a small network keeps under the strongest L1 penalty that costs it nothing measurable."""

from dataclasses import replace

import numpy as np
from torch import nn

from corral.core import Recipe
from corral.regularizers import L1, WeightDecay
from corral.report.ablation import Ablation
from corral.validation.estimates import standard_error

_STRENGTHS = (0.0005, 0.002, 0.006, 0.02)
_WIDTH = 32
_MOST_STEPS = 200


def sparse_inputs(ablation: Ablation) -> tuple[L1, np.ndarray]:
    """For a table: the penalty, and the size of each input's scale under it, numbers first and then flags."""
    config, (split, *_) = ablation.config, ablation.splits
    # Lookups and waves would read past the scales, and without decay the next layer would undo them.
    small = replace(
        config.settings.architecture, width=_WIDTH, depth=2, step_functions=0, level_size=0, waves=0
    )
    config = replace(
        config, steps=min(config.steps, _MOST_STEPS), settings=replace(config.settings, architecture=small)
    )
    penalties = [L1(strength, on="input_scale") for strength in _STRENGTHS]
    recipes = [Recipe(penalty, WeightDecay(0.3, on=nn.Linear)) for penalty in penalties]
    trials = replace(ablation, config=config, splits=[split]).trials(recipes)
    ends = [
        each.snapshots[-1]
        for each in ablation.runner.run([replace(each, keep_states="all") for each in trials])
    ]

    def weighted_losses(outputs: object) -> np.ndarray:
        scored = (reader.losses(outputs, split.validation) for reader in ablation.readers)
        return np.sum([losses[len(losses) // 2] * weights for losses, weights in scored], 0)

    losses = np.array([weighted_losses(each.validation.outputs) for each in ends])
    excess, alike = losses - losses[losses.mean(1).argmin()], np.ones(len(split.validation))
    chosen = max(
        (k for k, each in enumerate(excess) if each.mean() <= standard_error(each, alike)), default=0
    )
    return penalties[chosen], (ends[chosen].state or {})["input_scale"][0].abs().nan_to_num().numpy()
