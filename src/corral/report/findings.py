"""From the arms of an ablation to what a report says."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe, Regularizer
from corral.regularizers import L1, L2, GroupLasso, LabelSmoothing, MaxNorm, NormBall, WeightDecay
from corral.report import contents
from corral.report.ablation import sweep
from corral.report.arms import Arm, Arms, paired
from corral.report.contents import Effect
from corral.validation.calibration import best_temperature, grid_of
from corral.validation.estimates import Interval, standard_error

_BOUNDING = (WeightDecay, L2, L1, GroupLasso, MaxNorm, NormBall, LabelSmoothing)
_FEWEST_ROWS_FOR_SKILL = 10
_MOST_RESIDUALS, _RANK_COLUMNS = 400, 1024
_CONFIDENCE_EDGES, _FEWEST_IN_BIN = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97), 15


@dataclass(frozen=True)
class Target:
    """What is known of a target apart from the arms.

    Attributes:
        estimate: The delivered model's loss, in the target's own units.
        beats_constant: Whether the user's metric shows skill, whatever the loss does.
        in_units: From a mean loss to the target's own units.
        labels: Each validation row's class, where the outputs are logits.
        values: Each validation row's amount, where ``to_amounts`` gives the outputs on that scale.
    """

    name: str
    loss_name: str
    estimate: Interval
    constant_loss: float | None = None
    skill: contents.Skill | None = None
    beats_constant: bool = False
    in_units: Callable[[float], float] = float
    labels: np.ndarray | None = None
    class_names: np.ndarray | None = None
    values: np.ndarray | None = None
    to_amounts: Callable[[np.ndarray], np.ndarray] = np.ravel


def from_score(score: Any) -> dict[str, Any]:
    """The fields of ``Target`` that an estimator's ``Score`` settles."""
    return {
        "loss_name": score.loss_name,
        "estimate": Interval(score.loss, *score.interval),
        "constant_loss": score.constant_loss,
        "skill": contents.Skill(score.skill_name, score.skill, score.constant_skill),
    }


def find(recipe: Recipe, arms: Arms, halves: Arms | None, target: Target) -> contents.Findings:
    """``halves`` holds the plain arm and the regularized one, with members that share no training row."""
    full, plain = arms[recipe], arms[Recipe()]
    rows, unit = full.rows, target.in_units
    base, constant = float(rows.mean(rows.out_of_fold(full.stopped))), float(rows.mean(rows.constant))

    def loss_of(losses: np.ndarray) -> Interval:
        ends = (base + gain for gain in paired(rows, losses, full.stopped))
        return Interval(*(unit(max(end, 0.0) if base >= 0 else end) for end in ends))

    def effect(name: str, losses: np.ndarray) -> Effect:
        return Effect(name, Interval(*(end - unit(base) for end in loss_of(losses))))

    def strength_curves() -> Iterator[contents.StrengthCurve]:
        for part in recipe:
            if (variants := sweep(recipe, part)) and all(each in arms for each in variants.values()):
                chosen = part.strengths_at(0)[0]
                ordered = sorted((variants | {chosen: recipe}).items(), reverse=part.off > chosen)
                points = dict([(part.off, recipe.without(part)), *ordered])
                losses = [loss_of(arms[each].stopped) for each in points.values()]
                yield contents.StrengthCurve(repr(part), list(points), losses, chosen)

    effects = [effect(repr(part), arms[recipe.without(part)].stopped) for part in recipe]
    constant_loss = unit(constant) if target.constant_loss is None else target.constant_loss
    # A paired comparison sees smaller gains than the estimate's own interval does.
    beats_constant = paired(rows, rows.constant[None], full.stopped).low > 0
    bound = target.estimate.value if beats_constant else target.estimate.high
    return contents.Findings(
        target.name,
        target.loss_name,
        target.estimate,
        constant_loss,
        has_skill=bool(
            (bound < constant_loss or target.beats_constant)
            and np.count_nonzero(rows.weights) >= _FEWEST_ROWS_FOR_SKILL
        ),
        skill=target.skill,
        fit=_fit(plain, constant),
        ablated_loss=unit(base),
        overall=effect("The whole recipe", plain.stopped),
        effects=[*sorted(effects, key=lambda each: -each.gain.value), effect("Early stopping", full.ended)],
        curves={
            "plain": _curve(plain, unit, calibrated=False),
            "regularized": _curve(full, unit, calibrated=True),
        },
        decompositions=_decompositions(halves[Recipe()], halves[recipe]) if halves else {},
        strengths=list(strength_curves()),
        separable=plain.separates,
        **_predictions(full, target),
    )


def as_code(recipe: Recipe) -> str:
    """Lines to paste that define ``recipe``."""
    return f"import corral\nimport torch\nfrom torch import nn\n\nrecipe = {recipe!r}"


def constraints(recipe: Recipe, rows: int, weights: int, inputs: Tensor | None) -> contents.Constraints:
    """``inputs`` are rows of numbers. The rank is left out where they are too few to show it for all rows."""
    remedies = [repr(part) for part in recipe if isinstance(part, _BOUNDING)]
    columns = rank = 0
    if (
        inputs is not None
        and 0 < inputs.shape[1] <= _RANK_COLUMNS
        and len(inputs) >= min(rows, 1.5 * inputs.shape[1])
    ):
        centred = inputs.cpu().double().nan_to_num()
        centred = centred - centred.mean(0)
        scaled = centred / centred.norm(dim=0).clamp_min(1e-30)
        columns, rank = inputs.shape[1], int((torch.linalg.eigvalsh(scaled.T @ scaled) > 1e-10).sum())
    return contents.Constraints(rows, weights, columns, rank, remedies)


