"""Training an image model: probes on a backbone, then the built-in network."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from corral.core import Recipe
from corral.core.randomness import seeded
from corral.data.atomic import PathLike
from corral.data.pixels import Images, PixelFormat, as_images
from corral.errors import CorralError, CorralWarning
from corral.estimators.base import seed_from
from corral.estimators.image_backbone import FeaturePlan, default_backbone, load_encoder
from corral.estimators.image_ensemble import ImageEnsemble, ScoredNetworks
from corral.estimators.image_format import ImageModel
from corral.estimators.labels import TargetColumn, read_classes, target_frame
from corral.models.convolutional import to_channels_last
from corral.models.heads import Classification
from corral.models.hub import BackboneUnavailableError
from corral.models.image_features import ImageEncoder, ImageProbe
from corral.models.predictors import ImagePredictor
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.training.progress import ProgressBar, progress_bar
from corral.tuning.final import Trained
from corral.tuning.found import describe
from corral.tuning.images import PROXY_WIDTH, ImageProblem, search_images, train_other_folds
from corral.tuning.probing import Labels, Probes
from corral.tuning.progress import SearchProgress
from corral.tuning.study import Study

if TYPE_CHECKING:
    from corral.estimators.images import CorralImageClassifier

_SHORTEST_SEARCH = 4.0  # in seconds; with less left after the probes, no network is trained


class _Search(NamedTuple):
    study: Study
    trained: Trained
    width: float


@dataclass(frozen=True)
class ImageFit:
    """A fit whose images have been read and whose backbone, if it has one, is loaded."""

    estimator: "CorralImageClassifier"
    images: Images
    pixels: PixelFormat
    target: TargetColumn
    classes: np.ndarray
    problem: ImageProblem
    encoder: ImageEncoder | None
    seed: int
    budget: Budget
    announce: Callable[[str], None]

    @classmethod
    def prepare(
        cls,
        estimator: "CorralImageClassifier",
        X: Any,
        y: Any,
        validation: dict[str, Any],
        budget: Budget,
        announce: Callable[[str], None],
    ) -> "ImageFit":
        """Bad input is refused before anything is downloaded.

        Args:
            validation: The user's ``groups``, ``times`` and ``embargo``.
        """
        seed, images = seed_from(estimator.random_state), as_images(X)
        target, pixels = read_labels(y, len(images)), PixelFormat.fit(images)
        if target.classes is None or len(target.classes) < 2:
            raise CorralError(f"A classifier needs two or more classes, but y has only {target.classes}.")
        with torch.inference_mode(False), seeded(seed, choose_device(estimator.device)):
            problem = image_problem(estimator, images, pixels, target, seed, validation)
            encoder = _encoder(estimator, pixels, problem.data.rows, budget, announce)
        return cls(
            estimator, images, pixels, target, target.classes, problem, encoder, seed, budget, announce
        )

    @cached_property
    def labels(self) -> Labels:
        values = self.target.values[self.target.present].astype(np.int64)
        task = Classification.fit(values, np.ones(len(values)), len(self.classes))
        return Labels(task, values, self.problem.folds.units)

    def train(self, checkpoint: PathLike | None) -> tuple[ImageModel, list[str]]:
        """The model, and any warnings."""
        with torch.inference_mode(False), seeded(self.seed, self.problem.data.device):
            plan = None if self.encoder is None else self._plan(self.encoder)
            with progress_bar("Training", None, self.estimator.verbose) as bar:
                probes = None if plan is None else plan.probes(self.labels, self.budget, bar)
                cautions = [] if plan is None or probes is not None else self._lacking_time(plan)
                search = self._search(checkpoint, bar, optional=probes is not None)
                ensemble = self._ensemble(probes, search, bar)
            model = self._network_model(search, ensemble)
            if plan is not None and probes is not None:
                model = _with_probes(model, ensemble, probes, plan)
        return model, cautions + ([] if search is None else search.study.warnings)

    def _plan(self, encoder: ImageEncoder) -> FeaturePlan:
        effort, rows = self.estimator.effort, np.flatnonzero(self.target.present)
        plan = FeaturePlan.of(encoder, self.images, rows, self.pixels, self.problem, effort, self.budget)
        if (left := self.budget.seconds_left()) is not None:
            expected = f"The fit will take the {_duration(left)} that the time limit leaves."
        else:
            search, other_folds = self.problem.expected_seconds(effort)
            usual, longest = _duration(plan.seconds + search), _duration(plan.seconds + search + other_folds)
            longer = "" if longest == usual else f", or {longest} if the built-in network proves useful"
            expected = f"The fit should take about {usual}{longer}."
        self.announce(f"Using {plan.description}. {expected}")
        return plan

    def _lacking_time(self, plan: FeaturePlan) -> list[str]:
        """The warning for a default backbone that had no time. For a named one it is an error."""
        if self.budget.interrupted:
            raise KeyboardInterrupt
        message = (
            f"The backbone {plan.encoder.backbone.name!r} needs about {_duration(plan.seconds)} for these "
            f"images, which the time limit does not leave."
        )
        if self.estimator.backbone != "auto":
            raise CorralError(f"{message} Raise the limit.")
        return [f"{message} It is left out."]

    def _search(self, checkpoint: PathLike | None, bar: ProgressBar, optional: bool) -> _Search | None:
        estimator, budget, left = self.estimator, self.budget, self.budget.seconds_left()
        if optional and (budget.interrupted or (left is not None and left < _SHORTEST_SEARCH)):
            return None
        recipe = None if estimator.recipe is None else Recipe(estimator.recipe)
        settings, progress = [estimator.time_limit], SearchProgress(bar, budget)
        try:
            return _Search(
                *search_images(
                    self.problem, estimator.effort, recipe, self.seed, budget, checkpoint, settings, progress
                )
            )
        except KeyboardInterrupt:
            if optional and budget.interrupted:
                return None
            raise

    def _ensemble(self, probes: Probes | None, search: _Search | None, bar: ProgressBar) -> ImageEnsemble:
        """A network that shows promise beside the probes on one fold is trained on others too."""
        if search is None:
            return ImageEnsemble(probes, None)
        ensemble = ImageEnsemble(probes, ScoredNetworks.of([search.trained], self.labels))
        splits = self.problem.other_folds(self.estimator.effort)
        if not (splits and ensemble.network_is_promising and self.budget.deadline is None):
            return ensemble
        bar.update(0, total=len(splits) * search.trained.result.steps, description="Training on more folds")
        others = train_other_folds(search.study, search.trained, splits)
        return ImageEnsemble(probes, ScoredNetworks.of([search.trained, *others], self.labels))

    def _network_model(self, search: _Search | None, ensemble: ImageEnsemble) -> ImageModel:
        """Where no network was trained, the report examines a short run with weight decay."""
        if search is None:
            width, steps = PROXY_WIDTH, self.problem.steps("fast")
            recipe, all_steps = Recipe(self.problem.decay(steps)), steps
            notes = [*self.problem.folds.notes, "There was no time to train the built-in network."]
        else:
            study, trained, width = search
            recipe, notes = trained.trial.config.recipe, list(describe(study, trained))
            steps, all_steps = trained.result.steps, study.steps_taken
        networks, factor = [], 0.0
        if ensemble.networks is not None and ensemble.network_weight:
            # Forward in time, the other folds' networks know only earlier images.
            runs = ensemble.networks.runs[: 1 if self.problem.folds.forward else None]
            networks = [to_channels_last(each) for run in runs for each in run.models()]
            factor = ensemble.network_weight * ensemble.chosen.inverse_temperature
            factor *= ensemble.networks.inverse_temperature
        return ImageModel(
            self.pixels,
            ImagePredictor(networks, recipe, self.labels.task, factor),
            self.target.name,
            self.classes,
            ensemble.chosen.validation.score(),
            notes,
            width,
            steps,
            all_steps,
            self.seed,
            mistakes=ensemble.mistakes(),
        )


def image_problem(
    estimator: "CorralImageClassifier",
    images: Images,
    form: PixelFormat,
    target: TargetColumn,
    seed: int,
    validation: dict[str, Any],
) -> ImageProblem:
    for name in ("groups", "times"):
        if validation[name] is not None and np.shape(validation[name]) == target.present.shape:
            validation = validation | {name: pd.Series(validation[name])[target.present]}
    pixels = form.read_all(images, target.present)
    device, labels = choose_device(estimator.device), torch.from_numpy(target.values[target.present]).long()
    x, classes = torch.from_numpy(pixels).movedim(-1, 1), len(target.classes)  # type: ignore[arg-type]
    workers, mapped = count_workers(estimator.n_jobs, device), isinstance(pixels, np.memmap)
    return ImageProblem.of(x, labels, classes, seed, device, workers, mapped, **validation)


def read_labels(y: Any, rows: int, known: np.ndarray | None = None) -> TargetColumn:
    frame = target_frame(y, rows)
    if frame.shape[1] != 1:
        raise CorralError(
            f"Each image takes one label, but y has {frame.shape[1]} columns. Pass one of them."
        )
    return read_classes(frame.iloc[:, 0], known)


def _encoder(
    estimator: "CorralImageClassifier",
    pixels: PixelFormat,
    rows: int,
    budget: Budget,
    announce: Callable[[str], None],
) -> ImageEncoder | None:
    if estimator.backbone is None or estimator.backbone == "none":
        return None
    if estimator.backbone != "auto":
        return load_encoder(estimator.backbone, pixels, budget, announce)
    if estimator.recipe is not None or (name := default_backbone(pixels, rows, estimator.time_limit)) is None:
        return None
    try:
        return load_encoder(name, pixels, budget, announce)
    except BackboneUnavailableError as error:
        message = f"{error} The fit goes on without it, which on photographs usually costs much accuracy."
        warnings.warn(message, CorralWarning, stacklevel=4)
        return None


def _with_probes(model: ImageModel, ensemble: ImageEnsemble, probes: Probes, plan: FeaturePlan) -> ImageModel:
    if not ensemble.probe_weight:
        note = f"The model does without {plan.description}, as the built-in network did better alone."
    elif ensemble.network_weight:
        note = (
            f"Linear probes on {plan.description} have {ensemble.probe_weight:.0%} of the weight, and the "
            f"built-in network has {ensemble.network_weight:.0%}."
        )
    else:
        note = f"The model is linear probes on {plan.description}, without the built-in network."
    notes = [note]
    if probes.trained_on < len(plan.rows):
        notes.append(f"There was time for the backbone to read {probes.trained_on:,} of the images.")
    if ensemble.networks is not None:
        notes.append("The remaining notes are on the built-in network.")
    model = replace(
        model, notes=[*notes, *model.notes], backbone=ensemble.findings(probes, plan.encoder.backbone)
    )
    if not ensemble.probe_weight:
        return model
    probe = ImageProbe(plan.encoder, *ensemble.linear_layer(probes))
    return replace(model, probe=probe, probe_recipes=ensemble.probe_recipes(probes))


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(round(seconds), 1)} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
