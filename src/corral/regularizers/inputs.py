"""Finding the inputs that a regularizer can perturb."""

from collections.abc import Callable

from torch import Tensor

from corral.core import Regularizer
from corral.core.trees import Tree, features, map_features
from corral.errors import CorralError


def float_inputs(part: Regularizer, x: Tree) -> list[Tensor]:
    """The floating-point inputs. Tokens, codes and masks are not among them."""
    found = [values for values in features(x) if values.is_floating_point()]
    if not found:
        dtypes = [values.dtype for values in features(x)]
        raise CorralError(
            f"{part!r} needs a floating-point input, but got only {dtypes}. "
            f"Convert the inputs or, for tokens, use a regularizer that takes on=nn.Embedding."
        )
    return found


def map_float_inputs(part: Regularizer, function: Callable[[Tensor], Tensor], x: Tree) -> Tree:
    """Apply ``function`` to each of ``float_inputs``."""
    float_inputs(part, x)
    return map_features(lambda values: function(values) if values.is_floating_point() else values, x)


def replace_input(x: Tree, old: Tensor, new: Tensor) -> Tree:
    """``x`` with one of its tensors replaced."""
    return map_features(lambda values: new if values is old else values, x)
