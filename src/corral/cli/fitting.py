"""``corral fit``: read, say what was understood, fit, save, and say how well it went."""

import secrets
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import typer

from corral.cli.options import Reading
from corral.cli.summaries import say_outcome, say_table
from corral.cli.terminal import complain, say
from corral.data.atomic import check_writable
from corral.data.cells import counted, quoted
from corral.data.images import is_image_data, read_labelled
from corral.data.roles import Roles, read_training_table
from corral.errors import CorralError
from corral.estimators import CorralClassifier, CorralImageClassifier, CorralRegressor, CorralTableModel
from corral.estimators.saving import REPORT_FILE, SETTINGS_FILE, check_destination
from corral.estimators.streaming import layout_metadata
from corral.training.cluster import on_cluster

_INTERRUPTED = 130


@dataclass(frozen=True)
class FitRequest:
    """``settings`` are the estimator's parameters."""

    data: Path
    out: Path
    roles: Roles
    reading: Reading
    settings: dict[str, Any]
    report: bool = True
    scheduler: str | None = None
    embargo: str | None = None
    backbone: str | None = None


def fit_data(request: FitRequest) -> None:
    check_destination(request.out)
    with nullcontext() if request.scheduler is None else on_cluster(request.scheduler):
        (_fit_images if is_image_data(request.data) else _fit_table)(request)


def _fit_table(request: FitRequest) -> None:
    if request.backbone not in (None, "none"):
        raise CorralError(f"--backbone is for images, but {str(request.data)!r} holds none. Leave it out.")
    reading = request.reading
    table = read_training_table(
        request.data,
        request.roles,
        reading.file_options,
        na_values=reading.na_values or (),
        decimal=reading.decimal,
        day_first=reading.day_first,
    )
    say_table(request.data, table)
    tasks = {target.task for target in table.targets}
    cls = (
        CorralTableModel if len(tasks) > 1 else CorralRegressor if "regression" in tasks else CorralClassifier
    )
    estimator = cls(**request.settings, verbose=sys.stderr.isatty())
    estimator.metadata_ = layout_metadata(table.layout)
    data, validation = (
        (table.X, table.y),
        {"groups": table.groups, "times": table.times, "embargo": request.embargo},
    )
    notes = [*(f"The file: {note}." for note in table.layout.notes), *table.target_notes]
    _fit_and_save(request, estimator, data, validation, schema=table.schema, notes=notes)


def _fit_images(request: FitRequest) -> None:
    if any(vars(request.roles).values()) or request.reading != Reading() or request.embargo:
        raise CorralError(
            f"{str(request.data)!r} holds images, which take their labels from folders or y_train. "
            f"Leave out --target and the other options for tables."
        )
    images = read_labelled(request.data)
    labels = pd.Series(images.labels, name="label")
    classes = sorted(labels.dropna().unique())
    say(f"Found {counted(len(labels), 'image')} of {len(classes):,} classes: {quoted(classes, 10)}")
    for note in images.notes:
        say(note)
    backbone = "auto" if request.backbone is None else request.backbone
    estimator = CorralImageClassifier(**request.settings, backbone=backbone, verbose=sys.stderr.isatty())
    _fit_and_save(request, estimator, (images.images, labels), {}, announce=say)


def _fit_and_save(
    request: FitRequest, estimator: Any, data: Sequence[Any], validation: dict[str, Any], **options: Any
) -> None:
    """``validation`` goes to both the fit and the report, and ``options`` to the fit alone."""
    started, interrupted = time.monotonic(), False
    checkpoint = request.out.resolve().with_name(f".{request.out.resolve().name}.corral-trials")
    try:
        estimator.fit(
            *data, **validation, **options, checkpoint=checkpoint if _can_write(checkpoint) else None
        )
    except KeyboardInterrupt:
        if not getattr(estimator, "recipes_", None) and not getattr(estimator, "linear_members_", None):
            complain("Stopped before any model was worth keeping. Nothing was written.")
            raise typer.Exit(_INTERRUPTED) from None
        interrupted = True
    seconds = time.monotonic() - started
    folder, failure = request.out, None
    if interrupted and (folder / SETTINGS_FILE).exists():
        folder = _save_elsewhere(estimator, request.out, "interrupted")
    else:
        try:
            estimator.save(folder)
        except CorralError as error:
            folder, failure = _save_elsewhere(estimator, request.out, "fitted"), error
    say_outcome(estimator)
    say()
    say(f"Fitted in {seconds:.1f} s. Saved the model in {folder}")
    if interrupted:
        kept = "" if folder == request.out else f" It is in {folder}, and {request.out} is unchanged."
        complain(f"Stopped early: this is the best model so far.{kept}")
        raise typer.Exit(_INTERRUPTED)
    with suppress(OSError):
        checkpoint.unlink()
    if failure:
        raise CorralError(f"{failure} The new model is saved in {folder} instead.")
    if request.report:
        estimator.report(folder / REPORT_FILE, *data, **validation)
        say(f"Wrote the report to {folder / REPORT_FILE}")


def _can_write(path: Path) -> bool:
    """A model's folder may be writable where its parent is not. The fit then does without a checkpoint."""
    try:
        check_writable(path)
    except CorralError:
        return False
    return True


def _save_elsewhere(estimator: Any, out: Path, label: str) -> Path:
    """Save in a new folder beside ``out``, or else in the working folder or among temporary files."""
    out = out.resolve()
    name = f"{out.name[:40]}-{label}-{secrets.token_hex(3)}"
    for parent in (out.parent, Path.cwd(), Path(tempfile.gettempdir())):
        try:
            estimator.save(parent / name)
        except CorralError as error:
            failure = error
        else:
            return parent / name
    raise CorralError(f"The model could be saved neither in {str(out)!r} nor anywhere else. {failure}")
