"""Inputs, outputs and targets may be a tensor, or tuples, lists and dicts of them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Tree = Any


def map_tensors(function: Callable[[Tensor], Tensor], tree: Tree) -> Tree:
    """Apply ``function`` to each tensor of ``tree``; other leaves stay as they are."""
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, Mapping):
        return {key: map_tensors(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        mapped = [map_tensors(function, item) for item in tree]
        return type(tree)(*mapped) if hasattr(tree, "_fields") else type(tree)(mapped)
    return tree


def tensors(tree: Tree) -> Iterator[Tensor]:
    """The tensors of ``tree``, in the order that ``map_tensors`` visits them."""
    if isinstance(tree, Tensor):
        yield tree
    elif isinstance(tree, Mapping | tuple | list):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from tensors(item)


def select(tree: Tree, index: int) -> Tree:
    """One entry of each tensor's first axis."""
    return map_tensors(lambda values: values[index], tree)


def stack(trees: Sequence[Tree]) -> Tree:
    """Trees of one form as one, along a new first axis."""
    if len(trees) == 1:
        return map_tensors(lambda values: values.unsqueeze(0), trees[0])
    columns = zip(*map(tensors, trees), strict=True)
    return map_tensors(lambda _: torch.stack(next(columns)), trees[0])


def map_features(function: Callable[[Tensor], Tensor], x: Tree) -> Tree:
    """``map_tensors`` over a model's inputs, passing over a dict's labels and masks."""
    if isinstance(x, Mapping):
        return {key: map_features(function, item) if _is_feature(key) else item for key, item in x.items()}
    return map_tensors(function, x)


def _is_feature(key: object) -> bool:
    return key not in ("labels", "shift_labels") and "mask" not in str(key)


def features(x: Tree) -> list[Tensor]:
    """The tensors that ``map_features`` visits."""
    found: list[Tensor] = []
    map_features(lambda values: found.append(values) or values, x)  # type: ignore[func-returns-value]
    return found
