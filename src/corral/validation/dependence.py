"""Signs that rows depend on each other, so that random folds may give too good a score."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from corral.data.cells import quoted
from corral.data.splits import group_codes, row_hashes
from corral.validation.repeated_units import find_unit_columns, units_of
from corral.validation.sample import FEWEST_ROWS, read_column, take_sample
from corral.validation.splits import RowStructure, join_groups
from corral.validation.targets import are_classes, strata_of, target_vectors
from corral.validation.time_order import find_time_order, is_serial_within_classes
from corral.validation.windows import find_windows

_RUNS_IN_A_CLASS = 6


@dataclass(frozen=True, eq=False)
class Dependence:
    """A suspicion, with the groups or times that would keep dependent rows apart.

    Attributes:
        description: What was seen, as a clause. It names columns, but never quotes a cell.
        column: The name of the one column that holds the groups or the times, if there is one.
        groups: A code from 0 for each row.
    """

    kind: Literal["groups", "time", "windows"]
    description: str
    column: str | None = None
    groups: np.ndarray | None = None
    times: np.ndarray | None = None
    embargo: float = 0.0

    def structure(self, usual: RowStructure) -> RowStructure:
        """The structure whose splits respect this dependence."""
        if self.groups is None:
            return RowStructure(np.arange(len(usual.units)), times=self.times, embargo=self.embargo)
        return replace(usual, units=join_groups(self.groups, usual.units), grouped=True)


def find_dependence(
    numbers: np.ndarray,
    codes: np.ndarray | None,
    targets: Any,
    classes: bool | None,
    names: Sequence[str] | None = None,
    *,
    dates: Collection[str] = (),
    units: np.ndarray | None = None,
) -> list[Dependence]:
    """Look for overlapping windows, repeated units and time order. What a name says is never used.

    Args:
        numbers: The inputs in the order given, ``[rows, p]`` or in their own shape.
        codes: Categories, ``[rows, c]``, as in ``Features``: 0 is missing and 1 is rare.
        targets: As for ``row_structure``.
        classes: Whether the targets are classes. By default the values decide.
        names: A name for each column of ``numbers``, and then of ``codes``.
        dates: The names of the columns that hold dates. The first number of each must rise with the date.
        units: ``RowStructure.units``. Copies are validated together anyway, so they raise no suspicion.
    """
    n_rows = len(numbers)
    if n_rows < FEWEST_ROWS:
        return []
    windows = find_windows(numbers) if numbers.ndim > 1 and numbers.size else None
    if windows and windows.overlap < n_rows / 3:
        description = f"the rows are windows of a sequence, and each overlaps the next {windows.overlap:,}"
        return [Dependence("windows", description, times=windows.positions, embargo=windows.overlap)]

    if targets is None:
        return []
    targets = np.asarray(targets)
    classes = are_classes(targets) if classes is None else classes
    vectors = target_vectors(targets, classes)
    is_table, numbers = numbers.ndim <= 2, numbers.reshape(n_rows, -1)
    codes = np.empty((n_rows, 0), int) if codes is None else codes
    if vectors is None:
        return []
    if units is not None:
        vectors[pd.Series(units).duplicated().to_numpy()] = np.nan
    if (sample := take_sample(numbers, codes, vectors)) is None:
        return []

    date_indices = [names.index(name) for name in dates] if names is not None else []
    unit_columns = find_unit_columns(sample) if is_table else []
    unit_indices = [column.index for column in unit_columns]
    if names is not None and unit_indices and all(names[index] in dates for index in unit_indices):
        # The rows of one day are alike, which is a matter of time rather than of groups.
        return [_time_order(numbers, codes, names.index(names[unit_indices[0]]), names)]
    found = [_repeated_units(numbers, codes, unit_indices, names)] if unit_indices else []
    if order := find_time_order(sample, units_of(unit_columns) if unit_columns else None, date_indices):
        found.append(_time_order(numbers, codes, order.column.index if order.column else None, names))
    if not found and classes and is_serial_within_classes(sample):
        found.append(_runs_within_classes(strata_of(targets, classes)))
    return found


def _repeated_units(
    numbers: np.ndarray, codes: np.ndarray, indices: list[int], names: Sequence[str] | None
) -> Dependence:
    cells = np.column_stack([read_column(numbers, codes, index) for index in indices])
    groups = group_codes(cells[:, 0]) if len(indices) == 1 else pd.factorize(row_hashes(cells))[0]
    columns = _describe_columns(indices, names)
    description = f"the rows form {groups.max() + 1:,} groups by {columns}, with similar targets in each"
    column = names[indices[0]] if names is not None and len(indices) == 1 else None
    return Dependence("groups", description, column, groups=groups)


def _runs_within_classes(labels: Any) -> Dependence:
    """The units are unknown, but cutting each class into a few runs of rows keeps most of them whole."""
    by_class = pd.Series(labels).groupby(labels)
    runs = by_class.cumcount() * _RUNS_IN_A_CLASS // by_class.transform("size")
    description = "neighbouring rows of one class have similar inputs, as if they came in groups"
    return Dependence("groups", description, groups=pd.factorize(labels * _RUNS_IN_A_CLASS + runs)[0])


def _time_order(
    numbers: np.ndarray, codes: np.ndarray, index: int | None, names: Sequence[str] | None
) -> Dependence:
    if index is None:
        description = "neighbouring rows have similar inputs and targets, as if in order of time or place"
        return Dependence("time", description, times=np.arange(len(numbers), dtype=float))
    times = read_column(numbers, codes, index)
    times[~np.isfinite(times)] = times[np.isfinite(times)].min()  # so those rows are only trained on
    description = f"rows that are close in {_describe_columns([index], names)} have similar targets"
    return Dependence("time", description, None if names is None else names[index], times=times)


def _describe_columns(indices: list[int], names: Sequence[str] | None) -> str:
    if names is None:
        return f"input column{'s' if len(indices) > 1 else ''} {', '.join(map(str, indices[:10]))}"
    return quoted(dict.fromkeys(names[index] for index in indices))
