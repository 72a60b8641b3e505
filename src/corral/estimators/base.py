"""What all of Corral's estimators share: parameters, saving and loading."""

from importlib import import_module
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from corral.core import Recipe, Regularizer
from corral.errors import CorralError
from corral.estimators.saving import PathLike, Saved, damaged, read_folder, write_folder
from corral.training.budget import Effort


class CorralEstimator(BaseEstimator):
    """The parameters that every estimator takes.

    Args:
        effort: ``"fast"``, ``"default"`` or ``"high"``: how many networks to train, and how long.
        time_limit: Seconds that ``fit`` may take. Training is shortened to fit.
        recipe: A ``Recipe`` to use in place of the built-in ones.
        random_state: A seed. ``None`` draws a new one, without touching any global generator.
        device: Where to train; ``"auto"`` uses CUDA if there is one.
        n_jobs: How many cores to train on; by default as many as torch uses. It never changes the result.
        verbose: Show a progress bar, if standard error is a terminal.

    Attributes:
        metadata_: Any JSON values of the caller's. They are saved and loaded with the model.
    """

    def __init__(
        self,
        effort: Effort = "default",
        *,
        time_limit: float | None = None,
        recipe: Recipe | Regularizer | None = None,
        random_state: int | np.random.RandomState | None = None,
        device: str | torch.device = "auto",
        n_jobs: int | None = None,
        verbose: bool = False,
    ) -> None:
        self.effort = effort
        self.time_limit = time_limit
        self.recipe = recipe
        self.random_state = random_state
        self.device = device
        self.n_jobs = n_jobs
        self.verbose = verbose

    def save(self, path: PathLike) -> None:
        """Write the fitted model to a folder that ``corral.load`` reads. It holds no training rows."""
        check_is_fitted(self)
        settings, tensors = self._export()
        parameters = {
            "effort": self.effort,
            "time_limit": None if self.time_limit is None else float(self.time_limit),
            "recipe": None if self.recipe is None else Recipe(self.recipe).to_json(),
            "random_state": int(self.random_state) if isinstance(self.random_state, Integral) else None,
        }
        kind = next(cls.__name__ for cls in type(self).__mro__ if cls.__module__.startswith("corral."))
        shared = {"parameters": parameters, "metadata": getattr(self, "metadata_", {})}
        write_folder(path, Saved(kind, shared | settings, tensors))

    def _export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """The fitted state as JSON values and tensors."""
        raise NotImplementedError

    def _restore(self, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        """The inverse of ``_export``."""
        raise NotImplementedError

    def _check_parameters(self) -> None:
        if self.effort not in get_args(Effort):
            raise CorralError(f"effort must be one of {get_args(Effort)}, but got {self.effort!r}.")
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, Real) and 0 < limit < np.inf):
            raise CorralError(f"time_limit must be a number of seconds above 0, or None, but got {limit!r}.")
        if self.n_jobs is not None and not (isinstance(self.n_jobs, Integral) and self.n_jobs):
            raise CorralError(
                f"n_jobs must be a count of cores, -1 for all, or None, but got {self.n_jobs!r}."
            )


def seed_from(random_state: int | np.random.RandomState | None) -> int:
    """A seed for one fit. ``None`` gives a new one, without touching any global generator."""
    if random_state is None:
        return int(np.random.default_rng().integers(2**31))
    if isinstance(random_state, Integral):
        return int(random_state) % 2**63
    return int(check_random_state(random_state).randint(2**31))


def load(path: PathLike) -> Any:
    """The estimator that ``save`` or ``corral fit`` wrote to the folder ``path``."""
    saved = read_folder(path)
    try:
        cls = getattr(import_module("corral.estimators"), saved.kind)
        if not issubclass(cls, CorralEstimator):
            raise TypeError(f"{saved.kind} is no estimator")
        parameters = saved.settings["parameters"]
        estimator = cls(
            **parameters | {"recipe": parameters["recipe"] and Recipe.from_json(parameters["recipe"])}
        )
        estimator._restore(saved.settings, saved.tensors)
        estimator.metadata_ = saved.settings["metadata"]
    except (AttributeError, KeyError, TypeError, RuntimeError) as error:
        raise damaged(path, error) from error
    return estimator
