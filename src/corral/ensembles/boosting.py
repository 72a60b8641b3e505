"""Boosting: members trained in sequence, each on what the earlier ones got wrong."""

import math
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import per_member
from corral.core.losses import CrossEntropy, LossSpec
from corral.core.trees import map_tensors
from corral.ensembles.combined import Ensemble, Stages, Vote
from corral.ensembles.members import check_count, in_memory, member_seeds, share_time, train_members
from corral.ensembles.outputs import Outputs
from corral.errors import CorralError
from corral.families.module import MakeModel, new_model
from corral.regularizers.prediction import find_correct
from corral.training.batches import Data, Examples, take
from corral.training.outputs import outputs_of
from corral.trials.types import NO_ROWS
from corral.validation.splits import Split

_LEAST_ERROR = 1e-10

Learn = Callable[[Examples, LossSpec], tuple[nn.Module, Tensor]]
"""Trains the next member, and returns it with its output on the training rows."""


def boost(
    make_model: MakeModel,
    data: Data,
    *,
    method: Literal["additive", "samme"] = "additive",
    rounds: int = 10,
    shrinkage: float = 1.0,
    loss: LossSpec = "cross_entropy",
    valid: Data = None,
    seed: int = 0,
    **options: Any,
) -> Ensemble:
    """Add weak members one at a time. This adds capacity, so give ``valid`` to choose how many to keep.

    Args:
        method: ``"additive"`` starts from the best constant, and fits each member by squared error to the
            targets less the prediction so far. ``"samme"``, for classes, reweights the rows towards
            the mistakes and takes a vote; it ends early at a member that is perfect or no better than chance.
        shrinkage: A factor on each member's weight.
        options: For ``train``, such as ``epochs``, ``lr`` and ``recipe``.

    Friedman, "Greedy function approximation", 2001. Zhu et al., "Multi-class AdaBoost", 2009.

    Example:
        >>> x = torch.randn(100, 4)
        >>> data = x, x.sum(1)
        >>> len(corral.boost(lambda: nn.Linear(4, 1), data, loss="mse", rounds=3, epochs=5).members)
        3
    """
    check_count("rounds", rounds)
    outputs, examples = Outputs(loss), in_memory(data)
    if method not in ("additive", "samme") or not 0 < shrinkage <= 1:
        raise CorralError(
            f"Expected method='additive' or 'samme', and shrinkage in (0, 1], "
            f"but got {method!r} and {shrinkage}."
        )
    if not (outputs.has_classes if method == "samme" else outputs.is_named):
        raise CorralError(
            f"Boosting needs a cross-entropy loss or, with method='additive', 'mse', but got {loss!r} "
            f"with method={method!r}."
        )
    seeds, options = iter(member_seeds(seed, rounds)), share_time(options, rounds)

    def learn(rows: Examples, loss: LossSpec) -> tuple[nn.Module, Tensor]:
        every_row = Split(np.arange(len(examples.y)), NO_ROWS)
        (model,) = train_members(make_model, rows, [every_row], [next(seeds)], loss, options)
        return model, outputs_of([model], rows.x)[0].cpu()

    sample = outputs_of([new_model(make_model, seed)], take(examples.x, slice(1))).cpu()
    ideal = outputs.ideal(sample[0].expand(len(examples.y), *sample.shape[2:]), examples.y)
    validation = None if valid is None else in_memory(valid)
    grow = _samme if method == "samme" else _additive
    ensembles = list(islice(grow(learn, outputs, examples, ideal, shrinkage), rounds))
    return ensembles[-1] if validation is None else _best(ensembles, validation)


