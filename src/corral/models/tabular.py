"""The built-in network for tables, as a population."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from corral.core import Noise, Population
from corral.models.layers import InputLayer, StackedLinear
from corral.models.lookups import Bins, LevelVectors, StepFunctions
from corral.models.waves import Waves

if TYPE_CHECKING:
    from corral.data.encoding import Layout


@dataclass(frozen=True)
class Architecture:
    """The shape of a ``TableNetwork``.

    Attributes:
        step_functions, waves: How many of each are learned for each number.
        level_size: The length of each category's vector.
        ranked: How far, from 0 to 1, each number is replaced by its rank.
        quantiles: How many a numeric target is fitted with; 1 fits its mean by squared error.
        frequency: The deviation of the waves' frequencies before training.
    """

    width: int = 64
    depth: int = 2
    step_functions: int = 2
    level_size: int = 4
    ranked: float = 0.5
    quantiles: int = 16
    waves: int = 0
    frequency: float = 2.0

    def count_inputs(self, layout: "Layout") -> int:
        """How many values the first layer reads."""
        curves = (self.step_functions + self.waves) * len(layout.bin_counts)
        return layout.numbers + layout.flags + curves + self.level_size * len(layout.level_counts)

    def count_weights(self, layout: "Layout", outputs: int) -> int:
        """The entries of one member's matrices and lookups."""
        jumps = self.step_functions * len(layout.bin_counts) * max(layout.bin_counts, default=0)
        matrices = self.width * (self.count_inputs(layout) + self.width * (self.depth - 1) + outputs)
        return matrices + jumps + self.level_size * sum(layout.level_counts)


class TableNetwork(Population):
    """A perceptron over scaled inputs and learned functions of them, with one head for each target.

    For ``on=``, its parts are ``input_scale``, ``steps``, ``levels``, ``waves``, ``hidden.*``,
    ``activations.*`` and ``heads.*``.

    Args:
        priors: Each head's outputs before training.
        seeds: One for each member.
    """

    bin_ranks: Tensor

    def __init__(
        self,
        architecture: Architecture,
        layout: "Layout",
        priors: Mapping[str, Tensor],
        seeds: Sequence[int],
    ) -> None:
        super().__init__()
        self.architecture, self.size = architecture, len(seeds)
        numbers, flags, bin_counts, bin_ranks, level_counts = layout
        noise, width = Noise(torch.device("cpu"), seeds), architecture.width
        self.input_scale = nn.Parameter(torch.ones(self.size, numbers + flags, dtype=torch.float32))
        self.bins = Bins(bin_counts)
        self.register_buffer("bin_ranks", torch.tensor(bin_ranks), persistent=False)
        self.steps = self.levels = self.waves = None
        if bin_counts and architecture.step_functions:
            self.steps = StepFunctions(self.size, bin_counts, architecture.step_functions, noise)
        if level_counts and architecture.level_size:
            self.levels = LevelVectors(self.size, level_counts, architecture.level_size, noise.device)
        if bin_counts and architecture.waves:
            self.waves = Waves(self.size, len(bin_counts), architecture.waves, architecture.frequency, noise)
        self.hidden = nn.ModuleList([InputLayer(self.size, architecture.count_inputs(layout), width, noise)])
        self.hidden.extend(
            StackedLinear(self.size, width, width, noise) for _ in range(architecture.depth - 1)
        )
        self.activations = nn.ModuleList(nn.SiLU() for _ in self.hidden)
        self.heads = nn.ModuleDict()
        for name, prior in priors.items():
            self.heads[name] = head = StackedLinear(self.size, width, len(prior), noise)
            head.bias.detach().copy_(prior)

    def forward(self, numbers: Tensor, positions: Tensor, flags: Tensor, codes: Tensor) -> dict[str, Tensor]:
        """Inputs are ``[K, B, ...]``, or ``[1, B, ...]`` for the same rows in every member."""
        binned, ranked = positions.shape[2], self.architecture.ranked
        bins = self.bins(positions) if ranked or self.steps else positions
        columns = [numbers]
        if binned and ranked:
            ranks = self.bin_ranks.expand(len(bins), -1, -1).gather(2, bins).mT
            columns = [numbers[..., :binned].lerp(ranks, ranked), numbers[..., binned:]]
        columns += [flags.to(numbers.dtype)] if flags.shape[2] else []
        readers = (self.steps, bins), (self.levels, codes), (self.waves, columns[0][..., :binned])
        learned = [reader(values) for reader, values in readers if reader]
        plain = torch.cat(columns, 2) if len(columns) > 1 else numbers
        (first, activation), *rest = zip(self.hidden, self.activations, strict=True)
        hidden = activation(first(plain, self.input_scale, learned))
        for layer, activation in rest:
            hidden = activation(layer(hidden))
        return {name: head(hidden) for name, head in self.heads.items()}
