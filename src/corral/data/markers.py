"""Numbers such as -200 or 9999 that seem to stand for "not measured"."""

import re
from collections import defaultdict

import numpy as np
import pandas as pd

from corral.data.cells import quoted, spread_rows

_LIKE_A_MARKER = re.compile(r"-(9{2,}|[1-9]0{2,})|9{3,}")
_SAMPLE_ROWS = 10_000


def suspect_markers(numbers: pd.DataFrame, known: tuple[str, ...] = ()) -> list[str]:
    """A message for each recurring extreme that is spelled like a marker and lies far from its column."""
    values = numbers.iloc[spread_rows(len(numbers), _SAMPLE_ROWS)].to_numpy(np.float64, na_value=np.nan)
    columns = defaultdict(list)
    for extremes in (np.fmin.reduce(values), np.fmax.reduce(values)):
        for position in np.flatnonzero((values == extremes).sum(axis=0) >= 3):
            marker = f"{extremes[position]:.15g}"
            if _LIKE_A_MARKER.fullmatch(marker) and marker not in known:
                rest = values[:, position][np.abs(values[:, position] - extremes[position]) > 0]
                if len(rest) and np.abs(rest - extremes[position]).min() > 2 * np.ptp(rest) > 0:
                    columns[marker].append(numbers.columns[position])
    return [
        f"{marker} recurs far from the other values of {quoted(names)}. "
        f"If it marks a gap, pass --na-value {marker}."
        for marker, names in columns.items()
    ]
