"""``corral.train``: a model, its data and a recipe in, the best state found out."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import Population, Recipe, Regularizer
from corral.core.losses import LossSpec, require_labels
from corral.core.modes import evaluating
from corral.core.randomness import seeded
from corral.core.snapshots import keep_average, load_trainable_state, trainable_state
from corral.errors import CorralError
from corral.training.batches import Data, Source
from corral.training.evaluation import Evaluation, evaluate
from corral.training.hardware import choose_device
from corral.training.joining import joined
from corral.training.loop import Loop, RateSchedule, constant_rate
from corral.training.progress import ProgressBar, progress_bar
from corral.training.setup import MakeGroups, MakeOptimizer, Setup, enter_training_mode
from corral.training.stopping import EarlyStopping
from corral.validation.metrics import Metric, MetricSpec, as_metric

Refit = Literal["steps", "epochs", "continue"]
Callback = Callable[[dict[str, Any]], object]

_SHARE_BEFORE_REFIT = 0.4  # of a time limit


@dataclass
class Run:
    """What ``train`` returns. For a population, figures and epochs are lists, one entry a member.

    Attributes:
        model: The model that was passed in, trained, in eval mode and with no hook left on it.
        history: For each epoch: ``phase``, ``epoch``, ``step``, ``train_loss`` (as trained on, noise
            included) and, with validation data, ``valid_loss`` and the metric, such as ``valid_accuracy``.
        best_epoch: The epoch that early stopping chose.
        best_loss: Its validation loss.
        diverged: The members of a population whose weights are not finite.
        best_metric: The metric at the best epoch, if one was given.
    """

    model: nn.Module
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    best_epoch: Any = None
    best_loss: Any = None
    diverged: list[int] = field(default_factory=list)
    best_metric: Any = None


def train(
    model: nn.Module,
    data: Data,
    *,
    valid: Data = None,
    recipe: Recipe | Regularizer | None = None,
    loss: LossSpec | Mapping[str, LossSpec] | None = None,
    metric: MetricSpec | None = None,
    unlabelled: Data = None,
    epochs: int = 100,
    patience: int = 10,
    refit: Refit | None = None,
    optimizer: MakeOptimizer | None = None,
    lr: float | Sequence[float] | None = 1e-3,
    schedule: RateSchedule = constant_rate,
    warmup: float = 0.0,
    layer_decay: float | None = None,
    parameter_groups: MakeGroups | None = None,
    prepare: Callable[[nn.Module], object] | None = None,
    max_grad_norm: float | None = None,
    batch_size: int = 64,
    accumulation: int = 1,
    rows: Sequence[Tensor] | None = None,
    seed: int | Sequence[int] = 0,
    time_limit: float | None = None,
    device: str | torch.device | None = None,
    bfloat16: bool = False,
    callback: Callback | None = None,
    verbose: bool = True,
) -> Run:
    """Train ``model`` in place, stop early on ``valid``, and restore the best state.

    If the recipe averages the weights, the average is what gets scored and returned.

    Args:
        data: ``(x, y)``, ``(x, y, weight)`` or a dict that holds ``"labels"``: as tensors, or from a
            ``Dataset`` or a ``DataLoader``.
        valid: Validation data, in any of those forms. Without it, all ``epochs`` are run.
        loss: As for ``Objective``. By default cross-entropy or, for dicts, the model's own loss.
        metric: Chooses the best epoch in place of the loss: ``"accuracy"``, ``"balanced_accuracy"``,
            ``"f1"``, ``"roc_auc"``, ``"average_precision"``, ``"mae"``, a scikit-learn scorer, or a
            function of ``(outputs, targets)`` for which lower is better.
        unlabelled: Inputs without targets, for the terms that can learn from them.
        patience: How many epochs in a row may fail to improve.
        refit: How to use the validation rows afterwards. ``"steps"`` and ``"epochs"`` start again
            on all rows, for as many as were best. ``"continue"`` goes on with all rows until the
            loss on the validation rows is down to the old training loss, for ``epochs`` at most.
        optimizer: Called as ``optimizer(parameters, lr=lr)``; Adam by default.
        lr: One rate or, for a population, one for each member. ``None`` leaves it to the optimizer.
        schedule: From progress in [0, 1] to a factor on ``lr``.
        warmup: The share of the run over which the rate rises. ``schedule`` runs over the rest.
        layer_decay: Each block learns at this factor times the rate of the one above; the head, at ``lr``.
        parameter_groups: From the model to the optimizer's groups, in place of ``layer_decay``. A group's
            ``"lr_scale"`` is a factor on ``lr``.
        prepare: Called with the model once it is in training mode, to freeze layers or set weights.
        max_grad_norm: Clip the gradient to this norm before each step.
        accumulation: How many batches make one step. Each counts by its number of targets.
        rows: For a population, the rows of ``data`` that each member trains on.
        seed: For shuffles and noise; one for each member if you like. Global state is left alone.
        time_limit: Seconds for the whole call.
        device: Where to move the model; by default it stays where it is.
        bfloat16: Run the forward pass under autocast.
        callback: Called after each epoch with its entry in the history, while the model is as it is scored.
        verbose: Show progress on standard error, if that is a terminal.
    """
    _check_arguments(model, valid, epochs, refit, time_limit, metric, callback)
    started = time.monotonic()
    setup = Setup(
        recipe=recipe,
        loss=loss,
        optimizer=optimizer,
        lr=lr,
        schedule=schedule,
        batch_size=batch_size,
        seed=seed,
        unlabelled=unlabelled,
        bfloat16=bfloat16,
        warmup=warmup,
        layer_decay=layer_decay,
        parameter_groups=parameter_groups,
        max_grad_norm=max_grad_norm,
        accumulation=accumulation,
    )
    metric = None if metric is None else as_metric(metric)
    if device is not None:
        model.to(choose_device(device))
    enter_training_mode(model)
    if prepare is not None:
        prepare(model)
    source = setup.source(model, data)
    if source.tensors is not None:
        require_labels(source.tensors.y)
    validation = None if valid is None else setup.source(model, valid)
    everything = setup.source(model, joined(data, valid)) if refit else source
    initial = trainable_state(model) if refit in ("steps", "epochs") else None
    run, per_epoch = Run(model), setup.steps_per_epoch(source)

    with (
        seeded(setup.member_seeds(model)[0], source.device),
        progress_bar("Training", enabled=verbose) as bar,
    ):
        phases = _Phases(run, validation, metric, callback, bar)
        seconds = time_limit and time_limit * (_SHARE_BEFORE_REFIT if refit else 1)
        with _cleaned_up(setup.start(model, source, epochs * per_epoch, rows=rows, seconds=seconds)) as loop:
            phases.train_to_best(loop, per_epoch, patience)
            goal = evaluate(loop.objective, source.once()).loss.item() if refit == "continue" else None
        if refit:
            best_step, refit_per_epoch = (
                run.history[run.best_epoch - 1]["step"],
                setup.steps_per_epoch(everything),
            )
            growth = refit_per_epoch / per_epoch
            steps = {"steps": best_step, "epochs": best_step * growth, "continue": loop.steps * growth}[refit]
            if initial is not None:
                load_trainable_state(model, initial)
            seconds = time_limit and time_limit - (time.monotonic() - started)
            with _cleaned_up(setup.start(model, everything, round(steps), seconds=seconds)) as loop:
                phases.refit(loop, refit_per_epoch, goal)
    run.diverged = _diverged(model.eval())
    return run


@dataclass
class _Phases:
    """Runs the phases of ``train``, and records and reports their epochs."""

    run: Run
    validation: Source | None
    metric: Metric | None
    callback: Callback | None
    bar: ProgressBar

    def train_to_best(self, loop: Loop, per_epoch: int, patience: int) -> None:
        stopping = EarlyStopping(self.run.model, patience)
        for record in self._epochs(loop, per_epoch, "train"):
            if self.validation is None:
                self._report(loop, record)
                continue
            with loop.objective.averaged():
                loss, value = self._validate(loop, self.validation, record)
                stop = stopping.update(loss if self.metric is None else self.metric.as_loss(value))
            self._report(loop, record)
            if stop:
                break
        if self.validation is None:
            keep_average(loop.objective)
            return
        self.run.best_epoch = stopping.best_evaluation
        self.run.best_loss = self._at_best_epoch("valid_loss", default=math.inf)
        if self.metric is not None:
            self.run.best_metric = self._at_best_epoch(_key_of(self.metric), default=math.nan)
            if np.isnan(self.run.best_metric).all() and np.isfinite(record["valid_loss"]).any():
                raise CorralError(
                    f"The metric must be a number in some epoch, but {self.metric.name} never was. Check "
                    f"that the validation rows hold every class, or choose another metric."
                )
        stopping.restore()

    def refit(self, loop: Loop, per_epoch: int, goal: float | None) -> None:
        self.bar.update(description="Refitting")
        for record in self._epochs(loop, per_epoch, "refit"):
            if self.validation is not None and goal is not None:
                with loop.objective.averaged():
                    self._validate(loop, self.validation, record)
            self._report(loop, record)
            if goal is not None and record["valid_loss"] <= goal:
                break
        keep_average(loop.objective)

    def _epochs(self, loop: Loop, per_epoch: int, phase: str) -> Iterator[dict[str, Any]]:
        """Train an epoch at a time, and yield each one's entry in the history."""

        def show_progress() -> bool:
            self.bar.update(loop.progress)
            return False

        history = self.run.history
        for epoch in range(1, math.ceil(loop.steps / per_epoch) + 1):
            losses = loop.advance(min(epoch * per_epoch / loop.steps, 1.0), stop=show_progress)
            if losses is not None:
                record = {"phase": phase, "epoch": len(history) + 1, "step": loop.step}
                history.append(record | {"train_loss": losses.tolist()})
                yield history[-1]

    def _validate(self, loop: Loop, validation: Source, record: dict[str, Any]) -> Evaluation:
        result = evaluate(loop.objective, validation.once(), self.metric)
        record["valid_loss"] = result.loss.tolist()
        if self.metric is not None and result.metric is not None:
            record[_key_of(self.metric)] = result.metric.tolist()
        return result

    def _report(self, loop: Loop, record: dict[str, Any]) -> None:
        prefix = "valid_" if "valid_loss" in record else "train_"
        figures = [
            f"{name.removeprefix(prefix)} {value:.4g}"
            for name, value in record.items()
            if name.startswith(prefix) and isinstance(value, float)
        ]
        self.bar.update(note="  ".join([f"epoch {record['epoch']}", *figures]))
        if self.callback is not None:
            with loop.objective.averaged() as model, evaluating(model):
                self.callback(dict(record))

    def _at_best_epoch(self, key: str, default: float) -> Any:
        """``default`` stands in for a member that had no best epoch."""
        history, best = self.run.history, self.run.best_epoch
        if isinstance(best, int):
            return history[best - 1][key] if best else default
        return [history[epoch - 1][key][member] if epoch else default for member, epoch in enumerate(best)]


