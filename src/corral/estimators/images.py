"""The scikit-learn estimator for images."""

import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.core import Recipe, Regularizer
from corral.data.atomic import PathLike
from corral.data.pixels import as_images
from corral.errors import CorralError, CorralWarning
from corral.estimators.base import CorralEstimator
from corral.estimators.image_format import ImageModel
from corral.report.contents import Report
from corral.report.page import check_destination
from corral.training.budget import Budget, Effort
from corral.validation.estimates import Score


class CorralImageClassifier(ClassifierMixin, CorralEstimator):
    """Classifies images with linear probes on a pretrained backbone, a convolutional network, or both.

    Validation decides which are kept. With a ``time_limit``, the limit rather than the ``effort`` sets the
    backbone's resolution and the network's size. The other parameters are those of every estimator.

    Args:
        backbone: A name on the Hugging Face hub, a folder that ``save_pretrained`` wrote, or ``"none"``.
            ``"auto"`` takes ``facebook/dinov2-small``, unless the images are tiny, or small and many, or a
            ``recipe`` is given, which is for the built-in network.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``.
        scores_: By target, the estimated loss on new images, from images that chose no recipe.
        recipes_: The recipes of the probes and of the network that were kept, with their ensemble weights.
        notes_: What was decided, in plain sentences: which transforms were refused, for one.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits()
        >>> classifier = corral.CorralImageClassifier("fast", random_state=0)
        >>> classifier.fit(digits.images[:100], digits.target[:100]).predict(digits.images[:2]).tolist()
        [0, 1]
    """

    def __init__(
        self,
        effort: Effort = "default",
        *,
        backbone: PathLike | None = "auto",
        time_limit: float | None = None,
        recipe: Recipe | Regularizer | None = None,
        random_state: int | np.random.RandomState | None = None,
        device: str | torch.device = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            effort,
            time_limit=time_limit,
            recipe=recipe,
            random_state=random_state,
            device=device,
            n_jobs=n_jobs,
            verbose=verbose,
        )
        self.backbone = backbone

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        times: Any = None,
        embargo: Any = None,
        checkpoint: PathLike | None = None,
        announce: Callable[[str], None] | None = None,
    ) -> Self:
        """Fit the model. After Ctrl-C, it holds the best model so far as the interrupt goes on.

        Args:
            X: An array of images, or a list of paths, PIL images or arrays, of any sizes.
            y: A label for each. Images without one are left out.
            groups: One for each image. The images of one group are held out together.
            times: Each image's time, to validate on later images than those trained on.
            embargo: How much time before each validation block is not trained on.
            checkpoint: A file of finished trials, from which a fit with the same seed resumes after a kill.
            announce: Is told what will be downloaded and how long the fit should take. By default, that goes
                to standard error.
        """
        from corral.estimators.image_training import ImageFit

        self._check_parameters()
        budget = Budget(self.time_limit)
        validation = {"groups": groups, "times": times, "embargo": embargo}
        fit = ImageFit.prepare(self, X, y, validation, budget, announce or _to_standard_error)
        with budget.interruptible():
            self.model_, cautions = fit.train(checkpoint)
        for caution in cautions:
            warnings.warn(caution, CorralWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The most probable label of each image."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Probabilities ``[images, classes]``. Files are opened a batch at a time."""
        check_is_fitted(self)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return self.model_.predict(as_images(X)).numpy()

    def report(
        self,
        path: PathLike | None,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        times: Any = None,
        embargo: Any = None,
    ) -> Report:
        """Say what the backbone and each regularizer bought, on the fit's images. A path gets the page."""
        from corral.estimators.image_report import image_report

        check_is_fitted(self)
        if path is not None:
            check_destination(path)
        report = image_report(self, X, y, groups=groups, times=times, embargo=embargo)
        if path is not None:
            report.save(path)
        return report

    @property
    def classes_(self) -> np.ndarray:
        return self.model_.classes

    @property
    def scores_(self) -> dict[str, Score]:
        return {self.model_.target: self.model_.score}

    @property
    def recipes_(self) -> list[tuple[Recipe, float]]:
        return self.model_.recipes

    @property
    def notes_(self) -> list[str]:
        return list(self.model_.notes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.backbone is not None and not (isinstance(self.backbone, str | os.PathLike) and self.backbone):
            raise CorralError(
                f"backbone must be a name, a folder, 'auto' or 'none', but got {self.backbone!r:.60}."
            )

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        settings, tensors = self.model_.export()
        tried = self.model_.backbone
        # A folder's name is saved without its path.
        parameter = self.backbone if self.backbone in ("auto", "none") else tried and tried.name
        return settings | {"backbone_parameter": parameter}, tensors

    def _restore(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.model_ = ImageModel.restore(settings, tensors)
        self.backbone = settings.get("backbone_parameter", "auto")


def _to_standard_error(message: str) -> None:
    print(message, file=sys.stderr)
