"""The one training loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from corral.core import Objective
from corral.training.batches import Examples

RateSchedule = Callable[[float], float]
"""From progress in [0, 1] to a factor on the learning rate."""


def constant_rate(progress: float) -> float:
    return 1.0


def flat_then_linear(progress: float, warmup: float = 0.02, decay: float = 0.5) -> float:
    """A short rise, a plateau, then a straight line to zero over the last ``decay`` of the run."""
    return min(0.1 + progress / warmup, 1.0, (1 - progress) / decay)


class Loop:
    """Trains a model or a population a stretch at a time, so that callers can evaluate in between.

    Progress is the share of ``steps`` done, or of ``seconds`` spent if that is larger: under a time
    limit the learning rate still runs its whole course.

    Args:
        optimizer: A ``torch.optim`` optimizer attached to the objective, or a ``MemberOptimizer``.
    """

    def __init__(
        self,
        objective: Objective,
        optimizer: Any,
        batches: Iterator[Examples],
        steps: int,
        *,
        schedule: RateSchedule = constant_rate,
        seconds: float | None = None,
        bfloat16: bool = False,
        unlabelled: Iterator[Examples] | None = None,
    ) -> None:
        self.objective, self.optimizer, self.batches, self.unlabelled = (
            objective,
            optimizer,
            batches,
            unlabelled,
        )
        self.steps, self.schedule, self.seconds, self.bfloat16 = steps, schedule, seconds, bfloat16
        self.step = 0
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._device_type = next(objective.parameters()).device.type
        self._started = time.monotonic()

    @property
    def progress(self) -> float:
        if self.seconds is None or not self.step:
            return self.step / self.steps
        return min(
            max(self.step / self.steps, (time.monotonic() - self._started) / max(self.seconds, 1e-9)), 1.0
        )

    def advance(self, until: float = 1.0, stop: Callable[[], bool] = bool) -> Tensor | None:
        """Train until progress reaches ``until`` or ``stop()`` is true, which is asked before each step.

        Returns the mean data loss of the stretch, if it had a step.
        """
        first, losses = self.step, None
        while (progress := self.progress) < until and not stop():
            self._train_step(self.schedule(progress))
            losses = self.objective.data_loss if losses is None else losses + self.objective.data_loss
        return None if losses is None else losses / (self.step - first)

    @torch.enable_grad()
    def _train_step(self, rate_factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * rate_factor
        x, y, weight = next(self.batches)
        unlabelled = None if self.unlabelled is None else next(self.unlabelled).x
        self.optimizer.zero_grad()
        if self.bfloat16:
            with torch.autocast(self._device_type, torch.bfloat16):
                loss = self.objective(x, y, unlabelled=unlabelled, weight=weight)
        else:
            loss = self.objective(x, y, unlabelled=unlabelled, weight=weight)
        loss.backward()
        self.optimizer.step()
        self.step += 1
