"""Numbers written as text: decimal commas, thousands separators, currency, per cent and units."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import pandas as pd

from corral.data.cells import MIN_SAVED_ROWS, arrow_text, distinct_texts, fold, level_key, spread_rows
from corral.data.spelling import TRUTH_WORDS, Parsed, Spelling
from corral.errors import CorralError

if TYPE_CHECKING:
    import pyarrow as pa

T = TypeVar("T")

_WORDS = TRUTH_WORDS | {"inf": np.inf, "infinity": np.inf, "-inf": -np.inf, "-infinity": -np.inf}
_SPACE = " \t\r\n\u00a0\u202f\u2009\u200b\ufeff"
_FULL_WIDTH = str.maketrans(
    "０１２３４５６７８９．，＋－％￥", "0123456789.,+-%¥"
)  # not NFKC, which makes 22 of 2²
_DECORATION = f"[{_SPACE}$€£¥₹₩₽₺₪฿₫₱₦%]"
# A currency such as "CHF " or "R$" before a number, or a unit such as "kg" or "m/s²" after it.
_WITH_UNIT = re.compile(
    r"\s*(?P<before>[A-Z]{3} |[A-Z]{1,2}\$)?(?P<number>[-+−$€£¥ ]*[\d.,'’\s]*\d)\s*"
    r"(?P<after>(?:[^\W\d_]|[°℃℉‰\"/])[^\d,;]{0,14}[23]?)?\s*"
)


def _pattern(mark: str, exponent: str = r"([eE][-+]?\d+)?") -> str:
    separator = rf"[{',' if mark == '.' else '.'}'’{_SPACE}]"
    grouped = rf"[1-9]\d{{0,2}}({separator}\d{{3}})+|[1-9]\d?({separator}\d\d)+{separator}\d{{3}}"
    digits = rf"((\d+|{grouped})([{mark}]\d*)?|[{mark}]\d+){exponent}"
    pad = f"{_DECORATION}*"
    return rf"^'?{pad}([-+−]?{pad}{digits}|\({pad}{digits}{pad}\)|{digits}-){pad}$"


def is_numeric(dtype: np.dtype) -> bool:
    """Whether a dtype holds numbers or booleans, nullable or not."""
    return dtype.kind in "iufb"


def is_plain_text_of_numbers(column: pd.Series) -> bool:
    """A quick test for the commonest kind of column in a file, which counts where there are thousands."""
    plain = (
        _cast_plain(arrow_text(column), ".", Spelling()) if isinstance(column.dtype, pd.StringDtype) else None
    )
    return plain is not None and bool(np.isfinite(plain).any())


def read_numbers(column: pd.Series, spelling: Spelling) -> Parsed:
    """Read each cell on its own. `spelling.decimal` decides only those, like 1,234, that read either way."""
    if is_numeric(column.dtype):
        values = column.to_numpy(np.float64, na_value=np.nan)
        return Parsed(spelling.blank_markers(values), np.zeros(len(values), bool))
    text = arrow_text(column)
    mark = spelling.decimal or "."
    plain = _cast_plain(text, mark, spelling)
    if plain is not None:
        return Parsed(spelling.blank_markers(plain), np.zeros(len(plain), bool))
    encoded = text.fill_null("").dictionary_encode()
    values, unreadable = _read_decorated(encoded.dictionary, mark, spelling)
    index = encoded.indices.to_numpy()
    return Parsed(spelling.blank_markers(values)[index], unreadable[index])


def _cast_plain(text: "pa.Array", mark: str, spelling: Spelling) -> np.ndarray | None:
    """The fast path, for a column of bare numbers and the usual markers."""
    import pyarrow as pa
    import pyarrow.compute as pc

    if mark == ",":
        if pc.any(pc.match_substring(text, ".")).as_py():
            return None
        text = pc.replace_substring(text, ",", ".")
    for markers in ((), ("", "?", "NA", "N/A", "null", "NULL", *spelling.na_values)):
        if markers:
            text = pc.if_else(pc.is_in(text, pa.array(markers, text.type)), pa.scalar(None, text.type), text)
        try:
            pc.cast(text[:256], pa.float64())  # a cast that fails throughout is slow
            return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            continue
    return None


def _read_decorated(text: "pa.Array", mark: str, spelling: Spelling) -> Parsed:
    import pyarrow as pa

    if _matches(text, "[０-９]").any():
        text = pa.array([cell.translate(_FULL_WIDTH) for cell in text.to_pylist()])
    values = np.full(len(text), np.nan)
    pending = np.arange(len(text))
    for decimal in (mark, "," if mark == "." else "."):
        fits = _matches(text, _pattern(decimal))
        if fits.any():
            values[pending[fits]] = _strip_and_cast(text.filter(fits), decimal)
        text, pending = text.filter(~fits), pending[~fits]
    keys = [level_key(word) for word in text.to_pylist()]
    values[pending] = [_WORDS.get(key, np.nan) for key in keys]
    unreadable = np.zeros(len(values), bool)
    unreadable[pending] = [key not in _WORDS and key not in spelling.missing_numbers for key in keys]
    return Parsed(values, unreadable)


def _strip_and_cast(text: "pa.Array", mark: str) -> np.ndarray:
    import pyarrow as pa
    import pyarrow.compute as pc

    bare = pc.utf8_trim(pc.replace_substring_regex(text, rf"[^\d{mark}eE+-]", ""), "+-")
    values = pc.cast(pc.replace_substring(bare, ",", "."), pa.float64()).to_numpy()
    sign = np.where(_matches(text, r"^\D*[-−(]|-\D*$"), -1, 1)
    return sign * values / np.where(_matches(text, "%"), 100, 1)


def _matches(text: "pa.Array", pattern: str) -> np.ndarray:
    import pyarrow.compute as pc

    return pc.match_substring_regex(text, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def decimal_shown(column: pd.Series) -> str | None:
    """The decimal mark that the column's cells prove, if any do: 2,5 and 1.234.567 both prove a comma."""
    import pyarrow.compute as pc

    text = arrow_text(column)
    if shown := _vote(text[:100].drop_null().to_pylist(), quorum=10):
        return shown
    text = text.filter(pc.or_(pc.match_substring(text, "."), pc.match_substring(text, ",")))
    # A stray 2,5 must not turn a column of numbers like 1.234 into thousands.
    quorum = max(1, min(10, 0.1 * _matches(text[:100], _either_way(".")).sum()))
    if len(text) > 100:
        text = text.filter(~_matches(text, _either_way(".,")))
    proofs = text.take(np.arange(len(text))[spread_rows(len(text), 1000)]).to_pylist()
    return _vote(proofs, quorum) or ("." if _vote(proofs, 1) == "." else None)


