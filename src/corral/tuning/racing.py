"""Who runs in each round of a search, and who leads after it.

Every round is a set of whole training runs on one fold from one seed, so its losses compare in pairs.
Early rounds are short. Strong regularizers fit slowly and look worst there, which three rules allow for:
a weaker recipe's lead is projected to the final length, ties go to the stronger, and the recipe with the
most to gain from longer training goes on whatever its rank. Once there are trials enough, a surface
fitted to them all suggests entrants, and settles close contests.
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

_FEWEST_STEPS = 30
_ALIKE = 0.15  # a difference in total strength that is too small to change the pace of fitting
# Standard errors by which a challenger must win.
_STRONGER_WHEN_SHORT, _CONFIRMED, _FIRST_MEETING, _ONE_OF_MANY, _DROPS_SWITCH = 0.25, 0.5, 1.0, 2.0, 3.0
_HEAD_START = 0.004  # of the score: what a weaker recipe must also win by, for each doubling yet to come
_FAR_SHORT, _OVERFITS = 0.8, 0.3
_TRIALS_FOR_A_SURFACE, _MOST_ON_A_SURFACE, _BACKED = 12, 250, 0.75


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
        return self.score - self.training_score


class Race:
    """The state of a search between rounds. It follows from the seed and the trials alone.

    Attributes:
        useful_steps: Once the best recipes have peaked well before their end, twice what they last needed.
    """

    def __init__(self, sampler: Sampler, first: Candidate) -> None:
        self.sampler, self.leader = sampler, first
        self.rounds: list[tuple[int, dict[Candidate, Standing]]] = []
        self.useful_steps: int | None = None
        self._untried = sampler.portfolio()
        self._carried: list[Candidate] = []
        self._onward: list[Candidate] = []
        self._surface: Surrogate | None = None

    def entrants(self, size: int, steps: int) -> list[Candidate]:
        """The leader, those who did well in the last round, and new sampler from the leader."""
        longer = bool(self.rounds) and steps > 1.2 * self.rounds[-1][0]
        stronger = [self.sampler.shifted(self.leader)] * longer
        favourite, *bets = self._surface.suggest(self.leader, 2 * size) if self._surface else [self.leader]
        known = [self.leader, *self._onward, favourite, *self._carried[: max(size // 4, 2)], *stronger]
        tried = {point for length, trials in self.rounds if length == steps for point in trials}
        new = islice(self._new_points(bets), 20 * size)
        points: dict[Candidate, None] = {}
        for point in chain(known, (point for point in new if point not in tried)):
            points[point] = None
            if len(points) == size:
                break
        return list(points)

    def record(self, steps: int, trials: dict[Candidate, Standing], shortfall: float) -> None:
        """Take a round in. ``shortfall`` is the share of the final length that its runs lacked."""
        refining = any(length >= steps for length, _ in self.rounds)
        self.rounds.append((steps, trials))
        old = self.leader
        self._surface = self._fit_surface()
        one_of_many = refining or self._surface is not None
        leads = {point: self._lead(point, shortfall, one_of_many) for point in trials if point != old}
        backing = self._backing(list(leads))
        winners = [point for point, (gain, bar) in leads.items() if gain > (0 if point in backing else bar)]
        winners.sort(key=lambda point: (-backing.get(point, 0), -leads[point][0]))
        self.leader = winners[0] if winners else old
        # The rate matters most, so a change of it that won is tried again at once.
        climb = self.sampler.rates.position(self.leader.lr) - self.sampler.rates.position(old.lr)
        self._onward = [self.sampler.with_rate(self.leader, climb)] if climb else []
        self._note_stops(steps, trials)
        gains = {point: gain for point, (gain, _) in leads.items()} | {old: 0.0}
        ranked = sorted(
            (point for point in trials if not self.sampler.drops_switch(point, self.leader)),
            key=lambda point: -gains[point],
        )
        hopeful = min(ranked, key=lambda p: trials[p].score - shortfall * trials[p].training_score / 2)
        regularized = [point for point in winners if point in ranked and point != self.sampler.plain(point)]
        merged = [combined(old, *regularized[:3])] if len(regularized) > 1 else []
        plain = self.sampler.plain(old)
        if plain in trials and trials[plain].score < trials[old].score:  # so it may beat the new leader too
            merged.insert(0, self.sampler.plain(self.leader))
        deposed = [old] * (self.sampler.total_strength(old) > self.sampler.total_strength(self.leader))
        carried = [*merged, *deposed, hopeful, *ranked]
        if climb:
            carried = [
                point._replace(lr=self.leader.lr) if point.lr == old.lr else point for point in carried
            ]
        self._carried = [point for point in dict.fromkeys(carried) if point != self.leader]

    def _new_points(self, bets: Sequence[Candidate]) -> Iterator[Candidate]:
        for move in self._untried:
            yield move(self.leader)
        yield from bets
        while True:
            yield self.sampler.nearby(self.leader)

    def _fit_surface(self) -> Surrogate | None:
        rounds = [(steps, {p: trial.score for p, trial in trials.items()}) for steps, trials in self.rounds]
        if sum(len(scores) for _, scores in rounds) < _TRIALS_FOR_A_SURFACE:
            return None
        return Surrogate(self.sampler, rounds[-max(_MOST_ON_A_SURFACE // len(rounds[-1][1]), 1) :])

    def _backing(self, points: Sequence[Candidate]) -> dict[Candidate, float]:
        """The gains over the leader that the surface is fairly sure of. It cannot drop a switch."""
        if self._surface is None:
            return {}
        gains, covariance = self._surface.gains(points, self.leader)
        sure = gains - _BACKED * covariance.diagonal().clip(0) ** 0.5
        pairs = zip(points, sure.tolist(), strict=True)
        return {p: gain for p, gain in pairs if gain > 0 and not self.sampler.drops_switch(p, self.leader)}

    def _note_stops(self, steps: int, trials: dict[Candidate, Standing]) -> None:
        best = [trials[self.leader], *sorted(trials.values(), key=lambda trial: trial.score)[:3]]
        share = max(trial.stop / trial.steps for trial in best)
        if share < 0.5 or self.useful_steps:
            self.useful_steps = max(round(2 * share * steps), steps // 3, _FEWEST_STEPS)

    def _lead(self, point: Candidate, shortfall: float, one_of_many: bool) -> tuple[float, float]:
        """By how much ``point`` beats the leader, and by how much it must."""
        length = self.rounds[-1][0]
        pairs = [
            (trials[self.leader], trials[point])
            for steps, trials in self.rounds
            if steps > 0.7 * length and point in trials and self.leader in trials
        ]
        gains = np.concatenate([np.subtract(leader.blocks, own.blocks) for leader, own in pairs])
        gain, error = float(gains.mean()), block_error(gains)
        bar = _CONFIRMED if len(pairs) > 1 else _ONE_OF_MANY if one_of_many else _FIRST_MEETING
        extra_weight = self.sampler.total_strength(point) - self.sampler.total_strength(self.leader)
        if extra_weight < -_ALIKE:
            # With longer training a head start shrinks, and extra overfitting grows.
            overfitting = np.mean([own.gap - leader.gap for leader, own in pairs]).clip(0)
            shrink = (1 - shortfall) ** 0.5
            gain = min(gain, gain * shrink) - float(overfitting) * (1 / shrink - 1)
            gain += _HEAD_START * abs(pairs[-1][0].score) * math.log2(1 - shortfall)
            # One that overfits this early has had its gains, whatever the leader's gap is as yet.
            if shortfall > _FAR_SHORT and pairs[-1][1].gap > _OVERFITS * abs(pairs[-1][1].score):
                gain = min(gain, 0.0)
        elif extra_weight > 0 and shortfall > 0.4 and not one_of_many:
            bar = _STRONGER_WHEN_SHORT
        return gain, error * (_DROPS_SWITCH if self.sampler.drops_switch(point, self.leader) else bar)
