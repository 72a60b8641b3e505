"""Predicting a file a batch at a time, and scoring the predictions if it holds the targets."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from corral.data.atomic import PathLike
from corral.data.batches import Batches
from corral.data.cells import cell_text, counted
from corral.data.files import FileLayout, FileOptions
from corral.data.images import read_unlabelled
from corral.data.predictions import ROW_COLUMN, writing_predictions
from corral.data.spelling import Spelling
from corral.data.targets import read_target
from corral.errors import CorralError
from corral.estimators.images import CorralImageClassifier
from corral.estimators.table_notes import InputCheck, warn
from corral.estimators.tables import CorralTableModel
from corral.models.heads import Classification, Regression, Task

IMAGE_COLUMN = "image"


class StreamingScore:
    """Running sums for one target. ``labels`` are its classes as text, or none for regression.

    Attributes:
        rows: How many rows were scored.
        unknown: How many were left out for naming a class that the model does not have.
    """

    def __init__(self, task: Task, labels: Sequence[str]) -> None:
        self.task, self._labels = task, pd.Index(labels)
        self.rows = self.unknown = 0
        self._loss = self._hits = self._sum = self._squares = 0.0

    def add(self, predictions: np.ndarray, targets: np.ndarray) -> None:
        """``targets`` are labels or numbers, and may be missing."""
        present = ~pd.isna(targets)
        predictions, targets = predictions[present], targets[present]
        if isinstance(self.task, Regression):
            standardised = (targets - self.task.centre) / self.task.spread
            self._sum += standardised.sum()
            self._squares += standardised @ standardised
        else:
            targets = self._labels.get_indexer(targets)
            self.unknown += int((targets < 0).sum())
            predictions, targets = predictions[targets >= 0], targets[targets >= 0]
            self._hits += (predictions.argmax(1) == targets).sum()
        self.rows += len(targets)
        self._loss += self.task.row_losses(predictions, targets).sum()

    @property
    def loss(self) -> float:
        return self.task.from_mean_loss(self._loss / self.rows)

    @property
    def skill(self) -> float:
        """Accuracy or R²."""
        if not isinstance(self.task, Regression):
            return self._hits / self.rows
        variation = self._squares - self._sum**2 / self.rows
        return 1 - self._loss / variation if variation > 1e-12 else float(self._loss == 0)


@dataclass(frozen=True)
class Predicted:
    """How many rows were written, their scores by target, how the file was read, and the rows skipped."""

    rows: int
    scores: dict[str, StreamingScore]
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)


def layout_metadata(layout: FileLayout) -> dict[str, Any]:
    """The entries of a model's ``metadata_`` by which ``predict_table`` reads files as the fit did."""
    return {"columns": layout.columns} | vars(layout.options)


def predict_table(
    estimator: CorralTableModel,
    path: PathLike,
    out: PathLike,
    *,
    keep: Sequence[str] = (),
    options: FileOptions | None = None,
    spelling: Spelling | None = None,
) -> Predicted:
    """Write predictions for a table file of any length, with the warnings that ``predict`` gives.

    Args:
        out: A path that ends in ``.csv``, ``.tsv``, ``.jsonl`` or ``.parquet``, or ``"-"``.
        keep: Columns to copy to the output.
        options: The encoding, delimiter, header and sheet, if neither the file nor the fit shows them.
        spelling: Likewise the decimal mark, the order of dates and markers of a missing value.
    """
    write = partial(_write_table, estimator, path, out, keep, options, spelling)
    if str(out) != "-":  # a file can be started again, so it needs row numbers only if a row is left out
        with suppress(_RowLeftOut):
            return write(numbered=False)
    return write(numbered=True)


class _RowLeftOut(Exception):
    """The output's rows would be out of line with the input's."""


