"""Running the fine-tunes of a search one at a time, within its allowance."""

from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from corral.families.pretrained import PretrainedFamily
from corral.trials.dataset import shuffled
from corral.trials.runner import TrialRunner
from corral.trials.types import State, Trial, TrialResult
from corral.tuning.final import Trained
from corral.tuning.pretrained.allowance import Allowance
from corral.tuning.pretrained.candidates import Candidate, Candidates
from corral.tuning.pretrained.detection import free_copies
from corral.tuning.racing import Standing
from corral.validation.calibration import best_temperature
from corral.validation.estimates import block_error
from corral.validation.splits import Split

_CLEARLY = 1.0  # in standard errors
_UNDERFITS = 0.75  # the training loss is above this share of the validation loss
_TRAINING_SAMPLE = 32
_EVALUATION_COST = 0.4  # of training on as many rows
_LEEWAY = 1.3
_MOST_SAVED_WEIGHTS = 2**24


class Outcome(NamedTuple):
    """A finished run, and how it did on its validation rows."""

    candidate: Candidate
    trained: Trained
    standing: Standing

    @property
    def underfits(self) -> bool:
        """Whether longer training promises more than further runs to average."""
        validation, training = self.trained.scored.validation, self.trained.scored.training
        losses = training.losses[best_temperature(validation.losses, validation.weights)]
        on_training_rows = np.average(losses, weights=training.weights)
        return not self.candidate.is_probe and bool(on_training_rows > _UNDERFITS * self.standing.loss)

    def beats(self, other: "Outcome") -> bool:
        """By more than noise, on the same rows."""
        if self.standing.diverged or other.standing.diverged:
            return not self.standing.diverged
        gains = other.standing.blocks - self.standing.blocks
        return bool(gains.mean() > _CLEARLY * block_error(gains))


@dataclass
class FineTuner:
    """Runs one trial at a time, and counts its work.

    Attributes:
        validation_rows: The most rows of a fold that are evaluated.
    """

    family: PretrainedFamily
    runner: TrialRunner
    candidates: Candidates
    allowance: Allowance
    seed: int
    validation_rows: int
    steps_taken: int = 0
    _last_split: Split | None = None

    def shortened(self, split: Split) -> Split:
        """With its validation rows in order of length, so that they need little padding."""
        rows, first = np.sort(shuffled(split.validation, 0)[: self.validation_rows]), self.family.data.rows
        if self.family.valid is None:
            return split._replace(validation=self.family.data.by_length(rows))
        return split._replace(validation=self.family.valid.by_length(rows - first) + first)

    def work(self, candidate: Candidate, split: Split) -> float:
        return self.family.cost(self.candidates.config(candidate)) + self.evaluation_work(split)

    def evaluation_work(self, split: Split) -> float:
        rows, setup = len(split.validation), self.family.setup
        return (
            _EVALUATION_COST * (rows + min(rows, _TRAINING_SAMPLE)) / (setup.batch_size * setup.accumulation)
        )

    def train(
        self,
        candidate: Candidate,
        split: Split,
        occasion: int = 0,
        *,
        start: State | None = None,
        resume: bool = False,
        keep_state: bool = True,
    ) -> tuple[Trial, TrialResult] | None:
        """``None`` if the time was up or Ctrl-C came. A run that is slower than expected is hurried."""
        if split is not self._last_split:
            self.family.forget_activations()
        self._last_split = split
        sample = shuffled(split.train, 0)[: min(_TRAINING_SAMPLE, len(split.validation))]
        trial = Trial(
            self.candidates.config(candidate),
            split,
            int(np.random.SeedSequence([self.seed, occasion]).generate_state(1)[0]),
            self.family.data.by_length(sample),
            start,
            keep_states=self._kept_states(keep_state),
        )
        evaluation, left = self.evaluation_work(split), self.allowance.left
        seconds = self.allowance.time_limit(min(_LEEWAY * self.work(candidate, split), left) - evaluation)
        (result,) = self.runner.run([trial], seconds=seconds, resume=resume)
        free_copies(self.family.template.model)
        if not result.snapshots or self.runner.budget.interrupted:
            return None
        work = self.work(replace(candidate, steps=result.steps), split)
        self.allowance.spent += work
        self.steps_taken += result.steps
        if not result.resumed:
            self.allowance.measure(work, result.seconds)
        return trial, result

    def score(
        self, candidate: Candidate, split: Split, occasion: int = 0, **options: Any
    ) -> tuple[Outcome, State | None] | None:
        """An outcome, and its weights unless it came from a checkpoint that lacks them."""
        if (run := self.train(candidate, split, occasion, **options)) is None:
            return None
        trial, result = run
        state, result.snapshots[-1].state = result.snapshots[-1].state, None
        standing = Standing.of(result, self.family.units[split.validation])
        return Outcome(candidate, Trained(self.family, replace(trial, start=None), result), standing), state

    def _kept_states(self, keep_state: bool) -> Literal["none", "best", "all"]:
        """A trial has one snapshot, which a checkpoint holds only under ``"all"``."""
        if not keep_state:
            return "none"
        return "all" if self.family.profile.weights < _MOST_SAVED_WEIGHTS else "best"
