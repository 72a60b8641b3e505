"""What a loss term may read and run."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from corral.core.batch import Batch, Labels
from corral.core.bound import BoundRegularizer, member_strengths
from corral.core.checkpointing import Edit
from corral.core.members import member_sum, per_member
from corral.core.modes import in_modes
from corral.core.noise import Noise
from corral.core.precision import autocast_dtype, widen
from corral.core.regularizer import Kind
from corral.core.scoring import Criterion, of_task
from corral.core.selectors import WeightSite
from corral.core.trees import Tree

if TYPE_CHECKING:
    from corral.core.call import Call
    from corral.core.kinds import BatchTransform

_FLOAT16_SCALE = 1024.0
_TINY = torch.finfo(torch.float32).tiny


class View:
    """A read-only view of one training call. Every tensor has the member axis first.

    Attributes:
        batch: The batch after its transforms.
        original: Its inputs before them.
        unlabelled: The inputs passed as ``unlabelled=``, or ``None``.
        output: The model's output on the batch.
        data_loss: ``[K]``, the loss of that output.
        task_losses: Its part for each task; a single task is named ``""``.
        criterion: The losses themselves, in ``criterion.tasks``.
        activations: The term's selected activations, in the order that they were computed.
        state: What the term's ``initial_state`` returned.
    """

    def __init__(self, call: "Call", bound: BoundRegularizer) -> None:
        self._call, self._bound = call, bound
        self._fresh_passes = 0
        self.batch: Batch = call.batch
        self.original: Tree = call.original
        self.unlabelled: Tree = call.unlabelled
        self.output: Tree = call.output
        self.data_loss: Tensor = call.data_loss
        self.task_losses: dict[str, Tensor] = call.task_losses
        self.criterion: Criterion = call.plan.criterion
        self.activations: list[Tensor] = call.activations.get(bound, [])
        self.state: Any = bound.state

    @property
    def weights(self) -> dict[WeightSite, Tensor]:
        """The term's selected weights, without any noise that this call put on them."""
        return self._bound.weights()

    @property
    def is_first_call(self) -> bool:
        """The time for checks that read values, which would stall a device at every step."""
        return self._call.number == 0

    @property
    def has_noise(self) -> bool:
        """Whether the recipe, even at strength 0, transforms activations or weights."""
        return self._call.plan.has_noise

    @cached_property
    def noise(self) -> Noise:
        """The term's own random stream."""
        return self._bound.noise(self._call.number)

    @cached_property
    def batch_norms(self) -> list[nn.Module]:
        """The layers through which one example's output depends on the other examples."""
        return [layer for layer in self._call.plan.network.batch_norms if layer.training]

    def forward(
        self,
        x: Tree = None,
        *,
        weights: Mapping[WeightSite, Tensor] | None = None,
        edit: Edit | None = None,
        fresh: bool = False,
        independent: bool = False,
    ) -> Tree:
        """Run the model again, without touching its batch-norm statistics.

        Args:
            x: Other inputs than the batch's.
            weights: Other values for some of the term's weights.
            edit: A function to apply to each of the term's activations.
            fresh: Draw new dropout masks and weight noise rather than repeat those of the first pass.
            independent: Have batch norm use its running statistics, so that examples do not interact.
        """
        edits = {self._bound: edit} if edit else {}
        number = 0
        if fresh:
            self._fresh_passes += 1
            # Numbered by term, so that its masks do not depend on which other terms are in the recipe.
            number = (self._fresh_passes << 32) + self._bound.stream
        with in_modes(dict.fromkeys(self.batch_norms if independent else (), False)):
            return self._call.extra_pass(self.batch.x if x is None else x, weights or {}, edits, number)

    def trace(self, x: Tree = None, **options: Any) -> tuple[Tree, list[Tensor]]:
        """``forward``, with the term's activations in that pass."""
        seen: list[Tensor] = []

        def keep(values: Tensor) -> Tensor:
            seen.append(values)
            return values.clone()  # the model may overwrite it

        return self.forward(x, edit=keep, **options), seen

    def predict(self, x: Tree, *, weights: Mapping[WeightSite, Tensor] | None = None) -> Tree:
        """The bare model's output in eval mode, without gradients."""
        return self._call.plain_pass(x, weights or {})

    def augment(self, batch: Batch, parts: "Sequence[BatchTransform] | None" = None) -> Batch:
        """Transform another batch with ``parts``, or with those of the recipe's own that need no labels."""
        plan, own = self._call.plan, self._bound
        for bound in plan.parts[Kind.BATCH] if parts is None else ():
            if not bound.part.needs_labels:
                batch = bound.part.transform(
                    batch, bound.strength, bound.noise(self._call.number, own.stream)
                )
        for part in parts or ():
            strength = member_strengths(part, plan.scheduled_at, own.members, own.strength)
            batch = part.transform(batch, strength, self.noise)
        return batch

    def loss(self, output: Tree, labels: Sequence[Labels] | None = None) -> Tensor:
        """``[K]``: the data loss of another output, against the batch's labels by default."""
        return self._call.loss(output, labels or self.batch.labels)

    def divergence(self, reference: Tree, output: Tree, unlabelled: bool = False) -> Tensor:
        """``[K]``: mean KL(reference ‖ output) for classes, or squared distance for numbers.

        Args:
            unlabelled: Take the ``unlabelled_mean``, to which the batch's missing labels do not apply.
        """
        means = []
        for task, loss in self.criterion.tasks.items():
            y = of_task(self.batch.labels[0].y, task, "target")
            first, second = (loss.prepare(self.criterion.output_of(o, task), y) for o in (reference, output))
            values = loss.divergence(first, second, y)
            if unlabelled:
                means.append(self.unlabelled_mean(values))
            else:
                means.append(member_sum(values * _shares(self._call.counts[task], values)))
        return torch.stack(means).sum(0)

    def unlabelled_mean(self, values: Tensor) -> Tensor:
        """``[K]``: the mean over every position but padding, of the unlabelled inputs or else the batch's."""
        x = self.original if self.unlabelled is None else self.unlabelled
        return member_sum(values * _shares(_real_positions(x, values), values))

    def mean(self, values: Tensor) -> Tensor:
        """``[K]``: the sum over each example's ``values``, then the mean over examples.

        Examples count as they do in the data loss, and padded positions not at all.
        """
        shares = self.shares(values)
        units = [axis for axis in range(2, values.ndim) if shares.shape[axis] == 1]
        return member_sum((widen(values).sum(units, keepdim=True) if units else values) * shares)

    def shares(self, like: Tensor, unlabelled: bool = False) -> Tensor:
        """The factors by which ``mean`` multiplies values shaped ``like``, or the unlabelled inputs'."""
        if unlabelled:
            real = _real_positions(self.unlabelled, like)
            rows = like.new_ones(like.shape[:2]) if real is None else real
            return per_member(widen(rows.to(like.dtype)) / like.shape[1], like)
        counts = list(self._call.counts.values())
        examples = torch.stack([count.reshape(*count.shape[:2], -1).amax(2) for count in counts]).amax(0)
        if like.shape[:2] != examples.shape:  # the batch is not this tensor's first axis
            return per_member(1 / (examples != 0).sum(1).clamp_min(1), like)
        shares = per_member(examples / examples.sum(1, keepdim=True).clamp_min(_TINY), like)
        real = _real_positions(self.batch.x, like)
        if real is None and counts[0].ndim == 3 and like.ndim > 3 and counts[0].shape == like.shape[:3]:
            real = counts[0] != 0
        return shares if real is None else shares * per_member(real, like)

    def gradients(
        self, value: Tensor, inputs: Sequence[Tensor], *, create_graph: bool = False, keep: bool = False
    ) -> list[Tensor]:
        """The gradient of each member's ``value`` (``[K]``), leaving every ``.grad`` as it is.

        Under float16 it is scaled up on the way, so as not to underflow. An overflow gives NaN,
        which reaches the loss and makes a ``GradScaler`` skip the step.
        """
        scaled = torch.float16 in (autocast_dtype(value.device), inputs[0].dtype)
        found = torch.autograd.grad(
            value.sum() * _FLOAT16_SCALE if scaled else value.sum(),
            inputs,
            retain_graph=keep or create_graph,
            create_graph=create_graph,
            materialize_grads=True,
        )
        found = tuple(each.to_dense() for each in found)  # an embedding's may be sparse
        if not scaled:
            return list(found)
        return [(each.float() / _FLOAT16_SCALE).where(each.isfinite(), torch.nan) for each in found]

    def data_gradients(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """``gradients`` of the first pass's data loss, whose graph is freed if nothing else needs it."""
        call = self._call
        alone = len(call.terms) == 1 and not call.plan.data_share and not call.perturbed
        return self.gradients(self.data_loss, inputs, keep=not alone)


def _real_positions(x: Tree, like: Tensor) -> Tensor | None:
    """An ``attention_mask`` among the inputs, if it lines up with the first axes of ``like``."""
    mask = x.get("attention_mask") if isinstance(x, Mapping) else None
    return mask != 0 if isinstance(mask, Tensor) and mask.shape == like.shape[:3] else None


def _shares(counts: Tensor | None, values: Tensor) -> Tensor:
    """``counts`` in the shape of ``values``, scaled to sum to one for each member."""
    if counts is None:
        counts = values.new_ones(values.shape[:2])
    if counts.shape != values.shape[: counts.ndim]:
        counts = counts.reshape(*counts.shape[:2], -1).amax(2)
    counts = per_member(counts.to(values.dtype), values).expand_as(values)
    return counts / per_member(member_sum(counts).clamp_min(_TINY), counts)
