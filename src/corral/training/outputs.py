"""The raw outputs of trained models, a batch at a time."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from corral.core.losses import main_tensor
from corral.core.modes import evaluating
from corral.core.network import call
from corral.core.precision import widen
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError
from corral.training.batches import take

ROWS_AT_ONCE = 1024


@torch.no_grad()
def outputs_of(models: Sequence[nn.Module], x: Tree, batch_size: int = ROWS_AT_ONCE) -> Tensor:
    """``[models, rows, ...]``: raw outputs in eval mode, a batch at a time."""
    first = next(tensors(x), None)
    if first is None or batch_size < 1:
        raise CorralError(
            f"Expected tensors and batch_size >= 1, but got {type(x).__name__} and {batch_size}. "
            f"Convert arrays with torch.as_tensor."
        )
    batches = [take(x, slice(start, start + batch_size)) for start in range(0, len(first) or 1, batch_size)]
    outputs = []
    for model in models:
        device = next(model.parameters(), first).device
        with evaluating(model):
            placed = (map_tensors(lambda values: values.to(device), batch) for batch in batches)  # noqa: B023
            outputs.append(torch.cat([main_output(model, batch) for batch in placed]))
    return stack_outputs(outputs)


def main_output(model: nn.Module, x: Tree) -> Tensor:
    return widen(main_tensor(call(model, x)))


def stack_outputs(outputs: list[Tensor]) -> Tensor:
    if any(output.shape != outputs[0].shape for output in outputs):
        shapes = [list(output.shape) for output in outputs]
        raise CorralError(f"Members must give outputs of one shape, but gave {shapes}. Match their heads.")
    return torch.stack(outputs)
