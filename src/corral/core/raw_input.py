"""Which layers read the raw input, found by following the weights through one real pass.

The order in which layers were defined cannot tell: heads come first, and towers sit side by side.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from corral.core.trees import tensors


class WeightTracer(TorchFunctionMode):
    """While active, marks every tensor that is computed from a weight matrix of ``model``."""

    def __init__(self, model: nn.Module, stacked: bool) -> None:
        super().__init__()
        self._model = model
        self._matrices = {name for name, weight in model.named_parameters() if weight.ndim - stacked > 1}
        self._marked = WeakIdKeyDictionary()

    def is_raw(self, activation: Tensor) -> bool:
        return activation not in self._marked

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(values in self._marked for values in tensors((args, kwargs))):
            for values in tensors(args[0] if func is Tensor.__setitem__ else result):
                self._marked[values] = True
        return result

    def __enter__(self) -> "WeightTracer":
        # Weights are marked only once the model runs, as until then others may be swapped in.
        self._handle = self._model.register_forward_pre_hook(self._mark_weights)
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._handle.remove()
        super().__exit__(*exception)

    def _mark_weights(self, model: nn.Module, args: Any) -> None:
        for name, weight in model.named_parameters():
            if name in self._matrices:
                self._marked[weight] = True
