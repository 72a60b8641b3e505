"""Averaging the weights along the path of training. Read them with ``objective.averaged()``."""

import math

from torch import Tensor

from corral.core import Average


class EMA(Average):
    """An exponential moving average whose strength is the decay per step, such as 0.99.

    It is normalised as Adam's moments are, so the initial weights have no share in it.
    """

    allowed = "[0, 1)"

    def share(self, strength: Tensor, steps: int | Tensor) -> Tensor:
        return (1 - strength) / (1 - strength**steps)


class SWA(Average):
    """The plain mean of the weights after each step, once the first ``strength`` steps have passed.

    Izmailov et al., "Averaging weights leads to wider optima and better generalization", 2018.
    """

    off = math.inf
    allowed = "[0, inf]"

    def share(self, strength: Tensor, steps: int | Tensor) -> Tensor:
        return 1 / (steps - strength).clamp_min(1)
