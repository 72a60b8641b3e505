"""What a table estimator says about its data, to Python callers and at the command line alike.

Notes are saved with the model, so they quote no cell but class labels. Only a warning, as it is raised, does.
"""

import inspect
import itertools
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from corral.data.cells import counted, quoted, spread_rows
from corral.data.diagnostics import diagnose
from corral.data.features import MISSING_CODE, Features
from corral.data.frames import is_unnamed
from corral.data.schema import Schema
from corral.data.targets import Target, label_key
from corral.errors import CorralWarning

_LIKE_A_SENTINEL = re.compile(r"-(9{2,}|[1-9]0{2,})|9{3,}")
_SAMPLE_ROWS = 10_000
_MAX_COLUMN_NOTES = 100
_MAX_NAMES = 20


def warn(messages: Iterable[str]) -> None:
    """Raise each message as a `CorralWarning` from the first caller outside Corral."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("corral."):
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, CorralWarning, stacklevel=level)


def describe_table(schema: Schema, targets: Sequence[Target]) -> list[str]:
    """How the targets and the columns are read. Columns that are read alike share a sentence."""
    notes = []
    for target in targets:
        task = f"classification into {quoted(target.classes)}" if target.classes else target.task
        n_missing = int((~target.present).sum())
        missing = f", with no value in {counted(n_missing, 'row')}" if n_missing else ""
        notes.append(f"Target {target.name!r}: {task}{missing}.")
    names = defaultdict(list)
    for column in sorted(schema.columns, key=lambda column: column.kind != "ignored"):
        names[column.note].append(column.name)
    for note, alike in list(names.items())[:_MAX_COLUMN_NOTES]:
        notes.append(f"{'Column' if len(alike) == 1 else 'Columns'} {quoted(alike, _MAX_NAMES)}: {note}.")
    return notes


def training_warnings(
    frame: pd.DataFrame, schema: Schema, features: Features, targets: Sequence[Target]
) -> list[str]:
    """What looks wrong in a training table, apart from its unreadable cells."""
    numbers = [frame.select_dtypes(["integer", "floating"], "timedelta").reset_index(drop=True)]
    numbers += [pd.Series(each.values, name=each.name) for each in targets if each.task == "regression"]
    may_leak = targets if len(schema.used_columns) > 1 else ()  # the only input is meant to predict alone
    findings = [finding for target in may_leak for finding in diagnose(schema, features, target)]
    return [
        *schema.warnings,
        *_respelled_classes(targets),
        *_suspect_sentinels(pd.concat(numbers, axis=1), schema.spelling.na_values),
        *dict.fromkeys(finding.message for finding in findings),
    ]


def name_warnings(estimator: object, schema: Schema, frame: pd.DataFrame) -> list[str]:
    """A warning, in scikit-learn's words, if only the fit or only these rows have column names."""
    name, remedy = type(estimator).__name__, "Columns are matched by position."
    if is_unnamed(frame) and schema.named and not all(column.name.isdigit() for column in schema.columns):
        return [f"X does not have valid feature names, but {name} was fitted with feature names. {remedy}"]
    if not is_unnamed(frame) and not schema.named:
        return [f"X has feature names, but {name} was fitted without feature names. {remedy}"]
    return []


