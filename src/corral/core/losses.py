"""Data losses over the member axis, with gaps in the targets."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.core.members import per_member
from corral.core.precision import widen
from corral.core.trees import Tree, map_tensors, select, tensors
from corral.errors import CorralError

IGNORED_LABEL = -100

_VECTOR_LENGTH = 16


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

    def divergence(self, reference: Tree, prediction: Tree, y: Tree) -> Tensor:
        """How far one prediction is from another: by default, the squared difference."""
        return (reference - prediction).square()

    def shortcut(self, output: Tensor, y: Tensor) -> Tensor | None:
        """One network's mean loss from a single torch call, or ``None``. It must be NaN if ``y`` has gaps
        that it does not skip."""
        return None


LossSpec: TypeAlias = str | Loss | Callable[..., Tensor]


class SquaredError(Loss):
    """``"mse"``: (output − y)², with no ½. Only NaN is a gap, since −100 is a fair value."""

    def read(self, prediction: Tensor, y: Tensor) -> Target:
        return super().read(prediction, _align(y, prediction, "mse").to(prediction.dtype))

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(prediction, target, reduction="none")

    def shortcut(self, output: Tensor, y: Tensor) -> Tensor | None:
        return F.mse_loss(output, y) if y.shape == output.shape and y.dtype == output.dtype else None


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

    def divergence(self, reference: Tensor, prediction: Tensor, y: Tree) -> Tensor:
        return _kl(binary_log_probabilities(reference), binary_log_probabilities(prediction))


def binary_log_probabilities(logits: Tensor) -> Tensor:
    """The log probabilities of 0 and of 1, along a new last axis."""
    return F.logsigmoid(torch.stack([-logits, logits], -1))


class CrossEntropy(Loss):
    """``"cross_entropy"``, on logits, for class indices or class probabilities.

    Classes may lie on axis 1, as in torch, or on the last axis, as in sequence models. The shapes
    tell which; where they cannot, pass ``CrossEntropy(class_axis=...)``.
    """

    def __init__(self, class_axis: int | None = None) -> None:
        if class_axis not in (None, 1, -1):
            raise CorralError(f"class_axis must be 1, -1 or None, but got {class_axis!r}.")
        self.class_axis = class_axis

    def prepare(self, output: Tree, y: Tensor | None) -> Tensor:
        """Log probabilities, with the classes on the last axis."""
        logits = main_tensor(output)
        if logits.ndim < 3 or logits.shape[2:] == (1,):
            raise CorralError(
                f"cross_entropy needs a logit for each of two or more classes, but the output has shape "
                f"{list(logits.shape[1:])}. For a single logit, use loss='binary_cross_entropy'."
            )
        axis = self.find_axis(logits, y)
        if axis == -1 and logits.is_cpu and logits.shape[-1] < _VECTOR_LENGTH <= logits.shape[-2]:
            logits, axis = logits.mT.contiguous(), -2  # torch is slow along an axis shorter than a vector
        return widen(logits).log_softmax(axis).movedim(axis, -1)

    def read(self, prediction: Tensor, y: Tensor) -> Target:
        if y.is_floating_point() and y.numel() == prediction.numel():
            probabilities = y if prediction.ndim == 3 else y.movedim(self._stacked_axis, -1)
            present = probabilities.sum(-1) > 0  # false for NaN and −100 alike
            return Target(probabilities.where(present[..., None], 0).to(prediction.dtype), present)
        y = _align(y, prediction[..., 0], "cross_entropy")
        present = (y != IGNORED_LABEL) & ~y.isnan() if y.is_floating_point() else y.long() != IGNORED_LABEL
        if y.is_floating_point() and y.is_cpu and (y.where(present, 0).frac() != 0).any():
            raise CorralError(
                "cross_entropy needs whole class labels, but got fractions. For soft labels give one "
                "probability for each class; for numbers use loss='mse'."
            )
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
        return prediction.sum(-1) / -prediction.shape[-1]  # unlike mean, its gradient is not a full tensor

    def divergence(self, reference: Tensor, prediction: Tensor, y: Tree) -> Tensor:
        return _kl(reference, prediction)

    def shortcut(self, output: Tensor, y: Tensor) -> Tensor | None:
        last_axis = output.ndim == 2 or self.class_axis == -1
        if not last_axis or y.dtype != torch.int64 or y.shape != output.shape[:-1] or output.shape[-1] < 2:
            return None
        try:
            if output.ndim > 2:
                output, y = output.flatten(0, -2), y.flatten()
            return F.cross_entropy(output, y)
        except IndexError:
            return None

    @property
    def _stacked_axis(self) -> int:
        axis = self.class_axis or -1
        return axis + (axis > 0)

    def find_axis(self, logits: Tensor, y: Tensor | None) -> int:
        """The axis of ``logits`` (``[K, B, ...]``) that holds the classes. The first answer is kept."""
        if logits.ndim > 3 and self.class_axis is None:
            fits = [axis for axis in (2, -1) if y is not None and _holds_classes(logits, y, axis)]
            if len(fits) != 1:
                raise CorralError(
                    f"cross_entropy cannot tell which axis of the output {list(logits.shape[1:])} holds the "
                    f"classes for targets {y if y is None else list(y.shape[1:])}. Check the shapes, or pass "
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

    def read(self, prediction: Tree, y: Tree) -> Target:
        if not isinstance(y, Tensor):  # boxes, or none at all: the function alone knows their gaps
            device = next(tensors(prediction)).device
            return Target(y, torch.ones(_batch_shape(prediction, y), dtype=torch.bool, device=device))
        if y.is_floating_point():
            return super().read(prediction, y)
        # Padding within an example stays −100, which the function may need in order to skip it.
        present = y.long() != IGNORED_LABEL
        blank = ~present.reshape(*y.shape[:2], -1).any(2)
        return Target(y.masked_fill(per_member(blank, y), 0), present)

    def score(self, prediction: Tree, target: Tree) -> Tensor:
        members, examples = _batch_shape(prediction, target)
        losses = torch.stack(
            [self.function(select(prediction, k), select(target, k)) for k in range(members)]
        )
        if losses.ndim < 2 or losses.shape[1] != examples:
            raise CorralError(
                f"A loss must give one value per example, but it gave shape {list(losses.shape[1:])} for "
                f"{examples} examples. With torch's losses, pass reduction='none'."
            )
        return losses

    def score_uniform(self, prediction: Tree, target: Tensor) -> Tensor | None:
        axis = self._class_axis(prediction, target)
        if axis is None:
            return None
        classes = range(main_tensor(prediction).shape[axis])
        labels = (target.masked_fill(target != IGNORED_LABEL, label) for label in classes)
        return torch.stack([self.score(prediction, label) for label in labels]).mean(0)

    def divergence(self, reference: Tree, prediction: Tree, y: Tree) -> Tensor:
        axis, pair = self._class_axis(prediction, y), (main_tensor(reference), main_tensor(prediction))
        if axis is None:
            return super().divergence(*pair, y)
        return _kl(*(logits.log_softmax(axis).movedim(axis, -1) for logits in pair))

    @staticmethod
    def _class_axis(prediction: Tree, y: Tree) -> int | None:
        """Where the output has an axis more than integer targets do, that axis holds class logits."""
        if not isinstance(y, Tensor) or y.is_floating_point():
            return None
        logits = main_tensor(prediction)
        if logits.ndim != y.ndim + 1 or logits.shape[2:] == (1,):
            return None
        return -1 if logits.shape[2:-1] == y.shape[2:] else 2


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


def require_labels(y: Tree) -> None:
    """Refuse targets that are all gaps."""
    targets = list(tensors(y))
    if targets and all((each.isnan() | (each.double() == IGNORED_LABEL)).all() for each in targets):
        raise CorralError(
            f"The data must hold a labelled example, but all its {len(targets[0]):,} targets are gaps. "
            f"Label some, and pass the rest as unlabelled=."
        )


def main_tensor(output: Tree) -> Tensor:
    """The prediction in a model's output: itself, its ``"logits"``, or the first of a tuple."""
    if isinstance(output, Mapping) and "logits" in output:
        return output["logits"]
    if isinstance(output, Mapping) and len(output) != 1:
        raise CorralError(
            f"One loss needs one output, but the model returned {list(output)}. "
            f"Name the prediction 'logits', or give a dict of losses with these keys."
        )
    for values in tensors(output):
        return values
    raise CorralError(f"The model must return a tensor, or a tuple or dict of them, but got {output!r}.")


def _kl(reference: Tensor, prediction: Tensor) -> Tensor:
    """KL between log probabilities. A class that is masked out with −∞ adds nothing."""
    return (reference.exp() * (reference - prediction).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)).sum(-1)


def _batch_shape(prediction: Tree, y: Tree) -> torch.Size:
    return next(tensors((y, prediction))).shape[:2]


def _holds_classes(logits: Tensor, y: Tensor, axis: int) -> bool:
    if y.shape == logits.shape and y.is_floating_point():
        totals = y.sum(axis)
        totals = totals[totals > 0]  # the rest are gaps
        return bool(((totals - 1).abs() < 1e-2).all())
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
