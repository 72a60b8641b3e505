"""One pass over a training table that yields every column's record and scale."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from corral.data import inference
from corral.data.cells import spread_rows
from corral.data.columns import Column, Kind
from corral.data.dates import DAY, SERIAL_OF_1970, YEAR
from corral.data.evidence import as_matrix, differs_by, is_measurement, is_unordered
from corral.data.frames import column_at, floats_at, is_unnamed, names_of
from corral.data.numerals import is_numeric, units_shown
from corral.data.scaling import BLOCK_CELLS, Scaling
from corral.data.spelling import Spelling

# A column's position and record, and its rows of scaling statistics, [numbers yielded, 4].
Finding = tuple[int, Column, np.ndarray]

_NO_STATISTICS = np.empty((0, 4))
_MIN_ROWS = 20  # fewer show no pattern
_MIN_CODES = 5
_SAMPLE_CELLS = 1_000_000
_MAX_SERIALS = 8  # a table with more columns of all-different whole numbers is one of measurements


def survey(
    frame: pd.DataFrame,
    targets: pd.DataFrame | None,
    spelling: Spelling,
    as_categories: set[int],
    as_numbers: set[int],
) -> tuple[tuple[Column, ...], Scaling]:
    """Infer the columns, taking those at the given positions as categories or as numbers."""
    table = _Survey(frame, targets, spelling, as_categories, as_numbers, serials={})
    dtypes = frame.dtypes.tolist()
    typed = [at for at, dtype in enumerate(dtypes) if is_numeric(dtype) and at not in as_categories]
    others = sorted(set(range(len(dtypes))).difference(typed))
    findings = sorted([*table.typed(typed), *table.others(others)], key=lambda finding: finding[0])
    columns = [column for _, column, _ in findings]
    for at, note in table.row_labels():
        columns[at] = Column(columns[at].name, "ignored", note)
    statistics = [rows if columns[at].number_names else _NO_STATISTICS for at, _, rows in findings]
    return tuple(columns), Scaling(*np.concatenate(statistics).T.copy())


@dataclass
class _Survey:
    """`serials` collects, by position, the values of columns that may only label the rows."""

    frame: pd.DataFrame
    targets: pd.DataFrame | None
    spelling: Spelling
    as_categories: set[int]
    as_numbers: set[int]
    serials: dict[int, np.ndarray]

    @cached_property
    def outcomes(self) -> np.ndarray | None:
        """The targets as a matrix, with numbers ranked so that outliers prove nothing."""
        if self.targets is None:
            return None
        return as_matrix(self.targets.apply(lambda cells: cells.rank() if cells.dtype.kind == "f" else cells))

    def typed(self, positions: list[int]) -> Iterator[Finding]:
        names, dtypes, n_rows = names_of(self.frame), self.frame.dtypes.tolist(), len(self.frame)
        step = max(1, BLOCK_CELLS // n_rows)
        for start in range(0, len(positions), step):
            block = positions[start : start + step]
            values = self.spelling.blank_markers(floats_at(self.frame, block))
            statistics = _statistics(values)
            missing = np.isnan(values).sum(axis=0).tolist()
            varies = (np.fmin.reduce(values) < np.fmax.reduce(values)).tolist()
            for i, at in enumerate(block):
                boolean = dtypes[at].kind == "b"
                column = inference.describe_numbers(names[at], missing[i], n_rows, varies[i], boolean=boolean)
                yield self._reconsider(at, column, values[:, i], statistics[i : i + 1])

    def others(self, positions: list[int]) -> Iterator[Finding]:
        names, spelling = names_of(self.frame), self.spelling
        columns = {at: (column_at(self.frame, at), self._kind(at)) for at in positions}
        decimal, day_first = inference.table_conventions(list(columns.values()), spelling)
        for at, (cells, kind) in columns.items():
            name, forced, found = names[at], at in self.as_numbers, None
            declared = at in self.as_categories or isinstance(cells.dtype, pd.CategoricalDtype)
            units = units_shown(cells) if forced or (kind in ("number", "category") and not declared) else []
            if kind == "number" or len(units) == 1:
                unit = units[0] if units else None
                found = inference.infer_written_numbers(
                    name, cells, spelling, decimal, forced=forced, unit=unit
                )
            elif kind == "vector":
                found = inference.infer_vectors(name, cells, spelling)
            elif kind != "category":
                found = inference.infer_moments(name, cells, kind, spelling, day_first)
            if found:
                yield self._reconsider(at, *found, _statistics(found[1].reshape(len(cells), -1)))
                continue
            forced = at in self.as_categories
            column = inference.infer_categories(name, cells, spelling, self.outcomes, forced=forced)
            if not declared and (column.kind != "category" or column.rare_share > 0.5):
                column = replace(column, warning=inference.why_unread(name, cells))
            yield (
                at,
                column,
                _statistics(column.numbers(cells, spelling).values) if column.words else _NO_STATISTICS,
            )

    def row_labels(self) -> Iterator[tuple[int, str]]:
        """The position of each column that only labels the rows, and a note that says so."""
        if len(self.serials) > _MAX_SERIALS or is_unnamed(self.frame):
            return
        remaining = set(range(self.frame.shape[1]))
        # Of two columns that go up together, the one that counts from 0 or 1 is the row number.
        for at, values in sorted(self.serials.items(), key=lambda item: np.nanmin(item[1]) > 1):
            counts_rows = np.nanmin(values) in (0, 1) and np.nanmax(values) <= len(values)
            others = self.frame.iloc[:, sorted(remaining - {at})]
            if self.targets is None:
                is_label = counts_rows
            elif re.fullmatch(r"Unnamed: \d+", str(self.frame.columns[at])):  # a saved index
                is_label = True
            else:
                labelled = np.where(self.targets.notna().all(axis=1), values, np.nan)
                enough = np.isfinite(labelled).sum() >= _MIN_ROWS
                is_label = not is_measurement(labelled, self.targets, others) if enough else counts_rows
            if is_label and len(remaining) > 1:
                remaining.remove(at)
                verb = "numbers" if counts_rows else "identifies"
                yield at, f"ignored: it {verb} the rows (--numeric, or numeric= in Python, keeps it)"

    def _kind(self, at: int) -> Kind:
        if at in self.as_categories or at in self.as_numbers:
            return "number" if at in self.as_numbers else "category"
        return inference.guess_kind(column_at(self.frame, at), self.spelling)

    def _reconsider(self, at: int, column: Column, values: np.ndarray, statistics: np.ndarray) -> Finding:
        """Numbers may also be a spreadsheet's dates, labels of the rows, or codes."""
        if column.kind != "number" or at in self.as_numbers or len(values) < _MIN_ROWS:
            return at, column, statistics
        low, high = statistics[0, 2:]
        if 20_000 < low < high < 60_000:  # as day numbers, the years 1954 to 2064
            column = replace(column, may_be_dates=True)
        elif low % 1 or high % 1:
            return at, column, statistics
        present = values[np.isfinite(values)]
        is_whole, n_levels = not np.any(present % 1), len(pd.unique(present))
        is_serial = is_whole and n_levels >= max(0.98 * len(present), _MIN_ROWS) and _is_serial(present)
        if column.may_be_dates and self._follows_calendar(values, seasons=not is_serial):
            days = inference.infer_moments(column.name, pd.Series(values), "date", self.spelling, None)
            if days:
                return at, replace(days[0], note=f"a spreadsheet's {days[0].note}"), _statistics(days[1])
        if is_serial and not column.unit and not column.name.isdigit():
            self.serials[at] = values.copy()
        elif is_whole and _MIN_CODES <= n_levels <= len(present) / 3 and self._is_code(values):
            codes = inference.infer_categories(
                column.name, pd.Series(values), self.spelling, None, forced=True
            )
            note = f"numbers that also act as codes: {codes.note}"
            column = replace(column, note=note, levels=codes.levels, rare_share=codes.rare_share)
        return at, column, statistics

    def _is_code(self, values: np.ndarray) -> bool:
        if self.outcomes is None or is_unnamed(self.frame):
            return False
        sizes = pd.Series(values).value_counts(normalize=True)
        if sizes.iloc[0] > 0.3:  # as in an amount that is mostly zero
            return False
        rows = spread_rows(len(values), max(_SAMPLE_CELLS // self.frame.shape[1], 2_000))
        return is_unordered(values[rows], self.outcomes[rows])

    def _follows_calendar(self, days: np.ndarray, *, seasons: bool) -> bool:
        """Whether the targets go by the weekday, or by the month in years enough to tell it from a trend."""
        if self.outcomes is None or len(pd.unique(days // 1)) < 28:
            return False
        parts = [days // 1 % 7]
        if seasons and np.nanmax(days) - np.nanmin(days) > 2 * YEAR / DAY:
            parts.append((days - SERIAL_OF_1970) * DAY % YEAR // (YEAR / 12))
        # One mean for each day, since the rows of a day may agree for any reason.
        by_day = pd.DataFrame(np.c_[(*parts, self.outcomes)]).groupby(days // 1).mean().to_numpy()
        return any(differs_by(by_day[:, at], by_day[:, len(parts) :]).any() for at in range(len(parts)))


def _is_serial(values: np.ndarray) -> bool:
    """Whether all-different whole numbers look assigned: evenly spaced, long, or too dense not to repeat."""
    low, high = values.min(), values.max()
    if low < 0 or (low >= 1800 and high <= 2100):  # years
        return False
    is_long = low >= 1e5 and len(f"{low:.0f}") == len(f"{high:.0f}")
    expected_repeats = len(values) ** 2 / (2 * (high - low))
    return bool(is_long or expected_repeats >= 8 or np.ptp(np.diff(values)) == 0)


def _statistics(values: np.ndarray) -> np.ndarray:
    return np.stack(list(vars(Scaling.fit(values)).values()), axis=1)
