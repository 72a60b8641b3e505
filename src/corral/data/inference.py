"""Deciding what each column means from its cells."""

import re
from collections import Counter
from collections.abc import Callable, Sequence, Sized
from dataclasses import replace

import numpy as np
import pandas as pd

from corral.data import dates
from corral.data.cells import (
    MIN_SAVED_ROWS,
    bare_key,
    case_matters,
    counted,
    distinct_texts,
    level_key,
    quoted,
    spread_rows,
    text_counts,
    tidy,
)
from corral.data.columns import Column, Kind, as_vector
from corral.data.evidence import differs_by
from corral.data.numerals import (
    consensus,
    decimal_shown,
    has_leading_zeros,
    is_mostly_readable,
    is_numeric,
    is_plain_text_of_numbers,
    read_numbers,
    refuse_doubtful,
    table_decimal,
    units_shown,
    without_unit,
)
from corral.data.spelling import TRUTH_WORDS, Parsed, Spelling
from corral.errors import CorralError

MAX_LEVELS = 10_000
_MANY_LEVELS = 64
_MANY_RARE = 0.1  # of a column's rows
_FEW_LEVELS = 10
_PROBE_ROWS = 300


def guess_kind(cells: pd.Series, spelling: Spelling) -> Kind:
    """What a sample of the column reads as: number, vector, date, time, or else category."""
    if cells.dtype.kind in "Mm":
        return "date" if cells.dtype.kind == "M" else "time"
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    probe = cells if len(cells) <= _PROBE_ROWS else cells.iloc[spread_rows(len(cells), _PROBE_ROWS)]
    if is_plain_text_of_numbers(probe):
        return "number"
    if _vector_width(probe):
        return "vector"
    texts = distinct_texts(probe)[1]
    if not re.search(r"\d", "".join(texts)):
        words = {level_key(text) for text in texts} - spelling.missing_numbers
        if words:
            return "number" if words <= TRUTH_WORDS.keys() else "category"
        # Nothing but missing values: look at whatever else the column has.
        index, texts = distinct_texts(cells)
        rest = cells[np.array([level_key(text) not in spelling.missing_numbers for text in texts])[index]]
        return guess_kind(rest, spelling) if len(rest) else "category"
    readers: dict[Kind, Callable] = {
        "number": read_numbers,
        "date": _read_any_dates,
        "time": dates.read_clock,
    }
    parsed = {}
    for kind, read in readers.items():
        parsed[kind] = read(probe, replace(spelling, day_first=True))
        if not parsed[kind].unreadable.any():
            return kind
    best = min(parsed, key=lambda kind: parsed[kind].unreadable.sum())
    mostly = parsed[best].unreadable.mean() < 0.25 or is_mostly_readable(parsed[best], probe)
    return best if mostly else "category"


def describe_numbers(
    name: str, n_missing: int, n_rows: int, varies: bool, *, boolean: bool = False
) -> Column:
    """The record of a numeric column. A single value is kept if some rows lack it, as that may be telling."""
    if n_missing == n_rows:
        return Column(name, "ignored", "ignored: it is empty")
    if not varies and n_missing == 0:
        return Column(name, "ignored", "ignored: it is constant")
    column = Column(name, "boolean", "yes or no") if boolean else Column(name, "number", "numbers")
    return _with_missing(column, n_missing, n_rows)


def infer_written_numbers(
    name: str, cells: pd.Series, spelling: Spelling, fallback: str | None, *, forced: bool, unit: str | None
) -> tuple[Column, np.ndarray] | None:
    """The record and values of a column of numbers written as text; None if it holds codes or words."""
    written, cells = cells, without_unit(cells, unit)
    decimal = spelling.decimal or decimal_shown(cells) or fallback
    parsed = read_numbers(cells, replace(spelling, decimal=decimal))
    if forced and np.isnan(parsed.values).all() and parsed.unreadable.any():
        raise CorralError(
            f"Column {name!r} was declared numeric, but holds no number; it starts with "
            f"{quoted(cells[parsed.unreadable][:1])}. Leave it out of --numeric (numeric= in Python)."
        )
    if not forced and (has_leading_zeros(cells, parsed.values) or not is_mostly_readable(parsed, cells)):
        return None
    if decimal is None:
        refuse_doubtful(cells)
    first = cells.iloc[int(np.argmax(~np.isnan(parsed.values)))]
    column = _describe(name, parsed.values, boolean=level_key(str(first)) in TRUTH_WORDS)
    style = (" with a unit" if unit else "") + (" with decimal commas" if decimal == "," else "")
    note = column.note.replace("numbers", "numbers" + style)
    if unit and np.mean(~np.isnan(read_numbers(written, spelling).values)) > 0.1:
        warning = (
            f"Some numbers of {name!r} have a unit and some have none. All are taken to be in that unit."
        )
        column = replace(column, warning=warning)
    return replace(column, note=note, decimal=decimal, unit=unit), parsed.values


