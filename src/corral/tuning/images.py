"""The search on the built-in convolutional network, sized to an effort or to a time limit."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from corral.core import Recipe
from corral.data.atomic import PathLike
from corral.families.module import ModuleFamily, has_diverged
from corral.models.convolutional import ImageNetwork, whitening_filters
from corral.regularizers import EMA, Dropout, LabelSmoothing, WeightDecay
from corral.training.budget import Budget, Effort
from corral.training.loop import flat_then_linear
from corral.training.muon import FilterMuon
from corral.training.setup import Setup
from corral.trials.dataset import IndexedData
from corral.trials.fingerprints import digest
from corral.trials.journal import Journal
from corral.trials.runner import TrialRunner
from corral.trials.types import Trial, TrialConfig
from corral.tuning.final import Trained, snapshot_marks
from corral.tuning.folds import FOLDS, Folds, batch_size_for, make_folds
from corral.tuning.planning import RacePlan, Speed, counted_plan
from corral.tuning.progress import SearchProgress
from corral.tuning.proposals import propose
from corral.tuning.rates import Rates
from corral.tuning.space import Range, Scale, Space
from corral.tuning.study import Study
from corral.validation.splits import Split

PROXY_WIDTH = 0.5
"""Recipes are compared, and reports measured, on a network with this width factor."""

_WIDTHS = (0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 2.5, 3.0, 4.0)
_FINAL_SHARE = 0.88
_RACE_REACH = 6
_NARROW_SHARE = 0.25  # of the usual length: down to it, a shorter run beats a width factor below 1
_LONGEST = 3.0  # times the usual number of epochs
_ROWS_FOR_TEN_FOLDS = 3000
_ENOUGH_VALIDATION_ROWS = 1500
_TIMED_STEPS = 3
_CPU_BATCH = 64  # the maps of more images outgrow the caches


class Size(NamedTuple):
    """What an effort buys. Under a time limit, the limit decides instead.

    Attributes:
        length: A factor on the epochs.
        other_folds: On how many more folds a network is scored before it joins other models.
    """

    width: float
    length: float
    rounds: int
    other_folds: int


SIZES: dict[Effort, Size] = {
    "fast": Size(0.5, 0.3, 1, 0),
    "default": Size(1.0, 0.8, 1, 2),
    "high": Size(2.0, 2.0, 3, 4),
}


@dataclass(frozen=True)
class ImageProblem:
    """Standardised images ``[N, C, H, W]`` with their labels, on the training device."""

    data: IndexedData
    folds: Folds
    patches: Tensor
    classes: int
    workers: int

    @classmethod
    def of(
        cls,
        images: Tensor,
        labels: Tensor,
        classes: int,
        seed: int,
        device: torch.device,
        workers: int,
        mapped: bool = False,
        **validation: Any,
    ) -> "ImageProblem":
        """Images that are ``mapped`` from a file go to an accelerator a batch at a time."""
        streamed = mapped and device.type != "cpu"
        rows = Subset(TensorDataset(images, labels), range(len(images))) if streamed else (images, labels)
        data, count = IndexedData(rows, device), 10 if len(images) >= _ROWS_FOR_TEN_FOLDS else FOLDS
        folds = make_folds(data, None, True, seed, Budget(), count, **validation)
        return cls(
            data, folds, whitening_filters(images[torch.from_numpy(data.sample(500))]), classes, workers
        )

    def family(self, width: float) -> ModuleFamily:
        schedule = partial(flat_then_linear, decay=0.8)
        setup = Setup(
            loss="cross_entropy", optimizer=FilterMuon, schedule=schedule, batch_size=self.batch_size
        )
        return ModuleFamily(
            partial(ImageNetwork, self.patches, self.classes, width), self.data, setup, units=self.folds.units
        )

    @property
    def batch_size(self) -> int:
        size = batch_size_for(self.data.rows)
        return min(size, _CPU_BATCH) if self.data.device.type == "cpu" else size

    @property
    def lr(self) -> float:
        return round(0.08 * (self.batch_size / 128) ** 0.5, 3)

    @property
    def usual_steps(self) -> int:
        """Beyond this length, time is better spent on width."""
        rows = self.data.rows
        epochs = min(max(25_000 / rows**0.75, 4), 60)
        return max(round(epochs * rows / self.batch_size), 100)

    def decay(self, steps: int) -> WeightDecay:
        """It goes with the length of a run, so a short trial cannot choose it for a long one."""
        return WeightDecay(float(f"{0.3 / self.lr / max(steps, 100) ** 0.5:.2g}"))

    def space(self, family: ModuleFamily, steps: int) -> Space:
        proposed = propose(family).without(Dropout, EMA)
        return Space(proposed, self.decay(steps), Range(LabelSmoothing(0.2), 0.05, 0.4))

    def steps(self, effort: Effort) -> int:
        return round(SIZES[effort].length * self.usual_steps)

    def other_folds(self, effort: Effort) -> Sequence[Split]:
        wanted = _ENOUGH_VALIDATION_ROWS // len(self.folds.scoring.validation)
        # The race began on the first folds, so the last have had least say in the recipe.
        return self.folds.racing[::-1][: min(wanted, SIZES[effort].other_folds)]

    def expected_seconds(self, effort: Effort) -> tuple[float, float]:
        """For ``search_images`` without a time limit, and for ``train_other_folds``."""
        size, config = SIZES[effort], TrialConfig(Recipe(), self.lr, _TIMED_STEPS, self.batch_size)
        (timed,) = TrialRunner(self.family(PROXY_WIDTH)).run([Trial(config, self.folds.scoring, 0)])
        plan = counted_plan(self.steps(effort), size.rounds, stacked=False)
        race = sum(math.ceil(count / self.workers) * steps for count, steps in plan.rungs)
        final, others = (
            math.ceil(count / self.workers) * plan.final_steps * _cost(size.width)
            for count in (2, len(self.other_folds(effort)))
        )
        return (race + final) * timed.step_seconds, others * timed.step_seconds


def search_images(
    problem: ImageProblem,
    effort: Effort,
    recipe: Recipe | None,
    seed: int,
    budget: Budget,
    checkpoint: PathLike | None,
    settings: Sequence[object],
    progress: SearchProgress,
) -> tuple[Study, Trained, float]:
    """The study, its result and that result's width factor."""
    proxy, size, journal = problem.family(PROXY_WIDTH), SIZES[effort], Journal()
    if checkpoint is not None:
        identity = [*proxy.fingerprint(), problem.folds.scoring, effort, recipe, seed, *settings]
        journal = Journal(checkpoint, digest(identity))
    width, steps = size.width, problem.steps(effort)
    space = problem.space(proxy, steps) if recipe is None else Space(recipe)
    rates = Rates(Scale(problem.lr, problem.lr))
    study = Study(
        proxy, problem.folds, space, rates, seed, budget, problem.workers, journal, progress.advance
    )
    if budget.deadline is None:
        plan = counted_plan(steps, size.rounds, stacked=False)
        progress.expect(plan, size.rounds if recipe is None else 0)
        study.run_race(plan, size.rounds, None, 0.0)
        study.check_dependence(math.ceil(steps / 2))
        trained = study.finish(steps, family=problem.family(width))
    else:
        speed, in_turn = study.measure_speed(stack=False), study.final_runs_in_turn()
        seconds = (budget.seconds_left(_FINAL_SHARE) or 0) / in_turn
        affordable = {each: seconds / (speed.step * _cost(each)) for each in _WIDTHS}
        needed = {each: problem.usual_steps * (1 if each > 1 else _NARROW_SHARE) for each in _WIDTHS}
        width = max((each for each in _WIDTHS if affordable[each] >= needed[each]), default=_WIDTHS[0])
        longest = round(_LONGEST * problem.usual_steps)
        steps = max(min(int(affordable[width]), longest), 1)
        final_seconds = steps * speed.step * _cost(width) * in_turn
        plan = study.timed_plan(
            speed, (budget.seconds_left(0.98) or 0) - final_seconds, steps, reach=_RACE_REACH
        )
        width, saved = journal.remembered("plan", [width, asdict(plan)], keep=not budget.interrupted)
        plan = RacePlan(**saved)
        if recipe is None:
            study = replace(study, space=Space(space, problem.decay(plan.final_steps)))
        study.run_race(plan, len(plan.rungs), speed, final_seconds)
        study.check_dependence(math.ceil(steps / 2))
        # After the last snapshot, the validation images are scored in several views.
        closing = Speed(speed.step * _cost(width), 4 * speed.snapshot * _cost(width))
        trained = study.finish(longest, closing, family=problem.family(width))
    return study, trained, PROXY_WIDTH if trained.family is proxy else width


def train_other_folds(study: Study, trained: Trained, splits: Sequence[Split]) -> list[Trained]:
    """The same training on each of ``splits``. After Ctrl-C there are none."""
    trials = [
        replace(trained.trial, split=split, seed=trained.trial.seed + index)
        for index, split in enumerate(splits, 1)
        if split is not trained.trial.split
    ]
    runner = replace(study.runner, family=trained.family)
    results = runner.run(trials, snapshot_marks(trained.trial), stack=False)
    if study.budget.interrupted:
        return []
    others = [Trained(trained.family, *run, trained.patience) for run in zip(trials, results, strict=True)]
    return [each for each in others if not has_diverged(each.scored)]


def _cost(width: float) -> float:
    """The time of a step, relative to the proxy's."""
    ratio = width / PROXY_WIDTH
    return 0.1 + 0.6 * ratio + 0.3 * ratio**2
