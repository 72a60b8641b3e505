"""Weights that FSDP2 has split among processes. Each function leaves an ordinary tensor as it is."""

import torch
from torch import Tensor, nn


def is_sharded(values: Tensor) -> bool:
    return hasattr(values, "device_mesh")  # a DTensor, whose module is slow to import


def gathered(values: Tensor) -> Tensor:
    """The whole tensor. Every process must ask for it."""
    return values.full_tensor() if is_sharded(values) else values  # type: ignore[attr-defined]


def local_shard(values: Tensor) -> Tensor:
    """A view of the part that this process holds."""
    return values.to_local() if is_sharded(values) else values  # type: ignore[attr-defined]


def overwrite(target: Tensor, whole: Tensor) -> None:
    """Copy into ``target`` this process's part of ``whole``, which all processes have computed alike."""
    if is_sharded(target):
        mesh, placements = target.device_mesh, target.placements  # type: ignore[attr-defined]
        whole = torch.distributed.tensor.distribute_tensor(whole, mesh, placements, src_data_rank=None)
    target.copy_(whole)


def sharded_modules(model: nn.Module) -> list[nn.Module]:
    """The modules to which ``fully_shard`` was applied."""
    return [
        layer
        for layer in model.modules()
        if any(base.__name__ == "FSDPModule" for base in type(layer).__mro__)
    ]
