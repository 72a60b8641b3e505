"""Splitting rows for training and validation, so that the validation rows are really new."""

import datetime
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from corral.data.splits import as_seconds, group_codes, read_times
from corral.errors import CorralError
from corral.validation.copies import find_copies, merge_units
from corral.validation.targets import are_classes, strata_of

_USUAL_FOLDS = 6
_PLACED_ONE_BY_ONE = 1000
_MOST_INTERVAL_BLOCKS = 30
_FEWEST_INTERVAL_BLOCKS = 6


class Split(NamedTuple):
    """The indices of the rows to train on and of the rows to validate on, each in ascending order."""

    train: np.ndarray
    validation: np.ndarray


@dataclass(frozen=True, eq=False)
class RowStructure:
    """How rows are related, as far as splitting them is concerned.

    Attributes:
        units: A code from 0 for each row. The rows of one group or one set of copies share a code.
        strata: A code for each row, to be spread evenly over the folds.
        times: Each row's time as a number (seconds, for dates), if validation runs forward in time.
        embargo: How much time before a validation block is not trained on.
        grouped: Whether the units come from the user's groups.
        strata_are_classes: Whether a stratum of one row is the only example of a class.
    """

    units: np.ndarray
    strata: np.ndarray | None = None
    times: np.ndarray | None = None
    embargo: float = 0.0
    grouped: bool = False
    strata_are_classes: bool = False

    @cached_property
    def independent_units(self) -> np.ndarray:
        """The codes that intervals are taken over: ``units``, or contiguous blocks of time."""
        if self.times is None:
            return self.units
        embargoes = np.ptp(self.times) / self.embargo if self.embargo else math.inf
        return time_blocks(
            self.times, int(np.clip(embargoes, _FEWEST_INTERVAL_BLOCKS, _MOST_INTERVAL_BLOCKS))
        )


def row_structure(
    numbers: np.ndarray,
    codes: np.ndarray | None = None,
    *,
    targets: Any = None,
    classes: bool | None = None,
    groups: Any = None,
    times: Any = None,
    embargo: Any = None,
    n_folds: int = _USUAL_FOLDS,
) -> RowStructure:
    """Find the copies and strata among the rows, and read the user's groups or times.

    Args:
        numbers: The numeric inputs, ``[rows, p]``. NaN is a missing value.
        codes: Categories or tokens as integers, ``[rows, c]``.
        targets: Class indices, one-hot or multi-label rows, amounts, or sequences (which are not stratified).
        classes: Whether the targets are classes. By default the values decide.
        groups: A label for each row. Rows that share one are validated together.
        times: A number or a date for each row.
        embargo: In the units of ``times``; for dates, a timedelta or text such as ``"48h"``.
        n_folds: How many folds will be made. Copies are not joined into too few units to fill them.
    """
    n_rows = len(numbers)
    codes = np.empty((n_rows, 0), np.int32) if codes is None else codes
    if groups is not None and times is not None:
        raise CorralError("Rows are held out by groups or by times, but both were given. Leave one out.")
    if times is not None:
        times = read_times(_one_per_row(times, n_rows, "times"))
        return RowStructure(np.arange(n_rows), times=as_seconds(times), embargo=_read_embargo(embargo, times))
    if embargo is not None and embargo != 0:
        raise CorralError(f"An embargo needs each row's time, but {embargo!r} came without any. Pass times.")

    strata = None
    if targets is not None:
        targets = np.asarray(targets)
        if targets.shape[:1] != (n_rows,):
            raise CorralError(f"The targets need {n_rows:,} rows like the inputs, but have {targets.shape}.")
        classes = are_classes(targets) if classes is None else classes
        strata = strata_of(targets, classes)
    units = find_copies(numbers, codes, targets, bool(classes), n_folds)
    if groups is not None:
        units = join_groups(group_codes(_one_per_row(groups, n_rows, "groups")), units, n_folds)
    return RowStructure(units, strata, grouped=groups is not None, strata_are_classes=bool(classes))


