"""How a user's model can be run, found by running it on one batch."""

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
from corral.errors import CorralError
from corral.models import Stack
from corral.models.convolutional import to_channels_last
from corral.training.batches import Examples, for_members
from corral.training.hardware import has_bfloat16

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

_SLOW_IN_A_STACK = (*CONVOLUTIONS, nn.MultiheadAttention)
_STACKING_PAYS_BELOW = 6e6  # multiplications in a forward pass; above it, Python is not the main cost
_COPIES_OF_WEIGHTS = 16  # gradients, moments, averages and snapshots


@dataclass(frozen=True)
class ModelProfile:
    """What a runner needs to know of a model.

    Attributes:
        weights: How many are trainable.
        memory: The bytes that training one copy takes.
        stacks: Whether copies train faster as one ``Stack``.
        logit_layer: The name of the layer whose weights scale the logits, so that calibration can be
            folded into it; ``None`` if there is no such layer, or no classes.
        draws_globally: Whether a step draws from torch's default generator, which threads would share.
    """

    weights: int
    memory: int
    stacks: bool
    channels_last: bool
    bfloat16: bool
    logit_layer: str | None
    draws_globally: bool


def profile_model(build: Callable[[], nn.Module], batch: Examples, loss: Any) -> ModelProfile:
    """Errors in the model, the data or the loss surface here, before any training."""
    model = build()
    device = next(model.parameters()).device
    before = RandomState(device)
    saved_bytes, products = _measure_pass(model, batch, loss)
    after = RandomState(device)
    draws = not all(map(torch.equal, *(tensors([each.cpu, each.accelerator]) for each in (before, after))))
    trainable, layers = [each for each in model.parameters() if each.requires_grad], list(model.modules())
    small = products < _STACKING_PAYS_BELOW and not any(isinstance(each, _SLOW_IN_A_STACK) for each in layers)

    def step(candidate: nn.Module, examples: Examples = batch, bfloat16: bool = False) -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            value = Objective(candidate, None, loss)(examples.x, examples.y)
        value.backward()

    return ModelProfile(
        weights=sum(each.numel() for each in trainable),
        memory=2 * saved_bytes + _COPIES_OF_WEIGHTS * sum(each.nbytes for each in trainable),
        stacks=small and _works(lambda: step(Stack([model, model]), for_members(batch, 2))),
        channels_last=any(isinstance(each, nn.Conv2d) for each in layers)
        and _works(lambda: step(to_channels_last(build()))),
        bfloat16=has_bfloat16(device) and not small and _works(lambda: step(model, bfloat16=True)),
        logit_layer=_logit_layer(model.eval(), batch, loss),
        draws_globally=draws,
    )


@torch.no_grad()
def scale_logits(model: nn.Module, layer: str, factor: float) -> None:
    """Multiply the model's logits by ``factor``."""
    for weight in model.get_submodule(layer).parameters():
        weight.mul_(factor)


def has_classes(loss: Any) -> bool:
    """Whether the model gives logits for one task."""
    return isinstance(Criterion(loss).tasks.get(""), CrossEntropy | BinaryCrossEntropy)


def _measure_pass(model: nn.Module, batch: Examples, loss: Any) -> tuple[int, int]:
    """The bytes kept for the backward pass, and the multiplications in linear layers."""
    saved, products = [], []

    def count(layer: Any, inputs: Any, output: Tensor) -> None:
        products.append(output.numel() * layer.in_features)

    def pack(values: Tensor) -> Tensor:
        saved.append(values.nbytes)
        return values.detach()

    hooks = [each.register_forward_hook(count) for each in model.modules() if isinstance(each, nn.Linear)]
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
        if isinstance(layer, (nn.Linear, *CONVOLUTIONS))
    ]
    logits = main_tensor(call(model, batch.x))
    for hook in hooks:
        hook.remove()
    if not called or not all(each.requires_grad for each in model.get_submodule(called[-1]).parameters()):
        return None  # frozen weights may be shared between models
    scale_logits(model, called[-1], 2.0)
    doubled = main_tensor(call(model, batch.x))
    scale_logits(model, called[-1], 0.5)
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
