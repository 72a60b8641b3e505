"""The scikit-learn estimator for images."""

from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.core import Recipe
from corral.core.randomness import seeded
from corral.data.pixels import PixelFormat, as_images
from corral.ensembles.calibration import fit_sharpness
from corral.errors import CorralError
from corral.estimators.base import CorralEstimator, seed_from
from corral.estimators.labels import (
    TargetColumn,
    classes_from_json,
    classes_to_json,
    read_classes,
    target_frame,
)
from corral.estimators.saving import PathLike
from corral.models.convolutional import DESIGN, ImageNetwork
from corral.report.contents import Report
from corral.report.page import check_destination
from corral.training.budget import Budget
from corral.training.hardware import choose_device
from corral.training.parallel import count_workers
from corral.tuning.findings import from_score
from corral.tuning.found import describe
from corral.tuning.images import PROXY_BREADTH, ImageProblem, mean_logits, search_images
from corral.tuning.model_report import Subject, model_report
from corral.tuning.study import Study, Trained
from corral.tuning.tables.pooling import Score, score_predictions
from corral.tuning.tables.tasks import Classes
from corral.tuning.traits import to_channels_last

_REPORT_SHARE, _SHORT_REPORT_STEPS = 0.6, 2000  # of the fit's steps; a short fit's may be doubled up to these


@dataclass(frozen=True)
class _Fit:
    """What ``fit`` learns besides the weights, the classes, the recipe and the score, as JSON values."""

    target: str
    shares: list[float]
    breadth: float
    sharpness: float
    steps: int
    work: int
    seed: int
    notes: list[str]
    design: int = 1  # the first models were saved without it


