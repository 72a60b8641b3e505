"""Forward hooks that hand activations to the pass that is running, and otherwise do nothing."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from corral.core.selectors import ActivationSite, Side

Listener = Callable[[nn.Module, Side, Tensor], Tensor]


class Hooks:
    """One hook for each site. They are installed once, since ``torch.compile`` ignores later ones."""

    def __init__(self, sites: Iterable[ActivationSite]) -> None:
        self.relay = _Relay()
        self._handles = [
            layer.register_forward_pre_hook(self.relay.on_input, with_kwargs=True)
            if side == "input"
            else layer.register_forward_hook(self.relay.on_output)
            for layer, side in dict.fromkeys((site.layer, site.side) for site in sites)
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


class _Relay:
    """All that the model refers to, so that copying or pickling it takes nothing else of ours along."""

    listener: Listener | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {}

    def on_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.listener is None:
            return None
        if args:
            return self._relay(self.listener, layer, "input", args), kwargs
        return args, dict(
            zip(kwargs, self._relay(self.listener, layer, "input", tuple(kwargs.values())), strict=True)
        )

    def on_output(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return None if self.listener is None else self._relay(self.listener, layer, "output", output)

    def _relay(self, listener: Listener, layer: nn.Module, side: Side, value: Any) -> Any:
        if isinstance(value, PackedSequence):
            return value._replace(data=listener(layer, side, value.data))
        if type(value) is tuple:  # recurrent and attention layers put the activation first
            return (self._relay(listener, layer, side, value[0]), *value[1:])
        return listener(layer, side, value) if isinstance(value, Tensor) else value
