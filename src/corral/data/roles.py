"""A training file split by role: inputs, targets, groups and times."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from corral.data.cells import quoted
from corral.data.files import FileLayout, FileOptions, read_table
from corral.data.frames import find_columns, names_of
from corral.data.numerals import decimal_shown, is_numeric
from corral.data.schema import Schema
from corral.data.splits import read_times
from corral.data.targets import Target, read_target, target_columns
from corral.errors import CorralError


@dataclass(frozen=True)
class Roles:
    """What the user said of the columns, by name. ``tasks`` is empty, one for all targets, or one each."""

    targets: Sequence[str] = ()
    tasks: Sequence[str] = ()
    dropped: Sequence[str] = ()
    group: str | None = None
    time: str | None = None
    categorical: Sequence[str] = ()
    numeric: Sequence[str] = ()


@dataclass(frozen=True)
class TrainingTable:
    """What an estimator's ``fit`` takes, with plain words on how it was read."""

    X: pd.DataFrame
    schema: Schema
    targets: list[Target]
    groups: Any
    times: np.ndarray | None
    layout: FileLayout

    @property
    def unlabelled(self) -> int:
        """How many rows have every target blank."""
        return int((~np.any([target.present for target in self.targets], axis=0)).sum())

    @property
    def y(self) -> pd.Series | pd.DataFrame:
        return target_columns(self.targets).squeeze(axis="columns")

    @property
    def target_notes(self) -> list[str]:
        """Why each target has its task."""
        return [f"The task for {target.name!r} is {target.task}: {target.reason}." for target in self.targets]


def read_training_table(
    path: str | os.PathLike[str],
    roles: Roles,
    options: FileOptions | None = None,
    *,
    na_values: object = (),
    decimal: str | None = None,
    day_first: bool | None = None,
) -> TrainingTable:
    """Read a file. Targets, the group and dropped columns are no inputs; the time column is one."""
    grouping = [] if roles.group is None else [roles.group]
    as_written = [*roles.targets, *grouping, *roles.dropped, *roles.categorical, *roles.numeric]
    table = read_table(path, options, as_written=as_written, decimal=decimal, na_values=na_values)
    frame, names = table.frame, names_of(table.frame)

    def find(wanted: Sequence[str]) -> list[str]:
        return [names[position] for position in find_columns(wanted, names)]

    _check_roles(roles, names)
    target_names, unused = find(roles.targets), find([*grouping, *roles.dropped])
    if len(set(target_names)) < len(target_names) or set(target_names) & set(unused):
        raise CorralError(
            f"A target has no other role, but one of {quoted(target_names)} is named twice. Name it once."
        )
    X = frame.drop(columns=[*target_names, *unused])
    if X.columns.empty:
        raise CorralError(
            f"A model needs a column to predict from, but only {quoted(names)} were found. "
            f"Check --drop, or pass --delimiter if the file has more."
        )
    tasks: Sequence[str | None] = list(roles.tasks) or [None]
    targets = []
    for index, name in enumerate(target_names):
        cells, task = frame[name], tasks[index % len(tasks)]
        own_mark = decimal or (None if is_numeric(cells.dtype) else decimal_shown(cells))
        targets.append(
            read_target(cells, task, na_values=na_values, decimal=own_mark or table.decimal, inputs=X)
        )
    schema = Schema.infer(
        X,
        target_columns(targets),
        na_values=na_values,
        day_first=day_first,
        decimal=table.decimal,
        categorical=roles.categorical,
        numeric=roles.numeric,
    )
    groups = frame[find(grouping)[0]] if grouping else None
    times = None
    if roles.time is not None:
        (name,) = find([roles.time])
        shown = next((column.day_first for column in schema.columns if column.name == name), None)
        times = read_times(frame[name], day_first=shown if day_first is None else day_first)
    return TrainingTable(X, schema, targets, groups, times, table.layout)


def _check_roles(roles: Roles, names: list[str]) -> None:
    if not roles.targets:
        raise CorralError(
            f"A table needs a column to predict. Pass --target with one of {quoted(names, 30)}."
        )
    if len(roles.tasks) not in (0, 1, len(roles.targets)):
        raise CorralError(
            f"--task was given {len(roles.tasks)} times. Give it once, or once for each target."
        )
    if roles.group is not None and roles.time is not None:
        raise CorralError(
            "Rows are held out by --group or by --time-column, but both were given. Choose one."
        )
