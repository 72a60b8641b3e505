"""The fitted models behind the estimators. They live on the CPU."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.core import Recipe
from corral.models.heads import Classification, Task, head_sizes
from corral.models.linear import LinearInputs, LinearMembers, SparseRows
from corral.models.tabular import Architecture, TableNetwork
from corral.regularizers import Affine, Mirror, Shift

if TYPE_CHECKING:
    from corral.data.encoding import Encoded, Layout

_ACTIVATIONS_AT_ONCE = 2**19
_FEWEST_ROWS_AT_ONCE = 64
_IMAGES_AT_ONCE = 64  # the maps of more images outgrow the caches


class Origin(NamedTuple):
    """How a population was trained: for ``steps``, and kept as it was at ``stops``.

    Attributes:
        hyperparameters: The rest of its trials' configuration. The first saved models lack it.
    """

    recipe: Recipe
    steps: int
    stops: tuple[int, ...]
    hyperparameters: dict[str, Any]


class WeightedNetworks(nn.Module):
    """A population of table networks, with each member's ensemble weight for each target."""

    ensemble_weights: Tensor

    def __init__(self, network: TableNetwork, ensemble_weights: Tensor, origin: Origin) -> None:
        super().__init__()
        self.network, self.origin = network, origin
        self.register_buffer("ensemble_weights", ensemble_weights)


class TablePredictor(nn.Module):
    """Predicts each target from the calibrated, weighted mean of its members' outputs.

    The weight that no member has goes to the constant prediction.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        populations: Sequence[WeightedNetworks],
        inverse_temperatures: Sequence[float],
        linear: LinearMembers | None = None,
    ) -> None:
        super().__init__()
        self.tasks, self.inverse_temperatures = list(tasks), list(inverse_temperatures)
        self.populations, self.linear, self._head_sizes = list(populations), linear, head_sizes(tasks)
        for index, population in enumerate(populations):
            self.add_module(f"population{index}", population)
        members = [each.ensemble_weights for each in (*populations, linear) if each is not None]
        weights = [sum(float(each[k].sum()) for each in members) for k in range(len(tasks))]
        self._constants = [
            task.constant_output().double() * (1 - used) for task, used in zip(tasks, weights, strict=True)
        ]
        self.eval().requires_grad_(False)

    def forward(
        self,
        numbers: Tensor,
        positions: Tensor,
        flags: Tensor,
        codes: Tensor,
        dense: Tensor | None = None,
        sparse: SparseRows | None = None,
    ) -> list[Tensor]:
        """For each target, probabilities ``[rows, classes]`` or values ``[rows]``.

        The networks read the fields of ``Encoded``, and the linear members ``LinearInputs.tensors()``.
        """
        outputs = [constant.expand(numbers.shape[0], -1) for constant in self._constants]
        if self.linear is not None:
            for index, head in enumerate(self.linear(dense, sparse).split(self._head_sizes, 1)):
                if self._head_sizes[index]:
                    weight = self.linear.ensemble_weights[index].sum()
                    outputs[index] = outputs[index] + weight * self.tasks[index].read_linear(head)
        for population in self.populations:
            for name, head in population.network(
                numbers[None], positions[None], flags[None], codes[None]
            ).items():
                index = int(name)
                members = self.tasks[index].read_head(head).double()
                outputs[index] = outputs[index] + torch.tensordot(
                    population.ensemble_weights[index], members, 1
                )
        return [
            task.predict(output * factor)
            for task, output, factor in zip(self.tasks, outputs, self.inverse_temperatures, strict=True)
        ]

    @torch.inference_mode()
    def predict(self, encoded: "Encoded", linear: LinearInputs | None = None) -> list[np.ndarray]:
        """``forward`` on arrays, a few rows at a time."""
        networks, outputs = [each.network for each in self.populations], sum(map(len, self._constants))
        widest = max((each.size * max(each.architecture.width, outputs) for each in networks), default=1)
        if self.linear is not None:
            widest = max(widest, outputs, encoded.numbers.shape[1] + encoded.flags.shape[1])
        step = max(_ACTIVATIONS_AT_ONCE // widest, _FEWEST_ROWS_AT_ONCE)
        blocks = []
        with torch.autocast("cpu", enabled=False):
            for start in range(0, max(len(encoded.numbers), 1), step):
                rows = slice(start, start + step)
                for_linear = () if linear is None else linear.take(rows).tensors()
                blocks.append(self(*(torch.from_numpy(each[rows]) for each in encoded), *for_linear))
        return [torch.cat(target).numpy() for target in zip(*blocks, strict=True)]


class ImagePredictor(nn.Module):
    """Averages networks over the mirror images and shifts that their ``recipe`` trained them on."""

    def __init__(
        self, networks: Sequence[nn.Module], recipe: Recipe, task: Classification, inverse_temperature: float
    ) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)
        self.recipe, self.task, self.inverse_temperature = recipe, task, inverse_temperature
        self.eval().requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        """Probabilities ``[images, classes]``."""
        return self.task.predict(self.logits(images) * self.inverse_temperature)

    def logits(self, images: Tensor) -> Tensor:
        """Before calibration."""
        parts, mirrored = [part for part in self.recipe if not part.is_off], [images]
        for mirror in (part for part in parts if isinstance(part, Mirror)):
            mirrored += [view.flip(-2 if mirror.vertical else -1) for view in mirrored]
        logits = []
        for index, network in enumerate(self.networks):
            views = list(mirrored)
            if any(isinstance(part, Shift | Affine) for part in parts):
                # One pixel moves every pooling window; each network looks its own way.
                margins = (1, -1, 1, -1) if index % 2 else (-1, 1, -1, 1)
                views += [F.pad(view.float(), margins, "replicate") for view in mirrored]
            logits += [torch.cat([network(some) for some in view.split(_IMAGES_AT_ONCE)]) for view in views]
        return torch.stack(logits).mean(0)


def build_network(
    tasks: Sequence[Task], layout: "Layout", architecture: Architecture, seeds: Sequence[int]
) -> TableNetwork:
    """A new population on the CPU, with a head for each target that varies, named for its position."""
    priors = {
        str(index): task.head(architecture.quantiles)[0]
        for index, task in enumerate(tasks)
        if not task.constant
    }
    with torch.device("cpu"):
        return TableNetwork(architecture, layout, priors, seeds)


def network_from(
    tasks: Sequence[Task], layout: "Layout", architecture: Architecture, state: dict[str, Tensor]
) -> TableNetwork:
    """A population that holds ``state``."""
    network = build_network(tasks, layout, architecture, range(len(state["input_scale"])))
    network.load_state_dict(state)
    return network
