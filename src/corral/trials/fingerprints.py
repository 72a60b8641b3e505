"""Digests that tell whether a checkpoint came from the same data, model and settings."""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEEPEST = 6
_LIBRARIES = {"corral", "numpy", "pandas", "scipy", "sklearn", "torch", "transformers"}
_VALUES_AT_ONCE = 2**22
_MODULE_BOOKKEEPING = {*vars(nn.Module())}


def digest(values: Iterable[Any]) -> str:
    """The same in another process: tensors by their contents, and the user's code by all that it reads."""
    hashed = hashlib.sha256()
    for value in values:
        for piece in _pieces(value, _DEEPEST):
            hashed.update(piece)
    return hashed.hexdigest()


def _pieces(value: Any, depth: int) -> Iterator[Any]:
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield f"{value.dtype}{value.shape}".encode()
        yield np.ascontiguousarray(value).reshape(-1).view(np.uint8)
    elif isinstance(value, Tensor) and not value.is_sparse:
        yield f"{value.dtype}{value.shape}".encode()
        rows = torch.atleast_1d(value.detach())  # flattening would copy all of a permuted tensor
        for block in rows.split(max(_VALUES_AT_ONCE * len(rows) // max(rows.numel(), 1), 1)):
            yield block.cpu().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8).numpy()
    elif depth and (parts := _parts(value)) is not None:
        yield type(value).__name__.encode()
        for part in parts:
            yield from _pieces(part, depth - 1)
    else:
        yield re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value)).encode(errors="replace")


def _parts(value: Any) -> Iterable[Any] | None:
    """What a value is made of, or ``None`` if its ``repr`` says enough."""
    if isinstance(value, Mapping):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, tuple | list):
        return value
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, nn.Module):
        return [each for layer in value.modules() for each in (type(layer).forward, _attributes(layer))]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, CodeType):
        return value.co_code, value.co_names, value.co_consts
    if isinstance(value, FunctionType):
        return _read_by(value)
    if isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
        return None
    return [value.__dict__] if callable(value) or not _from_library(type(value)) else None


def _attributes(layer: nn.Module) -> dict[str, Any]:
    own = {name: each for name, each in vars(layer).items() if name not in _MODULE_BOOKKEEPING}
    return own | dict(layer.named_parameters(recurse=False)) | dict(layer.named_buffers(recurse=False))


def _read_by(function: FunctionType) -> list[Any]:
    if _from_library(function):
        return [function.__module__, function.__qualname__]
    cells = [cell.cell_contents for cell in function.__closure__ or () if "empty" not in repr(cell)[-8:]]
    names = [function.__globals__.get(name) for name in function.__code__.co_names]
    return [function.__code__, function.__defaults__, function.__kwdefaults__, *cells, *names]


def _from_library(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in _LIBRARIES
