"""What happens around an optimizer step: updates, projections, state and the average."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from corral.core.averaging import RunningMean
from corral.core.bound import BoundRegularizer
from corral.core.plan import Plan
from corral.core.regularizer import Kind
from corral.core.selectors import WeightSite
from corral.core.sharding import is_sharded, local_shard
from corral.core.steps import Step, StepSource
from corral.core.weights import ComputedSite, read_weight, write_weight
from corral.errors import CorralWarning


class Stepper:
    """Counts steps, and runs the parts that act at each.

    Several optimizers make one step between them. It ends when all have stepped, or at the next
    call if some sit it out.
    """

    def __init__(self, plan: Plan, average: RunningMean | None) -> None:
        self.plan, self.average = plan, average
        self.steps = self.calls = self.calls_since_step = 0
        self.stepped: list[int] = []
        self.saw_eval_call = False  # one with gradients, since the last step
        updates = plan.parts[Kind.UPDATE]
        self._early = [bound for bound in updates if bound.part.before_step]
        self._late = [bound for bound in updates if not bound.part.before_step]
        self._idle = list(updates)
        self._projections = plan.parts[Kind.PROJECTION]
        self._stateful = [bound for bound in plan.parts[Kind.LOSS_TERM] if bound.state is not None]

    def before(self, source: StepSource) -> None:
        if self._early:
            _update(self._early, source)

    def after(self, source: StepSource, optimizers: int) -> None:
        if self._late:
            _update(self._late, source)
        if self._projections:
            _project(self._projections)
        if self._idle:
            self._idle = [b for b in self._idle if not any(source.moves(s.parameter) for s in b.weight_sites)]
        self.stepped.append(id(source))
        self.saw_eval_call = False
        if len(self.stepped) >= optimizers:
            self.end_step()

    def end_step(self) -> None:
        self.steps, self.calls_since_step = self.steps + 1, 0
        self.stepped.clear()
        while self._idle:
            warnings.warn(
                f"{self._idle.pop().part!r} did nothing at the first step: no attached optimizer moved "
                f"any of its weights. Attach the one that does, or choose others with on=.",
                CorralWarning,
                stacklevel=2,
            )
        if self._stateful or self.average is not None:
            self._advance()

    @torch.no_grad()
    def _advance(self) -> None:
        for bound in self._stateful:
            bound.part.advance(bound.state, bound.weights(), bound.strength)
        if self.average is not None:
            (bound,) = self.plan.parts[Kind.AVERAGE]
            self.average.blend(bound.part.share(bound.strength, self.steps))


@torch.no_grad()
def _project(parts: list[BoundRegularizer]) -> None:
    for bound in parts:
        for site in bound.weight_sites:
            _change(bound, site, partial(bound.part.project, strength=bound.strength, site=site))


@torch.no_grad()
def _update(parts: list[BoundRegularizer], source: StepSource) -> None:
    for bound in parts:
        by_shard = bound.part.elementwise and bound.state is None
        for site in bound.weight_sites:
            if not source.moves(parameter := site.parameter):
                continue
            update = partial(bound.part.update, strength=bound.strength, step=Step(site, source))
            if by_shard and is_sharded(parameter) and not isinstance(site, ComputedSite):
                shard = site.with_members(local_shard(parameter))
                shard.copy_(update(shard))
            else:
                _change(bound, site, update)


def _change(bound: BoundRegularizer, site: WeightSite, change: Callable[[Tensor], Tensor]) -> None:
    weight = read_weight(site)
    write_weight(site, bound.part.change_weight(change, weight, site, bound.state), weight)
