"""Choosing the device and the precision."""

import torch

from corral.errors import CorralError


def choose_device(device: str | torch.device) -> torch.device:
    """``"auto"`` is CUDA where there is one, and the CPU elsewhere."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise CorralError(
            f"device must be one that torch can use, but got {device!r}. Try 'auto' or 'cpu'."
        ) from error


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16; emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
