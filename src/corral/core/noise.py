"""Random draws over the member axis, from a separate stream for each member."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from corral.core._torch import standard_gamma, untraced
from corral.core.randomness import seeded_alone

_GROUP_SIZE = 16  # how many elements of a mask have the same threshold
_HIGHEST_BYTE_RATE = 255 / 256


class Noise:
    """What a regularizer draws from. Shapes include the member axis.

    With ``seeds``, a member's draws on the CPU do not depend on who else is in the population. On an
    accelerator the members share one stream, as a kernel for each would cost more than their step.
    Without seeds, draws come from torch's default generator, as those of ``nn.Dropout`` do.
    """

    def __init__(self, device: torch.device, seeds: Sequence[int] | None = None) -> None:
        self.device, self.seeds = device, seeds
        self._made: list[torch.Generator | None] = []

    def fork(self) -> "Noise":
        """A copy that will draw what this one is about to draw. Unseeded draws need ``RandomState`` too."""
        twin = Noise(self.device, self.seeds)
        copies = {id(each): each.clone_state() for each in self._made if each is not None}
        twin._made = [copies.get(id(each)) for each in self._made]
        return twin

    def _generators(self, members: int) -> list[torch.Generator | None]:
        if self.seeds is None:
            return [None] * members
        if not self._made and self.device.type != "cpu":
            home = "cpu" if self.device.type == "meta" else self.device  # meta has no generator
            self._made = [torch.Generator(home).manual_seed(hash(tuple(self.seeds)) % 2**63)] * members
        elif not self._made:
            self._made = [torch.Generator(self.device).manual_seed(seed) for seed in self.seeds]
        return self._made

    def fill(self, shape: Sequence[int], dtype: torch.dtype, sampler: Callable[..., object]) -> Tensor:
        """A new tensor, filled in place by ``sampler(tensor, generator=...)``."""
        if self.seeds is not None and torch.compiler.is_compiling():
            return untraced(self.fill, shape, dtype, sampler)  # a graph cannot hold generators
        values = torch.empty(shape, dtype=dtype, device=self.device)
        if self.seeds is None:
            sampler(values)
        elif self.device.type != "cpu":
            sampler(values, generator=self._generators(shape[0])[0])
        else:
            for row, generator in zip(values.unbind(), self._generators(shape[0]), strict=True):
                sampler(row, generator=generator)
        return values

    def as_default(self, member: int) -> AbstractContextManager[None]:
        """Make torch's default generators follow one member's stream, for code that draws from them."""
        return nullcontext() if self.seeds is None else seeded_alone(self.seeds[member] ^ 1, self.device)

    def normal(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Draws from N(0, 1)."""
        if self.seeds is None:
            return torch.randn(shape, dtype=dtype, device=self.device)
        return self.fill(shape, dtype, Tensor.normal_)

    def uniform(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """Draws from [0, 1)."""
        if self.seeds is None:
            return torch.rand(shape, dtype=dtype, device=self.device)
        return self.fill(shape, dtype, Tensor.uniform_)

    def signs(self, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
        """−1 and 1 with equal chance."""
        return (self.uniform(shape) < 0.5).to(dtype) * 2 - 1

    def permutation(self, members: int, length: int) -> Tensor:
        """``[members, length]``: a shuffle of ``range(length)`` for each member."""
        return self.uniform((members, length)).argsort(1)

    def symmetric_beta(self, concentration: Tensor) -> Tensor:
        """``[K]``: the larger of λ and 1 − λ for λ ~ Beta(α, α), which is 1 where α is 0."""
        boosted = (concentration[:, None] + 1).expand(-1, 2)
        generators = self._generators(len(boosted))
        gammas = [standard_gamma(*pair) for pair in zip(boosted, generators, strict=True)]
        # Gamma(α) is Gamma(α + 1) · U^(1/α); in logarithms a small α does not underflow.
        logs = torch.stack(gammas).log() + torch.log1p(-self.uniform(boosted.shape)) / concentration[:, None]
        return (logs[:, 0] - logs[:, 1]).abs().sigmoid().where(concentration > 0, 1.0)

    def keep_mask(self, shape: Sequence[int], drop: Tensor, dtype: torch.dtype) -> Tensor:
        """Zeros with probability ``drop`` (``[K]``) and ones otherwise."""
        compiling = torch.compiler.is_compiling()
        if self.device.type == "cpu" and compiling and self.seeds is not None:
            return untraced(self.keep_mask, shape, drop, dtype)
        if self.device.type != "cpu" or compiling or max(rates := drop.tolist()) >= _HIGHEST_BYTE_RATE:
            return (self.uniform(shape) >= drop.view(-1, *[1] * (len(shape) - 1))).to(dtype)
        return self._byte_mask(math.prod(shape[1:]), tuple(rates)).to(dtype).view(shape)

    def _byte_mask(self, size: int, rates: tuple[float, ...]) -> Tensor:
        """Random bits are most of a mask's cost on a CPU, so each element compares one byte with a threshold.

        The threshold is rounded up or down at random, which makes the rate exact to 2⁻²⁴.
        """
        members, words = len(rates), math.ceil(size / (4 * _GROUP_SIZE))
        bits = self.fill((members, words * (1 + _GROUP_SIZE // 2)), torch.int64, _random_bits)
        whole, fraction = _in_256ths(rates)
        # Comparing is vectorised only into the operands' own type.
        thresholds = bits[:, None, :words].view(torch.int16).lt_(fraction).to(torch.int8).add_(whole)
        draws = bits[:, words:].view(torch.int8)
        draws.view(members, _GROUP_SIZE, 4 * words).ge_(thresholds)
        return draws[:, :size]


def _random_bits(words: Tensor, generator: torch.Generator | None = None) -> None:
    words.random_(-(2**63), None, generator=generator)


@lru_cache(maxsize=1024)
def _in_256ths(rates: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """``[K, 1, 1]``: the whole part and the fraction of 256 × each rate, on the scales of signed integers."""
    units = (torch.tensor(rates, dtype=torch.float64, device="cpu") * 2**24).long()[:, None, None]
    return (units // 2**16 - 2**7).to(torch.int8), (units % 2**16 - 2**15).to(torch.int16)
