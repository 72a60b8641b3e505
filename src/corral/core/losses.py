"""Data losses over the member axis, with missing values in the targets."""

from collections.abc import Callable
from itertools import chain
from typing import NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from corral.core.checks import DeferredCheck
from corral.core.members import per_member
from corral.core.outputs import main_tensor, own_loss_of
from corral.core.precision import widen
from corral.core.trees import Tree, map_tensors, select, tensors
from corral.errors import CorralError

IGNORED_LABEL = -100

_VECTOR_LENGTH = 16


class Target(NamedTuple):
    """Targets with their missing values filled in, and where they were present."""

    values: Tensor
    present: Tensor


class Loss:
    """A data loss. Tensors are ``[K, B, ...]``; a subclass needs only ``score``."""

    def prepare(self, output: Tree, y: Tensor) -> Tree:
        """The prediction that ``score`` reads: work shared by all the targets of one output."""
        return widen(main_tensor(output, member_axis=True))

    def read(self, prediction: Tree, y: Tensor) -> Target:
        """Check ``y`` against the prediction and find its missing values."""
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

    def check_output(self, output: Tree) -> None:
        """Refuse an output that would train badly in silence. It may read values: it runs once."""

    def shortcut(self, output: Tensor, y: Tensor) -> Tensor | None:
        """One network's mean loss from a single torch call, or ``None``.

        It must be NaN if ``y`` has missing values that it does not skip.
        """
        return None


LossSpec: TypeAlias = str | Loss | Callable[..., Tensor]


class SquaredError(Loss):
    """``"mse"``: (output − y)², with no ½. Only NaN is missing, since −100 is a fair value."""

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
        self._label_check = DeferredCheck()

    def prepare(self, output: Tree, y: Tensor | None) -> Tensor:
        """Log probabilities, with the classes on the last axis."""
        logits = main_tensor(output, member_axis=True)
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
        y = y.where(present, 0)
        labels = y.long()
        if y.is_cpu and not y.is_floating_point():
            return Target(labels, present)  # ``score`` finds one out of range at no cost
        valid = (labels == y) & (labels >= 0) & (labels < prediction.shape[-1])
        if self._label_check.failed(valid):
            raise _bad_labels(y, prediction.shape[-1])
        return Target(labels.where(valid, -1), present)

    def score(self, prediction: Tensor, target: Tensor) -> Tensor:
        if target.is_floating_point():
            return -(prediction * target).sum(-1)
        if not target.is_cpu:
            # An index out of range would end a CUDA process. Until it is reported, it makes the loss NaN.
            picked = prediction.gather(-1, target.clamp_min(0)[..., None]).squeeze(-1)
            return -picked.where(target >= 0, torch.nan)
        try:
            return -prediction.gather(-1, target[..., None]).squeeze(-1)
        except RuntimeError as error:
            raise _bad_labels(target, prediction.shape[-1]) from error

    def check_output(self, output: Tree) -> None:
        values = main_tensor(output, member_axis=True).detach()
        if values.is_meta or values.numel() == 0 or not values.is_floating_point() or values.amin() < 0:
            return
        sums = widen(values).sum(self._stacked_axis)
        tolerance = max(1e-5, 2 * torch.finfo(values.dtype).eps)
        if ((sums - 1).abs() < tolerance).all():
            raise CorralError(
                "cross_entropy needs logits, but the model's outputs are probabilities that sum to 1, on "
                "which it barely learns. Remove the model's last softmax, or make it a LogSoftmax."
            )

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
        return 2 if self.class_axis == 1 else -1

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
        if isinstance(self.function, nn.Module):
            _follow(self.function, next(tensors(output)).device)
        return map_tensors(widen, output)

    def read(self, prediction: Tree, y: Tree) -> Target:
        if not isinstance(y, Tensor):  # boxes, or none at all: only the function knows what is missing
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
        classes = range(main_tensor(prediction, member_axis=True).shape[axis])
        labels = (target.masked_fill(target != IGNORED_LABEL, label) for label in classes)
        return torch.stack([self.score(prediction, label) for label in labels]).mean(0)

    def divergence(self, reference: Tree, prediction: Tree, y: Tree) -> Tensor:
        axis = self._class_axis(prediction, y)
        pair = main_tensor(reference, member_axis=True), main_tensor(prediction, member_axis=True)
        if axis is None:
            return super().divergence(*pair, y)
        return _kl(*(logits.log_softmax(axis).movedim(axis, -1) for logits in pair))

    @staticmethod
    def _class_axis(prediction: Tree, y: Tree) -> int | None:
        """Where the output has an axis more than integer targets do, that axis holds class logits."""
        if not isinstance(y, Tensor) or y.is_floating_point():
            return None
        logits = main_tensor(prediction, member_axis=True)
        if logits.ndim != y.ndim + 1 or logits.shape[2:] == (1,):
            return None
        return -1 if logits.shape[2:-1] == y.shape[2:] else 2


