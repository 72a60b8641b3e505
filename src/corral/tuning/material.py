"""A search's data as rows that can be picked, and the folds that it trains and judges on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import data as loading

from corral.core.trees import tensors
from corral.errors import CorralError
from corral.training.batches import Data, Examples, Source, take

_FOLDS, FEWEST_ROWS = 5, 10
_MOST_HELD_ROWS, _FEWEST_HELD_ROWS, _MOST_HELD_TARGETS = 2000, 64, 20_000
_TRAINING_SAMPLE = 256


class Material:
    """Tensors, or a dataset with the settings of the loader that it came in."""

    def __init__(self, data: Data, device: torch.device, labelled: bool = True) -> None:
        self.device, self.labelled = device, labelled
        self.batch_size: int | None = None
        self._loader_settings: dict[str, Any] = {}
        if isinstance(data, loading.DataLoader):
            self.batch_size = data.batch_size
            self._loader_settings = {"collate_fn": data.collate_fn, "num_workers": data.num_workers}
            data = _rows_of(data)
        if isinstance(data, loading.Dataset) and (
            isinstance(data, loading.IterableDataset) or not hasattr(data, "__len__")
        ):
            raise CorralError(
                f"A search holds rows out, so a Dataset needs a length and indexing, but "
                f"{type(data).__name__} is a stream. Collect it into tensors."
            )
        self.dataset = data
        plain_loader = self._loader_settings.get("collate_fn") in (None, loading.default_collate)
        self.tensors = Source(data, 1, device, labelled=labelled).held if plain_loader else None
        self.rows = len(data) if self.tensors is None else len(next(tensors(self.tensors)))

    def data(self, rows: Tensor, batch_size: int, seed: int | None = None) -> Data:
        """Those rows, shuffled if there is a seed. Tensors come whole, for the caller to pick from."""
        if self.tensors is not None:
            return self.tensors if self.labelled else self.tensors.x
        return loading.DataLoader(
            loading.Subset(self.dataset, rows.tolist()),
            batch_size,
            shuffle=seed is not None,
            drop_last=seed is not None and len(rows) > batch_size,
            generator=torch.Generator().manual_seed(seed or 0),  # or it would draw from the global one
            **self._loader_settings,
        )

    def batches(self, rows: Tensor, batch_size: int) -> list[Examples]:
        """Those rows in order, in memory."""
        if self.tensors is not None:
            return [take(self.tensors, part.to(self.device)) for part in rows.split(batch_size)]
        return list(Source(self.data(rows, batch_size), batch_size, self.device, None, self.labelled).once())

    def spread(self, count: int) -> Tensor:
        """At most ``count`` rows from all over the data."""
        return shuffled(torch.arange(self.rows), 0)[:count]


@dataclass(frozen=True, eq=False)
class Fold:
    """Rows to train on, and batches to judge by.

    Attributes:
        held: Batches that are not trained on.
        seen: Batches of a few training rows.
        units: For each held row, a number that the rows of one group share.
    """

    train: Tensor
    held: Sequence[Examples] = ()
    seen: Sequence[Examples] = ()
    units: np.ndarray = field(default_factory=lambda: np.empty(0, int))

    @property
    def judged_rows(self) -> int:
        return sum(count_rows(batch) for batch in (*self.held, *self.seen))


@dataclass(frozen=True)
class Folds:
    """A search chooses on ``racing`` in rotation, and is scored on ``check``, which chose no recipe.

    Attributes:
        everything: Every row of the data; ``None`` if ``check`` already trains on them all.
    """

    racing: Sequence[Fold]
    check: Fold
    everything: Fold | None


def make_folds(
    material: Material, valid: Material | None, groups: Any, batch_size: int, seed: int, count: int = _FOLDS
) -> Folds:
    """Folds of the data or, with a validation set, its two halves."""
    judged = valid or material
    if valid is not None and groups is not None:
        raise CorralError("Rows are held out by groups or by valid=, but both were given. Leave one out.")
    if judged.rows < (needed := 2 if valid else FEWEST_ROWS):
        raise CorralError(
            f"A search needs at least {needed} rows to hold some out, but got {judged.rows}. Add data."
        )
    targets = sum(each.numel() for each in tensors(judged.batches(judged.spread(1), 1)[0].y))
    most = min(max(_MOST_HELD_TARGETS // max(targets, 1), _FEWEST_HELD_ROWS), _MOST_HELD_ROWS)
    count = 2 if valid else max(count, min(math.ceil(judged.rows / most), 100))
    assigned, units = _assign(judged, groups, count, seed)
    if not assigned.any():
        raise CorralError("Validation by groups needs two or more groups, but every row is in the same one.")
    everything, folds = torch.arange(material.rows), []
    for index in range(min(int(assigned.max()) + 1, _FOLDS)):
        train = everything if valid else everything[assigned != index]
        held = shuffled((assigned == index).nonzero().flatten(), seed)[:most]
        seen = shuffled(train, seed)[: min(_TRAINING_SAMPLE, most)]
        batches = judged.batches(held, 2 * batch_size), material.batches(seen, 2 * batch_size)
        folds.append(Fold(train, *batches, units[held.numpy()]))
    return Folds(folds[1:], folds[0], None if valid else Fold(everything))


def batch_size_for(rows: int, cheap_rows: bool = False) -> int:
    """About the square root of the rows, as a power of two; up to 4 times that if a step's cost is fixed."""
    size = max(min(max(2 ** round(math.log2(max(rows, 1)) / 2), 16), 128, rows * 4 // 5), 1)
    return max(size, min(4 * size, 256, 2 ** int(math.log2(max(rows // 10, 1))))) if cheap_rows else size


def shuffled(rows: Tensor, seed: int) -> Tensor:
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed))]


def count_rows(batch: Examples) -> int:
    return len(next(tensors(batch)))


def _assign(material: Material, groups: Any, count: int, seed: int) -> tuple[Tensor, np.ndarray]:
    """Each row's fold and group. Classes are spread evenly, and copies of a row stay together."""
    from corral.data.features import Features
    from corral.data.splits import assign_folds, group_codes

    strata, marks = None, np.arange(material.rows, dtype=np.float32)[:, None]
    if (examples := material.tensors) is not None:
        marks = np.hstack([_marks(values) for values in tensors(examples.x)])
        if isinstance(examples.y, Tensor) and examples.y.ndim == 1 and not examples.y.is_floating_point():
            strata = examples.y.cpu().numpy()
    groups = groups.cpu().numpy() if isinstance(groups, Tensor) else groups
    features = Features(marks, np.empty((material.rows, 0), np.int32))
    assigned = assign_folds(features, n_folds=count, seed=seed, strata=strata, groups=groups)
    units = np.arange(material.rows) if groups is None else group_codes(np.ravel(groups))
    return torch.from_numpy(assigned), units


def _marks(values: Tensor) -> np.ndarray:
    """Two numbers for each row, which only its copies share."""
    directions = torch.randn(values[0].numel(), 2, generator=torch.Generator().manual_seed(0)).double()
    # Small results kept between large blocks would fragment the heap, until it is larger than the data.
    marks, size = directions.new_empty(len(values), 2), max(2**20 // len(directions), 1)
    for block, own in zip(values.split(size), marks.split(size), strict=True):
        own.copy_(block.reshape(len(block), -1).cpu().double() @ directions)
    return marks.numpy()


def _rows_of(loader: loading.DataLoader[Any]) -> Any:
    """The rows that a loader draws from."""
    if isinstance(loader.dataset, loading.IterableDataset):
        return loader.dataset
    if loader.batch_size and isinstance(loader.sampler, loading.SubsetRandomSampler):
        return loading.Subset(loader.dataset, [int(row) for row in loader.sampler.indices])
    if loader.batch_size and isinstance(loader.sampler, loading.RandomSampler | loading.SequentialSampler):
        return loader.dataset
    sampler = loader.sampler if loader.batch_size else loader.batch_sampler
    raise CorralError(
        f"A search draws its own batches, so it cannot follow a DataLoader's {type(sampler).__name__}. "
        f"Pass a loader with a batch_size and no sampler; to weight rows, yield (x, y, weight)."
    )
