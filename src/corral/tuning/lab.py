"""Training many networks on one model and data set: stacked where that pays, and side by side."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import nn

from corral.core import Recipe
from corral.core.modes import evaluating
from corral.core.network import Network, call
from corral.core.randomness import seeded, seeded_alone
from corral.core.trees import Tree, map_tensors, select, tensors
from corral.errors import CorralError
from corral.models import Stack
from corral.training.batches import Examples, for_members
from corral.training.budget import Budget
from corral.training.cluster import Shared
from corral.training.loop import Loop, RateSchedule, flat_then_linear
from corral.training.parallel import spread
from corral.training.setup import MakeOptimizer, Setup
from corral.tuning.material import Fold, Material
from corral.tuning.scoring import DIVERGED, SHARPNESS, Outcome, row_losses
from corral.tuning.traits import Traits, find_traits, to_channels_last

Metric = Callable[[Tree, Tree], Any]
"""``metric(output, y)`` over many rows at once. Lower is better."""

_LARGEST_STACK = 8
_MOST_CHECKPOINTS = 8


@dataclass(frozen=True)
class Job:
    """One network to train, from new weights or from those of ``start``."""

    recipe: Recipe
    lr: float
    fold: Fold
    seed: int
    keep_states: bool = False
    keep_outputs: bool = False
    start: dict[str, Any] | None = None


@dataclass(frozen=True)
class Lab:
    """What all the networks of a search share. See ``search`` for the fields."""

    make_model: Callable[[], nn.Module]
    material: Material
    loss: Any
    batch_size: int
    workers: int
    optimizer: MakeOptimizer | None = None
    metric: Metric | None = None
    unlabelled: Material | None = None
    schedule: RateSchedule = flat_then_linear
    on_step: Callable[[], None] = lambda: None

    def example(self) -> Examples:
        return self.material.batches(self.material.spread(self.batch_size), self.batch_size)[0]

    @cached_property
    def traits(self) -> Traits:
        with seeded(0, self.material.device):
            return find_traits(self.build(0), self.example, self.loss)

    @cached_property
    def _shared(self) -> Shared["Lab"]:
        return Shared(self)

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets no progress bar."""
        return {name: value for name, value in vars(self).items() if name != "_shared"} | {"on_step": bool}

    @property
    def stack_size(self) -> int:
        """A stack needs rows picked for each member, and an optimizer with a rate for each."""
        possible = self.traits.stacks and self.material.tensors is not None and self.optimizer is None
        return min(_LARGEST_STACK, self.traits.at_once) if possible else 1

    def build(self, seed: int) -> nn.Module:
        """A new model on the data's device."""
        with seeded_alone(seed, self.material.device):
            model = self.make_model()
            if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
                raise CorralError(f"make_model must return an nn.Module with parameters, but gave {model!r}.")
            model.to(self.material.device)
            if any(map(nn.parameter.is_lazy, model.parameters())):
                with evaluating(model):
                    call(model, self.example().x)
        return model if model.training else model.train()

    def waves(self, count: int, budget: Budget, stack: bool = True) -> int:
        """How many runs follow each other when ``count`` networks are trained."""
        size = self.stack_size if stack else 1
        return math.ceil(math.ceil(count / size) / self.lanes(budget, size))

    def lanes(self, budget: Budget, stack_size: int) -> int:
        """How many runs go on at once. Sharing the default generator would make results vary."""
        repeatable_only_alone = self.traits.draws_globally and budget.deadline is None
        return 1 if repeatable_only_alone else max(min(self.workers, self.traits.at_once // stack_size), 1)

    def run(
        self,
        jobs: Sequence[Job],
        steps: int,
        budget: Budget,
        *,
        seconds: float | None = None,
        stack: bool = True,
        checkpoints: int | None = None,
        on_finish: Callable[[Job, Outcome], None] = lambda job, outcome: None,
    ) -> list[Outcome]:
        """Train every job for ``steps``, or faster through its schedule if that would exceed ``seconds``.

        Jobs that are stacked share their held-out rows. After Ctrl-C, an outcome may have no checkpoint.
        """
        size = self.stack_size if stack else 1
        groups = [jobs[start : start + size] for start in range(0, len(jobs), size)]
        lanes = self.lanes(budget, size)
        if checkpoints is None:  # as many as cost a twentieth of the training
            affordable = steps * self.batch_size * 0.15 // max(jobs[0].fold.judged_rows, 1)
            checkpoints = int(min(max(affordable, 1), _MOST_CHECKPOINTS))
        marks = [(index / checkpoints) ** 1.5 for index in range(1, checkpoints + 1)]
        each = None if seconds is None else seconds / self.waves(len(jobs), budget, stack)

        def finished(index: int, outcomes: list[Outcome]) -> None:
            for job, outcome in zip(groups[index], outcomes, strict=True):
                on_finish(job, outcome)

        # Splitting an operation changes its rounding, so only a timed search shares out idle cores.
        threads = torch.get_num_threads() if self.traits.draws_globally else 1
        if budget.deadline is not None:
            threads = max(self.workers // min(lanes, len(groups)), 1)
        train = partial(Lab._train_seeded, steps=steps, seconds=each, marks=marks, budget=budget)
        done = spread(
            [partial(train, jobs=group) for group in groups], self._shared, lanes, threads, finished
        )
        return [outcome for outcomes in done for outcome in outcomes]

    def start(self, jobs: Sequence[Job], steps: int, seconds: float | None = None) -> Loop:
        """A loop over one job's model, or over a stack for several."""
        seeds, first = [job.seed for job in jobs], jobs[0]
        setup = Setup(
            first.recipe, self.loss, self.optimizer, first.lr, self.schedule, self.batch_size, seeds
        )
        setup = replace(setup, bfloat16=self.traits.bfloat16)
        if len(jobs) > 1:
            model: nn.Module = Stack([self.build(seed) for seed in seeds])
            setup = replace(setup, recipe=Recipe.stack([job.recipe for job in jobs]), lr=[j.lr for j in jobs])
        else:
            model = self.build(first.seed)
            if first.start is not None:
                model.load_state_dict(first.start)
            model = to_channels_last(model) if self.traits.channels_last else model
        if self.unlabelled is not None and any(reads_unlabelled(part) for job in jobs for part in job.recipe):
            rows = torch.arange(self.unlabelled.rows)
            setup = replace(setup, unlabelled=self.unlabelled.data(rows, self.batch_size, first.seed))
        source = setup.source(model, self.material.data(first.fold.train, self.batch_size, first.seed))
        own_rows = None if source.held is None else [job.fold.train for job in jobs]
        return setup.start(model, source, steps, rows=own_rows, seconds=seconds)

    def _train_seeded(self, jobs: Sequence[Job], budget: Budget, **course: Any) -> list[Outcome]:
        """To repeat, a model that draws from the default generator must have it to itself."""
        seeding = seeded_alone if budget.deadline is None else seeded
        with seeding(jobs[0].seed, self.material.device) if self.traits.draws_globally else nullcontext():
            return self._train(jobs, budget=budget, **course)

    def _train(
        self, jobs: Sequence[Job], steps: int, seconds: float | None, marks: Sequence[float], budget: Budget
    ) -> list[Outcome]:
        outcomes = [Outcome(SHARPNESS if self.traits.logit_layer is not None else (1.0,)) for _ in jobs]
        if budget.interrupted:
            return outcomes

        def stop() -> bool:
            self.on_step()
            return budget.interrupted

        loop, judging = self.start(jobs, steps, seconds), 0.0
        opened = time.monotonic()
        loop.advance(stop=lambda: loop.step > 0)  # the first step sets much up, so it counts only if alone
        started = time.monotonic()
        for mark in marks:
            # Jobs are compared checkpoint by checkpoint, so only Ctrl-C leaves one out.
            if loop.advance(mark, stop) is None and budget.interrupted:
                break
            paused = time.monotonic()
            with loop.objective.averaged() as model, evaluating(model), torch.no_grad():
                self._judge(loop, jobs, outcomes)
            judging += time.monotonic() - paused
        step = (time.monotonic() - started - judging) / (loop.step - 1) if loop.step > 1 else started - opened
        for outcome in outcomes:
            outcome.pace = step, judging / len(marks)
        loop.objective.remove()
        return outcomes

    def _judge(self, loop: Loop, jobs: Sequence[Job], outcomes: Sequence[Outcome]) -> None:
        """Add a checkpoint to each outcome."""
        model, fold = loop.objective.model, jobs[0].fold
        keep = self.metric is not None or any(job.keep_outputs for job in jobs)
        if fold.held:
            held, weights, held_outputs = _evaluate(loop, fold.held, outcomes[0].sharpness, keep)
            seen, seen_weights, seen_outputs = _evaluate(loop, fold.seen, outcomes[0].sharpness, keep)
        for member, (job, outcome) in enumerate(zip(jobs, outcomes, strict=True)):
            outcome.steps.append(loop.step)
            if fold.held:
                outcome.held.append(held[member])
                outcome.seen.append(seen[member])
                outcome.weights, outcome.seen_weights = weights, seen_weights
                outputs = select(held_outputs, member), select(seen_outputs, member)
                if self.metric is not None:
                    on_held, on_seen = map(partial(_measure, self.metric), outputs, (fold.held, fold.seen))
                    outcome.metrics.append((on_held, on_seen))
                if job.keep_outputs:
                    outcome.outputs.append(outputs)
            latest = len(outcome.steps) - 1
            if job.keep_states or (fold.held and outcome.choice()[0] == latest):
                state = (model.member(member) if isinstance(model, Stack) else model).state_dict()
                state = map_tensors(lambda values: values.to("cpu", copy=True), state)
                outcome.states = (outcome.states if job.keep_states else {}) | {latest: state}


def reads_unlabelled(part: object) -> bool:
    return getattr(part, "reads_unlabelled", False)


def concatenated(batches: Sequence[Tree]) -> Tree:
    """Batches of one form as one."""
    columns = zip(*map(tensors, batches), strict=True)
    return map_tensors(lambda _: torch.cat(next(columns)), batches[0])


def _evaluate(
    loop: Loop, batches: Sequence[Examples], sharpness: Sequence[float], keep: bool
) -> tuple[np.ndarray, np.ndarray, list[Tree]]:
    """Losses ``[K, sharpness, rows]``, the rows' weights and, to ``keep``, each batch's output."""
    network, scored, outputs = Network(loop.objective.model), [], []
    for batch in batches:
        output = network(for_members(batch.x, network.members))
        scored.append(row_losses(loop.objective.criterion, output, batch, sharpness))
        outputs += [output] * keep
    losses, weights = (np.concatenate(each, -1) for each in zip(*scored, strict=True))
    if not weights.any():
        raise CorralError("Each fold needs a row with a target, but one has none. Drop the unlabelled rows.")
    return losses, weights, outputs


def _measure(metric: Metric, outputs: Sequence[Tree], batches: Sequence[Examples]) -> float:
    output = concatenated(outputs)
    if not all(values.isfinite().all() for values in tensors(output)):
        return DIVERGED
    value = float(metric(output, concatenated([batch.y for batch in batches])))
    return value if math.isfinite(value) else DIVERGED
