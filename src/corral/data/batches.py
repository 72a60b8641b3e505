"""Streaming a table file for prediction, with each column read as the kind that it had in training."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import counted, quoted
from corral.data.columns import NUMERIC_KINDS, Column
from corral.data.dates import day_first_shown, read_dates
from corral.data.files import assumed_decimal, filled_frames, open_source, reading_errors
from corral.data.frames import find_columns, match_columns
from corral.data.inference import consensus
from corral.data.numerals import decimal_shown, first_doubtful, is_numeric, read_numbers, refuse_doubtful
from corral.data.schema import Schema
from corral.data.sources import FileOptions, Source, empty_file
from corral.data.spelling import Parsed, Spelling, marker_texts
from corral.errors import CorralError

BATCH_CELLS = 1_000_000


@dataclass(frozen=True)
class Batch:
    """Some rows: `frame` for the model, and the `kept` and `targets` columns as the file has them."""

    frame: pd.DataFrame
    kept: pd.DataFrame
    targets: pd.DataFrame


def read_batches(
    path: str | os.PathLike[str],
    schema: Schema,
    options: FileOptions | None = None,
    *,
    keep: Iterable[str] = (),
    targets: Iterable[str] = (),
    training_columns: Sequence[str] = (),
    training_header: bool = True,
    decimal: str | None = None,
    day_first: bool | None = None,
    na_values: object = (),
) -> "Batches":
    """Open a file for prediction. A missing column is refused here; the rows come by iterating once.

    Args:
        path: the file, in any format that `read_table` takes.
        schema: the model's.
        options: the encoding, delimiter, header and sheet, where the file does not show them.
        keep: columns to pass through.
        targets: columns to pass through if the file has them.
        training_columns: all the training file's columns in order, to name those of a file without a header.
        training_header: whether that file had a header. If not, this one has none unless `options` says so.
        decimal: the decimal mark. By default it is the one that this file shows, or else the training file's.
        day_first: the order of day and month, likewise.
        na_values: markers of a gap, besides those of training.
    """
    path, keep, targets = Path(path), list(keep), list(targets)
    features = [column.name for column in schema.columns]
    options = options or FileOptions()
    if options.header is None and not training_header:
        options = replace(options, header=False)
    with reading_errors(path):
        source = open_source(path, options, [*features, *targets, *keep])
    names = source.names
    if not (source.has_header and training_header and schema.named):
        without_targets = [name for name in training_columns if name not in targets]
        names = _names_by_position(path, len(names), [list(training_columns), without_targets, features])
    used = [column.name for column in schema.used_columns]
    found = zip(targets, match_columns(targets, names), strict=True)
    return Batches(
        path,
        source,
        schema,
        Spelling(schema.spelling.na_values + marker_texts(na_values), decimal, day_first),
        dict(zip(used, find_columns(used, names), strict=True)),
        dict(zip(keep, find_columns(keep, source.names), strict=True)),
        {name: at for name, at in found if at is not None},
    )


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

    def __init__(self, shown_by: Callable[[pd.Series], Any], remedy: str) -> None:
        self._shown_by, self._remedy = shown_by, remedy
        self._shown: dict[str, Any] = {}
        self.assumed: dict[str, Any] = {}

    def observe(self, columns: dict[str, pd.Series]) -> None:
        for name, cells in columns.items():
            if self._shown.get(name) is None:
                self._shown[name] = self._shown_by(cells)
        for name, assumed in self.assumed.items():
            if self.shown(name) not in (None, assumed):
                raise CorralError(
                    f"The first rows of column {name!r} could be read two ways and were read as in training, "
                    f"but later rows show that this file is spelled the other way. Pass {self._remedy}."
                )

    def shown(self, name: str | None = None) -> Any:
        own = self._shown.get(name or "")
        return consensus(self._shown.values()) if own is None else own


@dataclass
class Batches:
    """A file's batches. `n_rows`, `skipped_rows`, `unreadable` and `notes` are final after the last one."""

    path: Path
    _source: Source
    _schema: Schema
    _spelling: Spelling
    _features: dict[str, int]
    _kept: dict[str, int]
    _targets: dict[str, int]
    n_rows: int = 0
    skipped_rows: int = 0
    unreadable: Counter[str] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self._marks = _Convention(decimal_shown, "--decimal . or --decimal ,")
        self._orders = _Convention(day_first_shown, "--day-first or --month-first")
        self._examples: dict[str, str] = {}

    @property
    def target_names(self) -> list[str]:
        """The targets that the file has."""
        return list(self._targets)

    @property
    def decimal(self) -> str | None:
        """The file's decimal mark as known so far, for reading its targets."""
        return self._spelling.decimal or self._marks.shown() or self._schema.spelling.decimal

    @property
    def notes(self) -> list[str]:
        """Plain words on how the file was read, and on rows and cells that were lost."""
        skipped = [f"skipped {counted(self.skipped_rows, 'empty row')}"] if self.skipped_rows else []
        lost = [
            f"{counted(count, 'cell')} of {name!r} could not be read and counted as missing, "
            f"such as {self._examples[name]}"
            for name, count in self.unreadable.items()
        ]
        return [*self._source.notes, *skipped, *lost]

    def __iter__(self) -> Iterator[Batch]:
        with reading_errors(self.path):
            for frame in filled_frames(self._source, BATCH_CELLS):
                features, kept, targets = (
                    {name: frame.iloc[:, at] for name, at in positions.items()}
                    for positions in (self._features, self._kept, self._targets)
                )
                features |= self._read_numbers(features) | self._read_dates(features)
                ordered = {column.name: features.get(column.name, np.nan) for column in self._schema.columns}
                self.n_rows += len(frame)
                yield Batch(*(pd.DataFrame(part, frame.index) for part in (ordered, kept, targets)))
        if self.n_rows == 0:
            raise empty_file(self.path)
        self.skipped_rows = max(0, self._source.n_rows - self.n_rows)

    def _of_kinds(self, *kinds: str) -> list[Column]:
        return [column for column in self._schema.used_columns if column.kind in kinds]

    def _read_numbers(self, features: dict[str, pd.Series]) -> dict[str, np.ndarray]:
        columns = self._of_kinds(*NUMERIC_KINDS)
        written = {c.name: features[c.name] for c in columns if not is_numeric(features[c.name].dtype)}
        if self._spelling.decimal is None:
            self._marks.observe(written)
        numbers = {}
        for column in columns:
            cells = features[column.name]
            mark = self._spelling.decimal or self._marks.shown(column.name)
            if mark is None and column.name in written:
                mark, doubted = assumed_decimal(
                    self._source.delimiter, column.decimal or self._schema.spelling.decimal
                )
                refuse_doubtful(cells, doubted)
                if first_doubtful(cells, ".,"):
                    self._marks.assumed[column.name] = mark or "."
            numbers[column.name] = self._tally(
                column, cells, read_numbers(cells, replace(self._spelling, decimal=mark))
            )
        return numbers

    def _read_dates(self, features: dict[str, pd.Series]) -> dict[str, np.ndarray]:
        columns = self._of_kinds("date")
        if self._spelling.day_first is None:
            self._orders.observe({column.name: features[column.name] for column in columns})
        dates = {}
        for column in columns:
            cells, order = features[column.name], self._spelling.day_first
            if order is None and (order := self._orders.shown(column.name)) is None:
                order = column.day_first
                if order is not None:
                    self._orders.assumed[column.name] = order
            seconds = self._tally(column, cells, read_dates(cells, replace(self._spelling, day_first=order)))
            dates[column.name] = np.round(seconds * 1e6).astype("datetime64[us]")
        return dates

    def _tally(self, column: Column, cells: pd.Series, parsed: Parsed) -> np.ndarray:
        if len(rows := np.flatnonzero(parsed.unreadable)):
            self.unreadable[column.name] += len(rows)
            example = f"{quoted([cells.iloc[rows[0]]])} in row {self.n_rows + rows[0] + 1:,}"
            self._examples.setdefault(column.name, example)
        return parsed.values
