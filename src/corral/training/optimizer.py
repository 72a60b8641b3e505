"""Adam and Muon with a learning rate for each member.

torch's optimizers take one rate for a whole tensor, and Muon would mix the members of a stacked one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corral.core import Objective, per_member
from corral.core._torch import adam_directions, add_products
from corral.core.steps import adam_step_size

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)


@dataclass(frozen=True)
class RateGroup:
    """Parameters ``[K, ...]`` that share a rule, and each member's rate (or one for all)."""

    parameters: Sequence[Tensor]
    rates: Sequence[float] | float
    muon: bool = False


class MemberOptimizer:
    """Steps each member of a population on its own, and runs the objective's updates around the step.

    Nothing is shared between members, so one that diverges leaves the others as they would be alone.
    Muon follows Jordan et al., "Muon: an optimizer for hidden layers in neural networks", 2024.
    """

    def __init__(
        self,
        objective: Objective,
        groups: Sequence[RateGroup],
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        muon_steps: int = 3,
        bfloat16: bool = False,
    ) -> None:
        self.objective, self.betas, self.epsilon = objective, betas, epsilon
        self.muon_steps, self.bfloat16 = muon_steps, bfloat16
        self.steps = 0
        self.param_groups: list[dict[str, Any]] = []
        for group in (group for group in groups if group.parameters):
            like = group.parameters[0]
            rates = torch.tensor(group.rates, dtype=like.dtype, device=like.device).expand(len(like))
            self.param_groups.append({"params": list(group.parameters), "lr": rates, "muon": group.muon})
        self._group_of = {parameter: group for group in self.param_groups for parameter in group["params"]}
        self._first = {parameter: torch.zeros_like(parameter) for parameter in self._group_of}
        self._second = {p: torch.zeros_like(p) for p, group in self._group_of.items() if not group["muon"]}
        self._directions = {parameter: torch.zeros_like(parameter) for parameter in self._second}
        self._count = next(iter(self._group_of)).new_zeros((), dtype=torch.float32)

    def zero_grad(self) -> None:
        for parameter in self._group_of:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        self.objective.before_step(self)
        self.steps += 1
        moving = [parameter for parameter in self._group_of if parameter.grad is not None]
        self._adam([parameter for parameter in moving if parameter in self._second])
        for parameter in moving:
            if parameter not in self._second:
                self._muon(parameter)
        self.objective.after_step(self)

    def moves(self, parameter: Tensor) -> bool:
        return parameter.grad is not None and parameter in self._group_of

    def learning_rate(self, parameter: Tensor) -> Tensor:
        return per_member(self._group_of[parameter]["lr"], parameter)

    def step_size(self, parameter: Tensor) -> Tensor:
        rate = self.learning_rate(parameter)
        if parameter in self._second:
            return adam_step_size(rate, self._second[parameter], self.betas[1] ** self.steps, self.epsilon)
        # Muon has no step for each coordinate; this is the ratio of its update's size to its gradient's.
        gradient = torch.linalg.matrix_norm(self._first[parameter], keepdim=True)
        return rate * parameter.shape[1] ** 0.5 / (gradient + self.epsilon)

    def _adam(self, parameters: list[Tensor]) -> None:
        if not parameters:
            return
        directions, firsts, seconds = (
            [state[parameter] for parameter in parameters]
            for state in (self._directions, self._first, self._second)
        )
        # torch's fused kernel takes one rate, so each member's is applied to the directions afterwards.
        adam_directions(
            _in_memory_order(directions),
            _in_memory_order(_gradients(parameters)),
            _in_memory_order(firsts),
            _in_memory_order(seconds),
            self._count.fill_(self.steps),
            self.betas,
            self.epsilon,
        )
        add_products(parameters, directions, list(map(self.learning_rate, parameters)))

    def _muon(self, parameter: Tensor) -> None:
        (gradient,) = _gradients([parameter])
        nesterov = gradient.lerp(self._first[parameter].lerp_(gradient, 1 - self.betas[0]), self.betas[0])
        update = orthogonalize(nesterov.bfloat16() if self.bfloat16 else nesterov, self.muon_steps)
        outputs, inputs = parameter.shape[1:]
        parameter.addcmul_(update, self.learning_rate(parameter), value=-(max(1, outputs / inputs) ** 0.5))


def orthogonalize(matrices: Tensor, steps: int) -> Tensor:
    """Push the singular values of each matrix towards 1 by Newton–Schulz iteration."""
    if not matrices.is_contiguous() and matrices.mT.is_contiguous():
        return orthogonalize(matrices.mT, steps).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    wide = matrices.shape[1] <= matrices.shape[2]
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).add_(1e-12)
    for _ in range(steps):
        gram = torch.bmm(x, x.mT) if wide else torch.bmm(x.mT, x)
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a) if wide else torch.baddbmm(x, x, polynomial, beta=a)
    return x


def _in_memory_order(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each if each.is_contiguous() else each.mT for each in tensors]


def _gradients(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]
