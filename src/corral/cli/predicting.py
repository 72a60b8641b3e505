"""``corral predict``: stream a file through a model, and score it if it holds the answers."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from corral.cli.options import Reading
from corral.cli.summaries import figure
from corral.cli.terminal import complain, say, say_rows
from corral.data.batches import read_batches
from corral.data.cells import cell_text, counted
from corral.data.images import is_image_data, read_unlabelled
from corral.data.predictions import check_predictions_path, writing_predictions
from corral.data.targets import read_target
from corral.errors import CorralError
from corral.estimators import CorralImageClassifier, CorralTableModel, load
from corral.estimators.tally import Tally
from corral.tuning.tables.tasks import Classes

_IMAGE_COLUMN = "image"


def predict_data(model: Path, data: Path, out: Path, keep: list[str], reading: Reading) -> None:
    images = is_image_data(data)
    check_predictions_path(out, inputs=[data], keep=[_IMAGE_COLUMN] if images else keep)
    estimator = load(model)
    if images != isinstance(estimator, CorralImageClassifier):
        needed = "a table" if images else "images"
        raise CorralError(
            f"The model in {str(model)!r} needs {needed}, which {str(data)!r} is not. Check both paths."
        )
    if not images:
        _predict_table(estimator, data, out, keep, reading)
    elif keep or reading != Reading():
        raise CorralError("--keep and the options for reading are for tables. Leave them out for images.")
    else:
        _predict_images(estimator, data, out)


def _predict_images(estimator: CorralImageClassifier, data: Path, out: Path) -> None:
    images, (name,), labels = read_unlabelled(data), estimator.scores_, _label_texts(estimator.classes_)
    probabilities = estimator.predict_proba(images.images)
    with writing_predictions(out, inputs=[data], keep=[_IMAGE_COLUMN]) as write:
        write(_with_predictions({_IMAGE_COLUMN: images.names}, name, labels, probabilities))
    say(f"Wrote {counted(len(probabilities), 'row')} to {out}")
    if images.labels is not None:
        tally = Tally(Classes((1 / len(labels),) * len(labels)), labels)
        tally.add(probabilities, np.array(_label_texts(images.labels), object))
        if tally.rows:  # otherwise the folders are not named for classes
            _say_tally(name, tally)


def _predict_table(
    estimator: CorralTableModel, data: Path, out: Path, keep: list[str], reading: Reading
) -> None:
    model, schema = estimator.model_, estimator.schema_
    batches = read_batches(
        data,
        schema,
        reading.file_options,
        keep=keep,
        targets=model.names,
        training_columns=estimator.metadata_.get("columns", ()),
        training_header=estimator.metadata_.get("header", True),
        decimal=reading.decimal,
        day_first=reading.day_first,
        na_values=reading.na_values or (),
    )
    labels = {name: _label_texts(classes) for name, classes in zip(model.names, model.classes, strict=True)}
    tasks = dict(zip(model.names, model.ensemble.tasks, strict=True))
    tallies = {name: Tally(tasks[name], labels[name]) for name in batches.target_names}
    gaps = [*schema.spelling.na_values, *(reading.na_values or ())]
    unseen: Counter[str] = Counter()
    far_out: Counter[str] = Counter()
    with writing_predictions(out, inputs=[data], keep=keep) as write:
        for batch in batches:
            features = schema.apply(batch.frame)
            unseen.update(features.unseen)
            far_out.update(features.far_out)
            predictions = dict(zip(model.names, estimator.predict_features(features), strict=True))
            columns = {name: cells.reset_index(drop=True) for name, cells in batch.kept.items()}
            for name, values in predictions.items():
                columns = _with_predictions(columns, name, labels[name], values)
            write(columns)
            for name, tally in list(tallies.items()):
                task = "classification" if labels[name] else "regression"
                try:
                    answers = read_target(
                        batch.targets[name],
                        task,
                        na_values=gaps,
                        decimal=batches.decimal,
                        classes=labels[name],
                    )
                    tally.add(predictions[name], answers.values)
                except CorralError as error:  # the predictions do not depend on the answers
                    complain(f"Warning: {name!r} is not scored. {error}")
                    del tallies[name]

    say(f"Wrote {counted(batches.n_rows, 'row')} to {out}")
    for note in batches.notes:
        say(f"Note: {note}")
    for counts, what in (
        (unseen, "categories unseen or rare in training"),
        (far_out, "values far outside the training range"),
    ):
        if counts:
            say(
                f"Note: {what}: "
                + ", ".join(f"{count:,} in {name!r}" for name, count in counts.most_common())
            )
    for name, tally in tallies.items():
        _say_tally(name, tally)


def _label_texts(classes: np.ndarray | None) -> list[str]:
    return [] if classes is None else [cell_text(label) for label in classes]


def _with_predictions(
    columns: dict[str, Any], name: str, labels: list[str], values: np.ndarray
) -> dict[str, Any]:
    added = {f"predicted_{name}": np.array(labels, object)[values.argmax(1)] if labels else values}
    added |= {f"probability_{name}_{label}": values[:, index] for index, label in enumerate(labels)}
    if clashes := [column for column in added if column in columns]:
        raise CorralError(
            f"Output columns must differ, but {clashes[0]!r} would appear twice. Rename that column."
        )
    return columns | added


def _say_tally(name: str, tally: Tally) -> None:
    if tally.rows:
        say(f"Score for {name!r} on the {counted(tally.rows, 'row')} with an answer:")
        say_rows([(tally.task.loss_name, figure(tally.loss)), (tally.task.skill_name, f"{tally.skill:z.3f}")])
    if tally.unknown:
        say(f"Note: {counted(tally.unknown, 'answer')} of a class unknown to the model went unscored")
