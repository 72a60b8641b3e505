"""How deep each parameter lies, and learning rates that fall towards the input (section 7.9)."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from corral.core.layout import rehearsing
from corral.core.network import call
from corral.core.selectors import dense_layers
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError


def parameter_depths(model: nn.Module, x: Tree = None) -> dict[str, int]:
    """The depth of each parameter, frozen or not, under the names of ``model.named_parameters()``.

    What lies below the first block has depth 0, the L blocks have 1 to L, and what lies above the last has
    L + 1. Blocks are the repeated members of a ``ModuleList`` or ``Sequential``. In a model without any,
    each layer counts as one. An adapter has its layer's depth, and a tied weight that of its first use.

    Args:
        x: A batch of inputs, on which the model is run once to find the order of its layers. Without it,
            they are taken to run in the order in which they were defined, embeddings first.

    Example:
        >>> corral.parameter_depths(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)))
        {'0.weight': 0, '0.bias': 0, '2.weight': 1, '2.bias': 1}
    """
    blocks = list(repeated_blocks(model)) or _layers(model)
    block_of = {id(weight): block for block in reversed(blocks) for weight in block.parameters()}
    ordered = _in_order_of_definition(model, block_of) if x is None else _in_order_of_use(model, x)
    reached: dict[nn.Module, int] = {}
    depths: dict[int, int] = {}
    for weight in ordered:
        if block := block_of.get(id(weight)):
            depths[id(weight)] = reached.setdefault(block, len(reached) + 1)
        elif not reached:
            depths[id(weight)] = 0
        elif weight.ndim > 1 or len(reached) == len(blocks):
            depths[id(weight)] = len(reached) + 1
        else:  # a norm between blocks finishes the one below it
            depths[id(weight)] = len(reached)
    lowest = min(depths.values(), default=0)
    return {name: depths[id(weight)] - lowest for name, weight in model.named_parameters()}


def layerwise_groups(model: nn.Module, lr: float, decay: float, x: Tree = None) -> list[dict[str, Any]]:
    """An optimizer's parameter groups, in which each depth learns at ``decay`` times the rate of the next.

    The top has the rate ``lr``. Frozen parameters are left out, and the lowest group comes first.

    Args:
        decay: Usually 0.65 to 0.95. At 1 every layer has the rate ``lr``.
        x: As for ``parameter_depths``.

    Clark et al., "ELECTRA: pre-training text encoders as discriminators rather than generators", 2020.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))
        >>> optimizer = torch.optim.AdamW(corral.layerwise_groups(model, lr=0.01, decay=0.5))
        >>> [group["lr"] for group in optimizer.param_groups]
        [0.005, 0.01]
    """
    if not (lr > 0 and 0 < decay <= 1):
        raise CorralError(f"Expected lr > 0 and 0 < decay <= 1, but got lr={lr} and decay={decay}.")
    depths = parameter_depths(model, x)
    groups: dict[int, list[Tensor]] = {}
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            groups.setdefault(depths[name], []).append(weight)
    top = max(depths.values(), default=0)
    return [{"params": groups[depth], "lr": lr * decay ** (top - depth)} for depth in sorted(groups)]


def repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost repeated modules, or the ones within them where they are stages, as in a ResNet."""
    members = _repeated_members(module)
    for child in module.children():
        if child in members and not any(map(_is_uniform_list, [child, *child.children()])):
            yield child
        else:
            yield from repeated_blocks(child)


def _repeated_members(module: nn.Module) -> list[nn.Module]:
    """The members of a list that hold several layers."""
    if not isinstance(module, nn.ModuleList | nn.Sequential):
        return []
    members = [member for member in module if len(_layers(member)) > 1]
    if isinstance(module, nn.ModuleList):
        return members
    # A Sequential may as well hold a backbone and a head, which are no blocks.
    classes = Counter(map(type, members))
    is_one_stage = len(module) == 1 and not any(map(_repeated_members, module[0].modules()))
    return [member for member in members if classes[type(member)] > 1 or is_one_stage]


def _is_uniform_list(module: nn.Module) -> bool:
    return len(set(map(type, _repeated_members(module)))) == 1


def _layers(module: nn.Module) -> list[nn.Module]:
    """The innermost modules with a weight matrix. A layer and its adapter count as one."""
    dense = dense_layers(module)
    covered = {inner for layer in dense for inner in layer.modules()}
    return [
        layer
        for layer in module.modules()
        if layer in dense or (layer not in covered and _holds_a_matrix_alone(layer))
    ]


def _holds_a_matrix_alone(layer: nn.Module) -> bool:
    own = list(layer.parameters(recurse=False))
    return any(weight.ndim > 1 for weight in own) and len(own) == len(list(layer.parameters()))


def _in_order_of_definition(model: nn.Module, block_of: dict[int, nn.Module]) -> list[Tensor]:
    embeddings = {id(layer.weight) for layer in model.modules() if isinstance(layer, nn.Embedding)}
    first = {key for key in embeddings if isinstance(block_of.get(key), nn.Embedding | None)}
    return sorted(model.parameters(), key=lambda weight: id(weight) not in first)


def _in_order_of_use(model: nn.Module, x: Tree) -> list[Tensor]:
    """Parameters that the pass never reads come last."""
    with rehearsing(model), _FirstUses() as uses:
        call(model, map_tensors(Tensor.clone, x))
    return sorted(model.parameters(), key=lambda weight: uses.order.get(id(weight), len(uses.order)))


class _FirstUses(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.order: dict[int, int] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor | tuple):  # reading a weight's dtype or device is no use of it
            for values in tensors((args, kwargs)):
                if isinstance(values, nn.Parameter):
                    self.order.setdefault(id(values), len(self.order))
        return result
