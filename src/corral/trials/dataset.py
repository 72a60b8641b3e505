"""A user's data as rows that can be picked by number, whatever form it came in."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import data as loading

from corral.core.dict_batches import own_loss, split_batch
from corral.core.losses import LossSpec
from corral.core.randomness import seeded_alone
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError
from corral.training.batches import Data, Examples, Source, take
from corral.training.evaluation import concatenated
from corral.training.forms import collate, is_dataset
from corral.trials.batching import LengthGroupedBatches

_ROWS_COMPARED = 16
_SAMPLE_ROWS = 1500
_SAMPLE_CELLS = 30_000_000
_SAMPLE_SIDE = 48


class IndexedData:
    """Tensors, or a dataset with the settings of the loader that it came in.

    Args:
        model: Says how to read batches that are dicts with ``"labels"``.

    Attributes:
        tensors: All the rows, if they are tensors in memory.
        own_loss: The model's own loss, if the batches are dicts with their labels.
    """

    def __init__(
        self, data: Data, device: torch.device, labelled: bool = True, model: nn.Module | None = None
    ) -> None:
        self.given, self.device, self.labelled = data, device, labelled
        self.batch_size: int | None = None
        self.own_loss: LossSpec | None = None
        self._collate: Callable[[Any], Any] = collate
        self._loader_workers = 0
        self._sampling_weights: Tensor | None = None
        self._lengths: dict[int, int] = {}
        if isinstance(data, loading.DataLoader):
            self.batch_size, self._collate, self._loader_workers = (
                data.batch_size,
                data.collate_fn,
                data.num_workers,
            )
            data = self._rows_of(data)
        elif is_dataset(data) and not isinstance(data, loading.Dataset):
            data = loading.Subset(data, range(len(data)))
        _check_indexable(data)
        if labelled and model is not None:
            data = self._without_dicts(data, model)
        self._dataset = data
        as_stored = self._collate in (collate, loading.default_collate) and self._sampling_weights is None
        self.tensors = Source(data, 1, device, labelled=labelled, model=model).tensors if as_stored else None
        self.rows = len(data) if self.tensors is None else len(next(tensors(self.tensors)))

    def for_training(self, rows: np.ndarray, batch_size: int, seed: int) -> Data:
        """A loader that shuffles those rows. Tensors come whole, for the caller to pick from."""
        if self.tensors is not None:
            return self.tensors if self.labelled else self.tensors.x
        weights = None if self._sampling_weights is None else self._sampling_weights[rows].numpy()
        sampler = _Draws(len(rows), weights, seed)
        return self._loader(rows, batch_size, sampler=sampler, drop_last=len(rows) > batch_size)

    @property
    def draws_by_weight(self) -> bool:
        """Whether the user's loader draws some rows more often than others."""
        return self._sampling_weights is not None

    def of_like_lengths(self, rows: np.ndarray, batch_size: int, seed: int, fixed: bool) -> Data:
        """``for_training``, with little padding and, if ``fixed``, the same batches in every epoch."""
        if self.draws_by_weight:
            return self.for_training(rows, batch_size, seed)
        batches = LengthGroupedBatches(rows, self.by_length, batch_size, seed, fixed)
        if self.tensors is None:
            return self._loader(np.arange(self.rows), 1, batch_sampler=batches)
        return loading.DataLoader(
            range(self.rows),  # type: ignore[arg-type]
            batch_sampler=batches,
            collate_fn=partial(_take_rows, self.tensors, self.device),
        )

    def by_length(self, rows: np.ndarray) -> np.ndarray:
        """Those rows, shortest first."""
        return rows[np.argsort(self._lengths_of(rows), kind="stable")] if self._lengths_vary else rows

    def batches(self, rows: np.ndarray, batch_size: int, seed: int = 0) -> list[Examples]:
        """Those rows in order, in memory."""
        if self.tensors is not None:
            return [
                take(self.tensors, part) for part in torch.from_numpy(rows).to(self.device).split(batch_size)
            ]
        with seeded_alone(seed, self.device):
            loader = self._loader(rows, batch_size, workers=len(rows) > batch_size)
            return list(Source(loader, batch_size, self.device, None, self.labelled).once())

    def sample(self, count: int) -> np.ndarray:
        """At most ``count`` rows from all over the data, the same at each call."""
        return shuffled(np.arange(self.rows), 0)[:count]

    def augments_at_random(self) -> bool:
        """Whether reading a row twice gives different inputs."""
        if self.tensors is not None:
            return False
        rows = self.sample(_ROWS_COMPARED)
        first, second = (tensors([each.x for each in self.batches(rows, len(rows), seed)]) for seed in (0, 1))
        return any(
            one.shape != other.shape or not torch.equal(one.nan_to_num(), other.nan_to_num())
            for one, other in zip(first, second, strict=True)
        )

    @cached_property
    def _lengths_vary(self) -> bool:
        return self.tensors is None and len(set(self._lengths_of(self.sample(_ROWS_COMPARED)))) > 1

    def _lengths_of(self, rows: np.ndarray) -> list[int]:
        """The size of each row's inputs, when it is collated alone."""
        for row in rows.tolist():
            if row not in self._lengths:
                inputs = self._collate([self._dataset[row]])[0]
                self._lengths[row] = sum(values.numel() for values in tensors(inputs))
        return [self._lengths[row] for row in rows.tolist()]

    def _loader(self, rows: np.ndarray, batch_size: int, workers: bool = True, **options: Any) -> Any:
        return loading.DataLoader(
            loading.Subset(self._dataset, rows.tolist()),
            batch_size,
            collate_fn=self._collate,
            num_workers=self._loader_workers if workers else 0,
            generator=torch.Generator().manual_seed(0),  # or it would draw from the global one
            **options,
        )

    def _rows_of(self, loader: loading.DataLoader[Any]) -> loading.Dataset[Any]:
        """The rows that a loader draws from."""
        dataset, sampler = loader.dataset, loader.sampler if loader.batch_size else loader.batch_sampler
        if isinstance(dataset, loading.IterableDataset):
            return dataset
        if isinstance(sampler, loading.SubsetRandomSampler):
            return loading.Subset(dataset, [int(row) for row in sampler.indices])
        if isinstance(sampler, loading.WeightedRandomSampler):
            drawn = sampler.weights.nonzero().flatten()
            self._sampling_weights = sampler.weights[drawn]
            return loading.Subset(dataset, drawn.tolist())
        if isinstance(sampler, loading.RandomSampler | loading.SequentialSampler):
            return (
                dataset
                if isinstance(dataset, loading.Dataset)
                else loading.Subset(dataset, range(len(dataset)))
            )
        raise CorralError(
            f"A search draws its own batches, so it cannot follow a DataLoader's {type(sampler).__name__}. "
            f"Pass a loader with a batch_size, and either no sampler or a WeightedRandomSampler."
        )

    def _without_dicts(self, data: Data, model: nn.Module) -> Data:
        if isinstance(data, Mapping):
            source = Source(data, 1, self.device, model=model)
            self.own_loss = source.own_loss
            return source.tensors
        if isinstance(data, loading.Dataset) and (count := min(len(data), 2)):  # type: ignore[arg-type]
            first = self._collate([data[row] for row in range(count)])
            if isinstance(first, Mapping):
                self.own_loss = own_loss(model, map_tensors(lambda values: values.to(self.device), first))
                self._collate = partial(_collate_and_split, self._collate, model)
        return data


