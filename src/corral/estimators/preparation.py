"""From what a user passes to ``fit`` to a problem that can be trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from corral.data.cells import spread_rows
from corral.data.encoding import Encoded, Encoder
from corral.data.features import Features
from corral.data.schema import Schema
from corral.data.splits import assign_folds, forward_blocks
from corral.errors import CorralError
from corral.estimators.labels import TargetColumn, read_amounts, read_classes, read_weights, target_frame
from corral.tuning.tables.problem import Problem, Split, by_folds, by_validation_set, forward_in_time
from corral.tuning.tables.tasks import Amounts, Classes, Task

_TIME_BLOCKS = 6
_AMOUNT_STRATA = 10
_CELLS_A_SECOND = 3_000_000  # of a time limit; reading that many takes about a quarter of it
_FEWEST_SAMPLED = 50_000
_FOLD_ROWS, _MOST_FOLDS = 10_000, 50  # more held-out rows would be worth more as training rows


class Answers(NamedTuple):
    """All that belongs to rows but their inputs. ``groups`` and ``times`` may be ``None``."""

    targets: Sequence[TargetColumn]
    weights: np.ndarray
    groups: Any = None
    times: Any = None

    @property
    def labelled(self) -> np.ndarray:
        """Whether each row has a weight and at least one target."""
        return (self.weights > 0) & np.any([target.present for target in self.targets], axis=0)

    @property
    def unlabelled(self) -> np.ndarray:
        """Whether each row has a weight and no target."""
        return (self.weights > 0) & ~self.labelled

    def where(self, keep: np.ndarray) -> "Answers":
        for name, values in (("groups", self.groups), ("times", self.times)):
            if values is not None and np.shape(values) != keep.shape:
                raise CorralError(
                    f"{name} needs one value for each of {len(keep):,} rows, not {np.shape(values)}."
                )
        if keep.all():
            return self
        targets = [target._replace(values=target.values[keep]) for target in self.targets]
        groups, times = (
            None if each is None else pd.Series(each)[keep] for each in (self.groups, self.times)
        )
        return Answers(targets, self.weights[keep], groups, times)


class Rows(NamedTuple):
    features: Features
    answers: Answers

    def usable(self) -> "Rows":
        """The labelled rows."""
        keep = self.answers.labelled
        return Rows(self.features if keep.all() else self.features[keep], self.answers.where(keep))


def affordable_rows(answers: Answers, columns: int, seconds: float | None) -> np.ndarray:
    """Whether to read each row. A short time limit gets a sample, as it could not train on them all."""
    keep = np.ones(len(answers.weights), bool)
    most = len(keep) if seconds is None else max(int(seconds * _CELLS_A_SECOND / columns), _FEWEST_SAMPLED)
    if len(keep) > most:
        keep[:] = False
        for kind in map(np.flatnonzero, (answers.labelled, answers.unlabelled)):
            keep[kind[spread_rows(len(kind), most)]] = True
    return keep


def rows_like(
    schema: Schema,
    names: Sequence[str],
    classes: Sequence[np.ndarray | None],
    X: Any,
    y: Any,
    weights: Any,
    called: str = "y",
) -> Rows:
    """Further rows for targets of known ``names`` and ``classes``. Messages call ``y`` ``called``."""
    features = schema.apply(X)
    frame = target_frame(y, len(features)).rename(columns=str)
    if frame.shape[1] != len(names):
        raise CorralError(f"{called} needs the {len(names)} target(s) of the fit, but has {frame.shape[1]}.")
    if frame.columns.is_unique and sorted(frame.columns) == sorted(names):
        frame = frame[list(names)]
    targets = [
        read_amounts(cells) if known is None else read_classes(cells, known)
        for known, (_, cells) in zip(classes, frame.items(), strict=True)
    ]
    return Rows(features, Answers(targets, read_weights(weights, len(features))))


def prepare(
    rows: Rows, valid: Rows | None, cardinalities: list[int], members: int, seed: int, device: torch.device
) -> tuple[Encoder, Problem]:
    """Everything is learned from ``rows``; ``valid``, if given, is only ever judged on."""
    if sum(each is not None for each in (rows.answers.groups, rows.answers.times, valid)) > 1:
        raise CorralError(
            "Rows are held out by groups, by times or by a validation set, but several were given."
        )
    spare, rows = rows.features[rows.answers.unlabelled], rows.usable()
    tasks = [_task(target, rows.answers.weights) for target in rows.answers.targets]
    encoder = Encoder.fit(rows.features, cardinalities)
    if valid is None:
        splits = _splits(rows, members, seed)
    else:
        training_rows, rows = len(rows.features), _joined(rows, valid.usable())
        splits = by_validation_set(training_rows, len(rows.features), members)
        if not len(splits[0].held):
            raise CorralError("The validation set needs a row with a target, but it has none. Leave it out.")

    def encode(features: Features) -> Encoded:
        return Encoded(*(torch.from_numpy(each).to(device) for each in encoder.apply(features)))

    values = [target.values for target in rows.answers.targets]
    unlabelled = encode(spare) if len(spare) else None
    return encoder, Problem(
        encode(rows.features), encoder.layout, tasks, values, rows.answers.weights, splits, unlabelled
    )


def _task(target: TargetColumn, weights: np.ndarray) -> Task:
    if not target.present.any():
        raise CorralError(
            f"The target {target.name!r} needs values, but it is NaN or blank in every row that counts."
        )
    if target.classes is None:
        return Amounts.fit(target.values, weights)
    return Classes.fit(target.values, weights, len(target.classes))


def _splits(rows: Rows, members: int, seed: int) -> list[Split]:
    (first, *_), _, groups, times = rows.answers
    if times is not None:
        blocks = forward_blocks(times, _TIME_BLOCKS)
        if not blocks.any():
            raise CorralError(
                "Validation forward in time needs two or more times, but every row has the same."
            )
        return forward_in_time(blocks, serving=max(members // 2, 1))
    strata = first.values
    if first.classes is None:
        strata = first.values.argsort().argsort() * _AMOUNT_STRATA // len(strata)
    count = max(members, min(len(strata) // _FOLD_ROWS, _MOST_FOLDS))
    folds = assign_folds(rows.features, n_folds=count, seed=seed, strata=strata, groups=groups)
    if not folds.any():
        if groups is not None:
            raise CorralError(
                "Validation by groups needs two or more groups, but every row is in the same one."
            )
        return [Split(np.arange(len(folds)), np.arange(0))]
    if first.classes is not None and groups is None:
        # The only example of a class is worth more to every member than to the score.
        lone = np.bincount(strata + 1)[strata + 1] == 1
        if len(np.unique(folds[~lone])) == folds.max() + 1:
            folds[lone] = -1
    return by_folds(folds, members)


def _joined(first: Rows, second: Rows) -> Rows:
    features = Features(
        np.vstack([first.features.numbers, second.features.numbers]),
        np.vstack([first.features.codes, second.features.codes]),
    )
    targets = [
        one._replace(values=np.concatenate([one.values, other.values]))
        for one, other in zip(first.answers.targets, second.answers.targets, strict=True)
    ]
    return Rows(features, Answers(targets, np.concatenate([first.answers.weights, second.answers.weights])))
