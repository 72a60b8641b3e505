"""Inputs that are looked up rather than multiplied, so that fine detail costs little."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from corral.core import Noise

_INITIAL_JUMP = 0.01


class Bins(nn.Module):
    """From positions ``[K, B, q]``, which run from -1 to 1, to bin numbers ``[K, q, B]``."""

    half_counts: Tensor

    def __init__(self, bin_counts: Sequence[int]) -> None:
        super().__init__()
        counts = torch.tensor(bin_counts, dtype=torch.float32)
        self.register_buffer("half_counts", counts[:, None] / 2, persistent=False)

    def forward(self, positions: Tensor) -> Tensor:
        inside = positions.detach().mT.contiguous().nan_to_num().clamp_(-1, 0.999)
        return torch.addcmul(self.half_counts, inside, self.half_counts).long()


class StepFunctions(nn.Module):
    """``outputs`` learned step functions of each bin number: ``[K, q, B] -> [K, B, outputs · q]``.

    The parameters are the jumps between neighbouring bins, so a gradient moves a whole side of a
    threshold at once, as a tree's split does. This is close to the piecewise-linear embedding of
    Gorishniy et al. ("On embeddings for numerical features", 2022), at a cost per row that does
    not grow with the number of bins.
    """

    def __init__(self, members: int, bin_counts: Sequence[int], outputs: int, noise: Noise) -> None:
        super().__init__()
        shape = (members, outputs, len(bin_counts), max(bin_counts))
        self.jumps = nn.Parameter(noise.normal(shape) * _INITIAL_JUMP)

    def forward(self, bins: Tensor) -> Tensor:
        heights = self.jumps.cumsum(3)
        heights = heights - heights.mean(3, keepdim=True)
        return heights.gather(3, bins[:, None].expand(*heights.shape[:2], -1, -1)).flatten(1, 2).mT


class LevelVectors(nn.Module):
    """A learned vector for each level of each category: ``[K, B, c] -> [K, B, outputs · c]``.

    Vectors start at zero, so a level that a member never saw says nothing.
    """

    starts: Tensor

    def __init__(self, members: int, level_counts: Sequence[int], outputs: int, device: torch.device) -> None:
        super().__init__()
        self.out_features = outputs * len(level_counts)
        self.vectors = nn.Parameter(
            torch.zeros(members, outputs, sum(level_counts), dtype=torch.float32, device=device)
        )
        counts = torch.tensor(level_counts, device=device)
        self.register_buffer("starts", (counts.cumsum(0) - counts)[:, None], persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        levels = (codes.mT + self.starts).flatten(1)
        vectors = self.vectors.gather(2, levels[:, None].expand(*self.vectors.shape[:2], -1))
        return vectors.view(len(vectors), self.out_features, -1).mT
