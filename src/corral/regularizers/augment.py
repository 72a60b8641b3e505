"""Any function as an augmentation (section 7.4)."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corral.core import Batch, BatchTransform, Labels, Noise, per_member
from corral.core.precision import full_precision
from corral.core.trees import Tree, map_tensors, select, stack, tensors
from corral.errors import CorralError


@dataclass(frozen=True)
class Augment(BatchTransform):
    """Passes each example through ``function`` with probability p.

    Args:
        function: From a batch of inputs to another, as kornia's augmentations are.
        targets: Call ``function(x, y)``, which returns both, to move boxes or key points too.
        per_example: Call it on each example alone, without the batch axis. That is the default for
            torchvision's transforms, which would draw once for the whole batch.

    Example:
        >>> corral.Augment(1.0, torch.neg).apply(torch.ones(1, 2))
        tensor([[-1., -1.]])
    """

    function: Callable[..., Any] | None = None
    targets: bool = False
    per_example: bool | None = None

    allowed = "[0, 1]"
    rank = 10

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise CorralError(
                f"Augment takes a probability and then a function, but the function is {self.function!r}. "
                f"Write Augment(1.0, function)."
            )
        super().__post_init__()

    @property
    def needs_labels(self) -> bool:
        return self.targets

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        if self.targets and len(batch.labels) != 1:
            raise CorralError(f"{self!r} needs one set of targets, but got {len(batch.labels)}. Pass y.")
        before = (batch.x, batch.labels[0].y) if self.targets else (batch.x,)
        chosen = noise.uniform(next(tensors(batch.x)).shape[:2]) < strength[:, None]
        members = []
        for member in range(len(strength)):
            with noise.as_default(member), full_precision(strength.device):
                members.append(self._call(map_tensors(Tensor.clone, select(before, member))))
        after = stack(members)
        if any(each != 1 for each in self.member_strengths):
            after = self._choose(chosen, before, after)
        return Batch(after[0], (Labels(after[1], batch.labels[0].weight),) if self.targets else batch.labels)

    def _call(self, arguments: tuple[Tree, ...]) -> tuple[Tree, ...]:
        function: Any = self.function
        per_example = self.per_example
        if per_example is None:
            pieces = function.modules() if isinstance(function, torch.nn.Module) else [function]
            per_example = any(type(piece).__module__.startswith("torchvision.") for piece in pieces)

        def call(arguments: tuple[Tree, ...]) -> tuple[Tree, ...]:
            result = function(*arguments)
            if self.targets and not (isinstance(result, tuple | list) and len(result) == 2):
                raise CorralError(f"{self!r} must return (x, y), but it returned {type(result).__name__}.")
            return tuple(result) if self.targets else (result,)

        if not per_example:
            return call(arguments)
        return stack([call(select(arguments, row)) for row in range(len(next(tensors(arguments))))])

    def _choose(self, chosen: Tensor, before: Tree, after: Tree) -> Tree:
        old, new = ([list(values.shape[1:]) for values in tensors(tree)] for tree in (before, after))
        if old != new:
            raise CorralError(
                f"{self!r} changes only some examples, so it must keep their shapes, but it turned {old} "
                f"into {new}. Use strength 1, or resize within the function."
            )
        originals = tensors(before)
        return map_tensors(lambda values: values.where(per_member(chosen, values), next(originals)), after)
