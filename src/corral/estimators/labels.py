"""Users' targets and sample weights as arrays, and class labels to JSON and back."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from corral.data.cells import cell_text, distinct_texts, level_key
from corral.data.limits import check_classes
from corral.data.spelling import Spelling
from corral.data.targets import Target, read_quantities
from corral.errors import CorralError


class TargetColumn(NamedTuple):
    """One target: class indices (-1 if missing) with their labels, or float64 (NaN if missing) with none."""

    name: str
    values: np.ndarray
    classes: np.ndarray | None

    @property
    def present(self) -> np.ndarray:
        return ~np.isnan(self.values) if self.classes is None else self.values >= 0

    def as_text(self) -> Target:
        """The target with its classes as text, as the checks on a table take it."""
        if self.classes is None:
            return Target(self.name, "regression", self.values, ())
        labels = tuple(map(cell_text, self.classes))
        return Target(self.name, "classification", np.array([*labels, None], object)[self.values], labels)


def target_frame(y: Any, rows: int) -> pd.DataFrame:
    """``y`` with one column for each target. Some messages use the words that scikit-learn checks for."""
    if y is None:
        raise CorralError("Corral requires y to be passed, but the target y is None.")
    if hasattr(y, "toarray"):
        raise CorralError("A sparse y is not supported. Pass y.toarray().")
    if hasattr(y, "to_pandas"):
        y = y.to_pandas()
    if isinstance(y, pd.Series | pd.DataFrame):
        frame = pd.DataFrame(y)
    else:
        array = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
        if array.ndim not in (1, 2):
            raise CorralError(
                f"y should be a 1d array, or 2d for several targets, but has shape {array.shape}."
            )
        frame = pd.DataFrame(array).infer_objects()
    if len(frame) != rows or not frame.shape[1]:
        raise CorralError(f"y needs a value for each of the {rows:,} rows of X, but has shape {frame.shape}.")
    if frame.columns.tolist() in ([0], [""]):
        frame = frame.set_axis(["y"], axis=1)
    return frame


def read_classes(cells: pd.Series, known: np.ndarray | None = None) -> TargetColumn:
    """Labels of any one type. With ``known`` classes, any other label is an error."""
    name, present = str(cells.name), cells.notna().to_numpy()
    labels = cells[present].infer_objects()
    if isinstance(labels.dtype, pd.CategoricalDtype):
        labels = labels.astype(labels.dtype.categories.dtype)
    if labels.dtype.kind == "c" or (labels.dtype.kind == "f" and not (labels % 1 == 0).all()):
        raise CorralError(
            f"Unknown label type: continuous. Classes must be whole numbers or text, but {name!r} holds "
            f"values such as {labels[labels.map(lambda label: abs(label) % 1 != 0)].head(1).tolist()}. "
            f"For amounts, use CorralRegressor."
        )
    if known is None:
        try:
            known = np.sort(np.asarray(labels.drop_duplicates().to_numpy()))
        except TypeError as error:
            kinds = sorted({type(label).__name__ for label in labels})
            raise CorralError(
                f"Labels must be of one type, but {name!r} mixes {kinds}. Convert them."
            ) from error
        check_classes(len(known), name)
    values = np.full(len(cells), -1)
    values[present] = pd.Index(known).get_indexer(labels)
    if len(strange := cells[present & (values < 0)]):
        raise CorralError(
            f"Every class must occur in training, but {name!r} has {strange.iloc[0]!r} only in these rows. "
            f"Move such a row into the training data, or leave it out."
        )
    return TargetColumn(name, values, known)


def read_amounts(cells: pd.Series, spelling: Spelling | None = None) -> TargetColumn:
    """Finite numbers, some of which may be missing."""
    if cells.dtype.kind == "c":
        raise CorralError(f"Complex data not supported: {str(cells.name)!r} must hold real numbers.")
    return TargetColumn(str(cells.name), read_quantities(cells, spelling or Spelling()), None)


def without_markers(cells: pd.Series, markers: tuple[str, ...]) -> pd.Series:
    """The labels, with those that the user named as markers of a missing value made missing."""
    if not markers:
        return cells
    index, texts = distinct_texts(cells)
    is_marker = np.isin([level_key(text) for text in texts], [level_key(marker) for marker in markers])
    return cells.astype(object).mask(is_marker[index])


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """Weights scaled so that the positive ones have a mean of 1."""
    weights = np.asarray(1.0 if sample_weight is None else sample_weight, np.float64)
    if weights.ndim == 0:
        weights = np.full(rows, weights)
    if weights.shape != (rows,):
        raise CorralError(
            f"sample_weight needs one number for each of {rows:,} rows, but has shape {weights.shape}."
        )
    if len(bad := weights[~(np.isfinite(weights) & (weights >= 0))]):
        raise CorralError(f"sample_weight must be finite and not negative, but holds {bad[0]}. Correct it.")
    if not weights.any():
        raise CorralError(
            "Sample weights must contain at least one non-zero number, but every weight is zero."
        )
    weights = weights / weights.max()
    return weights / weights[weights > 0].mean()


def classes_to_json(classes: np.ndarray) -> dict[str, Any]:
    if classes.dtype.kind in "Mm":
        return {"dtype": classes.dtype.str, "labels": classes.astype(np.int64).tolist()}
    labels = [label.item() if isinstance(label, np.generic) else label for label in classes.tolist()]
    if strange := [label for label in labels if not isinstance(label, str | int | float)]:
        raise CorralError(
            f"Saved labels must be text or numbers, but got {strange[0]!r}. Convert y, and fit again."
        )
    return {"dtype": classes.dtype.str, "labels": labels}


def classes_from_json(saved: dict[str, Any]) -> np.ndarray:
    return np.array(saved["labels"], np.dtype(saved["dtype"]))
