"""Training an ensemble's members on rows of their own."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from corral.core.losses import LossSpec, require_labels
from corral.core.trees import map_tensors, tensors
from corral.errors import CorralError
from corral.families.members import MemberFamily
from corral.families.module import MakeModel
from corral.training.batches import Data, Examples, Source
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial
from corral.validation.splits import Split

_ROWS_AT_ONCE = 1024


def in_memory(data: Data) -> Examples:
    """Any form of data as tensors, so that members can be given rows by number."""
    examples = _as_tensors(data)
    require_labels(examples.y)
    return examples


def _as_tensors(data: Data) -> Examples:
    source = Source(data, _ROWS_AT_ONCE, torch.device("cpu"))
    if source.tensors is not None:
        return source.tensors
    batches = list(source.once())
    if not batches:
        raise CorralError("The data must hold an example, but it gave no batch.")
    columns = zip(*map(tensors, batches), strict=True)
    try:
        return map_tensors(lambda _: torch.cat(next(columns)), batches[0])
    except RuntimeError as error:
        raise CorralError(
            f"An ensemble holds its data as tensors, but the batches do not join: {error} "
            f"Pad every example to one size."
        ) from error


def check_count(name: str, value: int, least: int = 1) -> None:
    if not isinstance(value, int) or value < least:
        raise CorralError(f"{name} must be a whole number of at least {least}, but got {value!r}.")


def member_seeds(seed: int, count: int) -> list[int]:
    """Unrelated seeds, so that the ensembles of seeds 0 and 1 have no member in common."""
    return torch.randint(
        2**62, (count,), generator=torch.Generator().manual_seed(seed), device="cpu"
    ).tolist()


def train_members(
    make_model: MakeModel,
    examples: Examples,
    splits: Sequence[Split],
    seeds: Sequence[int],
    loss: LossSpec,
    options: Mapping[str, Any],
) -> list[nn.Module]:
    """A trained model for each split: as one population where that is faster, or else in turn."""
    family = MemberFamily(make_model, examples, loss, options)
    config = family.config(len(splits[0].train))
    trials = [Trial(config, split, seed) for split, seed in zip(splits, seeds, strict=True)]
    results = TrialRunner(family).run(trials, seconds=options.get("time_limit"))
    return [result.model for result in results if result.model is not None]


def share_time(options: Mapping[str, Any], runs: int) -> dict[str, Any]:
    """The options for each of several runs that have one time limit between them."""
    limit = options.get("time_limit")
    return {**options, "time_limit": limit and limit / runs}
