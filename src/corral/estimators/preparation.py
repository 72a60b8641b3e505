"""What a user passes to a table's ``fit``, as rows with their targets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from corral.data.cells import distinct_texts, spread_rows
from corral.data.columns import MOST_CHARACTERS
from corral.data.features import Features
from corral.data.inference import are_words
from corral.data.schema import Schema
from corral.errors import CorralError
from corral.estimators.labels import TargetColumn, read_amounts, read_classes, read_weights, target_frame

_CELLS_A_SECOND = 3_000_000  # of a time limit; reading that many takes about a quarter of it
_FEWEST_SAMPLED = 50_000
_CHARACTERS_A_SECOND = 100_000  # likewise, for n-grams
_FEWEST_SAMPLED_TEXTS = 1000
_PROBE_ROWS = 300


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


def affordable_rows(answers: Answers, frame: pd.DataFrame, seconds: float | None) -> np.ndarray:
    """Whether to read each row. A short time limit gets a sample, as it could not train on them all."""
    keep = np.ones(len(answers.weights), bool)
    if seconds is None or len(keep) <= _FEWEST_SAMPLED_TEXTS:
        return keep
    most = max(int(seconds * _CELLS_A_SECOND / frame.shape[1]), _FEWEST_SAMPLED)
    if characters := _text_length(frame):
        most = min(most, max(int(seconds * _CHARACTERS_A_SECOND / characters), _FEWEST_SAMPLED_TEXTS))
    if len(keep) > most:
        keep[:] = False
        for kind in map(np.flatnonzero, (answers.labelled, answers.unlabelled)):
            keep[kind[spread_rows(len(kind), most)]] = True
    return keep


def _text_length(frame: pd.DataFrame) -> float:
    """About how many characters of free text a row has."""
    sample, characters = frame.iloc[spread_rows(len(frame), _PROBE_ROWS)], 0
    for _, cells in sample.select_dtypes(["object", "string"]).items():
        texts = distinct_texts(cells)[1]
        if len(texts) > len(sample) / 2 and are_words(texts):
            characters += sum(min(len(text), MOST_CHARACTERS) for text in texts)
    return characters / len(sample)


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


def joined(first: Rows, second: Rows) -> Rows:
    texts = [each.features.texts for each in (first, second) if each.features.texts is not None]
    features = Features(
        np.vstack([first.features.numbers, second.features.numbers]),
        np.vstack([first.features.codes, second.features.codes]),
        texts=np.vstack(texts) if texts else None,
    )
    targets = [
        one._replace(values=np.concatenate([one.values, other.values]))
        for one, other in zip(first.answers.targets, second.answers.targets, strict=True)
    ]
    return Rows(features, Answers(targets, np.concatenate([first.answers.weights, second.answers.weights])))
