"""Penalties on how the output changes with the input (section 7.14).

Under batch norm they take a pass of their own with the running statistics, since in training mode
one example's Jacobian would include the others.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from corral.core import CrossEntropy, Noise, View, member_sum, per_member
from corral.core._torch import ran_in_training_mode
from corral.core.losses import BinaryCrossEntropy
from corral.core.precision import widen
from corral.core.trees import Tree
from corral.errors import CorralError
from corral.regularizers.points import AtInputs, unlabelled_fraction
from corral.regularizers.prediction import as_prediction
from corral.regularizers.tangents import IMAGE_TANGENTS, image_tangents, transform_tangents

_FUSED = re.compile("norm|rnn|lstm|gru", re.IGNORECASE)


@dataclass(frozen=True)
class SecondOrder(AtInputs):
    """A term made of gradients at the points."""

    differentiates = True
    second_order = True


@dataclass(frozen=True)
class TangentProp(SecondOrder):
    """Adds α·Σⱼ‖J(x)·vⱼ‖², where J is the Jacobian of the model's raw output and vⱼ are tangents.

    Inputs passed as ``unlabelled=`` count too, each as much as a labelled one.

    Args:
        tangents: Names of ``image_tangents``, all seven by default; a tensor ``[J, ...]`` of
            directions that all examples share; or a function from a batch to its ``[B, J, ...]``.
            ``"given"`` reads them from the second floating-point input, which the model may ignore.
        transform: Instead, a differentiable ``transform(x, t)`` that is the identity at t = 0,
            or a tuple of them.
        probes: With more tangents than this, use as many random combinations, which is unbiased.
        of: ``"probabilities"`` takes J of the class probabilities. That is large only near a decision
            boundary, so on unlabelled inputs it moves the boundary away from them.
        on: The tangents are those of this layer's output, as in ``on=nn.Embedding``. By default they
            are those of the first floating-point input.

    Simard et al., "Tangent prop", 1992.
    """

    tangents: Sequence[str] | Tensor | Callable[[Tensor], Tensor] = IMAGE_TANGENTS
    transform: Callable[[Tensor, Tensor], Tensor] | Sequence[Callable[[Tensor, Tensor], Tensor]] | None = None
    probes: int = 10
    of: Literal["output", "probabilities"] = "output"

    rank = 80
    reads_unlabelled = True

    def check(self) -> None:
        self.require_within("probes", "[1, inf)", whole=True)
        self.require_choice("of", ("output", "probabilities"))
        named = isinstance(self.tangents, tuple) and bool(self.tangents)
        if not (named and all(name in IMAGE_TANGENTS for name in self.tangents)) and not (  # type: ignore[union-attr]
            isinstance(self.tangents, Tensor) or callable(self.tangents) or self.tangents == "given"
        ):
            raise CorralError(
                f"tangents must be a tensor, a function, 'given', or a tuple from {IMAGE_TANGENTS}, "
                f"but got {self.tangents!r}."
            )
        if self.transform is not None and not (named and self.tangents == IMAGE_TANGENTS):
            raise CorralError("TangentProp takes tangents= or transform=, but got both. Use two instances.")

    def term(self, view: View, strength: Tensor) -> Tensor:
        value = self._penalty(view, *self.differentiable_pass(view), self.points(view), unlabelled=False)
        if view.unlabelled is not None:
            output, points = self.unlabelled_pass(view)
            value = value.lerp(
                self._penalty(view, output, points, points, unlabelled=True), unlabelled_fraction(view)
            )
        return strength * value

    def _penalty(
        self, view: View, output: Tree, sources: list[Tensor], points: list[Tensor], unlabelled: bool
    ) -> Tensor:
        source, *others = sources
        if others and self.on is not None:
            raise CorralError(
                f"{self!r} needs one activation, but on= gave {1 + len(others)}. Name one layer."
            )
        outputs = self._outputs(view, output)
        members = zip(*(widen(each.detach()) for each in points[:2]), strict=True)
        tangents = torch.stack([self._tangents(*own) for own in members])
        # J·v is the derivative of the pulled-back Jᵀu with respect to u.
        cotangents = [torch.zeros_like(each, requires_grad=True) for each in outputs]
        (pulled,) = torch.autograd.grad(outputs, source, cotangents, create_graph=True)
        shares, total = [view.shares(each, unlabelled) for each in outputs], torch.zeros_like(view.data_loss)
        direct = _has_third_derivatives(outputs)
        last = min(tangents.shape[2], self.probes) - 1
        for index, tangent in enumerate(self._combinations(tangents, view.noise)):
            changes = torch.autograd.grad(
                pulled,
                cotangents,
                tangent.to(pulled.dtype),
                retain_graph=direct or index < last,
                create_graph=direct,
            )
            weighted = [share * widen(change) for share, change in zip(shares, changes, strict=True)]
            if direct:
                total = total + _pairing(changes, weighted)
                continue
            # With c = J·v held fixed, 2c·Jv − c·c has the value and the gradient of ‖Jv‖².
            (gradient,) = view.gradients(_pairing(outputs, weighted), [source], create_graph=True)
            linear = member_sum(gradient * tangent)
            total = total + 2 * linear - linear.detach()
        return total

    def _outputs(self, view: View, output: Tree) -> list[Tensor]:
        outputs, losses = view.criterion.predictions(output), view.criterion.tasks.values()
        if self.of == "output":
            return outputs
        if not any(isinstance(loss, CrossEntropy | BinaryCrossEntropy) for loss in losses):
            raise CorralError(f"{self!r} needs a cross-entropy loss, but there is none. Leave of= out.")
        return [as_prediction(loss, widen(each)) for loss, each in zip(losses, outputs, strict=True)]

    def _tangents(self, x: Tensor, given: Tensor | None = None) -> Tensor:
        """``[B, J, ...]`` for one member's batch."""
        if self.transform is not None:
            transforms = [self.transform] if callable(self.transform) else self.transform
            return torch.cat([transform_tangents(transform, x) for transform in transforms], 1)
        if isinstance(self.tangents, Tensor):
            found = self.tangents.to(x).expand(len(x), *self.tangents.shape)
        elif self.tangents == "given":
            if given is None:
                raise CorralError(f"{self!r} needs inputs (x, tangents), but got only x. Pass both.")
            found = given
        else:
            found = self.tangents(x) if callable(self.tangents) else image_tangents(x, self.tangents)
        if found.ndim != x.ndim + 1 or (len(found), *found.shape[2:]) != x.shape:
            raise CorralError(
                f"Tangents for inputs {list(x.shape)} must be [batch, tangents, ...] from a function, or "
                f"[tangents, ...] as a tensor, but they came to {list(found.shape)}."
            )
        return found.detach()

    def _combinations(self, tangents: Tensor, noise: Noise) -> Iterator[Tensor]:
        if tangents.shape[2] <= self.probes:
            yield from tangents.unbind(2)
            return
        for _ in range(self.probes):
            signs = per_member(noise.signs(tangents.shape[:3], tangents.dtype), tangents)
            yield (tangents * signs).sum(2) / self.probes**0.5


