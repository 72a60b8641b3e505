"""The experiments for an image model's report."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from corral.data.images import relative_names
from corral.data.pixels import Images, as_images
from corral.estimators.image_format import ImageModel
from corral.estimators.image_training import image_problem, read_labels
from corral.estimators.labels import TargetColumn
from corral.report.contents import Mistake, Report
from corral.report.findings import as_code, from_score
from corral.report.modules import AblationSpec, module_report
from corral.trials.types import TrialConfig
from corral.tuning.images import PROXY_WIDTH

if TYPE_CHECKING:
    from corral.estimators.images import CorralImageClassifier

_REPORT_SHARE = 0.6  # of the fit's steps
_SHORT_REPORT_STEPS = 2000  # up to these, a short fit's report may take twice its steps


def image_report(estimator: "CorralImageClassifier", X: Any, y: Any, **validation: Any) -> Report:
    model, images = estimator.model_, as_images(X)
    target, recipe = read_labels(y, len(images), model.classes), model.predictor.recipe
    problem = image_problem(estimator, images, model.pixels, target, model.seed, validation)
    steps = max(_REPORT_SHARE * model.all_steps, min(2 * model.all_steps, _SHORT_REPORT_STEPS))
    config = TrialConfig(recipe, problem.lr, model.steps, problem.batch_size)
    spec = AblationSpec(
        problem.family(PROXY_WIDTH), config, problem.folds.scoring, model.seed, problem.workers, steps
    )
    notes = list(model.notes)
    if model.width > PROXY_WIDTH:
        notes.append("To save time, the comparisons use a narrower network than the one that was fitted.")
    backbone = "" if model.probe is None else f"backbone={model.probe.encoder.backbone.name!r}, "
    report = module_report(
        spec,
        f"{problem.data.rows:,} images in {len(model.classes):,} classes",
        f"{as_code(recipe)}\ncorral.CorralImageClassifier({backbone}recipe=recipe).fit(X, y)",
        notes,
        class_names=model.classes,
        **from_score(model.score),
    )
    return replace(report, backbone=model.backbone, mistakes=_mistakes(model, images, target))


def _mistakes(model: ImageModel, images: Images, target: TargetColumn) -> list[Mistake]:
    """None if these are not the images of the fit, as far as their labels show."""
    rows, labels = np.flatnonzero(target.present), target.values[target.present]
    if not all(each.row < len(rows) and labels[each.row] == each.label for each in model.mistakes):
        return []
    if all(isinstance(each, str | os.PathLike) for each in images):
        names = relative_names(images)
    else:
        names = [f"row {row}" for row in range(len(images))]
    return [
        Mistake(names[rows[row]], str(model.classes[label]), str(model.classes[predicted]), confidence)
        for row, label, predicted, confidence in model.mistakes
    ]
