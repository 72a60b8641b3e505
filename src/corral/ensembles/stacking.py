"""Stacking. Wolpert, "Stacked generalization", 1992."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import per_member
from corral.core.losses import LossSpec
from corral.core.trees import tensors
from corral.ensembles.combined import Ensemble, Sum
from corral.ensembles.members import (
    check_count,
    in_memory,
    member_seeds,
    share_time,
    train_members,
)
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.families.module import MakeModel
from corral.training.batches import Data, Examples, take
from corral.training.outputs import outputs_of
from corral.trials.structure import arrays_of
from corral.trials.types import NO_ROWS
from corral.validation.splits import Split, make_splits

_SOLVER_STEPS = 200


def stack_models(
    makers: Sequence[MakeModel],
    data: Data,
    *,
    folds: int | Tensor = 5,
    combiner: Literal["mean", "linear"] = "mean",
    loss: LossSpec = "cross_entropy",
    seed: int = 0,
    groups: Any = None,
    times: Any = None,
    embargo: Any = None,
    **options: Any,
) -> Ensemble:
    """Learn how to combine models from their out-of-fold predictions, and train each on all the rows.

    Args:
        makers: A function for each kind of model. Its folds and its final model are one population.
        folds: How many stratified folds, or each row's fold.
        groups, times, embargo: As for ``search``.
        combiner: A weighted ``"mean"`` of the predictions, or any ``"linear"`` function of the raw
            outputs, with a weight for each model and an offset.
        options: For ``train``, such as ``epochs``, ``lr`` and ``recipe``.

    Example:
        >>> x = torch.randn(100, 4)
        >>> makers = [lambda: nn.Linear(4, 1), lambda: nn.Sequential(nn.Linear(4, 1), nn.Sigmoid())]
        >>> ensemble = corral.stack_models(makers, (x, x.sum(1)), loss="mse", epochs=40, lr=0.1)
        >>> ensemble.weights.round().tolist()
        [1.0, 0.0]
    """
    if not isinstance(makers, Sequence) or not makers or combiner not in ("mean", "linear"):
        raise CorralError(
            f"Expected a list of functions that build models, and combiner='mean' or 'linear', but got "
            f"{makers!r} and {combiner!r}."
        )
    outputs, examples = Outputs(loss), in_memory(data)
    splitting, *seeds = member_seeds(seed, len(makers) + 1)
    splits = _splits(examples, folds, splitting, groups=groups, times=times, embargo=embargo)
    validated = [torch.from_numpy(split.validation) for split in splits]
    splits.append(Split(np.arange(len(next(tensors(examples)))), NO_ROWS))
    options, members, out_of_fold = share_time(options, len(makers)), [], []
    for make_model, own_seed in zip(makers, seeds, strict=True):
        own_seeds = member_seeds(own_seed, len(splits))
        *by_fold, member = train_members(make_model, examples, splits, own_seeds, outputs.loss, options)
        parts = [
            outputs_of([each], take(examples.x, rows)) for each, rows in zip(by_fold, validated, strict=True)
        ]
        members.append(member)
        out_of_fold.append(torch.cat(parts, 1).cpu().double())
    outputs_of(members, take(examples.x, slice(1)))  # refuses outputs of different shapes
    fit = _fit_mean if combiner == "mean" else _fit_linear
    return fit(members, outputs, torch.cat(out_of_fold), take(examples, torch.cat(validated)))


def _splits(examples: Examples, folds: int | Tensor, seed: int, **validation: Any) -> list[Split]:
    if not isinstance(folds, Tensor):
        check_count("folds", folds, least=2)
        splits = make_splits(arrays_of(examples).structure(None, folds, **validation), folds, seed)
        if not len(splits[0].validation):
            raise CorralError("Stacking needs rows to hold out, but the data has only one. Add data.")
        return splits
    if any(each is not None for each in validation.values()):
        raise CorralError(
            "Rows are held out by folds=, or by groups or times, but both were given. Leave one out."
        )
    rows, given = len(next(tensors(examples))), folds.cpu().numpy()
    if given.shape != (rows,) or len(np.unique(given)) < 2:
        raise CorralError(
            f"folds must put the {rows} rows in two or more folds, but it has shape {list(given.shape)} "
            f"and {len(np.unique(given))} distinct value(s)."
        )
    return [Split(np.flatnonzero(given != fold), np.flatnonzero(given == fold)) for fold in np.unique(given)]


def _fit_mean(members: list[nn.Module], outputs: Outputs, raw: Tensor, examples: Examples) -> Ensemble:
    predictions, logits = outputs.to_predictions(raw), raw.new_zeros(len(raw))

    def loss() -> Tensor:
        mean = (per_member(logits.softmax(0), raw) * predictions).sum(0, keepdim=True)
        return outputs.losses(outputs.to_outputs(mean), examples)

    _minimise(loss, [logits])
    return Ensemble(members, outputs.loss, logits.detach().softmax(0))


def _fit_linear(members: list[nn.Module], outputs: Outputs, raw: Tensor, examples: Examples) -> Ensemble:
    # Centred and scaled, so that the solver's problem is as well conditioned in any units.
    centre, unit = raw.mean(1, keepdim=True), raw.std(1).mean().clamp_min(1e-30)
    weights, shift = raw.new_full((len(raw),), 1 / len(raw)), torch.zeros_like(raw[0, 0])

    def offset() -> Tensor:
        return unit * shift + centre.mean(0)[0] - (per_member(weights, raw) * centre).sum(0)[0]

    def loss() -> Tensor:
        return outputs.losses(offset() + (per_member(weights, raw) * raw).sum(0, keepdim=True), examples)

    _minimise(loss, [weights, shift])
    return Sum(members, outputs.loss, weights.detach(), offset().detach())


@torch.enable_grad()
def _minimise(loss: Callable[[], Tensor], parameters: list[Tensor]) -> None:
    unit = loss().abs().clamp_min(1e-30)
    solver = torch.optim.LBFGS(
        [each.requires_grad_() for each in parameters],
        max_iter=_SOLVER_STEPS,
        tolerance_grad=1e-10,
        tolerance_change=1e-15,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        solver.zero_grad()
        value = (loss() / unit).sum()
        value.backward()
        return value

    solver.step(closure)
