"""Sharing a portfolio's candidates out over the cores, the time and the memory that there are."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from corral.data.limits import check_memory
from corral.errors import CorralError
from corral.training.budget import Budget
from corral.training.cluster import Shared, remote_backend
from corral.training.parallel import spread
from corral.tuning.tables.candidates import SNAPSHOTS, Candidate, Snapshot, start_loop, train_snapshots
from corral.tuning.tables.problem import Problem

_TRAINING_SHARE = 0.93  # of a time limit; the rest is for the last snapshots and for selection
_WORKING_COPIES = 6  # weights, gradients, moments, averages and their temporaries
_SMALLEST_BATCH = 16


def train_candidates(
    problem: Problem,
    candidates: Sequence[Candidate],
    seed: int,
    budget: Budget,
    workers: int,
    on_steps: Callable[[int], None] = lambda count: None,
) -> list[list[Snapshot]]:
    """Each candidate's snapshots; none for those that the budget never reaches.

    ``on_steps`` is told how many more steps candidates have taken.
    """
    _check_memory(problem, candidates)
    groups, here = _populations(candidates, problem.device), remote_backend() is None
    seeds = iter(np.random.SeedSequence(seed).generate_state(len(candidates) * len(problem.splits)).tolist())
    ends = planned_ends([sum(each.cost(problem) for each in group) for group in groups], workers)
    jobs = [
        _Job(
            group,
            list(itertools.islice(seeds, len(group) * len(problem.splits))),
            budget,
            budget.share(1 - _TRAINING_SHARE * end) or 0.0,
            on_steps if here else None,
            needed=not position,
        )
        for position, (group, end) in enumerate(zip(groups, ends, strict=True))
    ]

    def finished(index: int, _: object) -> None:
        on_steps(0 if here else sum(candidate.steps for candidate in groups[index]))

    return [own for group in spread(jobs, Shared(problem), workers, on_result=finished) for own in group]


def planned_ends(costs: Sequence[float], workers: int) -> list[float]:
    """The share of the time by which each job must end, if each goes to the first worker that is free."""
    loads, placed = [0.0] * workers, []
    for cost in costs:
        worker = loads.index(min(loads))
        loads[worker] += cost
        placed.append((worker, loads[worker]))
    return [load / loads[worker] for worker, load in placed]


def _populations(candidates: Sequence[Candidate], device: torch.device) -> list[list[Candidate]]:
    """One candidate keeps a core busy. An accelerator takes all the neighbours of one shape at once."""
    if device.type == "cpu":
        return [[candidate] for candidate in candidates]
    return [list(group) for _, group in itertools.groupby(candidates, lambda candidate: candidate.shape)]


@dataclass(frozen=True)
class _Job:
    """Trains one population.

    Attributes:
        reserve: The seconds of the budget to leave for later work.
        needed: Take a step even if the time is up, so that there is a model.
    """

    group: Sequence[Candidate]
    seeds: Sequence[int]
    budget: Budget
    reserve: float
    on_steps: Callable[[int], None] | None
    needed: bool

    def __call__(self, problem: Problem) -> list[list[Snapshot]]:
        if self.budget.spent and not self.needed:
            return [[] for _ in self.group]
        try:
            return train_snapshots(
                problem, start_loop(problem, self.group, self.seeds, self._left), self._stop
            )
        except torch.OutOfMemoryError:
            pass  # the error holds the population, so go on only once it is gone
        return [own for job in self._smaller(problem) for own in job(problem)]

    @property
    def _left(self) -> float | None:
        left = self.budget.share(1)
        return None if left is None else max(left - self.reserve, 0.0)

    def _stop(self) -> bool:
        if self.on_steps:
            self.on_steps(len(self.group))
        return self.budget.interrupted

    def _smaller(self, problem: Problem) -> list["_Job"]:
        """The two halves of the group or, for a lone candidate, the same rows in batches half the size."""
        if half := len(self.group) // 2:
            members, reserve = half * len(problem.splits), self.reserve + (self._left or 0.0) / 2
            return [
                replace(self, group=self.group[:half], seeds=self.seeds[:members], reserve=reserve),
                replace(self, group=self.group[half:], seeds=self.seeds[members:]),
            ]
        (lone,) = self.group
        if lone.batch_size <= _SMALLEST_BATCH:
            raise CorralError(
                f"Training needs room for a batch of {lone.batch_size} rows, but {problem.device} ran out of "
                f"memory. Free some, or pass device='cpu'."
            )
        return [replace(self, group=[replace(lone, batch_size=lone.batch_size // 2, steps=lone.steps * 2)])]


def _check_memory(problem: Problem, candidates: Sequence[Candidate]) -> None:
    weights = len(problem.splits) * sum(candidate.weights(problem) for candidate in candidates)
    check_memory(
        4 * weights * (len(SNAPSHOTS) + _WORKING_COPIES),
        f"Training on {problem.layout.numbers:,} numbers a row",
    )
