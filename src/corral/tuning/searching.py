"""``corral.search``: a model factory and data in, a recipe and a trained model out."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from corral.core import Recipe, Regularizer
from corral.core.losses import LossSpec
from corral.core.randomness import seeded
from corral.data.atomic import PathLike
from corral.errors import CorralError
from corral.training.batches import Data
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.training.setup import MakeOptimizer
from corral.tuning.found import Found
from corral.tuning.journal import Journal
from corral.tuning.lab import Lab, Metric
from corral.tuning.material import Material, batch_size_for, make_folds
from corral.tuning.planning import Plan, counted_plan, timed_plan
from corral.tuning.proposals import propose
from corral.tuning.space import Scale, Space
from corral.tuning.study import Study, identify

_ADAM_RATES, _ANY_RATES = Scale(3e-4, 3e-2), Scale(1e-4, 1.0)
_ROUNDS, _EPOCHS, _STEP_BOUNDS = 4, 60, (300, 20_000)
_TIMED_EPOCHS, _FEWEST_TIMED_STEPS = 300, 2000
_FINAL_SHARE, _SMALL_REACH, _AMPLE_EPOCHS = 0.6, 4, 20
_FIRST_RATE, _FEW_WEIGHTS = 0.008, 100_000


def search(
    make_model: Callable[[], nn.Module],
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] = "cross_entropy",
    time_limit: float | None = None,
    seed: int = 0,
    space: Space | None = None,
    fixed: Recipe | Regularizer | None = None,
    lr: float | tuple[float, float] | None = None,
    optimizer: MakeOptimizer | None = None,
    metric: Metric | None = None,
    valid: Data = None,
    groups: Any = None,
    unlabelled: Data = None,
    epochs: int | None = None,
    rounds: int | None = None,
    batch_size: int | None = None,
    checkpoint: PathLike | None = None,
    device: str | torch.device = "auto",
    n_jobs: int | None = None,
) -> Found:
    """Find the regularizers, strengths and learning rate that suit a model, and train it with them.

    After Ctrl-C it returns the best model so far, with ``interrupted`` set.

    Args:
        make_model: Returns a new, untrained module at each call.
        data: ``(x, y)`` or ``(x, y, weight)`` as tensors, a ``Dataset`` or a ``DataLoader``.
        time_limit: Seconds for the whole call. The work is sized to use them.
        space: What to search, in place of what ``propose_space`` gives.
        fixed: Parts that every recipe holds. Others of their classes are not searched.
        lr: One rate, or the lowest and the highest to try.
        optimizer: Called as ``optimizer(parameters, lr=lr)``; Adam by default.
        metric: ``metric(output, y)`` to minimise in place of the loss, over many rows at once.
        valid: Rows to judge on in place of folds. Half choose, half score, and none is trained on.
        groups: One for each row. Rows of one group are held out together.
        unlabelled: Inputs without targets. They are used if validation shows that they help.
        epochs: The most that any network trains for.
        rounds: The most rounds of trials: by default 4, or as many as the time limit allows.
        checkpoint: A file of finished trials, from which the same call resumes after a kill.
        n_jobs: How many cores to use; by default as many as torch does.

    Example:
        >>> x = torch.randn(200, 8)
        >>> found = corral.search(lambda: nn.Linear(8, 2), (x, (x[:, 0] > 0).long()), epochs=5, rounds=1)
        >>> found.model
        Linear(in_features=8, out_features=2, bias=True)
    """
    _check_numbers(time_limit, space, seed, epochs=epochs, rounds=rounds, batch_size=batch_size)
    budget, rates, seed = Budget(time_limit), _rates(lr, optimizer), int(seed) % 2**63
    place = choose_device(device)
    with seeded(seed, place), torch.inference_mode(False):
        lab = _make_lab(make_model, data, loss, unlabelled, optimizer, place, batch_size, metric, n_jobs)
        if time_limit is not None and not (batch_size or lab.material.batch_size):
            lab = _with_timed_batches(lab)
        folds = make_folds(
            lab.material, None if valid is None else Material(valid, place), groups, lab.batch_size, seed
        )
        space = Space(propose(lab) if space is None else space, Recipe() if fixed is None else fixed)
        journal = Journal()
        if checkpoint is not None:
            journal = Journal(checkpoint, identify(lab, folds, space, rates, seed, time_limit, epochs))
        study = Study(lab, folds, space, rates, seed, budget, journal, _first_rate(lab, lr, rates))
        with suppress(KeyboardInterrupt), budget.interruptible():
            _conduct(study, epochs, rounds)
        if study.best is None:
            raise KeyboardInterrupt
        return Found.of(study, study.best)


def propose_space(
    make_model: Callable[[], nn.Module],
    data: Data,
    *,
    loss: LossSpec | Mapping[str, LossSpec] = "cross_entropy",
    unlabelled: Data = None,
    optimizer: MakeOptimizer | None = None,
    device: str | torch.device = "auto",
) -> Space:
    """The space that ``search`` would use, to read, narrow or extend."""
    place = choose_device(device)
    with seeded(0, place), torch.inference_mode(False):
        return propose(_make_lab(make_model, data, loss, unlabelled, optimizer, place))


def _conduct(study: Study, epochs: int | None, rounds: int | None) -> None:
    lab, budget = study.lab, study.budget
    per_epoch = len(study.folds.check.train) / lab.batch_size
    longest = math.ceil((epochs or 0) * per_epoch)
    if (seconds := budget.share(_FINAL_SHARE)) is None:
        longest = longest or min(max(round(_EPOCHS * per_epoch), _STEP_BOUNDS[0]), _STEP_BOUNDS[1])
        plan = counted_plan(lab, longest, rounds or _ROUNDS)
        study.run_race(plan, rounds or _ROUNDS, None, 0.0)
        study.finish(lab, longest)
        return
    longest = longest or max(round(_TIMED_EPOCHS * per_epoch), _FEWEST_TIMED_STEPS)
    pace = study.pace(lab, stack=True)
    alone = study.pace(lab, stack=False) if lab.stack_size > 1 else pace

    def plan_for(final_steps: int) -> tuple[Plan, float]:
        final_seconds = min(alone.seconds(final_steps) * study.final_waves(lab), seconds)
        return timed_plan(
            lab, budget, pace, (budget.share(0.97) or 0) - final_seconds, final_steps
        ), final_seconds

    affordable, ample = max(int(seconds / alone.step / 1.1), 1), math.ceil(_AMPLE_EPOCHS * per_epoch)
    # A small network gains less from more length than from a recipe that was tried near its length.
    small = lab.stack_size > 1 and affordable // study.final_waves(lab) >= ample
    plan, final_seconds = plan_for(min(longest, affordable // (study.final_waves(lab) if small else 1)))
    if small and plan.ladder:
        plan, final_seconds = plan_for(min(max(_SMALL_REACH * plan.ladder[-1][1], ample), plan.final_steps))
        longest = min(longest, 2 * plan.final_steps)
    plan = Plan(**study.remembered("plan", asdict(plan)))
    study.run_race(plan, rounds, pace, final_seconds)
    # Where time is what limits the final training, the clock ends it.
    study.finish(lab, longest, alone, one_model=not small)


def _with_timed_batches(lab: Lab) -> Lab:
    """A small network's step costs much the same whatever its rows, so more of them buy more trials."""
    larger = replace(lab, batch_size=batch_size_for(lab.material.rows, cheap_rows=True))
    return larger if lab.traits.stacks and larger.traits.stacks else lab


