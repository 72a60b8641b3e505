"""Finding the inputs that a regularizer can perturb."""

from collections.abc import Callable

from torch import Tensor

from corral.core import Regularizer
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError


def map_float_inputs(part: Regularizer, function: Callable[[Tensor], Tensor], x: Tree) -> Tree:
    """Apply ``function`` to the floating-point inputs; tokens, codes and masks stay as they are."""
    if not any(values.is_floating_point() for values in tensors(x)):
        raise CorralError(
            f"{part!r} needs a floating-point input, but got only {[values.dtype for values in tensors(x)]}. "
            f"Convert the inputs or, for tokens, regularize the embedding with on=nn.Embedding."
        )
    return map_tensors(lambda values: function(values) if values.is_floating_point() else values, x)
