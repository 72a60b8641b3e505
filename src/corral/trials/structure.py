"""A user's rows as the arrays in which copies, classes, groups and time order are looked for."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core.trees import features, tensors
from corral.training.batches import Examples
from corral.training.budget import Budget
from corral.training.evaluation import concatenated
from corral.trials.dataset import IndexedData
from corral.validation.dependence import Dependence, find_dependence
from corral.validation.splits import RowStructure, row_structure

_MOST_CELLS = 50_000_000
_PROJECTIONS = 64
_ROWS_AT_ONCE = 256


class RowArrays(NamedTuple):
    """Each row's inputs and its first target. Large inputs are replaced by random projections.

    Attributes:
        first: The first input, in its own shape.
        others: Any further inputs, as ``[rows, p]``.
        read: How many rows there was time to read. The others get values that nothing shares.
    """

    first: np.ndarray
    others: np.ndarray
    targets: np.ndarray | None
    read: int

    def structure(self, classes: bool | None, n_folds: int, **validation: Any) -> RowStructure:
        """``validation`` holds the user's ``groups``, ``times`` and ``embargo``."""
        numbers, codes = self.first.reshape(len(self.first), -1), None
        if numbers.dtype.kind not in "fu":  # tokens; bytes are pixels
            numbers, codes = self.others, numbers
        elif self.others.size:
            numbers = np.hstack([numbers, self.others])
        return row_structure(
            numbers, codes, targets=self.targets, classes=classes, n_folds=n_folds, **validation
        )

    def dependence(self, classes: bool | None, structure: RowStructure) -> Dependence | None:
        """The likeliest way in which the rows are not independent, if they show one."""
        if self.read < len(self.first):
            return None
        return next(
            iter(find_dependence(self.first, None, self.targets, classes, units=structure.units)), None
        )


def read_rows(data: IndexedData, budget: Budget) -> RowArrays:
    """A ``Dataset`` is read once, or as far as ``budget`` allows."""
    if data.tensors is not None:
        return arrays_of(data.tensors)
    blocks: list[tuple[Tensor, Tensor, Tensor | None]] = []
    read = 0
    while read < data.rows and not (blocks and budget.spent):
        rows = np.arange(read, min(read + _ROWS_AT_ONCE, data.rows))
        blocks.append(_reduced(data.batches(rows, len(rows))[0], data.rows))
        read += len(rows)
    if len({(block[0].shape[2:], block[0].dtype, block[1].shape[1:]) for block in blocks}) > 1:
        blocks = [(_projected(first), _projected(others), y) for first, others, y in blocks]
    first, others, targets = concatenated(blocks, missing=True)
    if unread := data.rows - read:
        generator = torch.Generator().manual_seed(0)
        unique = torch.randint(2**15, (unread, *first.shape[1:]), generator=generator, device="cpu")
        first = torch.cat([first, unique.to(first.dtype)])
        others = F.pad(others, (0, 0, 0, unread))
        targets = None if targets is None else targets[torch.arange(data.rows, device="cpu") % read]
    return RowArrays(first.numpy(), others.numpy(), None if targets is None else targets.numpy(), read)


def arrays_of(examples: Examples) -> RowArrays:
    rows = len(next(tensors(examples)))
    first, others, targets = _reduced(examples, rows)
    return RowArrays(first.numpy(), others.numpy(), None if targets is None else targets.numpy(), rows)


def _reduced(examples: Examples, all_rows: int) -> tuple[Tensor, Tensor, Tensor | None]:
    first, *rest = features(examples.x) or list(tensors(examples.x))
    mask = examples.x.get("attention_mask") if isinstance(examples.x, dict) else None
    if isinstance(mask, Tensor) and mask.shape == first.shape:  # padding is no part of a row
        first, rest = first.long().where(mask > 0, -100), [each for each in rest if each.shape != mask.shape]
    if first.is_floating_point() and first[0].numel() > max(_MOST_CELLS // all_rows, _PROJECTIONS):
        first = _projected(first)
    first = first.detach().cpu()
    others = torch.cat([torch.empty(len(first), 0, device="cpu"), *map(_projected, rest)], 1)
    target = next(tensors(examples.y), None)
    if target is not None:
        target = None if target[0].numel() * all_rows > _MOST_CELLS else _as_numpy_type(target.detach().cpu())
    return _as_numpy_type(first), others, target


def _as_numpy_type(values: Tensor) -> Tensor:
    return values.float() if values.is_floating_point() and values.element_size() < 4 else values


def _projected(values: Tensor) -> Tensor:
    """``[rows, p]``. A copy of a row stays a copy, and a slight jitter stays slight."""
    width = values[0].numel()
    if width <= _PROJECTIONS:
        return values.detach().reshape(len(values), -1).cpu().float()
    # Small results kept between large blocks would fragment the heap, until it is larger than the data.
    projected, size = torch.empty(len(values), _PROJECTIONS, device="cpu"), max(2**20 // width, 1)
    for block, own in zip(values.detach().split(size), projected.split(size), strict=True):
        own.copy_(block.reshape(len(block), -1).cpu().double().nan_to_num() @ _directions(width))
    return projected


@lru_cache(maxsize=1)
def _directions(width: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(width, _PROJECTIONS, generator=generator, dtype=torch.float64, device="cpu")
