"""Dates, times of day and durations, typed or written as text, as seconds; and their calendar parts."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache

import numpy as np
import pandas as pd

from corral.data.cells import arrow_text, distinct_texts, fold, level_key, spread_rows
from corral.data.spelling import Parsed, Spelling
from corral.errors import CorralError

DAY = 86_400.0
YEAR = 365.2425 * DAY
CYCLES = {"hour": DAY, "weekday": 7 * DAY, "season": YEAR}
FIRST_YEAR = 1969  # of the century in which two-digit years fall by default, as in POSIX
SERIAL_OF_1970 = 25_569

_EPOCH = dt.date(1970, 1, 1).toordinal()
_SPREADSHEET_SERIAL = re.compile(r"[1-7]\d{4}(?:[.,]\d+)?")  # a date cell that lost its format
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:end]: n for n, name in enumerate(_MONTHS.split(), 1) for end in (3, 4, None)}
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DATE_AND_TIME = re.compile(
    rf"{_WEEKDAY}(?P<date>.+?)"
    r"(?:(?:t|,? |,? at )(?P<clock>\d\d?(?::\d\d(?::\d\d)?|\.\d\d\.\d\d)(?:[.,]\d+)?(?: ?[ap]\.?m\.?)?)"
    r" ?(?:z|utc|gmt)?(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?"
)
_YEAR_LAST = re.compile(r"(?P<first>\d\d?)(?P<mark>[-/.]) ?(?P<second>\d\d?)(?P=mark) ?(?P<y>\d{4}|\d\d)")
_ALL_SHORT = re.compile(r"(?P<y>\d\d)[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)(?!\d)")
_ZONE = re.compile(r"\d[:.]\d\d(?: ?[ap]\.?m\.?)? ?(?:(?:utc|gmt)?([-+]\d\d):?(\d\d)?|z|utc|gmt)$")
_MINUTES = re.compile(r"(\d{1,4}):([0-5]\d)([.,]\d+)?")
_ORDER_OPTIONS = "--day-first or --month-first (day_first= in Python)"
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


def read_dates(
    column: pd.Series, spelling: Spelling, first_year: int = FIRST_YEAR, year_first: bool = False
) -> Parsed:
    """Seconds since 1970 in UTC; a date without a zone is taken as UTC.

    `spelling.day_first` decides only the cells, like 01/02/2024, that read either way. Two-digit years fall
    in the century from `first_year`, and with `year_first` they lead dates like 24/03/15.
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
        day_first, month_first = _readings(text, first_year, year_first)
        if day_first is None or month_first is None or day_first == month_first:
            return month_first if day_first is None else day_first
        if spelling.day_first is None and not re.match(r"\d\d?\.", text):  # nobody writes month.day.year
            raise CorralError(
                f"Column {str(column.name)!r} has the date {text!r}, and nothing shows whether the day or "
                f"the month comes first. Pass {_ORDER_OPTIONS}, or write dates as YYYY-MM-DD."
            )
        return month_first if spelling.day_first is False else day_first

    return _read_each(column, spelling, read)


def read_clock(column: pd.Series, spelling: Spelling, minutes_first: bool | None = None) -> Parsed:
    """Times of day, or durations, as seconds. 59:30 is minutes if `minutes_first`, or as the column shows."""
    if column.dtype.kind == "m":
        return _from_ticks(pd.TimedeltaIndex(column).to_numpy())
    if minutes_first is None:
        minutes_first = minutes_first_shown(column)

    def read(text: str) -> float | None:
        if minutes_first and (match := _MINUTES.fullmatch(text)):
            return 60 * int(match[1]) + float(match[2] + (match[3] or "").replace(",", "."))
        return _clock_seconds(text)

    return _read_each(column, spelling, read)


def minutes_first_shown(column: pd.Series) -> bool:
    """Whether cells like 59:30 are minutes and seconds, as they are beside 1:00:30 or 58:12.4."""
    texts = _sample(column)
    short = [match for match in map(_MINUTES.fullmatch, texts) if match]
    long = [seconds for text in texts if not _MINUTES.fullmatch(text) and (seconds := _clock_seconds(text))]
    leading, hours = [int(match[1]) for match in short], np.array(long) / 3600
    if any(match[3] for match in short):
        return True
    if short and long:
        return bool(hours.min() < 3 and np.quantile(leading, 0.75) > hours.max())
    return bool(24 < max(leading) < 60 if short else long and hours.max() < 6)


def year_first_shown(column: pd.Series) -> bool:
    """Whether dates like 24/03/15 start with the year: the last part varies more, as days do."""
    parts = [match.groups() for match in map(_ALL_SHORT.match, _sample(column)) if match]
    n_valid = sum(_midnight(year, month, day, FIRST_YEAR) is not None for year, month, day in parts)
    if not parts or n_valid < 0.98 * len(parts):
        return False
    first, _, last = ({int(part) for part in field} for field in zip(*parts, strict=True))
    if sum(not 1 <= int(date[0]) <= 31 for date in parts) > 0.02 * len(parts):
        return True
    if len(first) >= len(last):
        return False
    if max(last) >= 28 and len(last) >= 2 * len(first) and first != {1}:
        return True
    raise CorralError(
        f"The dates of {str(column.name)!r}, such as {'/'.join(parts[0])!r}, could start or end with the "
        f"year. If they end with it, pass {_ORDER_OPTIONS}; otherwise write them as YYYY-MM-DD."
    )


