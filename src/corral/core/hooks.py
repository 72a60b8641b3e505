"""Forward hooks that hand activations to the pass that is running, and otherwise do nothing."""

import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from corral.core.selectors import ActivationSite
from corral.errors import CorralError

Listener = Callable[[int, Tensor], Tensor]


class Hooks:
    """One hook for each site, known by its position. Installed once: ``torch.compile`` ignores later ones.

    Args:
        swapped: Layers that run with other weights, watched only to notice a checkpoint's recompute.
    """

    def __init__(self, sites: Sequence[ActivationSite], swapped: Iterable[tuple[str, nn.Module]]) -> None:
        self.relay = Relay()
        self._handles = []
        for index, site in enumerate(sites):
            tap = _Tap(self.relay, index, site.name)
            if site.side == "input":
                self._handles.append(site.layer.register_forward_pre_hook(tap.on_input, with_kwargs=True))
            else:
                self._handles.append(site.layer.register_forward_hook(tap.on_output))
        for name, layer in swapped:
            self._handles.append(layer.register_forward_pre_hook(_Tap(self.relay, -1, name).on_entry))

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


class Relay:
    """All that the model refers to, so that copying or pickling it takes nothing else of ours along.

    Attributes:
        heard: Whether an activation has reached the listener since this was last cleared.
        ran_last: Whether the model's latest forward pass was the objective's.
        surveying: Whether this is the first pass, which can afford to look for a checkpoint.
    """

    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.heard = self.ran_last = self.surveying = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Relay, ()


def refuse_checkpointing(layer: str) -> CorralError:
    return CorralError(
        f"Gradient checkpointing recomputes {layer!r} after the objective has returned, without its "
        f"regularizers, so the gradient would be wrong. Use on= to choose layers outside the checkpointed "
        f"blocks, or turn checkpointing off."
    )


class _Tap:
    def __init__(self, relay: Relay, index: int, name: str) -> None:
        self.relay, self.index, self.name = relay, index, name

    def on_entry(self, layer: nn.Module, args: Any) -> None:
        if self.relay.listener is None:
            self._idle()
        elif self.relay.surveying:
            self._refuse_checkpoint()

    def on_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.relay.listener is None:
            return self._idle()
        return (self._pass_on(args), kwargs) if args else (args, self._pass_on(kwargs))

    def on_output(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._idle() if self.relay.listener is None else self._pass_on(output)

    def _refuse_checkpoint(self) -> None:
        if any(
            frame.f_globals.get("__name__") == "torch.utils.checkpoint"
            for frame, _ in traceback.walk_stack(None)
        ):
            raise refuse_checkpointing(self.name)

    def _idle(self) -> None:
        """Checkpointing that began after the first pass shows only now, in its recompute."""
        if torch.compiler.is_compiling() or not self.relay.ran_last:
            return
        if torch._C._current_graph_task_id() != -1:  # a forward pass inside a backward pass
            raise refuse_checkpointing(self.name)
        self.relay.ran_last = False

    def _pass_on(self, value: Any) -> Any:
        """Recurrent, attention and Hugging Face layers put the activation first among several values."""
        if isinstance(value, Tensor):
            self.relay.heard = True
            if self.relay.surveying:
                self._refuse_checkpoint()
            return self.relay.listener(self.index, value)  # type: ignore[misc]
        if isinstance(value, PackedSequence):
            return value._replace(data=self._pass_on(value.data))
        if isinstance(value, tuple | list) and value:
            items = [self._pass_on(value[0]), *value[1:]]
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, dict) and value:
            first = next(iter(value))
            return type(value)(**{**value, first: self._pass_on(value[first])})
        return value
