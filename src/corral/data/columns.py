"""What one column means, and how its cells become numbers or codes."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd

from corral.data.cells import distinct_texts, fold, level_key
from corral.data.dates import read_clock, read_dates, with_cycles
from corral.data.features import FIRST_LEVEL_CODE, GAP_CODE, RARE_CODE
from corral.data.numerals import TRUTH_WORDS, read_numbers
from corral.data.spelling import Parsed, Spelling, as_float

Kind = Literal["number", "boolean", "date", "time", "duration", "category", "text", "ignored"]
NUMERIC_KINDS = ("number", "boolean")

_WORD = re.compile(r"[^\W\d_]{2,}")


@dataclass(frozen=True)
class Column:
    """One input column. `note` says in plain words how it is read; `warning` is set if cells were lost."""

    name: str
    kind: Kind
    note: str
    warning: str | None = None
    decimal: str | None = None
    day_first: bool | None = None
    cycles: tuple[str, ...] = ()
    levels: tuple[str, ...] = ()
    words: tuple[str, ...] = ()

    @property
    def number_names(self) -> list[str]:
        """A name for each number that the column yields."""
        if self.kind in ("category", "ignored"):
            return []
        if self.kind == "text":
            return [f"{self.name} has {word!r}" for word in self.words]
        waves = [f"{self.name} {cycle} {wave}" for cycle in self.cycles for wave in ("sin", "cos")]
        return [self.name, *waves]

    def numbers(self, cells: pd.Series, spelling: Spelling) -> Parsed:
        """The unscaled numbers, [rows, len(number_names)]."""
        if self.kind == "text":
            return Parsed(self._word_flags(cells, spelling), np.zeros(len(cells), bool))
        if self.kind in NUMERIC_KINDS:
            parsed = read_numbers(cells, replace(spelling, decimal=self.decimal or spelling.decimal))
        elif self.kind == "date":
            parsed = read_dates(cells, replace(spelling, day_first=self.day_first))
        else:
            parsed = read_clock(cells, spelling)
        return Parsed(with_cycles(parsed.values, self.cycles), parsed.unreadable)

    def codes(self, cells: pd.Series, spelling: Spelling) -> np.ndarray:
        """The code of each cell of a categorical column."""
        index, texts = distinct_texts(cells)
        return np.array([self.code(text, spelling) for text in texts])[index]

    def code(self, text: str, spelling: Spelling) -> int:
        if (key := level_key(text)) in spelling.category_gaps:
            return GAP_CODE
        return self._codes_by_key.get(key) or self._codes_by_value.get(_value_of(key), RARE_CODE)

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
            if (key := fold(text)) not in spelling.category_gaps:
                present = words_in(key)
                flags[row] = [word in present for word in self.words]
        return flags[index]


def words_in(key: str) -> set[str]:
    """The words of two letters or more in folded text."""
    return set(_WORD.findall(key))


def _value_of(key: str) -> float | None:
    value = TRUTH_WORDS.get(key, as_float(key))
    return value if value is not None and abs(value) < 2**53 else None  # longer codes would collide