class InputCheck:
    """Counts, over any number of batches, the ways in which rows are unlike the training rows."""

    def __init__(self, schema: Schema, *batches: Features) -> None:
        self._schema, self._rows = schema, 0
        self._unseen, self._far_out, self._unreadable = Counter[str](), Counter[str](), Counter[str]()
        self._examples: dict[str, tuple[int, str]] = {}
        self._doubts: dict[str, None] = {}
        self._present = np.zeros(len(schema.number_names) + len(schema.category_names), int)
        self._with_text = set[str]()
        self._in_range = np.zeros(len(schema.number_names), int)
        for features in batches:
            self.add(features)

    def add(self, features: Features) -> None:
        """Count one result of ``Schema.apply``."""
        self._unseen.update(features.unseen)
        self._far_out.update(features.far_out)
        self._unreadable.update(features.unreadable)
        self._doubts |= dict.fromkeys(features.doubts)
        for name, (row, text) in features.examples.items():
            self._examples.setdefault(name, (self._rows + row, text))
        self._rows += len(features)
        if features.texts is not None:
            self._with_text.update(itertools.compress(self._schema.text_names, (features.texts != "").any(0)))
        numbers, (low, high) = features.numbers, self._schema.scaling.scaled_range
        self._present += np.append(
            (~np.isnan(numbers)).sum(axis=0), (features.codes != MISSING_CODE).sum(axis=0)
        )
        self._in_range += ((numbers >= low) & (numbers <= high)).sum(axis=0)

    def warnings(self, *, quote: bool = True) -> list[str]:
        """All that is worth saying about the rows so far."""
        return [*self.misread(quote=quote), *self._blank(), *self._out_of_range(), *self._new_categories()]

    def misread(self, *, quote: bool = True) -> list[str]:
        """The cells that could not be read, or may have been misread. With ``quote``, an example's text."""
        messages = []
        for name, count in self._unreadable.most_common(_MAX_NAMES):
            row, text = self._examples[name]
            example = f", such as {quoted([text])} in row {row + 1:,}" if quote else ""
            messages.append(
                f"{counted(count, 'cell')} of {name!r} could not be read and counted as missing{example}. "
                "Correct the data, or fit with --na-value for a marker of missing values or --categorical "
                "for a column of categories (na_values= and categorical= in Python)."
            )
        if (more := len(self._unreadable) - _MAX_NAMES) > 0:
            messages.append(f"Cells of {counted(more, 'more column')} could not be read either.")
        return [*messages, *self._doubts]

    def _blank(self) -> list[str]:
        if self._present.all() and len(self._with_text) == len(self._schema.text_names):
            return []
        sources = [*self._schema.number_sources, *self._schema.category_names]
        filled = {name for name, count in zip(sources, self._present, strict=True) if count}
        blank = [
            column.name
            for column in self._schema.used_columns
            if column.name not in filled
            and column.name not in self._with_text
            and column.name not in self._unreadable
            and column.missing_share**self._rows < 1e-4  # the chance of this in rows like the training rows
        ]
        if not blank:
            return []
        return [
            f"Every value of {quoted(blank, _MAX_NAMES)} is missing, unlike in training. Check the input."
        ]

    def _out_of_range(self) -> list[str]:
        schema, messages = self._schema, []
        if self._far_out:
            messages.append(
                f"Values far outside the training range were clipped: {_by_column(self._far_out)}. "
                "Check their units."
            )
        present = self._present[: len(self._in_range)]
        outside = {schema.number_sources[at] for at in np.flatnonzero(present >= 10 * (self._in_range + 1))}
        if shifted := [
            column.name
            for column in schema.used_columns
            if column.name in outside and column.kind == "number" and column.name not in self._far_out
        ]:
            messages.append(
                f"Nearly all values of {quoted(shifted, _MAX_NAMES)} lie outside the training range. "
                "Check their units."
            )
        return messages

    def _new_categories(self) -> list[str]:
        surprising = Counter[str]()
        for column in self._schema.used_columns if self._unseen else ():
            # Rare categories are not saved, so a share of unknown ones like that in training is no news.
            expected = column.rare_share * self._rows
            most = min(2 * expected, (expected + self._rows) / 2) + 4 * expected**0.5
            if self._unseen[column.name] > (max(most, 2) if expected else 0):
                surprising[column.name] = self._unseen[column.name]
        if not surprising:
            return []
        return [
            f"Categories unseen or rare in training share one code: {_by_column(surprising)}. "
            "Check their spelling, or fit again with rows that have them."
        ]


def _by_column(counts: Counter[str]) -> str:
    listed = ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common(_MAX_NAMES))
    more = len(counts) - _MAX_NAMES
    return listed if more <= 0 else f"{listed} and some in {counted(more, 'more column')}"


def _respelled_classes(targets: Sequence[Target]) -> list[str]:
    """The command merges these classes, but an estimator must give back the labels that it was given."""
    messages = []
    for target in targets:
        key, spellings = label_key(target.classes), defaultdict(list)
        for label in target.classes:
            spellings[key(label)].append(label)
        if alike := next((labels for labels in spellings.values() if len(labels) > 1), None):
            messages.append(
                f"The classes {quoted(alike)} of {target.name!r} differ only in case, spaces or punctuation. "
                "If they are one class, spell them alike."
            )
    return messages


def _suspect_sentinels(numbers: pd.DataFrame, known: tuple[str, ...]) -> list[str]:
    """A message for each recurring extreme that is spelled like -200 or 9999 and lies far from its column."""
    values = numbers.iloc[spread_rows(len(numbers), _SAMPLE_ROWS)].to_numpy(np.float64, na_value=np.nan)
    columns = defaultdict(list)
    for extremes in (np.fmin.reduce(values), np.fmax.reduce(values)):
        for position in np.flatnonzero((values == extremes).sum(axis=0) >= 3):
            sentinel = f"{extremes[position]:.15g}"
            if _LIKE_A_SENTINEL.fullmatch(sentinel) and sentinel not in known:
                rest = values[:, position][np.abs(values[:, position] - extremes[position]) > 0]
                if len(rest) and np.abs(rest - extremes[position]).min() > 2 * np.ptp(rest) > 0:
                    columns[sentinel].append(numbers.columns[position])
    return [
        f"{sentinel} recurs far from the other values of {quoted(names)}. If it marks a missing value, pass "
        f"--na-value {sentinel} (na_values={sentinel} in Python)."
        for sentinel, names in columns.items()
    ]
