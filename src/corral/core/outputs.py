"""Finding the prediction, and the model's own loss, in what a model returns."""

from collections.abc import Mapping

from torch import Tensor

from corral.core.trees import Tree, tensors
from corral.errors import CorralError


def own_loss_of(output: Tree) -> Tensor | None:
    """The scalar loss that one model returned: alone, as ``"loss"``, or first in a tuple."""
    if isinstance(output, Mapping):
        output = output.get("loss")
        output = output.squeeze() if isinstance(output, Tensor) else None
    elif isinstance(output, tuple | list) and output:
        output = output[0]
    return output if isinstance(output, Tensor) and output.ndim == 0 else None


def main_tensor(output: Tree, member_axis: bool = False) -> Tensor:
    """The prediction in a model's output: itself, its ``"logits"``, or its first tensor that is no scalar.

    Args:
        member_axis: The output has the member axis, so a scalar such as the model's own loss is ``[K]``.
    """
    if isinstance(output, Tensor):
        return output
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    output = _without_scalars(output, scalar_axes=int(member_axis))
    if isinstance(output, Mapping) and len(output) != 1:
        raise CorralError(
            f"One loss needs one output, but the model returned {list(output)}. "
            f"Name the prediction 'logits', or give a dict of losses with these keys."
        )
    for values in tensors(output):
        return values
    raise CorralError(f"The model must return a tensor, or a tuple or dict of them, but got {output!r}.")


def _without_scalars(output: Tree, scalar_axes: int) -> Tree:
    def keep(item: Tree) -> bool:
        return item is not None and not (isinstance(item, Tensor) and item.ndim <= scalar_axes)

    if isinstance(output, Mapping):
        return {key: item for key, item in output.items() if key != "loss" and keep(item)} or output
    if isinstance(output, tuple | list):
        return list(filter(keep, output)) or output
    return output
