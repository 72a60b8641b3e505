"""The candidates of a space, and the mutations from one to the next: a fixed portfolio, and random ones."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from corral.core.regularizer import Kind
from corral.tuning.space import Scale, Space

_FULL_STRENGTH_EPOCHS = 60
_WEAKENING = 0.05
_RATE_STEP = 0.22
_STRENGTH_STEP = 0.2


class Candidate(NamedTuple):
    """A learning rate, and for each range a strength or ``None`` for off."""

    lr: float
    strengths: tuple[float | None, ...]


Mutation = Callable[[Candidate], Candidate]


class Sampler:
    """The ways to change a candidate of ``space``, with learning rates along ``rates``.

    Args:
        first_rate: The rate to start from, if not the middle one.
    """

    def __init__(self, space: Space, rates: Scale, seed: int, first_rate: float | None = None) -> None:
        self.ranges, self.rates = space.ranges, rates
        self.first_rate = rates.value(0.5 if first_rate is None else rates.position(first_rate))
        self.random = np.random.default_rng(seed)
        self.continuous = [index for index, each in enumerate(self.ranges) if not each.is_switch]

    def first(self, epochs: float) -> Candidate:
        """The usual recipe. The fewer times each row is seen, the less there is to regularize."""
        usual = Candidate(self.first_rate, tuple(r.start if r.usual else None for r in self.ranges))
        halvings = math.log2(max(_FULL_STRENGTH_EPOCHS / epochs, 1))
        return self.shifted(usual, -_WEAKENING * halvings**2) if halvings > 0.5 else usual

    def portfolio(self) -> Iterator[Mutation]:
        """One change at a time, the most informative first."""
        indices = range(len(self.ranges))
        semi_supervised = [index for index in indices if self.ranges[index].part.reads_unlabelled]
        yield self.plain
        yield from (partial(self.toggled, index=index) for index in semi_supervised)
        yield partial(self.with_rate, step=_RATE_STEP)
        yield from (partial(self.toggled, index=index) for index in indices if index not in self.continuous)
        yield partial(self.with_rate, step=-_RATE_STEP)
        yield partial(self.shifted, step=_STRENGTH_STEP)
        yield partial(self.shifted, step=-1.5 * _STRENGTH_STEP)
        for index in self.continuous:
            if not self.ranges[index].usual:
                yield partial(self.raised, index=index)
        yield from (
            partial(self.raised, index=index) for index in self.continuous if self.ranges[index].usual
        )

    def plain(self, candidate: Candidate) -> Candidate:
        """Every strength off. Switches are tried on their own, so that none falls with the rest."""
        for index in self.continuous:
            candidate = _with(candidate, index, None)
        return candidate

    def with_rate(self, candidate: Candidate, step: float) -> Candidate:
        return candidate._replace(lr=self.rates.value(self.rates.position(candidate.lr) + step))

    def toggled(self, candidate: Candidate, index: int) -> Candidate:
        return _with(
            candidate, index, self.ranges[index].start if candidate.strengths[index] is None else None
        )

    def nudged(self, candidate: Candidate, index: int, step: float) -> Candidate:
        """One strength moved along its range. Well past the weak end, it is off."""
        if (strength := candidate.strengths[index]) is None:
            return candidate
        scale = self.ranges[index].scale
        position = scale.position(strength) + step
        return _with(candidate, index, scale.value(position) if position > -0.1 else None)

    def raised(self, candidate: Candidate, index: int) -> Candidate:
        if candidate.strengths[index] is None:
            return self.toggled(candidate, index)
        return self.nudged(candidate, index, 1.5 * _STRENGTH_STEP)

    def shifted(self, candidate: Candidate, step: float = _STRENGTH_STEP) -> Candidate:
        """Every strength moved alike."""
        for index in self.continuous:
            if self.ranges[index].part.kind is not Kind.AVERAGE:  # it does not hold the fit back
                candidate = self.nudged(candidate, index, step)
        return candidate

    def nearby(self, candidate: Candidate) -> Candidate:
        """A few random changes."""
        if self.random.random() < 0.4 or not self.continuous:
            candidate = self.with_rate(candidate, self.random.normal(0, _RATE_STEP))
        for index in self.random.permutation(self.continuous)[: self.random.integers(1, 4)].tolist():
            if candidate.strengths[index] is None or self.random.random() < 0.15:
                candidate = self.toggled(candidate, index)
            candidate = self.nudged(candidate, index, self.random.normal(0, _STRENGTH_STEP))
        return candidate

    def positions(self, candidate: Candidate) -> list[float]:
        """How strong each part is, from 0 for off to a little over 1."""
        pairs = zip(self.ranges, candidate.strengths, strict=True)
        return [0.0 if strength is None else 0.2 + each.scale.position(strength) for each, strength in pairs]

    def total_strength(self, candidate: Candidate) -> float:
        """How strongly a candidate regularizes, all told."""
        return sum(self.positions(candidate))

    def drops_switch(self, candidate: Candidate, leader: Candidate) -> bool:
        triples = zip(self.ranges, candidate.strengths, leader.strengths, strict=True)
        return any(each.is_switch and own is None and other is not None for each, own, other in triples)


def combined(origin: Candidate, *candidates: Candidate) -> Candidate:
    """Every change that ``candidates`` make to ``origin``; where they clash, the first one's."""

    def changed(old: float | None, *new: float | None) -> float | None:
        return next((each for each in new if each != old), old)

    lr = changed(origin.lr, *(candidate.lr for candidate in candidates)) or origin.lr
    return Candidate(
        lr, tuple(map(changed, origin.strengths, *(candidate.strengths for candidate in candidates)))
    )


def _with(candidate: Candidate, index: int, strength: float | None) -> Candidate:
    return candidate._replace(
        strengths=(*candidate.strengths[:index], strength, *candidate.strengths[index + 1 :])
    )
