"""Targets of any shape as strata, and as vectors that say how much two rows' targets differ."""

import numpy as np
import pandas as pd

_QUANTILE_STRATA = 10
_MISSING_CLASSES = (-1, -100)
_CLASS_DIMENSIONS = 8


def are_classes(targets: np.ndarray) -> bool:
    """Whether the values look like labels, or like one-hot, multi-label or soft rows."""
    if targets.dtype.kind not in "iuf":
        return True
    if targets.size == len(targets):
        n_distinct = pd.Series(targets.ravel()).nunique()
        return n_distinct <= (2 if targets.dtype.kind == "f" else max(len(targets) // 2, 2))
    return targets.ndim == 2 and (_are_flags(targets) or _are_probabilities(targets))


def strata_of(targets: np.ndarray, classes: bool) -> np.ndarray | None:
    """An integer for each row: its class, its rarest label, or its quantile. Sequences have no strata."""
    if targets.size == 0:
        return None
    if targets.size == len(targets):
        return pd.factorize(targets.ravel())[0] if classes else _quantile_strata(targets.ravel())
    if targets.ndim > 2 or targets.dtype.kind not in "biuf":
        return None
    if not classes:
        return _quantile_strata(targets[:, 0]) if targets.dtype.kind == "f" else None
    if _are_flags(targets):
        positive = targets == 1
        rarest_first = np.argsort(positive.sum(axis=0), kind="stable")
        return np.where(positive.any(axis=1), positive[:, rarest_first].argmax(axis=1), -1)
    return targets.argmax(axis=1) if targets.dtype.kind == "f" else None


def target_vectors(targets: np.ndarray, classes: bool) -> np.ndarray | None:
    """``[rows, k]``, centred and with a total variance of 1: a direction for each class, or an amount's rank.

    Rows without a target are NaN. Sequences, and targets that never vary, give ``None``.
    """
    if (strata := strata_of(targets, classes)) is None:
        return None
    first = targets.reshape(len(targets), -1)[:, 0]
    missing = pd.isna(first)
    if classes:
        directions = np.random.default_rng(0).normal(size=(strata.max() + 2, _CLASS_DIMENSIONS))
        vectors = directions[strata]
        if first.dtype.kind == "i" and len(pd.unique(first)) > 2:  # or the labels may be -1 and 1
            missing = np.isin(first, _MISSING_CLASSES)
    else:
        vectors = pd.Series(first, dtype=float).rank().to_numpy()[:, None]
    known = vectors[~missing]
    if np.all(known == known[:1]):
        return None
    vectors = (vectors - known.mean(axis=0)) / np.sqrt(known.var(axis=0).sum())
    vectors[missing] = np.nan
    return vectors


def _quantile_strata(values: np.ndarray) -> np.ndarray:
    return values.argsort().argsort() * _QUANTILE_STRATA // len(values)


def _are_flags(targets: np.ndarray) -> bool:
    return bool(np.all(np.isin(targets, (0, 1, *_MISSING_CLASSES)) | pd.isna(targets)))


def _are_probabilities(targets: np.ndarray) -> bool:
    return bool(np.all(targets >= 0) and np.allclose(targets.sum(axis=1), 1, atol=1e-3))
