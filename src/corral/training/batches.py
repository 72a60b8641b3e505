"""Users' data as streams of batches."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset, Sampler, TensorDataset

from corral.core.dict_batches import own_loss, split_batch
from corral.core.losses import LossSpec
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError
from corral.training.forms import check_weights, collate, is_dataset

Data = Any
"""``(x, y)``, ``(x, y, weight)`` or a dict that holds ``"labels"``: as tensors, or from a ``Dataset`` or a
``DataLoader``."""


class Examples(NamedTuple):
    x: Tree
    y: Tree = None
    weight: Tensor | None = None


class Source:
    """Data to train or to evaluate on.

    Args:
        members: The size of the population to feed, or ``None`` for an ordinary module.
        labelled: If false, the data holds inputs only.
        model: Needed for dicts that hold their labels, since models differ in how they score those.

    Attributes:
        tensors: All the examples on the device, unless they come from a ``Dataset`` or a ``DataLoader``.
        own_loss: The model's own loss, once a dict that holds its labels has been read.
    """

    def __init__(
        self,
        data: Data,
        batch_size: int,
        device: torch.device,
        members: int | None = None,
        labelled: bool = True,
        model: nn.Module | None = None,
    ) -> None:
        if batch_size < 1:
            raise CorralError(f"batch_size must be at least 1, but got {batch_size}.")
        self.device, self.members, self.labelled, self.batch_size = device, members, labelled, batch_size
        self.model = model
        self.own_loss: LossSpec | None = None
        data = data.tensors if type(data) is TensorDataset else data
        self.tensors: Examples | None = None
        if not (is_dataset(data) or isinstance(data, DataLoader)):
            if isinstance(data, Mapping) and (loose := [key for key in data if isinstance(data[key], list)]):
                raise CorralError(
                    f"A dict of data must hold tensors, but {loose[0]!r} is a list. Convert it with "
                    f"torch.as_tensor, or call the tokenizer with padding=True and return_tensors='pt'."
                )
            self.tensors = map_tensors(lambda values: values.to(device), self._examples(data))
            lengths = sorted({len(values) for values in tensors(self.tensors)})
            if len(lengths) != 1 or not lengths[0]:
                raise CorralError(
                    f"Inputs and targets must be tensors of one non-zero length, but got {lengths}."
                )
            self.rows = lengths[0]
        self.data = data

    def steps_per_epoch(self) -> int:
        if self.tensors is not None:
            return math.ceil(self.rows / self.batch_size)
        loader = self._loader(shuffle=False)
        return sum(1 for _ in loader) if isinstance(loader.dataset, IterableDataset) else len(loader)

    def once(self) -> Iterator[Examples]:
        """Every example in order, the same for all members."""
        if self.tensors is None:
            return map(self._place, self._loader(shuffle=False))
        starts = range(0, self.rows, self.batch_size)
        return (
            self._for_members(take(self.tensors, slice(start, start + self.batch_size))) for start in starts
        )

    def endless(self, seeds: Sequence[int], rows: Sequence[Tensor] | None = None) -> Iterator[Examples]:
        """Shuffled batches. Of tensors, each member draws from its own ``rows`` in its own order."""
        if self.tensors is None:
            if rows is not None:
                raise CorralError(
                    "Rows for each member need the data as tensors, not as a Dataset or DataLoader."
                )
            return self._endless_loader()
        rows = rows or [torch.arange(self.rows, device="cpu")] * len(seeds)
        picks = shuffled_rows(rows, min(self.batch_size, self.rows), seeds, self.device)
        return (take(self.tensors, pick if self.members else pick[0]) for pick in picks)

    def _endless_loader(self) -> Iterator[Examples]:
        loader = self._loader(shuffle=True)
        while True:
            batch = None
            for batch in loader:
                yield self._place(batch)
            if batch is None:
                raise CorralError(
                    "The data gave no batch. It must be non-empty and able to start again each epoch."
                )

    def _loader(self, shuffle: bool) -> DataLoader[Any]:
        if isinstance(self.data, DataLoader):
            return self.data
        if not shuffle or isinstance(self.data, IterableDataset):
            return DataLoader(self.data, self.batch_size, collate_fn=collate)
        # Batch norm cannot train on a last batch of one; another shuffle brings that example back.
        last_is_alone = len(self.data) > self.batch_size and len(self.data) % self.batch_size == 1
        return DataLoader(
            self.data,
            self.batch_size,
            sampler=Shuffled(len(self.data)),
            collate_fn=collate,
            drop_last=last_is_alone,
        )

    def _place(self, batch: Any) -> Examples:
        return self._for_members(map_tensors(lambda values: values.to(self.device), self._examples(batch)))

    def _for_members(self, examples: Examples) -> Examples:
        return examples if self.members is None else for_members(examples, self.members)

    def _examples(self, item: Any) -> Examples:
        if not self.labelled:
            return Examples(item[0] if isinstance(item, tuple | list) and len(item) == 1 else item)
        if isinstance(item, Mapping) and self.model is not None:
            self.own_loss = self.own_loss or own_loss(self.model, item)
            return Examples(*split_batch(self.model, item))
        if (
            not isinstance(item, tuple | list)
            or len(item) not in (2, 3)
            or next(tensors(item[:2]), None) is None
        ):
            forms = "(x, y) or (x, y, weight)" + (
                ", or a dict that holds 'labels'," if self.model is not None else ""
            )
            raise CorralError(
                f"data must be {forms} as tensors, or a Dataset or DataLoader that yields them, but got "
                f"{type(item).__name__}. Convert arrays with torch.as_tensor."
            )
        examples = Examples(*item)
        if isinstance(examples.weight, Tensor):
            check_weights(examples.x, examples.y, examples.weight, self.model)
        return examples


class Shuffled(Sampler[int]):
    """A new order in each epoch. torch's ``RandomSampler`` fails once the default device is not the CPU."""

    def __init__(self, rows: int) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return self.rows

    def __iter__(self) -> Iterator[int]:
        return iter(torch.randperm(self.rows, device="cpu").tolist())


def take(tree: Tree, rows: Tensor | slice) -> Tree:
    """The given rows of every tensor. Rows ``[K, B]`` give a batch with the member axis."""
    if isinstance(rows, slice):
        return map_tensors(lambda values: values[rows], tree)
    flat = rows.flatten()
    return map_tensors(lambda values: values.index_select(0, flat).view(*rows.shape, *values.shape[1:]), tree)


def for_members(tree: Tree, members: int) -> Tree:
    """The same batch for every member, without copying it."""
    return map_tensors(lambda values: values.expand(members, *values.shape), tree)


def shuffled_rows(
    rows: Sequence[Tensor], batch_size: int, seeds: Sequence[int], device: torch.device
) -> Iterable[Tensor]:
    """Endless ``[K, batch_size]`` picks. Epochs run on into each other, so every batch is full."""
    generators = [torch.Generator().manual_seed(seed) for seed in seeds]
    rows = [each.cpu() for each in rows]
    queues = [each[:0] for each in rows]
    chunk = batch_size * math.ceil(max(map(len, rows)) / batch_size)
    while True:
        for k, (own, generator) in enumerate(zip(rows, generators, strict=True)):
            epochs = math.ceil((chunk - len(queues[k])) / len(own))
            orders = [torch.randperm(len(own), generator=generator, device="cpu") for _ in range(epochs)]
            queues[k] = torch.cat([queues[k], *(own[order] for order in orders)])
        picks = torch.stack([queue[:chunk] for queue in queues])
        yield from picks.to(device, non_blocking=device.type != "mps").split(batch_size, dim=1)
        queues = [queue[chunk:] for queue in queues]
