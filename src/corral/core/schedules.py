"""Strengths that change with the optimizer step. Any ``step -> number`` callable works too."""

import math
from dataclasses import dataclass

from corral.core.printing import PrintsAsCode
from corral.errors import CorralError


@dataclass(frozen=True)
class Schedule(PrintsAsCode):
    """Hold ``start`` for ``delay`` steps, move to ``end`` over ``steps`` steps, then stay there."""

    start: float
    end: float
    steps: int
    delay: int = 0

    def __post_init__(self) -> None:
        if not (math.isfinite(self.start) and math.isfinite(self.end) and self.steps > 0 <= self.delay):
            raise CorralError(f"A schedule needs finite ends, steps > 0 and delay >= 0, but got {self!r}.")

    def __call__(self, step: int) -> float:
        progress = min(max((step - self.delay) / self.steps, 0.0), 1.0)
        return self.start + (self.end - self.start) * self.ease(progress)

    def ease(self, progress: float) -> float:
        """The share of the way from ``start`` to ``end`` at ``progress`` in [0, 1]."""
        raise NotImplementedError


class LinearSchedule(Schedule):
    """A straight line: ``Dropout(LinearSchedule(0.0, 0.3, steps=1000))``."""

    def ease(self, progress: float) -> float:
        return progress


class CosineSchedule(Schedule):
    """Half a cosine: ``WeightDecay(CosineSchedule(0.1, 0.0, steps=500, delay=500))``."""

    def ease(self, progress: float) -> float:
        return (1 - math.cos(math.pi * progress)) / 2
