"""Telling the forms of users' data apart, and refusing those that would be misread."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from corral.core.trees import Tree
from corral.errors import CorralError


def is_dataset(data: Any) -> bool:
    """A ``Dataset``, or what Hugging Face takes for one: its own class, or a list of dicts with labels."""
    if isinstance(data, list):
        return bool(data) and all(isinstance(row, Mapping) and {"labels", "label"} & set(row) for row in data)
    return isinstance(data, Dataset) or hasattr(data, "__getitems__")


def collate(rows: list[Any]) -> Any:
    """torch's collation, but for the lists of numbers that a tokenizer gives, which it would transpose."""
    if isinstance(rows[0], Mapping):
        rows = [{key: _as_tensor(entry) for key, entry in row.items()} for row in rows]
    try:
        return default_collate(rows)
    except RuntimeError as error:
        raise CorralError(
            f"The rows of a batch must have one shape, but they do not: {error}. Pass a DataLoader with a "
            f"collate_fn that pads them."
        ) from error


def _as_tensor(entry: Any) -> Any:
    numbers = isinstance(entry, list) and entry and isinstance(entry[0], int | float)
    return torch.tensor(entry, device="cpu") if numbers else entry


def check_weights(x: Tree, y: Tree, weight: Tensor, model: nn.Module | None) -> None:
    """Catch ``(a, b, y)``, which would train on ``b`` with the targets as weights."""
    whole_numbers = not weight.is_floating_point() and weight.dtype != torch.bool
    wide_targets = isinstance(y, Tensor) and y.shape[1:].numel() > 1
    if not (weight.isfinite() & (weight >= 0)).all():
        found = "it holds negative or missing values"
    elif whole_numbers and wide_targets and (weight == 0).any():
        found = "it looks like class labels"
    elif isinstance(x, Tensor) and model is not None and _required_inputs(model) == 2:
        found = "the model takes two inputs, so it must be the targets"
    else:
        return
    raise CorralError(
        f"The third of (x, y, weight) must be weights, as floats of at least 0, but {found}. "
        f"For a model with two inputs, give ((a, b), y), or a Dataset that yields that."
    )


def _required_inputs(model: nn.Module) -> int:
    parameters = inspect.signature(model.forward).parameters.values()
    return sum(each.kind is each.POSITIONAL_OR_KEYWORD and each.default is each.empty for each in parameters)