def _key_of(metric: Metric) -> str:
    return "valid_metric" if metric.name == "loss" else f"valid_{metric.name}"


@contextmanager
def _cleaned_up(loop: Loop) -> Iterator[Loop]:
    try:
        yield loop
    finally:
        loop.objective.zero_grad()
        loop.objective.remove()


def _diverged(model: nn.Module) -> list[int]:
    members = model.size if isinstance(model, Population) else 1
    trained = [weight for weight in model.parameters() if weight.requires_grad] or list(model.parameters())
    finite = torch.stack([weight.isfinite().reshape(members, -1).all(1) for weight in trained]).all(0)
    if not finite.any():
        raise CorralError(
            "Training diverged: the weights are not finite. Lower lr, or check the data for NaN."
        )
    return (~finite).nonzero().flatten().tolist()


def _check_arguments(
    model: Any,
    valid: Data,
    epochs: int,
    refit: str | None,
    time_limit: float | None,
    metric: Any,
    callback: Any,
) -> None:
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise CorralError(f"train needs an nn.Module with parameters, but got {model!r}.")
    if epochs < 1 or (time_limit is not None and not time_limit > 0):
        raise CorralError(f"Expected epochs >= 1 and time_limit > 0, but got {epochs} and {time_limit}.")
    if refit is not None and refit not in get_args(Refit):
        raise CorralError(f"refit must be one of {get_args(Refit)} or None, but got {refit!r}.")
    if refit and (valid is None or isinstance(model, Population)):
        raise CorralError(f"refit={refit!r} needs valid= and a single model. Give those, or leave refit out.")
    if metric is not None and valid is None:
        raise CorralError("metric= is measured on validation data, but there is none. Give valid= too.")
    if callback is not None and not callable(callback):
        raise CorralError(f"callback must be a function of one epoch's figures, but got {callback!r}.")
