"""The learning rates that a search tries."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import nn

from corral.errors import CorralError
from corral.training.setup import MakeOptimizer
from corral.tuning.space import Scale

_ADAM_RATES = Scale(3e-4, 3e-2)
_ANY_RATES = Scale(1e-4, 1.0)
_FIRST_ADAM_RATE = 0.008
_FIRST_RECURRENT_RATE = 0.016  # gates bound what a step can do
_FEW_WEIGHTS = 100_000  # beyond these, Adam's best rate falls as layers widen
_PROBE_STEPS = 20


class Rates(NamedTuple):
    """A range, and the rate to start from if that is not its middle."""

    scale: Scale
    first: float | None = None


def given_rates(lr: Any) -> Rates:
    ends = tuple(lr) if isinstance(lr, tuple | list) else (lr, lr)
    if (
        len(ends) != 2
        or not all(isinstance(end, Real) for end in ends)
        or not 0 < ends[0] <= ends[1] < math.inf
    ):
        raise CorralError(f"lr must be a rate above 0, or the lowest and the highest to try, but got {lr!r}.")
    return Rates(Scale(float(ends[0]), float(ends[1])))


def usual_rates(
    optimizer: MakeOptimizer | None, weights: int, recurrent: bool, batch_factor: float = 1.0
) -> Rates:
    """Adam's range for an optimizer that steps as Adam does, whatever it is called; otherwise a wide one."""
    factor = 1.0 if optimizer is None else rate_against_adam(optimizer)
    if factor is None:
        return Rates(_ANY_RATES)
    factor *= max(batch_factor, 1) ** 0.5  # Adam's best rate grows with the root of the batch size
    scale = Scale(*(float(f"{end * factor:.1g}") for end in _ADAM_RATES))
    first = _FIRST_RECURRENT_RATE if recurrent else _FIRST_ADAM_RATE
    return Rates(scale, factor * first * min(_FEW_WEIGHTS / weights, 1) ** 0.5)


def rate_against_adam(optimizer: MakeOptimizer) -> float | None:
    """The factor on the rate that gives Adam's steps; ``None`` if they grow with the gradient, as SGD's."""
    try:
        small, large = (_distance_moved(optimizer, size) for size in (1e-2, 1.0))
    except Exception:  # one that needs a closure, say, or parameters of its own model
        return None
    if not 0 < large < 2 * small < 4 * large:
        return None
    return 2.0 ** round(math.log2(_distance_moved(torch.optim.Adam, 1.0) / large))


@torch.inference_mode(False)
def _distance_moved(optimizer: Callable[..., Any], gradient_size: float) -> float:
    generator = torch.Generator().manual_seed(0)
    start = torch.randn(32, 32, generator=generator, device="cpu") / 10
    weight = nn.Parameter(start.clone())
    stepper = optimizer([weight], lr=1e-3)
    for _ in range(_PROBE_STEPS):
        weight.grad = gradient_size * torch.randn(32, 32, generator=generator, device="cpu")
        stepper.step()
    return float((weight.detach() - start).norm())
