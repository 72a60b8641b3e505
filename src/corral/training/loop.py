"""The one training loop."""

import inspect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from corral.core import Objective, Population
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.training.batches import Examples
from corral.training.gradients import batch_shares, clip_gradients

RateSchedule = Callable[[float], float]
"""From progress in [0, 1] to a factor on the learning rate."""


def constant_rate(progress: float) -> float:
    return 1.0


def linear_decay(progress: float) -> float:
    """A straight line from the full rate to zero. After a warm-up, it is the usual one for fine-tuning."""
    return 1 - progress


def flat_then_linear(progress: float, warmup: float = 0.02, decay: float = 0.5) -> float:
    """A short rise, a plateau, then a straight line to zero over the last ``decay`` of the run."""
    return min(0.1 + progress / warmup, 1.0, (1 - progress) / decay)


def _never() -> bool:
    return False


class Loop:
    """Trains a model or a population a stretch at a time, so that callers can evaluate in between.

    Progress is the share of ``steps`` done, or of ``seconds`` spent if that is larger: under a time
    limit the learning rate still runs its whole course.

    Args:
        optimizer: A ``torch.optim`` optimizer attached to the objective, or a ``MemberOptimizer``.
        steps: Optimizer steps, each of which takes ``accumulation`` batches.
        warmup: The share of the run over which the rate rises. ``schedule`` runs over the rest.
        max_grad_norm: The bound on the norm of the gradient; of each member's, for a population.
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
        warmup: float = 0.0,
        max_grad_norm: float | None = None,
        accumulation: int = 1,
    ) -> None:
        self._members = objective.model.size if isinstance(objective.model, Population) else None
        if accumulation > 1 and self._members is not None:
            raise CorralError(
                f"accumulation={accumulation} needs a single model, but got a population. "
                f"Raise batch_size instead."
            )
        self.objective, self.optimizer = objective, optimizer
        self.batches, self.unlabelled = batches, unlabelled
        self.steps, self.seconds = steps, seconds
        self.schedule, self.warmup = schedule, warmup
        self.bfloat16, self.max_grad_norm, self.accumulation = bfloat16, max_grad_norm, accumulation
        self.step = 0
        self._data_loss: Any = None
        self._rates = [group.get("lr") for group in optimizer.param_groups]
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        self._device_type = next(objective.parameters()).device.type
        self._started = time.monotonic()

    @property
    def progress(self) -> float:
        if self.seconds is None or not self.step:
            return self.step / self.steps
        time_spent = (time.monotonic() - self._started) / max(self.seconds, 1e-9)
        return min(max(self.step / self.steps, time_spent), 1.0)

    def advance(self, until: float = 1.0, stop: Callable[[], bool] = _never) -> Tensor | None:
        """Train until progress reaches ``until`` or ``stop()`` is true, which is asked before each step.

        Returns the mean data loss of the stretch, if it had a step.
        """
        first, losses = self.step, None
        while (progress := self.progress) < until and not stop():
            self._train_step(self._rate_factor(progress))
            losses = self._data_loss if losses is None else losses + self._data_loss
        return None if losses is None else losses / (self.step - first)

    def _rate_factor(self, progress: float) -> float:
        if progress < self.warmup:  # counted to the end of this step, so that the first one moves too
            return self.schedule(0.0) * min((progress + 1 / self.steps) / self.warmup, 1.0)
        return self.schedule((progress - self.warmup) / (1 - self.warmup))

    def _train_step(self, rate_factor: float) -> None:
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            if rate is not None:  # without one, as in Adafactor, the optimizer follows its own schedule
                group["lr"] = rate * rate_factor
        batches = [next(self.batches) for _ in range(self.accumulation)]
        unlabelled = [None if self.unlabelled is None else next(self.unlabelled).x for _ in batches]
        if self._needs_closure:
            self.optimizer.step(partial(self._differentiate, batches, unlabelled))
        else:
            self._differentiate(batches, unlabelled)
            self.optimizer.step()
        self.step += 1

    @torch.enable_grad()
    def _differentiate(self, batches: Sequence[Examples], unlabelled: Sequence[Tree]) -> Tensor:
        """Set the gradients to those of the batches as one, and return their loss."""
        self.optimizer.zero_grad()
        if len(batches) == 1:
            loss = self._loss(batches[0], unlabelled[0])
            loss.backward()
            self._data_loss = self.objective.data_loss
        else:
            losses, self._data_loss = [], 0.0
            shares = batch_shares(batches, self.objective.criterion)
            for batch, extra, share in zip(batches, unlabelled, shares, strict=True):
                losses.append(share * self._loss(batch, extra))
                losses[-1].backward()
                self._data_loss += share * self.objective.data_loss
            loss = torch.stack(losses).sum()
        if self.max_grad_norm is not None:
            clip_gradients(self.objective.parameters(), self.max_grad_norm, self._members)
        return loss.detach()

    def _loss(self, batch: Examples, unlabelled: Tree) -> Tensor:
        with torch.autocast(self._device_type, torch.bfloat16) if self.bfloat16 else nullcontext():
            return self.objective(batch.x, batch.y, unlabelled=unlabelled, weight=batch.weight)
