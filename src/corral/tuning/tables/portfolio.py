"""The candidates to train, by effort and by the size of the table."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import nn

from corral.core import LinearSchedule, Recipe
from corral.models.tabular import Architecture
from corral.regularizers import EMA, L2, Dropout, InputNoise, MeanTeacher, SwapNoise, WeightDecay
from corral.tuning.tables.candidates import Candidate
from corral.tuning.tables.problem import Problem

Effort = Literal["fast", "default", "high"]

_MOST_CURVES = 128  # step functions or waves, over all the columns
_LEVEL_PRECISION = 0.25
_ROWS_BEFORE_WIDENING = 50_000
_FEWEST_UNLABELLED = 0.25  # for each labelled row; fewer could not repay the time


@dataclass(frozen=True)
class Variant:
    """The numbers in which the candidates of one population differ."""

    decay: float
    dropout: float
    lookup_rate: float
    swap: float = 0.0


@dataclass(frozen=True)
class Teaching:
    """How a style changes to learn from unlabelled rows as well, under a ``MeanTeacher``.

    Attributes:
        noise: The rate of ``SwapNoise`` and the deviation of ``InputNoise`` for the student.
        length: A factor on the steps.
    """

    architecture: Architecture
    strength: float
    noise: float
    length: int = 4


@dataclass(frozen=True)
class Style:
    """A population before it is sized to a table. ``length`` scales its steps."""

    architecture: Architecture
    variants: tuple[Variant, ...]
    length: float = 1.0
    teaching: Teaching | None = None


@dataclass(frozen=True)
class Plan:
    """What an effort buys.

    Attributes:
        members: How many networks each candidate has, each with a fold of its own held out.
        variants: How many of each style's variants are candidates.
        length, breadth: Factors on each style's steps and width.
    """

    styles: tuple[Style, ...]
    members: int = 4
    variants: int = 1
    length: float = 1.0
    breadth: float = 1.0


_DEEP = Architecture(width=80, depth=3, step_functions=2, ranked=0.0, quantiles=1)
# Deep, on the numbers as they are and waves of them: for curves and smooth interactions.
_SMOOTH = Style(
    replace(_DEEP, step_functions=0, waves=4),
    (Variant(decay=0.05, dropout=0.0, lookup_rate=0.004), Variant(decay=0.1, dropout=0.1, lookup_rate=0.001)),
    length=0.9,
    teaching=Teaching(_DEEP, strength=2.0, noise=0.15),
)
# On ranks, with lookups that learn fast: for skewed columns, thresholds and outliers, where trees do well.
_SHARP = Style(
    Architecture(width=48, depth=2, step_functions=3, ranked=1.0),
    (
        Variant(decay=0.05, dropout=0.05, lookup_rate=0.02),
        Variant(decay=0.2, dropout=0.15, lookup_rate=0.005),
    ),
)
# Shallow and strongly decayed: for noisy tables with little more than an additive signal.
_PLAIN = Style(
    Architecture(width=32, depth=1, step_functions=1, ranked=0.0, quantiles=1),
    (Variant(decay=0.5, dropout=0.0, lookup_rate=0.005), Variant(decay=1.5, dropout=0.1, lookup_rate=0.005)),
    length=0.5,
    teaching=Teaching(replace(_DEEP, width=64, depth=2, step_functions=0), strength=3.0, noise=0.15),
)
# The rest repay their time only at high effort.
# Broad and long, for tables with little noise.
_PATIENT = Style(replace(_SMOOTH.architecture, width=112), (Variant(0.05, 0.0, 0.004, swap=0.03),), 2.7)
_BROAD_SHARP = Style(replace(_SHARP.architecture, width=96), (Variant(0.05, 0.2, 0.02),), 2.0)
# Step functions that learn slowly, for interactions between thresholds.
_STEPPED = Style(_DEEP, (Variant(0.05, 0.1, 0.004),), 1.8)
# Short waves, for columns such as a latitude, whose effect changes quickly.
_RIPPLED = Style(
    replace(_SMOOTH.architecture, waves=6, frequency=6.0, quantiles=16), (Variant(0.05, 0.1, 0.004),), 1.35
)
# Shallow under swap noise, which spreads the weight over columns that say much the same.
_SPREAD = Style(Architecture(width=64, depth=1, ranked=1.0), (Variant(0.2, 0.0, 0.005, swap=0.12),))
_BRIEF_SPREAD = Style(replace(_SPREAD.architecture, width=32), (Variant(0.25, 0.0, 0.005, swap=0.12),), 0.6)

# The slowest styles come first, so that the cores end together.
PLANS: dict[Effort, Plan] = {
    "fast": Plan((_SMOOTH, _SHARP), members=4, length=0.6),
    "default": Plan((_SMOOTH, _SHARP, _PLAIN), members=6),
    "high": Plan(
        (_PATIENT, _BROAD_SHARP, _STEPPED, _RIPPLED, _SMOOTH, _SHARP, _SPREAD, _BRIEF_SPREAD, _PLAIN),
        members=8,
    ),
}


def plan_for(effort: Effort, rows: int, device: torch.device) -> Plan:
    """With many rows, one network that trains longer beats several. An accelerator has room for both."""
    plan = PLANS[effort]
    if device.type != "cpu":
        return replace(plan, variants=2, breadth=2.0)
    return replace(plan, members=max(round(plan.members / _growth(rows) ** 0.6), 1))


def _growth(rows: int) -> float:
    return max(rows / _ROWS_BEFORE_WIDENING, 1)


def candidates_for(problem: Problem, plan: Plan, recipe: Recipe | None = None) -> list[Candidate]:
    """The plan's styles, sized to the problem. A given ``recipe`` takes the place of each one's own.

    With enough unlabelled rows and no recipe, the styles that can learn from them come once more at the end.
    """
    if not problem.learned or not len(problem.judged) or not problem.layout.numbers + problem.layout.flags:
        return []
    rows = problem.training_rows
    batch_size = min(max(rows // 5, 16), 64 * round(4 * min(_growth(rows) ** 0.4, 4)))
    steps = plan.length * max(6.5 * rows**0.5, 30)
    sized = partial(_sized, problem=problem, breadth=plan.breadth * min(_growth(rows) ** 0.25, 3))
    candidates, taught = [], []
    for style in plan.styles:
        shape = sized(style.architecture), round(steps * style.length), batch_size
        for variant in style.variants[: plan.variants]:
            own = _recipe(variant, problem) if recipe is None else recipe
            candidates.append(Candidate(own, *shape, lookup_rate=variant.lookup_rate))
        if style.teaching and recipe is None and has_enough_unlabelled(problem):
            student = replace(candidates[-plan.variants], architecture=sized(style.teaching.architecture))
            taught.append(_taught(student, style.teaching))
    return candidates + taught


def _sized(architecture: Architecture, problem: Problem, breadth: float) -> Architecture:
    curves = _MOST_CURVES / max(len(problem.layout.bin_counts), 1)
    return replace(
        architecture,
        width=16 * round(architecture.width * breadth / 16),
        step_functions=min(architecture.step_functions, round(curves)),
        waves=min(architecture.waves, int(curves)),
    )


def has_enough_unlabelled(problem: Problem) -> bool:
    spare = 0 if problem.unlabelled is None else len(problem.unlabelled.numbers)
    return spare >= _FEWEST_UNLABELLED * len(problem.weights)


def _taught(candidate: Candidate, teaching: Teaching) -> Candidate:
    steps = candidate.steps * teaching.length
    rising = LinearSchedule(0.0, teaching.strength, max(steps // 3, 1))
    teacher = MeanTeacher(rising, augment=(SwapNoise(teaching.noise), InputNoise(teaching.noise)), decay=0.9)
    return replace(candidate, recipe=Recipe(candidate.recipe, teacher), steps=steps)


def _recipe(variant: Variant, problem: Problem) -> Recipe:
    parts = [
        WeightDecay(variant.decay, on=nn.Linear),
        Dropout(variant.dropout, on=nn.SiLU),
        SwapNoise(variant.swap),
        EMA(0.9),
    ]
    if problem.layout.level_counts:
        # A fixed prior on each level's vector weighs less against a mean over more rows.
        parts.append(L2(float(f"{_LEVEL_PRECISION / problem.training_rows:.2g}"), on="levels"))
    return Recipe(*(part for part in parts if not part.is_off))
