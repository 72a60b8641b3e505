"""Training and validation data as one set, for a refit."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils import data as loading

from corral.core.trees import map_tensors, tensors
from corral.errors import CorralError
from corral.training.batches import Data, Shuffled
from corral.training.forms import is_dataset


def joined(first: Data, second: Data) -> Data:
    """Two sets of data of one form, as one."""
    if isinstance(first, loading.DataLoader) and isinstance(second, loading.DataLoader) and first.batch_size:
        return _joined_loaders(first, second)
    if is_dataset(first) and is_dataset(second):
        return _chained(first, second)
    if isinstance(first, Mapping) and isinstance(second, Mapping) and _shapes(first) == _shapes(second):
        return {key: joined([first[key]], [second[key]])[0] for key in first}
    if isinstance(first, tuple | list) and isinstance(second, tuple | list) and len(first) == len(second):
        others = tensors(second)
        return map_tensors(lambda values: torch.cat([values, next(others).to(values.device)]), first)
    raise CorralError(
        f"To train on both, data and valid must have one form, but got {type(first).__name__} and "
        f"{type(second).__name__}. Pass both as tensors of one width, as Datasets, or as DataLoaders "
        f"with a batch_size."
    )


def _shapes(data: Mapping[str, Any]) -> dict[str, list[torch.Size]]:
    return {key: [values.shape[1:] for values in tensors(entry)] for key, entry in data.items()}


def _chained(first: Any, second: Any) -> Any:
    streams = isinstance(first, loading.IterableDataset)
    return (loading.ChainDataset if streams else loading.ConcatDataset)([first, second])


def _joined_loaders(first: loading.DataLoader[Any], second: loading.DataLoader[Any]) -> Data:
    sampler: loading.Sampler[int] | None = None
    if isinstance(first.dataset, loading.IterableDataset):
        dataset = _chained(first.dataset, second.dataset)
    else:
        dataset = _chained(_rows_of(first), _rows_of(second))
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
    if loader.batch_size and isinstance(loader.sampler, whole):
        return loader.dataset
    # With a batch_size, the batch sampler may drop the last rows, which a refit should use.
    batches = [loader.sampler] if loader.batch_size else loader.batch_sampler
    if batches is None:
        raise CorralError(
            "A refit needs loaders over single rows, but valid has batch_size=None. Give it one."
        )
    return loading.Subset(loader.dataset, sorted({int(row) for rows in batches for row in rows}))


def _extended(sampler: loading.WeightedRandomSampler, rows: int) -> loading.WeightedRandomSampler:
    """The sampler over more rows, which get the mean weight."""
    weights = sampler.weights.tolist()
    draws = round(sampler.num_samples * rows / len(weights))
    weights += [sum(weights) / len(weights)] * (rows - len(weights))
    return loading.WeightedRandomSampler(weights, draws, sampler.replacement)
