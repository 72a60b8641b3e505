"""Values as the Python that builds them."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import torch
from torch import Tensor, nn


def public_name(cls: type) -> str:
    """The dotted name under which users import ``cls``."""
    if cls.__module__.startswith("corral."):
        return f"corral.{cls.__name__}"
    if getattr(nn, cls.__name__, None) is cls:
        return f"torch.nn.{cls.__name__}"
    return f"{cls.__module__}.{cls.__qualname__}"


def as_code(value: Any) -> str:
    """``value`` as an expression, given ``import corral, torch`` and ``from torch import nn``."""
    if isinstance(value, type):
        name = public_name(value).removeprefix("torch.")
        return name if name.startswith(("corral.", "nn.")) else value.__name__
    if isinstance(value, tuple):
        return f"({', '.join(map(as_code, value))}{',' * (len(value) == 1)})"
    if isinstance(value, float) and math.isinf(value):
        return f'float("{value}")'
    if isinstance(value, Tensor):
        if value.numel() > 100:
            return f"<tensor {list(value.shape)}>"
        dtype = "" if value.dtype in (torch.float32, torch.int64) else f", dtype={value.dtype}"
        return f"torch.tensor({value.tolist()}{dtype})"
    if isinstance(value, nn.Module):
        return f"<{type(value).__name__}>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {as_code(item)}" for key, item in value.items()) + "}"
    return getattr(value, "__name__", None) or repr(value)


def same(first: Any, second: Any) -> bool:
    """Equality that also holds for tensors, and for tuples and dicts of them."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        alike = isinstance(first, Tensor) and isinstance(second, Tensor) and first.device == second.device
        return first is second or (alike and first.equal(second))
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(same, first, second))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    return bool(first == second)


def given_arguments(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults; the first is always given."""
    given: dict[str, Any] = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if not given or field.default is MISSING or not same(value, field.default):
            given[field.name] = value
    return given


class PrintsAsCode:
    """Gives a dataclass a ``repr`` that can be pasted into a program, and equality that takes tensors."""

    def __init_subclass__(cls) -> None:
        # @dataclass writes its own methods unless the class itself already holds them.
        for name in ("__repr__", "__eq__", "__hash__"):
            if name not in vars(cls):
                setattr(cls, name, getattr(cls, name))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and same(given_arguments(self), given_arguments(other))

    def __hash__(self) -> int:
        return hash(type(self))

    def __repr__(self) -> str:
        (_, first), *others = given_arguments(self).items()
        arguments = [as_code(first), *(f"{name}={as_code(value)}" for name, value in others)]
        return f"{as_code(type(self))}({', '.join(arguments)})"
