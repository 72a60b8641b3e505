"""Nearest neighbours that ignore small transforms (section 7.14)."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.errors import CorralError
from corral.estimators.arrays import check_not_negative, check_whole, read_labels, read_rows
from corral.estimators.planes import NUMBERS_AT_ONCE, Planes, squared_distances
from corral.regularizers.tangents import IMAGE_TANGENTS, blur_images, image_tangents


class TangentDistanceClassifier(ClassifierMixin, BaseEstimator):
    """Nearest neighbours under d² = min over a, b of ‖x + U·a − x′ − V·b‖² + ridge·(‖a‖² + ‖b‖²).

    The columns of U and V are orthonormal bases of the two inputs' tangents.

    Args:
        n_neighbors: How many vote. A tie goes to the class of the nearer.
        sides: 2 lets both inputs move. 1 moves only the query, which is faster and stores no tangents.
        tangents: Names of ``image_tangents``, or a function from a batch of inputs, as a tensor,
            to their tangents ``[batch, tangents, ...]``.
        image_shape: ``(height, width)`` or ``(channels, height, width)``. By default, the shape that
            the rows of ``X`` have, with channels first or last; flat rows are square images.
        blur: The smoothing, in pixels, before the tangents of an image are taken.
        smooth: The smoothing, in pixels, of the images that are compared.
        ridge: The cost of moving along the tangents, which holds only for short moves.
        candidates: How many of the nearest rows by Euclidean distance are compared. ``None`` is all.
        batch_size: Queries at a time. By default it is chosen to bound working memory.

    Simard et al., "Efficient pattern recognition using a new transformation distance", 1993.

    Example:
        >>> from sklearn.datasets import load_digits
        >>> X, y = load_digits(return_X_y=True)
        >>> corral.TangentDistanceClassifier().fit(X[100:], y[100:]).predict(X[:2]).tolist()
        [0, 1]
    """

    def __init__(
        self,
        n_neighbors: int = 1,
        *,
        sides: int = 2,
        tangents: Sequence[str] | Callable[[Tensor], Tensor] = IMAGE_TANGENTS,
        image_shape: Sequence[int] | None = None,
        blur: float = 0.75,
        smooth: float = 0.5,
        ridge: float = 0.01,
        candidates: int | None = 100,
        batch_size: int | None = None,
    ) -> None:
        self.n_neighbors = n_neighbors
        self.sides = sides
        self.tangents = tangents
        self.image_shape = image_shape
        self.blur = blur
        self.smooth = smooth
        self.ridge = ridge
        self.candidates = candidates
        self.batch_size = batch_size

    def fit(self, X: Any, y: Any) -> Self:
        """Store the rows that have a label, with their tangents."""
        self._check_parameters()
        rows = read_rows(self, X, fitting=True)
        target = read_labels(y, len(rows))
        self.rows_ = np.flatnonzero(target.present)
        if self.n_neighbors > len(self.rows_):
            raise CorralError(
                f"n_neighbors={self.n_neighbors} needs as many labels, but n_samples={len(self.rows_)}."
            )
        self._shape, self._channels_last = self._find_shape(getattr(X, "shape", rows.shape)[1:])
        self.classes_: Any = target.classes
        self._labels = torch.from_numpy(target.values[self.rows_])
        # Centred, so that inner products do not lose the differences to rounding.
        self._centre = torch.from_numpy(rows.mean(0))
        batches = torch.from_numpy(rows[self.rows_]).split(max(NUMBERS_AT_ONCE // 16 // rows.shape[1], 1))
        planes = [self._find_planes(batch, self.sides == 2) for batch in batches]
        self._planes = Planes(*map(torch.cat, zip(*planes, strict=True)))
        return self

    def kneighbors(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """The distances ``[rows, n_neighbors]``, nearest first, and their rows in the ``X`` of ``fit``."""
        distances, places = self._nearest(X)
        return distances.numpy(), self.rows_[places.numpy()]

    def predict_proba(self, X: Any) -> np.ndarray:
        """Each class's share of the votes."""
        _, places = self._nearest(X)
        votes = 1 + 1e-9 * 0.5 ** torch.arange(
            self.n_neighbors, dtype=torch.float64, device="cpu"
        )  # to break ties
        totals = votes.new_zeros(len(places), len(self.classes_))
        return (
            totals.scatter_add_(1, self._labels[places], votes.expand(places.shape)) / votes.sum()
        ).numpy()

    def predict(self, X: Any) -> np.ndarray:
        """The class with the most votes."""
        choices = self.predict_proba(X).argmax(1)
        return self.classes_[choices]

    def _nearest(self, X: Any) -> tuple[Tensor, Tensor]:
        check_is_fitted(self)
        queries, stored = read_rows(self, X, fitting=False), self._planes
        points, squares = stored.vectors[:, 0], stored.own[:, 0]
        count = min(self.candidates or len(points), len(points))
        size = self.batch_size or max(
            NUMBERS_AT_ONCE // max(len(points), 16 * points.shape[1], 64 * count), 1
        )
        found = []
        for start in range(0, len(queries), size):
            planes = self._find_planes(
                torch.tensor(queries[start : start + size], dtype=points.dtype, device="cpu"), True
            )
            near = torch.addmm(squares, planes.vectors[:, 0], points.T, alpha=-2).topk(count, largest=False)[
                1
            ]
            best = squared_distances(planes, stored, near, self.ridge).topk(self.n_neighbors, largest=False)
            found.append((best.values.clamp_min(0).sqrt(), near.gather(1, best.indices)))
        distances, places = map(torch.cat, zip(*found, strict=True))
        return distances, places

    def _find_planes(self, rows: Tensor, with_tangents: bool) -> Planes:
        points, tangents = self._as_inputs(rows), None
        if with_tangents and callable(self.tangents):
            tangents = torch.as_tensor(self.tangents(points), dtype=rows.dtype, device="cpu").detach()
            if tangents.ndim < 3 or len(tangents) != len(rows) or tangents[0, 0].numel() != rows.shape[1]:
                raise CorralError(
                    f"tangents must give [batch, tangents, ...] for inputs {list(points.shape)}, but gave "
                    f"{list(tangents.shape)}."
                )
        elif with_tangents:
            tangents = image_tangents(points, self.tangents, self.blur)  # type: ignore[arg-type]
        points = points - self._as_inputs(self._centre[None])
        if self.smooth and not callable(self.tangents):
            points = blur_images(points, self.smooth)
        return Planes.through(points, tangents)

    def _as_inputs(self, rows: Tensor) -> Tensor:
        inputs = rows.view(len(rows), *self._shape)
        return inputs.movedim(-1, 1) if self._channels_last else inputs

    def _find_shape(self, given: tuple[int, ...]) -> tuple[tuple[int, ...], bool]:
        """The shape of one row, and whether its channels come last."""
        features, shape = self.n_features_in_, tuple(self.image_shape or given)
        if not callable(self.tangents) and len(shape) == 1 and self.image_shape is None:
            shape = (math.isqrt(features),) * 2
        if math.prod(shape) != features or not (callable(self.tangents) or len(shape) in (2, 3)):
            raise CorralError(
                f"Rows of {features} feature(s) are not images of shape {shape}. Pass image_shape=, or for "
                f"other data a function as tangents=."
            )
        if callable(self.tangents):
            return shape, False
        last = self.image_shape is None and len(shape) == 3 and shape[2] <= 4 < shape[0]
        return (1,) * (3 - len(shape)) + shape, last

    def _check_parameters(self) -> None:
        check_whole(self, "n_neighbors")
        for name in ("candidates", "batch_size"):
            check_whole(self, name, optional=True)
        for name in ("blur", "smooth", "ridge"):
            check_not_negative(self, name)
        if self.sides not in (1, 2) or self.n_neighbors > (self.candidates or self.n_neighbors):
            raise CorralError(
                f"Expected sides=1 or 2, and n_neighbors <= candidates, but got sides={self.sides!r}, "
                f"n_neighbors={self.n_neighbors} and candidates={self.candidates}."
            )
