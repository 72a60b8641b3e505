"""Deciding what each column means from its cells and, for identifiers, its name."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pandas as pd

from corral.data.cells import counted, distinct_texts, level_key, quoted, spread_rows
from corral.data.columns import Column, Kind, words_in
from corral.data.dates import DAY, day_first_shown, read_clock, read_dates, supported_cycles
from corral.data.numerals import (
    TRUTH_WORDS,
    decimal_shown,
    has_leading_zeros,
    is_mostly_readable,
    is_numeric,
    read_numbers,
    refuse_doubtful,
)
from corral.data.spelling import Parsed, Spelling
from corral.errors import CorralError

MAX_LEVELS = 10_000
MAX_WORDS = 12
_FEW_LEVELS = 10
_PROBE_ROWS = 300

_ID_WORDS = {"id", "uid", "uuid", "guid"}
_COUNTER_WORDS = {"no", "nr", "num", "number", "index", "idx", "row", "key", "unnamed", "serial", "#"}
# A column that counts 1, 2, 3 under one of these names is a measurement.
_AXIS_WORDS = {"t", "x", "time", "hour", "day", "week", "month", "year", "age", "step", "period", "epoch"}

T = TypeVar("T")


def name_words(name: str) -> list[str]:
    """The words of a column name, in lower case: "PassengerId" is passenger, id."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+|#", name)]


def is_named_as_id(name: str) -> bool:
    """Whether the name starts or ends with a word like "id"."""
    words = name_words(name)
    return bool(_ID_WORDS.intersection(words[:1] + words[-1:]))


def guess_kind(cells: pd.Series, spelling: Spelling) -> Kind:
    """What a sample of the column reads as: number, date, time, or else category."""
    if cells.dtype.kind in "Mm":
        return "date" if cells.dtype.kind == "M" else "time"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    probe = cells.iloc[spread_rows(len(cells), _PROBE_ROWS)]
    texts = distinct_texts(probe)[1]
    if not re.search(r"\d", "".join(texts)):
        words = {level_key(text) for text in texts} - spelling.measurement_gaps
        if words:
            return "number" if words <= TRUTH_WORDS.keys() else "category"
        # Nothing but gaps: look at whatever else the column has.
        index, texts = distinct_texts(cells)
        rest = cells[np.array([level_key(text) not in spelling.measurement_gaps for text in texts])[index]]
        return guess_kind(rest, spelling) if len(rest) else "category"
    readers: dict[Kind, Callable] = {"number": read_numbers, "date": read_dates, "time": read_clock}
    parsed = {}
    for kind, read in readers.items():
        parsed[kind] = read(probe, replace(spelling, day_first=True))
        if not parsed[kind].unreadable.any():
            return kind
    best = min(parsed, key=lambda kind: parsed[kind].unreadable.sum())
    mostly = parsed[best].unreadable.mean() < 0.25 or is_mostly_readable(parsed[best], probe)
    return best if mostly else "category"


def consensus(votes: Iterable[T | None]) -> T | None:
    """The convention that most columns show, or None if none or a tie."""
    ranked = Counter(vote for vote in votes if vote is not None).most_common()
    return None if not ranked or (len(ranked) > 1 and ranked[0][1] == ranked[1][1]) else ranked[0][0]


def infer_row_labels(name: str, values: np.ndarray, *, alone: bool) -> Column | None:
    """An ignored column if the numbers only label the rows; None if they are amounts or repeating codes."""
    words = set(name_words(name))
    counts_rows = values[0] in (0, 1) and values[-1] == values[0] + len(values) - 1 and len(values) >= 20
    if counts_rows and words and not alone and not words & _AXIS_WORDS and np.all(np.diff(values) == 1):
        return Column(name, "ignored", "ignored: it numbers the rows")
    if not (is_named_as_id(name) or (words and words <= _COUNTER_WORDS)):
        return None
    present = values[np.isfinite(values)]
    if len(present) <= _FEW_LEVELS or np.any(present % 1) or len(pd.unique(present)) < 0.95 * len(present):
        return None
    if is_named_as_id(name) or present.max() - 3 * len(values) < present.min():
        return Column(name, "ignored", "ignored: it identifies the rows")
    return None


def describe_numbers(name: str, n_gaps: int, n_rows: int, varies: bool, *, boolean: bool = False) -> Column:
    """The record of a column of amounts. One value among gaps is kept, as the gaps may mean something."""
    if n_gaps == n_rows:
        return Column(name, "ignored", "ignored: it is empty")
    if not varies and n_gaps == 0:
        return Column(name, "ignored", "ignored: it is constant")
    if boolean:
        return Column(name, "boolean", "yes or no" + _gaps(n_gaps))
    return Column(name, "number", "numbers" + _gaps(n_gaps))


def infer_written_numbers(
    name: str, cells: pd.Series, spelling: Spelling, table_decimal: str | None, *, forced: bool
) -> tuple[Column, np.ndarray] | None:
    """The record and values of a column of numbers written as text; None if it holds codes or words."""
    decimal = spelling.decimal or decimal_shown(cells) or table_decimal
    parsed = read_numbers(cells, replace(spelling, decimal=decimal))
    if forced and np.isnan(parsed.values).all() and parsed.unreadable.any():
        raise CorralError(
            f"Column {name!r} was declared numeric, but holds no number; it starts with "
            f"{quoted(cells[parsed.unreadable][:1])}. Leave it out of --numeric."
        )
    if not forced and (has_leading_zeros(cells, parsed.values) or not is_mostly_readable(parsed, cells)):
        return None
    if decimal is None:
        refuse_doubtful(cells)
    first = cells.iloc[int(np.argmax(~np.isnan(parsed.values)))]
    column = _describe(name, parsed, boolean=level_key(str(first)) in TRUTH_WORDS)
    if decimal == "," and column.kind == "number":
        column = replace(column, note=column.note.replace("numbers", "numbers with decimal commas"))
    return _own_up(replace(column, decimal=decimal), parsed, cells, "a number"), parsed.values