def make_splits(structure: RowStructure, n_folds: int, seed: int, *, limit: int | None = None) -> list[Split]:
    """Stratified folds that keep units together or, given times, the later half of ``n_folds`` blocks.

    Too few units or times give fewer splits. Where nothing can be held out, the one split has no validation
    rows. ``limit`` keeps only that many splits: the first folds, or the latest blocks.
    """
    if structure.times is not None:
        splits = _forward_splits(structure.times, structure.embargo, n_folds)
        return splits if limit is None else splits[-limit:]
    sizes = np.bincount(structure.units)
    if len(sizes) < 2 and structure.grouped:
        raise CorralError("Validation by groups needs two or more groups, but every row is in the same one.")
    if min(len(sizes), n_folds) < 2:
        return [Split(np.arange(len(structure.units)), np.arange(0))]

    n_folds = min(n_folds, len(sizes))
    strata = np.zeros_like(structure.units) if structure.strata is None else pd.factorize(structure.strata)[0]
    unit_strata = np.empty(len(sizes), int)
    unit_strata[structure.units] = strata
    folds = _deal(sizes, unit_strata, n_folds, np.random.default_rng(seed))[structure.units]
    if structure.strata_are_classes and not structure.grouped:
        # The only example of a class is worth more to every model than to the score.
        alone = np.bincount(strata)[strata] == 1
        if len(np.unique(folds[~alone])) == n_folds:
            folds[alone] = -1
    return [Split(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(n_folds)[:limit]]


def time_blocks(times: np.ndarray, n_blocks: int) -> np.ndarray:
    """Each row's block, from 0 for the earliest, in near-equal sizes. Rows of one time share a block."""
    _, index, counts = np.unique(times, return_inverse=True, return_counts=True)
    middles = np.cumsum(counts) - counts / 2
    blocks = np.arange(len(counts)) if len(counts) <= n_blocks else middles * n_blocks // len(index)
    return np.unique(blocks, return_inverse=True)[1][index]


def join_groups(groups: np.ndarray, copies: np.ndarray, n_folds: int = _USUAL_FOLDS) -> np.ndarray:
    """Merge groups that share a copied row, unless that chains too much of the table together."""
    if copies.max() + 1 == len(copies):
        return groups
    joined = merge_units(groups, copies)
    enough = joined.max() + 1 >= min(n_folds, groups.max() + 1)
    largest_allowed = max(np.bincount(groups).max(), len(groups) / n_folds)
    return joined if enough and np.bincount(joined).max() <= largest_allowed else groups


def _forward_splits(times: np.ndarray, embargo: float, n_blocks: int) -> list[Split]:
    blocks = time_blocks(times, max(n_blocks, 2))
    if not blocks.any():
        raise CorralError("Validation forward in time needs two or more times, but every row has the same.")
    splits = []
    for block in range((blocks.max() + 1) // 2, blocks.max() + 1):
        validation = np.flatnonzero(blocks == block)
        train = np.flatnonzero(times < times[validation].min() - embargo)
        if len(train):
            splits.append(Split(train, validation))
    if not splits:
        raise CorralError(
            f"An embargo must leave earlier rows to train on, but it is {embargo / np.ptp(times):.0%} of the "
            f"time that the rows span. Shorten it."
        )
    return splits


def _one_per_row(values: Any, n_rows: int, name: str) -> pd.Series:
    if hasattr(values, "detach"):  # a tensor, on any device
        values = values.tolist()
    if not hasattr(values, "shape"):
        values = np.array(values, object)
    if values.shape not in ((n_rows,), (n_rows, 1)):
        raise CorralError(
            f"{name} needs one value for each of {n_rows:,} rows, but has shape {values.shape}."
        )
    if not isinstance(values, pd.Series | pd.Index):
        values = np.asarray(values).ravel()
    return pd.Series(values).infer_objects()


def _read_embargo(embargo: Any, times: np.ndarray) -> float:
    """The embargo in the units of ``as_seconds(times)``."""
    if embargo is None:
        return 0.0
    is_duration = isinstance(embargo, datetime.timedelta | np.timedelta64)
    try:
        length = pd.Timedelta(embargo).total_seconds() if is_duration else float(embargo)
    except (TypeError, ValueError):
        is_duration = True
        length = pd.to_timedelta(str(embargo), errors="coerce").total_seconds()
    dated = times.dtype.kind in "Mm"
    if not 0 <= length < math.inf or (length > 0 and is_duration != dated):
        kind, form = (
            ("dates", "a duration such as '48h'") if dated else ("numbers", "a number in their units")
        )
        raise CorralError(
            f"The times are {kind}, so the embargo must be {form}, from 0 up. It is {embargo!r}."
        )
    return length


def _deal(sizes: np.ndarray, strata: np.ndarray, n_folds: int, rng: np.random.Generator) -> np.ndarray:
    """Each unit's fold: the largest go where their stratum is scarcest, and the rest are dealt like cards."""
    order = rng.permutation(len(sizes))
    folds = np.empty(len(sizes), int)
    n_placed = 0
    if sizes.max() > 1:
        order = order[np.argsort(-sizes[order], kind="stable")]
        n_placed = min(len(sizes), _PLACED_ONE_BY_ONE)
        loads, totals = np.zeros((strata.max() + 1, n_folds)), np.zeros(n_folds)
        for unit in order[:n_placed].tolist():
            fold = np.lexsort((totals, loads[strata[unit]], totals > 0))[0]
            folds[unit] = fold
            loads[strata[unit], fold] += sizes[unit]
            totals[fold] += sizes[unit]
    rest = order[n_placed:]
    narrow = strata.astype(np.min_scalar_type(strata.max()))  # narrow integers get a radix sort
    folds[rest[np.argsort(narrow[rest], kind="stable")]] = np.arange(len(rest)) % n_folds
    return folds
