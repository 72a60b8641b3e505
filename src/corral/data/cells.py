"""Cells as text: one spelling for each value, whatever dtype its column happens to have."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

if TYPE_CHECKING:
    import pyarrow as pa

MISSING_MARKERS = frozenset({"", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "\\n"})
# These can be real categories, so they mean a missing value only among numbers and dates.
MISSING_NUMBER_MARKERS = MISSING_MARKERS | {
    *("none", "nil", "missing", "unknown", "n.a.", "-", "--", "---", ".", ".."),
    *("#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!"),
}

MIN_SAVED_ROWS = 3  # rarer text is never saved, as it could identify someone
REAL_TYPES = (int, float, Decimal, np.integer, np.floating)

_WHOLE_WITH_DECIMALS = re.compile(r"(-?\d+)[.,]0{1,2}")
_GENOTYPE = re.compile(r"(?:([a-z])/?\1+ ?)+")
_PLAIN_PUNCTUATION = str.maketrans("‘’“”–—", "''\"\"--")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


def tidy(text: str) -> str:
    """Text without stray spaces and invisible marks, and with accents composed."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", text.translate(_INVISIBLE))
    return " ".join(text.split())


def fold(text: str) -> str:
    """The form in which names and values are compared: tidy, without case, and with plain punctuation."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text).translate(_PLAIN_PUNCTUATION)
    return tidy(text).casefold()


def level_key(text: str) -> str:
    """The form in which categories are compared: folded, and with "1.0" the same as "1"."""
    key = fold(text)
    whole = _WHOLE_WITH_DECIMALS.fullmatch(key)
    return whole[1] if whole else key


def bare_key(text: str) -> str:
    """Like `level_key`, and without quotes around it or a stop after it: "Male." is "male"."""
    key = level_key(text)
    return key.rstrip(".,; ").strip("'\"") or key


def case_matters(texts: Iterable[str]) -> bool:
    """Whether case tells values apart: nothing else does, or they are an alphabet or genotypes like Aa."""
    spellings = Counter(text.casefold() for text in set(map(tidy, texts)))
    shared = [key for key, count in spellings.items() if count > 1]
    is_alphabet = sum(len(key) == 1 for key in shared) > 6
    return bool(shared) and (len(spellings) == 1 or is_alphabet or all(map(_GENOTYPE.fullmatch, shared)))


def cell_text(value: Any) -> str:
    """One cell as text; a missing value is empty."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode(errors="replace").decode()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    if isinstance(value, np.timedelta64):
        value = pd.Timedelta(value)
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer() and abs(float(value)) < 1e18:
        return str(int(value))
    return str(value)


def distinct_texts(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's index into a list of the column's texts, so that slow work runs once per value."""
    array = column.array
    if len(array) <= 8:
        return np.arange(len(array)), [cell_text(array[row]) for row in range(len(array))]
    if column.dtype.kind == "O" and not isinstance(column.dtype, pd.StringDtype | pd.CategoricalDtype):
        # Objects may be unhashable, and True hashes as 1.
        array = np.array([cell_text(value) for value in array.tolist()], dtype=object)
    index, values = pd.factorize(array)
    texts = [cell_text(value) for value in (values if column.dtype.kind == "f" else values.tolist())]
    return np.where(index < 0, len(texts), index), [*texts, ""]


def text_counts(index: np.ndarray, texts: list[str]) -> Counter[str]:
    """How many rows have each text, tidied, given the result of `distinct_texts`."""
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(index, minlength=len(texts)).tolist(), strict=True):
        counts[tidy(text)] += count
    return +counts


def arrow_text(column: pd.Series) -> "pa.Array":
    """The column as Arrow text for the number parser. Real numbers are spelled beyond all doubt."""
    import pyarrow as pa

    if isinstance(column.dtype, pd.StringDtype):
        text = pa.array(column.array)
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text
    return pa.array([_exact_text(value) for value in column.tolist()], pa.large_string())


def _exact_text(value: Any) -> str:
    text = cell_text(value)
    return text + "e0" if "." in text and "e" not in text.lower() and isinstance(value, REAL_TYPES) else text


def spread_rows(n_rows: int, limit: int) -> np.ndarray | slice:
    """At most `limit` rows from all over a table, in order, and the same ones each time."""
    if n_rows <= limit:
        return slice(None)
    return np.sort(np.random.default_rng(0).choice(n_rows, limit, replace=False))


def quoted(values: Iterable[object], limit: int = 5) -> str:
    """A few values for a message, with control characters escaped."""
    texts = [str(value) for value in values]
    shown = ", ".join(repr(text if len(text) <= 60 else text[:57] + "...") for text in texts[:limit])
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit:,} more"


def counted(count: int, noun: str) -> str:
    """A count with its noun: "1 row", "2 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