def first_year_shown(column: pd.Series, spelling: Spelling, year_first: bool) -> int:
    """The start of the century that is centred on the column's dates, in which to read two-digit years."""
    probe = column.iloc[spread_rows(len(column), 1000)]
    seconds, earlier = (read_dates(probe, spelling, year, year_first).values for year in (FIRST_YEAR, 1569))
    years = np.unique(1970 + seconds[~np.isnan(seconds)] // YEAR).astype(int)
    if len(years) == 0:
        return FIRST_YEAR
    first, last = years[0], years[-1]
    if np.any(earlier < seconds):  # two-digit years start after their longest pause, and not in the future
        years = np.unique(years % 100)
        pauses, next_year = np.diff(years, prepend=years[-1] - 100), dt.date.today().year + 1
        first = next_year - (next_year - years[pauses.argmax()]) % 100
        last = first + 100 - pauses.max()
    return int(max((first + last) // 2 - 49, last - 99))


def zone_shown(column: pd.Series) -> str:
    """The name of the column's time zone, or else its commonest offset; empty if it has neither."""
    zone = getattr(column.dtype, "tz", None)
    if zone is None and column.dtype.kind == "M":
        return ""
    if name := getattr(zone, "key", None) or getattr(zone, "zone", None):
        return name
    matches = filter(None, map(_ZONE.search, _sample(column)))
    offsets = Counter(f"{match[1] or '+00'}:{match[2] or '00'}" for match in matches)
    return max(offsets, key=offsets.__getitem__, default="")


def in_zone(column: pd.Series, seconds: np.ndarray, zone: str) -> np.ndarray:
    """The result of `read_dates` as the clocks of `zone` show it. Cells without a zone already are."""
    if column.dtype.kind == "M":
        has_zone = np.full(len(column), column.dt.tz is not None)
    else:
        index, texts = distinct_texts(column)
        has_zone = np.array([bool(_ZONE.search(fold(text))) for text in texts])[index]
    utc = pd.DatetimeIndex(np.nan_to_num(seconds).astype("datetime64[s]"))
    offsets = (utc.tz_localize("UTC").tz_convert(zone).tz_localize(None) - utc).total_seconds()
    return np.where(has_zone, seconds + offsets, seconds)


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
            f"{proofs[True]!r} and {proofs[False]!r}. Correct them, or pass {_ORDER_OPTIONS} "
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


def _sample(column: pd.Series) -> list[str]:
    return [fold(text) for text in distinct_texts(column.iloc[spread_rows(len(column), 500)])[1]]


def _from_ticks(ticks: np.ndarray) -> Parsed:
    per_second = np.timedelta64(1, "s") // np.timedelta64(1, np.datetime_data(ticks.dtype)[0])  # type: ignore[call-overload]
    whole, fraction = np.divmod(ticks.view(np.int64), per_second)
    return Parsed(
        np.where(np.isnat(ticks), np.nan, whole + fraction / per_second), np.zeros(len(ticks), bool)
    )


def _read_each(column: pd.Series, spelling: Spelling, read: Callable[[str], float | None]) -> Parsed:
    index, texts = distinct_texts(column)
    keys = map(level_key, texts)
    seconds = [np.nan if key in spelling.missing_numbers else read(key) for key in keys]
    unreadable = np.array([value is None for value in seconds])
    return Parsed(np.array(seconds, dtype=np.float64)[index], unreadable[index])


def _readings(
    text: str, first_year: int = FIRST_YEAR, year_first: bool = False
) -> tuple[float | None, float | None]:
    """The instant if the day comes first, and if the month does; None where there is no such date."""
    if _SPREADSHEET_SERIAL.fullmatch(text):
        instant = round((float(text.replace(",", ".")) - SERIAL_OF_1970) * DAY, 3)
        return instant, instant
    match = _DATE_AND_TIME.fullmatch(text) if len(text) < 64 else None
    clock = _clock_seconds(match["clock"]) if match and match["clock"] else 0.0
    if match is None or clock is None:
        return None, None
    if match["sign"]:
        clock -= int(match["sign"] + "1") * (3600 * int(match["hours"]) + 60 * int(match["minutes"] or 0))
    days = _midnights(match["date"], first_year, year_first)
    day_first, month_first = (None if day is None else day + clock for day in days)
    return day_first, month_first


@lru_cache(maxsize=65_536)
def _midnights(date: str, first_year: int, year_first: bool) -> tuple[float | None, float | None]:
    for pattern in [_ALL_SHORT, *_CLEAR_DATES] if year_first else _CLEAR_DATES:
        if match := pattern.fullmatch(date):
            midnight = _midnight(match["y"], match["m"], match.groupdict().get("d", "1"), first_year)
            return midnight, midnight
    if match := _YEAR_LAST.fullmatch(date):
        year, first, second = match["y"], match["first"], match["second"]
        return _midnight(year, second, first, first_year), _midnight(year, first, second, first_year)
    return None, None


def _midnight(year: str, month: str, day: str, first_year: int) -> float | None:
    full_year = int(year) if len(year) == 4 else first_year + (int(year) - first_year) % 100
    try:
        date = dt.date(full_year, _MONTH_NUMBERS.get(month) or int(month), int(day))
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
