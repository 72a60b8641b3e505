"""One trunk, and a head for each task (section 7.7)."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from corral.core.network import call
from corral.errors import CorralError


class MultiTask(nn.Module):
    """Runs ``trunk`` once, and returns a dict with each head's output on the result.

    Train it with a dict of losses and a dict of targets that have the same names.

    Args:
        heads: By task, a module, or the number of outputs of a linear head.
        width: How many features the trunk gives a linear head. By default, as many as its
            last ``nn.Linear`` has.

    Caruana, "Multitask learning", 1997.

    Example:
        >>> model = corral.MultiTask(nn.Sequential(nn.Linear(4, 16), nn.ReLU()), {"kind": 3, "price": 1})
        >>> {task: list(output.shape) for task, output in model(torch.randn(8, 4)).items()}
        {'kind': [8, 3], 'price': [8, 1]}
    """

    def __init__(
        self, trunk: nn.Module, heads: Mapping[str, nn.Module | int], width: int | None = None
    ) -> None:
        super().__init__()
        if not isinstance(trunk, nn.Module) or not isinstance(heads, Mapping) or not heads:
            raise CorralError(
                f"MultiTask takes a module and a dict of heads, but got {type(trunk).__name__} and "
                f"{heads!r}. Write MultiTask(trunk, {{'kind': 3, 'price': 1}})."
            )
        self.trunk, self.heads = trunk, nn.ModuleDict()
        self.width: int | None = None
        for task, head in heads.items():
            if not isinstance(head, nn.Module):
                self.width = width or _last_width(trunk)
                head = _linear_head(task, self.width, head, next(trunk.parameters(), None))
            try:
                self.heads[task] = head
            except (KeyError, TypeError) as error:
                raise CorralError(
                    f"A task's name must be one that torch allows a layer, but {task!r} is not "
                    f"({error.args[0]}). Rename the task."
                ) from error

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        features = call(self.trunk, kwargs) if kwargs and not args else self.trunk(*args, **kwargs)
        if self.width is not None and not (isinstance(features, Tensor) and features.shape[-1] == self.width):
            found = list(features.shape) if isinstance(features, Tensor) else type(features).__name__
            raise CorralError(
                f"Linear heads need a tensor of {self.width} features, but the trunk gave {found}. "
                f"Pass width=, or give each head as a module."
            )
        return {task: head(features) for task, head in self.heads.items()}


def _last_width(trunk: nn.Module) -> int:
    widths = [layer.out_features for layer in trunk.modules() if isinstance(layer, nn.Linear)]
    if not widths:
        raise CorralError("Linear heads need the trunk's width, but it has no nn.Linear. Pass width=.")
    return widths[-1]


def _linear_head(task: str, width: int, outputs: int, like: Tensor | None) -> nn.Module:
    if not isinstance(outputs, int) or outputs < 1:
        raise CorralError(f"A head is a module or a number of outputs, but {task!r} has {outputs!r}.")
    head = nn.Linear(width, outputs)
    return head if like is None else head.to(like)
