"""Values as the Python that builds them."""

import math
from dataclasses import MISSING, fields
from typing import Any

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
        return f"torch.tensor({value.tolist()})" if value.numel() <= 100 else f"<tensor {list(value.shape)}>"
    if isinstance(value, nn.Module):
        return f"<{type(value).__name__}>"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {as_code(item)}" for key, item in value.items()) + "}"
    return getattr(value, "__name__", None) or repr(value)


def given_arguments(instance: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults; the first is always given."""
    given: dict[str, Any] = {}
    for field in fields(instance):
        value = getattr(instance, field.name)
        if not given or field.default is MISSING or isinstance(value, Tensor) or value != field.default:
            given[field.name] = value
    return given


class PrintsAsCode:
    """Gives a dataclass a ``repr`` that can be pasted into a program."""

    def __init_subclass__(cls) -> None:
        # @dataclass writes its own __repr__ unless the class itself already holds one.
        if "__repr__" not in vars(cls):
            cls.__repr__ = PrintsAsCode.__repr__  # type: ignore[method-assign]

    def __repr__(self) -> str:
        (_, first), *others = given_arguments(self).items()
        arguments = [as_code(first), *(f"{name}={as_code(value)}" for name, value in others)]
        return f"{as_code(type(self))}({', '.join(arguments)})"
