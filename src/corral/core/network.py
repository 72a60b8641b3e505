"""One interface to an ordinary module and a population: values with the member axis in and out."""

import inspect
from collections.abc import Callable, Mapping
from functools import cached_property

import torch
from torch import Tensor, nn

from corral.core._torch import BatchNorm, without_compile_wrapper
from corral.core.members import Population
from corral.core.sharding import is_sharded, sharded_modules
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError

_NO_SHARDING = "Shard the model with torch.distributed.fsdp.fully_shard (FSDP2) instead."
_UNSUPPORTED = {
    "DistributedDataParallel": "Build the objective on the bare model, and wrap the objective instead.",
    "DataParallel": "Use DistributedDataParallel, around the objective.",
    "ScriptModule": "Pass the module from before torch.jit, or use torch.compile.",
    "FullyShardedDataParallel": _NO_SHARDING,
    "DeepSpeedEngine": _NO_SHARDING,
}


class Network:
    """Adds and removes the member axis for an ordinary module; passes a population through."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        plain = without_compile_wrapper(model)
        self.population = plain if isinstance(plain, Population) else None
        self.stacked = self.population is not None
        self.members = plain.size if isinstance(plain, Population) else 1
        self.layers = plain.layers if isinstance(plain, Population) else plain
        self._prefix = next(
            f"{name}." if name else "" for name, m in model.named_modules() if m is self.layers
        )
        self._sharded_modules = sharded_modules(model)
        self.sharded = bool(self._sharded_modules) or any(map(is_sharded, model.parameters()))
        self.reshard()
        self._sole_argument = _sole_argument(self.layers)
        self._first = next(
            (layer, name) for layer in model.modules() for name, _ in layer.named_parameters(recurse=False)
        )

    @cached_property
    def batch_norms(self) -> list[BatchNorm]:
        return [layer for layer in self.layers.modules() if isinstance(layer, BatchNorm)]

    def first_parameter(self) -> Tensor:
        """A parameter to read the model's device and precision from, found without a search."""
        return getattr(*self._first)

    def first_layer(self) -> nn.Module | None:
        """The first layer to have been defined with a weight matrix."""
        for layer in self.layers.modules():
            if any(weight.ndim - self.stacked > 1 for weight in layer.parameters(recurse=False)):
                return layer
        return None

    def reshard(self) -> None:
        """Drop the gathered weights that FSDP2 keeps after a pass, so that layers hold their shards."""
        for module in self._sharded_modules:
            module.reshard()  # type: ignore[operator]

    def frozen_parameters(self) -> list[Tensor]:
        return [parameter for parameter in self.layers.parameters() if not parameter.requires_grad]

    def spare_buffers(self) -> dict[str, Tensor]:
        """Copies of the buffers, for a pass whose statistics must not be kept."""
        return {name: values.clone() for name, values in self.layers.named_buffers()}

    def spare_statistics(self) -> dict[str, Tensor]:
        """``spare_buffers`` of the batch-norm layers alone."""
        return {
            name: values.clone()
            for path, layer in self.layers.named_modules()
            if isinstance(layer, BatchNorm)
            for name, values in layer.named_buffers(path)
        }

    def with_members(self, tree: Tree) -> Tree:
        return tree if self.stacked else map_tensors(_add_member_axis, tree)

    def without_members(self, tree: Tree) -> Tree:
        return tree if self.stacked else map_tensors(_drop_member_axis, tree)

    def across_members(self, function: Callable[[Tensor], Tensor], activation: Tensor) -> Tensor:
        """Apply ``function``, which expects the member axis, to what a layer's hook sees."""
        if self.population is not None:
            return self.population.across_members(function, activation)
        return function(activation.unsqueeze(0)).squeeze(0)

    def __call__(self, x: Tree, substitutes: Mapping[str, Tensor] | None = None) -> Tree:
        """Run the model on ``x``, with ``substitutes`` in place of the tensors that they name."""
        return self.with_members(self.run(self.without_members(x), substitutes))

    def run(self, x: Tree, substitutes: Mapping[str, Tensor] | None = None) -> Tree:
        """The same, on inputs and outputs as the model itself takes and gives them."""
        args, kwargs = as_arguments(x, self._sole_argument)
        if not substitutes:
            return self.model(*args, **kwargs)
        named = {self._prefix + name: values for name, values in substitutes.items()}
        return torch.func.functional_call(self.model, named, args, kwargs)

    def holding(self, substitutes: Mapping[str, Tensor], function: Callable[[], Tree]) -> Tree:
        """Call ``function``, which runs some of the layers, with ``substitutes`` in place."""
        if not substitutes:
            return function()
        named = {f"layers.{name}": values for name, values in substitutes.items()}
        return torch.func.functional_call(_Holder(self.layers), named, (function,))


class _Holder(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, function: Callable[[], Tree]) -> Tree:
        return function()


def check_model(model: object) -> None:
    """Refuse a model whose layers an objective cannot reach, or cannot yet see."""
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise CorralError(f"The model must be an nn.Module with parameters, but got {model!r}.")
    for layer in model.modules():
        bases = {base.__name__ for base in type(layer).__mro__}
        for name in bases & _UNSUPPORTED.keys():
            raise CorralError(f"An objective needs a plain module, but found a {name}. {_UNSUPPORTED[name]}")
    for name, parameter in model.named_parameters():
        if nn.parameter.is_lazy(parameter):
            raise CorralError(
                f"Weights must have their shapes, but {name} is lazy. Run one batch through the model first."
            )


def call(model: nn.Module, x: Tree) -> Tree:
    """Run ``model`` on a tensor, a tuple or a dict, the way that ``Objective`` does."""
    args, kwargs = as_arguments(x, _sole_argument(model))
    return model(*args, **kwargs)


def as_arguments(x: Tree, sole_argument: str | None) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
    """Spread a tuple or a dict over the arguments, unless ``forward`` takes just one."""
    if isinstance(x, Tensor):
        return (x,), {}
    if isinstance(x, Mapping) and (sole_argument is None or list(x) == [sole_argument]):
        return (), dict(x)
    if isinstance(x, tuple | list) and (sole_argument is None or len(x) == 1):
        return tuple(x), {}
    return (x,), {}


def _sole_argument(model: nn.Module) -> str | None:
    parameters = list(inspect.signature(without_compile_wrapper(model).forward).parameters.values())
    if len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return parameters[0].name
    return None


def _add_member_axis(values: Tensor) -> Tensor:
    return values.unsqueeze(0)


def _drop_member_axis(values: Tensor) -> Tensor:
    return values.squeeze(0)