def infer_vectors(name: str, cells: pd.Series, spelling: Spelling) -> tuple[Column, np.ndarray]:
    """The record and values of a column of lists of numbers, such as embeddings."""
    width = _vector_width(cells.iloc[spread_rows(len(cells), _PROBE_ROWS)])
    column = Column(name, "vector", f"lists of {counted(width, 'number')}", width=width)
    values = column.numbers(cells, spelling).values
    return _with_missing(column, int(np.isnan(values).all(axis=1).sum()), len(cells)), values


def infer_moments(
    name: str, cells: pd.Series, kind: Kind, spelling: Spelling, table_day_first: bool | None
) -> tuple[Column, np.ndarray] | None:
    """The record and seconds of a column of dates, times or durations; None if too few cells are."""
    if kind == "date":
        column = _date_style(name, cells, spelling, table_day_first)
    else:
        column = Column(name, "duration", "durations", minutes_first=dates.minutes_first_shown(cells))
    parsed = column.numbers(cells, spelling)
    if parsed.unreadable.any() and not is_mostly_readable(parsed, cells):
        return None
    seconds = parsed.values[:, 0]
    if (plain := _describe(name, seconds)).kind == "ignored":
        return plain, seconds
    within_a_day = np.nanmin(seconds) >= 0 and np.nanmax(seconds) <= dates.DAY
    if kind == "date":
        cycles = dates.supported_cycles(seconds)
        column = replace(column, cycles=cycles, note=f"{column.note}: {', '.join(('trend', *cycles))}")
    elif cells.dtype.kind != "m" and within_a_day and not column.minutes_first:
        column = Column(name, "time", "times of day", cycles=("hour",))
    column = _with_missing(column, int(np.isnan(seconds).sum()), len(cells))
    return column, dates.with_cycles(seconds, column.cycles)


def infer_categories(
    name: str, cells: pd.Series, spelling: Spelling, outcomes: np.ndarray | None, *, forced: bool
) -> Column:
    """The record of a column of categories, of free text, or of identifiers. `outcomes` are the targets."""
    index, texts = distinct_texts(cells)
    written, declared = text_counts(index, texts), isinstance(cells.dtype, pd.CategoricalDtype)
    missing = spelling.missing_among(written, declared=declared)
    written = Counter({text: count for text, count in written.items() if level_key(text) not in missing})
    matching, counts = "bare", Counter[str]()
    for text, count in written.items():
        counts[bare_key(text)] += count
    if len(counts) < len(written):
        recurring = [text for text, count in written.items() if count >= MIN_SAVED_ROWS]
        is_exact = (forced or declared or case_matters(written)) and _collide(recurring)
        if not is_exact and outcomes is not None and _collide(recurring):
            exact, bare = (pd.factorize(np.array([*map(key, texts)], object))[0] for key in (tidy, bare_key))
            is_exact = bool(differs_by(exact[index], outcomes, within=bare[index]).any())
        if is_exact:
            matching, counts = "exact", written
    n_present = counts.total()
    n_missing = len(cells) - n_present
    if n_present == 0 or (len(counts) == 1 and n_missing == 0):
        return describe_numbers(name, n_missing, len(cells), varies=False)
    if n_present < MIN_SAVED_ROWS <= n_missing:
        return Column(name, "ignored", f"ignored: it has a value in only {counted(n_present, 'row')}")
    has_words = len(counts) > _FEW_LEVELS and not forced and are_words(list(counts))
    if len(counts) > _FEW_LEVELS and not forced:
        if len(counts) > 0.5 * n_present and has_words:
            column = Column(name, "text", "free text, read as n-grams", ngrams=True)
            return _with_missing(column, n_missing, len(cells))
        if len(counts) >= 0.95 * n_present and max(counts.values()) < 10 and n_missing < 0.05 * len(cells):
            return Column(name, "ignored", "ignored: it identifies the rows")
    common = [key for key, count in counts.items() if count >= MIN_SAVED_ROWS]
    levels = tuple(sorted(common, key=lambda key: (-counts[key], key))[:MAX_LEVELS])
    note = "1 category" if len(counts) == 1 else f"{len(counts):,} categories"
    if len(counts) < len(written):
        note += f" in {len(written):,} spellings"
    if len(levels) < len(counts):
        note += f", with one shared code for the {len(counts) - len(levels):,} rarest"
    rare_share = (n_present - sum(counts[level] for level in levels)) / len(cells)
    column = Column(name, "category", note, levels=levels, matching=matching, rare_share=rare_share)
    if has_words and (rare_share > _MANY_RARE or (len(counts) > _MANY_LEVELS and _are_phrases(levels))):
        column = replace(column, note=f"{note}, also read as n-grams", ngrams=True)
    return _with_missing(column, n_missing, len(cells))


