"""Averaging the weights along the path of training. Read them with ``objective.averaged()``."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from corral.core import Average

_WARMUP_POWER = 8


@dataclass(frozen=True)
class EMA(Average):
    """An exponential moving average whose strength is the decay per step, such as 0.99.

    The initial weights have no share in it.

    Args:
        warmup: Keep the average within about the last tenth of the steps so far, so that in a short run
            it is not held back by the poor weights of the first steps. If false, the decay is constant.

    Shamir and Zhang, "Stochastic gradient descent for non-smooth optimization", 2013.
    """

    warmup: bool = field(default=True, kw_only=True)

    allowed = "[0, 1)"

    def check(self) -> None:
        super().check()
        self.require_choice("warmup", (True, False))

    def share(self, strength: Tensor, steps: int | Tensor) -> Tensor:
        if self.warmup:
            return (1 - strength).clamp_min((_WARMUP_POWER + 1) / (_WARMUP_POWER + steps))
        return (1 - strength) / (1 - strength**steps)  # normalised as Adam's moments are


class SWA(Average):
    """The plain mean of the weights after each step, once the first ``strength`` steps have passed.

    Izmailov et al., "Averaging weights leads to wider optima and better generalization", 2018.
    """

    off = math.inf
    allowed = "[0, inf]"

    def share(self, strength: Tensor, steps: int | Tensor) -> Tensor:
        return 1 / (steps - strength).clamp_min(1)