def table_decimal(columns: Iterable[pd.Series]) -> str | None:
    """The decimal mark that a table's columns of written numbers prove, for those that show none."""
    return consensus(_decimal_for_others(column.iloc[:20_000]) for column in columns)


def consensus(votes: Iterable[T | None]) -> T | None:
    """The convention that most columns show, or None if none or a tie."""
    ranked = Counter(vote for vote in votes if vote is not None).most_common()
    return None if not ranked or (len(ranked) > 1 and ranked[0][1] == ranked[1][1]) else ranked[0][0]


def _decimal_for_others(column: pd.Series) -> str | None:
    """Commas say nothing of other columns if they are scarce, or may list the column's values, as 2,3 may."""
    if (mark := decimal_shown(column)) != ",":
        return mark
    texts = arrow_text(column).drop_null()[:1000].to_pylist()
    marked = [text for text in texts if "," in text or "." in text]
    items, lone = [text.split(",") for text in marked], set(texts)
    are_lists = all(parts == sorted(set(parts)) and lone.issuperset(parts) for parts in items)
    return None if are_lists or len(marked) < 0.2 * len(texts) else mark


def _vote(texts: Sequence[str], quorum: float) -> str | None:
    point, comma = (re.compile(_pattern(mark, exponent="")).match for mark in ".,")
    lead = sum(bool(point(text)) - bool(comma(text)) for text in texts)
    return "." if lead >= quorum else "," if lead <= -quorum else None