class _Draws(loading.Sampler[int]):
    """A new order in each epoch or, given weights, a new sample with replacement."""

    def __init__(self, rows: int, weights: np.ndarray | None, seed: int) -> None:
        self.rows, self.random = rows, np.random.default_rng(seed)
        self.probabilities = None if weights is None else weights / weights.sum()

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        if self.probabilities is None:
            return iter(self.random.permutation(self.rows).tolist())
        return iter(self.random.choice(self.rows, self.rows, p=self.probabilities).tolist())


def _take_rows(examples: Examples, device: torch.device, rows: list[int]) -> Examples:
    return take(examples, torch.tensor(rows, device=device))


def _collate_and_split(collate: Callable[[Any], Any], model: nn.Module, items: Any) -> tuple[Tree, Tree]:
    return split_batch(model, collate(items))


def _check_indexable(data: Data) -> None:
    is_stream = isinstance(data, loading.IterableDataset) or not hasattr(data, "__len__")
    if isinstance(data, loading.Dataset) and is_stream:
        raise CorralError(
            f"A search holds rows out, so a Dataset needs a length and indexing, but "
            f"{type(data).__name__} is a stream. Collect it into tensors."
        )


def sample_inputs(data: IndexedData, batch_size: int) -> tuple[Tensor, Tensor] | None:
    """The first input and the first target of many rows, images scaled down; ``None`` if shapes vary."""
    size = next(tensors(data.batches(data.sample(1), 1)[0].x)).numel()
    rows, pairs = data.sample(min(max(_SAMPLE_CELLS // size, 200), _SAMPLE_ROWS)), []
    for start in range(0, len(rows), 4 * batch_size):
        for batch in data.batches(rows[start : start + 4 * batch_size], batch_size):
            x, y = next(tensors(batch.x)), next(tensors(batch.y), None)
            if y is None:
                return None
            if x.ndim == 4 and x.is_floating_point() and max(x.shape[2:]) > _SAMPLE_SIDE:
                x = F.adaptive_avg_pool2d(x.cpu().float(), _SAMPLE_SIDE)
            pairs.append((x, y))
    return concatenated(pairs) if len({(x.shape[1:], y.shape[1:]) for x, y in pairs}) == 1 else None


def shuffled(rows: np.ndarray, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(rows)
