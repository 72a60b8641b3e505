"""Finding rows that are overlapping windows of one sequence, in order or shuffled."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows
from corral.data.splits import row_hashes

_FEWEST_STEPS = 4
_MOST_KEY_STEPS = 16
_SHORT_KEY_STEPS = 4
_MOST_CHANNELS = 16
_LARGEST_SHIFT = 2048
_MOST_SHIFTS = 16
_PROBES = 24


class Windows(NamedTuple):
    """Each row's place in the sequence, and how many of the following rows overlap it."""

    positions: np.ndarray
    overlap: int


def find_windows(inputs: np.ndarray) -> Windows | None:
    """Look for rows that are shifts of each other along the second axis or the last."""
    for axis in sorted({1, inputs.ndim - 1}):
        windows = np.moveaxis(inputs, axis, 1)
        while windows.ndim > 3:  # one line through each frame of a video is enough
            windows = windows[:, :, windows.shape[2] // 2]
        windows = np.atleast_3d(windows)[:, :, :_MOST_CHANNELS]
        n_steps = windows.shape[1]
        if n_steps < _FEWEST_STEPS:
            continue
        # Long keys tell windows of tokens apart. Short ones fit in one channel of a flattened window.
        longest = int(np.clip(n_steps // 4, 2, _MOST_KEY_STEPS))
        for key_steps in sorted({longest, min(longest, _SHORT_KEY_STEPS)}, reverse=True):
            if found := _along_steps(windows, key_steps):
                return found
    return None


def _along_steps(windows: np.ndarray, key_steps: int) -> Windows | None:
    """For ``[rows, steps, channels]``. A row's successor opens with ``key_steps`` steps from inside it."""
    n_rows = len(windows)
    spans = np.lib.stride_tricks.sliding_window_view(windows, key_steps, axis=1)
    openings = pd.Series(np.arange(n_rows), _hash_spans(spans[:, 0]))
    openings = openings[~openings.index.duplicated(keep=False)]
    if len(openings) < n_rows / 4:
        return None

    def opened_by(keys: np.ndarray) -> np.ndarray:
        """The row that opens with each span, or -1."""
        return np.r_[openings.to_numpy(), -1][openings.index.get_indexer(_hash_spans(keys))]

    probes = np.arange(n_rows)[spread_rows(n_rows, _PROBES)]
    inner = spans[probes, 1 : _LARGEST_SHIFT + 1]
    matches = opened_by(inner.reshape(-1, *inner.shape[2:])).reshape(len(probes), -1)
    shifts, lengths = [], []
    for probe, rows in zip(probes, matches, strict=True):
        for shift in np.flatnonzero((rows >= 0) & (rows != probe))[:_MOST_SHIFTS] + 1:
            shared = _count_equal_steps(windows[probe, shift:], windows[rows[shift - 1], :-shift])
            if shared >= min(2 * key_steps, windows.shape[1] - 1):
                shifts.append(shift)
                lengths.append(shift + shared)
                break
    frequencies = np.bincount(shifts, minlength=1)
    if frequencies.max() < len(probes) / 4:
        return None

    # Where windows were left out, as by a random split, the successor is several strides on.
    stride, length = int(frequencies.argmax()), int(np.median(lengths))
    successors = np.full(n_rows, -1)
    for shift in range(stride, length - key_steps + 1, stride)[:_MOST_SHIFTS]:
        unlinked = np.flatnonzero(successors < 0)
        successors[unlinked] = opened_by(spans[unlinked, shift])
    return Windows(_positions(successors), math.ceil(length / stride) - 1)


def _count_equal_steps(first: np.ndarray, second: np.ndarray) -> int:
    """How many steps are equal before the first that is not."""
    return int(
        np.append(((first == second) | (pd.isna(first) & pd.isna(second))).all(axis=1), False).argmin()
    )


def _hash_spans(spans: np.ndarray) -> np.ndarray:
    return row_hashes(spans.reshape(len(spans), spans.shape[1] * spans.shape[2]))


def _positions(successors: np.ndarray) -> np.ndarray:
    """Each row's rank, with every chain of successors in order, and the chains in the order of their rows."""
    rows = np.arange(len(successors))
    linked = successors >= 0
    ends, steps_to_end = np.where(linked, successors, rows), linked.astype(int)
    for _ in range(len(rows).bit_length()):
        steps_to_end, ends = steps_to_end + steps_to_end[ends], ends[ends]
    newest_first = np.mean(successors[linked] < rows[linked]) > 0.9  # as in columns lag 1, lag 2, ...
    chain_middles = np.bincount(ends, rows)[ends] / np.bincount(ends)[ends]
    return np.lexsort((steps_to_end if newest_first else -steps_to_end, ends, chain_middles)).argsort()
