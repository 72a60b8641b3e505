"""``corral.search``: a model factory and data in, a recipe and a trained model out."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch

from corral.core import Recipe, Regularizer
from corral.core.losses import LossSpec
from corral.core.randomness import seeded
from corral.data.atomic import PathLike
from corral.errors import CorralError, CorralWarning
from corral.families.module import MakeModel, ModuleFamily, check_independent, new_model
from corral.families.profile import has_classes
from corral.training.batches import Data
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.loop import flat_then_linear
from corral.training.parallel import count_workers
from corral.training.progress import progress_bar
from corral.training.setup import MakeOptimizer, Setup
from corral.trials.dataset import IndexedData
from corral.trials.fingerprints import digest
from corral.trials.journal import Journal
from corral.tuning.folds import batch_size_for, make_folds
from corral.tuning.found import Found, trial_row
from corral.tuning.from_scratch import conduct, rates_for, with_best_optimizer, with_timed_batches
from corral.tuning.progress import SearchProgress
from corral.tuning.proposals import propose
from corral.tuning.rates import given_rates
from corral.tuning.space import Space
from corral.tuning.study import Record, Study
from corral.validation.metrics import MetricSpec, as_metric

_AUGMENTS = (
    "The {} gives other inputs each time a row is read, so validation inputs are augmented too, and the "
    "scores are not those of clean inputs. Pass valid= with rows of its own and no random transform, or "
    "leave the transforms out of the Dataset and let the search choose them."
)


def search(
    make_model: MakeModel,
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] | None = None,
    time_limit: float | None = None,
    seed: int = 0,
    space: Space | None = None,
    fixed: Recipe | Regularizer | None = None,
    lr: float | tuple[float, float] | None = None,
    optimizer: MakeOptimizer | None = None,
    metric: MetricSpec | None = None,
    valid: Data = None,
    groups: Any = None,
    times: Any = None,
    embargo: Any = None,
    unlabelled: Data = None,
    epochs: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    warmup: float = 0.0,
    max_grad_norm: float | None = None,
    accumulation: int = 1,
    checkpoint: PathLike | None = None,
    callback: Callable[[dict[str, Any]], Any] | None = None,
    verbose: bool = True,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
) -> Found:
    """Find the regularizers, strengths and learning rate that suit a model, and train it with them.

    After Ctrl-C it returns the best model so far, with ``interrupted`` set.

    Args:
        make_model: Returns a new, untrained module at each call.
        data: ``(x, y)`` or ``(x, y, weight)`` as tensors, a dict that holds ``"labels"``, or a ``Dataset``
            or a ``DataLoader`` that yields those.
        loss: As for ``Objective``. By default it is cross-entropy or, for dicts with labels, the model's own.
        time_limit: Seconds for the whole call. The work is sized to use them.
        space: What to search, in place of what ``propose_space`` gives.
        fixed: Parts that every recipe holds. Others of their classes are not searched.
        lr: One rate, or the lowest and the highest to try.
        optimizer: Called as ``optimizer(parameters, lr=lr)``; Adam by default.
        metric: What to choose by in place of the loss: a name such as ``"roc_auc"``, a scikit-learn scorer,
            or ``metric(output, y)`` over many rows at once, for which lower is better.
        valid: Rows to validate on in place of folds. Half choose, half score, and none is trained on.
        groups: One for each row. Rows of one group are held out together.
        times: Each row's time, to validate on later rows than those trained on.
        embargo: How much time before each validation block is not trained on, for overlapping windows.
        unlabelled: Inputs without targets. They are used if validation shows that they help.
        epochs: The most that any network trains for.
        rounds: The most rounds of trials: by default 4, or as many as the time limit allows.
        warmup, max_grad_norm, accumulation: As for ``train``.
        checkpoint: A file of finished trials, from which the same call resumes after a kill.
        callback: Is given each trial as it ends, as a dict with the columns of ``Found.trials``.
        verbose: Show progress, if standard error is a terminal.
        n_jobs: How many cores to use; by default as many as torch does.

    Example:
        >>> x = torch.randn(200, 8)
        >>> found = corral.search(lambda: nn.Linear(8, 2), (x, (x[:, 0] > 0).long()), epochs=5, rounds=1)
        >>> found.model
        Linear(in_features=8, out_features=2, bias=True)
    """
    _check_numbers(time_limit, space, seed, epochs=epochs, rounds=rounds, batch_size=batch_size)
    budget, seed, place = Budget(time_limit), int(seed) % 2**63, choose_device(device)
    rates = None if lr is None else given_rates(lr)
    setup = Setup(
        loss=loss,
        optimizer=optimizer,
        schedule=flat_then_linear,
        warmup=warmup,
        max_grad_norm=max_grad_norm,
        accumulation=accumulation,
    )
    with seeded(seed, place), torch.inference_mode(False), progress_bar("Searching", None, verbose) as bar:
        family = _make_family(make_model, data, setup, place, batch_size, valid, unlabelled)
        chose_batch = not (batch_size or family.data.batch_size)
        if time_limit is not None and chose_batch:
            family = with_timed_batches(family)
        classes = has_classes(family.loss)
        folds = make_folds(
            family.data, family.valid, classes, seed, budget, groups=groups, times=times, embargo=embargo
        )
        family = family.changed(units=folds.units, metric=None if metric is None else as_metric(metric))
        space = Space(propose(family) if space is None else space, Recipe() if fixed is None else fixed)
        if optimizer is None and lr is None:
            family = with_best_optimizer(family, space)
        rates = rates or rates_for(family, optimizer, chose_batch)
        journal, progress = Journal(), SearchProgress(bar, budget)
        if checkpoint is not None:
            settings = [folds.scoring, *folds.racing, repr(space), rates, seed, time_limit, epochs]
            journal = Journal(checkpoint, digest([*family.fingerprint(), *settings]))

        def on_record(record: Record) -> None:
            progress.show(row := trial_row(study, record), family.metric)
            if callback is not None:
                callback(row)

        study = Study(
            family,
            folds,
            space,
            rates,
            seed,
            budget,
            count_workers(n_jobs, place),
            journal,
            progress.advance,
            on_record,
        )
        if (family.valid or family.data).augments_at_random():
            study.warnings.append(_AUGMENTS.format("data" if valid is None else "validation set"))
        with suppress(KeyboardInterrupt), budget.interruptible():
            conduct(study, epochs, rounds, progress)
        if study.best is None:
            raise KeyboardInterrupt
        found = Found.of(study, study.best)
    for warning in study.warnings:
        warnings.warn(warning, CorralWarning, stacklevel=2)
    return found


def propose_space(
    make_model: MakeModel,
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] | None = None,
    unlabelled: Data = None,
    optimizer: MakeOptimizer | None = None,
    device: str | torch.device = "auto",
) -> Space:
    """The space that ``search`` would use, to read, narrow or extend."""
    place = choose_device(device)
    with seeded(0, place), torch.inference_mode(False):
        setup = Setup(loss=loss, optimizer=optimizer)
        return propose(_make_family(make_model, data, setup, place, unlabelled=unlabelled))


def _make_family(
    make_model: MakeModel,
    data: Data,
    setup: Setup,
    device: torch.device,
    batch_size: int | None = None,
    valid: Data = None,
    unlabelled: Data = None,
) -> ModuleFamily:
    model = new_model(make_model, 0, device)
    check_independent(model, new_model(make_model, 1, device))
    rows = IndexedData(data, device, model=model)
    setup = replace(
        setup,
        loss=(rows.own_loss or "cross_entropy") if setup.loss is None else setup.loss,
        batch_size=batch_size or rows.batch_size or batch_size_for(rows.rows),
    )
    return ModuleFamily(
        make_model,
        rows,
        setup,
        valid=None if valid is None else IndexedData(valid, device, model=model),
        unlabelled=None if unlabelled is None else IndexedData(unlabelled, device, labelled=False),
    )


def _check_numbers(time_limit: Any, space: Any, seed: Any, **counts: Any) -> None:
    if time_limit is not None and not (isinstance(time_limit, Real) and 0 < float(time_limit) < math.inf):
        raise CorralError(f"time_limit must be a number of seconds above 0, or None, but got {time_limit!r}.")
    if not isinstance(seed, Integral):
        raise CorralError(f"seed must be a whole number, but got {seed!r}.")
    for name, value in counts.items():
        if value is not None and not (isinstance(value, Integral) and int(value) > 0):
            raise CorralError(f"{name} must be a whole number above 0, or None, but got {value!r}.")
    if space is not None and not isinstance(space, Space):
        raise CorralError(f"space must be a corral.Space, but got {space!r}. For set parts, use fixed=.")
