"""Calling an objective's updates around each step of a ``torch.optim`` optimizer."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from corral.core.bound import Bound
from corral.core.regularizer import Kind
from corral.core.steps import StepSource, TorchSteps
from corral.errors import CorralError

StepHook = Callable[[StepSource], None]


class Attachment:
    """A pair of step hooks on one optimizer."""

    def __init__(self, optimizer: torch.optim.Optimizer, before: StepHook, after: StepHook) -> None:
        self.optimizer, self.before, self.after = optimizer, before, after
        self.steps = TorchSteps(optimizer)
        self._handles = [
            optimizer.register_step_pre_hook(self._on_start),
            optimizer.register_step_post_hook(self._on_end),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def _skipped(self) -> bool:
        # GradScaler calls a fused optimizer even on overflow, and leaves the skipping to it.
        return bool(getattr(self.optimizer, "found_inf", False))

    def _on_start(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        if self._skipped():
            return None
        if closure is None:
            self.before(self.steps)
            return None
        pending = [self.steps]

        def closure_then_updates() -> Any:
            """The gradient comes first, as it does without a closure."""
            loss = closure()
            if pending:
                self.before(pending.pop())
            return loss

        return args[:1], kwargs | {"closure": closure_then_updates}

    def _on_end(self, *_: Any) -> None:
        if not self._skipped():
            self.after(self.steps)


def unwrap(optimizer: Any) -> torch.optim.Optimizer:
    """The optimizer inside Lightning's and Accelerate's wrappers, which do not run hooks themselves."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise CorralError(f"attach needs a torch.optim.Optimizer, but got {type(optimizer).__name__}.")
    return optimizer


def check_optimizer(optimizer: torch.optim.Optimizer, parts: Sequence[Bound]) -> None:
    """Refuse what this optimizer cannot serve, and warn of decay that would be applied twice."""
    steps = TorchSteps(optimizer)
    for bound in parts:
        groups = [group for site in bound.weight_sites if (group := steps.group(site.parameter))]
        if (
            groups
            and bound.part.kind is Kind.UPDATE
            and bound.part.needs_step_size
            and not steps.knows_step_size()
        ):
            raise steps.unknown_step_size()
        decays = [group["weight_decay"] for group in groups if group.get("weight_decay")]
        if decays and getattr(bound.part, "decays", False):
            warnings.warn(
                f"{bound.part!r} adds to the optimizer's own weight_decay={decays[0]}. "
                f"Build the optimizer with weight_decay=0 to decay once.",
                stacklevel=3,
            )
