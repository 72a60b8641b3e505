"""Averaging the weights of models that were fine-tuned from one start (sections 7.9 and 7.11).

A state is a ``state_dict``, or the part of one that ``trainable_state`` gives.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from corral.core.precision import widen
from corral.errors import CorralError

ModelState = Mapping[str, Any]
StateLoss = Callable[[ModelState], float]


class Soup(NamedTuple):
    """An average of states.

    Attributes:
        state: The average, for ``load_trainable_state``.
        loss: What ``loss`` gave for it.
        weights: The fraction of it that each of the given states makes up.
    """

    state: ModelState
    loss: float
    weights: tuple[float, ...]


def interpolate(start: ModelState, tuned: ModelState, fraction: float) -> dict[str, Any]:
    """The state that lies ``fraction`` of the way from ``start`` to ``tuned``. Counters are ``tuned``'s.

    Wortsman et al., "Robust fine-tuning of zero-shot models", 2022.

    Example:
        >>> corral.interpolate({"w": torch.zeros(2)}, {"w": torch.ones(2)}, 0.25)
        {'w': tensor([0.2500, 0.2500])}
    """
    if not 0 <= fraction <= 1:
        raise CorralError(f"fraction must lie in [0, 1], but got {fraction!r}.")
    return _average([start, tuned], [1 - fraction, fraction])


def best_interpolation(
    start: ModelState,
    tuned: ModelState,
    loss: StateLoss,
    fractions: Sequence[float] = (1.0, 0.9, 0.75, 0.5, 0.25, 0.0),
) -> Soup:
    """The ``interpolate`` of lowest ``loss(state)``, which should be measured on validation data."""
    if not fractions:
        raise CorralError("best_interpolation needs a fraction to try, but fractions is empty.")
    states = ((interpolate(start, tuned, fraction), fraction) for fraction in fractions)
    soups = (Soup(state, float(loss(state)), (1 - fraction, fraction)) for state, fraction in states)
    return min(soups, key=lambda soup: _nan_last(soup.loss))


def greedy_soup(states: Sequence[ModelState], loss: StateLoss, losses: Sequence[float] | None = None) -> Soup:
    """Start from the best state, and take each next best into the mean if that does not raise the loss.

    The models must have been trained from one start, the head included.

    Args:
        loss: From a state to its loss on validation data. Lower is better.
        losses: Each state's own loss, if that is known already.

    Wortsman et al., "Model soups", 2022.
    """
    if not states or (losses is not None and len(losses) != len(states)):
        raise CorralError(
            f"greedy_soup needs one or more states, and a loss for each if any are given, but got "
            f"{len(states)} states and losses={losses!r}."
        )
    own_losses = [float(each) for each in (map(loss, states) if losses is None else losses)]
    best, *others = sorted(range(len(states)), key=lambda index: _nan_last(own_losses[index]))
    chosen, state, lowest = [best], states[best], own_losses[best]
    for index in others:
        members = [*chosen, index]
        mean = _average([states[member] for member in members], [1 / len(members)] * len(members))
        if (mean_loss := float(loss(mean))) <= lowest:
            chosen, state, lowest = members, mean, mean_loss
    return Soup(state, lowest, tuple(1 / len(chosen) if k in chosen else 0.0 for k in range(len(states))))


def _average(states: Sequence[ModelState], weights: Sequence[float]) -> dict[str, Any]:
    """The weighted mean of the floating-point tensors. Other entries are the last state's."""
    _check_alike(states)
    present = [(state, weight) for state, weight in zip(states, weights, strict=True) if weight]
    mean = dict(states[-1])
    for name, like in mean.items():
        if isinstance(like, Tensor) and (like.is_floating_point() or like.is_complex()):
            mean[name] = _mean([(state[name], weight) for state, weight in present], like)
    return mean


def _mean(terms: list[tuple[Tensor, float]], like: Tensor) -> Tensor:
    """A running mean, which leaves entries that all agree on, infinite ones included, exactly as they are."""
    (first, total), *others = terms
    mean = widen(first.detach()).to(like.device, copy=True)
    for values, weight in others:
        values, total = values.detach().to(mean), total + weight
        mean = mean.lerp(values, weight / total).where(mean != values, mean)
    return mean.to(like.dtype)


def _check_alike(states: Sequence[ModelState]) -> None:
    first, *others = ({name: getattr(each, "shape", ()) for name, each in state.items()} for state in states)
    for shapes in others:
        if differing := sorted({name for name, _ in first.items() ^ shapes.items()}):
            raise CorralError(
                f"States can be averaged only if their names and shapes agree, but they differ in "
                f"{differing[:5]}. Take them from models of one form, with the same layers frozen."
            )


def _nan_last(loss: float) -> float:
    return math.inf if math.isnan(loss) else loss
