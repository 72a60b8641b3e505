"""The kinds of regularizer. Each has one method to write, over the leading member axis.

Every method gets ``strength`` as a tensor ``[K]``; ``per_member`` shapes it to broadcast. A member
whose strength is ``off`` must come out unchanged, with finite gradients.
"""

import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

import torch
from torch import Tensor, nn

from corral.core.batch import Batch, Labels
from corral.core.layout import Layout
from corral.core.noise import Noise
from corral.core.regularizer import Kind, Regularizer
from corral.core.scoring import Score
from corral.core.selectors import (
    ActivationSite,
    Selector,
    WeightSite,
    dense_inputs,
    select_activations,
    select_weights,
)
from corral.core.steps import Step
from corral.core.trees import Tree, select, stack, tensors
from corral.errors import CorralError

if TYPE_CHECKING:
    from corral.core.view import View


@dataclass(frozen=True)
class OnWeights(Regularizer):
    """Adds ``on=``, which selects weights. By default: all but biases and norm gains."""

    on: Selector = field(default=None, kw_only=True)

    def weight_sites(self, model: nn.Module, stacked: bool) -> list[WeightSite]:
        return select_weights(model, self.on, stacked)


@dataclass(frozen=True)
class OnActivations(Regularizer):
    """Adds ``on=``, which selects layers' outputs.

    By default: the input of each linear layer that does not read the raw input. In a transformer it is
    the output of each residual branch but the last attention, and the input of the head's last layer.
    """

    on: Selector = field(default=None, kw_only=True)

    def activation_sites(self, model: nn.Module) -> list[ActivationSite]:
        if self.on is not None:
            return select_activations(model, self.on, "output")
        with_weights = [layer for layer in model.modules() if list(layer.parameters(recurse=False))]
        sites = dense_inputs(model)
        if len(with_weights) < 2 or not sites:
            raise CorralError(
                f"{self!r} acts before each hidden nn.Linear, but the model has none. "
                f"Choose layers with on=, such as on=nn.ReLU."
            )
        return sites

    def traced_sites(self, layout: Layout) -> list[ActivationSite]:
        """The default sites, once the first batch has shown how the layers are connected."""
        return layout.branches + layout.hidden


class BatchTransform(Regularizer):
    """Changes the inputs, and the labels with them, before the model sees them."""

    kind = Kind.BATCH

    @property
    def needs_labels(self) -> bool:
        """Whether it mixes or reads the labels, so that it cannot augment inputs that have none."""
        return False

    def transform(self, batch: Batch, strength: Tensor, noise: Noise) -> Batch:
        """A new batch; the caller's tensors stay as they are."""
        raise NotImplementedError

    def apply(self, x: Tree, y: Tree = None, *, seed: int | None = None) -> Tree:
        """Transform an ordinary batch outside an objective. Returns ``x``, or ``(x, y)`` if given both."""
        if len(self.member_strengths) != 1:
            raise CorralError(f"apply takes one strength, but got {self!r}. For a population use transform.")
        like = next(tensors(x))
        dtype = torch.promote_types(like.dtype, torch.float32)
        strength = torch.tensor(self.strengths_at(0), dtype=dtype, device=like.device)
        batch = Batch(stack([x]), () if y is None else (Labels(stack([y])),))
        batch = self.transform(batch, strength, Noise(like.device, None if seed is None else [seed]))
        if len(batch.labels) > 1:
            raise CorralError(f"{self!r} mixes losses rather than targets. Leave y out, or use an Objective.")
        return select(batch.x if y is None else (batch.x, batch.labels[0].y), 0)


class WeightTransform(OnWeights):
    """Runs the model at other weights, while gradients reach the real ones."""

    kind = Kind.WEIGHTS
    swaps_weights = True

    def perturb(self, weight: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        """The weight to run with, as a differentiable function of ``weight``."""
        raise NotImplementedError


class ActivationTransform(OnActivations):
    """Changes values on their way through the model."""

    kind = Kind.ACTIVATIONS

    def apply(self, activation: Tensor, strength: Tensor, noise: Noise) -> Tensor:
        """A new activation ``[K, B, ...]``."""
        raise NotImplementedError


class TargetTransform(Regularizer):
    """Changes how far the labels are trusted."""

    kind = Kind.TARGETS

    def rescore(self, score: Score, strength: Tensor, noise: Noise) -> Score | None:
        """The new score, or ``None`` for a task that it does not apply to."""
        raise NotImplementedError


class LossTerm(Regularizer):
    """Adds to the loss. Mix in ``OnWeights`` or ``OnActivations`` to find those in the view.

    Attributes:
        takes_gradients: It calls autograd, so it cannot run under ``no_grad``.
        differentiates: It takes gradients of the first pass at its activations or, if it selects
            none, at the inputs.
        second_order: Its value is made of gradients, so every pass needs second derivatives.
        eager: It cannot use compiled passes, whose masks and rounding differ from pass to pass.
        reads_graph: It needs the first pass's graph, even when it replaces the whole data loss.
    """

    kind = Kind.LOSS_TERM
    takes_gradients: ClassVar[bool] = False
    differentiates: ClassVar[bool] = False
    second_order: ClassVar[bool] = False
    eager: ClassVar[bool] = False
    reads_graph: ClassVar[bool] = True

    def term(self, view: "View", strength: Tensor) -> Tensor:
        """``[K]``: what to add to each member's loss."""
        raise NotImplementedError

    @property
    def replaces(self) -> float:
        """The share of the data loss that the term stands in for, as an adversarial loss does."""
        return 0.0

    @property
    def differentiates_inputs(self) -> bool:
        """Whether the first pass must track gradients from its floating-point inputs."""
        return self.differentiates and getattr(self, "on", None) is None

    def advance(self, state: nn.Module, weights: dict[WeightSite, Tensor], strength: Tensor) -> None:
        """Move the term's state on after an optimizer step."""


class Update(OnWeights):
    """Changes weights at each optimizer step, outside the gradient.

    Attributes:
        before_step: Act on the weights at which the gradient was taken, as AdamW's decay does.
        needs_step_size: Read ``step.size``, which not every optimizer can give.
        elementwise: Change each entry by its own value and ``step.rate`` alone, so that the shards of a
            weight need not be gathered.
    """

    kind = Kind.UPDATE
    before_step: ClassVar[bool] = False
    needs_step_size: ClassVar[bool] = False
    elementwise: ClassVar[bool] = False

    def update(self, weight: Tensor, strength: Tensor, step: Step) -> Tensor:
        """The new weight, which may be ``weight`` changed in place."""
        raise NotImplementedError


class Projection(OnWeights):
    """Moves weights back within a bound after each optimizer step."""

    kind = Kind.PROJECTION
    off = math.inf
    allowed = "(0, inf]"

    def project(self, weight: Tensor, strength: Tensor, site: WeightSite) -> Tensor:
        """The nearest allowed weight, which may be ``weight`` changed in place."""
        raise NotImplementedError


@dataclass(frozen=True)
class Average(Regularizer):
    """Keeps a running mean of the model, which ``objective.averaged()`` swaps in.

    Args:
        buffers: ``"average"`` batch norm's statistics too, or use the ``"live"`` model's.
    """

    buffers: Literal["average", "live"] = field(default="average", kw_only=True)

    kind = Kind.AVERAGE

    def check(self) -> None:
        self.require_choice("buffers", ("average", "live"))

    def share(self, strength: Tensor, steps: int | Tensor) -> Tensor:
        """``[K]``: the newest weights' share of the mean, once ``steps`` steps are done."""
        raise NotImplementedError
