"""Points of a space, and the moves from one to the next: a fixed portfolio, and random ones."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from corral.core.regularizer import Kind
from corral.tuning.lab import reads_unlabelled
from corral.tuning.space import Scale, Space

_FULL_STRENGTH_EPOCHS, _WEAKENING = 60, 0.05
_RATE_STEP, _STRENGTH_STEP = 0.22, 0.2


class Point(NamedTuple):
    """A learning rate, and for each range a strength or ``None`` for off."""

    lr: float
    strengths: tuple[float | None, ...]


Move = Callable[[Point], Point]


class Moves:
    """The ways to change a point of ``space``, with learning rates along ``rates``.

    Args:
        first_rate: The rate to start from, if not the middle one.
    """

    def __init__(self, space: Space, rates: Scale, seed: int, first_rate: float | None = None) -> None:
        self.ranges, self.rates = space.ranges, rates
        self.first_rate = rates.value(0.5 if first_rate is None else rates.place(first_rate))
        self.random = np.random.default_rng(seed)
        self.dials = [index for index, each in enumerate(self.ranges) if not each.is_switch]

    def first(self, epochs: float) -> Point:
        """The usual recipe. The fewer times each row is seen, the less there is to regularize."""
        usual = Point(self.first_rate, tuple(r.start if r.usual else None for r in self.ranges))
        halvings = math.log2(max(_FULL_STRENGTH_EPOCHS / epochs, 1))
        return self.shifted(usual, -_WEAKENING * halvings**2) if halvings > 0.5 else usual

    def portfolio(self) -> Iterator[Move]:
        """One change at a time, the most informative first."""
        indices = range(len(self.ranges))
        semi_supervised = [index for index in indices if reads_unlabelled(self.ranges[index].part)]
        yield self.plain
        yield from (partial(self.toggled, index=index) for index in semi_supervised)
        yield partial(self.with_rate, step=_RATE_STEP)
        yield from (partial(self.toggled, index=index) for index in indices if index not in self.dials)
        yield partial(self.with_rate, step=-_RATE_STEP)
        yield partial(self.shifted, step=_STRENGTH_STEP)
        yield partial(self.shifted, step=-1.5 * _STRENGTH_STEP)
        for index in self.dials:
            if not self.ranges[index].usual:
                yield partial(self.raised, index=index)
        yield from (partial(self.raised, index=index) for index in self.dials if self.ranges[index].usual)

    def plain(self, point: Point) -> Point:
        """Every strength off. Switches are tried on their own, so that none falls with the rest."""
        for index in self.dials:
            point = _with(point, index, None)
        return point

    def with_rate(self, point: Point, step: float) -> Point:
        return point._replace(lr=self.rates.value(self.rates.place(point.lr) + step))

    def toggled(self, point: Point, index: int) -> Point:
        return _with(point, index, self.ranges[index].start if point.strengths[index] is None else None)

    def nudged(self, point: Point, index: int, step: float) -> Point:
        """One strength moved along its range. Well past the weak end, it is off."""
        if (strength := point.strengths[index]) is None:
            return point
        scale = self.ranges[index].scale
        place = scale.place(strength) + step
        return _with(point, index, scale.value(place) if place > -0.1 else None)

    def raised(self, point: Point, index: int) -> Point:
        if point.strengths[index] is None:
            return self.toggled(point, index)
        return self.nudged(point, index, 1.5 * _STRENGTH_STEP)

    def shifted(self, point: Point, step: float = _STRENGTH_STEP) -> Point:
        """Every strength moved alike."""
        for index in self.dials:
            if self.ranges[index].part.kind is not Kind.AVERAGE:  # it does not hold the fit back
                point = self.nudged(point, index, step)
        return point

    def nearby(self, point: Point) -> Point:
        """A few random changes."""
        if self.random.random() < 0.4 or not self.dials:
            point = self.with_rate(point, self.random.normal(0, _RATE_STEP))
        for index in self.random.permutation(self.dials)[: self.random.integers(1, 4)].tolist():
            if point.strengths[index] is None or self.random.random() < 0.15:
                point = self.toggled(point, index)
            point = self.nudged(point, index, self.random.normal(0, _STRENGTH_STEP))
        return point

    def places(self, point: Point) -> list[float]:
        """How strong each part is, from 0 for off to a little over 1."""
        pairs = zip(self.ranges, point.strengths, strict=True)
        return [0.0 if strength is None else 0.2 + each.scale.place(strength) for each, strength in pairs]

    def weight(self, point: Point) -> float:
        """How strongly a point regularizes, all told."""
        return sum(self.places(point))

    def drops_switch(self, point: Point, leader: Point) -> bool:
        triples = zip(self.ranges, point.strengths, leader.strengths, strict=True)
        return any(each.is_switch and own is None and other is not None for each, own, other in triples)


def combined(origin: Point, *points: Point) -> Point:
    """Every change that ``points`` make to ``origin``; where they clash, the first one's."""

    def changed(old: float | None, *new: float | None) -> float | None:
        return next((each for each in new if each != old), old)

    lr = changed(origin.lr, *(point.lr for point in points)) or origin.lr
    return Point(lr, tuple(map(changed, origin.strengths, *(point.strengths for point in points))))


def _with(point: Point, index: int, strength: float | None) -> Point:
    return point._replace(strengths=(*point.strengths[:index], strength, *point.strengths[index + 1 :]))
