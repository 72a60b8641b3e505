"""Dates, times of day and durations, typed or written as text, as seconds; and their calendar parts."""

import datetime as dt
import re
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
import pandas as pd

from corral.data.cells import arrow_text, distinct_texts, fold, level_key
from corral.data.spelling import Parsed, Spelling
from corral.errors import CorralError

DAY = 86_400.0
YEAR = 365.2425 * DAY
CYCLES = {"hour": DAY, "weekday": 7 * DAY, "season": YEAR}

_EPOCH = dt.date(1970, 1, 1).toordinal()
_SPREADSHEET_SERIAL = re.compile(r"[1-7]\d{4}(?:[.,]\d+)?")  # a date cell that lost its format
_SERIAL_OF_1970 = 25_569
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DATE_AND_TIME = re.compile(
    rf"{_WEEKDAY}(?P<date>.+?)"
    r"(?:(?:t|,? |,? at )(?P<clock>\d\d?(?::\d\d(?::\d\d)?|\.\d\d\.\d\d)(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?)"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_YEAR_LAST = re.compile(r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?(?P<y>\d{4}|\d\d)")
_CLEAR_DATES = [
    re.compile(pattern)
    for pattern in (
        r"(?P<y>\d{4})[-/.年] ?(?P<m>\d\d?|[a-z]{3,9})[-/.月] ?(?P<d>\d\d?)日?",
        r"(?P<y>[12]\d{3})(?:[-/]|年)(?P<m>\d\d|\d(?=月))月?",
        r"(?P<y>[12]\d{3})(?P<m>\d\d)(?P<d>\d\d)",
        r"(?P<d>\d\d?)(?:st|nd|rd|th|\.)?[-/ ]?(?P<m>[a-z]{3,9})[.,]?[-/ ]?(?P<y>\d{4}|\d\d)",
        r"(?P<m>[a-z]{3,9})\.?[-/ ](?P<d>\d\d?)(?:st|nd|rd|th)?(?:, ?|[-/ ])(?P<y>\d{4}|\d\d)",
        r"(?P<m>[a-z]{3,9})\.?[-/ ](?P<y>\d{4})",
    )
]
_CLOCK = re.compile(
    r"(?:(?P<days>-?\d+) days?,? \+?)?(?P<h>\d{1,4})(?::|\.(?=\d\d\.\d\d))(?P<m>[0-5]\d)"
    r"(?:[:.](?P<s>[0-5]\d(?:[.,]\d+)?))? ?(?:(?P<half>[ap])\.?m\.?)?"
)


def read_dates(column: pd.Series, spelling: Spelling) -> Parsed:
    """Seconds since 1970 in UTC; a date without a zone is taken as UTC.

    `spelling.day_first` decides only the cells, like 01/02/2024, that read either way.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    if column.dtype.kind == "M":
        stamps = pd.DatetimeIndex(column)
        return _from_ticks((stamps if stamps.tz is None else stamps.tz_convert(None)).to_numpy())
    if isinstance(column.dtype, pd.StringDtype) and len(column) > 1000 and not spelling.na_values:
        try:
            text = arrow_text(column)
            pc.cast(text[:256], pa.timestamp("us"))  # a cast that fails throughout is slow
            return _from_ticks(pc.cast(text, pa.timestamp("us")).to_numpy(zero_copy_only=False))
        except pa.ArrowInvalid:
            pass

    def read(text: str) -> float | None:
        day_first, month_first = _readings(text)
        if day_first is None or month_first is None or day_first == month_first:
            return month_first if day_first is None else day_first
        if spelling.day_first is None and not re.match(r"\d\d?\.", text):  # nobody writes month.day.year
            raise CorralError(
                f"Column {str(column.name)!r} has the date {text!r}, and nothing shows whether the day or "
                "the month comes first. Pass --day-first or --month-first, or write dates as YYYY-MM-DD."
            )
        return month_first if spelling.day_first is False else day_first

    return _read_each(column, spelling, read)


def read_clock(column: pd.Series, spelling: Spelling) -> Parsed:
    """Times of day, or durations, as seconds."""
    if column.dtype.kind == "m":
        return _from_ticks(pd.TimedeltaIndex(column).to_numpy())
    return _read_each(column, spelling, _clock_seconds)


def day_first_shown(column: pd.Series) -> bool | None:
    """Whether the column's cells prove that the day comes first, as 13/01/2024 does; None if none do."""
    import pyarrow.compute as pc

    if column.dtype.kind == "M":
        return None
    text = arrow_text(column)
    text = text.filter(pc.match_substring_regex(text, r"^\D*\d\d?[-/.] ?\d\d?[-/.]"))
    dates = pc.unique(pc.replace_substring_regex(text, r"[ T]\d\d?[:.]\d\d.*", ""))
    proofs: dict[bool, str] = {}
    for date in dates.to_pylist():
        day_first, month_first = _readings(fold(date))
        if (day_first is None) != (month_first is None):
            proofs.setdefault(month_first is None, date)
    if len(proofs) == 2:
        raise CorralError(
            f"The dates of one column must share an order, but {str(column.name)!r} has both "
            f"{proofs[True]!r} and {proofs[False]!r}. Correct them, or pass --day-first or --month-first "
            "to say how to read those that could be either."
        )
    return next(iter(proofs), None)


def supported_cycles(seconds: np.ndarray) -> tuple[str, ...]:
    """The cycles that the dates go round, and within which they vary."""
    seconds = seconds[~np.isnan(seconds)]
    span = np.ptp(seconds)
    days = np.unique(seconds // DAY).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    supported = {
        "hour": span >= 2 * DAY and np.ptp(seconds % DAY) > 3600,
        "weekday": span >= 14 * DAY and np.ptp(days.astype(int) % 7) > 0 and len(set(months)) < len(days),
        "season": span >= 0.98 * YEAR and np.ptp(months.astype(int) % 12) > 0,
    }
    return tuple(cycle for cycle in CYCLES if supported[cycle])


def with_cycles(seconds: np.ndarray, cycles: Iterable[str]) -> np.ndarray:
    """[rows, 1 + 2 × cycles]: the trend, then a sine and a cosine for each cycle."""
    parts = [seconds]
    for cycle in cycles:
        position = seconds // DAY * DAY if cycle == "weekday" else seconds
        angle = 2 * np.pi * (position % CYCLES[cycle]) / CYCLES[cycle]
        parts += [np.sin(angle).round(9), np.cos(angle).round(9)]  # rounding noise must not pass for spread
    return np.stack(parts, axis=1)


def _from_ticks(ticks: np.ndarray) -> Parsed:
    per_second = np.timedelta64(1, "s") // np.timedelta64(1, np.datetime_data(ticks.dtype)[0])  # type: ignore[call-overload]
    whole, fraction = np.divmod(ticks.view(np.int64), per_second)
    return Parsed(
        np.where(np.isnat(ticks), np.nan, whole + fraction / per_second), np.zeros(len(ticks), bool)
    )


def _read_each(column: pd.Series, spelling: Spelling, read: Callable[[str], float | None]) -> Parsed:
    index, texts = distinct_texts(column)
    keys = map(level_key, texts)
    seconds = [np.nan if key in spelling.measurement_gaps else read(key) for key in keys]
    unreadable = np.array([value is None for value in seconds])
    return Parsed(np.array(seconds, dtype=np.float64)[index], unreadable[index])


def _readings(text: str) -> tuple[float | None, float | None]:
    """The instant if the day comes first, and if the month does; None where there is no such date."""
    if _SPREADSHEET_SERIAL.fullmatch(text):
        instant = round((float(text.replace(",", ".")) - _SERIAL_OF_1970) * DAY, 3)
        return instant, instant
    match = _DATE_AND_TIME.fullmatch(text) if len(text) < 64 else None
    clock = _clock_seconds(match["clock"]) if match and match["clock"] else 0.0
    if match is None or clock is None:
        return None, None
    if match["sign"]:
        clock -= int(match["sign"] + "1") * (3600 * int(match["hours"]) + 60 * int(match["minutes"] or 0))
    day_first, month_first = (None if day is None else day + clock for day in _midnights(match["date"]))
    return day_first, month_first


@lru_cache(maxsize=65_536)
def _midnights(date: str) -> tuple[float | None, float | None]:
    if match := _YEAR_LAST.fullmatch(date):
        year, first, second = match["y"], match["first"], match["second"]
        return _midnight(year, second, first), _midnight(year, first, second)
    for pattern in _CLEAR_DATES:
        if match := pattern.fullmatch(date):
            midnight = _midnight(match["y"], match["m"], match.groupdict().get("d", "1"))
            return midnight, midnight
    return None, None


def _midnight(year: str, month: str, day: str) -> float | None:
    century = 0 if len(year) == 4 else 1900 if int(year) >= 69 else 2000  # as in POSIX
    try:
        date = dt.date(century + int(year), _MONTH_NUMBERS.get(month) or int(month), int(day))
    except ValueError:
        return None
    return (date.toordinal() - _EPOCH) * DAY


def _clock_seconds(text: str) -> float | None:
    match = _CLOCK.fullmatch(text)
    if match is None:
        return None
    hours = int(match["h"])
    if match["half"]:
        hours = hours % 12 + 12 * (match["half"] == "p")
    seconds = float((match["s"] or "0").replace(",", "."))
    return float(match["days"] or 0) * DAY + 3600 * hours + 60 * int(match["m"]) + seconds
