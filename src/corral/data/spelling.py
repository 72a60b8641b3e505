"""The conventions by which a table's text is read."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from corral.data.cells import MISSING_MARKERS, MISSING_NUMBER_MARKERS, cell_text, level_key
from corral.errors import CorralError

TRUTH_WORDS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}

# NA is North America beside EU, and Na is sodium beside K.
_CODES_SPELLED_LIKE = {"NA": "[A-Z]{2,5}", "Na": "[A-Z][a-z]?", "na": "[a-z]{2}"}


@dataclass(frozen=True)
class Spelling:
    """Extra markers of a missing value, the decimal mark and the date order. None is "not known"."""

    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise CorralError(f"The decimal mark is '.' or ',', but got {self.decimal!r}. Pass one of those.")

    @cached_property
    def missing_categories(self) -> frozenset[str]:
        """The keys that mean a missing value in any column."""
        return MISSING_MARKERS | {level_key(marker) for marker in self.na_values}

    @cached_property
    def missing_numbers(self) -> frozenset[str]:
        """The keys that mean a missing value among numbers or dates."""
        return self.missing_categories | MISSING_NUMBER_MARKERS

    def missing_among(self, texts: Collection[str], *, declared: bool) -> frozenset[str]:
        """The keys that mean a missing value among these categories, which a dtype may have `declared`."""
        given = frozenset({"", *map(level_key, self.na_values)})
        if declared:
            return given
        for marker in _CODES_SPELLED_LIKE.keys() & texts:
            others = [text for text in texts if level_key(text) not in self.missing_categories]
            n_alike = sum(bool(re.fullmatch(_CODES_SPELLED_LIKE[marker], text)) for text in others)
            if n_alike >= 0.9 * len(others) and not set(map(level_key, others)) <= TRUTH_WORDS.keys():
                return (self.missing_categories - {"na"}) | given
        return self.missing_categories

    def blank_markers(self, values: np.ndarray) -> np.ndarray:
        """The values with numeric markers, such as -200, replaced by NaN."""
        markers = [number for number in map(as_float, self.na_values) if number is not None]
        return np.where(np.isin(values, markers), np.nan, values) if markers else values


class Parsed(NamedTuple):
    """A column as float64, with NaN both for missing values and for the cells marked `unreadable`."""

    values: np.ndarray
    unreadable: np.ndarray


def marker_texts(na_values: Any) -> tuple[str, ...]:
    """One marker of a missing value or several, numbers or text, as text."""
    several = isinstance(na_values, list | tuple | set | frozenset | np.ndarray)
    return tuple(sorted(map(cell_text, na_values if several else [na_values])))


def as_float(text: str) -> float | None:
    """The number that a marker or a category spells, if it spells one."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
