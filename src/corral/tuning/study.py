"""A search from start to end: race, then train the winner, both to judge it and on every row."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import count
from typing import Any

import numpy as np
from torch import nn

from corral.core import Recipe
from corral.core.trees import tensors
from corral.errors import CorralError
from corral.training.budget import Budget
from corral.tuning.journal import Journal, digest
from corral.tuning.lab import Job, Lab
from corral.tuning.material import Fold, Folds
from corral.tuning.moves import Moves, Point
from corral.tuning.planning import Pace, Plan, measure_pace
from corral.tuning.racing import Race, Trial
from corral.tuning.scoring import WORKABLE, Outcome
from corral.tuning.space import Scale, Space
from corral.tuning.traits import sharpen

_CLOSING_SHARE, _LONGEST_CLOSING = 0.03, 1.5  # of the time left, and in seconds: kept for the result
_FEWEST_ENTRANTS = 4
_LEEWAY = 1.1  # for a round, as runs that the clock cuts unevenly do not compare
_NEAR_THE_PEAK = 0.75
_UNBACKED_PATIENCE = 2.0
_HURRIED = 0.8  # of the time that the final training would like
_SEQUEL_LENGTH, _SEQUEL_RATE = 0.55, 0.7  # as shares of the judged run's


@dataclass(frozen=True)
class Trained:
    """A judged run and, on every row, perhaps a twin that runs as it does or a sequel that runs after it.

    Attributes:
        inherited: The steps of the judged run that the sequel goes on from.
    """

    lab: Lab
    job: Job
    outcome: Outcome
    twin: Outcome | None = None
    sequel: Outcome | None = None
    inherited: int = 0

    @property
    def score(self) -> float:
        return self.outcome.scores(*self.outcome.choice())[0]

    def models(self) -> list[nn.Module]:
        """The judged network and then the one on every row, stopped and calibrated by the held-out rows."""
        stop, factor = self.outcome.choice()
        states, twin = [self.outcome.states[stop]], self.twin
        if twin and stop in twin.states and twin.steps[stop] >= self.outcome.steps[stop] / 2:
            states += [twin.states[stop]] * (not _diverged(twin.states[stop]))
        if self.sequel:
            states.append(self.sequel.states[0])
        models = [self.lab.build(0).eval() for _ in states]
        for model, state in zip(models, states, strict=True):
            model.load_state_dict(state)
            if self.lab.traits.logit_layer is not None:
                sharpen(model, self.lab.traits.logit_layer, self.outcome.sharpness[factor])
        return models


@dataclass
class Study:
    """One search. Its callers size it, and then call ``run_race`` and ``finish``.

    Attributes:
        best: The best network trained so far, which is what Ctrl-C leaves.
        work: The steps taken by all networks together.
        resumed: How many trials came from the journal.
    """

    lab: Lab
    folds: Folds
    space: Space
    rates: Scale
    seed: int
    budget: Budget
    journal: Journal = field(default_factory=Journal)
    first_rate: float | None = None
    best: Trained | None = None
    work: int = 0
    resumed: int = 0

    def __post_init__(self) -> None:
        self.moves = Moves(self.space, self.rates, self.seed, self.first_rate)
        self.race = Race(self.moves, self.moves.first(epochs=np.inf))

    def job(self, point: Point, fold: Fold, occasion: int, **options: Any) -> Job:
        seed = int(np.random.SeedSequence([self.seed, occasion]).generate_state(1)[0])
        return Job(self.space.recipe(point.strengths), point.lr, fold, seed, **options)

    def remembered(self, key: str, value: Any) -> Any:
        """What was decided before a kill, or else ``value``. A measured speed would decide otherwise now."""
        if key not in self.journal.entries and not self.budget.interrupted:
            self.journal.add(key, value)
        return self.journal.entries.get(key, value)

    def pace(self, lab: Lab, stack: bool) -> Pace:
        return measure_pace(lab, self.job(self.race.leader, self.folds.check, 0), self.budget, stack)

    def final_waves(self, lab: Lab) -> int:
        return lab.waves(1 if self.folds.everything is None else 2, self.budget, stack=False)

    def run_race(self, plan: Plan, rounds: int | None, pace: Pace | None, final_seconds: float) -> None:
        """Run ``rounds`` rounds, or as many as leave ``final_seconds`` for training of the planned length."""
        epochs = plan.final_steps * self.lab.batch_size / len(self.folds.check.train)
        self.race = race = Race(self.moves, self.moves.first(epochs))
        for index in count() if rounds is None else range(rounds):
            if (planned := plan.round(index)) is None or self.budget.interrupted:
                return
            final_steps = self._at_most(plan.final_steps)
            size, steps = planned[0], min(planned[1], final_steps)
            seconds = self.budget.share(1)
            if seconds is not None and pace is not None:
                seconds -= final_seconds * final_steps / plan.final_steps
                size, steps = self._affordable(size, steps, seconds / pace.seconds(steps))
            size, steps = self.journal.entries.get(f"round {index}", (size, steps))
            if not steps or len(points := race.entrants(size, steps)) < 2:
                return
            self.remembered(f"round {index}", [size, steps])
            trials, latest = self._run_round(index, points, steps, seconds and max(_LEEWAY * seconds, 0.01))
            if len(trials) == len(points):
                race.record(steps, trials, shortfall=1 - steps / final_steps)
                pace = latest or pace

    def _affordable(self, size: int, steps: int, waves: float) -> tuple[int, int]:
        """A round that fits the time of so many ``waves``: narrower if it can be, else shorter, or none."""
        while size > _FEWEST_ENTRANTS and 1 < self.lab.waves(size, self.budget) > waves:
            size -= 1
        share = min(waves / self.lab.waves(size, self.budget), 1)
        return size, int(steps * share) if share > 0.55 else 0

    def _seconds_left(self) -> float | None:
        left = self.budget.share(1)
        return left and left - min(_CLOSING_SHARE * left, _LONGEST_CLOSING)

    def _at_most(self, steps: int) -> int:
        return min(self.race.useful_steps or steps, steps)

    def finish(self, lab: Lab, steps: int, pace: Pace | None = None, one_model: bool = False) -> Trained:
        """Train the leader for as many of ``steps`` as are useful, or for the time that is left.

        Where ``one_model`` is wanted and a twin would halve its time, the judged run gets a sequel instead.
        """
        steps = self._at_most(steps)
        if not self.budget.interrupted:
            folds = [self.folds.check, *filter(None, [self.folds.everything])]
            jobs = [
                self.job(self.race.leader, fold, 10**6 + k, keep_states=True) for k, fold in enumerate(folds)
            ]
            seconds = self._seconds_left()
            waves, hurried = self.final_waves(lab), False
            if seconds is not None and pace is not None:
                seconds = max(seconds - pace.checkpoint, 0.01)
                hurried = seconds < _HURRIED * waves * steps * pace.step
            if one_model and waves > 1 and hurried:
                final = self._with_sequel(lab, jobs, steps, seconds or 0.0)
            else:
                outcomes = lab.run(jobs, steps, self.budget, seconds=seconds, stack=False)
                final = Trained(lab, jobs[0], self._wary(outcomes[0]), next(iter(outcomes[1:]), None))
            runs = final.outcome, final.twin, final.sequel
            self.work += sum(each.steps[-1] for each in runs if each and each.steps)
            if not self.budget.interrupted and final.score < WORKABLE:
                self.best = final
            else:
                self._offer(final, leading=True)
        if self.best is not None:
            return self.best
        if self.budget.interrupted:
            raise KeyboardInterrupt
        raise CorralError("Training diverged with every recipe. Lower lr, or check the data for NaN.")

    def _wary(self, outcome: Outcome) -> Outcome:
        """Of many checkpoints on one small fold, some lead by chance. Doubt them if no trial did so."""
        contradicted = self.race.rounds and not self.race.useful_steps
        return replace(outcome, patience=_UNBACKED_PATIENCE) if contradicted else outcome

    def _with_sequel(self, lab: Lab, jobs: list[Job], steps: int, seconds: float) -> Trained:
        run, whole = partial(lab.run, budget=self.budget, stack=False), 1 + _SEQUEL_LENGTH
        (outcome,) = run(jobs[:1], math.ceil(steps / whole), seconds=seconds / whole)
        judged = Trained(lab, jobs[0], outcome := self._wary(outcome))
        if self.budget.interrupted or not judged.score < WORKABLE:
            return judged
        stop, last = outcome.choice()[0], len(outcome.steps) - 1
        peak, more = outcome.steps[stop], _SEQUEL_LENGTH * outcome.steps[last]
        if peak < more / _NEAR_THE_PEAK:
            # It overfitted early, so there is time to start anew, at a rate that gets no further than it did.
            job, inherited = replace(jobs[1], lr=jobs[1].lr * min(peak / more, 1)), 0
        else:
            stop -= stop < last and stop > 0  # from before a peak
            job = replace(jobs[1], lr=_SEQUEL_RATE * jobs[1].lr, start=outcome.states[stop])
            inherited = outcome.steps[stop]
        left = max(self._seconds_left() or 0, 0.01)
        (sequel,) = run([job], math.ceil(_SEQUEL_LENGTH * steps / whole), seconds=left, checkpoints=1)
        if self.budget.interrupted or _diverged(sequel.states[0]):  # cut short, it is left at a high rate
            return judged
        return replace(judged, sequel=sequel, inherited=inherited)

    def trials(self) -> Iterator[tuple[Recipe, Point, Trial]]:
        for _, trials in self.race.rounds:
            yield from ((self.space.recipe(p.strengths), p, trial) for p, trial in trials.items())

    def _run_round(
        self, index: int, points: list[Point], steps: int, seconds: float | None
    ) -> tuple[dict[Point, Trial], Pace | None]:
        fold, paces = self.folds.racing[index % len(self.folds.racing)], []
        keys = {point: f"trial {index} {point}" for point in points}
        waiting = [point for point in points if keys[point] not in self.journal.entries]
        self.resumed += len(points) - len(waiting)
        jobs = [self.job(point, fold, index) for point in waiting]
        key_of = {id(job): keys[point] for job, point in zip(jobs, waiting, strict=True)}

        def on_finish(job: Job, outcome: Outcome) -> None:
            self._offer(Trained(self.lab, job, replace(outcome)), key_of[id(job)] == keys[self.race.leader])
            outcome.states = {}
            if not self.budget.interrupted:
                paces.append(outcome.pace)
                self.journal.add(key_of[id(job)], asdict(Trial.of(outcome, index, fold.units)))

        if jobs:
            self.lab.run(jobs, steps, self.budget, seconds=seconds, on_finish=on_finish)
        entries = self.journal.entries
        trials = {point: Trial(**entries[key]) for point, key in keys.items() if key in entries}
        self.work += sum(trial.steps for trial in trials.values())
        return trials, Pace(*np.mean(paces, 0).tolist()) if paces else None

    def _offer(self, new: Trained, leading: bool) -> None:
        """Scores compare only within a fold. On another, the leader takes over once it has run as long."""
        if not new.outcome.states or not new.score < WORKABLE:
            return
        old = self.best
        if old is None or (
            new.score < old.score
            if new.job.fold is old.job.fold
            else leading and new.outcome.steps[-1] >= old.outcome.steps[-1]
        ):
            self.best = new


def _diverged(state: dict[str, Any]) -> bool:
    return any(values.isnan().any() for values in tensors(state))  # a mask may hold infinity


def identify(lab: Lab, folds: Folds, *settings: Any) -> str:
    """A digest of all that a search's trials depend on. Of a ``Dataset``, it reads the judged rows only."""
    model, folds_used = lab.build(0), [folds.check, *folds.racing]
    data = [each.tensors for each in (lab.material, lab.unlabelled) if each is not None]
    rows = [[fold.train, fold.held, fold.seen] for fold in folds_used]
    shared = [lab.loss, lab.optimizer, lab.metric, lab.batch_size, lab.unlabelled and lab.unlabelled.rows]
    return digest([model, *tensors([model.state_dict(), data, rows]), *shared, *settings])
