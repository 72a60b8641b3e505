"""Keeping sensitive arithmetic out of half precision."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

_HALVES = (torch.float16, torch.bfloat16)


def widen(values: Tensor) -> Tensor:
    """Half precision as float32; anything else as it is."""
    return values.float() if values.dtype in _HALVES else values


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """What autocast casts to on ``device``, or ``None`` where it is off."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if active else None


def full_precision(device: torch.device) -> AbstractContextManager[Any]:
    """Suspend autocast for a block."""
    return torch.autocast(device.type, enabled=False) if autocast_dtype(device) else nullcontext()
