"""Early stopping (section 7.8)."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import Objective
from corral.errors import CorralError


class EarlyStopping:
    """Keeps the state with the lowest validation loss, and says when to stop.

    With weight averaging, evaluate and call ``update`` inside ``objective.averaged()``, so that
    the weights kept are those that were scored. A population has a best state for each member,
    and stops once every member has run out of patience.

    Args:
        patience: How many evaluations in a row may fail to improve.
        min_delta: How much lower a loss must be to count as an improvement.

    Example:
        >>> stopping = corral.EarlyStopping(nn.Linear(4, 1), patience=2)
        >>> [stopping.update(loss) for loss in (3.0, 1.0, 2.0, 1.5)]
        [False, False, False, True]
        >>> stopping.restore()
        >>> stopping.best_loss, stopping.best_evaluation
        (1.0, 2)
    """

    def __init__(self, model: nn.Module, patience: int = 10, min_delta: float = 0.0) -> None:
        if not isinstance(model, nn.Module):
            raise CorralError(f"EarlyStopping takes the model first, but got {model!r}.")
        if not (patience >= 1 and min_delta >= 0):
            raise CorralError(
                f"Expected patience >= 1 and min_delta >= 0, but got {patience} and {min_delta}."
            )
        self.model = model.model if isinstance(model, Objective) else model
        self.patience, self.min_delta = patience, min_delta
        self.evaluations = 0
        self._losses = torch.tensor(math.inf, dtype=torch.float64)
        self._found_at = torch.tensor(0)
        self._best: dict[str, Tensor] = {}

    @property
    def best_loss(self) -> Any:
        """The lowest loss so far; a list for a population."""
        return self._losses.tolist()

    @property
    def best_evaluation(self) -> Any:
        """Which evaluation gave it, counting from 1; 0 if none was finite."""
        return self._found_at.tolist()

    def update(self, loss: float | Tensor) -> bool:
        """Record a validation loss, and return whether training should stop."""
        losses = torch.as_tensor(loss, dtype=torch.float64).detach().cpu()
        waiting = self.evaluations - self._found_at < self.patience
        self.evaluations += 1
        improved = losses < self._losses - self.min_delta  # never true of NaN
        if losses.numel() > 1:
            improved &= waiting  # a member alone would have stopped
        self._losses = losses.where(improved, self._losses)
        self._found_at = self._found_at.where(~improved, self.evaluations)
        if improved.any():
            self._keep(improved)
        return bool((self.evaluations - self._found_at >= self.patience).all())

    def restore(self) -> None:
        """Load the best weights and buffers into the model."""
        if not self._best:
            raise CorralError(
                f"There is no state to restore: none of the {self.evaluations} validation losses was finite. "
                f"Lower the learning rate, or check the data for NaN."
            )
        self.model.load_state_dict(self.model.state_dict() | self._best)
        torch.clear_autocast_cache()

    def state_dict(self) -> dict[str, Any]:
        best = {name: values.clone() for name, values in self._best.items()}
        return {
            "evaluations": self.evaluations,
            "losses": self._losses,
            "found_at": self._found_at,
            "best": best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations, self._losses, self._found_at = (
            state["evaluations"],
            state["losses"],
            state["found_at"],
        )
        self._best = {name: values.to("cpu", copy=True) for name, values in state["best"].items()}

    def _keep(self, improved: Tensor) -> None:
        for name, values in self.model.state_dict().items():
            if not isinstance(values, Tensor):
                continue
            if name in self._best and not improved.all():
                self._best[name][improved] = values.cpu()[improved]
            else:
                self._best[name] = values.to("cpu", copy=True)
