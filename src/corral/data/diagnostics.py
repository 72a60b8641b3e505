"""Signs that a validation score would flatter: a column that gives the target away, groups, or time."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from corral.data.cells import spread_rows
from corral.data.features import FIRST_LEVEL_CODE, GAP_CODE, Features
from corral.data.inference import is_named_as_id, name_words
from corral.data.schema import Schema
from corral.data.splits import row_hashes
from corral.data.targets import Target

_SAMPLE_ROWS = 10_000
_SAMPLE_CELLS = 2_000_000
_MIN_ROWS = 30
# The share of the target's variation that one column may leave unexplained before it is suspect.
_LEAK_BELOW = {"classification": 0.03, "regression": 0.005}
_SUBJECT_WORDS = {
    "patient",
    "subject",
    "participant",
    "person",
    "user",
    "customer",
    "client",
    "speaker",
    "session",
}
_TIME_WORDS = {"date", "time", "timestamp", "year", "month", "week", "day", "period"}


@dataclass(frozen=True)
class Finding:
    """Something to tell the user about one column, with the option that deals with it."""

    kind: Literal["leak", "group", "time"]
    column: str
    message: str


def diagnose(schema: Schema, features: Features, target: Target) -> list[Finding]:
    """Look over a sample of the training rows. Skip the findings whose option the user has already given."""
    width = features.numbers.shape[1] + features.codes.shape[1]
    rows = np.flatnonzero(target.present)
    rows = rows[spread_rows(len(rows), max(200, min(_SAMPLE_ROWS, _SAMPLE_CELLS // max(width, 1))))]
    if width > 3:  # copies of a row agree in everything, and would make any column look telling
        hashes = row_hashes(features.numbers[rows], features.codes[rows])
        rows = rows[~pd.Series(hashes).duplicated().to_numpy()]
    if len(rows) < _MIN_ROWS or width == 0:
        return []
    sample, values = features[rows], target.values[rows]
    outcome = (
        pd.factorize(values)[0] if target.task == "classification" else pd.Series(values).rank().to_numpy()
    )
    codes = np.where(sample.codes == GAP_CODE, np.nan, sample.codes)
    table = np.hstack([sample.numbers, codes], dtype=np.float32)
    names = [*schema.number_sources, *schema.category_names]
    unexplained = _unexplained(table, outcome, target.task)
    findings = [
        *_leaks(names, unexplained, target),
        *(_telling_gaps(names, table, values, target) if target.task == "classification" else []),
        *_groups(schema, sample, table, names),
        *_times(schema, sample, unexplained),
    ]
    return list({(finding.kind, finding.column): finding for finding in reversed(findings)}.values())[::-1]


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
    return (
        (np.count_nonzero(steps, axis=1) - needed) / (by_chance - needed)
        if by_chance > needed + 10
        else np.ones(table.shape[1])
    )


def _leaks(names: list[str], unexplained: np.ndarray, target: Target) -> list[Finding]:
    suspects = [names[at] for at in np.argsort(unexplained)[:5] if unexplained[at] < _LEAK_BELOW[target.task]]
    return [
        Finding(
            "leak", name, f"{name!r} alone predicts {target.name!r} almost perfectly. {_if_unknown(name)}"
        )
        for name in suspects
    ]


def _telling_gaps(names: list[str], table: np.ndarray, labels: np.ndarray, target: Target) -> list[Finding]:
    """Columns that are blank for one class and for hardly any other row."""
    codes, classes = pd.factorize(labels)
    sizes = np.bincount(codes)
    findings = []
    for at in np.flatnonzero(np.isnan(table).sum(axis=0) >= 20):
        counts = np.bincount(codes[np.isnan(table[:, at])], minlength=len(sizes))
        top = counts.argmax()
        strays = counts.sum() - counts[top]
        if (
            counts[top] >= 0.9 * sizes[top]
            and strays <= 0.1 * min(sizes[top], len(codes) - sizes[top])
            and len(sizes) > 1
        ):
            message = f"A gap in {names[at]!r} almost always means that {target.name!r} is {classes[top]!r}."
            findings.append(Finding("leak", names[at], f"{message} {_if_unknown(names[at])}"))
    return findings[:5]


def _if_unknown(name: str) -> str:
    return f"If that will not hold when you predict, pass --drop {name!r}."


def _groups(schema: Schema, sample: Features, table: np.ndarray, names: list[str]) -> list[Finding]:
    """Columns with many recurring values that are named for a subject, or that fix several other columns."""
    findings = []
    n_numbers = sample.numbers.shape[1]
    for at, name in enumerate(names):
        named = is_named_as_id(name) or not _SUBJECT_WORDS.isdisjoint(name_words(name)[-1:])
        if at < n_numbers and not named:
            continue
        keys = table[:, at]
        rows = np.flatnonzero(keys >= FIRST_LEVEL_CODE if at >= n_numbers else ~np.isnan(keys))
        n_groups = len(np.unique(keys[rows]))
        if n_groups < 10 or len(rows) < max(0.5 * len(table), 1.05 * n_groups):
            continue
        rows = rows[np.argsort(keys[rows], kind="stable")]
        same_group = np.diff(keys[rows]) == 0
        if named or (n_groups >= 30 and _count_fixed(table[rows], same_group) >= 3):
            message = (
                f"Rows share values of {name!r}, so they may come in groups. If you will predict for new "
                f"groups, pass --group {name!r} for an honest score."
            )
            findings.append(Finding("group", name, message))
    return findings[:2]


def _count_fixed(table: np.ndarray, same_group: np.ndarray) -> int:
    """How many columns change between groups but not within them, the group column included."""
    changes = np.abs(np.diff(table, axis=0)) > 0
    return int(np.sum((changes[same_group].mean(axis=0) < 0.01) & (changes[~same_group].mean(axis=0) > 0.3)))


def _times(schema: Schema, sample: Features, unexplained: np.ndarray) -> list[Finding]:
    """The first column of dates that the rows are sorted by, or along which the target drifts."""
    first_number = {name: at for at, name in reversed(list(enumerate(schema.number_sources)))}
    for column in schema.columns:
        is_date = column.kind == "date"
        if not is_date and (column.kind != "number" or _TIME_WORDS.isdisjoint(name_words(column.name))):
            continue
        times = sample.numbers[:, first_number[column.name]]
        steps = np.diff(times[~np.isnan(times)])
        is_sorted = np.count_nonzero(steps) >= 9 and (np.all(steps >= 0) or np.all(steps <= 0))
        drifts = unexplained[first_number[column.name]] < min(0.8, 1 - 4 / np.sqrt(len(sample)))
        if is_sorted or (is_date and drifts):
            message = (
                f"The rows follow {column.name!r} in time. If you will predict later rows, pass "
                f"--time-column {column.name!r} for an honest score."
            )
            return [Finding("time", column.name, message)]
    return []
