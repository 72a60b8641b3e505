"""The networks that a table fit trains, by effort and by the size of the table."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import nn

from corral.core import LinearSchedule, Recipe
from corral.data.encoding import Layout
from corral.families.table import TableFamily, TableSettings
from corral.models.tabular import Architecture
from corral.regularizers import EMA, L2, Dropout, InputNoise, MeanTeacher, SwapNoise, WeightDecay
from corral.training.budget import Effort
from corral.trials.types import TrialConfig

ADAM_LR = 0.02

_MOST_CURVES = 128  # step functions or waves, over all the columns
_LEVEL_PRECISION = 0.25
_ROWS_BEFORE_WIDENING = 50_000
_OUTPUTS_BEFORE_THINNING = 1000
_FEWEST_UNLABELLED = 0.25  # for each labelled row; fewer could not repay the time


@dataclass(frozen=True)
class Variant:
    """The hyperparameters in which the members of one population may differ."""

    decay: float
    dropout: float
    lookup_lr: float
    swap: float = 0.0


@dataclass(frozen=True)
class Student:
    """How a preset changes to learn from unlabelled rows as well, under a ``MeanTeacher``.

    Attributes:
        noise: The rate of ``SwapNoise`` and the deviation of ``InputNoise`` for the student.
        length: A factor on the steps.
    """

    architecture: Architecture
    strength: float
    noise: float
    length: int = 4


@dataclass(frozen=True)
class Preset:
    """A population before it is sized to a table. ``length`` scales its steps."""

    architecture: Architecture
    variants: tuple[Variant, ...]
    length: float = 1.0
    student: Student | None = None


@dataclass(frozen=True)
class Portfolio:
    """What an effort buys.

    Attributes:
        members: How many networks each configuration has, each validated on a fold of its own.
        variants: How many of each preset's variants are trained.
        length, width_factor: Factors on each preset's steps and width.
    """

    presets: tuple[Preset, ...]
    members: int = 4
    variants: int = 1
    length: float = 1.0
    width_factor: float = 1.0


_DEEP = Architecture(width=80, depth=3, step_functions=2, ranked=0.0, quantiles=1)
# Deep, on the numbers as they are and waves of them: for curves and smooth interactions.
_SMOOTH = Preset(
    replace(_DEEP, step_functions=0, waves=4),
    (Variant(decay=0.05, dropout=0.0, lookup_lr=0.004), Variant(decay=0.1, dropout=0.1, lookup_lr=0.001)),
    length=0.9,
    student=Student(_DEEP, strength=2.0, noise=0.15),
)
# On ranks, with lookups that learn fast: for skewed columns, thresholds and outliers, where trees do well.
_SHARP = Preset(
    Architecture(width=48, depth=2, step_functions=3, ranked=1.0),
    (
        Variant(decay=0.05, dropout=0.05, lookup_lr=0.02),
        Variant(decay=0.2, dropout=0.15, lookup_lr=0.005),
    ),
)
# Shallow and strongly decayed: for noisy tables with little more than an additive signal.
_PLAIN = Preset(
    Architecture(width=32, depth=1, step_functions=1, ranked=0.0, quantiles=1),
    (Variant(decay=0.5, dropout=0.0, lookup_lr=0.005), Variant(decay=1.5, dropout=0.1, lookup_lr=0.005)),
    length=0.5,
    student=Student(replace(_DEEP, width=64, depth=2, step_functions=0), strength=3.0, noise=0.15),
)
# The rest repay their time only at high effort.
# Broad and long, for tables with little noise.
_PATIENT = Preset(replace(_SMOOTH.architecture, width=112), (Variant(0.05, 0.0, 0.004, swap=0.03),), 2.7)
_BROAD_SHARP = Preset(replace(_SHARP.architecture, width=96), (Variant(0.05, 0.2, 0.02),), 2.0)
# Step functions that learn slowly, for interactions between thresholds.
_STEPPED = Preset(_DEEP, (Variant(0.05, 0.1, 0.004),), 1.8)
# Short waves, for columns such as a latitude, whose effect changes quickly.
_RIPPLED = Preset(
    replace(_SMOOTH.architecture, waves=6, frequency=6.0, quantiles=16), (Variant(0.05, 0.1, 0.004),), 1.35
)
# Shallow under swap noise, which spreads the weight over columns that say much the same.
_SPREAD = Preset(Architecture(width=64, depth=1, ranked=1.0), (Variant(0.2, 0.0, 0.005, swap=0.12),))
_BRIEF_SPREAD = Preset(replace(_SPREAD.architecture, width=32), (Variant(0.25, 0.0, 0.005, swap=0.12),), 0.6)

# The slowest presets come first, so that the cores end together.
PORTFOLIOS: dict[Effort, Portfolio] = {
    "fast": Portfolio((_SMOOTH, _SHARP), members=4, length=0.6),
    "default": Portfolio((_SMOOTH, _SHARP, _PLAIN), members=6),
    "high": Portfolio(
        (_PATIENT, _BROAD_SHARP, _STEPPED, _RIPPLED, _SMOOTH, _SHARP, _SPREAD, _BRIEF_SPREAD, _PLAIN),
        members=8,
    ),
}


def portfolio_for(effort: Effort, rows: int, outputs: int, device: torch.device) -> Portfolio:
    """With many rows or classes, one network that trains longer beats several. An accelerator has room."""
    portfolio = PORTFOLIOS[effort]
    if device.type != "cpu":
        return replace(portfolio, variants=2, width_factor=2.0)
    excess = max(_growth(rows) ** 0.6, outputs / _OUTPUTS_BEFORE_THINNING)
    return replace(portfolio, members=max(round(portfolio.members / excess), 1))


def _growth(rows: int) -> float:
    return max(rows / _ROWS_BEFORE_WIDENING, 1)


def batch_size_for(rows: int) -> int:
    return min(max(rows // 5, 16), 64 * round(4 * min(_growth(rows) ** 0.4, 4)))


def configs_for(
    family: TableFamily, portfolio: Portfolio, rows: int, recipe: Recipe | None = None
) -> list[TrialConfig]:
    """The presets, sized to so many training rows. A given ``recipe`` takes the place of each one's own.

    With enough unlabelled rows and no recipe, the presets that can learn from them come once more at the end.
    """
    if not family.heads or not family.layout.numbers + family.layout.flags:
        return []
    steps = portfolio.length * max(6.5 * rows**0.5, 30)
    width_factor = portfolio.width_factor * min(_growth(rows) ** 0.25, 3)
    sized = partial(_sized, layout=family.layout, width_factor=width_factor)
    configs, semi_supervised = [], []
    for preset in portfolio.presets:
        for variant in preset.variants[: portfolio.variants]:
            own = _recipe(variant, family.layout, rows) if recipe is None else recipe
            settings = TableSettings(sized(preset.architecture), variant.lookup_lr)
            configs.append(
                TrialConfig(own, ADAM_LR, round(steps * preset.length), batch_size_for(rows), settings)
            )
        if preset.student and recipe is None and _has_enough_unlabelled(family):
            architecture = sized(preset.student.architecture)
            semi_supervised.append(_as_student(configs[-portfolio.variants], preset.student, architecture))
    return configs + semi_supervised


def _sized(architecture: Architecture, layout: Layout, width_factor: float) -> Architecture:
    curves = _MOST_CURVES / max(len(layout.bin_counts), 1)
    return replace(
        architecture,
        width=16 * round(architecture.width * width_factor / 16),
        step_functions=min(architecture.step_functions, round(curves)),
        waves=min(architecture.waves, int(curves)),
    )


def _has_enough_unlabelled(family: TableFamily) -> bool:
    unlabelled = 0 if family.unlabelled is None else len(family.unlabelled.numbers)
    return unlabelled >= _FEWEST_UNLABELLED * len(family.weights)


def _as_student(config: TrialConfig, student: Student, architecture: Architecture) -> TrialConfig:
    steps = config.steps * student.length
    rising = LinearSchedule(0.0, student.strength, max(steps // 3, 1))
    teacher = MeanTeacher(rising, augment=(SwapNoise(student.noise), InputNoise(student.noise)), decay=0.9)
    settings = replace(config.settings, architecture=architecture)
    return replace(config, recipe=Recipe(config.recipe, teacher), steps=steps, settings=settings)


def _recipe(variant: Variant, layout: Layout, rows: int) -> Recipe:
    parts = [
        WeightDecay(variant.decay, on=nn.Linear),
        Dropout(variant.dropout, on=nn.SiLU),
        SwapNoise(variant.swap),
        EMA(0.9),
    ]
    if layout.level_counts:
        # A fixed prior on each level's vector weighs less against a mean over more rows.
        parts.append(L2(float(f"{_LEVEL_PRECISION / rows:.2g}"), on="levels"))
    return Recipe(*(part for part in parts if not part.is_off))
