"""The splits that a search races on, and the one that it is scored on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from corral.core.trees import tensors
from corral.errors import CorralError
from corral.training.budget import Budget
from corral.trials.dataset import IndexedData, shuffled
from corral.trials.structure import read_rows
from corral.trials.types import NO_ROWS
from corral.validation.dependence import Dependence
from corral.validation.splits import RowStructure, Split, make_splits

FOLDS = 5

_FEWEST_ROWS = 10
_MOST_FOLDS = 100
_TIME_BLOCKS = 8
_COMPARISON_FOLDS = 3
_FEWEST_VALIDATION_ROWS, _MOST_VALIDATION_ROWS = 64, 2000
_MOST_VALIDATION_TARGETS = 20_000
_TRAINING_SAMPLE = 256
_READING_SHARE = 0.15  # of a time limit


@dataclass(frozen=True)
class Folds:
    """A search chooses on ``racing`` in rotation, and is scored on ``scoring``, which chose no recipe.

    Attributes:
        forward: Whether validation runs forward in time.
        every_row: All the data, for the final model; ``None`` if ``scoring`` already trains on it all.
        units: For each row, a code that rows which may err together share.
        dependence: A sign that the rows are not independent.
        comparison: Two splits that validate the same rows: one that ignores that sign, and one that heeds it.
    """

    racing: Sequence[Split]
    scoring: Split
    every_row: Split | None
    units: np.ndarray
    notes: Sequence[str] = ()
    dependence: Dependence | None = None
    comparison: Sequence[Split] = ()
    forward: bool = False


def make_folds(
    data: IndexedData,
    valid: IndexedData | None,
    classes: bool | None,
    seed: int,
    budget: Budget,
    count: int = FOLDS,
    **validation: Any,
) -> Folds:
    """Folds of the data or, with a validation set, its two halves, whose rows are numbered after the data's.

    Args:
        validation: The user's ``groups``, ``times`` and ``embargo``.
    """
    given = [name for name in ("groups", "times") if validation.get(name) is not None]
    if valid is not None and given:
        raise CorralError(
            f"Rows are held out by {given[0]} or by valid=, but both were given. Leave one out."
        )
    source = valid or data
    if source.rows < (needed := 2 if valid else _FEWEST_ROWS):
        raise CorralError(
            f"A search needs at least {needed} rows to hold some out, but got {source.rows}. Add data."
        )
    targets = sum(each.numel() for each in tensors(source.batches(source.sample(1), 1)[0].y))
    most = min(
        max(_MOST_VALIDATION_TARGETS // max(targets, 1), _FEWEST_VALIDATION_ROWS), _MOST_VALIDATION_ROWS
    )
    count = 2 if valid else max(count, min(math.ceil(source.rows / most), _MOST_FOLDS))
    arrays, notes = read_rows(source, Budget(budget.seconds_left(_READING_SHARE))), []
    if arrays.read < source.rows:
        notes.append(
            f"The time limit allowed a look for copies and classes in only {arrays.read:,} of the rows."
        )
    structure = arrays.structure(classes, count, **validation)
    dependence = None if given or valid else arrays.dependence(classes, structure)
    comparison: Sequence[Split] = (
        () if dependence is None else _comparison(dependence.structure(structure), most, seed)
    )
    if dependence is not None and dependence.kind == "windows" and _mixes_classes(structure, comparison[-1]):
        # Random folds of overlapping windows would reward the recipe that memorises best.
        structure = dependence.structure(structure)
        notes.append(f"Validation runs forward in time, as {dependence.description}.")

    def splits_of(structure: RowStructure) -> list[Split]:
        """The first is the one to score on: forward in time, the latest."""
        if structure.times is None:
            splits = make_splits(structure, count, seed, limit=FOLDS)
        else:
            splits = make_splits(structure, max(count, _TIME_BLOCKS), seed, limit=FOLDS)[::-1]
        return [each._replace(validation=np.sort(shuffled(each.validation, seed)[:most])) for each in splits]

    scoring, *racing = splits_of(structure)
    if not racing:
        raise CorralError(
            "A search needs two sets of rows to hold out, one to choose on and one to score on, but the "
            "times or the embargo leave only one. Give finer times, or a shorter embargo."
        )
    every_row, units = np.arange(data.rows), structure.independent_units
    if valid is not None:
        scoring, *racing = (Split(every_row, each.validation + data.rows) for each in (scoring, *racing))
        return Folds(racing, scoring, None, np.concatenate([every_row, units + data.rows]), notes)
    return Folds(
        racing,
        scoring,
        Split(every_row, NO_ROWS),
        units,
        notes,
        dependence,
        comparison,
        structure.times is not None,
    )


def _comparison(strict: RowStructure, most: int, seed: int) -> tuple[Split, Split]:
    train, validation = make_splits(strict, _COMPARISON_FOLDS, seed, limit=1)[0]
    validation = np.sort(shuffled(validation, seed)[: min(math.ceil(len(validation) / 2), most)])
    return Split(np.setdiff1d(np.arange(len(strict.units)), validation), validation), Split(train, validation)


def _mixes_classes(structure: RowStructure, split: Split) -> bool:
    """Rows in order of their class cannot be validated forward."""
    if structure.strata is None or not structure.strata_are_classes:
        return True
    return all(
        len(np.unique(structure.strata[rows])) > len(np.unique(structure.strata)) * 0.75 for rows in split
    )


def training_sample(split: Split) -> np.ndarray:
    """The training rows on which a trial's generalization gap is measured."""
    return shuffled(split.train, 0)[: min(_TRAINING_SAMPLE, len(split.validation))]


def batch_size_for(rows: int, cheap_rows: bool = False) -> int:
    """About the square root of the rows, as a power of two; up to 4 times that if a step's cost is fixed."""
    size = max(min(max(2 ** round(math.log2(max(rows, 1)) / 2), 16), 128, rows * 4 // 5), 1)
    return max(size, min(4 * size, 256, 2 ** int(math.log2(max(rows // 10, 1))))) if cheap_rows else size
