"""The networks that selection kept, and prediction with them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.data.encoding import Encoded, Layout
from corral.models.tabular import Architecture, TableNetwork
from corral.tuning.tables.tasks import Task

_ACTIVATIONS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Team:
    """One candidate's kept members.

    Attributes:
        shares: ``[targets, members]``: each member's share in each target's pool.
        stops: The steps at which the members were taken, out of ``steps``.
    """

    recipe: Recipe
    network: TableNetwork
    shares: Tensor
    stops: tuple[int, ...]
    steps: int


@dataclass(frozen=True)
class TableEnsemble:
    """Predicts each target from the pooled opinions of its teams. It lives on the CPU.

    Attributes:
        sharpness: For each target, the factor that calibrates its pool.
    """

    tasks: Sequence[Task]
    teams: Sequence[Team]
    sharpness: Sequence[float]

    @torch.inference_mode()
    def predict(self, encoded: Encoded) -> list[np.ndarray]:
        """For each target, probabilities ``[rows, classes]`` or values ``[rows]``."""
        inputs, rows = Encoded(*map(torch.from_numpy, encoded)), len(encoded.numbers)
        unshared = 1 - sum((team.shares.sum(1) for team in self.teams), torch.zeros(len(self.tasks)))
        pools = [
            (task.default_opinion().double() * rest).repeat(rows, 1)
            for task, rest in zip(self.tasks, unshared, strict=True)
        ]
        with torch.autocast("cpu", enabled=False):
            for team in self.teams:
                self._add_opinions(team, inputs, pools)
        return [
            task.predict(pool * sharpness)
            for task, pool, sharpness in zip(self.tasks, pools, self.sharpness, strict=True)
        ]

    def _add_opinions(self, team: Team, inputs: Encoded, pools: list[Tensor]) -> None:
        network = team.network
        step = max(_ACTIVATIONS_AT_ONCE // (network.size * network.architecture.width), 64)
        for rows in (slice(start, start + step) for start in range(0, len(inputs.numbers), step)):
            for name, output in network(*(each[None, rows] for each in inputs)).items():
                opinions = self.tasks[int(name)].opinion(output).double()
                pools[int(name)][rows] += torch.tensordot(team.shares[int(name)], opinions, 1)


def build_network(
    tasks: Sequence[Task], layout: Layout, architecture: Architecture, seeds: Sequence[int]
) -> TableNetwork:
    """A new population, with a head for each target that varies, named for the target's position."""
    heads = {
        str(index): task.head(architecture.quantiles) for index, task in enumerate(tasks) if not task.constant
    }
    return TableNetwork(architecture, layout, {name: prior for name, (prior, _) in heads.items()}, seeds)


def network_from(
    tasks: Sequence[Task], layout: Layout, architecture: Architecture, state: dict[str, Tensor]
) -> TableNetwork:
    """A population that holds ``state``, ready to predict."""
    network = build_network(tasks, layout, architecture, range(len(state["input_scale"])))
    network.load_state_dict(state)
    return network.eval().requires_grad_(False)
