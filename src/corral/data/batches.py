"""Streaming a table file for prediction, read as the training file was unless it shows otherwise."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import quoted
from corral.data.columns import NUMERIC_KINDS
from corral.data.dates import day_first_shown
from corral.data.files import assumed_decimal, data_frames, may_be_lists, open_source, reading_errors
from corral.data.frames import find_columns, match_columns
from corral.data.numerals import (
    consensus,
    decimal_shown,
    first_doubtful,
    is_numeric,
    refuse_doubtful,
    table_decimal,
)
from corral.data.schema import Schema
from corral.data.sources import FileOptions
from corral.data.spelling import Spelling
from corral.errors import CorralError

BATCH_CELLS = 1_000_000


@dataclass(frozen=True)
class Batch:
    """Some rows as the file has them, indexed by their number. `frame` and `spellings` are for the schema."""

    frame: pd.DataFrame
    spellings: dict[str, Spelling]
    kept: pd.DataFrame
    targets: pd.DataFrame


class Batches:
    """A file opened for prediction. A missing column is refused at once; the rows come by iterating once.

    Args:
        path: the file, in any format that `read_table` takes.
        schema: the model's.
        options: the encoding, delimiter, header and sheet that the user gave.
        spelling: the markers of a missing value, the decimal mark and the order of dates that the user gave.
        keep: columns to pass through.
        targets: columns to pass through if the file has them.
        training_columns: all the training file's columns in order, to name those of a file without a header.
        training_options: those with which that file was read.
        n_outputs: how many numbers are predicted for each row, which limits the rows in a batch.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        schema: Schema,
        options: FileOptions | None = None,
        spelling: Spelling | None = None,
        *,
        keep: Iterable[str] = (),
        targets: Iterable[str] = (),
        training_columns: Sequence[str] = (),
        training_options: FileOptions | None = None,
        n_outputs: int = 1,
    ) -> None:
        path, keep, targets = Path(path), list(keep), list(targets)
        options, spelling = options or FileOptions(), spelling or Spelling()
        features = [column.name for column in schema.columns]
        had_header = not training_options or training_options.header
        if options.header is None and not had_header:
            options = replace(options, header=False)
        by_name = had_header and schema.named
        with reading_errors(path):
            expected = [*features, *targets, *keep][:100] if by_name else targets
            self.source = open_source(path, options, expected, training_options)
        names = self.source.names
        if not (by_name and self.source.options.header):
            without_targets = [name for name in training_columns if name not in targets]
            names = _names_by_position(path, len(names), [list(training_columns), without_targets, features])
        used = [column.name for column in schema.used_columns]
        found = zip(targets, match_columns(targets, names), strict=True)
        self.targets = {name: at for name, at in found if at is not None}
        self._features = dict(zip(used, find_columns(used, names), strict=True))
        self._kept = dict(zip(keep, find_columns(keep, self.source.names), strict=True))
        self._schema, self._batch_rows = schema, max(100, BATCH_CELLS // (len(names) + n_outputs))
        self._given = replace(spelling, na_values=schema.spelling.na_values + spelling.na_values)
        self._marks = _Convention(decimal_shown, self._file_decimal, "--decimal . or --decimal ,")
        self._orders = _Convention(
            day_first_shown,
            lambda columns: consensus(map(day_first_shown, columns)),
            "--day-first or --month-first",
        )

    def spelling_of(self, target: pd.Series) -> Spelling:
        """How a target's cells are read."""
        own = None if is_numeric(target.dtype) else decimal_shown(target)
        mark = self._given.decimal or own or self._marks.of_table or self._schema.spelling.decimal
        return replace(self._given, decimal=mark)

    def __iter__(self) -> Iterator[Batch]:
        with reading_errors(self.source.path):
            for frame in data_frames(self.source, self._batch_rows):
                features, kept, targets = (
                    {name: frame.iloc[:, at] for name, at in positions.items()}
                    for positions in (self._features, self._kept, self.targets)
                )
                ordered = {column.name: features.get(column.name, np.nan) for column in self._schema.columns}
                inputs, *others = (pd.DataFrame(part, frame.index) for part in (ordered, kept, targets))
                yield Batch(inputs, self._spellings(features), *others)

    def _file_decimal(self, columns: Collection[pd.Series]) -> str | None:
        return None if may_be_lists(columns, self.source.options.delimiter) else table_decimal(columns)

    def _spellings(self, features: dict[str, pd.Series]) -> dict[str, Spelling]:
        columns = {column.name: column for column in self._schema.used_columns}
        spellings = dict.fromkeys(columns, self._given)
        written = {name: cells for name, cells in features.items() if not is_numeric(cells.dtype)}
        if self._given.decimal is None:
            numbers = {name: cells for name, cells in written.items() if columns[name].kind in NUMERIC_KINDS}
            for name, mark in self._marks.observe(numbers).items():
                if mark is None:
                    trained = columns[name].decimal or self._schema.spelling.decimal
                    mark, doubted = assumed_decimal(self.source.options.delimiter, trained)
                    refuse_doubtful(numbers[name], doubted)
                    if first_doubtful(numbers[name], ".,"):
                        self._marks.assumed[name] = mark or "."
                spellings[name] = replace(self._given, decimal=mark)
        if self._given.day_first is None:
            dated = [each.name for each in columns.values() if each.kind == "date" and not each.year_first]
            dates = {name: written[name] for name in dated if name in written}
            for name, order in self._orders.observe(dates).items():
                if order is None and (order := columns[name].day_first) is not None:
                    self._orders.assumed[name] = order
                spellings[name] = replace(self._given, day_first=order)
        return spellings


def _names_by_position(path: Path, width: int, layouts: list[list[str]]) -> list[str]:
    for names in layouts:
        if len(names) == width:
            return names
    widths = " or ".join(map(str, sorted({len(names) for names in layouts if names})))
    raise CorralError(
        f"Columns without names are matched by position, so {path.name} needs {widths} of them, but it has "
        f"{width}. Give it the training columns in their order, or a header row that names "
        f"{quoted(layouts[-1])}."
    )


class _Convention:
    """What a file has shown so far of one convention, by column. Rows already read must not prove wrong."""

    def __init__(self, in_column: Callable, in_table: Callable, remedy: str) -> None:
        self._in_column, self._in_table, self._remedy = in_column, in_table, remedy
        self._own: dict[str, Any] = {}
        self.of_table: Any = None
        self.assumed: dict[str, Any] = {}

    def observe(self, columns: dict[str, pd.Series]) -> dict[str, Any]:
        """What each column shows, or else the table, or else None."""
        if self.of_table is None:
            self.of_table = self._in_table(columns.values())
        shown = {}
        for name, cells in columns.items():
            if self._own.get(name) is None:
                self._own[name] = self._in_column(cells)
            shown[name] = self.of_table if self._own[name] is None else self._own[name]
            if shown[name] is not None and shown[name] != self.assumed.get(name, shown[name]):
                raise CorralError(
                    f"The first rows of column {name!r} could be read two ways and were read as in training, "
                    f"but later rows show that this file is spelled the other way. Pass {self._remedy}."
                )
        return shown
