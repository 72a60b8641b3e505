"""Stepping outside ``torch.compile`` and fused kernels, for what they cannot do."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from threading import Lock
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class SharedSetting:
    """A process-wide setting of torch's. The first thread in applies it and the last out undoes it."""

    def __init__(self, apply: Callable[[], AbstractContextManager[Any]]) -> None:
        self._apply, self._lock, self._users, self._undo = apply, Lock(), 0, ExitStack()

    @property
    def in_force(self) -> bool:
        return self._users > 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._apply())
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._undo.close()


@contextmanager
def _without_cudnn() -> Iterator[None]:
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


_force_eager = SharedSetting(lambda: torch.compiler.set_stance("force_eager"))
_no_cudnn = SharedSetting(_without_cudnn)
plain_attention = SharedSetting(lambda: sdpa_kernel(SDPBackend.MATH))
"""Fused attention has no second derivative."""


def settings_in_force() -> list[SharedSetting]:
    """The settings here that decide which kernels run now."""
    return [setting for setting in (_force_eager, _no_cudnn, plain_attention) if setting.in_force]


def plain_recurrence(model: nn.Module) -> AbstractContextManager[None]:
    """cuDNN's recurrent layers have no second derivative, and no gradient at all in eval mode."""
    return _no_cudnn() if any(isinstance(layer, nn.RNNBase) for layer in model.modules()) else nullcontext()


def uncompiled() -> AbstractContextManager[None]:
    """Run compiled modules eagerly for a block. Nothing is compiled unless dynamo has been imported."""
    return _force_eager() if "torch._dynamo" in sys.modules else nullcontext()