class CorralImageClassifier(ClassifierMixin, CorralEstimator):
    """Classifies images with two convolutional networks, whose regularizers are found from the data.

    With a ``time_limit``, the networks are as broad and train as long as it allows, whatever the ``effort``.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``.
        scores_: By target, the estimated loss on new images, from images that chose no recipe.
        recipes_: The recipe, with its share of 1.
        notes_: What was decided, in plain sentences: which transforms were refused, for one.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits()
        >>> classifier = corral.CorralImageClassifier("fast", random_state=0)
        >>> classifier.fit(digits.images[:100], digits.target[:100]).predict(digits.images[:2]).tolist()
        [0, 1]
    """

    def fit(self, X: Any, y: Any, *, checkpoint: PathLike | None = None) -> Self:
        """Fit the model. After Ctrl-C, it holds the best model so far as the interrupt goes on.

        Args:
            X: An array of images, or a list of paths, PIL images or arrays, of any sizes.
            y: A label for each. Images without one are left out.
            checkpoint: A file of finished trials, from which a fit with the same seed resumes after a kill.
        """
        self._check_parameters()
        budget, seed, images = Budget(self.time_limit), seed_from(self.random_state), as_images(X)
        target, pixels = _read_labels(y, len(images)), PixelFormat.fit(images)
        if target.classes is None or len(target.classes) < 2:
            raise CorralError(f"A classifier needs two or more classes, but y has only {target.classes}.")
        recipe = None if self.recipe is None else Recipe(self.recipe)
        with torch.inference_mode(False), seeded(seed, choose_device(self.device)):
            problem = self._problem(
                pixels.read_all(images, target.present), target, len(target.classes), seed
            )
            with budget.interruptible(), self._progress_bar(1.0) as advance:
                study, trained, breadth = search_images(
                    problem, self.effort, recipe, seed, budget, checkpoint, [self.time_limit], advance
                )
                self._keep(study, trained, breadth, target)
                self._pixels, self.classes_ = pixels, target.classes
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each image."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities ``[images, classes]``. Files are opened a batch at a time."""
        check_is_fitted(self)
        task, batches = Classes(tuple(self._fit.shares)), self._pixels.batches(as_images(X))
        with torch.autocast("cpu", enabled=False):
            logits = [mean_logits(self._networks, self._recipe, _as_tensor(batch)) for batch in batches]
        return task.predict(torch.cat(logits) * self._fit.sharpness)

    def report(self, path: PathLike | None, X: Any, y: Any) -> Report:
        """Measure what each regularizer bought, on the images of the fit. Write the page, given a path."""
        check_is_fitted(self)
        if path is not None:
            check_destination(path)
        fit, images = self._fit, as_images(X)
        target = _read_labels(y, len(images), self.classes_)
        problem = self._problem(
            self._pixels.read_all(images, target.present), target, len(self.classes_), fit.seed
        )
        work = max(_REPORT_SHARE * fit.work, min(2 * fit.work, _SHORT_REPORT_STEPS))
        subject = Subject(
            problem.lab(PROXY_BREADTH), problem.folds, self._recipe, problem.lr, fit.steps, fit.seed, work
        )
        title = f"{problem.material.rows:,} images in {len(self.classes_):,} classes"
        narrower = ["To save time, the comparisons use a narrower network than the model's."]
        report = model_report(
            subject,
            title,
            f"recipe = {self._recipe!r}\ncorral.CorralImageClassifier(recipe=recipe).fit(X, y)",
            fit.notes + narrower * (fit.breadth > PROXY_BREADTH),
            class_names=self.classes_,
            **from_score(self._score),
        )
        if path is not None:
            report.save(path)
        return report

    @property
    def scores_(self) -> dict[str, Score]:
        return {self._fit.target: self._score}

    @property
    def recipes_(self) -> list[tuple[Recipe, float]]:
        return [(self._recipe, 1.0)]

    @property
    def notes_(self) -> list[str]:
        return list(self._fit.notes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _problem(self, pixels: np.ndarray, target: TargetColumn, classes: int, seed: int) -> ImageProblem:
        device, labels = choose_device(self.device), torch.from_numpy(target.values[target.present]).long()
        workers, mapped = count_workers(self.n_jobs, device), isinstance(pixels, np.memmap)
        return ImageProblem.of(_as_tensor(pixels), labels, classes, seed, device, workers, mapped)

    def _keep(self, study: Study, trained: Trained, breadth: float, target: TargetColumn) -> None:
        """Calibrate and score by the network that has not seen the held-out images."""
        networks, recipe = [to_channels_last(each) for each in trained.models()], trained.job.recipe
        held = trained.job.fold.held
        logits = torch.cat([mean_logits(networks[:1], recipe, batch.x) for batch in held]).cpu()
        labels = torch.cat([batch.y for batch in held]).cpu()
        sharpness = fit_sharpness(logits.log_softmax(1), labels, torch.ones(len(labels)))
        task = Classes.fit(target.values, np.ones(len(target.values)), logits.shape[1])
        self._score = score_predictions(
            task, task.predict(logits * sharpness), labels.numpy(), np.ones(len(labels))
        )
        self._networks, self._recipe = [each.cpu().requires_grad_(False) for each in networks], recipe
        steps, notes = trained.outcome.steps[-1], list(describe(study, trained))
        self._fit = _Fit(
            target.name, list(task.shares), breadth, sharpness, steps, study.work, study.seed, notes, DESIGN
        )

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings = {
            "classes": classes_to_json(self.classes_),
            "pixels": asdict(self._pixels),
            "recipe": self._recipe.to_json(),
            "score": asdict(self._score),
            "fit": asdict(self._fit),
            "networks": len(self._networks),
        }
        return settings, torch.nn.ModuleList(self._networks).state_dict()

    def _restore(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.classes_, self._pixels = (
            classes_from_json(settings["classes"]),
            PixelFormat(**settings["pixels"]),
        )
        self._recipe, self._fit = Recipe.from_json(settings["recipe"]), _Fit(**settings["fit"])
        self._score = Score.from_json(settings["score"])
        with seeded(0):  # building a network draws weights
            shape = tensors["0.patches"], len(self.classes_), self._fit.breadth, self._fit.design
            networks = torch.nn.ModuleList(ImageNetwork(*shape) for _ in range(settings["networks"]))
        networks.load_state_dict(tensors)
        self._networks = [to_channels_last(each).eval().requires_grad_(False) for each in networks]


def _read_labels(y: Any, rows: int, known: np.ndarray | None = None) -> TargetColumn:
    frame = target_frame(y, rows)
    if frame.shape[1] != 1:
        raise CorralError(
            f"Each image takes one label, but y has {frame.shape[1]} columns. Pass one of them."
        )
    return read_classes(frame.iloc[:, 0], known)


def _as_tensor(pixels: np.ndarray) -> Tensor:
    return torch.from_numpy(pixels).movedim(-1, 1)
