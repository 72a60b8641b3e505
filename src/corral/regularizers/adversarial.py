"""Training on the worst nearby inputs (section 7.13)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from corral.core import View, per_member
from corral.core.precision import autocast_dtype, full_precision, widen
from corral.core.trees import Tree, map_tensors
from corral.errors import CorralError
from corral.regularizers.inputs import float_inputs
from corral.regularizers.points import AtInputs, example_norms, unit_directions, unlabelled_fraction

PerFeature = float | Sequence[Any] | Tensor


@dataclass(frozen=True)
class Attack(AtInputs):
    """Trains on (1 − weight)·L(x) + weight·L(x + δ), for the worst δ found within the radius."""

    weight: float = field(default=1.0, kw_only=True)
    norm: Literal["linf", "l2"] = field(default="linf", kw_only=True)
    bounds: tuple[PerFeature, PerFeature] | None = field(default=None, kw_only=True)
    scale: PerFeature | None = field(default=None, kw_only=True)

    def check(self) -> None:
        self.require_within("weight", "(0, 1]")
        self.require_choice("norm", ("linf", "l2"))
        if self.bounds is not None and not _ordered(self.bounds):
            raise CorralError(f"bounds must be (low, high) with low <= high, but got {self.bounds!r}.")
        if self.scale is not None and not _ordered((0, self.scale)):
            raise CorralError(f"scale must not be negative, but got {self.scale!r}.")

    @property
    def replaces(self) -> float:
        return self.weight

    def term(self, view: View, strength: Tensor) -> Tensor:
        return self.weight * view.loss(self.forward_shifted(view, self.worst_shifts(view, strength)))

    def worst_shifts(self, view: View, radius: Tensor) -> list[Tensor]:
        """δ for each of the points."""
        raise NotImplementedError


class _Region:
    """The shifts that an attack allows. They are held in units of the scale, where the ball is round."""

    def __init__(self, attack: Attack, points: Sequence[Tensor], radius: Tensor) -> None:
        self.attack, self.radius = attack, radius
        self.points = [widen(values.detach()) for values in points]
        self.scales = None if attack.scale is None else [self._fit(attack.scale, x) for x in self.points]
        self.limits = []
        for index, x in enumerate(self.points if attack.bounds else ()):
            unit = 1 if self.scales is None else self.scales[index].clamp_min(1e-30)
            low, high = ((self._fit(bound, x) - x) / unit for bound in attack.bounds or ())
            self.limits.append((low.clamp(max=0), high.clamp(min=0)))  # a point outside may stay there

    def _fit(self, setting: PerFeature, like: Tensor) -> Tensor:
        values = torch.as_tensor(setting, dtype=like.dtype, device=like.device)
        sizes = zip(values.shape[::-1], like.shape[:1:-1], strict=False)
        if values.ndim > like.ndim - 2 or any(size not in (1, wanted) for size, wanted in sizes):
            raise CorralError(
                f"Bounds and scales must broadcast against one example {list(like.shape[2:])}, but one has "
                f"shape {list(values.shape)}. For one value a channel, use [channels, 1, 1]."
            )
        return values

    def scaled(self, values: Sequence[Tensor]) -> list[Tensor]:
        return list(values if self.scales is None else map(torch.mul, values, self.scales))

    def step(self, shifts: Sequence[Tensor] | None, gradients: Sequence[Tensor], size: float) -> list[Tensor]:
        """Go ``size`` radii in the steepest direction, then back into the region."""
        if self.attack.norm == "l2":
            directions = unit_directions(gradients)
        else:  # sign would hide the NaN of an overflow
            directions = [each.sign().add_(each, alpha=0) for each in gradients]
        lengths = [per_member(size * self.radius, each) for each in directions]
        if shifts is None:
            return self.project(list(map(torch.mul, directions, lengths)))
        return self.project(list(map(torch.addcmul, shifts, directions, lengths)))

    def project(self, shifts: list[Tensor]) -> list[Tensor]:
        """The nearest allowed shifts; those given may be overwritten."""
        if self.attack.norm == "l2":
            factors = (self.radius[:, None] / example_norms(shifts).clamp_min(1e-30)).clamp(max=1)
            shifts = [each * per_member(factors, each) for each in shifts]
        else:
            radii = [per_member(self.radius, each) for each in shifts]
            shifts = [
                each.clamp_max_(radius).clamp_min_(-radius)
                for each, radius in zip(shifts, radii, strict=True)
            ]
        return (
            [each.clamp(*limits) for each, limits in zip(shifts, self.limits, strict=True)]
            if self.limits
            else shifts
        )

    def random_point(self, view: View) -> list[Tensor]:
        """Uniform within the ball."""
        if self.attack.norm == "linf":
            units = [view.noise.uniform(x.shape, x.dtype) * 2 - 1 for x in self.points]
        else:
            units = unit_directions([view.noise.normal(x.shape, x.dtype) for x in self.points])
            dimensions = sum(x.shape[2:].numel() for x in self.points)
            lengths = view.noise.uniform(self.points[0].shape[:2]) ** (1 / dimensions)
            units = [each * per_member(lengths, each) for each in units]
        return self.project([each * per_member(self.radius, each) for each in units])


@dataclass(frozen=True)
class FGSM(Attack):
    """Adversarial training with one step: δ = ε·sign(∇ₓL). See ``PGD`` for the arguments.

    Goodfellow et al., "Explaining and harnessing adversarial examples", 2015.
    """

    weight: float = field(default=0.5, kw_only=True)

    rank = 60
    differentiates = True

    def worst_shifts(self, view: View, radius: Tensor) -> list[Tensor]:
        region = _Region(self, self.points(view), radius)
        return region.scaled(region.step(None, region.scaled(view.data_gradients(self.points(view))), 1.0))


@dataclass(frozen=True)
class PGD(Attack):
    """Trains on (1 − weight)·L(x) + weight·L(x + δ), with δ found by projected gradient ascent.

    The strength is the radius of δ. Batch norm's statistics follow the clean inputs.

    Args:
        steps: Gradient steps.
        step_size: Their length in radii; by default 2.5 / steps.
        random_start: Start anywhere in the ball, not at x.
        weight: The adversarial loss's share.
        norm: ``"linf"`` or ``"l2"``, taken over each example.
        bounds: ``(low, high)``, between which x + δ must stay. Nothing is assumed by default.
        scale: The unit in which the radius is measured. A feature of scale 0 is left alone.
            Like each bound, it is a number or broadcasts against one example.
        on: Perturb these layers' outputs instead of the inputs, as in ``on=nn.Embedding``.

    Madry et al., "Towards deep learning models resistant to adversarial attacks", 2018.
    """

    steps: int = 10
    step_size: float | None = None
    random_start: bool = True

    rank = 61

    @property
    def differentiates(self) -> bool:  # type: ignore[override]
        """Starting at x, the first step's gradient is that of the first pass."""
        return not self.random_start

    reads_graph = differentiates

    def check(self) -> None:
        super().check()
        self.require_within("steps", "[1, inf)", whole=True)
        if self.step_size is not None:
            self.require_within("step_size", "(0, inf)")

    def worst_shifts(self, view: View, radius: Tensor) -> list[Tensor]:
        region = _Region(self, self.points(view), radius)
        size = self.step_size or 2.5 / self.steps
        steps_left = self.steps
        if self.random_start:
            shifts = region.random_point(view)
        else:
            steps_left -= 1
            shifts = region.step(None, region.scaled(view.data_gradients(self.points(view))), size)
        for _ in range(steps_left):
            tracked = [each.detach().requires_grad_() for each in shifts]
            gradients = view.gradients(view.loss(self.forward_shifted(view, region.scaled(tracked))), tracked)
            shifts = region.step(shifts, gradients, size)
        return region.scaled(shifts)


