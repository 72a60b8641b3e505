"""How much each of several tasks counts (section 7.7)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import torch
from torch import Tensor

from corral.core import LossTerm, State, View, WeightSite
from corral.core.regularizer import Strength
from corral.errors import CorralError

_LEAST_FRACTION_OF_PEAK = 0.01  # or a task that has been memorised would take all the weight


@dataclass(frozen=True)
class TaskWeights(LossTerm):
    """Trains on Σₜ λₜ·Lₜ in place of the plain sum. The strength, from 0 to 1, moves each λₜ from 1.

    A learned weight is 1/σₜ², scaled so that the learned weights have a mean of 1. The variance that
    minimises Lₜ/σₜ² + log σₜ² is the task's loss itself, so σₜ² is a running mean of that loss: it
    needs no learning rate and cannot be decayed. ``objective.state["TaskWeights"]`` holds ``variances``
    and ``weights``, each ``[members, learned tasks]``.

    Args:
        fixed: A weight by task. Tasks that are neither fixed nor learned keep a weight of 1.
        learned: The tasks whose weights are learned: all of them, if ``fixed`` is not given either.
        decay: The running mean's decay per call.

    Kendall et al., "Multi-task learning using uncertainty to weigh losses", 2018.

    Example:
        >>> corral.TaskWeights(fixed={"price": 0.1})
        corral.TaskWeights(1.0, fixed={'price': 0.1})
    """

    strength: Strength = 1.0
    fixed: Mapping[str, float] | None = field(default=None, kw_only=True)
    learned: Sequence[str] = field(default=(), kw_only=True)
    decay: float = field(default=0.98, kw_only=True)

    allowed = "[0, 1]"
    rank = 5

    def __post_init__(self) -> None:
        if isinstance(self.strength, Mapping):
            raise CorralError(
                f"The first argument is the strength. Write TaskWeights(fixed={self.strength})."
            )
        super().__post_init__()

    def check(self) -> None:
        self.require_within("decay", "[0, 1)")
        if self.fixed is not None and not (
            isinstance(self.fixed, Mapping)
            and all(isinstance(weight, Real) and 0 <= weight < math.inf for weight in self.fixed.values())
        ):
            raise CorralError(f"fixed must be a dict of finite weights of 0 or more, but got {self.fixed!r}.")
        if not isinstance(self.learned, tuple) or set(self.learned) & set(self.fixed or ()):
            raise CorralError(
                f"learned must be a tuple of tasks that are not fixed, but got {self.learned!r}."
            )

    @property
    def replaces(self) -> float:
        return 1.0

    def for_tasks(self, tasks: Sequence[str]) -> Self:
        part = self if self.fixed or self.learned else replace(self, learned=tuple(tasks))
        if unknown := [task for task in (*(part.fixed or ()), *part.learned) if task not in tasks]:
            raise CorralError(
                f"{self!r} names {unknown}, but the tasks are {list(tasks)}. Choose from those."
            )
        if len(part.learned) == 1:
            raise CorralError(
                f"{self!r} balances two or more tasks against each other, but has only one. "
                f"Give a dict of losses, or leave it out."
            )
        return part

    def initial_state(self, weights: dict[WeightSite, Tensor], members: int) -> State | None:
        if not self.learned:
            return None
        zeros = torch.zeros(members, len(self.learned))
        return State(variances=zeros.clone(), peaks=zeros.clone(), seen=zeros.clone(), weights=zeros + 1)

    def term(self, view: View, strength: Tensor) -> Tensor:
        weights: dict[str, Any] = dict(self.fixed or {})
        if self.learned:
            losses = torch.stack([view.task_losses[task].detach() for task in self.learned], 1)
            weights |= zip(self.learned, self._learn(view.state, losses).unbind(1), strict=True)
        factors = {task: 1 - strength + strength * weights.get(task, 1) for task in view.task_losses}
        return torch.stack([factors[task] * loss for task, loss in view.task_losses.items()]).sum(0)

    def _learn(self, state: Any, losses: Tensor) -> Tensor:
        """A task with no label in the batch has a loss of exactly 0, which says nothing of its variance."""
        counted = (losses > 0) & losses.isfinite()
        state.seen += counted
        share = counted * (1 - self.decay) / (1 - self.decay ** state.seen.clamp_min(1))
        state.variances.lerp_(losses.where(counted, 0).to(share.dtype), share)
        state.peaks.clamp_(min=state.variances)
        known = state.seen > 0
        precisions = (
            state.variances.maximum(_LEAST_FRACTION_OF_PEAK * state.peaks).reciprocal().where(known, 0)
        )
        weights = (precisions * known.sum(1, keepdim=True) / precisions.sum(1, keepdim=True)).where(known, 1)
        state.weights.copy_(weights)
        return weights
