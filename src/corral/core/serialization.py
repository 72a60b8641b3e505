"""Regularizers to JSON and back, without running code that the JSON names."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from torch import nn

from corral.core.printing import as_code, given_arguments, public_name
from corral.core.regularizer import Regularizer
from corral.core.schedules import Schedule
from corral.errors import CorralError


def parts_to_json(parts: Iterable[Regularizer]) -> str:
    return json.dumps([_encode(part, part) for part in parts], allow_nan=False)


def parts_from_json(text: str) -> list[Regularizer]:
    try:
        return list(_decode(json.loads(text)))
    except (json.JSONDecodeError, TypeError, KeyError) as error:
        raise CorralError(
            f"Expected JSON written by Recipe.to_json, but reading it failed: {error}"
        ) from error


def _encode(value: Any, part: Regularizer) -> Any:
    if isinstance(value, Regularizer | Schedule):
        arguments = {name: _encode(item, part) for name, item in given_arguments(value).items()}
        return {"class": public_name(type(value)), "arguments": arguments}
    if isinstance(value, type) and issubclass(value, nn.Module):
        return {"module_type": public_name(value)}
    if isinstance(value, tuple | list):
        return [_encode(item, part) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: _encode(item, part) for key, item in value.items()}}
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    remedy = (
        "Call to_json(model) to name it." if isinstance(value, nn.Module) else "Keep this recipe as code."
    )
    raise CorralError(f"JSON cannot hold {as_code(value)}, which is in {part!r}. {remedy}")


def _decode(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(_decode, value))
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return {key: _decode(item) for key, item in value["dict"].items()}
    if "float" in value:
        return float(value["float"])
    if "module_type" in value:
        return _find_class(value["module_type"], (nn.Module,))
    arguments = {name: _decode(item) for name, item in value["arguments"].items()}
    return _find_class(value["class"], (Regularizer, Schedule))(**arguments)


def _find_class(name: str, bases: tuple[type, ...]) -> type:
    path = name.split(".")
    for split in range(len(path) - 1, 0, -1):
        if module := sys.modules.get(".".join(path[:split])):
            found = reduce(lambda owner, attribute: getattr(owner, attribute, None), path[split:], module)  # type: ignore[arg-type, return-value]
            if isinstance(found, type) and issubclass(found, bases):
                return found
    raise CorralError(
        f"The recipe names {name!r}, which is no {bases[0].__name__} yet imported. Import it first."
    )