@dataclass(frozen=True)
class VAT(AtInputs):
    """Adds weight·KL(p(x) ‖ p(x + δ)), for the δ of L2 length ε that changes the prediction most.

    It needs no labels, so inputs passed as ``unlabelled=`` count too, each as much as a labelled one.

    Args:
        weight: The term's factor.
        steps: Power iterations to find the direction.
        probe: The length at which they measure curvature. The paper's 1e-6 is lost to rounding in float32.
        on: Perturb these layers' outputs instead of the inputs, as in ``on=nn.Embedding``.

    Miyato et al., "Virtual adversarial training", 2018.
    """

    weight: float = 1.0
    steps: int = 1
    probe: float = 1e-2

    rank = 65
    reads_unlabelled = True
    eager = True

    def check(self) -> None:
        self.require_within("weight", "(0, inf)")
        self.require_within("steps", "[1, inf)", whole=True)
        self.require_within("probe", "(0, inf)")

    def term(self, view: View, strength: Tensor) -> Tensor:
        value = self._worst_divergence(view, strength, None, view.output, self.points(view))
        if view.unlabelled is not None:
            clean = self._clean_pass(view, view.unlabelled)
            value = value.lerp(
                self._worst_divergence(view, strength, view.unlabelled, *clean), unlabelled_fraction(view)
            )
        return self.weight * value

    def _clean_pass(self, view: View, x: Tree) -> tuple[Tree, list[Tensor]]:
        """The output on ``x`` without a graph, and the points on the way."""
        with torch.no_grad():
            output, seen = view.trace(x)
        torch.clear_autocast_cache()
        return output, seen or float_inputs(self, view.batch.x if x is None else x)

    def _worst_divergence(
        self, view: View, radius: Tensor, x: Tree, output: Tree, points: list[Tensor]
    ) -> Tensor:
        reference = probed = map_tensors(Tensor.detach, output)
        directions = unit_directions([view.noise.normal(p.shape, widen(p).dtype) for p in points])
        under_autocast = autocast_dtype(radius.device) is not None
        with full_precision(radius.device):  # half precision would round the probe away
            if under_autocast:
                probed, _ = self._clean_pass(view, x)
            for _ in range(self.steps):
                probes = [(self.probe * each).requires_grad_() for each in directions]
                change = view.divergence(probed, self.forward_shifted(view, probes, x), x is not None)
                directions = unit_directions(view.gradients(change, probes))
        shifts = [each * per_member(radius, each) for each in directions]
        return view.divergence(reference, self.forward_shifted(view, shifts, x), x is not None) * (radius > 0)


def _ordered(pair: Any) -> bool:
    try:
        low, high = map(torch.as_tensor, pair)
        return bool((low <= high).all())
    except (TypeError, ValueError, RuntimeError):
        return False
