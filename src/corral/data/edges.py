"""Rows at a table's edge that are not data: units, second headers, notes and totals."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd

from corral.data.cells import MISSING_NUMBER_MARKERS, distinct_texts, fold
from corral.data.headers import FIGURE, MAX_EDGE_ROWS
from corral.data.numerals import decimal_shown, read_numbers
from corral.data.spelling import Spelling

WINDOW_ROWS = 1000
_DIGITS = re.compile(r"[-+]?\d[\d.,]*")
_NUMBER = "0"


def count_edge_rows(window: pd.DataFrame, whole: Callable[[], Iterable[pd.DataFrame]] | None) -> int:
    """How many of the first rows of `window`, which runs from an edge of the table inward, are not data.

    `whole` reads the table again, for its sums. It is None if the window has every row.
    """
    if (n_edge := min(MAX_EDGE_ROWS, len(window) // 3)) == 0:
        return 0
    shapes = np.column_stack([_shapes(cells) for _, cells in window.items()])
    edge, body = shapes[:n_edge], shapes[n_edge:]
    blank, n_filled = edge == "", (body != "").sum(axis=0)
    of_figures = (body == _NUMBER).sum(axis=0) > 0.8 * n_filled
    absent = blank & (n_filled > 0.9 * len(body))
    # In a sorted table, a category may occur only near the edge.
    full_rows = np.concatenate([body, edge[~absent.any(axis=1)]])
    recurs, is_closed = np.zeros(edge.shape, bool), np.zeros(len(n_filled), bool)
    for at, column in enumerate(full_rows.T):
        counts = Counter[str](column)
        recurs[:, at] = [counts[shape] > 1 for shape in edge[:, at]]
        # Good and Turing's chance of a new value. In names or free text, a new one says nothing.
        is_closed[at] = sum(counts[shape] == 1 for shape in body[:, at]) + 1 <= 0.1 * (len(body) + 1)
    fits = ~blank & np.where(of_figures, edge == _NUMBER, recurs)
    misfits = ~blank & ~fits & (of_figures | is_closed)

    n_fits, n_misfits, is_labelled = fits.sum(axis=1), misfits.sum(axis=1), (~blank & ~fits).any(axis=1)
    n_wrong = n_misfits + absent.sum(axis=1)
    # One wrong cell is a typo, and new categories beside sound numbers are a rare kind of row.
    is_note = (n_wrong > n_fits) & ((n_wrong > 1) | (n_misfits > 0) & blank.any(axis=1))
    is_note &= (n_fits == 0) | (misfits | absent)[:, of_figures].any(axis=1)
    is_note &= (n_misfits > 0) | (is_labelled & (n_fits == 0) & (len(body) >= 9))
    is_summary = _summaries(
        window, np.flatnonzero(of_figures), is_note, is_labelled | absent.any(axis=1), whole
    )
    # Further statistics, such as a minimum, may follow a total.
    beyond_summary = np.logical_or.accumulate(is_summary[::-1])[::-1]
    return int(np.logical_and.accumulate(is_note | is_summary | beyond_summary & (n_misfits > 0)).sum())


def _shapes(cells: pd.Series) -> np.ndarray:
    """Each cell without its digits, so that "51.2 kg" and "48 kg" are alike. A missing value is ""."""
    index, texts = distinct_texts(cells)
    shapes = [
        ""
        if text in MISSING_NUMBER_MARKERS
        else _NUMBER
        if FIGURE.fullmatch(text)
        else _DIGITS.sub("0", text)
        for text in (fold(text[:200]) for text in texts)
    ]
    return np.array(shapes, object)[index]


def _summaries(
    window: pd.DataFrame,
    positions: np.ndarray,
    is_note: np.ndarray,
    is_labelled: np.ndarray,
    whole: Callable[[], Iterable[pd.DataFrame]] | None,
) -> np.ndarray:
    """Which of the edge's rows hold, in the columns at `positions`, the sums or means of the rows within."""
    n_edge, is_summary = len(is_note), np.zeros(len(is_note), bool)
    spellings = {at: Spelling(decimal=decimal_shown(window.iloc[:100, at])) for at in positions}

    def read(frame: pd.DataFrame) -> np.ndarray:
        columns = [read_numbers(frame.iloc[:, at], spelling).values for at, spelling in spellings.items()]
        return np.ma.masked_invalid(np.array(columns).reshape(len(columns), len(frame)).T.clip(-1e150, 1e150))

    values = read(window)
    edge, body = np.ma.filled(values[:n_edge], np.nan), values[n_edge:]
    largest, spread = np.ma.filled(abs(body).max(axis=0), np.inf), np.ma.filled(body.std(axis=0), 0)
    if whole and not (abs(edge) > 3 * largest).any():
        return is_summary
    sums, counts = -np.nansum(edge, axis=0), -np.isfinite(edge).sum(axis=0)
    for part in map(read, whole()) if whole else [values]:
        sums, counts = sums + np.ma.filled(part, 0).sum(axis=0), counts + np.ma.count(part, axis=0)
    for row in reversed(range(n_edge)):
        found, present = edge[row], np.isfinite(edge[row])
        rounding = 0.501 * 0.1 ** sum(np.round(found, digits) != found for digits in range(6))
        is_sum = abs(found - sums) <= rounding + 1e-3 * abs(sums)
        is_mean = abs(found - sums / np.maximum(counts, 1)) <= rounding
        # A sum beyond every value is no accident. Other matches need a label, precision and company.
        certain = is_sum & (abs(found) > largest) & (is_labelled[row] | (counts >= 9))
        n_matches = (certain | (is_sum | is_mean) & (rounding < spread / 20) & is_labelled[row]).sum()
        is_summary[row] = 2 * n_matches >= (present.sum() if certain.any() else max(present.sum() + 1, 4))
        if not (is_summary[row] or is_note[row]):
            sums, counts = sums + np.nan_to_num(found), counts + present
            largest = np.fmax(largest, abs(found))
    return is_summary
