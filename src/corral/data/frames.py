"""Turning what users pass into a data frame, and finding its columns by name."""

import difflib
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import fold, quoted
from corral.errors import CorralError


def as_frame(X: Any) -> pd.DataFrame:
    """View a data frame, an array, or a list of rows or of texts as a pandas frame, leaving `X` unchanged.

    Some messages use scikit-learn's wording, which its estimator checks look for.
    """
    frame = X if isinstance(X, pd.DataFrame) else _convert(X)
    for axis, noun in enumerate(("sample(s)", "feature(s)")):
        if frame.shape[axis] == 0:
            raise CorralError(
                f"Found a table with 0 {noun} (shape={frame.shape}) while a minimum of 1 is required. "
                "Pass at least one row and one column."
            )
    if any(dtype.kind == "c" for dtype in frame.dtypes.tolist()):
        raise CorralError("Complex data not supported: pass the real and imaginary parts as two columns.")
    names = names_of(frame)
    if len(set(names)) < len(names):
        index = pd.Index(names)
        repeated = index[index.duplicated()].unique()
        raise CorralError(f"Column names must differ, but found {quoted(repeated)} twice. Rename one.")
    return frame


def _convert(X: Any) -> pd.DataFrame:
    if hasattr(X, "toarray"):
        raise CorralError(
            f"Sparse input is not supported, but got a {type(X).__name__}. Pass X.toarray() instead."
        )
    if hasattr(X, "to_pandas") and isinstance(frame := X.to_pandas(), pd.DataFrame):
        return frame
    if isinstance(X, list | tuple) and X and all(isinstance(row, dict) for row in X):
        return pd.DataFrame(X)
    if isinstance(X, np.ma.MaskedArray) and X.ndim == 2:
        return pd.DataFrame(X)
    # Lists go through objects, or numpy would turn a row's numbers into text.
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    if array.dtype.names and array.ndim == 1:
        return pd.DataFrame(array)
    if array.ndim == 1 and pd.api.types.infer_dtype(array[~pd.isna(array)]) == "string":
        name = getattr(X, "name", None)
        return pd.DataFrame({name if isinstance(name, str) else 0: array})
    if array.ndim != 2:
        raise CorralError(
            f"Expected a 2D table with rows of one length, got a {array.ndim}D {type(X).__name__} of shape "
            f"{array.shape}. Reshape your data: X.reshape(-1, 1) for one column, "
            "X.reshape(1, -1) for one row."
        )
    frame = pd.DataFrame(array.astype(array.dtype.newbyteorder("="), copy=False), copy=False)
    return frame.infer_objects() if array.dtype == object else frame


def names_of(frame: pd.DataFrame) -> list[str]:
    """The column names as text; an array's columns are "0", "1" and so on."""
    return [str(label) for label in frame.columns.tolist()]


def column_at(frame: pd.DataFrame, position: int) -> pd.Series:
    """One column. Selecting by name takes half the time, where the names allow it."""
    label = frame.columns[position]
    return frame[label] if isinstance(label, str) else frame.iloc[:, position]


def lone_row(frame: pd.DataFrame) -> list[Any] | None:
    """The cells of a frame of one row, if they come out unconverted: far quicker than column by column."""
    return row.tolist() if len(frame) == 1 and (row := frame.iloc[0]).dtype.kind == "O" else None


def floats_at(frame: pd.DataFrame, positions: list[int]) -> np.ndarray:
    """Numeric columns as one float64 array, with NaN for missing values."""
    if positions != list(range(frame.shape[1])):
        frame = frame.take(positions, axis=1)
    return frame.to_numpy(np.float64, na_value=np.nan)


def is_unnamed(frame: pd.DataFrame) -> bool:
    """Whether the columns have only positions, as an array's do."""
    return frame.columns.dtype.kind == "i" and frame.columns.tolist() == list(range(frame.shape[1]))


def match_columns(wanted: Iterable[object], available: Sequence[str]) -> list[int | None]:
    """The position of each wanted name, or None. An exact match wins; then case and spaces are forgiven."""
    exact = {name: position for position, name in enumerate(available)}
    names = [str(name) for name in wanted]
    if all(name in exact for name in names):
        return [exact[name] for name in names]
    claimed = set(names)
    loose: dict[str, int | None] = {}
    for position, name in enumerate(available):
        if name not in claimed:
            key = _name_key(name)
            loose[key] = None if key in loose else position
    return [exact.get(name, loose.get(_name_key(name))) for name in names]


def find_columns(wanted: Iterable[object], available: Sequence[str]) -> list[int]:
    """Like `match_columns`, but a missing column is an error that names it."""
    names = [str(name) for name in wanted]
    positions = match_columns(names, available)
    missing = [name for name, position in zip(names, positions, strict=True) if position is None]
    if missing:
        close = difflib.get_close_matches(missing[0], [n for n in available if n not in names], n=1)
        remedy = f"Is {close[0]!r} meant to be {missing[0]!r}?" if close else "Check the name, or add it."
        raise CorralError(
            f"The table has no column {quoted(missing)}; its columns are {quoted(available, 12)}. {remedy}"
        )
    return [position for position in positions if position is not None]


def _name_key(name: str) -> str:
    return fold(name).replace(" ", "").replace("_", "")
