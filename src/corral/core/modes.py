"""Switching a model's mode for a while."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import nn


@contextmanager
def in_modes(training: Mapping[nn.Module, bool]) -> Iterator[None]:
    """Set single layers' modes for a block, then give each its own back."""
    before = {layer: layer.training for layer in training}
    try:
        for layer, mode in training.items():
            layer.training = mode
        yield
    finally:
        for layer, mode in before.items():
            layer.training = mode


@contextmanager
def evaluating(model: nn.Module) -> Iterator[nn.Module]:
    """Eval mode for a block. Each layer then gets its own mode back, so a frozen one stays frozen."""
    with in_modes({layer: layer.training for layer in model.modules()}):
        yield model.eval()
