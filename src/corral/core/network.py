"""One face for an ordinary module and a population: values with the member axis in and out."""

import inspect
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from corral.core.members import Population
from corral.core.trees import Tree, map_tensors


class Network:
    """Adds and removes the member axis for an ordinary module; passes a population through."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        plain = getattr(model, "_orig_mod", model)  # what torch.compile wraps
        self.population = plain if isinstance(plain, Population) else None
        self.stacked = self.population is not None
        self.members = plain.size if isinstance(plain, Population) else 1
        self.layers = plain.layers if isinstance(plain, Population) else plain
        self._prefix = next(
            f"{name}." if name else "" for name, m in model.named_modules() if m is self.layers
        )
        self._sole_argument = _sole_argument(self.layers)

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
        args, kwargs = as_arguments(self.without_members(x), self._sole_argument)
        if substitutes:
            named = {self._prefix + name: values for name, values in substitutes.items()}
            return self.with_members(torch.func.functional_call(self.model, named, args, kwargs))
        return self.with_members(self.model(*args, **kwargs))


def call(model: nn.Module, x: Tree) -> Tree:
    """Run ``model`` on a tensor, a tuple or a dict, the way that ``Objective`` does."""
    args, kwargs = as_arguments(x, _sole_argument(model))
    return model(*args, **kwargs)


def as_arguments(x: Tree, sole_argument: str | None) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
    """Spread a tuple or a dict over the arguments, unless ``forward`` takes just one."""
    if isinstance(x, Mapping) and (sole_argument is None or list(x) == [sole_argument]):
        return (), dict(x)
    if isinstance(x, tuple | list) and (sole_argument is None or len(x) == 1):
        return tuple(x), {}
    return (x,), {}


def _sole_argument(model: nn.Module) -> str | None:
    parameters = list(inspect.signature(model.forward).parameters.values())
    if len(parameters) == 1 and parameters[0].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD:
        return parameters[0].name
    return None


def _add_member_axis(values: Tensor) -> Tensor:
    return values.unsqueeze(0)


def _drop_member_axis(values: Tensor) -> Tensor:
    return values.squeeze(0)
