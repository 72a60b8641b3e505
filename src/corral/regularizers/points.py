"""Where a term perturbs or differentiates: the inputs or, for tokens, an embedding's output."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from corral.core import LossTerm, View, member_sum, per_member
from corral.core.precision import widen
from corral.core.selectors import ActivationSite, Selector, select_activations
from corral.core.trees import Tree, tensors
from corral.errors import CorralError
from corral.regularizers.inputs import float_inputs, map_float_inputs


@dataclass(frozen=True)
class AtInputs(LossTerm):
    """A term that works on the floating-point inputs, or on the outputs of the layers in ``on=``."""

    on: Selector = field(default=None, kw_only=True)

    takes_gradients = True

    def activation_sites(self, model: nn.Module) -> list[ActivationSite]:
        return [] if self.on is None else select_activations(model, self.on, "output")

    def points(self, view: View) -> list[Tensor]:
        """The values there, as the first pass used them."""
        if self.on is None:
            return float_inputs(self, view.batch.x)
        examples = next(tensors(view.batch.x)).shape[1]
        if any(values.shape[1] != examples for values in view.activations):
            raise CorralError(
                f"{self!r} needs a value for each of {examples} examples, but its layers gave "
                f"{[list(values.shape[1:]) for values in view.activations]}. Name the token embedding "
                f"alone, without the one for positions."
            )
        return view.activations

    def forward_shifted(self, view: View, shifts: Sequence[Tensor], x: Tree = None, **options: Any) -> Tree:
        """Run the model with ``shifts`` added to the points."""
        remaining = iter(shifts)

        def shift(values: Tensor) -> Tensor:
            return (values + next(remaining)).to(values.dtype)

        x = view.batch.x if x is None else x
        if self.on is not None:
            return view.forward(x, edit=shift, **options)
        return view.forward(map_float_inputs(self, lambda values: shift(values.detach()), x), **options)

    def unlabelled_pass(self, view: View) -> tuple[Tree, list[Tensor]]:
        """``differentiable_pass`` on the unlabelled inputs. The points that it returns hold their values."""
        points: list[Tensor] = []

        def track(values: Tensor) -> Tensor:
            points.append(values if values.requires_grad else values.detach().requires_grad_())
            return points[-1].clone()

        if self.on is not None:
            return view.forward(view.unlabelled, edit=track, fresh=True, independent=True), points
        return view.forward(
            map_float_inputs(self, track, view.unlabelled), fresh=True, independent=True
        ), points

    def differentiable_pass(self, view: View, **options: Any) -> tuple[Tree, list[Tensor]]:
        """An output in which each example depends on its own points only, and those points."""
        if not view.batch_norms:
            return view.output, self.points(view)
        shifts = [torch.zeros_like(values, requires_grad=True) for values in self.points(view)]
        return self.forward_shifted(view, shifts, independent=True, **options), shifts


def unlabelled_fraction(view: View) -> float:
    """The unlabelled inputs' fraction of a mean in which every example counts alike."""
    labelled, unlabelled = (next(tensors(x)).shape[1] for x in (view.batch.x, view.unlabelled))
    return unlabelled / (labelled + unlabelled)


def example_norms(values: Sequence[Tensor]) -> Tensor:
    """``[K, B]``: each example's L2 norm over all of ``values``."""
    squares = [member_sum(widen(each).square().flatten(0, 1)).view(each.shape[:2]) for each in values]
    return torch.stack(squares).sum(0).sqrt()


def unit_directions(values: Sequence[Tensor]) -> list[Tensor]:
    """``values`` scaled so that each example has length 1, or left at zero."""
    # Small gradients would underflow when squared.
    sizes = [widen(each).abs().reshape(*each.shape[:2], -1) for each in values if each.numel()]
    peaks = torch.stack([each.amax(2) for each in sizes]).amax(0)
    scaled = [each / per_member(peaks.clamp_min(1e-37), each) for each in values]
    norms = example_norms(scaled).clamp_min(1e-12)
    return [each / per_member(norms, each) for each in scaled]
