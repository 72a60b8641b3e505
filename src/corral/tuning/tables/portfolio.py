"""The candidates to train, by effort and by the size of the table."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

from corral.core import Recipe
from corral.models.tabular import Architecture
from corral.regularizers import EMA, L2, Dropout, WeightDecay
from corral.tuning.tables.candidates import Candidate
from corral.tuning.tables.problem import Problem

Effort = Literal["fast", "default", "high"]

_MOST_LOOKUPS = 192


@dataclass(frozen=True)
class Style:
    """A candidate before it is sized to a table. ``length`` scales the steps, ``breadth`` the width."""

    decay: float
    dropout: float
    depth: int = 2
    breadth: float = 1.0
    length: float = 1.0
    step_functions: int = 2
    ranked: float = 0.5
    quantiles: int = 16
    muon_rate: float = 0.1
    lookup_rate: float = 0.02


@dataclass(frozen=True)
class Plan:
    """What an effort buys."""

    styles: tuple[Style, ...]
    folds: int
    length: float = 1.0


_SMOOTH = Style(decay=0.05, dropout=0.0, depth=3, breadth=1.5, ranked=0.0, lookup_rate=0.004)
_SHARP = Style(decay=0.05, dropout=0.05, depth=2, step_functions=3, quantiles=1)
_SPARE = Style(decay=0.4, dropout=0.1, ranked=1.0, length=0.7)
_NOISY = Style(decay=0.1, dropout=0.25, ranked=1.0, step_functions=0, length=0.7)

PLANS: dict[Effort, Plan] = {
    "fast": Plan((_SMOOTH, _SPARE), folds=4, length=0.6),
    "default": Plan((_SMOOTH, _SHARP, _SPARE, _NOISY), folds=4),
    "high": Plan((_SMOOTH, _SHARP, _SPARE, _NOISY), folds=8, length=2.0),
}


def candidates_for(problem: Problem, plan: Plan, recipe: Recipe | None = None) -> list[Candidate]:
    """The plan's styles, sized to the problem. A given ``recipe`` takes the place of each one's own."""
    if not problem.learned or not len(problem.judged) or not problem.layout.numbers + problem.layout.flags:
        return []
    rows, binned = problem.training_rows, len(problem.layout.bin_counts)
    batch_size = min(max(rows // 5, 16), 256 if rows < 50_000 else 512)
    steps = plan.length * max(7.5 * rows**0.5, 30)
    candidates = []
    for style in plan.styles:
        functions = min(style.step_functions, max(_MOST_LOOKUPS // max(binned, 1), 1))
        architecture = Architecture(
            round(64 * style.breadth), style.depth, functions, 4, style.ranked, style.quantiles
        )
        own = _recipe(style, problem) if recipe is None else recipe
        rates = {"muon_rate": style.muon_rate, "lookup_rate": style.lookup_rate}
        candidates.append(Candidate(own, architecture, round(steps * style.length), batch_size, **rates))
    return candidates


def _recipe(style: Style, problem: Problem) -> Recipe:
    parts = [WeightDecay(style.decay, on=nn.Linear), Dropout(style.dropout, on=nn.SiLU), EMA(0.9)]
    if problem.layout.level_counts:
        parts.append(L2(4 / problem.training_rows, on="levels"))
    return Recipe(*(part for part in parts if not part.is_off))
