"""What a search returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from corral.core import Recipe
from corral.data.atomic import PathLike
from corral.report.contents import Interval, Report
from corral.report.page import check_destination
from corral.tuning.findings import interval
from corral.tuning.lab import reads_unlabelled
from corral.tuning.model_report import Subject, model_report
from corral.tuning.scoring import WORKABLE, cross_fitted
from corral.tuning.space import Space
from corral.tuning.study import Study, Trained

if TYPE_CHECKING:
    import pandas as pd

_REPORT_WORK = 2.0  # times the steps of the search


@dataclass(frozen=True, eq=False)
class Found:
    """The result of ``search``. It holds on to the data, for ``report``.

    Attributes:
        recipe, lr: What won.
        model: A module of your own class, trained with them on all the data, in eval mode.
        loss: The estimated loss on new data, from rows that played no part in choosing the recipe.
        steps, stop: The length of the model's schedule, and the step at which it was taken.
        sharpness: The factor that was folded into the last layer to calibrate the logits.
        trials: A row for each trial, with a column for the strength of each range.
        notes: What the search decided, in plain sentences.
        interrupted: Whether Ctrl-C cut it short. The model is then the best so far.
    """

    recipe: Recipe
    lr: float
    loss: Interval
    steps: int
    stop: int
    batch_size: int
    sharpness: float
    interrupted: bool
    model: nn.Module = field(repr=False)
    trials: "pd.DataFrame" = field(repr=False)
    space: Space = field(repr=False)
    notes: tuple[str, ...] = field(repr=False)
    _subject: Subject = field(repr=False)

    @classmethod
    def of(cls, study: Study, trained: Trained) -> "Found":
        job, outcome = trained.job, trained.outcome
        stop, factor = outcome.choice()
        losses, units = np.stack(outcome.held), job.fold.units
        chosen = cross_fitted(losses, outcome.weights, outcome.sharpness, units, outcome.patience)
        loss = interval(losses[*chosen, np.arange(len(units))], outcome.weights, units)
        steps, taken, notes = outcome.steps[-1], outcome.steps[stop], describe(study, trained)
        if trained.sequel:
            steps = taken = trained.inherited + trained.sequel.steps[-1]
        subject = Subject(
            study.lab, study.folds, job.recipe, job.lr, steps, study.seed, _REPORT_WORK * study.work
        )
        return cls(
            job.recipe,
            job.lr,
            loss,
            steps,
            taken,
            study.lab.batch_size,
            outcome.sharpness[factor],
            study.budget.interrupted,
            trained.models()[-1],
            _trials_frame(study),
            study.space,
            notes,
            subject,
        )

    def report(self, path: PathLike | None = None, *, effort: float = 1.0) -> Report:
        """Measure what each regularizer bought, and write the page to ``path`` if there is one.

        This trains more networks: about twice the steps of the search, times ``effort``.
        """
        if path is not None:
            check_destination(path)
        title = f"{type(self.model).__name__} on {self._subject.lab.material.rows:,} rows"
        report = model_report(self._subject, title, self._code(), self.notes, self.loss, effort)
        if path is not None:
            report.save(path)
        return report

    def _code(self) -> str:
        lab = self._subject.lab
        epochs = max(round(self.steps * self.batch_size / lab.material.rows), 1)
        settings = [
            f"loss={lab.loss!r}" if isinstance(lab.loss, str) else "loss=loss",
            *["optimizer=optimizer"] * (lab.optimizer is not None),
            *["unlabelled=unlabelled"] * any(map(reads_unlabelled, self.recipe)),
            *["valid=valid"] * (self.stop < self.steps),
        ]
        return (
            f"recipe = {self.recipe.named_in(self.model)!r}\n"
            f"corral.train(\n    make_model(), data, recipe=recipe, {', '.join(settings)},\n"
            f"    lr={self.lr}, schedule=corral.flat_then_linear, epochs={epochs}, "
            f"batch_size={self.batch_size},\n)"
        )


def describe(study: Study, trained: Trained) -> tuple[str, ...]:
    """What a search decided, in plain sentences."""
    recipe, rounds = trained.job.recipe, study.race.rounds
    notes, trials = list(study.space.notes), sum(len(trials) for _, trials in rounds)
    for each in study.space.ranges:
        if each.is_switch and each.usual and each.part not in recipe.parts:
            notes.append(f"{each.part!r} was dropped after all, as held-out rows did better without it.")
    if study.lab.unlabelled is not None:
        users = [type(part).__name__ for part in recipe if reads_unlabelled(part)]
        notes.append(
            f"The unlabelled rows helped in validation, through {' and '.join(users)}."
            if users
            else "The unlabelled rows are not used, as no trial showed that they help."
        )
    if trials:
        resumed = f", of which {study.resumed} came from the checkpoint" if study.resumed else ""
        notes.append(f"The recipe was chosen in {trials} trials{resumed}.")
    elif study.space.ranges:
        notes.append("There was no time to compare recipes, so this is the usual one for such data.")
    if trained.sequel:
        more = trained.sequel.steps[-1]
        notes.append(
            f"There was time for one final network. It was scored, and then trained for {more:,} more steps "
            f"on every row."
            if trained.inherited
            else f"The scored network overfitted early, so the model trained for {more:,} steps on every row."
        )
    if trained.job.fold is not study.folds.check:
        cause = "The search was interrupted" if study.budget.interrupted else "The final training diverged"
        notes.append(f"{cause}. The model is the best trial so far, so its estimated loss is optimistic.")
    elif study.budget.interrupted:
        notes.append("The final training was interrupted, and the model is its best state so far.")
    return tuple(notes)


def _trials_frame(study: Study) -> "pd.DataFrame":
    import pandas as pd

    classes = [type(each.part).__name__ for each in study.space.ranges]
    names = [
        f"{name}_{classes[: index + 1].count(name)}".removesuffix("_1") for index, name in enumerate(classes)
    ]
    rows: list[list[Any]] = []
    for recipe, point, trial in study.trials():
        scores = [each if each < WORKABLE else np.inf for each in (trial.score, trial.training_score)]
        strengths = [
            r.part.off if s is None else s for r, s in zip(study.space.ranges, point.strengths, strict=True)
        ]
        rows.append([trial.round, trial.steps, trial.stop, *scores, point.lr, *strengths, recipe])
    return pd.DataFrame(
        rows, columns=["round", "steps", "stop", "score", "training_score", "lr", *names, "recipe"]
    )
