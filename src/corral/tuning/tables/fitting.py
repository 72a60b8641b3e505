"""Train a portfolio on a problem, then keep the snapshots that do best together."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from corral.data.limits import check_memory
from corral.training.parallel import Budget, run_side_by_side
from corral.tuning.tables.candidates import SNAPSHOTS, Candidate, Snapshot, start_loop, train_snapshots
from corral.tuning.tables.ensemble import TableEnsemble, Team, network_from
from corral.tuning.tables.pooling import Judge, Score, choose_pool
from corral.tuning.tables.problem import Problem

_TRAINING_SHARE = 0.9  # of a time limit; the rest is for the last snapshots and for selection
_WORKING_COPIES = 6  # weights, gradients, moments, averages and their temporaries


def train_candidates(
    problem: Problem,
    candidates: Sequence[Candidate],
    seed: int,
    budget: Budget,
    workers: int,
    on_step: Callable[[int], None] = lambda count: None,
) -> list[list[Snapshot]]:
    """Each candidate's snapshots; none for those that the budget never reaches.

    Neighbours of one shape train as one population, and populations run side by side.
    ``on_step`` is told how many candidates have taken a step.
    """
    _check_memory(problem, candidates)
    groups = [list(group) for _, group in itertools.groupby(candidates, lambda candidate: candidate.shape)]
    seeds = iter(np.random.SeedSequence(seed).generate_state(len(candidates) * len(problem.splits)).tolist())
    started = itertools.count()

    def train(group: list[Candidate], seeds: list[int]) -> list[list[Snapshot]]:
        position = next(started)
        if budget.spent and position:
            return [[] for _ in group]

        def stop() -> bool:
            on_step(len(group))
            return budget.interrupted

        turns_left = math.ceil((len(groups) - position) / workers)
        loop = start_loop(problem, group, seeds, budget.share(_TRAINING_SHARE / turns_left))
        return train_snapshots(problem, loop, stop)

    jobs = [
        partial(train, group, list(itertools.islice(seeds, len(group) * len(problem.splits))))
        for group in groups
    ]
    return [own for group in run_side_by_side(jobs, workers) for own in group]


def _check_memory(problem: Problem, candidates: Sequence[Candidate]) -> None:
    """Only the widest layers count: the first, which grows with the columns, and the heads."""
    layout = problem.layout
    outputs = sum(len(task.default_opinion()) for task in problem.tasks)
    widths = sum(candidate.architecture.width for candidate in candidates)
    weights = len(problem.splits) * widths * (layout.numbers + layout.flags + outputs)
    check_memory(
        4 * weights * (len(SNAPSHOTS) + _WORKING_COPIES), f"Training on {layout.numbers:,} numbers a row"
    )


def judge_snapshots(problem: Problem, index: int, snapshots: Sequence[Snapshot]) -> Judge:
    """The judge of one target, over the default opinion and then each snapshot's."""
    default = problem.tasks[index].default_opinion().expand(len(problem.judged), -1)
    opinions = [snapshot.opinions.get(str(index), default) for snapshot in snapshots]
    return Judge(problem, index, torch.stack([default, *opinions]))


def select_ensemble(
    problem: Problem, candidates: Sequence[Candidate], trained: Sequence[Sequence[Snapshot]]
) -> tuple[TableEnsemble, list[Score | None]]:
    """The ensemble, and each target's estimated score.

    Any candidates that learn from unlabelled rows come last, and must earn their place together.
    """
    snapshots = [snapshot for own in trained for snapshot in own]
    plain = itertools.takewhile(lambda candidate: not candidate.recipe.reads_unlabelled, candidates)
    first = sum(len(own) for _, own in zip(plain, trained, strict=False))
    groups = [group for group in (snapshots[:first], snapshots[first:]) if group] or [[]]
    pools = [
        choose_pool(*(judge_snapshots(problem, index, group) for group in groups))
        for index in range(len(problem.tasks))
    ]
    shares = [pool.shares[1:] for pool in pools]
    by_candidate = torch.stack(shares).split([len(own) for own in trained], dim=1) if trained else ()
    teams = [
        _team(problem, candidate, own, own_shares)
        for candidate, own, own_shares in zip(candidates, trained, by_candidate, strict=True)
        if own_shares.any()
    ]
    return TableEnsemble(problem.tasks, teams, [pool.sharpness for pool in pools]), [
        pool.score for pool in pools
    ]


def _team(
    problem: Problem, candidate: Candidate, snapshots: Sequence[Snapshot], shares: torch.Tensor
) -> Team:
    used = shares.any(0)
    kept = list(itertools.compress(snapshots, used.tolist()))
    serving = [member for member, split in enumerate(problem.splits) if split.serves]
    state = {name: torch.cat([snapshot.state[name][serving] for snapshot in kept]) for name in kept[0].state}
    return Team(
        candidate.recipe,
        network_from(problem.tasks, problem.layout, candidate.architecture, state),
        shares[:, used].repeat_interleave(len(serving), dim=1) / len(serving),
        tuple(snapshot.step for snapshot in kept),
        snapshots[-1].step,
    )
