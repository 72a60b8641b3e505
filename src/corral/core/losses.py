"""Data losses over the member axis, with gaps in the targets."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core.members import per_member
from corral.core.trees import Tree, map_tensors, tensors
from corral.errors import CorralError

IGNORED_LABEL = -100


class Target(NamedTuple):
    """Targets with their gaps filled in, and where they were present."""

    values: Tensor
    present: Tensor


class Loss:
    """A data loss. Tensors are ``[K, B, ...]``; a subclass needs only ``score``."""

    def prepare(self, output: Tree, y: Tensor) -> Tree:
        """The prediction that ``score`` reads: work shared by all the targets of one output."""
        return widen(main_tensor(output))

    def read(self, prediction: Tree, y: Tensor) -> Target:
        """Check ``y`` against the prediction and find its gaps."""
        present = ~y.isnan()
        return Target(y.where(present, 0), present)

    def score(self, prediction: Tree, target: Tensor) -> Tensor:
        """One loss for each example, or for each position of each example."""
        raise NotImplementedError

    def score_uniform(self, prediction: Tree, target: Tensor) -> Tensor | None:
        """The expected ``score`` of a uniformly random label; ``None`` where there are no classes."""
        return None


LossSpec: TypeAlias = str | Loss | Callable[..., Tensor]


class SquaredError(Loss):
    """``"mse"``: (output − y)², with no ½. Only NaN is a gap, since −100 is a fair value."""

    def read(self, prediction: Tensor, y: Tensor) -> Target:
        return super().read(prediction, _align(y, prediction, "mse").to(prediction.dtype))

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target, reduction="none")


class BinaryCrossEntropy(Loss):
    """``"binary_cross_entropy"``, on logits: one label or many, hard or soft."""

    def read(self, prediction: Tensor, y: Tensor) -> Target:
        y = _align(y, prediction, "binary_cross_entropy").to(prediction.dtype)
        present = ~y.isnan() & (y != IGNORED_LABEL)
        return Target(y.where(present, 0), present)

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(prediction, target, reduction="none")

    def score_uniform(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.softplus(prediction) - prediction / 2


class CrossEntropy(Loss):
    """``"cross_entropy"``, on logits, for class indices or class probabilities.

    Classes may lie on axis 1, as in torch, or on the last axis, as in sequence models. The shapes
    tell which; where they cannot, pass ``CrossEntropy(class_axis=...)``.
    """

    def __init__(self, class_axis: int | None = None) -> None:
        self.class_axis = class_axis

    def prepare(self, output: Tree, y: Tensor) -> Tensor:
        """Log probabilities, with the classes on the last axis."""
        logits = main_tensor(output)
        if logits.ndim < 3 or logits.shape[2:] == (1,):
            raise CorralError(
                f"cross_entropy needs a logit for each of two or more classes, but the output has shape "
                f"{list(logits.shape[1:])}. For a single logit, use loss='binary_cross_entropy'."
            )
        axis = self._find_axis(logits, y)
        return widen(logits).log_softmax(axis).movedim(axis, -1)

    def read(self, prediction: Tensor, y: Tensor) -> Target:
        if y.is_floating_point() and y.numel() == prediction.numel():
            probabilities = y if prediction.ndim == 3 else y.movedim(self._stacked_axis, -1)
            present = probabilities.sum(-1) > 0  # false for NaN and −100 alike
            return Target(probabilities.where(present[..., None], 0).to(prediction.dtype), present)
        y = _align(y, prediction[..., 0], "cross_entropy")
        present = (y != IGNORED_LABEL) & ~y.isnan() if y.is_floating_point() else y.long() != IGNORED_LABEL
        return Target(y.long().where(present, 0), present)

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return -(prediction * target).sum(-1)
        try:
            return -prediction.gather(-1, target[..., None]).squeeze(-1)
        except RuntimeError as error:
            raise CorralError(
                f"Class labels must run from 0 to {prediction.shape[-1] - 1}, or be −100 for a gap, but they "
                f"run from {int(target.min())} to {int(target.max())}. Renumber them or widen the last layer."
            ) from error

    def score_uniform(self, prediction: Tensor, target: Tensor) -> Tensor:
        return -prediction.mean(-1)

    @property
    def _stacked_axis(self) -> int:
        axis = self.class_axis or -1
        return axis + (axis > 0)

    def _find_axis(self, logits: Tensor, y: Tensor) -> int:
        if logits.ndim > 3 and self.class_axis is None:
            fits = [axis for axis in (2, -1) if _holds_classes(logits, y, axis)]
            if len(fits) != 1:
                raise CorralError(
                    f"cross_entropy cannot tell which axis of the output {list(logits.shape[1:])} holds the "
                    f"classes for targets {list(y.shape[1:])}. Check the shapes, or pass "
                    f"loss=corral.CrossEntropy(class_axis=-1) or class_axis=1."
                )
            self.class_axis = 1 if fits == [2] else -1
        return self._stacked_axis


class CallableLoss(Loss):
    """A user's ``function(output, y)``, which sees one member and gives one loss per example."""

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self.function = function

    def prepare(self, output: Tree, y: Tensor) -> Tree:
        return map_tensors(widen, output)

    def read(self, prediction: Tree, y: Tensor) -> Target:
        if y.is_floating_point():
            return super().read(prediction, y)
        # Padding within an example stays −100, which the function may need in order to skip it.
        present = y.long() != IGNORED_LABEL
        blank = ~present.reshape(*y.shape[:2], -1).any(2)
        return Target(y.masked_fill(per_member(blank, y), 0), present)

    def score(self, prediction: Tree, target: Tensor) -> Tensor:
        losses = torch.stack([self.function(_member(prediction, k), y) for k, y in enumerate(target)])
        if losses.ndim < 2 or losses.shape[1] != target.shape[1]:
            raise CorralError(
                f"A loss must give one value per example, but it gave shape {list(losses.shape[1:])} for "
                f"{target.shape[1]} examples. With torch's losses, pass reduction='none'."
            )
        return losses

    def score_uniform(self, prediction: Tree, target: Tensor) -> Tensor | None:
        logits = main_tensor(prediction)
        if target.is_floating_point() or logits.ndim != target.ndim + 1:
            return None
        classes = logits.shape[-1 if logits.shape[:-1] == target.shape else 2]
        labels = (target.masked_fill(target != IGNORED_LABEL, label) for label in range(classes))
        return torch.stack([self.score(prediction, label) for label in labels]).mean(0)