def split_unit(text: str) -> tuple[str, str]:
    """A cell's number and its unit, in a form that is the same for "1 day" and "2 Days"."""
    match = _WITH_UNIT.fullmatch(text)
    if match is None or (match["before"] and match["after"]):
        return text, ""
    unit = fold(match["before"] or match["after"] or "").rstrip(".")
    return match["number"], unit[:3] if unit.isalpha() else unit


def units_shown(column: pd.Series) -> list[str]:
    """The recurring units of a column of many different numbers with units, commonest first."""
    probe = column.iloc[spread_rows(len(column), 1000)]
    cells = [split_unit(text) for text in set(distinct_texts(probe)[1]) if re.search(r"\d", text)]
    units = Counter(unit for _, unit in cells if unit)
    if len(cells) <= 10:
        return []
    ranked = sorted(units, key=lambda unit: (-units[unit], unit))
    return [unit for unit in ranked if units[unit] >= max(MIN_SAVED_ROWS, 0.1 * len(cells))]


def without_unit(column: pd.Series, unit: str | None) -> pd.Series:
    """The cells with that unit taken off. Any other unit stays, and makes its cell unreadable."""
    if unit is None or is_numeric(column.dtype):
        return column
    index, texts = distinct_texts(column)
    bare = [parts[0] if (parts := split_unit(text))[1] == unit else text for text in texts]
    return pd.Series(np.array(bare, object)[index], name=column.name, dtype="string")


def _either_way(marks: str) -> str:
    return rf"^[^\d.,]*[1-9]\d{{0,2}}[{marks}]\d{{3}}[^\d.,]*$"


def first_doubtful(column: pd.Series, marks: str) -> str | None:
    """The first cell, like 1,234, in which one of `marks` may separate decimals or thousands."""
    import pyarrow.compute as pc

    text = arrow_text(column)
    if not any(pc.any(pc.match_substring(text, mark)).as_py() for mark in marks):
        return None
    return next((cell.as_py() for cell in text.filter(_matches(text, _either_way(marks)))), None)


def refuse_doubtful(column: pd.Series, marks: str = ",") -> None:
    """Refuse to guess, where nothing has shown the decimal mark."""
    if cell := first_doubtful(column, marks):
        raise CorralError(
            f"Column {str(column.name)!r} has {cell!r}, and nothing in the table shows whether that mark "
            "separates decimals or thousands. Name the decimal mark with --decimal (decimal= in Python)."
        )


def has_leading_zeros(column: pd.Series, values: np.ndarray) -> bool:
    """Whether the column, read as `values`, holds codes such as 00123, which are names and not amounts."""
    import pyarrow.compute as pc

    if np.any(np.modf(values[:1000])[0] > 0):
        return False
    text = arrow_text(column)
    text = pc.ascii_ltrim(text, " '")
    text = text.filter(pc.and_(pc.starts_with(text, "0"), pc.greater(pc.binary_length(text), 1)))
    return len(text) > 0 and bool(_matches(text, r"^0\d+ *$").any())


def is_mostly_readable(parsed: Parsed, column: pd.Series) -> bool:
    """Whether the cells that did not parse are slips or markers, and not a sign of another kind of column."""
    good = parsed.values[~np.isnan(parsed.values)]
    n_bad = int(parsed.unreadable.sum())
    if n_bad == 0 or len(good) < 3:
        return n_bad == 0 and len(good) > 0
    n_words = column[parsed.unreadable].astype(str).nunique()
    if len(pd.unique(good)) > 20:
        return n_bad <= 0.1 * (n_bad + len(good)) or n_words <= 2
    # Among a few values, a word that recurs ("3+", "more") is one more category.
    return n_bad == 1 or n_bad <= (0.2 if n_bad < 3 * n_words else 0.01) * len(good)
