"""The one runner: it shares trials out over stacks, cores or a cluster, the time and the memory."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from corral.core.randomness import seeded, seeded_alone
from corral.data.limits import available_memory
from corral.errors import CorralError
from corral.training.budget import Budget
from corral.training.cluster import Shared, remote_backend
from corral.training.parallel import spread
from corral.trials.course import Course
from corral.trials.journal import Journal
from corral.trials.types import ModelFamily, Trial, TrialConfig, TrialResult

_MEMORY_SHARE = 0.7
_SMALLEST_BATCH = 16


@dataclass(frozen=True)
class TrialRunner:
    """Trains the trials of one family.

    Without a time limit, results depend on neither ``workers`` nor the order in which jobs end.

    Attributes:
        journal: Where finished trials are kept, to resume from after a kill.
        on_steps: Is told how many more steps the trials have taken, all together.
    """

    family: ModelFamily
    workers: int = 1
    budget: Budget = field(default_factory=Budget)
    journal: Journal = field(default_factory=Journal)
    on_steps: Callable[[int], None] = lambda count: None

    def run(
        self,
        trials: Sequence[Trial],
        marks: Sequence[float] = (1.0,),
        *,
        seconds: float | None = None,
        stack: bool = True,
        resume: bool = False,
        on_result: Callable[[int, TrialResult], None] = lambda index, result: None,
    ) -> list[TrialResult]:
        """Train every trial for its steps, or faster through its schedule if all would exceed ``seconds``.

        Args:
            marks: The progress at which to take each snapshot.
            stack: Whether trials may train as one population.
            resume: Take finished trials from the journal, and add the others to it.
            on_result: Is given each trial's index and result, in this process and one at a time.
        """
        results = {index: self.journal.result(trial) for index, trial in enumerate(trials)} if resume else {}
        finished = {index: result for index, result in results.items() if result is not None}
        for index, result in finished.items():
            self.on_steps(result.steps)
            on_result(index, result)
        stacks = self._stacks(trials, [index for index in range(len(trials)) if index not in finished], stack)
        local, reporting = remote_backend() is None, threading.Lock()

        def report(position: int, results: list[TrialResult]) -> None:
            with reporting:
                for index, result in zip(stacks[position], results, strict=True):
                    finished[index] = result
                    if resume and result.snapshots and not self.budget.interrupted:
                        self.journal.add_result(trials[index], result)
                    self.on_steps(0 if local else result.steps)
                    on_result(index, result)

        if stacks:
            groups = [[trials[index] for index in indices] for indices in stacks]
            at_once = min(self._jobs_at_once(group[0].config, len(group)) for group in groups)
            costs = [sum(self.family.cost(trial.config) for trial in group) for group in groups]
            jobs = [
                _Job(
                    group,
                    marks,
                    self.budget,
                    Budget(None if seconds is None else seconds * end),
                    self.on_steps if local else None,
                    required=not position and not finished,
                )
                for position, (group, end) in enumerate(
                    zip(groups, planned_ends(costs, at_once), strict=True)
                )
            ]
            spread(jobs, self._shared, at_once, self._threads(groups, at_once), report)
        return [finished[index] for index in range(len(trials))]

    def stack_size(self, config: TrialConfig) -> int:
        """How many such trials train as one population."""
        return min(self.family.stack_size, self._room_for(config))

    def trials_at_once(self, config: TrialConfig, stack: bool = True) -> int:
        """How many such trials train at the same time, in stacks and side by side."""
        size = self.stack_size(config) if stack else 1
        return size * self._jobs_at_once(config, size)

    def runs_in_turn(self, count: int, config: TrialConfig, stack: bool = True) -> int:
        """How many runs follow each other when ``count`` such trials are trained."""
        return math.ceil(count / self.trials_at_once(config, stack))

    @cached_property
    def _shared(self) -> Shared[ModelFamily]:
        return Shared(self.family)

    @cached_property
    def _free_memory(self) -> int | None:
        device = self.family.device
        return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()

    def _room_for(self, config: TrialConfig) -> int:
        if self._free_memory is None:
            return 2**20
        return max(int(_MEMORY_SHARE * self._free_memory // self.family.memory(config)), 1)

    def _jobs_at_once(self, config: TrialConfig, stack_size: int) -> int:
        if self.family.draws_globally and self.budget.deadline is None:
            return 1  # sharing the default generator would make results vary
        return max(min(self.workers, self._room_for(config) // stack_size), 1)

    def _threads(self, groups: Sequence[Sequence[Trial]], at_once: int) -> int:
        """Splitting an operation changes its rounding, so only a timed run shares out idle cores."""
        if self.budget.deadline is None:
            return torch.get_num_threads() if self.family.draws_globally else 1
        return max(self.workers // min(at_once, len(groups)), 1) if len(groups[0]) == 1 else 1

    def _stacks(self, trials: Sequence[Trial], waiting: Sequence[int], stack: bool) -> list[list[int]]:
        stacks = []
        for _, neighbours in itertools.groupby(waiting, lambda index: self.family.stack_key(trials[index])):
            indices = list(neighbours)
            size = self.stack_size(trials[indices[0]].config) if stack else 1
            stacks += [indices[start : start + size] for start in range(0, len(indices), size)]
        return stacks


def planned_ends(costs: Sequence[float], workers: int) -> list[float]:
    """The share of the time by which each job must end, if each goes to the first worker that is free."""
    loads, placed = [0.0] * workers, []
    for cost in costs:
        worker = loads.index(min(loads))
        loads[worker] += cost
        placed.append((worker, loads[worker]))
    return [load / loads[worker] for worker, load in placed]


@dataclass(frozen=True)
class _Job:
    """Trains one stack.

    Attributes:
        budget: That of the whole call.
        own_time: Runs out when this stack must end.
        required: Take a step even if the time is up, so that there is a model.
    """

    trials: Sequence[Trial]
    marks: Sequence[float]
    budget: Budget
    own_time: Budget
    on_steps: Callable[[int], None] | None
    required: bool

    def __call__(self, family: ModelFamily) -> list[TrialResult]:
        if self.budget.interrupted or (self.budget.spent and not self.required):
            return [TrialResult() for _ in self.trials]
        try:
            return self._train(family)
        except torch.OutOfMemoryError:
            pass  # the error holds the population, so go on only once it is gone
        return [result for job in self._smaller(family.device) for result in job(family)]

    def _train(self, family: ModelFamily) -> list[TrialResult]:
        seeding = seeded_alone if self.budget.deadline is None else seeded
        started = time.monotonic()
        with seeding(self.trials[0].seed, family.device) if family.draws_globally else nullcontext():
            results = family.train(
                self.trials, Course(self.marks, self.own_time.seconds_left(), self.budget, self._count)
            )
        for result in results:
            result.seconds = (time.monotonic() - started) / len(results)
        return results

    def _count(self) -> None:
        if self.on_steps:
            self.on_steps(len(self.trials))

    def _smaller(self, device: torch.device) -> list["_Job"]:
        """The two halves of the stack or, for a lone trial, the same rows in batches half the size."""
        if half := len(self.trials) // 2:
            first = replace(self, trials=self.trials[:half], own_time=Budget(self.own_time.seconds_left(0.5)))
            return [first, replace(self, trials=self.trials[half:])]
        (trial,) = self.trials
        config = trial.config
        if config.batch_size <= _SMALLEST_BATCH:
            raise CorralError(
                f"Training needs room for a batch of {config.batch_size} rows, but {device} ran out of "
                f"memory. Free some, or pass device='cpu'."
            )
        smaller = replace(config, batch_size=config.batch_size // 2, steps=config.steps * 2)
        return [replace(self, trials=[replace(trial, config=smaller)])]
