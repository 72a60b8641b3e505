"""The frozen lower part of a pretrained model, and the reuse of its activations."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from corral.core.modes import evaluating
from corral.core.network import call
from corral.core.trees import Tree, map_tensors, tensors
from corral.trials.fingerprints import digest

_MOST_CACHED_BYTES = 2**27


@dataclass(frozen=True)
class FrozenPart:
    """What stays as it was pretrained, by name.

    Attributes:
        layers: The modules that run in eval mode, without dropout or new batch statistics.
        blocks: The lowest blocks, in order, if the output of the last can stand for them all.
    """

    parameters: frozenset[str] = frozenset()
    layers: Sequence[str] = ()
    blocks: Sequence[str] = ()

    def apply(self, model: nn.Module) -> None:
        for name in self.parameters:
            model.get_parameter(name).requires_grad_(False)
        for name in self.layers:
            model.get_submodule(name).training = False


@dataclass
class ActivationCache:
    """The output of a model's frozen blocks for each batch that it has seen, as far as memory allows."""

    outputs: dict[str, Tree] = field(default_factory=dict)
    size: int = 0

    def clear(self) -> None:
        self.outputs.clear()
        self.size = 0

    def attach(self, model: nn.Module, blocks: Sequence[str]) -> None:
        """From now on, ``model`` skips those blocks on a batch that it or another copy has seen."""
        key, device = "", next(model.parameters()).device.type

        def identify(_: nn.Module, args: Any, kwargs: Any) -> None:
            nonlocal key
            modes = torch.is_grad_enabled(), torch.is_autocast_enabled(device)
            key = digest([blocks[-1], modes, *tensors((args, kwargs))])

        def skip_if_cached(block: nn.Module, last: bool) -> None:
            compute = block.forward

            def forward(*args: Any, **kwargs: Any) -> Tree:
                if key in self.outputs:
                    return _copied(self.outputs[key])  # the lower blocks' results are never read
                output = compute(*args, **kwargs)
                if last and self.size < _MOST_CACHED_BYTES:
                    self.outputs[key] = _copied(output)
                    self.size += sum(each.nbytes for each in tensors(output))
                return output

            block.forward = forward

        model.register_forward_pre_hook(identify, with_kwargs=True)
        for name in blocks:
            skip_if_cached(model.get_submodule(name), last=name == blocks[-1])


def _copied(output: Tree) -> Tree:
    """A later layer may work in place. Reentrant checkpointing needs an input that requires a gradient."""
    return map_tensors(lambda each: each.detach().requires_grad_(each.requires_grad).clone(), output)


@torch.no_grad()
def layers_up_to(model: nn.Module, block: str, x: Tree) -> list[str]:
    """The wholly frozen modules that have run when ``block`` ends."""
    finished: list[str] = []
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: finished.append(name))
        for name, layer in model.named_modules()
        if not any(weight.requires_grad for weight in layer.parameters())
    ]
    with evaluating(model):
        call(model, x)
    for hook in hooks:
        hook.remove()
    return list(dict.fromkeys(finished[: finished.index(block) + 1])) if block in finished else []


@torch.no_grad()
def can_skip(model: nn.Module, blocks: Sequence[str], x: Tree) -> bool:
    """Whether the cache changes nothing, which fails if later layers also read the lower blocks."""
    expected = list(tensors(call(model.eval(), x)))
    ActivationCache().attach(model, blocks)
    try:
        call(model, x)
        pairs = zip(tensors(call(model, x)), expected, strict=True)
        return all(torch.equal(cached, computed) for cached, computed in pairs)
    except Exception:  # the cache is optional, so any failure only rules it out
        return False