def infer_moments(
    name: str, cells: pd.Series, kind: Kind, spelling: Spelling, table_day_first: bool | None
) -> tuple[Column, np.ndarray] | None:
    """The record and seconds of a column of dates, times or durations; None if too few cells are."""
    day_first = spelling.day_first
    if kind == "date":
        shown = day_first_shown(cells) if day_first is None else None
        day_first = next((order for order in (day_first, shown, table_day_first) if order is not None), None)
        parsed = read_dates(cells, replace(spelling, day_first=day_first))
    else:
        parsed = read_clock(cells, spelling)
    if parsed.unreadable.any() and not is_mostly_readable(parsed, cells):
        return None
    column = _describe(name, parsed)
    if column.kind == "ignored":
        return column, parsed.values
    if kind == "date":
        cycles = supported_cycles(parsed.values)
        order = {None: "", True: ", day first", False: ", month first"}[day_first]
        note = f"dates{order}: {', '.join(('trend', *cycles))}"
    elif cells.dtype.kind != "m" and np.nanmin(parsed.values) >= 0 and np.nanmax(parsed.values) <= DAY:
        cycles, note = ("hour",), "times of day"
    else:
        kind, cycles, note = "duration", (), "durations"
    note += _gaps(int(np.isnan(parsed.values).sum()))
    column = Column(name, kind, note, day_first=day_first, cycles=cycles)
    return _own_up(column, parsed, cells, f"a {kind}"), parsed.values


def infer_categories(name: str, cells: pd.Series, spelling: Spelling, *, forced: bool) -> Column:
    """The record of a column of categories, of free text, or of identifiers."""
    index, texts = distinct_texts(cells)
    counts: Counter[str] = Counter()
    for text, count in zip(texts, np.bincount(index, minlength=len(texts)).tolist(), strict=True):
        if count and (key := level_key(text)) not in spelling.category_gaps:
            counts[key] += count
    n_present = counts.total()
    n_gaps = len(cells) - n_present
    if n_present == 0 or (len(counts) == 1 and n_gaps == 0):
        return describe_numbers(name, n_gaps, len(cells), varies=False)
    many = len(counts) > _FEW_LEVELS
    levels = [key for key, count in counts.items() if count > 1 or not many]
    if many and not forced:
        if len(counts) > 0.5 * n_present and (words := _frequent_words(list(counts))):
            return Column(
                name, "text", f"free text: flags for {quoted(words, 4)}" + _gaps(n_gaps), words=words
            )
        if len(counts) >= 0.95 * n_present and max(counts.values()) < 10 and n_gaps < 0.05 * len(cells):
            return Column(name, "ignored", "ignored: it identifies the rows")
    levels = sorted(levels, key=lambda key: (-counts[key], key))[:MAX_LEVELS]
    note = "1 category" if len(counts) == 1 else f"{len(counts):,} categories"
    if len(levels) < len(counts):
        note += f", of which {len(counts) - len(levels):,} are rare and share one code"
    return Column(name, "category", note + _gaps(n_gaps), levels=tuple(levels))


def is_repeating_code(name: str, values: np.ndarray) -> bool:
    """Whether whole numbers under a name like store_id stand for categories."""
    return is_named_as_id(name) and not np.any(values[np.isfinite(values)] % 1)


def table_conventions(
    columns: Iterable[tuple[pd.Series, Kind]], spelling: Spelling
) -> tuple[str | None, bool | None]:
    """The decimal mark and date order that the table shows, for columns that show none themselves."""
    marks, orders = [], []
    for cells, kind in columns:
        if kind == "number" and spelling.decimal is None and not is_numeric(cells.dtype):
            marks.append(decimal_shown(cells.iloc[:20_000]))
        elif kind == "date" and spelling.day_first is None:
            orders.append(day_first_shown(cells))
    return consensus(marks), consensus(orders)


def _frequent_words(keys: list[str]) -> tuple[str, ...]:
    keys = keys[:: len(keys) // 20_000 + 1]
    if sum(key.count(" ") for key in keys) < len(keys):
        return ()
    counts = Counter(word for key in keys for word in words_in(key))
    useful = [word for word, count in counts.items() if max(5, 0.02 * len(keys)) <= count <= 0.9 * len(keys)]
    return tuple(sorted(useful, key=lambda word: (-counts[word], word))[:MAX_WORDS])


def _describe(name: str, parsed: Parsed, *, boolean: bool = False) -> Column:
    values = parsed.values
    varies = np.fmin.reduce(values) < np.fmax.reduce(values)
    return describe_numbers(name, int(np.isnan(values).sum()), len(values), varies, boolean=boolean)


def _own_up(column: Column, parsed: Parsed, cells: pd.Series, expected: str) -> Column:
    """Say which cells were lost, so that a typo never passes in silence."""
    rows = np.flatnonzero(parsed.unreadable)
    if len(rows) == 0:
        return column
    lost = f"{counted(len(rows), 'cell')} read as gaps" if len(rows) > 1 else "1 cell read as a gap"
    example = f"{quoted([cells.iloc[rows[0]]])} in row {rows[0] + 1:,} is not {expected}"
    warning = (
        f"Column {column.name!r}: {lost}, because {example}. Correct it, pass --na-value if it marks a gap, "
        "or pass --categorical if the column holds categories."
    )
    return replace(column, note=f"{column.note}; {example}", warning=warning)


def _gaps(count: int) -> str:
    return f", {counted(count, 'gap')}" if count else ""
