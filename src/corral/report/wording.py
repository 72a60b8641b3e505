"""A report's findings in plain words."""

import math
from collections.abc import Sequence

from corral.report.contents import BackboneFindings, Constraints, Effect, Findings

_NEGLIGIBLE = 0.02  # of the plain network's loss


def number(value: float) -> str:
    """Three significant digits, without an exponent where people would not write one."""
    if not math.isfinite(value) or abs(value) >= 1e12 or 0 < abs(value) < 1e-5:
        text = f"{value:.2g}"
    else:
        text = f"{value:,.{max(2 - math.floor(math.log10(abs(value))), 0) if value else 0}f}"
    return text.replace("-", "−")


def short_name(part: str) -> str:
    """``"corral.Dropout(0.2)"`` as ``"Dropout"``."""
    return part.removeprefix("corral.").partition("(")[0]


def rise(findings: Findings | BackboneFindings, gain: float) -> str:
    """A change of loss, in percent of the loss with the whole recipe."""
    percent = 100 * gain / (abs(findings.ablated_loss) or 1.0)
    if percent > 1e6:
        return "diverged"
    return f"{percent:+,.{int(abs(percent) < 9.95)}f}%".replace("-", "−")


def skill(name: str, value: float) -> str:
    return f"{value:.1%}" if name == "accuracy" else f"{round(value, 3) + 0:.3f}".replace("-", "−")


def verdict(findings: Findings) -> list[str]:
    """A headline, then the sentences that back it."""
    estimate, plain = findings.estimate, findings.curves["plain"]
    ending = (
        f"Left to train, its {findings.loss_name} ends at {number(plain.training[-1])} on its "
        f"training rows and {number(plain.held_out[-1])} on rows that it has not seen."
    )
    headline, advice = {
        "overfits": ("Without regularization, the network overfits.", ""),
        "underfits": (
            "Without regularization, the network underfits.",
            " Unless the rest is noise, a larger network or longer training may gain more than a recipe.",
        ),
        "neither": ("Without regularization, the network neither overfits nor underfits much.", ""),
    }[findings.fit]
    expected = (
        f"On new data, expect the delivered model's {findings.loss_name} to be {number(estimate.value)} "
        f"({number(estimate.low)} to {number(estimate.high)}). A constant predictor has "
        f"{number(findings.constant_loss)}."
    )
    if not findings.has_skill:
        nothing = "Either the inputs say little about the target, or there are too few rows to tell."
        return ["The model shows no skill over a constant predictor.", expected, nothing]
    return [headline, ending + advice, expected]


def backbone_verdict(backbone: BackboneFindings) -> str:
    if backbone.network_weight == 1:
        return "The built-in network does better without the pretrained backbone."
    if backbone.overall.verdict != "helped":
        return "The pretrained backbone has no measurable effect."
    gain = backbone.overall.gain.value
    return f"The pretrained backbone lowers the log loss by {gain / (backbone.ablated_loss + gain):.0%}."


def network_role(backbone: BackboneFindings) -> str:
    weight = backbone.network_weight
    role = f"has {weight:.0%} of the model's weight" if weight else "is not part of the model"
    return f"The sections below examine the built-in network, which {role}."


def effects(findings: Findings) -> str:
    overall = findings.overall
    change = f"{abs(overall.gain.value) / (abs(findings.ablated_loss + overall.gain.value) or 1):.0%}"
    sentences = [
        {
            "helped": f"The recipe lowers the {findings.loss_name} by {change}, beyond early stopping.",
            "hurt": f"In these runs the recipe raises the {findings.loss_name} by {change}.",
            "no measurable effect": "Beyond early stopping, the recipe as a whole has no measurable effect.",
        }[overall.verdict]
    ]
    if helpful := _names(findings.effects, "helped"):
        sentences.append(f"{helpful} helped.")
    if harmful := _names(findings.effects, "hurt"):
        sentences.append(f"{harmful} hurt.")
    if idle := _names(findings.effects, "no measurable effect"):
        sentences.append(f"{idle} had no measurable effect when switched off alone.")
    return " ".join(sentences)


def trade(findings: Findings) -> str:
    plain, regularized = findings.decompositions["plain"], findings.decompositions["regularized"]
    variance, bias = _move(plain.variance, regularized.variance), _move(plain.bias, regularized.bias)
    return f"With regularization, variance {variance}, and bias {bias}. The plain network's loss is 100%."


def stopping(findings: Findings) -> str:
    plain, regularized = (
        "to the end" if curve.stop == curve.steps[-1] else f"until step {curve.stop:,} of {curve.steps[-1]:,}"
        for curve in (findings.curves["plain"], findings.curves["regularized"])
    )
    if plain == regularized:
        return f"Both networks are worth training {plain}."
    return f"The plain network is worth training {plain}, and the regularized one {regularized}."


def calibration(findings: Findings) -> str:
    bins = findings.calibration or {}
    gaps = zip(bins["confidence"], bins["accuracy"], bins["rows"], strict=True)
    gap = sum(abs(said - right) * rows for said, right, rows in gaps) / sum(bins["rows"])
    return f"The stated confidence is {gap * 100:.1f} points from the share of right answers, on average."


def posedness(constraints: Constraints, findings: Sequence[Findings]) -> list[str]:
    """A summary, then its reasons and the remedy."""
    reasons = []
    if constraints.rank < constraints.columns:
        reasons.append(
            f"The {constraints.columns:,} numeric inputs have rank {constraints.rank:,}, so different "
            f"weights give the same predictions on these rows."
        )
    if any(each.separable for each in findings):
        reasons.append(
            "The plain network separates the classes of its training rows perfectly, so its loss keeps "
            "falling as its weights grow, without end."
        )
    size = f"The network has {constraints.weights:,} weights for {constraints.rows:,} rows."
    if not reasons:
        classes = any(each.calibration for each in findings)
        rank = "The numeric inputs have full rank." if constraints.columns else ""
        return [
            "The data shows no sign of being under-constrained.",
            rank + " No classes are perfectly separated." * classes,
        ]
    if constraints.remedies:
        remedy = f"{_listed(list(map(short_name, constraints.remedies)))} made it well posed."
    else:
        remedy = "No part of the recipe bounds the weights, so only stopping keeps them finite."
    return ["The problem is under-constrained.", size, *reasons, remedy]


def _move(before: float, after: float) -> str:
    if abs(after - before) < _NEGLIGIBLE:
        return f"stays near {after:.0%}"
    return f"{'falls' if after < before else 'rises'} from {before:.0%} to {after:.0%}"


def _names(measured: Sequence[Effect], wanted: str) -> str:
    """Two parts of one class are told apart by their arguments."""
    names = [short_name(each.part) for each in measured]
    listed = _listed(
        [
            name if names.count(name) == 1 else each.part.removeprefix("corral.")
            for name, each in zip(names, measured, strict=True)
            if each.verdict == wanted
        ]
    )
    return listed.replace(" Early", " early")


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
