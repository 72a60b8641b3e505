"""``corral.train``: a model, its data and a recipe in, the best state found out."""

import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from corral.core import Population, Recipe, Regularizer
from corral.core.losses import LossSpec, require_labels
from corral.core.randomness import seeded
from corral.errors import CorralError
from corral.training.batches import Data, Source, joined
from corral.training.evaluation import mean_loss
from corral.training.hardware import choose_device
from corral.training.loop import Loop, RateSchedule, constant_rate
from corral.training.setup import MakeOptimizer, Setup
from corral.training.stopping import EarlyStopping

Refit = Literal["steps", "epochs", "continue"]


@dataclass
class Run:
    """What ``train`` returns. For a population, losses and epochs are lists, one entry a member.

    Attributes:
        model: The model that was passed in, trained, in eval mode and with no hook left on it.
        history: For each epoch: ``phase``, ``epoch``, ``step``, ``train_loss`` (as trained on,
            noise included) and, with validation data, ``valid_loss``.
        best_epoch: The epoch that early stopping chose.
        best_loss: Its validation loss.
        diverged: The members of a population whose weights are not finite.
    """

    model: nn.Module
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    best_epoch: Any = None
    best_loss: Any = None
    diverged: list[int] = field(default_factory=list)


def train(
    model: nn.Module,
    data: Data,
    *,
    valid: Data = None,
    recipe: Recipe | Regularizer | None = None,
    loss: LossSpec | Mapping[str, LossSpec] = "cross_entropy",
    unlabelled: Data = None,
    epochs: int = 100,
    patience: int = 10,
    refit: Refit | None = None,
    optimizer: MakeOptimizer | None = None,
    lr: float | Sequence[float] = 1e-3,
    schedule: RateSchedule = constant_rate,
    batch_size: int = 64,
    rows: Sequence[Tensor] | None = None,
    seed: int | Sequence[int] = 0,
    time_limit: float | None = None,
    device: str | torch.device | None = None,
    bfloat16: bool = False,
) -> Run:
    """Train ``model`` in place, stop early on ``valid``, and restore the best state.

    If the recipe averages the weights, the average is what gets scored and returned.

    Args:
        data: ``(x, y)`` or ``(x, y, weight)`` as tensors, a ``Dataset`` or a ``DataLoader``.
        valid: Validation data, in any of those forms. Without it, all ``epochs`` are run.
        unlabelled: Inputs without targets, for the terms that can learn from them.
        patience: How many epochs in a row may fail to improve.
        refit: How to use the validation rows afterwards. ``"steps"`` and ``"epochs"`` start again
            on all rows, for as many as were best. ``"continue"`` goes on with all rows until the
            loss on the validation rows is down to the old training loss, for ``epochs`` at most.
        optimizer: Called as ``optimizer(parameters, lr=lr)``; Adam by default.
        lr: One rate or, for a population, one for each member.
        schedule: From progress in [0, 1] to a factor on ``lr``.
        rows: For a population, the rows of ``data`` that each member trains on.
        seed: For shuffles and noise; one for each member if you like. Global state is left alone.
        time_limit: Seconds for the whole call.
        device: Where to move the model; by default it stays where it is.
        bfloat16: Run the forward pass under autocast.
    """
    _check_arguments(model, valid, epochs, refit, time_limit)
    started = time.monotonic()
    if device is not None:
        model.to(choose_device(device))
    if not model.training:  # a model already in training mode may have layers frozen on purpose
        model.train()
    setup = Setup(recipe, loss, optimizer, lr, schedule, batch_size, seed, unlabelled, bfloat16)
    source = setup.source(model, data)
    if source.tensors is not None:
        require_labels(source.tensors.y)
    validation = None if valid is None else setup.source(model, valid)
    everything = setup.source(model, joined(data, valid)) if refit else source
    initial = copy.deepcopy(model.state_dict()) if refit in ("steps", "epochs") else None
    run, per_epoch = Run(model), source.steps_per_epoch()

    with seeded(setup.member_seeds(model)[0], source.device):
        seconds = time_limit and time_limit / (2.5 if refit else 1)
        with _cleaned_up(setup.start(model, source, epochs * per_epoch, rows=rows, seconds=seconds)) as loop:
            _train_to_best(run, loop, per_epoch, validation, patience)
            goal = mean_loss(loop.objective, source.once()) if refit == "continue" else None
        if refit:
            steps_run = run.history[run.best_epoch - 1]["step"]
            growth = everything.steps_per_epoch() / per_epoch
            steps = {"steps": steps_run, "epochs": steps_run * growth, "continue": loop.steps * growth}[refit]
            if initial is not None:
                model.load_state_dict(initial)
            seconds = time_limit and time_limit - (time.monotonic() - started)
            with _cleaned_up(setup.start(model, everything, round(steps), seconds=seconds)) as loop:
                _refit(run, loop, everything.steps_per_epoch(), validation, goal)
    run.diverged = _diverged(model.eval())
    return run


