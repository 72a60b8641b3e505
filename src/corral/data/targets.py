"""From a raw target column to a task and its values."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from corral.data.cells import counted, distinct_texts, level_key, quoted, tidy
from corral.data.inference import guess_kind, name_words
from corral.data.limits import check_classes
from corral.data.numerals import (
    decimal_shown,
    has_leading_zeros,
    is_mostly_readable,
    is_numeric,
    read_numbers,
    refuse_doubtful,
)
from corral.data.spelling import Parsed, Spelling, marker_texts
from corral.errors import CorralError

Task = Literal["classification", "regression"]

_MAX_CODES = 10
_CLASS_WORDS = {"class", "label", "category", "type", "species", "digit", "cluster"}


@dataclass(frozen=True, eq=False)
class Target:
    """A target column, read.

    Attributes:
        values: float64 with NaN for a gap, or for classification text labels with None for a gap.
        classes: the labels in order, each in its commonest spelling; empty for regression.
        reason: plain words on why this task, and on what was merged or missing.
    """

    name: str
    task: Task
    values: np.ndarray
    classes: tuple[str, ...]
    reason: str

    @property
    def present(self) -> np.ndarray:
        """Which rows have a value."""
        return ~pd.isna(self.values)


def read_target(
    column: Any,
    task: str | None = None,
    *,
    na_values: object = (),
    decimal: str | None = None,
    classes: Sequence[str] | None = None,
) -> Target:
    """Read a target, and infer its task unless `task` gives it.

    To score new rows, pass the training target's `task` and `classes`: labels then take the training
    spelling, and a column of nothing but gaps is allowed.
    """
    if task not in (None, "classification", "regression"):
        raise CorralError(
            f"The task is 'classification' or 'regression', but got {task!r}. Pass one of those."
        )
    cells = pd.Series(column)
    cells = cells.rename("target" if cells.name is None else str(cells.name))
    spelling = Spelling(marker_texts(na_values), decimal)
    reason = "as requested"
    if task is None:
        task, reason = _infer_task(cells, spelling)
    target = _amounts(cells, spelling) if task == "regression" else _labels(cells, spelling, classes or ())
    n_gaps = int((~target.present).sum())
    if n_gaps == len(cells) and classes is None:
        raise CorralError(f"The target {target.name!r} needs values, but every row is blank. Choose another.")
    gaps = ""
    if n_gaps:
        markers = sorted({tidy(text) for text in distinct_texts(cells[~target.present])[1]} - {""})
        gaps = f"no value in {counted(n_gaps, 'row')}" + (f" (marked {quoted(markers)})" if markers else "")
    return replace(target, reason="; ".join(filter(None, [reason, target.reason, gaps])))


def _parse(cells: pd.Series, spelling: Spelling) -> Parsed:
    if not is_numeric(cells.dtype) and spelling.decimal is None:
        spelling = replace(spelling, decimal=decimal_shown(cells))
        if spelling.decimal is None:
            refuse_doubtful(cells)
    return read_numbers(cells, spelling)


def _infer_task(cells: pd.Series, spelling: Spelling) -> tuple[Task, str]:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "classification", "it is stored as categories"
    kind = "number" if is_numeric(cells.dtype) else guess_kind(cells, spelling)
    if kind in ("date", "time"):
        raise CorralError(
            f"A target holds labels or numbers, but {cells.name!r} holds {kind}s. Convert them to a number, "
            "such as days since a start, or pass --task classification."
        )
    parsed = _parse(cells, spelling) if kind == "number" else None
    if parsed is None or not is_mostly_readable(parsed, cells):
        n_labels, n_present = cells.nunique(), cells.count()
        if n_labels > 20 and n_labels > 0.9 * n_present:
            raise CorralError(
                f"Classes must recur, but {cells.name!r} has {n_labels:,} different texts in {n_present:,} "
                f"rows, such as {quoted(cells.dropna()[:2])}. Check that it is the target; if it holds "
                "amounts, remove the words from them."
            )
        return "classification", "its values are words"
    if not is_numeric(cells.dtype) and has_leading_zeros(cells, parsed.values):
        return "classification", "its values are codes with leading zeros"
    _refuse_unusable(cells, parsed)
    present = parsed.values[~np.isnan(parsed.values)]
    levels = np.unique(present)
    whole = not np.any(levels % 1)
    if len(levels) == 2 or (len(levels) == 1 and levels[0] in (0, 1)):
        return "classification", f"it has only {counted(len(levels), 'value')}"
    if whole and 2 < len(levels) <= len(present) / 2:
        if _CLASS_WORDS.intersection(name_words(str(cells.name))):
            return "classification", f"it has {len(levels):,} whole numbers, and its name suggests classes"
        if len(levels) <= 4 or (abs(levels[0]) <= 1 and levels[-1] <= _MAX_CODES):
            return "classification", f"it has only {len(levels)} whole numbers, which look like class codes"
    return "regression", f"it has {counted(len(levels), 'different number')}"


def _refuse_unusable(cells: pd.Series, parsed: Parsed) -> None:
    if len(rows := np.flatnonzero(parsed.unreadable | np.isinf(parsed.values))):
        others = f" (and {counted(len(rows) - 1, 'other row')})" if len(rows) > 1 else ""
        raise CorralError(
            f"The target {cells.name!r} needs finite numbers, but row {rows[0] + 1:,} has "
            f"{quoted([cells.iloc[rows[0]]])}{others}. Correct it, pass --na-value if it marks a gap, or "
            "pass --task classification if it is a class."
        )


def _amounts(cells: pd.Series, spelling: Spelling) -> Target:
    parsed = _parse(cells, spelling)
    _refuse_unusable(cells, parsed)
    return Target(str(cells.name), "regression", parsed.values.copy(), (), "")


def _labels(cells: pd.Series, spelling: Spelling, known: Sequence[str]) -> Target:
    index, texts = distinct_texts(cells)
    numbers = read_numbers(pd.Series(texts), spelling)
    numeric = not numbers.unreadable.any() and any(text.strip()[-1:].isdigit() for text in texts)
    gaps = spelling.measurement_gaps if numeric else spelling.category_gaps
    key = _comparison([*texts, *known])
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in zip(texts, np.bincount(index, minlength=len(texts)).tolist(), strict=True):
        if count and level_key(text) not in gaps:
            spellings[key(text)][tidy(text)] += count
    check_classes(len(spellings), str(cells.name))
    labels = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    labels |= {key(label): label for label in known}
    values = np.array([labels.get(key(text)) for text in texts], object)
    order = np.argsort(numbers.values) if numeric else np.argsort(np.array(texts, object))
    classes = tuple(label for label in dict.fromkeys([*known, *values[order]]) if label is not None)
    merged = [text for key, counts in spellings.items() for text in counts if text != labels[key]]
    lone = [labels[key] for key, counts in spellings.items() if counts.total() == 1 and not known]
    remarks = [f"merged {quoted(merged)} into the commonest spelling"] if merged else []
    remarks += [f"only one row has {quoted(lone)}"] if lone else []
    return Target(str(cells.name), "classification", values[index], classes, "; ".join(remarks))


def _comparison(texts: list[str]) -> Callable[[str], str]:
    """Labels are compared without case, unless they are an alphabet in which "a" and "A" are two classes."""
    letters = {text for text in map(tidy, texts) if len(text) == 1}
    in_both_cases = sum(letter.islower() and letter.upper() in letters for letter in letters)
    return tidy if in_both_cases > 6 else level_key
