"""From a raw target column to a task and its values."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from corral.data.cells import (
    bare_key,
    case_matters,
    counted,
    distinct_texts,
    level_key,
    quoted,
    spread_rows,
    text_counts,
    tidy,
)
from corral.data.evidence import as_matrix, is_unordered
from corral.data.inference import guess_kind
from corral.data.limits import check_classes
from corral.data.numerals import (
    decimal_shown,
    has_leading_zeros,
    is_mostly_readable,
    is_numeric,
    read_numbers,
    refuse_doubtful,
    units_shown,
    without_unit,
)
from corral.data.spelling import Parsed, Spelling, marker_texts
from corral.errors import CorralError

Task = Literal["classification", "regression"]

_MAX_CODE = 10
_SAMPLE_ROWS = 20_000
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}")


@dataclass(frozen=True, eq=False)
class Target:
    """A target column, read.

    Attributes:
        values: float64 with NaN where missing, or for classification text labels with None where missing.
        classes: the labels in order, each in its commonest spelling; empty for regression.
        reason: plain words on why this task, and on what was merged or missing.
    """

    name: str
    task: Task
    values: np.ndarray
    classes: tuple[str, ...]
    reason: str = ""

    @property
    def present(self) -> np.ndarray:
        """Which rows have a value."""
        return ~pd.isna(self.values)


def target_columns(targets: Iterable[Target]) -> pd.DataFrame:
    """Targets as floats or categories. Labels that are plain integers become integers, as callers expect."""
    columns = {}
    for target in targets:
        values: Any = pd.Categorical(target.values, target.classes) if target.classes else target.values
        if target.classes and all(map(_PLAIN_INTEGER.fullmatch, target.classes)):
            values = values.rename_categories([int(label) for label in target.classes])
        columns[target.name] = values
    return pd.DataFrame(columns)


def read_target(
    column: Any,
    task: str | None = None,
    *,
    na_values: object = (),
    decimal: str | None = None,
    classes: Sequence[str] | None = None,
    inputs: pd.DataFrame | None = None,
) -> Target:
    """Read a target, and infer its task unless `task` gives it. The rows' `inputs` help to infer it.

    To score new rows, pass the training target's `task` and `classes`: labels then take the training
    spelling, and a column of nothing but missing values is allowed.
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
        task, reason = _infer_task(cells, spelling, inputs)
    if task == "regression":
        target = Target(str(cells.name), "regression", read_quantities(cells, spelling), ())
    else:
        target = _labels(cells, spelling, classes or ())
    n_missing = int((~target.present).sum())
    if n_missing == len(cells) and classes is None:
        raise CorralError(f"The target {target.name!r} needs values, but every row is blank. Choose another.")
    missing = ""
    if n_missing:
        markers = sorted({tidy(text) for text in distinct_texts(cells[~target.present])[1]} - {""})
        missing = f"no value in {counted(n_missing, 'row')}" + (
            f" (marked {quoted(markers)})" if markers else ""
        )
    return replace(target, reason="; ".join(filter(None, [reason, target.reason, missing])))


def read_quantities(cells: pd.Series, spelling: Spelling) -> np.ndarray:
    """A regression target as float64. A cell that is neither a finite number nor missing is an error."""
    parsed = _parse(cells, spelling)
    if len(rows := np.flatnonzero(parsed.unreadable | np.isinf(parsed.values))):
        others = f" (and {counted(len(rows) - 1, 'other row')})" if len(rows) > 1 else ""
        raise CorralError(
            f"The target {cells.name!r} needs finite numbers, but row {rows[0] + 1:,} has "
            f"{quoted([cells.iloc[rows[0]]])}{others}. Correct it, pass --na-value if it marks a missing "
            "value, or --task classification if it is a class (in Python, na_values= or CorralClassifier)."
        )
    return parsed.values.copy()


def label_key(labels: Iterable[str]) -> Callable[[str], str]:
    """The form in which these labels are compared."""
    return tidy if case_matters(labels) else bare_key


def _parse(cells: pd.Series, spelling: Spelling) -> Parsed:
    if not is_numeric(cells.dtype):
        cells = without_unit(cells, next(iter(units_shown(cells)), None))
        spelling = replace(spelling, decimal=spelling.decimal or decimal_shown(cells))
        if spelling.decimal is None:
            refuse_doubtful(cells)
    return read_numbers(cells, spelling)


