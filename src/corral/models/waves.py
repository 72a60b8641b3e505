"""Learned cosines of each number, which let a small network follow a curve."""

import math

import torch
from torch import Tensor, nn

from corral.core import Noise

_INITIAL_HEIGHT = 0.1


class Waves(nn.Module):
    """a·cos(w·x + b), ``outputs`` times for each number: ``[K, B, q] -> [K, B, outputs · q]``.

    After the periodic embedding of Gorishniy et al., "On embeddings for numerical features", 2022.
    """

    def __init__(self, members: int, numbers: int, outputs: int, frequency: float, noise: Noise) -> None:
        super().__init__()
        shape = (members, outputs, numbers, 1)  # with the rows last, each operation runs along them
        self.frequency = nn.Parameter(noise.normal(shape) * frequency)
        self.phase = nn.Parameter(noise.uniform(shape) * math.tau)
        self.height = nn.Parameter(torch.full_like(self.phase, _INITIAL_HEIGHT))

    def forward(self, numbers: Tensor) -> Tensor:
        angles = torch.addcmul(self.phase, self.frequency, numbers.mT.contiguous()[:, None])
        return (angles.cos() * self.height).flatten(1, 2).mT
