"""Random draws over the member axis, from a separate stream for each member."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache

import torch
from torch import Tensor

from corral.core.backends import untraced
from corral.core.randomness import seeded_alone

_RATE_TOLERANCE = 0.005
_LARGE_MASK = 2**16
_RARE = 0.06  # up to this rate, placing every drop is cheaper than a byte an element
_INTEGER_WIDTHS = ((torch.int8, 8), (torch.int16, 16), (torch.int32, 32))


class Noise:
    """What a regularizer draws from. Shapes include the member axis.

    With ``seeds``, a member's draws on the CPU do not depend on who else is in the population. On an
    accelerator the members share one stream, as a kernel for each would cost more than their step.
    Without seeds, draws come from torch's default generator, as those of ``nn.Dropout`` do.
    """

    def __init__(self, device: torch.device, seeds: Sequence[int] | None = None) -> None:
        self.device, self.seeds = device, seeds
        self._made: list[torch.Generator | None] = []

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
        gammas = [torch._standard_gamma(*pair) for pair in zip(boosted, generators, strict=True)]
        # Gamma(α) is Gamma(α + 1) · U^(1/α); in logarithms a small α does not underflow.
        logs = torch.stack(gammas).log() + torch.log1p(-self.uniform(boosted.shape)) / concentration[:, None]
        return (logs[:, 0] - logs[:, 1]).abs().sigmoid().where(concentration > 0, 1.0)

    def keep_mask(self, shape: Sequence[int], drop: Tensor, dtype: torch.dtype) -> Tensor:
        """Zeros with probability ``drop`` (``[K]``) and ones otherwise."""
        if self.device.type != "cpu" or (self.seeds is None and torch.compiler.is_compiling()):
            return (self.uniform(shape) >= drop.view(-1, *[1] * (len(shape) - 1))).to(dtype)
        if torch.compiler.is_compiling():
            return untraced(self.keep_mask, shape, drop, dtype)
        keep = torch.empty(shape, dtype=torch.int8)
        rows = keep.view(shape[0], -1).unbind()
        for row, rate, generator in zip(rows, drop.tolist(), self._generators(shape[0]), strict=True):
            _fill_keep_mask(row, rate, generator)
        return keep.to(dtype)


def _fill_keep_mask(keep: Tensor, drop: float, generator: torch.Generator | None) -> None:
    """Random bits are most of a mask's cost on a CPU, so spend the fewest that realise the rate."""
    if drop == 0:
        keep.fill_(1)
        return
    integer, bits, threshold = _cheapest_threshold(drop)
    size = keep.numel()
    if bits > 8 and size >= _LARGE_MASK and drop < 0.9:
        # A byte an element gives the rate to 1/256, and the few drops that remain are placed one by one.
        coarse = math.floor(drop * 256) / 256 if drop > _RARE else 0.0
        _fill_keep_mask(keep, coarse, generator)
        _drop_rarely(keep, (drop - coarse) / (1 - coarse), generator)
        return
    words = torch.empty(-(-size * bits // 64), dtype=torch.int64)
    draws = words.random_(-(2**63), None, generator=generator).view(integer)
    draws = draws if draws.numel() == size else draws[:size]
    # Comparing is vectorised only into the operands' own type.
    if bits == 8:
        torch.ge(draws, threshold, out=keep)
    else:
        keep.copy_(draws.ge_(threshold))


def _drop_rarely(keep: Tensor, drop: float, generator: torch.Generator | None) -> None:
    """The gaps between independent rare events are geometric."""
    size = keep.numel()
    count = int(size * drop + 8 * (size * drop) ** 0.5 + 16)
    logs = torch.rand(count, dtype=torch.float32, generator=generator).log_()
    positions = logs.div_(math.log1p(-drop)).clamp_(max=2 * size).long()
    positions[1:] += 1
    keep.index_fill_(0, positions[: int(torch.searchsorted(positions.cumsum_(0), size))], 0)


@lru_cache(maxsize=1024)
def _cheapest_threshold(drop: float) -> tuple[torch.dtype, int, int]:
    for integer, bits in _INTEGER_WIDTHS:  # noqa: B007
        dropped = round(drop * 2**bits)
        if abs(dropped / 2**bits - drop) <= _RATE_TOLERANCE * min(drop, 1 - drop):
            break
    return integer, bits, min(dropped, 2**bits - 1) - 2 ** (bits - 1)
