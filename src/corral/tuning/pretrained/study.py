"""A search for a pretrained model from start to end: a race on one fold, then the final runs."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from corral.errors import CorralError
from corral.families.module import has_diverged
from corral.trials.types import NO_ROWS, State
from corral.tuning.folds import Folds
from corral.tuning.pretrained.averaging import MeanState
from corral.tuning.pretrained.candidates import Candidate, Move
from corral.tuning.pretrained.tuner import FineTuner, Outcome
from corral.tuning.proposals import takes_step
from corral.validation.calibration import fit_inverse_temperature
from corral.validation.flattery import flattery_warning
from corral.validation.splits import Split

_GUARD_LENGTH = 0.25  # of the other trials'
_FINAL_RUNS = 3.5  # the work that the race leaves, in runs of the leader
_FEWEST_FINAL_RUNS = 2.25
_MOST_REFITS = 3
_HURRIED = 0.6  # the least share of its length that a refit may have
_SHARE_IF_UNDERFIT = 0.55  # of all the work: what the race then leaves
_LONGEST_IF_UNDERFIT = 4  # times the leader's length
_CONTINUATION_LENGTH = 0.5  # of the scored run's
_CONTINUATION_RATE = 0.7


class Record(NamedTuple):
    """A finished trial of the race. ``kind`` names a control, or is ``"candidate"``."""

    round: int
    kind: str
    outcome: Outcome


@dataclass
class Result:
    """The best model so far.

    Attributes:
        scored: The run whose validation rows give the estimate.
        weights: Calibrated, and perhaps the mean of several runs.
        steps: Those of the last run on every row, with any that it went on from.
        rows: How many that run trained on.
    """

    scored: Outcome
    weights: MeanState
    inverse_temperature: float
    steps: int
    rows: int
    continued: bool = False


@dataclass
class PretrainedStudy:
    """One search. ``run`` conducts it.

    Attributes:
        best: What Ctrl-C leaves.
        averaging_gains: For each mean of two models that was scored, how much better it did than they do.
    """

    tuner: FineTuner
    folds: Folds
    on_record: Callable[[Record], None]
    records: list[Record] = field(default_factory=list)
    leader: Outcome | None = None
    best: Result | None = None
    averaging_gains: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    _soup_outcome: Outcome | None = None

    def __post_init__(self) -> None:
        self.family, self.candidates = self.tuner.family, self.tuner.candidates
        self.allowance, self._all_work = self.tuner.allowance, self.tuner.allowance.left

    @cached_property
    def racing(self) -> Split:
        return self.tuner.shortened(self.folds.racing[0])

    @cached_property
    def scoring(self) -> Split:
        return self.tuner.shortened(self.folds.scoring)

    def run(self, rounds: int, guard: bool) -> None:
        """Odd rounds tune the optimization, and even rounds the regularizers."""
        self._try_controls(guard)
        for index in range(rounds):
            for alternatives in self.candidates.moves(regularizers=index % 2 == 1):
                any(self._climb(index, move) for move in alternatives)
        if self.leader is not None and not self.leader.standing.diverged:
            self._check_dependence(self.leader.candidate)
            self._finish(self.leader)
        if self.best is None and not self.allowance.budget.interrupted:
            raise CorralError("Training diverged in every trial. Lower lr, or check the data for NaN.")

    def _try_controls(self, guard: bool) -> None:
        """The first candidate leads until it is clearly beaten, since a small fold is a noisy judge."""
        first, plain, probe = self.candidates.first(), self.candidates.plain(), self.candidates.probe()
        probed = None if probe is None else self._try(0, "probe", probe)
        if probed is None or self._affords(first):
            tuned = self._try(0, "plain" if first == plain else "candidate", first)
            if tuned is not None and not (probed is not None and probed.beats(tuned)):
                self.leader = tuned
        if plain != first and self._affords(plain, control=True):
            self._try(0, "plain", plain)
        short = replace(self.candidates.guard(), steps=math.ceil(_GUARD_LENGTH * plain.steps))
        if guard and self._affords(short, control=True):
            self._try(0, "from scratch", short)

    def _climb(self, index: int, move: Move) -> bool:
        """Repeat ``move`` for as long as it wins, and say whether it did once."""
        won = False
        while (base := self._best_fine_tune) is not None:
            candidate = move(base.candidate)
            tried = any(record.outcome.candidate == candidate for record in self.records)
            if tried or not self._affords(candidate) or not self._applies(candidate, base.candidate):
                break
            outcome = self._try(index, "candidate", candidate)
            if outcome is None or self._best_fine_tune is not outcome:
                break
            won = True
        return won

    @property
    def _best_fine_tune(self) -> Outcome | None:
        """The leader or, while that is the probe, the best of those that started from it."""
        if self.leader is None or not self.leader.candidate.is_probe:
            return self.leader
        outcomes = [record.outcome for record in self.records if record.kind == "candidate"]
        return min(outcomes, key=lambda each: each.standing.score, default=None)

    def _applies(self, candidate: Candidate, base: Candidate) -> bool:
        """Whether the model and the loss allow a part that comes on."""
        if candidate.strengths.count(None) >= base.strengths.count(None):
            return True
        return takes_step(self.family, *self.candidates.config(candidate).recipe)

    def _affords(self, candidate: Candidate, control: bool = False) -> bool:
        """Whether the final runs keep their work, whichever of it and the leader wins."""
        if self.allowance.budget.spent or self.leader is None:
            return False
        work, leading = (self.tuner.work(each, self.racing) for each in (candidate, self.leader.candidate))
        if control:
            kept = _FEWEST_FINAL_RUNS * leading
        elif self.leader.underfits:
            kept = max(_SHARE_IF_UNDERFIT * self._all_work, (1 + _CONTINUATION_LENGTH) * work)
        else:
            kept = max(_FINAL_RUNS * leading, _FEWEST_FINAL_RUNS * work)
        return work + kept <= self.allowance.left

    def _try(self, index: int, kind: str, candidate: Candidate) -> Outcome | None:
        if (run := self.tuner.score(candidate, self.racing, resume=True)) is None:
            return None
        outcome, state = run
        if self.leader is None or outcome.beats(self.leader):
            self.leader = outcome
        if state is not None and not outcome.standing.diverged:
            self._add_to_soup(outcome, state)
        self.records.append(Record(index, kind, outcome))
        self.on_record(self.records[-1])
        return outcome

    def _add_to_soup(self, outcome: Outcome, state: State) -> None:
        """A greedy soup, a trial at a time: keep the best of the soup, the new weights and their mean.

        With the probe in it, this also interpolates between the pretrained weights and the tuned ones.
        """
        factor = outcome.trained.inverse_temperature
        alone = MeanState(self.family.template, self.family.calibrated(state, factor))
        options, soup = [(outcome, alone)], self._soup_outcome
        if self.best is not None and soup is not None:
            if _lie_close(outcome.candidate, soup.candidate):
                options += [(soup, self.best.weights), *self._mixed(soup, self.best.weights, outcome, alone)]
            elif outcome is self.leader:
                self.averaging_gains.clear()
            else:
                return
        self._soup_outcome, weights = min(options, key=lambda option: option[0].standing.score)
        leader = self.leader or outcome
        self.best = Result(leader, weights, factor, leader.standing.steps, len(self.racing.train))

    def _mixed(
        self, soup: Outcome, weights: MeanState, outcome: Outcome, alone: MeanState
    ) -> list[tuple[Outcome, MeanState]]:
        if self.allowance.budget.spent:
            return []
        mean, candidate = weights.including(alone.state), replace(outcome.candidate, steps=0)
        if (run := self.tuner.score(candidate, self.racing, start=mean.state, keep_state=False)) is None:
            return []
        mixed, share = run[0], 1 / mean.count
        apart = share * outcome.standing.loss + (1 - share) * soup.standing.loss
        self.averaging_gains.append(apart - mixed.standing.loss)
        factor = mixed.trained.inverse_temperature
        return [(mixed, replace(mean, state=self.family.calibrated(mean.state, factor)))]

    def _check_dependence(self, leader: Candidate) -> None:
        """If the rows look dependent, compare a model on a split that heeds that and on a random one."""
        candidate = self.candidates.probe() or leader
        twice = replace(candidate, steps=2 * candidate.steps)
        if (dependence := self.folds.dependence) is None or not self._affords(twice, control=True):
            return
        losses = []
        for split in self.folds.comparison:
            if (run := self.tuner.score(candidate, self.tuner.shortened(split), keep_state=False)) is None:
                return
            losses.append(run[0].trained.losses_by_row)
        if (warning := flattery_warning(dependence, *losses, heeded=self.folds.forward)) is not None:
            self.warnings.append(warning)

    def _finish(self, leader: Outcome) -> None:
        """Score the winner on rows that did not choose it, and then train it on every row."""
        winner, continues = self._plan_final_runs(leader)
        out_of_time = self.allowance.left <= 0 or winner.steps < leader.standing.steps / 2
        if out_of_time and self.best is not None:
            return
        if (run := self.tuner.score(winner, self.scoring, 1)) is None or run[0].standing.diverged:
            return
        (scored, state), run = run, None
        assert state is not None
        factor = _pooled_inverse_temperature([scored, leader] if winner == leader.candidate else [scored])
        averages = sum(self.averaging_gains) > 0 and not continues and not winner.is_probe
        weights = MeanState(self.family.template, self.family.calibrated(state, factor))
        if averages and self.best is not None:
            weights = weights.including(self.best.weights.state)
        self.best = Result(scored, weights, factor, scored.standing.steps, len(self.scoring.train))
        del weights
        state = state if continues else None
        if self.folds.every_row is not None or averages:
            split = self.folds.every_row or Split(self.scoring.train, NO_ROWS)
            self._refit(self.best, split, averages, state)

    def _plan_final_runs(self, leader: Outcome) -> tuple[Candidate, bool]:
        """What to score, and whether that run goes on with every row, which takes less than a new one."""
        winner, evaluation = leader.candidate, self.tuner.evaluation_work(self.scoring)
        runs = (self.allowance.left - evaluation) / (self.tuner.work(winner, self.scoring) - evaluation)
        refits = self.folds.every_row is not None
        if winner.is_probe or (runs >= (2 if refits else 1) and not leader.underfits):
            return winner, False
        whole = 1 + _CONTINUATION_LENGTH if refits else 1
        stretch = min(runs / whole, _LONGEST_IF_UNDERFIT if leader.underfits else 1)
        steps = min(winner.steps * stretch, self.candidates.most_steps / whole)
        return replace(winner, steps=max(round(steps), 1)), True

    def _refit(self, best: Result, split: Split, averages: bool, start: State | None) -> None:
        """Train on every row: on from ``start`` if there is one, and several times if means have won."""
        winner, inherited = best.scored.candidate, 0 if start is None else best.steps
        if start is None:
            winner = replace(winner, steps=round(best.steps * len(split.train) / best.rows))
        else:
            steps = math.ceil(_CONTINUATION_LENGTH * best.steps)
            winner = replace(winner, steps=steps, lr=_CONTINUATION_RATE * winner.lr)
        for index in range(_MOST_REFITS if averages else 1):
            if not winner.is_probe and self.allowance.left < _HURRIED * self.tuner.work(winner, split):
                return
            if (run := self.tuner.train(winner, split, 2 + index, start=start)) is None:
                return
            snapshot = run[1].snapshots.pop()
            if snapshot.state is None or has_diverged(snapshot):
                return
            state, snapshot.state = self.family.calibrated(snapshot.state, best.inverse_temperature), None
            best.weights = (
                best.weights.including(state) if averages else MeanState(self.family.template, state)
            )
            best.steps, best.rows = inherited + snapshot.step, len(split.train)
            best.continued = start is not None
            del state


def _lie_close(one: Candidate, other: Candidate) -> bool:
    """Weights can be averaged if they started alike, and were not trained as if from scratch."""
    settings = one.settings, other.settings
    return settings[0].head == settings[1].head and all(each.frozen_blocks is not None for each in settings)


def _pooled_inverse_temperature(outcomes: list[Outcome]) -> float:
    evaluations = [each.trained.scored.validation for each in outcomes]
    return fit_inverse_temperature(
        np.concatenate([each.losses for each in evaluations], -1),
        np.concatenate([each.weights for each in evaluations]),
    )
