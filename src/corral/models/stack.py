"""Any modules of one shape as a population."""

import copy
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import Population
from corral.core._torch import SpectralNorm
from corral.errors import CorralError


class Stack(Population):
    """Stacks the weights of ``modules`` and runs them all in one ``vmap``.

    That pays for dense layers. Convolutions on a CPU are faster in turn, and recurrent layers
    must run in turn: train such members one at a time, which gives the same result.

    Example:
        >>> population = corral.Stack([nn.Linear(4, 2) for _ in range(3)])
        >>> population(torch.randn(3, 8, 4)).shape
        torch.Size([3, 8, 2])
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        super().__init__()
        members = [dict(_named_tensors(module)) for module in modules]
        shapes = [{name: values.shape for name, values in member.items()} for member in members]
        if not shapes or any(shape != shapes[0] for shape in shapes):
            raise CorralError(
                f"Stack needs one or more modules of one shape, but the {len(shapes)} given are not."
            )
        for name, layer in modules[0].named_modules():
            if reason := _why_unstackable(layer):
                raise CorralError(
                    f"torch cannot stack {reason}, such as {name or 'this model'!r}. "
                    f"Train these members one at a time."
                )
        self.size = len(modules)
        self.template = _copy_with(modules[0], lambda name: torch.stack([member[name] for member in members]))

    @property
    def layers(self) -> nn.Module:
        return self.template

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def run_member(state: dict[str, Tensor], args: Any, kwargs: Any) -> Any:
            return torch.func.functional_call(self.template, state, args, kwargs)

        return torch.vmap(run_member, randomness="different")(
            dict(_named_tensors(self.template)), args, kwargs
        )

    def across_members(self, function: Callable[[Tensor], Tensor], activation: Tensor) -> Tensor:
        return _OutsideVmap.apply(activation, function)

    def member(self, index: int) -> nn.Module:
        """A copy of one member, as a module of its own class."""
        state = dict(_named_tensors(self.template))
        return _copy_with(self.template, lambda name: state[name][index].clone())


class _OutsideVmap(torch.autograd.Function):
    """A vmap rule is handed the whole stacked tensor, on which autograd records as usual."""

    @staticmethod
    def forward(activation: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        raise CorralError("An activation that depends on neither inputs nor weights cannot be regularized.")

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """Nothing to save, as only the rule below ever runs."""

    @staticmethod
    def vmap(
        info: Any, axes: Any, activation: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, int]:
        return function(activation.movedim(axes[0], 0)), 0


def _why_unstackable(layer: nn.Module) -> str | None:
    if isinstance(layer, nn.RNNBase):
        return "recurrent layers"
    # torch's pruning and its older norms keep the weight that they compute as a plain attribute.
    stored = [name.rpartition("_")[0] for name, _ in layer.named_parameters(recurse=False)]
    if isinstance(layer, SpectralNorm) or any(isinstance(vars(layer).get(name), Tensor) for name in stored):
        return "layers that are pruned, spectral-normed or under nn.utils.weight_norm"
    return None


def _named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return chain(module.named_parameters(), module.named_buffers())


@torch.no_grad()
def _copy_with(module: nn.Module, values_for: Callable[[str], Tensor]) -> nn.Module:
    """A deep copy with other tensors. Replacing them through the memo keeps ties."""
    memo: dict[int, Any] = {}
    for name, old in _named_tensors(module):
        new = values_for(name)
        memo[id(old)] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
    return copy.deepcopy(module, memo)
