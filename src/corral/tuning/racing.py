"""Who runs in each round of a search, and who leads after it.

Every round is a set of whole training runs on one fold from one seed, so its losses compare in pairs.
Early rounds are short, and strong regularizers fit slowly, so a weaker recipe's lead is discounted for what
longer training would undo. Once there are trials enough, a surrogate fitted to them all suggests entrants,
and settles close contests.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from corral.families.evaluation import FINITE_BELOW
from corral.families.module import best_snapshot
from corral.trials.types import Evaluation, TrialResult
from corral.tuning.sampler import Candidate, Sampler, combined
from corral.tuning.surrogate import Surrogate
from corral.validation.calibration import best_temperature
from corral.validation.estimates import block_error, block_means

_MARGIN = 1.5  # the standard errors by which a challenger must win
_MARGIN_TO_DROP_A_SWITCH = 3.0
_SURROGATE_MARGIN = 1.0  # in its own standard deviations
_FEWEST_FOR_A_SURROGATE, _MOST_FOR_A_SURROGATE = 12, 250
_ALIKE = 0.15  # a difference in total strength that is too small to change the pace of fitting
_HEAD_START = 0.004  # of the score: what a weaker recipe must also win by, for each doubling yet to come
_FAR_SHORT = 0.8
_OVERFITS = 0.3  # the generalization gap, as a share of the score
_STALLED = 0.5  # by how much a leader's training score may exceed a challenger's validation score


@dataclass(frozen=True)
class Standing:
    """How a trial did where it was best stopped. Scores are the metric or the loss; lower is better.

    Attributes:
        blocks: The validation score on independent parts of the fold, for standard errors.
    """

    steps: int
    stop: int
    score: float
    training_score: float
    loss: float
    blocks: np.ndarray
    seconds: float

    @classmethod
    def of(cls, result: TrialResult, units: np.ndarray) -> "Standing":
        snapshot = result.snapshots[best_snapshot(result)]
        validation, training = snapshot.validation, snapshot.training
        temperature = best_temperature(validation.losses, validation.weights)

        def loss(evaluation: Evaluation) -> float:
            if not evaluation.losses.size:
                return math.nan
            return float(np.average(evaluation.losses[temperature], weights=evaluation.weights))

        if validation.metric is not None and validation.metric_blocks is not None:
            scores, blocks = (validation.metric, training.metric or 0.0), validation.metric_blocks
        else:
            scores = loss(validation), loss(training)
            blocks = block_means(validation.losses[temperature], validation.weights, units)
        return cls(result.steps, snapshot.step, *scores, loss(validation), blocks, result.seconds)

    @property
    def diverged(self) -> bool:
        return not self.score < FINITE_BELOW

    @property
    def gap(self) -> float:
        """The generalization gap. One below zero is the noise of two samples."""
        return max(self.score - self.training_score, 0.0)


class Race:
    """The state of a search between rounds. It follows from the seed and the trials alone."""

    def __init__(self, sampler: Sampler, first: Candidate) -> None:
        self.sampler, self.leader = sampler, first
        self.rounds: list[tuple[int, dict[Candidate, Standing]]] = []
        self._untried = sampler.portfolio()
        self._carried: list[Candidate] = []
        self._surrogate: Surrogate | None = None

    def entrants(self, size: int, steps: int) -> list[Candidate]:
        """The leader, those who did well in the last round, and new mutations of the leader."""
        known, suggested = [self.leader, *self._carried[:1]], []
        if self._surrogate is not None:
            favourite, *suggested = self._surrogate.suggest(self.leader, 2 * size)
            known.append(favourite)
        known += self._carried[1 : 1 + max(size // 4, 2)]
        if self.rounds and steps > self.rounds[-1][0]:
            known.append(self.sampler.shifted(self.leader))  # a longer run has more to regularize
        tried = {each for length, standings in self.rounds if length == steps for each in standings}
        new = (each for each in islice(self._mutations(suggested), 20 * size) if each not in tried)
        entrants: dict[Candidate, None] = {}
        for candidate in chain(known, new):
            entrants[candidate] = None
            if len(entrants) == size:
                break
        return list(entrants)

    def record(self, steps: int, standings: dict[Candidate, Standing], shortfall: float) -> None:
        """Take a round in. ``shortfall`` is the share of the final length that its runs lacked."""
        self.rounds.append((steps, standings))
        self._surrogate, old = self._fit_surrogate(), self.leader
        leads = {each: self._lead(each, shortfall) for each in standings if each != old}
        backing = self._backing(list(leads))
        winners = [
            each for each, (gain, margin) in leads.items() if gain > (0 if each in backing else margin)
        ]
        winners.sort(key=lambda each: (-backing.get(each, 0), -leads[each][0]))
        self.leader = winners[0] if winners else old
        gains = {each: gain for each, (gain, _) in leads.items()} | {old: 0.0}
        self._carried = self._follow_ups(
            old, winners, sorted(standings, key=lambda each: -gains[each]), shortfall
        )

    def _follow_ups(
        self, old: Candidate, winners: Sequence[Candidate], ranked: Sequence[Candidate], shortfall: float
    ) -> list[Candidate]:
        """What the last round suggests trying next, the most promising first."""
        sampler, leader, standings, ideas = self.sampler, self.leader, self.rounds[-1][1], []
        ranked = [each for each in ranked if not sampler.drops_switch(each, leader)]
        # The rate matters most, so a change of it that won is pushed further at once.
        if climb := sampler.rates.position(leader.lr) - sampler.rates.position(old.lr):
            ideas.append(sampler.with_rate(leader, climb))
        if (plain := sampler.plain(old)) in standings and standings[plain].score < standings[old].score:
            ideas.append(sampler.plain(leader))
        regularized = [each for each in winners if each in ranked and each != sampler.plain(each)]
        if len(regularized) > 1:
            ideas.append(combined(old, *regularized[:3]))
        if sampler.total_strength(old) > sampler.total_strength(leader):
            ideas.append(old)
        # The recipe with the most to gain from longer training goes on whatever its rank.
        ideas.append(
            min(
                ranked,
                key=lambda each: standings[each].score - shortfall * standings[each].training_score / 2,
            )
        )
        at_new_rate = (
            each._replace(lr=leader.lr) if each.lr == old.lr else each for each in (*ideas, *ranked)
        )
        return [each for each in dict.fromkeys(at_new_rate) if each != leader]

    def _mutations(self, suggested: Sequence[Candidate]) -> Iterator[Candidate]:
        for mutation in self._untried:
            yield mutation(self.leader)
        yield from suggested
        while True:
            yield self.sampler.nearby(self.leader)

    def _fit_surrogate(self) -> Surrogate | None:
        rounds = [
            (steps, {each: own.score for each, own in standings.items()}) for steps, standings in self.rounds
        ]
        if sum(len(scores) for _, scores in rounds) < _FEWEST_FOR_A_SURROGATE:
            return None
        return Surrogate(self.sampler, rounds[-max(_MOST_FOR_A_SURROGATE // len(rounds[-1][1]), 1) :])

    def _backing(self, candidates: Sequence[Candidate]) -> dict[Candidate, float]:
        """The gains over the leader that the surrogate is fairly sure of. It cannot drop a switch."""
        if self._surrogate is None:
            return {}
        gains, covariance = self._surrogate.gains(candidates, self.leader)
        sure = gains - _SURROGATE_MARGIN * covariance.diagonal().clip(0) ** 0.5
        pairs = zip(candidates, sure.tolist(), strict=True)
        return {
            each: gain
            for each, gain in pairs
            if gain > 0 and not self.sampler.drops_switch(each, self.leader)
        }

    def _lead(self, candidate: Candidate, shortfall: float) -> tuple[float, float]:
        """By how much ``candidate`` beats the leader in rounds of this length, and by how much it must."""
        length = self.rounds[-1][0]
        meetings = [
            (standings[self.leader], standings[candidate])
            for steps, standings in self.rounds
            if steps > 0.7 * length and candidate in standings and self.leader in standings
        ]
        gains = np.concatenate([leader.blocks - own.blocks for leader, own in meetings])
        gain = float(gains.mean())
        if self.sampler.total_strength(candidate) < self.sampler.total_strength(self.leader) - _ALIKE:
            gain = _discounted(gain, meetings, shortfall)
        margin = _MARGIN_TO_DROP_A_SWITCH if self.sampler.drops_switch(candidate, self.leader) else _MARGIN
        return gain, margin * block_error(gains)


def _discounted(gain: float, meetings: Sequence[tuple[Standing, Standing]], shortfall: float) -> float:
    """A weaker recipe's lead at the final length: a head start shrinks, and extra overfitting grows."""
    leader, own = meetings[-1]
    if leader.training_score - own.score > _STALLED * abs(own.score):
        return gain  # a leader that has learned next to nothing has no gap, which is no merit
    if shortfall > _FAR_SHORT and own.gap > _OVERFITS * abs(own.score):
        return min(gain, 0.0)  # one that overfits this early has had its gains
    overfitting = max(float(np.mean([own.gap - leader.gap for leader, own in meetings])), 0.0)
    shrink = (1 - shortfall) ** 0.5
    head_start = _HEAD_START * abs(leader.score) * -math.log2(1 - shortfall)
    return min(gain, gain * shrink) - overfitting * (1 / shrink - 1) - head_start