@dataclass(frozen=True)
class JacobianPenalty(SecondOrder):
    """Adds α‖J(x)‖², the squared Frobenius norm of the raw output's Jacobian: double backprop.

    Args:
        probes: With more outputs than this, use as many random projections, which is unbiased.
            Each output or projection costs a backward pass.
        on: Penalise the Jacobian of this layer's output instead: a contractive autoencoder.

    Rifai et al., "Contractive auto-encoders", 2011.
    """

    probes: int = 10

    rank = 81

    def check(self) -> None:
        self.require_within("probes", "[1, inf)", whole=True)

    @property
    def differentiates_inputs(self) -> bool:
        return True

    def term(self, view: View, strength: Tensor) -> Tensor:
        outputs, sources = self._outputs(view)
        total = torch.zeros_like(strength)
        roots = [view.shares(each).sqrt() for each in outputs]
        for directions in self._directions(outputs, view.noise):
            pairing = _pairing(outputs, list(map(torch.mul, roots, directions)))
            for gradient in view.gradients(pairing, sources, create_graph=True):
                total = total + member_sum(widen(gradient).square())
        return strength * total

    def _outputs(self, view: View) -> tuple[list[Tensor], list[Tensor]]:
        """What to differentiate, and the inputs to differentiate at."""
        at_inputs, codes = replace(self, on=None), []

        def keep(code: Tensor) -> Tensor:
            codes.append(code)
            return code.clone()

        output, sources = at_inputs.differentiable_pass(view, edit=keep)
        return (view.criterion.predictions(output) if self.on is None else codes or view.activations), sources

    def _directions(self, outputs: Sequence[Tensor], noise: Noise) -> Iterator[list[Tensor]]:
        sizes = [each.shape[2:].numel() for each in outputs]
        if sum(sizes) > self.probes:
            for _ in range(self.probes):
                yield [noise.signs(each.shape, widen(each).dtype) / self.probes**0.5 for each in outputs]
            return
        for row in torch.eye(sum(sizes), device=outputs[0].device):
            yield [part.view(each.shape[2:]) for part, each in zip(row.split(sizes), outputs, strict=True)]


class GradientPenalty(SecondOrder):
    """Adds α‖∇ₓL‖², for each example's own loss. One backward pass serves any number of outputs.

    Args:
        on: Take the gradient at these layers' outputs, as in ``on=nn.Embedding``.

    Drucker and LeCun, "Improving generalization performance using double backpropagation", 1992.
    """

    rank = 82

    def term(self, view: View, strength: Tensor) -> Tensor:
        output, sources = self.differentiable_pass(view)
        loss = view.data_loss if output is view.output else view.loss(output)
        total = torch.zeros_like(strength)
        for gradient in view.gradients(loss, sources, create_graph=True):
            # The mean loss has put each example's share into its gradient, and squaring doubles that.
            shares = view.shares(gradient)
            total = total + member_sum(widen(gradient).square() * shares.reciprocal().nan_to_num(posinf=0))
        return strength * total


def _has_third_derivatives(outputs: Sequence[Tensor]) -> bool:
    """Normalisation treats its saved statistics as constants at the third derivative, which is then wrong."""
    pending, seen = [each.grad_fn for each in outputs], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            if _FUSED.search(node.name()) and ran_in_training_mode(node):
                return False
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return True


def _pairing(outputs: Sequence[Tree], directions: Sequence[Tensor]) -> Tensor:
    return torch.stack([member_sum(a * b) for a, b in zip(outputs, directions, strict=True)]).sum(0)
