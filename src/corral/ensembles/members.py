"""Training an ensemble's members on rows of their own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corral.core.losses import LossSpec, require_labels
from corral.core.network import Network
from corral.core.randomness import seeded
from corral.core.trees import map_tensors, tensors
from corral.errors import CorralError
from corral.models import Stack
from corral.training.batches import Data, Examples, Source, for_members, take
from corral.training.runs import train

MakeModel = Callable[[], nn.Module]

_FASTER_IN_TURN = (nn.modules.conv._ConvNd,)
_ROWS_AT_ONCE = 1024


def in_memory(data: Data) -> Examples:
    """Any form of data as tensors, so that members can be given rows by number."""
    examples = _as_tensors(data)
    require_labels(examples.y)
    return examples


def _as_tensors(data: Data) -> Examples:
    source = Source(data, _ROWS_AT_ONCE, torch.device("cpu"))
    if source.held is not None:
        return source.held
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
    return torch.randint(2**62, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def train_members(
    make_model: MakeModel,
    examples: Examples,
    rows: Sequence[Tensor],
    seeds: Sequence[int],
    loss: LossSpec,
    options: Mapping[str, Any],
) -> list[nn.Module]:
    """A trained model for each set of ``rows``: as one population where that is faster, or else in turn."""
    models = [new_model(make_model, seed) for seed in seeds]
    if len(models) > 1 and {*models[0].parameters()} & {*models[1].parameters()}:
        raise CorralError("make_model must build a new model at each call, but it returned the same weights.")
    if (population := _population(models, examples)) is not None:
        run = train(population, examples, loss=loss, rows=rows, seed=seeds, **options)
        if run.diverged:
            raise CorralError(f"Members {run.diverged} diverged. Lower lr, or check the data for NaN.")
        return [population.member(index) for index in range(len(models))]
    options = share_time(options, len(models))
    return [
        train(model, examples, loss=loss, rows=[own], seed=seed, **options).model
        for model, own, seed in zip(models, rows, seeds, strict=True)
    ]


def share_time(options: Mapping[str, Any], runs: int) -> dict[str, Any]:
    """The options for each of several runs that have one time limit between them."""
    limit = options.get("time_limit")
    return {**options, "time_limit": limit and limit / runs}


def new_model(make_model: MakeModel, seed: int) -> nn.Module:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise CorralError(
            f"Each member needs a new model, so make_model must be a function that builds one, but got "
            f"{type(make_model).__name__}. Pass lambda: Model(...)."
        )
    with seeded(seed):
        model = make_model()
    if not isinstance(model, nn.Module):
        raise CorralError(f"make_model must return an nn.Module, but returned {type(model).__name__}.")
    return model


def _population(models: Sequence[nn.Module], examples: Examples) -> Stack | None:
    """Stacking is optional, so any failure of a trial pass only rules it out."""
    if len(models) < 2 or any(isinstance(layer, _FASTER_IN_TURN) for layer in models[0].modules()):
        return None
    try:
        population = Stack(models)
        network = Network(population)
        device = network.first_parameter().device
        x = map_tensors(lambda values: values.to(device), take(examples.x, slice(2)))
        with seeded(0, device):
            network(for_members(x, len(models)), network.spare_buffers())
    except Exception:
        return None
    return population