def selection(penalty: Regularizer, names: Sequence[str], sizes: np.ndarray) -> contents.Selection:
    """A feature with several inputs is as large as the largest."""
    largest = dict.fromkeys(names, 0.0)
    for name, size in zip(names, (sizes / (sizes.max() or 1)).tolist(), strict=True):
        largest[name] = max(largest[name], size)
    kept = {name: size for name, size in sorted(largest.items(), key=lambda pair: -pair[1]) if size > 0}
    dropped = [name for name in largest if name not in kept]
    return contents.Selection(repr(penalty).removeprefix("corral."), kept, dropped)


def _fit(plain: Arm, constant: float) -> contents.Fit:
    rows, uncalibrated = plain.rows, plain.training.shape[1] // 2
    training, curve = float(plain.training[-1, uncalibrated]), rows.mean(plain.out_of_fold[:, uncalibrated])
    validation, error = (
        curve[-1],
        standard_error(plain.out_of_fold[-1, uncalibrated], rows.weights, rows.units),
    )
    # A few confident mistakes widen the error so much that a large ratio must count as evidence too.
    evident = validation - training > 2 * error or validation > 4 * training
    if evident and validation - training > max(0.2 * abs(validation), 0.01 * constant):
        return "overfits"
    wanting = training > 0.5 * constant or (len(curve) > 1 and validation < 0.98 * curve[:-1].min())
    return "underfits" if wanting and validation > 0.05 * constant else "neither"


def _curve(arm: Arm, unit: Callable[[float], float], calibrated: bool) -> contents.Curve:
    validation = arm.rows.mean(arm.out_of_fold)
    at = np.arange(len(validation)), validation.argmin(1) if calibrated else validation.shape[1] // 2
    training, on_validation = (
        [unit(each) for each in losses[at].tolist()] for losses in (arm.training, validation)
    )
    return contents.Curve(list(arm.steps), training, on_validation, arm.steps[int(validation[at].argmin())])


def _decompositions(plain: Arm, regularized: Arm) -> dict[str, contents.Decomposition]:
    """Variance is how much better the members' mean output does than they do, and bias is the rest.

    For squared error, and for log loss over averaged logits, that gain does not depend on the labels.
    """
    rows, members = plain.rows, len(plain.rows.validated)
    unstopped = -1, int(best_temperature(plain.out_of_fold[-1], rows.weights))
    parts = {}
    for name, arm, at in (("plain", plain, unstopped), ("regularized", regularized, regularized.choice)):
        if arm.of_mean is None:
            return {}
        total = float(rows.mean(arm.out_of_fold[at]))
        gain = total - float(rows.mean(arm.of_mean[at]))
        variance = min(max(gain * members / (members - 1), 0.0), total)
        parts[name] = total - variance, variance
    if not (whole := sum(parts["plain"])) > 0:
        return {}
    return {name: contents.Decomposition(bias / whole, rest / whole) for name, (bias, rest) in parts.items()}


def _predictions(arm: Arm, target: Target) -> dict[str, Any]:
    """Calibration and classes, or residuals, from the first member to be validated on each row."""
    if arm.outputs is None:
        return {}
    (stop, factor), counted = arm.choice, arm.rows.weights > 0
    outputs = np.nan_to_num(arm.outputs[arm.rows.validated.argmax(0), stop, np.arange(len(counted))])[counted]
    if target.values is not None:
        spread = slice(None, None, -(-len(outputs) // _MOST_RESIDUALS))
        predicted = target.to_amounts(outputs)[spread]
        residuals = target.values[counted][spread] - predicted
        return {"residuals": {"predicted": predicted.tolist(), "residual": residuals.tolist()}}
    if target.labels is None:
        return {}
    probabilities = torch.from_numpy(outputs * grid_of(arm.losses)[factor]).softmax(1).numpy()
    labels, confidence = target.labels[counted], probabilities.max(1)
    right = probabilities.argmax(1) == labels
    bins = _confidence_bins(confidence)
    classes = sorted(np.unique(labels).tolist(), key=lambda label: right[labels == label].mean())
    return {
        "calibration": {
            "confidence": [float(confidence[each].mean()) for each in bins],
            "accuracy": [float(right[each].mean()) for each in bins],
            "rows": [len(each) for each in bins],
        },
        "classes": {
            "name": [str(c if target.class_names is None else target.class_names[c]) for c in classes],
            "rows": [int((labels == label).sum()) for label in classes],
            "recall": [float(right[labels == label].mean()) for label in classes],
        },
    }


def _confidence_bins(confidence: np.ndarray) -> list[np.ndarray]:
    """Rows by rising confidence. A bin with too few joins the next."""
    order, cuts = confidence.argsort(), [0]
    for cut in confidence[order].searchsorted(_CONFIDENCE_EDGES).tolist():
        if min(cut - cuts[-1], len(order) - cut) >= _FEWEST_IN_BIN:
            cuts.append(cut)
    return np.split(order, cuts[1:])
