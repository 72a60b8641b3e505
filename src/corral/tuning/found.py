"""What a search returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from corral.core import CrossEntropy, Recipe
from corral.data.atomic import PathLike
from corral.families.evaluation import FINITE_BELOW
from corral.families.module import ModuleFamily
from corral.report.contents import Report
from corral.report.findings import as_code
from corral.report.modules import AblationSpec, module_report
from corral.report.page import check_destination
from corral.training.loop import flat_then_linear
from corral.training.setup import Setup
from corral.trials.types import TrialConfig
from corral.tuning.final import Trained
from corral.tuning.racing import Standing
from corral.tuning.space import Space
from corral.tuning.study import Record, Study
from corral.validation.estimates import Interval, block_error
from corral.validation.metrics import Metric

if TYPE_CHECKING:
    import pandas as pd

REPORT_STEPS = 2.0  # times those of the search
_SHARED_WITH_TRAIN = ("optimizer", "warmup", "max_grad_norm", "accumulation", "bfloat16")


@dataclass(frozen=True, eq=False)
class Found:
    """The result of ``search``. It holds on to the data, for ``report``.

    Attributes:
        recipe, lr: What won.
        model: A module of your own class, trained with them on all the data, on the CPU and in eval mode.
        loss: The estimated loss on new data, from rows that played no part in choosing the recipe.
        metric: The same for the search's ``metric=``, in its own units.
        steps, stop: The length of the model's schedule, and the step at which it was taken.
        sharpness: The inverse temperature that was folded into the last layer to calibrate the logits.
        settings: The keyword arguments with which ``corral.train`` trains such a model again.
        trials: A row for each trial, with a column for the strength of each range.
        notes: What the search decided, and any warnings, in plain sentences.
        interrupted: Whether Ctrl-C cut it short. The model is then the best so far.
    """

    recipe: Recipe
    lr: float
    loss: Interval
    metric: Interval | None
    steps: int
    stop: int
    batch_size: int
    sharpness: float
    interrupted: bool
    model: nn.Module = field(repr=False)
    settings: dict[str, Any] = field(repr=False)
    trials: "pd.DataFrame" = field(repr=False)
    space: Space = field(repr=False)
    notes: tuple[str, ...] = field(repr=False)
    _spec: AblationSpec = field(repr=False)

    @classmethod
    def of(cls, study: Study, trained: Trained) -> "Found":
        import pandas as pd

        config, family = trained.trial.config, study.family
        steps, stop = trained.result.steps, trained.scored.step
        if trained.refit is not None:
            inherited = trained.inherited_steps or 0
            steps, stop = inherited + trained.refit_steps, inherited + trained.refit.step
        config = TrialConfig(config.recipe, config.lr, steps, config.batch_size)
        spec = AblationSpec(
            family, config, study.folds.scoring, study.seed, study.workers, REPORT_STEPS * study.steps_taken
        )
        rows = [trial_row(study, record) for record in study.records]
        trials = pd.DataFrame(rows, columns=None if rows else list(_columns(study.space)))
        trials["winner"] = [
            (each.config.recipe, each.config.lr) == (config.recipe, config.lr) for each in study.records
        ]
        return cls(
            config.recipe,
            config.lr,
            trained.estimated_loss(),
            trained.estimated_metric(),
            steps,
            stop,
            config.batch_size,
            trained.inverse_temperature,
            study.budget.interrupted,
            trained.models(trained.inverse_temperature)[-1],
            train_settings(family, config, stop),
            trials,
            study.space,
            describe(study, trained),
            spec,
        )

    def report(self, path: PathLike | None = None, *, effort: float = 1.0) -> Report:
        """Measure what each regularizer bought, and write the page to ``path`` if there is one.

        This trains more networks: about twice the steps of the search, times ``effort``.
        """
        if path is not None:
            check_destination(path)
        title = f"{type(self.model).__name__} on {self._spec.family.data.rows:,} rows"
        report = module_report(self._spec, title, self._code(), self.notes, self.loss, effort, self.metric)
        if path is not None:
            report.save(path)
        return report

    def _code(self) -> str:
        def as_argument(name: str, value: Any) -> str:
            if isinstance(value, CrossEntropy):
                return f"{name}=corral.CrossEntropy(class_axis={value.class_axis})"
            if isinstance(value, str | int | float | _StoppedEarly):
                return f"{name}={value!r}"
            if name in ("prepare", "parameter_groups"):  # they hold weights, or a rate for each
                return f'{name}=found.settings["{name}"]'
            public = isinstance(value, type | FunctionType) and value.__module__.startswith("corral.")
            return f"{name}=corral.{value.__name__}" if public else f"{name}={name}"

        arguments = "".join(f"    {as_argument(*each)},\n" for each in self.settings.items())
        call = f"corral.train(\n    make_model(),\n    data,\n{arguments})"
        return f"{as_code(self.recipe.named_in(self.model))}\n{call}"


def train_settings(family: ModuleFamily, config: TrialConfig, stop: int) -> dict[str, Any]:
    """The arguments of ``corral.train`` for a run that was taken at step ``stop``."""
    schedule = family.setup.schedule
    setup = vars(family.setup) | {"bfloat16": family.profile.bfloat16}
    rows_a_step = config.batch_size * family.setup.accumulation
    settings = {
        "recipe": config.recipe,
        "loss": family.loss,
        "lr": config.lr,
        "schedule": schedule if stop == config.steps else _StoppedEarly(round(stop / config.steps, 3)),
        "epochs": max(round(stop * rows_a_step / family.data.rows), 1),
        "batch_size": config.batch_size,
    }
    if family.unlabelled is not None and config.recipe.reads_unlabelled:
        settings["unlabelled"] = family.unlabelled.given
    return settings | {
        name: setup[name] for name in _SHARED_WITH_TRAIN if setup[name] != getattr(Setup, name)
    }


@dataclass(frozen=True, repr=False)
class _StoppedEarly:
    """The first ``fraction`` of the search's schedule."""

    fraction: float

    def __call__(self, progress: float) -> float:
        return flat_then_linear(self.fraction * progress)

    def __repr__(self) -> str:
        return f"lambda progress: corral.flat_then_linear({self.fraction} * progress)"


