"""One pass over a training table that yields every column's record and scale."""

from collections.abc import Iterator
from dataclasses import astuple

import numpy as np
import pandas as pd

from corral.data import inference
from corral.data.columns import Column, Kind
from corral.data.dates import with_cycles
from corral.data.frames import column_at, floats_at, names_of
from corral.data.numerals import is_numeric
from corral.data.scaling import BLOCK_CELLS, Scaling
from corral.data.spelling import Spelling

# A column's position and record, and its rows of scaling statistics, [numbers yielded, 4].
Finding = tuple[int, Column, np.ndarray]

_NO_STATISTICS = np.empty((0, 4))


def survey(
    frame: pd.DataFrame, spelling: Spelling, as_categories: set[int], as_numbers: set[int]
) -> tuple[tuple[Column, ...], Scaling]:
    """Infer the columns, taking those at the given positions as categories or as numbers."""
    dtypes = frame.dtypes.tolist()
    typed = [at for at, dtype in enumerate(dtypes) if is_numeric(dtype) and at not in as_categories]
    others = sorted(set(range(len(dtypes))).difference(typed))
    findings = [
        *_survey_typed(frame, typed, spelling, as_numbers),
        *_survey_others(frame, others, spelling, as_categories, as_numbers),
    ]
    findings.sort(key=lambda finding: finding[0])
    statistics = np.concatenate(
        [rows if column.number_names else _NO_STATISTICS for _, column, rows in findings]
    )
    return tuple(column for _, column, _ in findings), Scaling(*statistics.T.copy())


def _survey_typed(
    frame: pd.DataFrame, positions: list[int], spelling: Spelling, as_numbers: set[int]
) -> Iterator[Finding]:
    names, dtypes = names_of(frame), frame.dtypes.tolist()
    step = max(1, BLOCK_CELLS // len(frame))
    for start in range(0, len(positions), step):
        block = positions[start : start + step]
        values = spelling.blank_markers(floats_at(frame, block))
        statistics = _statistics(values)
        gaps = np.isnan(values).sum(axis=0).tolist()
        varies = (np.fmin.reduce(values) < np.fmax.reduce(values)).tolist()
        for i, at in enumerate(block):
            boolean = dtypes[at].kind == "b"
            column = inference.describe_numbers(names[at], gaps[i], len(frame), varies[i], boolean=boolean)
            if at not in as_numbers:
                column = _unless_labels(column, values[:, i], frame, at, spelling)
            yield at, column, statistics[i : i + 1]


def _survey_others(
    frame: pd.DataFrame,
    positions: list[int],
    spelling: Spelling,
    as_categories: set[int],
    as_numbers: set[int],
) -> Iterator[Finding]:
    names = names_of(frame)
    cells = {at: column_at(frame, at) for at in positions}
    kinds: dict[int, Kind] = {
        at: "category"
        if at in as_categories
        else "number"
        if at in as_numbers
        else inference.guess_kind(cells[at], spelling)
        for at in positions
    }
    decimal, day_first = inference.table_conventions(((cells[at], kinds[at]) for at in positions), spelling)
    for at, kind in kinds.items():
        found = None
        if kind == "number":
            found = inference.infer_written_numbers(
                names[at], cells[at], spelling, decimal, forced=at in as_numbers
            )
        elif kind != "category":
            found = inference.infer_moments(names[at], cells[at], kind, spelling, day_first)
        if found:
            column, values = found
            if at not in as_numbers:
                column = _unless_labels(column, values, frame, at, spelling)
            yield at, column, _statistics(with_cycles(values, column.cycles))
            continue
        declared = at in as_categories
        column = inference.infer_categories(names[at], cells[at], spelling, forced=declared)
        yield (
            at,
            column,
            _statistics(column.numbers(cells[at], spelling).values) if column.words else _NO_STATISTICS,
        )


def _unless_labels(
    column: Column, values: np.ndarray, frame: pd.DataFrame, at: int, spelling: Spelling
) -> Column:
    """The column as it is, unless its numbers are row numbers, identifiers or codes."""
    if column.kind != "number" or column.name.isdigit():
        return column
    if ignored := inference.infer_row_labels(column.name, values, alone=frame.shape[1] == 1):
        return ignored
    if inference.is_repeating_code(column.name, values):
        return inference.infer_categories(column.name, column_at(frame, at), spelling, forced=True)
    return column


def _statistics(values: np.ndarray) -> np.ndarray:
    return np.stack(astuple(Scaling.fit(values)), axis=1)
