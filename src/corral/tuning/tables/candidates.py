"""Training recipes × folds as one population, with snapshots along the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from corral.core import Objective, Recipe
from corral.core.modes import evaluating
from corral.core.trees import tensors
from corral.models.tabular import Architecture, TableNetwork
from corral.training.batches import Source, take
from corral.training.hardware import has_bfloat16
from corral.training.loop import Loop, flat_then_linear
from corral.training.optimizer import MemberOptimizer, RateGroup
from corral.tuning.tables.ensemble import build_network
from corral.tuning.tables.problem import Problem

SNAPSHOTS = (0.1, 0.2, 0.35, 0.55, 0.8, 1.0)

_ROWS_AT_ONCE = 512
_MEMBER_OVERHEAD = 8000  # a member's fixed cost, in weights
_UNLABELLED_BATCH = 64  # at least
_SCALE_RATE = 4  # input scales learn faster, which makes them a soft feature selection


@dataclass(frozen=True)
class Candidate:
    """A recipe with the network and the optimizer settings that go with it."""

    recipe: Recipe
    architecture: Architecture
    steps: int
    batch_size: int
    muon_rate: float = 0.1
    adam_rate: float = 0.02
    lookup_rate: float = 0.02

    @property
    def shape(self) -> tuple[Architecture, int, int]:
        """Candidates of one shape can train as one population."""
        return self.architecture, self.steps, self.batch_size

    def weights(self, problem: Problem) -> int:
        """How many one member has, in its matrices and lookups."""
        heads = (task.head(self.architecture.quantiles)[0] for task in problem.learned.values())
        return self.architecture.count_weights(problem.layout, sum(map(len, heads)))

    def cost(self, problem: Problem) -> float:
        """In proportion to the time that one member takes to train."""
        return self.steps * (self.weights(problem) + _MEMBER_OVERHEAD)


@dataclass
class Snapshot:
    """A candidate's averaged weights ``[K, ...]`` at one moment: a point where it could stop early.

    Attributes:
        opinions: By head, the held-out opinion on each of the problem's ``judged`` rows.
    """

    step: int
    state: dict[str, Tensor] = field(repr=False)
    opinions: dict[str, Tensor] = field(repr=False)


def start_loop(
    problem: Problem, candidates: Sequence[Candidate], seeds: Sequence[int], seconds: float | None = None
) -> Loop:
    """A loop over a new population: for each of ``candidates``, all of one shape, a member for each split."""
    architecture, steps, batch_size = candidates[0].shape
    members = [candidate for candidate in candidates for _ in problem.splits]
    network = build_network(problem.tasks, problem.layout, architecture, seeds).to(problem.device)
    losses = {name: task.head(architecture.quantiles)[1] for name, task in problem.learned.items()}
    objective = Objective(network, Recipe.stack([member.recipe for member in members]), losses, seed=seeds)
    bfloat16 = has_bfloat16(problem.device)
    groups = _rate_groups(objective, network, members)
    optimizer = MemberOptimizer(objective, groups, betas=(0.9, 0.95), muon_steps=2, bfloat16=bfloat16)
    targets = {name: problem.targets[int(name)] for name in problem.learned}
    weights = None if (problem.weights == 1).all() else torch.from_numpy(problem.weights).float()
    source = Source((problem.inputs, targets, weights), batch_size, problem.device, len(members))
    rows = [torch.from_numpy(split.train) for split in problem.splits] * len(candidates)
    batches = source.endless(seeds, rows)
    unlabelled = None
    if problem.unlabelled is not None and objective.plan.reads_unlabelled:
        spare = Source(
            problem.unlabelled, max(batch_size, _UNLABELLED_BATCH), problem.device, len(members), False
        )
        unlabelled = spare.endless(seeds)
    return Loop(
        objective,
        optimizer,
        batches,
        steps,
        schedule=flat_then_linear,
        seconds=seconds,
        bfloat16=bfloat16,
        unlabelled=unlabelled,
    )


def train_snapshots(problem: Problem, loop: Loop, stop: Callable[[], bool] = bool) -> list[list[Snapshot]]:
    """Run ``loop`` to its end, or until ``stop()``, and return each candidate's snapshots.

    A snapshot in which a member has diverged is left out.
    """
    folds = len(problem.splits)
    snapshots: list[list[Snapshot]] = [[] for _ in range(len(next(loop.objective.parameters())) // folds)]
    for progress in SNAPSHOTS:
        if loop.advance(progress, stop) is None:
            continue
        with loop.objective.averaged() as network:
            state = {name: values.to("cpu", copy=True) for name, values in network.state_dict().items()}
            opinions = held_out_opinions(problem, network)
        for index, own in enumerate(snapshots):
            snapshot = Snapshot(
                loop.step, take(state, slice(index * folds, (index + 1) * folds)), opinions[index]
            )
            if all(values.isfinite().all() for values in tensors((snapshot.state, snapshot.opinions))):
                own.append(snapshot)
    return snapshots


@torch.no_grad()
def held_out_opinions(problem: Problem, network: Any) -> list[dict[str, Tensor]]:
    """For each candidate and head, the mean opinion on each judged row of the members that held it out."""
    places = pad_sequence([torch.from_numpy(own) for own in problem.judged_by], True, -1)
    judged, count = torch.from_numpy(problem.judged), network.size // len(problem.splits)
    opinions: dict[str, list[Tensor]] = {name: [] for name in problem.learned}
    with evaluating(network):
        for chunk in places.split(_ROWS_AT_ONCE, dim=1):
            outputs = network(*take(problem.inputs, judged[chunk].repeat(count, 1).to(problem.device)))
            for name, task in problem.learned.items():
                opinions[name].append(task.opinion(outputs[name]).cpu())
    real = places >= 0
    judges = places[real].bincount()[:, None]
    means = {}
    for name, chunks in opinions.items():
        held = torch.cat(chunks, 1).unflatten(0, (count, -1))[:, real]
        means[name] = (
            held.new_zeros(count, len(judged), held.shape[-1]).index_add_(1, places[real], held) / judges
        )
    return [{name: mean[index] for name, mean in means.items()} for index in range(count)]


def _rate_groups(
    objective: Objective, network: TableNetwork, members: Sequence[Candidate]
) -> list[RateGroup]:
    matrices = [layer.get_parameter("weight") for layer in network.hidden]
    lookups = [weight for each in (network.steps, network.levels) if each for weight in each.parameters()]
    placed = {*matrices, *lookups, network.input_scale}
    others = [parameter for parameter in objective.parameters() if parameter not in placed]
    return [
        RateGroup(matrices, [member.muon_rate for member in members], muon=True),
        RateGroup(lookups, [member.lookup_rate for member in members]),
        RateGroup([network.input_scale], [member.adam_rate * _SCALE_RATE for member in members]),
        RateGroup(others, [member.adam_rate for member in members]),
    ]
