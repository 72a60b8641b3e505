"""A search from start to end: race the candidates, then train the winner."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from corral.errors import CorralError
from corral.families.module import ModuleFamily, has_diverged
from corral.training.budget import Budget
from corral.trials.journal import Journal
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial, TrialConfig, TrialResult
from corral.tuning.final import Trained, snapshot_marks, train_and_continue, train_side_by_side
from corral.tuning.folds import Folds, training_sample
from corral.tuning.planning import RacePlan, Speed, timed_plan
from corral.tuning.racing import Race, Standing
from corral.tuning.rates import Rates
from corral.tuning.sampler import Candidate, Sampler
from corral.tuning.space import Space
from corral.validation.estimates import block_error
from corral.validation.flattery import flattery_warning
from corral.validation.splits import Split

_CLOSING_SHARE = 0.03  # of the time left: kept for building the result
_LONGEST_CLOSING = 1.5  # in seconds
_TIMING_SHARE = 0.012
_LONGEST_TIMING = 2.0  # in seconds
_DEPENDENCE_SHARE = 0.15  # of the time left
_FEWEST_ENTRANTS = 4
_FEWEST_STACKED = 5
_LEEWAY = 1.1  # for a round, as runs that the clock cuts unevenly do not compare
_UNBACKED_PATIENCE = 2.0  # in standard errors
_HURRIED = 0.8  # of the time that the final training would like
_CLEARLY_WORSE = 3.0  # in standard errors
_FAR_WORSE = 0.25  # as a share of the score
_RETREAT = 0.4  # along the range of rates
_FINAL_SEEDS = 10**6


@dataclass(frozen=True)
class Record:
    """A finished trial of the race."""

    round: int
    candidate: Candidate
    config: TrialConfig
    standing: Standing


@dataclass
class Study:
    """One search. Its callers size it, and then call ``run_race`` and ``finish``.

    Attributes:
        best: The best network trained so far, which is what Ctrl-C leaves.
        steps_taken: By all networks together.
        resumed: How many trials came from the journal.
        warnings: Sentences on why the estimate may flatter.
    """

    family: ModuleFamily
    folds: Folds
    space: Space
    rates: Rates
    seed: int
    budget: Budget
    workers: int
    journal: Journal = field(default_factory=Journal)
    on_steps: Callable[[int], None] = lambda count: None
    on_record: Callable[[Record], None] = lambda record: None
    records: list[Record] = field(default_factory=list)
    best: Trained | None = None
    steps_taken: int = 0
    resumed: int = 0
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.sampler = Sampler(self.space, self.rates.scale, self.seed, self.rates.first)
        self.first = self.sampler.first(epochs=np.inf)
        self.race = Race(self.sampler, self.first)

    @cached_property
    def runner(self) -> TrialRunner:
        return TrialRunner(self.family, self.workers, self.budget, self.journal, self.on_steps)

    @property
    def stacked(self) -> bool:
        return self.runner.stack_size(self.config(self.first, 1)) >= _FEWEST_STACKED

    def config(self, candidate: Candidate, steps: int) -> TrialConfig:
        return TrialConfig(
            self.space.recipe(candidate.strengths), candidate.lr, steps, self.family.setup.batch_size
        )

    def trial(self, candidate: Candidate, steps: int, split: Split, occasion: int) -> Trial:
        """The trials of one occasion share a seed, so that they compare in pairs."""
        seed = int(np.random.SeedSequence([self.seed, occasion]).generate_state(1)[0])
        return Trial(self.config(candidate, steps), split, seed)

    def runs_in_turn(self, count: int, stack: bool = True) -> int:
        return self.runner.runs_in_turn(count, self.config(self.first, 1), stack)

    def final_runs_in_turn(self) -> int:
        return self.runs_in_turn(1 if self.folds.every_row is None else 2, stack=False)

    def measure_speed(self, stack: bool) -> Speed:
        """Train for a moment, in as many copies as will later run at once."""
        trial = self.trial(self.first, 10**9, self.folds.scoring, 0)
        copies = min(self.runner.trials_at_once(trial.config, stack), 16 if stack else 2)
        seconds = min(self.budget.seconds_left(_TIMING_SHARE) or 0, _LONGEST_TIMING)
        return _speed(self.runner.run([trial] * copies, seconds=seconds, stack=stack)) or Speed(1.0, 0.0)

    def timed_plan(self, speed: Speed, seconds: float, final_steps: int, **options: int) -> RacePlan:
        return timed_plan(speed, seconds, final_steps, self.stacked, self.runs_in_turn, **options)

    def run_race(self, plan: RacePlan, rounds: int | None, speed: Speed | None, final_seconds: float) -> None:
        """Run ``rounds`` rounds, or as many as leave ``final_seconds`` for training of the planned length."""
        epochs = plan.final_steps * self.family.setup.batch_size / len(self.folds.scoring.train)
        self.first = self.sampler.first(epochs)
        self.race = race = Race(self.sampler, self.first)
        for index in itertools.count() if rounds is None else range(rounds):
            if (planned := plan.round(index)) is None or self.budget.interrupted:
                return
            size, steps = planned
            seconds = self.budget.seconds_left()
            if seconds is not None and speed is not None:
                seconds -= final_seconds
                size, steps = self._affordable(size, steps, seconds / speed.seconds(steps))
                seconds = max(_LEEWAY * seconds, 0.01)
            size, steps = self.journal.remembered(f"round {index}", [size, steps], keep=bool(steps))
            if not steps or len(candidates := race.entrants(size, steps)) < 2:
                return
            standings, latest = self._run_round(index, candidates, steps, seconds)
            if len(standings) < len(candidates):
                return
            race.record(steps, standings, shortfall=1 - steps / plan.final_steps)
            speed = latest or speed

    def check_dependence(self, steps: int) -> None:
        """If the rows look dependent, compare the leader on a split that heeds that and on a random one."""
        if (dependence := self.folds.dependence) is None:
            return
        splits = self.folds.comparison
        trials = [self.trial(self.race.leader, steps, split, _FINAL_SEEDS) for split in splits]
        seconds = self.budget.seconds_left(_DEPENDENCE_SHARE)
        results = self.runner.run(trials, snapshot_marks(trials[0]), seconds=seconds, stack=False)
        if self.budget.interrupted or not all(result.snapshots for result in results):
            return
        losses = [Trained(self.family, *pair).losses_by_row for pair in zip(trials, results, strict=True)]
        if (warning := flattery_warning(dependence, *losses, heeded=self.folds.forward)) is not None:
            self.warnings.append(warning)

    def finish(
        self,
        steps: int,
        speed: Speed | None = None,
        one_model: bool = False,
        family: ModuleFamily | None = None,
    ) -> Trained:
        """Train the leader for ``steps``, or for the time that is left.

        Args:
            one_model: Whether the scored network may go on with every row, if a refit would halve its time.
            family: The models to train, if they are not those that raced.
        """
        leader = self.race.leader
        while not self.budget.interrupted:
            final = self._train_final(family or self.family, leader, steps, speed, one_model)
            if final is not None:
                self.steps_taken += final.result.steps + final.refit_steps
                if self.budget.interrupted:
                    self._offer(final, leading=True)
                elif not has_diverged(final.scored) and not self._falls_short(final):
                    self.best = final
            slower = self.sampler.with_rate(leader, -_RETREAT)
            if self.best is not None or self.budget.spent or slower == leader:
                break
            leader = slower  # it diverged, and no trial stands in for it
        if self.best is not None:
            return self.best
        if self.budget.interrupted:
            raise KeyboardInterrupt
        raise CorralError("Training diverged with every recipe. Lower lr, or check the data for NaN.")

    def standing(self, trained: Trained) -> Standing:
        return Standing.of(trained.result, self.folds.units[trained.trial.split.validation])

    def _train_final(
        self, family: ModuleFamily, leader: Candidate, steps: int, speed: Speed | None, one_model: bool
    ) -> Trained | None:
        runner = self.runner if family is self.family else replace(self.runner, family=family)
        splits = [split for split in (self.folds.scoring, self.folds.every_row) if split is not None]
        trials = [self.trial(leader, steps, split, _FINAL_SEEDS + k) for k, split in enumerate(splits)]
        trials = [replace(each, keep_states="all", keep_outputs=family.metric is not None) for each in trials]
        # Of many snapshots on one small fold, some lead by chance. Doubt them if the leader's trial had none.
        last = self.race.rounds[-1][1][self.race.leader] if self.race.rounds else None
        patience = _UNBACKED_PATIENCE if last is not None and last.stop == last.steps else 1.0
        seconds = self.budget.seconds_left()
        if seconds is not None and speed is not None:
            seconds = max(seconds - min(_CLOSING_SHARE * seconds, _LONGEST_CLOSING) - speed.snapshot, 0.01)
            in_turn = self.final_runs_in_turn()
            if one_model and in_turn > 1 and seconds < _HURRIED * in_turn * steps * speed.step:
                return train_and_continue(runner, family, trials, seconds, patience)
        return train_side_by_side(runner, family, trials, seconds, patience)

    def _falls_short(self, final: Trained) -> bool:
        """Whether the final training did clearly worse than a trial, as when a long run is unstable."""
        if self.best is None or self.folds.forward:  # a later block of time may simply be harder
            return False
        own, trial = self.standing(final), self.standing(self.best)
        error = np.hypot(block_error(own.blocks), block_error(trial.blocks))
        return own.score - trial.score > max(_CLEARLY_WORSE * error, _FAR_WORSE * abs(trial.score))

    def _affordable(self, size: int, steps: int, runs: float) -> tuple[int, int]:
        """A round that fits the time of so many ``runs``: narrower if it can be, else shorter, or none."""
        while size > _FEWEST_ENTRANTS and 1 < self.runs_in_turn(size) > runs:
            size -= 1
        fraction = min(runs / self.runs_in_turn(size), 1)
        return size, int(steps * fraction) if fraction > 0.55 else 0

    def _run_round(
        self, index: int, candidates: list[Candidate], steps: int, seconds: float | None
    ) -> tuple[dict[Candidate, Standing], Speed | None]:
        split = self.folds.racing[index % len(self.folds.racing)]
        options = {"training_sample": training_sample(split), "keep_states": "best"}
        trials = [replace(self.trial(each, steps, split, index), **options) for each in candidates]  # type: ignore[arg-type]
        records: dict[int, Record] = {}

        def on_result(position: int, result: TrialResult) -> None:
            if not result.snapshots:
                return
            trained = Trained(self.family, trials[position], replace(result))
            self._offer(trained, leading=candidates[position] == self.race.leader)
            result.snapshots = [replace(each, state=None) for each in result.snapshots]
            if not self.budget.interrupted:
                records[position] = Record(
                    index, candidates[position], trials[position].config, self.standing(trained)
                )
                self.on_record(records[position])

        results = self.runner.run(
            trials, snapshot_marks(trials[0]), seconds=seconds, resume=True, on_result=on_result
        )
        self.records += [records[position] for position in sorted(records)]
        self.resumed += sum(result.resumed for result in results)
        self.steps_taken += sum(result.steps for result in results)
        standings = {records[position].candidate: records[position].standing for position in sorted(records)}
        return standings, _speed(results)

    def _offer(self, new: Trained, leading: bool) -> None:
        """Scores compare only within a fold. On another, the leader takes over once it has run as long."""
        if new.scored.state is None or has_diverged(new.scored):
            return
        old = self.best
        if old is None:
            self.best = new
        elif new.trial.split is old.trial.split:
            self.best = min(old, new, key=lambda each: self.standing(each).score)
        elif leading and new.result.steps >= old.result.steps:
            self.best = new


def _speed(results: list[TrialResult]) -> Speed | None:
    timed = [
        (each.step_seconds, each.snapshot_seconds) for each in results if each.snapshots and not each.resumed
    ]
    return Speed(*np.maximum(np.mean(timed, 0), (1e-6, 0)).tolist()) if timed else None
