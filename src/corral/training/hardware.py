"""Choosing the device and the precision."""

import warnings

import torch

from corral.errors import CorralError, CorralWarning

_DEVICE_ERRORS = (RuntimeError, AssertionError, TypeError, ImportError)


def choose_device(device: str | torch.device) -> torch.device:
    """``"auto"`` is CUDA where an operation runs on it, and the CPU elsewhere."""
    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() and _cuda_works() else "cpu")
    try:
        return _run_on(device)
    except _DEVICE_ERRORS as error:
        raise CorralError(
            f"device must be one that torch can use, but got {device!r}. Try 'auto' or 'cpu'."
        ) from error


def _run_on(device: str | torch.device) -> torch.device:
    """Run a kernel, since torch also reports cards that its build has no kernels for."""
    return torch.ones(2, device=device).add(1).device


def _cuda_works() -> bool:
    try:
        _run_on("cuda")
    except _DEVICE_ERRORS as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(
            f"torch sees a GPU but cannot run on it ({reason}), so the CPU is used. Install a build of torch "
            f"that supports this card, or pass device='cpu'.",
            CorralWarning,
            stacklevel=2,
        )
        return False
    return True


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bfloat16; emulating it is far slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities() if device.type == "cpu" else {}
    return any(capabilities.get(feature) for feature in ("avx512_bf16", "amx_bf16"))