def _first_rate(lab: Lab, lr: Any, rates: Scale) -> float | None:
    """Adam's best rate falls as layers widen."""
    if lr is not None or rates is not _ADAM_RATES:
        return None
    return _FIRST_RATE * min(_FEW_WEIGHTS / lab.traits.weights, 1) ** 0.5


def _make_lab(
    make_model: Callable[[], nn.Module],
    data: Data,
    loss: Any,
    unlabelled: Data,
    optimizer: MakeOptimizer | None,
    device: torch.device,
    batch_size: int | None = None,
    metric: Metric | None = None,
    n_jobs: int | None = None,
) -> Lab:
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise CorralError(
            f"A search trains many models, so it takes a function that makes one, but got "
            f"{type(make_model).__name__}. Pass lambda: MyModel(...)."
        )
    material = Material(data, device)
    batch_size = batch_size or material.batch_size or batch_size_for(material.rows)
    extra = None if unlabelled is None else Material(unlabelled, device, labelled=False)
    lab = Lab(make_model, material, loss, batch_size, count_workers(n_jobs, device), optimizer, metric, extra)
    one, other = ({each for each in lab.build(0).parameters() if each.requires_grad} for _ in range(2))
    if one & other:
        raise CorralError(
            "make_model must build a new model at each call, but two of its models share trainable weights. "
            "Build the layers inside it, or return copy.deepcopy(model)."
        )
    return lab


def _rates(lr: Any, optimizer: MakeOptimizer | None) -> Scale:
    if lr is None:
        name = getattr(getattr(optimizer, "func", optimizer), "__name__", "")
        return _ADAM_RATES if optimizer is None or "Adam" in name else _ANY_RATES
    ends = tuple(lr) if isinstance(lr, tuple | list) else (lr, lr)
    if (
        len(ends) != 2
        or not all(isinstance(end, Real) for end in ends)
        or not 0 < ends[0] <= ends[1] < math.inf
    ):
        raise CorralError(f"lr must be a rate above 0, or the lowest and the highest to try, but got {lr!r}.")
    return Scale(float(ends[0]), float(ends[1]))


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
