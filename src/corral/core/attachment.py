"""Calling an objective's updates around each step of a ``torch.optim`` optimizer."""

import traceback
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from corral.core._torch import runs_step_hooks, step_post_hooks
from corral.core.bound import BoundRegularizer
from corral.core.regularizer import Kind
from corral.core.steps import StepSource, TorchSteps
from corral.errors import CorralError, CorralWarning

StepHook = Callable[[StepSource], None]


class Attachment:
    """A pair of step hooks on one optimizer.

    torch runs them again inside a subclass's ``super().step()``, so only the outermost pair acts.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parts: Sequence[BoundRegularizer],
        before: StepHook,
        after: StepHook,
    ) -> None:
        self.optimizer, self.parts, self.before, self.after = optimizer, parts, before, after
        self.steps = TorchSteps(optimizer)
        self._depth = 0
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

    def _inside_step(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(None) if "step" in frame.f_code.co_name)
        return any(frame.f_locals.get("self") is self.optimizer for frame in frames)

    def _on_start(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A step that raised never reached its second hook, so the depth alone cannot be trusted.
        self._depth = self._depth + 1 if self._depth and self._inside_step() else 1
        if self._depth > 1:
            return None
        closure = kwargs.get("closure") or (args[1] if len(args) > 1 else None)
        self.steps.index_parameters()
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
        self._depth -= 1
        if not self._depth and not self._skipped():
            self.after(self.steps)


def unwrap(optimizer: Any) -> list[torch.optim.Optimizer]:
    """The optimizers that take the steps: those inside a wrapper, which may not run hooks itself."""
    if isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        return unwrap(inner)
    wrapped = _held_optimizers(optimizer)
    # ZeRO's inner optimizer holds only this process's share of the parameters.
    if wrapped and _parameters_of(optimizer) <= set().union(*map(_parameters_of, wrapped)):
        return [innermost for each in wrapped for innermost in unwrap(each)]
    if not isinstance(optimizer, torch.optim.Optimizer) or not runs_step_hooks(optimizer):
        raise CorralError(
            f"attach needs a torch.optim.Optimizer that has called Optimizer.__init__, or a wrapper of one, "
            f"but got {type(optimizer).__name__}."
        )
    return [optimizer]


def _held_optimizers(wrapper: Any) -> list[torch.optim.Optimizer]:
    found = []
    for value in getattr(wrapper, "__dict__", {}).values():
        if isinstance(value, dict):
            value = list(value.values())
        items = value if isinstance(value, list | tuple) else [value]
        found += [item for item in items if isinstance(item, torch.optim.Optimizer) and item is not wrapper]
    return found


def _parameters_of(optimizer: Any) -> set[int]:
    return {id(each) for group in getattr(optimizer, "param_groups", ()) for each in group["params"]}


def check_optimizer(
    optimizer: torch.optim.Optimizer, objective: nn.Module, parts: Sequence[BoundRegularizer]
) -> None:
    """Refuse what this optimizer cannot serve, and warn of what would be applied twice."""
    steps = TorchSteps(optimizer)
    if not any(map(steps.group, objective.parameters())):
        raise CorralError("The optimizer holds none of this model's parameters. Build it from this model.")
    for hook in step_post_hooks(optimizer):
        other = getattr(hook, "__self__", None)
        if isinstance(other, Attachment) and _updated(other.parts) & _updated(parts):
            warnings.warn(
                "Another objective already updates these weights at each step of this optimizer, so both "
                "will. If this one replaces it, call remove() on the old one.",
                CorralWarning,
                stacklevel=3,
            )
    for bound in parts:
        groups = [group for site in bound.weight_sites if (group := steps.group(site.parameter))]
        if groups and bound.kind is Kind.UPDATE:
            if bound.part.needs_step_size and not steps.knows_step_size():
                raise steps.unknown_step_size()
            if any(group.get("lr") is None for group in groups):
                raise CorralError(
                    f"{bound.part!r} needs a learning rate, but {type(optimizer).__name__} has lr=None. "
                    f"Give it one, or use a penalty such as corral.L2."
                )
        decays = [group["weight_decay"] for group in groups if group.get("weight_decay")]
        if decays and bound.part.decays:
            warnings.warn(
                f"{bound.part!r} adds to the optimizer's own weight_decay={decays[0]}. "
                f"Build the optimizer with weight_decay=0 to decay once.",
                CorralWarning,
                stacklevel=3,
            )


def adopt(
    optimizer: torch.optim.Optimizer, parameters: Iterable[Tensor], others: Sequence[Attachment]
) -> None:
    """Give the optimizer those of a recipe's own parameters that none holds, in a group without decay."""
    holders = [TorchSteps(optimizer), *(attachment.steps for attachment in others)]
    loose = [each for each in parameters if each.requires_grad and not any(s.group(each) for s in holders)]
    if not loose:
        return
    if "initial_lr" in optimizer.param_groups[0]:
        raise CorralError(
            "The recipe has parameters of its own, which cannot join an optimizer that already has a "
            "scheduler. Attach before building the scheduler, or optimize objective.parameters()."
        )
    optimizer.add_param_group({"params": loose, "weight_decay": 0.0})


def _updated(parts: Sequence[BoundRegularizer]) -> set[int]:
    return {id(site.parameter) for bound in parts if bound.kind is Kind.UPDATE for site in bound.weight_sites}
