"""A search from start to end: race, then train the winner twice, once to judge it and once on every row."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from itertools import count
from typing import Any

import numpy as np
from torch import nn

from corral.core import Recipe
from corral.core.trees import tensors
from corral.errors import CorralError
from corral.training.parallel import Budget
from corral.tuning.journal import Journal, digest
from corral.tuning.lab import Job, Lab
from corral.tuning.material import Fold, Folds
from corral.tuning.moves import Moves, Point
from corral.tuning.planning import Pace, Plan, measure_pace
from corral.tuning.racing import Race, Trial
from corral.tuning.scoring import WORKABLE, Outcome
from corral.tuning.space import Scale, Space
from corral.tuning.traits import sharpen

_CLOSING_SHARE = 0.03  # of the time left, kept for building the result


@dataclass(frozen=True)
class Trained:
    """A judged run, and its twin on every row if there is one."""

    lab: Lab
    job: Job
    outcome: Outcome
    twin: Outcome | None = None

    @property
    def score(self) -> float:
        return self.outcome.scores(*self.outcome.choice())[0]

    def models(self) -> list[nn.Module]:
        """The judged network and then its twin, stopped and calibrated as the held-out rows suggest."""
        stop, factor = self.outcome.choice()
        models = []
        for outcome in (self.outcome, self.twin):
            if outcome is None or stop not in outcome.states:
                continue
            state, cut_short = outcome.states[stop], outcome.steps[stop] < self.outcome.steps[stop] / 2
            if outcome is self.outcome or not (cut_short or _diverged(state)):
                models.append(self.lab.build(0).eval())
                models[-1].load_state_dict(state)
                if self.lab.traits.logit_layer is not None:
                    sharpen(models[-1], self.lab.traits.logit_layer, self.outcome.sharpness[factor])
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
    best: Trained | None = None
    work: int = 0
    resumed: int = 0

    def __post_init__(self) -> None:
        self.moves = Moves(self.space, self.rates, self.seed)
        self.race = Race(self.moves, self.moves.first(epochs=np.inf))

    def job(self, point: Point, fold: Fold, occasion: int, **options: bool) -> Job:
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
                affordable = int(
                    seconds / pace.seconds(0.9 * steps) / self.lab.waves(size, self.budget) * steps
                )
                steps = min(steps, affordable) if affordable > 0.55 * steps else 0
            size, steps = self.journal.entries.get(f"round {index}", (size, steps))
            if not steps or len(points := race.entrants(size, steps)) < 2:
                return
            self.remembered(f"round {index}", [size, steps])
            trials, latest = self._run_round(index, points, steps, seconds and max(seconds, 0.01))
            if len(trials) == len(points):
                race.record(steps, trials, shortfall=1 - steps / final_steps)
                pace = latest or pace

    def _at_most(self, steps: int) -> int:
        return min(self.race.useful_steps or steps, steps)

    def finish(self, lab: Lab, steps: int, checkpoint_seconds: float = 0.0) -> Trained:
        """Train the leader for as many of ``steps`` as are useful, or for the time that is left."""
        steps = self._at_most(steps)
        if not self.budget.interrupted:
            folds = [self.folds.check, *filter(None, [self.folds.everything])]
            jobs = [
                self.job(self.race.leader, fold, 10**6 + k, keep_states=True) for k, fold in enumerate(folds)
            ]
            seconds = self.budget.share(1 - _CLOSING_SHARE)
            if seconds is not None:
                seconds = max(seconds - checkpoint_seconds * self.final_waves(lab), 0.01)
            final = Trained(lab, jobs[0], *lab.run(jobs, steps, self.budget, seconds=seconds, stack=False))
            self.work += sum(each.steps[-1] for each in (final.outcome, final.twin) if each and each.steps)
            if not self.budget.interrupted and final.score < WORKABLE:
                self.best = final
            else:
                self._offer(final, leading=True)
        if self.best is not None:
            return self.best
        if self.budget.interrupted:
            raise KeyboardInterrupt
        raise CorralError("Training diverged with every recipe. Lower lr, or check the data for NaN.")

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
