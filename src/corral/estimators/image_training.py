"""Training an image model, and the experiments for its report."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from corral.core import Recipe
from corral.core.randomness import seeded
from corral.data.atomic import PathLike
from corral.data.pixels import PixelFormat, as_images
from corral.errors import CorralError
from corral.estimators.base import CorralEstimator, seed_from
from corral.estimators.image_format import ImageModel
from corral.estimators.labels import TargetColumn, read_classes, target_frame
from corral.models.convolutional import to_channels_last
from corral.models.heads import Classification
from corral.models.predictors import ImagePredictor
from corral.report.contents import Report
from corral.report.findings import as_code, from_score
from corral.report.modules import AblationSpec, module_report
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.training.progress import progress_bar
from corral.trials.types import TrialConfig
from corral.tuning.final import Trained
from corral.tuning.found import describe
from corral.tuning.images import PROXY_WIDTH, ImageProblem, search_images
from corral.tuning.progress import SearchProgress
from corral.validation.calibration import fit_inverse_temperature, log_losses
from corral.validation.estimates import Score, cross_fitting_parts, score_predictions

if TYPE_CHECKING:
    from corral.estimators.images import CorralImageClassifier

_REPORT_SHARE = 0.6  # of the fit's steps
_SHORT_REPORT_STEPS = 2000  # up to these, a short fit's report may take twice its steps


def train_images(
    estimator: CorralEstimator, X: Any, y: Any, budget: Budget, checkpoint: PathLike | None, **validation: Any
) -> tuple[ImageModel, list[str]]:
    """The model, and any warnings. ``validation`` holds the user's ``groups``, ``times`` and ``embargo``."""
    seed, images = seed_from(estimator.random_state), as_images(X)
    target, pixels = _read_labels(y, len(images)), PixelFormat.fit(images)
    if target.classes is None or len(target.classes) < 2:
        raise CorralError(f"A classifier needs two or more classes, but y has only {target.classes}.")
    recipe = None if estimator.recipe is None else Recipe(estimator.recipe)
    with (
        torch.inference_mode(False),
        seeded(seed, choose_device(estimator.device)),
        progress_bar("Training", None, estimator.verbose) as bar,
    ):
        problem = _problem(estimator, pixels.read_all(images, target.present), target, seed, validation)
        settings, progress = [estimator.time_limit], SearchProgress(bar, budget)
        study, trained, width = search_images(
            problem, estimator.effort, recipe, seed, budget, checkpoint, settings, progress
        )
        task = Classification.fit(target.values, np.ones(len(target.values)), len(target.classes))
        score, inverse_temperature = _score_and_calibrate(trained, task)
        networks = [to_channels_last(each) for each in trained.models()]
    predictor = ImagePredictor(networks, trained.trial.config.recipe, task, inverse_temperature)
    notes, steps = describe(study, trained), trained.result.steps
    model = ImageModel(
        pixels, predictor, target.name, target.classes, score, notes, width, steps, study.steps_taken, seed
    )
    return model, study.warnings


def image_report(estimator: "CorralImageClassifier", X: Any, y: Any, **validation: Any) -> Report:
    model, images = estimator.model_, as_images(X)
    target, recipe = _read_labels(y, len(images), model.classes), model.predictor.recipe
    problem = _problem(
        estimator, model.pixels.read_all(images, target.present), target, model.seed, validation
    )
    steps = max(_REPORT_SHARE * model.all_steps, min(2 * model.all_steps, _SHORT_REPORT_STEPS))
    config = TrialConfig(recipe, problem.lr, model.steps, problem.batch_size)
    spec = AblationSpec(
        problem.family(PROXY_WIDTH), config, problem.folds.scoring, model.seed, problem.workers, steps
    )
    notes = list(model.notes)
    if model.width > PROXY_WIDTH:
        notes.append("To save time, the comparisons use a narrower network than the model's.")
    return module_report(
        spec,
        f"{problem.data.rows:,} images in {len(model.classes):,} classes",
        f"{as_code(recipe)}\ncorral.CorralImageClassifier(recipe=recipe).fit(X, y)",
        notes,
        class_names=model.classes,
        **from_score(model.score),
    )


@torch.no_grad()
def _score_and_calibrate(trained: Trained, task: Classification) -> tuple[Score, float]:
    """By the network that has not seen the validation images. None chooses its own stop or temperature."""
    family, rows = trained.family, trained.trial.split.validation
    batches, stops = family.batches(rows), trained.cross_fitted_choices[0]
    images, labels = torch.cat([each.x for each in batches]), torch.cat([each.y for each in batches]).cpu()

    def logits_at(stop: int, which: np.ndarray) -> torch.Tensor:
        network = to_channels_last(family.build(trained.trial.seed, trained.result.snapshots[stop].state))
        predictor = ImagePredictor([network], trained.trial.config.recipe, task, 1.0)
        return predictor.logits(images[torch.from_numpy(which)]).cpu()

    logits = logits_at(trained.stop, np.arange(len(rows)))
    inverse_temperature = fit_inverse_temperature(log_losses(logits, labels), trained.weights)
    for stop in set(stops.tolist()) - {trained.stop}:
        logits[torch.from_numpy(stops == stop)] = logits_at(stop, np.flatnonzero(stops == stop))
    losses, parts = log_losses(logits, labels), cross_fitting_parts(family.units[rows])
    factors = [
        fit_inverse_temperature(losses, trained.weights * (parts != part)) for part in range(parts.max() + 1)
    ]
    predictions = task.predict(logits * torch.from_numpy(np.array(factors)[parts, None])).numpy()
    return score_predictions(
        task, predictions, labels.numpy(), trained.weights, family.units[rows]
    ), inverse_temperature


def _problem(
    estimator: CorralEstimator,
    pixels: np.ndarray,
    target: TargetColumn,
    seed: int,
    validation: dict[str, Any],
) -> ImageProblem:
    for name in ("groups", "times"):
        if validation[name] is not None and np.shape(validation[name]) == target.present.shape:
            validation = validation | {name: pd.Series(validation[name])[target.present]}
    device, labels = choose_device(estimator.device), torch.from_numpy(target.values[target.present]).long()
    images, classes = torch.from_numpy(pixels).movedim(-1, 1), len(target.classes)  # type: ignore[arg-type]
    workers, mapped = count_workers(estimator.n_jobs, device), isinstance(pixels, np.memmap)
    return ImageProblem.of(images, labels, classes, seed, device, workers, mapped, **validation)


def _read_labels(y: Any, rows: int, known: np.ndarray | None = None) -> TargetColumn:
    frame = target_frame(y, rows)
    if frame.shape[1] != 1:
        raise CorralError(
            f"Each image takes one label, but y has {frame.shape[1]} columns. Pass one of them."
        )
    return read_classes(frame.iloc[:, 0], known)
