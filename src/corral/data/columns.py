"""What one column means, and how its cells become numbers or codes."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from corral.data import dates
from corral.data.cells import bare_key, cell_text, distinct_texts, fold, level_key, tidy
from corral.data.features import FIRST_LEVEL_CODE, MISSING_CODE, RARE_CODE
from corral.data.numerals import decimal_shown, is_numeric, read_numbers, without_unit
from corral.data.spelling import TRUTH_WORDS, Parsed, Spelling, as_float
from corral.errors import CorralError

Kind = Literal["number", "boolean", "vector", "date", "time", "duration", "category", "text", "ignored"]
NUMERIC_KINDS = ("number", "boolean")
MATCHINGS = {"exact": tidy, "folded": level_key, "bare": bare_key}
MOST_CHARACTERS = 10_000  # of one text

_WORD = re.compile(r"[^\W\d_]{2,}")


@dataclass(frozen=True)
class Column:
    """One input column. The field names are the saved keys; a saved model may lack any that has a default.

    Attributes:
        note, warning: plain words on how it is read, and on what may be wrong. They quote no rare text.
        levels, matching: its categories, and the form in which cells are compared with them. A column of
            numbers has levels too if the numbers act as codes.
        ngrams: whether its text is read as n-grams, in place of or beside its categories.
        words: in a model of format 1, the words of free text that have a flag.
        may_be_dates: whether its numbers could be a spreadsheet's day numbers, so that dates can stand in.
        zone: the time zone in whose clock time its dates are read; empty if training had none.
        missing_share, rare_share: the shares of training rows with no value, and with a rare category.
    """

    name: str
    kind: Kind
    note: str
    warning: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    cycles: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    matching: str = "folded"
    unit: str | None = None
    width: int = 0
    may_be_dates: bool = False
    first_year: int = dates.FIRST_YEAR
    year_first: bool = False
    zone: str | None = None
    minutes_first: bool = False
    missing_share: float = 0.0
    rare_share: float = 0.0
    ngrams: bool = False

    @property
    def has_codes(self) -> bool:
        return self.kind == "category" or bool(self.levels)

    @property
    def number_names(self) -> list[str]:
        """A name for each number that the column yields."""
        if self.kind in ("category", "ignored"):
            return []
        if self.kind == "text":
            return [f"{self.name} has {word!r}" for word in self.words]
        if self.kind == "vector":
            return [f"{self.name}[{index}]" for index in range(self.width)]
        waves = [f"{self.name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [self.name, *waves]

    def spelling_of(self, cells: pd.Series, trained: Spelling) -> tuple[Spelling, list[str]]:
        """The decimal mark and date order that these cells show, and any doubt that they leave."""
        spelling = replace(trained, decimal=self.decimal or trained.decimal)
        if self.kind in NUMERIC_KINDS and not is_numeric(cells.dtype):
            shown = decimal_shown(without_unit(cells, self.unit))
            spelling = replace(spelling, decimal=trained.decimal or shown)
        if self.kind != "date" or self.year_first:
            return spelling, []
        try:
            order = dates.day_first_shown(cells)
        except CorralError:
            if self.day_first is None:
                raise
            order = not self.day_first
        else:
            if order in (None, self.day_first) or trained.day_first is None:
                return replace(spelling, day_first=order), []
        proven, assumed = ("day", "month") if order else ("month", "day")
        return spelling, [
            f"Some dates of {self.name!r} have the {proven} first, but those that could be either are read "
            f"{assumed} first, as in training. If that is wrong, write them as YYYY-MM-DD."
        ]

    def numbers(self, cells: pd.Series, spelling: Spelling) -> Parsed:
        """The unscaled numbers, [rows, len(number_names)]. What `spelling` leaves open is as in training."""
        if self.kind == "text":
            return Parsed(self._word_flags(cells, spelling), np.zeros(len(cells), bool))
        if self.kind == "vector":
            return _read_vectors(cells, self.width, spelling)
        if self.kind in NUMERIC_KINDS:
            bare = without_unit(cells, self.unit)
            values, unreadable = read_numbers(
                bare, replace(spelling, decimal=spelling.decimal or self.decimal)
            )
            if self.may_be_dates and unreadable.any():
                seconds, no_date = dates.read_dates(cells, spelling)
                values = np.where(unreadable, seconds / dates.DAY + dates.SERIAL_OF_1970, values)
                unreadable = unreadable & no_date
        elif self.kind == "date":
            if spelling.day_first is None:
                spelling = replace(spelling, day_first=self.day_first)
            values, unreadable = dates.read_dates(cells, spelling, self.first_year, self.year_first)
            if self.zone:
                values = dates.in_zone(cells, values, self.zone)
        else:
            values, unreadable = dates.read_clock(cells, spelling, self.minutes_first)
        return Parsed(dates.with_cycles(values, self.cycles), unreadable)

    def texts(self, cells: pd.Series, spelling: Spelling) -> np.ndarray:
        """The folded start of each cell, which is empty for a missing value."""
        index, texts = distinct_texts(cells)
        keys = [fold(text[:MOST_CHARACTERS]) for text in texts]
        return np.array(["" if key in spelling.missing_categories else key for key in keys], object)[index]

    def codes(self, cells: pd.Series, spelling: Spelling) -> np.ndarray:
        """The code of each cell of a categorical column."""
        index, texts = distinct_texts(cells)
        return np.array([self.code(text, spelling) for text in texts])[index]

    def code(self, text: str, spelling: Spelling) -> int:
        key = level_key(text)
        code = self._codes_by_key.get(MATCHINGS[self.matching](text))
        if key in spelling.missing_categories and (code is None or key in map(level_key, spelling.na_values)):
            return MISSING_CODE
        return code or self._codes_by_value.get(_value_of(key), RARE_CODE)

    @cached_property
    def _codes_by_key(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels, FIRST_LEVEL_CODE)}

    @cached_property
    def _codes_by_value(self) -> dict[float | None, int]:
        """Finds the level "007" after another program has read it as 7, unless "07" is a level too."""
        codes: dict[float | None, int] = {None: RARE_CODE}
        for level, code in self._codes_by_key.items():
            value = _value_of(level)
            codes[value] = RARE_CODE if value in codes else code
        return codes

    def _word_flags(self, cells: pd.Series, spelling: Spelling) -> np.ndarray:
        index, texts = distinct_texts(cells)
        flags = np.full((len(texts), len(self.words)), np.nan)
        for row, text in enumerate(texts):
            if (key := fold(text)) not in spelling.missing_categories:
                present = set(_WORD.findall(key))
                flags[row] = [word in present for word in self.words]
        return flags[index]


def as_vector(cell: Any) -> np.ndarray | None:
    """The numbers of a cell that lists them, as an array does or as "[0.5, 2]" does."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        cell = cell[1:-1].replace(",", " ").split()
    if not isinstance(cell, list | tuple | np.ndarray):
        return None
    try:
        return np.asarray(cell, np.float64).ravel()
    except (TypeError, ValueError):
        return None


def _read_vectors(cells: pd.Series, width: int, spelling: Spelling) -> Parsed:
    values, unreadable = np.full((len(cells), width), np.nan), np.zeros(len(cells), bool)
    for row, cell in enumerate(cells.tolist()):
        if (vector := as_vector(cell)) is not None and len(vector) == width:
            values[row] = vector
        else:
            unreadable[row] = level_key(cell_text(cell)) not in spelling.missing_numbers
    return Parsed(values, unreadable)


def _value_of(key: str) -> float | None:
    value = TRUTH_WORDS.get(key, as_float(key))
    return value if value is not None and abs(value) < 2**53 else None  # longer codes would collide
