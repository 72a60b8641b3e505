"""Inputs, outputs and targets may be a tensor, or tuples, lists and dicts of them."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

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
