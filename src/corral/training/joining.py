"""Training and validation data as one set, for a refit."""

from typing import Any

import torch
from torch.utils import data as loading

from corral.core.trees import map_tensors, tensors
from corral.errors import CorralError
from corral.training.batches import Data, Shuffled


def joined(first: Data, second: Data) -> Data:
    """Two sets of data of one form, as one."""
    if isinstance(first, loading.DataLoader) and isinstance(second, loading.DataLoader) and first.batch_size:
        return _joined_loaders(first, second)
    if isinstance(first, loading.Dataset) and isinstance(second, loading.Dataset):
        return first + second
    if isinstance(first, tuple | list) and isinstance(second, tuple | list) and len(first) == len(second):
        others = tensors(second)
        return map_tensors(lambda values: torch.cat([values, next(others).to(values.device)]), first)
    raise CorralError(
        f"To train on both, data and valid must have one form, but got {type(first).__name__} and "
        f"{type(second).__name__}. Pass both as tensors, as Datasets, or as DataLoaders with a batch_size."
    )


def _joined_loaders(first: loading.DataLoader[Any], second: loading.DataLoader[Any]) -> Data:
    sampler: loading.Sampler[int] | None = None
    if isinstance(first.dataset, loading.IterableDataset):
        dataset: Any = first.dataset + second.dataset
    else:
        dataset = loading.ConcatDataset([_rows_of(first), _rows_of(second)])
        sampler = Shuffled(len(dataset))
        if isinstance(first.sampler, loading.WeightedRandomSampler):
            sampler = _extended(first.sampler, len(dataset))
    return loading.DataLoader(
        dataset,
        first.batch_size,
        sampler=sampler,
        collate_fn=first.collate_fn,
        drop_last=first.drop_last,
        num_workers=first.num_workers,
    )


def _rows_of(loader: loading.DataLoader[Any]) -> Any:
    """The rows that a loader draws from. Its sampler may be all that keeps the test rows out."""
    whole = loading.SequentialSampler | loading.RandomSampler | loading.WeightedRandomSampler
    if isinstance(loader.sampler, whole):
        return loader.dataset
    return loading.Subset(loader.dataset, sorted({int(row) for row in loader.sampler}))


def _extended(sampler: loading.WeightedRandomSampler, rows: int) -> loading.WeightedRandomSampler:
    """The sampler over more rows, which get the mean weight."""
    weights = sampler.weights.tolist()
    draws = round(sampler.num_samples * rows / len(weights))
    weights += [sum(weights) / len(weights)] * (rows - len(weights))
    return loading.WeightedRandomSampler(weights, draws, sampler.replacement)
