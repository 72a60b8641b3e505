"""What splits are made from: each row's time, its group, and a hash that its copies share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import distinct_texts, level_key
from corral.data.dates import day_first_shown, read_clock, read_dates
from corral.data.inference import guess_kind
from corral.data.numerals import decimal_shown, read_numbers
from corral.data.spelling import Spelling
from corral.errors import CorralError


def as_seconds(times: np.ndarray) -> np.ndarray:
    """Dates and durations as float64 seconds. Numbers stay as they are."""
    return times.astype(np.int64) / 1e6 if times.dtype.kind in "Mm" else times


def read_times(times: Any, *, day_first: bool | None = None) -> np.ndarray:
    """A time column, typed or as text, as datetime64[us], timedelta64[us] or float64."""
    cells = pd.Series(times)
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.astype(object)
    kind = guess_kind(cells, Spelling())
    if kind == "date":
        parsed = read_dates(
            cells, Spelling(day_first=day_first_shown(cells) if day_first is None else day_first)
        )
    elif kind == "time":
        parsed = read_clock(cells, Spelling())
    else:
        parsed = read_numbers(cells, Spelling(decimal=decimal_shown(cells.iloc[:2000])))
    if len(lost := np.flatnonzero(np.isnan(parsed.values))):
        raise CorralError(
            f"The time column needs a date or a number in every row, but row {lost[0] + 1:,} has "
            f"{str(cells.iloc[lost[0]])!r}. Fill it in, or remove the row."
        )
    if kind in ("date", "time"):
        microseconds = np.round(parsed.values * 1e6).astype(np.int64)
        return microseconds.astype("datetime64[us]" if kind == "date" else "timedelta64[us]")
    return parsed.values


def group_codes(groups: Any) -> np.ndarray:
    """A code from 0 up for each group. Case and spaces are forgiven; a row without a group stands alone."""
    cells = pd.Series(groups)
    if cells.dtype.kind in "iufbMm":
        codes = pd.factorize(cells)[0]
    else:
        index, texts = distinct_texts(cells)
        codes = pd.factorize(np.array([level_key(text) or None for text in texts], object))[0][index]
    alone = codes < 0
    codes[alone] = codes.max() + 1 + np.arange(alone.sum())
    return codes


def row_hashes(*tables: np.ndarray, ignored: Sequence[int] = ()) -> np.ndarray:
    """A 64-bit hash of each row of the tables side by side, leaving out the ``ignored`` columns."""
    width = sum(table.shape[1] for table in tables)
    weights = np.random.default_rng(0).integers(2**64, size=width, dtype=np.uint64) | np.uint64(1)
    weights[list(ignored)] = 0
    hashes = np.empty(len(tables[0]), np.uint64)
    step = 1 + 100_000 // (width + 1)
    for start in range(0, len(hashes), step):
        bits = np.hstack([_bits(table[start : start + step]) for table in tables], dtype=np.uint64)
        hashes[start : start + step] = bits @ weights
    return hashes


def _bits(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind != "f":
        return values.astype(np.uint32)
    values = values.astype(np.float32) + np.float32(0)  # -0.0 becomes 0.0
    values[np.isnan(values)] = np.nan  # and every NaN the same bits
    return values.view(np.uint32)
