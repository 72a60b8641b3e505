"""Training one recipe on every fold at once, with snapshots along the way."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from corral.core import Objective, Recipe
from corral.models.tabular import Architecture, TableNetwork
from corral.training.batches import Source, take
from corral.training.hardware import has_bfloat16
from corral.training.loop import Loop, flat_then_linear
from corral.training.optimizer import MemberOptimizer, RateGroup
from corral.tuning.tables.ensemble import build_network
from corral.tuning.tables.problem import Problem

SNAPSHOTS = (0.1, 0.2, 0.35, 0.55, 0.8, 1.0)

_ROWS_AT_ONCE = 1024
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
    problem: Problem, candidate: Candidate, seeds: Sequence[int], seconds: float | None = None
) -> Loop:
    """A loop over a new population with one member for each of the problem's splits."""
    network = build_network(problem.tasks, problem.layout, candidate.architecture, seeds).to(problem.device)
    losses = {name: task.head(candidate.architecture.quantiles)[1] for name, task in problem.learned.items()}
    objective = Objective(network, candidate.recipe, losses, seed=seeds)
    bfloat16 = has_bfloat16(problem.device)
    groups = _rate_groups(objective, network, candidate)
    optimizer = MemberOptimizer(objective, groups, betas=(0.9, 0.95), muon_steps=2, bfloat16=bfloat16)
    targets = {name: problem.targets[int(name)] for name in problem.learned}
    weights = None if (problem.weights == 1).all() else torch.from_numpy(problem.weights).float()
    source = Source((problem.inputs, targets, weights), candidate.batch_size, problem.device, len(seeds))
    batches = source.endless(seeds, [torch.from_numpy(split.train) for split in problem.splits])
    return Loop(
        objective,
        optimizer,
        batches,
        candidate.steps,
        schedule=flat_then_linear,
        seconds=seconds,
        bfloat16=bfloat16,
    )


def train_snapshots(problem: Problem, loop: Loop, stop: Callable[[], bool] = bool) -> list[Snapshot]:
    """Run ``loop`` to its end, or until ``stop()``. Snapshots with a diverged member are left out."""
    snapshots = []
    for progress in SNAPSHOTS:
        if loop.advance(progress, stop) is not None:
            with loop.objective.averaged() as network:
                state = {name: values.to("cpu", copy=True) for name, values in network.state_dict().items()}
                opinions = held_out_opinions(problem, network)
            if all(values.isfinite().all() for values in (*state.values(), *opinions.values())):
                snapshots.append(Snapshot(loop.step, state, opinions))
    return snapshots


@torch.no_grad()
def held_out_opinions(problem: Problem, network: torch.nn.Module) -> dict[str, Tensor]:
    """For each judged row, the mean opinion of the members that held it out."""
    places = torch.nn.utils.rnn.pad_sequence([torch.from_numpy(own) for own in problem.judged_by], True, -1)
    judged = torch.from_numpy(problem.judged)
    totals = {
        name: torch.zeros(len(judged), len(task.default_opinion())) for name, task in problem.learned.items()
    }
    for chunk in places.split(_ROWS_AT_ONCE, dim=1):
        outputs, real = network(*take(problem.inputs, judged[chunk].to(problem.device))), chunk >= 0
        for name, task in problem.learned.items():
            totals[name].index_add_(
                0, chunk[real], task.opinion(outputs[name]).cpu()[real].to(totals[name].dtype)
            )
    judges = places[places >= 0].bincount()[:, None]
    return {name: (total / judges).float() for name, total in totals.items()}


def _rate_groups(objective: Objective, network: TableNetwork, candidate: Candidate) -> list[RateGroup]:
    lookups = [
        weight for lookup in (network.steps, network.levels) if lookup for weight in lookup.parameters()
    ]
    groups = [
        RateGroup(
            [layer.get_parameter("weight") for layer in network.hidden], candidate.muon_rate, muon=True
        ),
        RateGroup([network.input_scale], candidate.adam_rate * _SCALE_RATE),
        RateGroup(lookups, candidate.lookup_rate),
    ]
    placed = {parameter for group in groups for parameter in group.parameters}
    return [
        *groups,
        RateGroup([each for each in objective.parameters() if each not in placed], candidate.adam_rate),
    ]
