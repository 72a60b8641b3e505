"""What a search needs to know of a model, found by running it on one batch."""

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import Objective
from corral.core.losses import BinaryCrossEntropy, CrossEntropy, main_tensor
from corral.core.network import call
from corral.core.randomness import RandomState
from corral.core.scoring import Criterion
from corral.core.trees import tensors
from corral.data.limits import available_memory
from corral.errors import CorralError
from corral.models import Stack
from corral.training.batches import Examples, for_members
from corral.training.hardware import has_bfloat16

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SLOW_IN_A_STACK = (*_CONVOLUTIONS, nn.MultiheadAttention)
_STACKING_PAYS_BELOW = 6e6  # multiplications in a forward pass; above it, Python is not the main cost
_COPIES_OF_WEIGHTS = 16  # gradients, moments, averages and checkpoints
_MEMORY_SHARE = 0.7


@dataclass(frozen=True)
class Traits:
    """How a model can be run.

    Attributes:
        logit_layer: The name of the layer whose weights scale the logits, so that calibration can be
            folded into it; ``None`` if there is no such layer, or no classes.
        draws_globally: Whether a step draws from torch's default generator, which threads would share.
        at_once: How many copies can train in the memory that is free.
    """

    weights: int
    stacks: bool
    channels_last: bool
    bfloat16: bool
    logit_layer: str | None
    draws_globally: bool
    at_once: int


def find_traits(model: nn.Module, fetch: Callable[[], Examples], loss: Any) -> Traits:
    """Errors in the model, the data or the loss surface here, before any training."""
    device = next(model.parameters()).device
    before = RandomState(device)
    batch = fetch()
    saved_bytes, products = _measure_pass(model, batch, loss)
    after = RandomState(device)
    draws = not all(map(torch.equal, *(tensors([each.cpu, each.accelerator]) for each in (before, after))))
    weights = sum(each.numel() for each in model.parameters())
    needed = 2 * saved_bytes + _COPIES_OF_WEIGHTS * sum(each.nbytes for each in model.parameters())
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()
    layers = list(model.modules())
    small = products < _STACKING_PAYS_BELOW and not any(isinstance(each, _SLOW_IN_A_STACK) for each in layers)

    def step(candidate: nn.Module, examples: Examples = batch, bfloat16: bool = False) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            value = Objective(candidate, None, loss)(examples.x, examples.y)
        value.backward()

    return Traits(
        weights,
        stacks=small and _works(lambda: step(Stack([model, model]), for_members(batch, 2))),
        channels_last=any(isinstance(each, nn.Conv2d) for each in layers)
        and _works(lambda: step(to_channels_last(copy.deepcopy(model)))),
        bfloat16=has_bfloat16(device) and not small and _works(lambda: step(model, bfloat16=True)),
        logit_layer=_logit_layer(model.eval(), batch, loss),
        draws_globally=draws,
        at_once=2**20 if free is None else max(int(_MEMORY_SHARE * free // needed), 1),
    )


def to_channels_last(model: nn.Module) -> nn.Module:
    """The layout in which convolutions and pooling are fastest."""
    return model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


@torch.no_grad()
def sharpen(model: nn.Module, layer: str, factor: float) -> None:
    """Multiply the model's logits by ``factor``."""
    for weight in model.get_submodule(layer).parameters():
        weight.mul_(factor)


def has_classes(loss: Any) -> bool:
    """Whether the model gives logits for one task."""
    return isinstance(Criterion(loss).tasks.get(""), CrossEntropy | BinaryCrossEntropy)


def _measure_pass(model: nn.Module, batch: Examples, loss: Any) -> tuple[int, int]:
    """The bytes kept for the backward pass, and the multiplications in linear layers."""
    saved, products = [], []

    def count(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        products.append(output.numel() * layer.get_parameter("weight").shape[-1])

    def pack(values: Tensor) -> Tensor:
        saved.append(values.nbytes)
        return values.detach()

    hooks = [each.register_forward_hook(count) for each in model.modules() if type(each) is nn.Linear]
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, lambda values: values):
        value = Objective(model, None, loss)(batch.x, batch.y, weight=batch.weight)
    for hook in hooks:
        hook.remove()
    if not value.isfinite():
        raise CorralError(
            f"The loss must be finite before training, but it is {value.item()}. Check the inputs for NaN."
        )
    return sum(saved), sum(products)


@torch.no_grad()
def _logit_layer(model: nn.Module, batch: Examples, loss: Any) -> str | None:
    """The last layer to run, if doubling its weights doubles the output."""
    called: list[str] = []
    if not has_classes(loss):
        return None
    hooks = [
        layer.register_forward_hook(lambda *_, name=name: called.append(name))
        for name, layer in model.named_modules()
        if isinstance(layer, (nn.Linear, *_CONVOLUTIONS))
    ]
    logits = main_tensor(call(model, batch.x))
    for hook in hooks:
        hook.remove()
    if not called:
        return None
    sharpen(model, called[-1], 2.0)
    doubled = main_tensor(call(model, batch.x))
    sharpen(model, called[-1], 0.5)
    return called[-1] if torch.allclose(doubled, 2 * logits, 1e-3, 1e-6) else None


def _works(attempt: Callable[[], None]) -> bool:
    """A faster way to run is optional, so any failure of it only rules it out."""
    try:
        with torch.enable_grad(), warnings.catch_warnings():
            warnings.filterwarnings("error", "There is a performance drop")  # vmap would run it in turn
            attempt()
    except Exception:
        return False
    return True