def describe(study: Study, trained: Trained) -> tuple[str, ...]:
    """What a search decided, in plain sentences."""
    recipe, notes = trained.trial.config.recipe, [*study.warnings, *study.space.notes, *study.folds.notes]
    for each in study.space.ranges:
        if each.is_switch and each.usual and each.part not in recipe.parts:
            notes.append(f"{each.part!r} was dropped after all, as validation rows did better without it.")
    if study.family.unlabelled is not None:
        if users := [type(part).__name__ for part in recipe if part.reads_unlabelled]:
            notes.append(f"The unlabelled rows helped in validation, through {' and '.join(users)}.")
        else:
            notes.append("The unlabelled rows are not used, as no trial showed that they help.")
    if study.records and study.space.ranges:
        if recipe == study.space.recipe(study.first.strengths):
            notes.append("A control won: no trial clearly beat the recipe that the search starts from.")
        elif recipe == study.space.recipe(study.sampler.plain(study.race.leader).strengths):
            notes.append("A control won: no regularizer clearly helped, so this is plain training.")
    if study.records:
        resumed = f", of which {study.resumed} came from the checkpoint" if study.resumed else ""
        notes.append(f"The recipe was chosen in {len(study.records)} trials{resumed}.")
    elif study.space.ranges:
        notes.append("There was no time for a trial, so this is the usual recipe for such data.")
    if trained.inherited_steps:
        notes.append(
            f"There was time for one final network. It was scored, and then trained for "
            f"{trained.refit_steps:,} more steps on every row."
        )
    elif trained.inherited_steps == 0:
        notes.append(
            f"The scored network overfitted early, so the model trained for "
            f"{trained.refit_steps:,} steps on every row."
        )
    if trained.trial.split is not study.folds.scoring:
        cause = (
            "The search was interrupted"
            if study.budget.interrupted
            else "The final training did worse than a trial"
        )
        notes.append(f"{cause}. The model is the best trial so far, so its estimated loss is optimistic.")
    elif study.budget.interrupted:
        notes.append("The final training was interrupted, and the model is its best state so far.")
    return tuple(notes)


def trial_row(study: Study, record: Record) -> dict[str, Any]:
    return row_of(
        study.space,
        study.family.metric,
        record.round,
        record.config,
        record.candidate.strengths,
        record.standing,
    )


def row_of(
    space: Space,
    metric: Metric | None,
    round_index: int,
    config: TrialConfig,
    strengths: Sequence[float | None],
    standing: Standing,
) -> dict[str, Any]:
    """A row of ``Found.trials``. Scores are in the metric's own units."""
    score, training_score, loss = (
        each if each < FINITE_BELOW else np.inf
        for each in (standing.score, standing.training_score, standing.loss)
    )
    if metric is not None:
        score, training_score = metric.as_loss(score), metric.as_loss(training_score)
    pairs = zip(space.ranges, strengths, strict=True)
    values = [
        round_index,
        standing.steps,
        standing.stop,
        score,
        training_score,
        config.lr,
        *(each.part.off if strength is None else strength for each, strength in pairs),
        config.recipe,
        np.nan if standing.diverged else block_error(standing.blocks),
        loss,
        standing.seconds,
    ]
    return dict(zip(_columns(space), values, strict=True))


def _columns(space: Space) -> list[str]:
    classes = [type(each.part).__name__ for each in space.ranges]
    names = [
        f"{name}_{classes[: index + 1].count(name)}".removesuffix("_1") for index, name in enumerate(classes)
    ]
    return [
        "round",
        "steps",
        "stop",
        "score",
        "training_score",
        "lr",
        *names,
        "recipe",
        "standard_error",
        "loss",
        "seconds",
    ]
