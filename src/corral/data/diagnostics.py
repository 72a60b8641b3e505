"""Finding input columns that give the target away."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows
from corral.data.features import MISSING_CODE, Features
from corral.data.schema import Schema
from corral.data.splits import row_hashes
from corral.data.targets import Target

_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 2_000_000
_MIN_ROWS = 30
_MAX_FINDINGS = 5  # of each kind
# The share of the target's variation that one column may leave unexplained before it is suspect.
_LEAK_BELOW = {"classification": 0.03, "regression": 0.005}


class Finding(NamedTuple):
    """A suspect column, and a message with the remedy."""

    column: str
    message: str


def diagnose(schema: Schema, features: Features, target: Target) -> list[Finding]:
    """Look for leaks in a sample of the training rows, one column at a time."""
    width = features.numbers.shape[1] + features.codes.shape[1]
    rows = np.flatnonzero(target.present)
    rows = rows[spread_rows(len(rows), max(200, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(width, 1))))]
    if width > 3:  # copies of a row agree in everything, and would make any column look telling
        hashes = row_hashes(features.numbers[rows], features.codes[rows])
        rows = rows[~pd.Series(hashes).duplicated().to_numpy()]
    if len(rows) < _MIN_ROWS or width == 0:
        return []
    sample, values = features[rows], target.values[rows]
    codes = np.where(sample.codes == MISSING_CODE, np.nan, sample.codes)
    table = np.hstack([sample.numbers, codes], dtype=np.float32)
    names = [*schema.number_sources, *schema.category_names]

    reasons = _telling_values(names, table, values, target)
    if target.task == "classification":
        for name, reason in _telling_missing_values(names, table, values, target).items():
            reasons.setdefault(name, reason)
    remedy = "If that will not hold when you predict, leave the column out (--drop {!r} on the command line)."
    return [Finding(name, f"{reason} {remedy.format(name)}") for name, reason in reasons.items()]


def _telling_values(
    names: list[str], table: np.ndarray, values: np.ndarray, target: Target
) -> dict[str, str]:
    """Columns whose value all but fixes the target, with what to say of each."""
    outcome = (
        pd.factorize(values)[0] if target.task == "classification" else pd.Series(values).rank().to_numpy()
    )
    unexplained = _unexplained(table, outcome, target.task)
    return {
        names[at]: f"{names[at]!r} alone predicts {target.name!r} almost perfectly."
        for at in np.argsort(unexplained)[:_MAX_FINDINGS]
        if unexplained[at] < _LEAK_BELOW[target.task]
    }


def _unexplained(table: np.ndarray, outcome: np.ndarray, task: str) -> np.ndarray:
    """How much the target differs between neighbouring values of each column: 1 by chance, 0 if fixed."""
    shuffled = np.random.default_rng(0).permutation(len(table))  # ties must not keep the file's order
    ordered = outcome[shuffled][np.argsort(np.ascontiguousarray(table[shuffled].T), axis=1, kind="stable")]
    steps = np.diff(ordered, axis=1)
    counts = np.unique(outcome, return_counts=True)[1]
    if len(outcome) - counts.max() < 10:
        return np.ones(table.shape[1])
    if task == "regression":
        return np.mean(steps**2, axis=1) / (2 * outcome.var())
    needed = len(counts) - 1  # even a perfect column steps from each class to the next
    by_chance = len(outcome) * (1 - np.sum((counts / len(outcome)) ** 2))
    if by_chance <= needed + 10:
        return np.ones(table.shape[1])
    return (np.count_nonzero(steps, axis=1) - needed) / (by_chance - needed)


def _telling_missing_values(
    names: list[str], table: np.ndarray, labels: np.ndarray, target: Target
) -> dict[str, str]:
    """Columns that are missing for one class and for hardly any other row, with what to say of each."""
    codes, classes = pd.factorize(labels)
    sizes = np.bincount(codes)
    reasons: dict[str, str] = {}
    for at in np.flatnonzero(np.isnan(table).sum(axis=0) >= 20):
        counts = np.bincount(codes[np.isnan(table[:, at])], minlength=len(sizes))
        top = counts.argmax()
        strays = counts.sum() - counts[top]
        is_telling = counts[top] >= 0.9 * sizes[top] and strays <= 0.1 * min(
            sizes[top], len(codes) - sizes[top]
        )
        if is_telling and len(sizes) > 1 and len(reasons) < _MAX_FINDINGS:
            meaning = f"{target.name!r} is {classes[top]!r}"
            reasons[names[at]] = f"A missing value in {names[at]!r} almost always means that {meaning}."
    return reasons
