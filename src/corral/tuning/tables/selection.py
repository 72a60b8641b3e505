"""Keeping the trained snapshots that do best together."""

import itertools
from collections.abc import Sequence

import torch

from corral.tuning.tables.candidates import SNAPSHOTS, Candidate, Snapshot
from corral.tuning.tables.ensemble import TableEnsemble, Team, network_from
from corral.tuning.tables.pooling import Judge, Score, choose_pool
from corral.tuning.tables.problem import Problem

_FEWEST_PLACES = 3  # in a pool


def judge_snapshots(problem: Problem, index: int, snapshots: Sequence[Snapshot]) -> Judge:
    """The judge of one target, over the default opinion and then each snapshot's."""
    default = problem.tasks[index].default_opinion().expand(len(problem.judged), -1)
    opinions = [snapshot.opinions.get(str(index), default) for snapshot in snapshots]
    # More snapshots than candidates would slow prediction, and no longer lower the loss.
    places = max(len(snapshots) // len(SNAPSHOTS), _FEWEST_PLACES)
    return Judge(problem, index, torch.stack([default, *opinions]), places)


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