_NAMED_LOSSES = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "mse": SquaredError,
}


def as_loss(loss: LossSpec) -> Loss:
    """The ``Loss`` that a name or a callable stands for."""
    if isinstance(loss, Loss):
        return loss
    if isinstance(loss, str) and loss in _NAMED_LOSSES:
        return _NAMED_LOSSES[loss]()
    if callable(loss):
        return CallableLoss(loss)
    raise CorralError(f"loss must be one of {list(_NAMED_LOSSES)} or a callable, but got {loss!r}.")


def main_tensor(output: Tree) -> Tensor:
    """The prediction in a model's output: itself, its ``"logits"``, or the first of a tuple."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, Mapping) and len(output) != 1:
        raise CorralError(
            f"One loss needs one output, but the model returned {list(output)}. "
            f"Name the prediction 'logits', or give a dict of losses with these keys."
        )
    return next(tensors(output))


def widen(values: Tensor) -> Tensor:
    """Half precision as float32; anything else as it is."""
    return values.float() if values.dtype in (torch.float16, torch.bfloat16) else values


def _member(tree: Tree, index: int) -> Tree:
    return map_tensors(lambda values: values[index], tree)


def _holds_classes(logits: Tensor, y: Tensor, axis: int) -> bool:
    if y.shape == logits.shape and y.is_floating_point():
        return bool(((y.sum(axis) - 1).abs() < 1e-2).any())
    return logits.select(axis, 0).shape == y.shape


def _align(y: Tensor, like: Tensor, loss: str) -> Tensor:
    """Allow ``[B]`` for ``[B, 1]`` and the reverse, but never broadcast."""
    if y.shape == like.shape:
        return y
    if (*y.shape, 1) == like.shape or y.shape == (*like.shape, 1):
        return y.reshape(like.shape)
    raise CorralError(
        f"{loss} needs targets of shape {list(like.shape[1:])} for this output, but got {list(y.shape[1:])}. "
        f"Reshape the targets or change the last layer."
    )
