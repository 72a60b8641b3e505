"""What each column of a table means, learned once and applied to any rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import cell_text, quoted
from corral.data.columns import NUMERIC_KINDS, Column
from corral.data.dates import zone_shown
from corral.data.features import FIRST_LEVEL_CODE, RARE_CODE, Features
from corral.data.frames import as_frame, column_at, find_columns, floats_at, is_unnamed, lone_row, names_of
from corral.data.limits import check_size
from corral.data.numerals import is_numeric
from corral.data.scaling import BLOCK_CELLS, Scaling
from corral.data.spelling import Spelling, marker_texts
from corral.data.survey import survey
from corral.errors import CorralError

__all__ = ["Column", "Features", "Schema", "as_frame"]

_UTC = ("", "UTC", "+00:00")
_ZONE_DOUBT = (
    "The dates of {!r} had no time zone in training, so these are converted to UTC. If training had local "
    "times, remove the zone from these."
)


@dataclass(frozen=True, eq=False)
class Schema:
    """The meaning and scale of each input column. It holds summaries, never rows.

    >>> frame = pd.DataFrame({"size": ["1,5", "2,5", "?", "2"], "colour": ["red", "Red ", "blue", "red"]})
    >>> features = Schema.infer(frame).apply(frame)
    >>> features.numbers.ravel().tolist(), features.codes.ravel().tolist()
    ([-1.0, 1.0, nan, 0.0], [2, 2, 1, 2])
    """

    columns: tuple[Column, ...]
    spelling: Spelling
    scaling: Scaling
    named: bool

    @classmethod
    def infer(
        cls,
        frame: Any,
        targets: pd.DataFrame | None = None,
        *,
        na_values: object = (),
        day_first: bool | None = None,
        decimal: str | None = None,
        categorical: Iterable[object] = (),
        numeric: Iterable[object] = (),
    ) -> "Schema":
        """Learn the schema of a training table.

        Args:
            frame: anything that `as_frame` takes.
            targets: the rows' targets, as floats for regression. They tell measurements from row numbers
                and from codes.
            na_values: markers of a missing value, such as -200, besides the usual ones.
            day_first: how to read 01/02/2024. By default the table's other dates must show it.
            decimal: "." or ",", to read 1,234. By default the table's other numbers must show it.
            categorical: columns to read as categories, whatever they look like.
            numeric: columns to read as numbers; their other cells count as missing.
        """
        frame = as_frame(frame)
        check_size(*frame.shape, bytes_per_cell=8)
        spelling = Spelling(marker_texts(na_values), decimal, day_first)
        as_categories, as_numbers = (
            set(find_columns([names] if isinstance(names, str) else names, names_of(frame)))
            for names in (categorical, numeric)
        )
        if both := [frame.columns[position] for position in as_categories & as_numbers]:
            raise CorralError(f"A column has one kind, but {quoted(both)} is declared as two. Choose one.")
        columns, scaling = survey(frame, targets, spelling, as_categories, as_numbers)
        return cls(columns, spelling, scaling, named=not is_unnamed(frame))

    @cached_property
    def number_names(self) -> list[str]:
        """A name for each column of `Features.numbers`."""
        return [name for column in self.columns for name in column.number_names]

    @cached_property
    def number_sources(self) -> list[str]:
        """The input column behind each column of `Features.numbers`."""
        return [column.name for column in self.columns for _ in column.number_names]

    @cached_property
    def category_names(self) -> list[str]:
        """A name for each column of `Features.codes`."""
        return [column.name for column in self.columns if column.has_codes]

    @cached_property
    def text_names(self) -> list[str]:
        """A name for each column of `Features.texts`."""
        return [column.name for column in self.columns if column.ngrams]

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes in each categorical column, counting the missing and the rare one."""
        return [FIRST_LEVEL_CODE + len(column.levels) for column in self.columns if column.has_codes]

    @property
    def warnings(self) -> list[str]:
        """A message for each training column that may not have been read as it was meant."""
        return [column.warning for column in self.columns if column.warning]

    @cached_property
    def used_columns(self) -> list[Column]:
        """The columns that new rows must have."""
        return [column for column in self.columns if column.kind != "ignored"]

    @cached_property
    def _first_numbers(self) -> list[int]:
        return np.cumsum([0] + [len(column.number_names) for column in self.used_columns]).tolist()

    def apply(self, frame: Any, spellings: Mapping[str, Spelling] | None = None) -> Features:
        """Encode rows. Columns are matched by name, or by position for arrays.

        A column's decimal mark and date order are those in `spellings`, if it is there, or else those that
        its cells show. What that leaves open is as in training.
        """
        frame, spellings = as_frame(frame), spellings or {}
        dtypes = frame.dtypes.tolist()
        numbers = np.empty((len(frame), len(self.number_names)), np.float32, order="F")
        codes = np.empty((len(frame), len(self.category_names)), np.int32)
        far_out = np.zeros(numbers.shape[1], int)
        unreadable, examples, doubts = {}, {}, []
        typed_positions, typed_outputs, texts = [], [], []
        code_columns, row = iter(codes.T), lone_row(frame) if codes.size else None
        for column, position, first in zip(
            self.used_columns, self._locate(frame), self._first_numbers, strict=False
        ):
            spelling = spellings.get(column.name, self.spelling)
            if column.ngrams:
                texts.append(column.texts(column_at(frame, position), spelling))
            is_typed = column.kind in NUMERIC_KINDS and is_numeric(dtypes[position])
            if is_typed and not column.levels and spelling.na_values == self.spelling.na_values:
                typed_positions.append(position)
                typed_outputs.append(first)
            elif column.kind == "category" and row:
                next(code_columns)[0] = column.code(cell_text(row[position]), spelling)
            elif column.kind == "category":
                next(code_columns)[:] = column.codes(column_at(frame, position), spelling)
            elif column.number_names:
                cells = column_at(frame, position)
                if column.name not in spellings:
                    spelling, doubt = column.spelling_of(cells, spelling)
                    doubts += doubt
                if column.zone == "" and "hour" in column.cycles and zone_shown(cells) not in _UTC:
                    doubts.append(_ZONE_DOUBT.format(column.name))
                values, lost = column.numbers(cells, spelling)
                if column.levels:
                    next(code_columns)[:] = column.codes(pd.Series(values[:, 0]), spelling)
                outputs = np.arange(first, first + values.shape[1])
                numbers[:, outputs], counts = self.scaling.apply(values, outputs)
                far_out[first] = counts.max()  # a cell counts once, however many numbers it yields
                if len(rows := np.flatnonzero(lost)):
                    unreadable[column.name] = len(rows)
                    examples[column.name] = int(rows[0]), cell_text(cells.iloc[rows[0]])
        step = max(1, BLOCK_CELLS // len(frame))
        for start in range(0, len(typed_positions), step):
            values = self.spelling.blank_markers(floats_at(frame, typed_positions[start : start + step]))
            outputs = np.array(typed_outputs[start : start + step])
            numbers[:, outputs], far_out[outputs] = self.scaling.apply(values, outputs)
        unseen = _nonzero(self.category_names, (codes == RARE_CODE).sum(axis=0).tolist())
        clipped = _nonzero(self.number_sources, far_out.tolist())
        return Features(
            np.ascontiguousarray(numbers),
            codes,
            unseen,
            clipped,
            unreadable,
            examples,
            doubts,
            np.stack(texts, axis=1) if texts else None,
        )

    def _locate(self, frame: pd.DataFrame) -> list[int]:
        if self.named and not is_unnamed(frame):
            return find_columns([column.name for column in self.used_columns], names_of(frame))
        if frame.shape[1] != len(self.columns):
            raise CorralError(
                f"X has {frame.shape[1]} features, but Corral is expecting {len(self.columns)} features as "
                "input. Columns without names are matched by position: pass them all, in the training order."
            )
        return [position for position, column in enumerate(self.columns) if column.kind != "ignored"]

    def to_json(self) -> dict[str, Any]:
        """The schema as plain JSON values."""
        return {
            "columns": [_plain(column) for column in self.columns],
            "spelling": _plain(self.spelling),
            "scaling": {field.name: getattr(self.scaling, field.name).tolist() for field in fields(Scaling)},
            "named": self.named,
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Schema":
        """The inverse of `to_json`."""
        try:
            statistics = {name: np.array(values, np.float64) for name, values in saved["scaling"].items()}
            schema = cls(
                tuple(Column(**_frozen(column)) for column in saved["columns"]),
                Spelling(**_frozen(saved["spelling"])),
                Scaling(**statistics),
                bool(saved["named"]),
            )
            shape = (len(schema.number_names),)
            if any(values.shape != shape or not np.isfinite(values).all() for values in statistics.values()):
                raise ValueError("the scales do not match the columns")
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CorralError(f"The saved schema is damaged ({error!r}). Fit the model again.") from error
        return schema


def _nonzero(names: Iterable[str], counts: Iterable[int]) -> dict[str, int]:
    return {name: count for name, count in zip(names, counts, strict=True) if count}


def _plain(record: Column | Spelling) -> dict[str, Any]:
    return {
        field.name: list(value) if isinstance(value, tuple) else value
        for field in fields(record)
        if (value := getattr(record, field.name)) != field.default
    }


def _frozen(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in saved.items()}
