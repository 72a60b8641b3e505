"""The scikit-learn estimator for images."""

import warnings
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.core import Recipe
from corral.data.atomic import PathLike
from corral.data.pixels import as_images
from corral.errors import CorralWarning
from corral.estimators.base import CorralEstimator
from corral.estimators.image_format import ImageModel
from corral.report.contents import Report
from corral.report.page import check_destination
from corral.training.budget import Budget
from corral.validation.estimates import Score


class CorralImageClassifier(ClassifierMixin, CorralEstimator):
    """Classifies images with two convolutional networks, whose regularizers are found from the data.

    With a ``time_limit``, the networks are as wide and train as long as it allows, whatever the ``effort``.

    Attributes:
        classes_: The labels, in the order of ``predict_proba``.
        scores_: By target, the estimated loss on new images, from images that chose no recipe.
        recipes_: The recipe, with its ensemble weight of 1.
        notes_: What was decided, in plain sentences: which transforms were refused, for one.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> digits = load_digits()
        >>> classifier = corral.CorralImageClassifier("fast", random_state=0)
        >>> classifier.fit(digits.images[:100], digits.target[:100]).predict(digits.images[:2]).tolist()
        [0, 1]
    """

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        groups: Any = None,
        times: Any = None,
        embargo: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Fit the model. After Ctrl-C, it holds the best model so far as the interrupt goes on.

        Args:
            X: An array of images, or a list of paths, PIL images or arrays, of any sizes.
            y: A label for each. Images without one are left out.
            groups: One for each image. The images of one group are held out together.
            times: Each image's time, to validate on later images than those trained on.
            embargo: How much time before each validation block is not trained on.
            checkpoint: A file of finished trials, from which a fit with the same seed resumes after a kill.
        """
        from corral.estimators.image_training import train_images

        self._check_parameters()
        budget = Budget(self.time_limit)
        with budget.interruptible():
            self.model_, cautions = train_images(
                self, X, y, budget, checkpoint, groups=groups, times=times, embargo=embargo
            )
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
        batches = self.model_.pixels.batches(as_images(X))
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            return torch.cat(
                [self.model_.predictor(torch.from_numpy(each).movedim(-1, 1)) for each in batches]
            ).numpy()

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
        """Measure what each regularizer bought, on the images of the fit. Write the page, given a path."""
        from corral.estimators.image_training import image_report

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
        return [(self.model_.predictor.recipe, 1.0)]

    @property
    def notes_(self) -> list[str]:
        return list(self.model_.notes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        return tags

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self.model_.export()

    def _restore(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.model_ = ImageModel.restore(settings, tensors)