def are_words(texts: Sequence[str]) -> bool:
    """Whether texts are language in any script, unlike codes: they have spaces, or few digits."""
    sample = texts[:: len(texts) // _PROBE_ROWS + 1]
    joined = "".join(sample)
    letters, digits = sum(map(str.isalpha, joined)), sum(map(str.isdigit, joined))
    return letters > (digits if _are_phrases(sample) else 10 * digits)


def _are_phrases(texts: Sequence[str]) -> bool:
    """Whether they mostly have several words, or a script that may not part its words."""
    return sum(" " in text or not text.isascii() for text in texts) > len(texts) / 2


def why_unread(name: str, cells: pd.Series) -> str | None:
    """A warning for a column that holds numbers which cannot be put on one scale."""
    if len(units_shown(cells)) > 1:
        return f"Column {name!r} is not read as numbers, because it mixes units. Convert them to one."
    if all(as_vector(cell) is not None for cell in cells.dropna()[:20].tolist() or [None]):
        return f"Column {name!r} is not read as numbers, because its lists differ in length. Pad them."
    return None


def table_conventions(
    columns: list[tuple[pd.Series, Kind]], spelling: Spelling
) -> tuple[str | None, bool | None]:
    """The decimal mark and date order that the table shows, for columns that show none themselves."""
    written = (cells for cells, kind in columns if kind == "number" and not is_numeric(cells.dtype))
    orders = (dates.day_first_shown(cells) for cells, kind in columns if kind == "date")
    day_first = consensus(orders) if spelling.day_first is None else spelling.day_first
    return spelling.decimal or table_decimal(written), day_first


def _date_style(name: str, cells: pd.Series, spelling: Spelling, table_day_first: bool | None) -> Column:
    year_first = spelling.day_first is None and dates.year_first_shown(cells)
    shown = dates.day_first_shown(cells) if spelling.day_first is None else None
    day_first = None if year_first else table_day_first if shown is None else shown
    first_year = dates.first_year_shown(cells, replace(spelling, day_first=day_first), year_first)
    zone = dates.zone_shown(cells)
    order = {None: ", year first" if year_first else "", True: ", day first", False: ", month first"}
    note = f"dates{order[day_first]}" + (f", in the zone {zone}" if zone else "")
    column = Column(name, "date", note, day_first=day_first, first_year=first_year, zone=zone)
    if not year_first:
        return column
    warning = (
        f"The dates of {name!r} are ambiguous, as the year has two digits. They are read year first, as "
        "YY/MM/DD. If the year comes last, pass --day-first or --month-first (day_first= in Python)."
    )
    return replace(column, year_first=True, warning=warning)


def _read_any_dates(cells: pd.Series, spelling: Spelling) -> Parsed:
    readings = (dates.read_dates(cells, spelling, year_first=first) for first in (False, True))
    return min(readings, key=lambda parsed: parsed.unreadable.sum())


def _vector_width(cells: pd.Series) -> int:
    """The length of the column's lists of numbers, or 0 unless nearly all its cells are of one length."""
    if cells.dtype.kind != "O":
        return 0
    vectors = [as_vector(cell) for cell in cells.tolist() if isinstance(cell, Sized) and len(cell)]
    widths = Counter(0 if vector is None else len(vector) for vector in vectors)
    return next((width for width, count in widths.items() if count >= 0.95 * len(vectors)), 0)


def _collide(texts: list[str]) -> bool:
    """Whether any two of the texts differ in case alone."""
    return len({text.casefold() for text in texts}) < len(texts)


def _describe(name: str, values: np.ndarray, *, boolean: bool = False) -> Column:
    varies = np.fmin.reduce(values) < np.fmax.reduce(values)
    return describe_numbers(name, int(np.isnan(values).sum()), len(values), varies, boolean=boolean)


def _with_missing(column: Column, n_missing: int, n_rows: int) -> Column:
    if n_missing == 0:
        return column
    note = f"{column.note}, {counted(n_missing, 'missing value')}"
    return replace(column, note=note, missing_share=n_missing / n_rows)