def _samme(
    learn: Learn, outputs: Outputs, examples: Examples, ideal: Tensor, shrinkage: float
) -> Iterator[Ensemble]:
    """The ensemble after each round."""
    classes = ideal.shape[1] if isinstance(outputs.loss, CrossEntropy) else 2
    if ideal.ndim > 2 or (ideal[0].numel() > 1 and not isinstance(outputs.loss, CrossEntropy)):
        raise CorralError(
            f"SAMME needs one label an example, but the targets have shape {list(examples.y.shape)}. "
            f"Use method='additive'."
        )
    weights = _counts(examples, ideal).reshape(len(ideal), -1)[:, 0].double()
    members: list[nn.Module] = []
    votes: list[float] = []
    while True:
        weights = weights / weights.mean()
        member, output = learn(examples._replace(weight=weights.to(ideal.dtype)), outputs.loss)
        wrong = ~find_correct(outputs.loss, output[None], examples.y[None])[0].flatten()
        error = float(weights[wrong].sum() / weights.sum())
        if error >= 1 - 1 / classes:
            if members:
                return
            raise CorralError(
                f"SAMME needs members that beat chance, but the first has an error of {error:.1%} on "
                f"{classes} classes. Train it for longer, or use a larger model."
            )
        members.append(member)
        votes.append(shrinkage * (math.log((1 - error) / max(error, _LEAST_ERROR)) + math.log(classes - 1)))
        yield Vote(members, outputs.loss, votes)
        if not error:
            return
        weights = weights * (votes[-1] * wrong.double()).exp()


def _additive(
    learn: Learn, outputs: Outputs, examples: Examples, ideal: Tensor, shrinkage: float
) -> Iterator[Ensemble]:
    """The ensemble after each round."""
    counts = _counts(examples, ideal)
    mean = (ideal.nan_to_num() * counts).sum(0) / counts.sum(0).clamp_min(_LEAST_ERROR)
    offset = outputs.to_outputs(mean)
    so_far = offset.expand_as(ideal)
    members: list[nn.Module] = []
    steps: list[float] = []
    while True:
        prediction = outputs.to_predictions(so_far[None])[0]
        member, change = learn(examples._replace(y=ideal - prediction), "mse")
        steps.append(
            shrinkage * (_newton_step(outputs, so_far, change, examples) if outputs.has_classes else 1)
        )
        members.append(member)
        so_far = so_far + steps[-1] * change
        yield Stages(members, outputs.loss, torch.tensor(steps, dtype=torch.float64, device="cpu"), offset)


@torch.enable_grad()
def _newton_step(outputs: Outputs, start: Tensor, change: Tensor, examples: Examples) -> float:
    """How far to move logits along ``change``, which is on the scale of probabilities."""

    def loss_at(step: Tensor | float) -> Tensor:
        return outputs.losses((start + step * change)[None], examples)[0]

    zero = start.new_zeros((), requires_grad=True)
    (slope,) = torch.autograd.grad(loss_at(zero), zero, create_graph=True)
    (curvature,) = torch.autograd.grad(slope, zero)
    step = float(-slope.detach() / curvature.clamp_min(_LEAST_ERROR))
    while step and not loss_at(step) <= loss_at(0.0):  # where the loss is nearly straight, Newton overshoots
        step = step / 2 if abs(step) > _LEAST_ERROR else 0.0
    return step


def _counts(examples: Examples, ideal: Tensor) -> Tensor:
    """How much each entry of ``ideal`` counts."""
    present = (~ideal.isnan()).to(ideal.dtype)
    return present if examples.weight is None else present * per_member(examples.weight, ideal)


def _best(ensembles: list[Ensemble], valid: Examples) -> Ensemble:
    """A vote is judged by its errors, since its shares are not calibrated probabilities."""
    raw = outputs_of(list(ensembles[-1].members), valid.x)
    validation = map_tensors(lambda values: values.to(raw.device), valid)

    def score(ensemble: Ensemble) -> float:
        output = ensemble.combine(raw[: len(ensemble.members)])
        if isinstance(ensemble, Vote):
            return ensemble.outputs.error_rate(output, validation)
        return ensemble.outputs.losses(output[None], validation).item()

    return min(ensembles, key=score)