class ModelLoss(CallableLoss):
    """``"model"``: the mean loss that the model itself returns, when its inputs hold the labels."""

    def __init__(self) -> None:
        super().__init__(self._of_member)

    def read(self, prediction: Tree, y: Tree) -> Target:
        if isinstance(y, Tensor) and y.ndim > 1:
            return Target(y, y.float() != IGNORED_LABEL)
        first = next(tensors(prediction))
        return Target(y, torch.ones(len(first), 1, dtype=torch.bool, device=first.device))

    def score(self, prediction: Tree, target: Tree) -> Tensor:
        """The mean in place of each label's own loss, so that batches count by their labels."""
        members = len(next(tensors(prediction)))
        losses = torch.stack([self.function(select(prediction, k)) for k in range(members)])
        present = self.read(prediction, target).present
        return per_member(losses, present).expand_as(present)

    def score_uniform(self, prediction: Tree, target: Tensor) -> None:
        return None

    @staticmethod
    def _of_member(output: Tree) -> Tensor:
        loss = own_loss_of(output)
        if loss is None:
            raise CorralError(
                "loss='model' needs a scalar 'loss' in the model's output, but there is none. Put the labels "
                "in the batch and call objective(batch), or name another loss."
            )
        return loss


_NAMED_LOSSES: dict[str, Callable[[], Loss]] = {
    "cross_entropy": CrossEntropy,
    "binary_cross_entropy": BinaryCrossEntropy,
    "mse": SquaredError,
    "model": ModelLoss,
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
    """Refuse targets that are all missing."""
    targets = list(tensors(y))
    if targets and all((each.isnan() | (each.float() == IGNORED_LABEL)).all() for each in targets):
        raise CorralError(
            f"The data must hold a labelled example, but all its {len(targets[0]):,} targets are missing. "
            f"Label some, and pass the rest as unlabelled=."
        )


def _follow(module: nn.Module, device: torch.device) -> None:
    """Keep a loss module's own tensors, such as class weights, on the model's device."""
    if any(values.device != device for values in chain(module.parameters(), module.buffers())):
        module.to(device)


def _bad_labels(labels: Tensor, classes: int) -> CorralError:
    if labels.is_floating_point() and (labels.frac() != 0).any():
        return CorralError(
            "cross_entropy needs whole class labels, but got fractions. For soft labels give one "
            "probability for each class; for numbers use loss='mse'."
        )
    low, high = labels.min().item(), labels.max().item()
    found = f"they run from {low:.0f} to {high:.0f}"
    if low >= 0 and high < classes:
        found = "a recent batch held another value"
    return CorralError(
        f"Class labels must be whole numbers from 0 to {classes - 1}, or −100 where missing, but {found}. "
        f"Renumber them or widen the last layer."
    )


def _kl(reference: Tensor, prediction: Tensor) -> Tensor:
    """KL between log probabilities. A class that is masked out with −∞ adds nothing."""
    return (reference.exp() * (reference - prediction).nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)).sum(-1)


def _batch_shape(prediction: Tree, y: Tree) -> torch.Size:
    found = list(tensors((y, prediction)))
    return next((values for values in found if values.ndim > 1), found[0]).shape[:2]


def _holds_classes(logits: Tensor, y: Tensor, axis: int) -> bool:
    if y.shape == logits.shape and y.is_floating_point():
        totals = y.sum(axis)
        totals = totals[totals > 0]  # the rest are missing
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
