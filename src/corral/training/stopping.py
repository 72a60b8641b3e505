"""Early stopping (section 7.8)."""

import math
from functools import cache
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from corral.core import Objective
from corral.core.snapshots import load_trainable_state, trainable_state
from corral.errors import CorralError


class EarlyStopping:
    """Keeps the state with the lowest validation loss, and says when to stop.

    With weight averaging, evaluate and call ``update`` inside ``objective.averaged()``, so that
    the weights kept are those that were scored. A population has a best state for each member,
    and stops once every member has run out of patience.

    Frozen weights are not copied. One that you unfreeze later is, before an optimizer first moves it.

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
        self._losses = torch.tensor(math.inf, dtype=torch.float64, device="cpu")
        self._found_at = torch.tensor(0, device="cpu")
        self._best: dict[str, Tensor] = {}
        self._frozen: dict[str, Tensor] = {}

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
        on_cpu = loss.detach().cpu() if isinstance(loss, Tensor) else loss  # MPS has no float64
        losses = torch.as_tensor(on_cpu, dtype=torch.float64, device="cpu")
        waiting = self.evaluations - self._found_at < self.patience
        self.evaluations += 1
        improved = losses < self._losses - self.min_delta  # never true of NaN
        if losses.numel() > 1:
            improved &= waiting  # a member alone would have stopped
        self._losses = losses.where(improved, self._losses)
        self._found_at = self._found_at.where(~improved, self.evaluations)
        if improved.any():
            self._keep(improved)
        self._watch_frozen()
        return bool((self.evaluations - self._found_at >= self.patience).all())

    def restore(self) -> None:
        """Load the best weights and buffers into the model."""
        if not self._found_at.any():
            raise CorralError(
                f"There is no state to restore: none of the {self.evaluations} validation losses was finite. "
                f"Lower the learning rate, or check the data for NaN."
            )
        load_trainable_state(self.model, self._best)

    def state_dict(self) -> dict[str, Any]:
        best = {name: values.clone() for name, values in self._best.items()}
        return {
            "evaluations": self.evaluations,
            "losses": self._losses,
            "found_at": self._found_at,
            "best": best,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evaluations = state["evaluations"]
        self._losses, self._found_at = state["losses"].cpu(), state["found_at"].cpu()
        self._best = {name: values.to("cpu", copy=True) for name, values in state["best"].items()}
        self._watch_frozen()

    def _keep(self, improved: Tensor) -> None:
        if self._best and not improved.all():
            present = self.model.state_dict()
            for name, best in self._best.items():
                best[improved] = present[name].cpu()[improved]
        else:
            self._best = _tensors_of(trainable_state(self.model))

    def _watch_frozen(self) -> None:
        state = _tensors_of(self.model.state_dict(keep_vars=True)) if self._found_at.any() else {}
        self._frozen = {name: weight for name, weight in state.items() if name not in self._best}
        if self._frozen:
            _watchers().add(self)

    def _keep_unfrozen(self) -> None:
        """A weight that has been frozen since the best evaluation still has the value that it had then."""
        for name, weight in self._frozen.items():
            if weight.requires_grad and name not in self._best:
                self._best[name] = weight.detach().to("cpu", copy=True)


@cache
def _watchers() -> WeakSet[EarlyStopping]:
    """Those that look for unfrozen weights before any optimizer's step. A hook on the model would be saved
    with it, and unfreezing often brings a new optimizer."""
    watchers: WeakSet[EarlyStopping] = WeakSet()

    def before_step(*_: Any) -> None:
        for stopping in watchers.copy():
            stopping._keep_unfrozen()

    register_optimizer_step_pre_hook(before_step)
    return watchers


def _tensors_of(state: dict[str, Any]) -> dict[str, Tensor]:
    return {name: values for name, values in state.items() if isinstance(values, Tensor)}
