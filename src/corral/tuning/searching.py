"""``corral.search``: a model factory and data in, a recipe and a trained model out."""

import math
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from corral.core import Recipe, Regularizer
from corral.core.losses import LossSpec
from corral.core.randomness import seeded
from corral.data.atomic import PathLike
from corral.errors import CorralError, CorralWarning
from corral.families.module import MakeModel, ModuleFamily
from corral.families.profile import has_classes
from corral.training.batches import Data
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.loop import flat_then_linear
from corral.training.parallel import count_workers
from corral.training.progress import ProgressBar, progress_bar
from corral.training.setup import MakeOptimizer, Setup
from corral.trials.dataset import IndexedData
from corral.tuning.folds import Folds, batch_size_for, make_folds
from corral.tuning.found import Found, trial_row
from corral.tuning.from_scratch import conduct, rates_for, with_best_optimizer, with_timed_batches
from corral.tuning.pretrained.detection import load_model
from corral.tuning.pretrained.searching import learns_from_scratch, search_pretrained, space_for
from corral.tuning.progress import SearchProgress
from corral.tuning.proposals import propose
from corral.tuning.rates import given_rates
from corral.tuning.request import Request
from corral.tuning.space import Space
from corral.tuning.study import Study
from corral.validation.metrics import MetricSpec, as_metric

_AUGMENTS = (
    "The {} gives other inputs each time a row is read, so validation inputs are augmented too, and the "
    "scores are not those of clean inputs. Pass valid= with rows of its own and no random transform, or "
    "leave the transforms out of the Dataset and let the search choose them."
)
_SEEDS_ITSELF = (
    "make_model gives the same weights at each call, but they look untrained and a fine-tuning rate did no "
    "better than a higher one, so the model was trained from scratch. To fine-tune it, pass pretrained=True."
)


def search(
    make_model: MakeModel,
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] | None = None,
    pretrained: bool | None = None,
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
        make_model: Returns a new module at each call, untrained or pretrained.
        data: ``(x, y)`` or ``(x, y, weight)`` as tensors, a dict that holds ``"labels"``, or a ``Dataset``
            or a ``DataLoader`` that yields those.
        loss: As for ``Objective``. By default it is cross-entropy or, for dicts with labels, the model's own.
        pretrained: Whether to fine-tune. By default it is so if two calls of ``make_model`` with different
            seeds agree on most weights.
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
        rounds: The most rounds of trials: by default 4, or 2 for fine-tuning, or more if a time limit allows.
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
        model, template = load_model(make_model, place, pretrained)
        family = _make_family(make_model, model, data, setup, place, batch_size, valid, unlabelled)
        classes = has_classes(family.loss)
        folds = make_folds(
            family.data, family.valid, classes, seed, budget, groups=groups, times=times, embargo=embargo
        )
        family = replace(family, units=folds.units, metric=None if metric is None else as_metric(metric))
        request = Request(
            space=space,
            fixed=Recipe() if fixed is None else fixed,
            rates=rates,
            seed=seed,
            time_limit=time_limit,
            epochs=epochs,
            rounds=rounds,
            chose_batch=not (batch_size or family.data.batch_size),
            told_pretrained=bool(pretrained),
            checkpoint=checkpoint,
            callback=callback,
            verbose=verbose,
            workers=count_workers(n_jobs, place),
        )
        if (family.valid or family.data).augments_at_random():
            request.warnings.append(_AUGMENTS.format("data" if valid is None else "validation set"))
        if template is None:
            found = _search_from_scratch(family, folds, request, budget, bar)
        elif template.looks_untrained and learns_from_scratch(family, template, folds, request, budget):
            found = _search_from_scratch(family, folds, request, budget, bar)
            found = replace(found, notes=(*found.notes, _SEEDS_ITSELF))
        else:
            found = search_pretrained(family, template, folds, request, budget, bar)
    for warning in request.warnings:
        warnings.warn(warning, CorralWarning, stacklevel=2)
    return found


def propose_space(
    make_model: MakeModel,
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] | None = None,
    pretrained: bool | None = None,
    unlabelled: Data = None,
    optimizer: MakeOptimizer | None = None,
    device: str | torch.device = "auto",
) -> Space:
    """The space that ``search`` would use, to read, narrow or extend."""
    place = choose_device(device)
    with seeded(0, place), torch.inference_mode(False):
        setup = Setup(loss=loss, optimizer=optimizer)
        model, template = load_model(make_model, place, pretrained)
        family = _make_family(make_model, model, data, setup, place, unlabelled=unlabelled)
        return (
            propose(family) if template is None or template.looks_untrained else space_for(family, template)
        )


def _search_from_scratch(
    family: ModuleFamily, folds: Folds, request: Request, budget: Budget, bar: ProgressBar
) -> Found:
    optimizer = family.setup.optimizer
    if request.time_limit is not None and request.chose_batch:
        family = with_timed_batches(family)
    space = Space(propose(family) if request.space is None else request.space, request.fixed)
    if optimizer is None and request.rates is None:
        family = with_best_optimizer(family, space)
    rates = request.rates or rates_for(family, optimizer, request.chose_batch)
    progress = SearchProgress(bar, budget)
    study = Study(
        family,
        folds,
        space,
        rates,
        request.seed,
        budget,
        request.workers,
        request.journal(family, folds, space, rates),
        progress.advance,
        lambda record: request.announce(trial_row(study, record), progress, family.metric),
        warnings=request.warnings,
    )
    with suppress(KeyboardInterrupt), budget.interruptible():
        conduct(study, request.epochs, request.rounds, progress)
    if study.best is None:
        raise KeyboardInterrupt
    return Found.of(study, study.best)


def _make_family(
    make_model: MakeModel,
    model: nn.Module,
    data: Data,
    setup: Setup,
    device: torch.device,
    batch_size: int | None = None,
    valid: Data = None,
    unlabelled: Data = None,
) -> ModuleFamily:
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
