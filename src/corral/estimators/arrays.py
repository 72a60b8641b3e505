"""Reading numeric arrays and one column of classes, for the estimators that take no tables."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import column_or_1d, validate_data

from corral.errors import CorralError
from corral.estimators.labels import TargetColumn, read_classes, target_frame


def read_rows(estimator: BaseEstimator, X: Any, fitting: bool) -> np.ndarray:
    """float64 or float32 ``[rows, features]``. An array of images is flattened."""
    if getattr(X, "ndim", 2) > 2:
        X = np.asarray(X).reshape(len(X), -1)
    try:
        return validate_data(estimator, X, reset=fitting, dtype=[np.float32, np.float64], order="C")
    except ValueError as error:
        raise CorralError(str(error)) from error


def read_labels(y: Any, rows: int, marker: Any = None) -> TargetColumn:
    """Classes, of which blanks are missing. So is each ``marker``, if that leaves two classes or more."""
    frame = target_frame(y, rows)
    if frame.shape[1] != 1:
        raise CorralError(f"y must be one column of labels, but has {frame.shape[1]}. Fit a model to each.")
    if np.asarray(y).ndim == 2:
        column_or_1d(y, warn=True)
    cells = frame.iloc[:, 0]
    if marker is not None and cells[cells != marker].nunique() > 1:
        cells = pd.Series(cells.astype(object).where(cells != marker), name=cells.name)
    target = read_classes(cells)
    if not target.present.any():
        raise CorralError(f"At least one row needs a label, but all {rows:,} are blank. Label some.")
    return target


def check_whole(estimator: BaseEstimator, name: str, optional: bool = False) -> None:
    value = getattr(estimator, name)
    if not (optional and value is None) and not (isinstance(value, int | np.integer) and value >= 1):
        allowed = "a whole number above 0, or None" if optional else "a whole number above 0"
        raise CorralError(f"{name} must be {allowed}, but got {value!r}.")


def check_not_negative(estimator: BaseEstimator, name: str) -> None:
    value = getattr(estimator, name)
    if not (isinstance(value, int | float | np.number) and 0 <= value < np.inf):
        raise CorralError(f"{name} must be a finite number of 0 or more, but got {value!r}.")
