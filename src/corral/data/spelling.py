"""The conventions by which a table's text is read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from corral.data.cells import GAP_MARKERS, MEASUREMENT_GAP_MARKERS, cell_text, level_key
from corral.errors import CorralError


@dataclass(frozen=True)
class Spelling:
    """Extra gap markers, the decimal mark and the order of day and month. None is "not known"."""

    na_values: tuple[str, ...] = ()
    decimal: str | None = None
    day_first: bool | None = None

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise CorralError(f"The decimal mark is '.' or ',', but got {self.decimal!r}. Pass one of those.")

    @cached_property
    def category_gaps(self) -> frozenset[str]:
        """The keys that mean a gap in any column."""
        return GAP_MARKERS | {level_key(marker) for marker in self.na_values}

    @cached_property
    def measurement_gaps(self) -> frozenset[str]:
        """The keys that mean a gap among numbers or dates."""
        return self.category_gaps | MEASUREMENT_GAP_MARKERS

    def blank_markers(self, values: np.ndarray) -> np.ndarray:
        """The values with numeric gap markers, such as -200, replaced by NaN."""
        markers = [number for number in map(as_float, self.na_values) if number is not None]
        return np.where(np.isin(values, markers), np.nan, values) if markers else values


class Parsed(NamedTuple):
    """A column as float64, with NaN both for gaps and for the cells marked `unreadable`."""

    values: np.ndarray
    unreadable: np.ndarray


def marker_texts(na_values: Any) -> tuple[str, ...]:
    """One gap marker or several, numbers or text, as text."""
    several = isinstance(na_values, list | tuple | set | frozenset | np.ndarray)
    return tuple(sorted(map(cell_text, na_values if several else [na_values])))


def as_float(text: str) -> float | None:
    """The number that a marker or a category spells, if it spells one."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return None
