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
from corral.report.contents import Effect, Interval
from corral.tuning.ablation import Arm, Arms, Rows, sweep
from corral.tuning.scoring import choose_stop, standard_error

_BOUNDING = (WeightDecay, L2, L1, GroupLasso, MaxNorm, NormBall, LabelSmoothing)
_FEWEST_ROWS_FOR_SKILL = 10
_MOST_RESIDUALS, _RANK_COLUMNS = 400, 1024
_CONFIDENCE_EDGES, _FEWEST_IN_BIN = (0.2, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 0.97), 15


@dataclass(frozen=True)
class Target:
    """What is known of a target apart from the arms.

    Attributes:
        estimate: The delivered model's loss, in the target's own units.
        in_units: From a mean loss to the target's own units.
        labels: Each held-out row's class, where the outputs are logits.
        values: Each held-out row's amount, where ``to_amounts`` gives the outputs on that scale.
    """

    name: str
    loss_name: str
    estimate: Interval
    constant_loss: float | None = None
    skill: contents.Skill | None = None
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


def interval(values: np.ndarray, weights: np.ndarray, units: np.ndarray) -> Interval:
    mean, margin = float(np.average(values, weights=weights)), 2 * standard_error(values, weights, units)
    return Interval(mean, max(mean - margin, min(float(values.min()), 0.0)), mean + margin)


def paired(rows: Rows, without: np.ndarray, with_it: np.ndarray) -> Interval:
    """The mean of ``without − with_it``. Its margin covers the rows or the members, whichever vary more."""
    gains = without - with_it
    error = standard_error(rows.pooled(gains), rows.weights, rows.units)
    own = [
        (each, weights)
        for each, weights in zip(gains, rows.held * rows.weights, strict=True)
        if weights.any()
    ]
    if len(own) > 1:
        means = [np.average(each, weights=weights) for each, weights in own]
        error = max(error, float(np.std(means, ddof=1)) / len(own) ** 0.5)
    mean = float(rows.mean(rows.pooled(gains)))
    return Interval(mean, mean - 2 * error, mean + 2 * error)


def mattered(recipe: Recipe, arms: Arms) -> list[Regularizer]:
    """The parts with a measurable effect, largest first."""
    full = arms[recipe]
    gains = [(paired(full.rows, arms[recipe.without(part)].stopped, full.stopped), part) for part in recipe]
    ordered = sorted(gains, key=lambda pair: -abs(pair[0].value))
    return [part for gain, part in ordered if gain.low > 0 or gain.high < 0]


def find(recipe: Recipe, arms: Arms, halves: Sequence[Arm] | None, target: Target) -> contents.Findings:
    """``halves`` are the plain arm and the regularized one, with members that share no training row."""
    full, plain = arms[recipe], arms[Recipe()]
    rows, unit = full.rows, target.in_units
    base, constant = float(rows.mean(rows.pooled(full.stopped))), float(rows.mean(rows.constant))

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
        has_skill=bool(bound < constant_loss and np.count_nonzero(rows.weights) >= _FEWEST_ROWS_FOR_SKILL),
        skill=target.skill,
        fit=_fit(plain, constant),
        ablated_loss=unit(base),
        overall=effect("The whole recipe", plain.stopped),
        effects=[*sorted(effects, key=lambda each: -each.gain.value), effect("Early stopping", full.ended)],
        curves={
            "plain": _curve(plain, unit, calibrated=False),
            "regularized": _curve(full, unit, calibrated=True),
        },
        decompositions=_decompositions(*halves) if halves else {},
        strengths=list(strength_curves()),
        separable=plain.separates,
        **_predictions(full, target),
    )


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
    rows, training = plain.rows, float(plain.training[-1, 0])
    curve = rows.mean(plain.pooled[:, 0])
    held, error = curve[-1], standard_error(plain.pooled[-1, 0], rows.weights, rows.units)
    # A few confident mistakes widen the error so much that a large ratio must count as evidence too.
    evident = held - training > 2 * error or held > 4 * training
    if evident and held - training > max(0.2 * abs(held), 0.01 * constant):
        return "overfits"
    wanting = training > 0.5 * constant or (len(curve) > 1 and held < 0.98 * curve[:-1].min())
    return "underfits" if wanting and held > 0.05 * constant else "neither"


def _curve(arm: Arm, unit: Callable[[float], float], calibrated: bool) -> contents.Curve:
    held = arm.rows.mean(arm.pooled)
    at = np.arange(len(held)), held.argmin(1) * calibrated
    training, held_out = ([unit(each) for each in losses[at].tolist()] for losses in (arm.training, held))
    return contents.Curve(list(arm.steps), training, held_out, arm.steps[int(held[at].argmin())])


def _decompositions(plain: Arm, regularized: Arm) -> dict[str, contents.Decomposition]:
    """Variance is how much better the members' mean output does than they do, and bias is the rest.

    For squared error, and for log loss over averaged logits, that gap does not depend on the labels.
    """
    rows, members = plain.rows, len(plain.rows.held)
    unstopped = -1, choose_stop(plain.pooled[-1:], rows.weights, plain.sharpness)[1]
    parts = {}
    for name, arm, at in (("plain", plain, unstopped), ("regularized", regularized, regularized.choice)):
        if arm.averaged is None:
            return {}
        total = float(rows.mean(arm.pooled[at]))
        gap = total - float(rows.mean(arm.averaged[at]))
        variance = min(max(gap * members / (members - 1), 0.0), total)
        parts[name] = total - variance, variance
    if not (whole := sum(parts["plain"])) > 0:
        return {}
    return {name: contents.Decomposition(bias / whole, rest / whole) for name, (bias, rest) in parts.items()}


def _predictions(arm: Arm, target: Target) -> dict[str, Any]:
    """Calibration and classes, or residuals, from the first member to hold each row out."""
    if arm.outputs is None:
        return {}
    (stop, factor), counted = arm.choice, arm.rows.weights > 0
    outputs = np.nan_to_num(arm.outputs[arm.rows.held.argmax(0), stop, np.arange(len(counted))])[counted]
    if target.values is not None:
        spread = slice(None, None, -(-len(outputs) // _MOST_RESIDUALS))
        predicted = target.to_amounts(outputs)[spread]
        residuals = target.values[counted][spread] - predicted
        return {"residuals": {"predicted": predicted.tolist(), "residual": residuals.tolist()}}
    if target.labels is None:
        return {}
    probabilities = torch.from_numpy(outputs * arm.sharpness[factor]).softmax(1).numpy()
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