def _train_to_best(run: Run, loop: Loop, per_epoch: int, validation: Source | None, patience: int) -> None:
    stopping = EarlyStopping(run.model, patience)
    for record in _epochs(run, loop, per_epoch, "train"):
        if validation is not None:
            with loop.objective.averaged():
                losses = mean_loss(loop.objective, validation.once())
                record["valid_loss"] = losses.tolist()
                if stopping.update(losses):
                    break
    if validation is None:
        _keep_average(loop)
    else:
        stopping.restore()
        run.best_epoch, run.best_loss = stopping.best_evaluation, stopping.best_loss


def _refit(run: Run, loop: Loop, per_epoch: int, validation: Source | None, goal: Tensor | None) -> None:
    for record in _epochs(run, loop, per_epoch, "refit"):
        if validation is not None and goal is not None:
            with loop.objective.averaged():
                record["valid_loss"] = mean_loss(loop.objective, validation.once()).item()
            if record["valid_loss"] <= goal:
                break
    _keep_average(loop)


def _epochs(run: Run, loop: Loop, per_epoch: int, phase: str) -> Iterator[dict[str, Any]]:
    """Train an epoch at a time, and yield each one's entry in the history."""
    for epoch in range(1, math.ceil(loop.steps / per_epoch) + 1):
        losses = loop.advance(min(epoch * per_epoch / loop.steps, 1.0))
        if losses is not None:
            record = {"phase": phase, "epoch": len(run.history) + 1, "step": loop.step}
            run.history.append(record | {"train_loss": losses.tolist()})
            yield run.history[-1]


def _keep_average(loop: Loop) -> None:
    with loop.objective.averaged() as model:
        state = copy.deepcopy(model.state_dict())
    model.load_state_dict(state)


@contextmanager
def _cleaned_up(loop: Loop) -> Iterator[Loop]:
    try:
        yield loop
    finally:
        loop.objective.zero_grad()
        loop.objective.remove()


def _diverged(model: nn.Module) -> list[int]:
    members = model.size if isinstance(model, Population) else 1
    finite = torch.stack(
        [weight.isfinite().reshape(members, -1).all(1) for weight in model.parameters()]
    ).all(0)
    if not finite.any():
        raise CorralError(
            "Training diverged: the weights are not finite. Lower lr, or check the data for NaN."
        )
    return (~finite).nonzero().flatten().tolist()


def _check_arguments(
    model: Any, valid: Data, epochs: int, refit: str | None, time_limit: float | None
) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise CorralError(f"train needs an nn.Module with parameters, but got {model!r}.")
    if epochs < 1 or (time_limit is not None and not time_limit > 0):
        raise CorralError(f"Expected epochs >= 1 and time_limit > 0, but got {epochs} and {time_limit}.")
    if refit is not None and refit not in get_args(Refit):
        raise CorralError(f"refit must be one of {get_args(Refit)} or None, but got {refit!r}.")
    if refit and (valid is None or isinstance(model, Population)):
        raise CorralError(f"refit={refit!r} needs valid= and a single model. Give those, or leave refit out.")
