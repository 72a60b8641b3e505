"""Train a portfolio on a problem, then keep the snapshots that do best together."""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from corral.training.parallel import Budget, run_side_by_side
from corral.tuning.tables.candidates import Candidate, Snapshot, start_loop, train_snapshots
from corral.tuning.tables.ensemble import TableEnsemble, Team, network_from
from corral.tuning.tables.pooling import Judge, Score
from corral.tuning.tables.problem import Problem

_TRAINING_SHARE = 0.9  # of a time limit; the rest is for the last snapshots and for selection


def train_candidates(
    problem: Problem,
    candidates: Sequence[Candidate],
    seed: int,
    budget: Budget,
    workers: int,
    on_step: Callable[[], None] = lambda: None,
) -> list[list[Snapshot]]:
    """Each candidate's snapshots. Those that the budget never reaches have none."""
    members = len(problem.splits)
    seeds = (
        np.random.SeedSequence(seed).generate_state(len(candidates) * members).reshape(-1, members).tolist()
    )
    started = itertools.count()

    def stop() -> bool:
        on_step()
        return budget.interrupted

    def train(candidate: Candidate, seeds: list[int]) -> list[Snapshot]:
        position = next(started)
        if budget.spent and position:
            return []
        turns_left = math.ceil((len(candidates) - position) / workers)
        loop = start_loop(problem, candidate, seeds, budget.share(_TRAINING_SHARE / turns_left))
        return train_snapshots(problem, loop, stop)

    return run_side_by_side([partial(train, *job) for job in zip(candidates, seeds, strict=True)], workers)


def judge_snapshots(problem: Problem, index: int, snapshots: Sequence[Snapshot]) -> Judge:
    """The judge of one target, over the default opinion and then each snapshot's."""
    default = problem.tasks[index].default_opinion().expand(len(problem.judged), -1)
    opinions = [snapshot.opinions.get(str(index), default) for snapshot in snapshots]
    return Judge(problem, index, torch.stack([default, *opinions]))


def select_ensemble(
    problem: Problem, candidates: Sequence[Candidate], trained: Sequence[Sequence[Snapshot]]
) -> tuple[TableEnsemble, list[Score | None]]:
    """The ensemble, and each target's estimated score."""
    snapshots = [snapshot for own in trained for snapshot in own]
    shares, sharpness, scores = [], [], []
    for index in range(len(problem.tasks)):
        judge = judge_snapshots(problem, index, snapshots)
        pool, factor = judge.pool()
        shares.append(pool[1:])
        sharpness.append(factor)
        scores.append(judge.score())
    by_candidate = torch.stack(shares).split([len(own) for own in trained], dim=1) if trained else ()
    teams = [
        _team(problem, candidate, own, own_shares)
        for candidate, own, own_shares in zip(candidates, trained, by_candidate, strict=True)
        if own_shares.any()
    ]
    return TableEnsemble(problem.tasks, teams, sharpness), scores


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