def _infer_task(cells: pd.Series, spelling: Spelling, inputs: pd.DataFrame | None) -> tuple[Task, str]:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "classification", "it is stored as categories"
    kind = "number" if is_numeric(cells.dtype) else guess_kind(cells, spelling)
    if kind in ("date", "time"):
        raise CorralError(
            f"A target holds labels or numbers, but {cells.name!r} holds {kind}s. Convert them to a number, "
            "such as days since a start, or pass --task classification."
        )
    parsed = _parse(cells, spelling) if kind == "number" or units_shown(cells) else None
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
    values = read_quantities(cells, spelling)
    levels, sizes = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(levels) == 2 or (len(levels) == 1 and levels[0] in (0, 1)):
        return "classification", f"it has only {counted(len(levels), 'value')}"
    if not np.any(levels % 1) and 2 < len(levels) <= sizes.sum() / 2:
        whole, starts_low = f"its {len(levels):,} whole numbers", abs(levels[0]) <= 1
        is_small = starts_low and levels[-1] <= _MAX_CODE
        could_be_codes = len(levels) <= _MAX_CODE or (starts_low and levels[-1] <= 1.1 * len(levels))
        if could_be_codes and inputs is not None and _inputs_show_no_order(values, inputs):
            return "classification", f"the other columns show no order among {whole}"
        if is_small and _thins_out(levels, sizes):
            return "regression", f"{whole} thin out from one peak, as counts do"
        if is_small or len(levels) <= 4:
            return "classification", f"{whole} are spread like class codes, not like counts"
    return "regression", f"it has {counted(len(levels), 'different number')}"


def _thins_out(levels: np.ndarray, sizes: np.ndarray) -> bool:
    """Whether, up to chance, the sizes of the levels fall from one peak to a thin tail."""
    counts = np.bincount((levels - levels[0]).astype(int), sizes)
    peak, tail = counts.max(), min(counts[0], counts[-1])
    if len(levels) <= 4 and (levels[0] != 0 or counts[-1] > 0.05 * counts.sum()):
        return False
    rim = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    has_dip = np.any(rim - counts > np.maximum(2.5 * np.sqrt(rim + counts), 0.02 * counts.sum()))
    return bool(not has_dip and tail <= peak / 3 and peak - tail > 3 * np.sqrt(peak + tail))


def _inputs_show_no_order(values: np.ndarray, inputs: pd.DataFrame) -> bool:
    rows = spread_rows(len(values), _SAMPLE_ROWS)
    matrix = as_matrix(inputs.iloc[rows])
    is_row_number = np.all(np.diff(matrix, axis=0) > 0, axis=0)
    return is_unordered(values[rows], matrix[:, ~is_row_number])


def _labels(cells: pd.Series, spelling: Spelling, known: Sequence[str]) -> Target:
    index, texts = distinct_texts(cells)
    written, numbers = text_counts(index, texts), read_numbers(pd.Series(texts), spelling)
    numeric = not numbers.unreadable.any() and any(text[-1:].isdigit() for text in written)
    missing = spelling.missing_among(written, declared=isinstance(cells.dtype, pd.CategoricalDtype))
    if known:
        missing = spelling.missing_categories - set(map(level_key, known))
    if numeric:
        missing = spelling.missing_numbers
    written = Counter({text: count for text, count in written.items() if level_key(text) not in missing})
    key = label_key(known or written)
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    for text, count in written.items():
        spellings[key(text)][text] = count
    check_classes(len(spellings), str(cells.name))
    labels = {key: counts.most_common(1)[0][0] for key, counts in spellings.items()}
    labels |= {key(label): label for label in known}
    values = np.array([labels[key(text)] if tidy(text) in written else None for text in texts], object)
    order = np.argsort(numbers.values) if numeric else np.argsort(np.array(texts, object))
    classes = tuple(label for label in dict.fromkeys([*known, *values[order]]) if label is not None)
    merged = [text for key, counts in spellings.items() for text in counts if text != labels[key]]
    lone = [labels[key] for key, counts in spellings.items() if counts.total() == 1 and not known]
    kept = [label for label in classes if level_key(label) in spelling.missing_categories]
    remarks = [f"merged {quoted(merged)} into the commonest spelling"] if merged else []
    remarks += [f"only one row has {quoted(lone)}"] if lone else []
    remarks += [f"{quoted(kept)} is a class unless --na-value names it"] if kept else []
    return Target(str(cells.name), "classification", values[index], classes, "; ".join(remarks))
