"""Forward hooks that hand activations to the pass that is running, and otherwise do nothing."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from corral.core._torch import in_backward_pass
from corral.core.selectors import ActivationSite
from corral.errors import CorralError

Listener = Callable[[int, Tensor], Tensor]


class Hooks:
    """One hook for each site, known by its position. Installed once: ``torch.compile`` ignores later ones.

    Args:
        swapped: Layers that run with other weights, watched only to notice a foreign recomputation.
    """

    def __init__(self, sites: Sequence[ActivationSite], swapped: Iterable[tuple[str, nn.Module]]) -> None:
        self.state = HookState()
        self._handles = []
        for index, site in enumerate(sites):
            hook = _Hook(self.state, index, site.name)
            if site.side == "input":
                self._handles.append(site.layer.register_forward_pre_hook(hook.on_input, with_kwargs=True))
            else:
                self._handles.append(site.layer.register_forward_hook(hook.on_output))
        for name, layer in swapped:
            self._handles.append(layer.register_forward_pre_hook(_Hook(self.state, -1, name).on_entry))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


class HookState:
    """All that the model refers to, so that copying or pickling it takes nothing else of ours along.

    Attributes:
        heard: Whether an activation has reached the listener since this was last cleared.
        ran_last: Whether the model's latest forward pass was the objective's.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.heard = self.ran_last = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return HookState, ()


class _Hook:
    def __init__(self, state: HookState, index: int, name: str) -> None:
        self.state, self.index, self.name = state, index, name

    def on_entry(self, layer: nn.Module, args: Any) -> None:
        if self.state.listener is None:
            self._idle()

    def on_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.state.listener is None:
            return self._idle()
        return (self._pass_on(args), kwargs) if args else (args, self._pass_on(kwargs))

    def on_output(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._idle() if self.state.listener is None else self._pass_on(output)

    def _idle(self) -> None:
        """A forward pass inside a backward pass is a recomputation that ``checkpointing`` did not see."""
        if torch.compiler.is_compiling() or not self.state.ran_last:
            return
        if in_backward_pass():
            raise CorralError(
                f"{self.name!r} is being recomputed without its regularizers, so the gradient would be "
                f"wrong. Checkpoint with torch.utils.checkpoint, from before the first compiled call, or use "
                f"on= to choose layers outside the recomputed blocks."
            )
        self.state.ran_last = False

    def _pass_on(self, value: Any) -> Any:
        """Recurrent, attention and Hugging Face layers put the activation first among several values."""
        if isinstance(value, Tensor):
            self.state.heard = True
            return self.state.listener(self.index, value)  # type: ignore[misc]
        if isinstance(value, PackedSequence):
            return value._replace(data=self._pass_on(value.data))
        if isinstance(value, tuple | list) and value:
            items = [self._pass_on(value[0]), *value[1:]]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict) and value:
            first = next(iter(value))
            return type(value)(**{**value, first: self._pass_on(value[first])})
        return value