def _write_table(
    estimator: CorralTableModel,
    path: PathLike,
    out: PathLike,
    keep: Sequence[str],
    options: FileOptions | None,
    spelling: Spelling | None,
    numbered: bool,
) -> Predicted:
    model, schema, saved = estimator.model_, estimator.schema_, getattr(estimator, "metadata_", {})
    classes = dict(zip(model.names, model.classes, strict=True))
    labels = {name: _label_texts(each) for name, each in classes.items()}
    batches = Batches(
        path,
        schema,
        options,
        spelling,
        keep=keep,
        targets=model.names,
        training_columns=saved.get("columns", ()),
        training_options=FileOptions(
            saved.get("encoding"), saved.get("delimiter"), saved.get("header", True), saved.get("sheet")
        ),
        n_outputs=sum(len(each) + 1 for each in labels.values()),
    )
    tasks = dict(zip(model.names, model.ensemble.tasks, strict=True))
    scores = {name: StreamingScore(tasks[name], labels[name]) for name in batches.targets}
    check, n_rows, unscored = InputCheck(schema), 0, []
    with writing_predictions(out, inputs=[path], keep=keep) as write:
        for batch in batches:
            if not numbered and len(batch.frame) and batch.frame.index[-1] != n_rows + len(batch.frame):
                raise _RowLeftOut
            check.add(features := schema.apply(batch.frame, batch.spellings))
            predictions = dict(zip(model.names, estimator.predict_features(features), strict=True))
            outputs = [_output_columns(name, classes[name], values) for name, values in predictions.items()]
            numbers = [pd.DataFrame({ROW_COLUMN: batch.frame.index})] if numbered else []
            write(_side_by_side(batch.kept, *outputs, *numbers))
            n_rows += len(features)
            for name in list(scores):
                cells, task = batch.targets[name], "classification" if labels[name] else "regression"
                used = batches.spelling_of(cells)
                try:
                    target = read_target(
                        cells, task, na_values=used.na_values, decimal=used.decimal, classes=labels[name]
                    )
                    scores[name].add(predictions[name], target.values)
                except CorralError as error:  # the predictions do not depend on the targets
                    unscored.append(f"{name!r} is not scored. {error}")
                    del scores[name]
    warn([*check.warnings(), *unscored, *_unknown_classes(scores)])
    return Predicted(n_rows, scores, batches.source.notes, batches.source.skipped)


def predict_images(estimator: CorralImageClassifier, path: PathLike, out: PathLike) -> Predicted:
    """Write predictions for a folder of images, one image or an ``.npz`` file."""
    images, (name,), labels = read_unlabelled(path), estimator.scores_, _label_texts(estimator.classes_)
    probabilities = estimator.predict_proba(images.images)
    with writing_predictions(out, inputs=[path], keep=[IMAGE_COLUMN]) as write:
        outputs = _output_columns(name, estimator.classes_, probabilities)
        write(_side_by_side(pd.DataFrame({IMAGE_COLUMN: images.names}), outputs))
    score = StreamingScore(Classification((1 / len(labels),) * len(labels)), labels)
    if images.labels is not None:
        known = pd.notna(images.labels)
        score.add(probabilities[known], np.array(_label_texts(images.labels[known]), object))
    scores = {name: score} if score.rows else {}  # otherwise the folders are not named for classes
    warn(_unknown_classes(scores))
    return Predicted(len(probabilities), scores)


def _label_texts(classes: np.ndarray | None) -> list[str]:
    return [] if classes is None else [cell_text(label) for label in classes]


def _output_columns(name: str, classes: np.ndarray | None, values: np.ndarray) -> pd.DataFrame:
    if classes is None:
        return pd.DataFrame({f"predicted_{name}": values})
    columns = pd.DataFrame(values, columns=[f"probability_{name}_{label}" for label in _label_texts(classes)])
    columns.insert(0, f"predicted_{name}", classes[values.argmax(1)])
    return columns


def _side_by_side(*parts: pd.DataFrame) -> pd.DataFrame:
    rows = pd.concat([part.reset_index(drop=True) for part in parts], axis=1)
    if len(clashes := rows.columns[rows.columns.duplicated()]):
        raise CorralError(
            f"Output columns must differ, but {clashes[0]!r} would appear twice. Rename that column."
        )
    return rows


def _unknown_classes(scores: dict[str, StreamingScore]) -> list[str]:
    return [
        f"The score for {name!r} leaves out {counted(score.unknown, 'row')} of a class unknown to the model."
        for name, score in scores.items()
        if score.unknown
    ]
