"""The experiments behind a report: one recipe, and the same with a part switched off or rescaled."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from corral.core import Recipe, Regularizer
from corral.core.trees import map_tensors, stack
from corral.errors import CorralError
from corral.regularizers import EMA, Mirror, WeightDecay
from corral.report.arms import Arm, Arms, Reader, Rows, paired
from corral.trials.dataset import shuffled
from corral.trials.runner import TrialRunner
from corral.trials.types import NO_ROWS, Evaluation, Trial, TrialConfig, TrialResult
from corral.validation.splits import Split

SWEPT_PARTS = 2
RUNS_ON_HALVES = 2
"""What bias and variance cost: two recipes on two halves of the rows, each for half the steps."""

_FEWEST_ROWS = 1000
_FEWEST_STEPS = 20
_TRAINING_SAMPLE = 256
_SMALL_STRENGTH = 0.15  # below it, a strength is swept more widely


@dataclass(frozen=True, eq=False)
class Ablation:
    """Trains variants of one configuration on the same splits, from the same seeds and for as many steps.

    Attributes:
        splits: One for each network of an arm.
        units: For each row, a code that rows which may err together share.
        readers: One for each target.
    """

    runner: TrialRunner
    config: TrialConfig
    splits: Sequence[Split]
    units: np.ndarray
    readers: Sequence[Reader]
    marks: Sequence[float]
    seed: int

    def shortened(self, fraction: float) -> "Ablation":
        """For that fraction of the work. Rows go first, since fewer epochs wrong regularizers."""
        if fraction >= 1:
            return self
        rows, steps = len(self.splits[0].train), self.config.steps
        rows = max(min(rows, _FEWEST_ROWS), math.ceil(rows * fraction))
        steps = max(math.ceil(steps * fraction), min(steps, _FEWEST_STEPS))
        order = shuffled(np.arange(len(self.units)), self.seed)
        splits = [each._replace(train=order[np.isin(order, each.train)][:rows]) for each in self.splits]
        return replace(self, config=replace(self.config, steps=steps), splits=splits)

    def run(self) -> list[Arms]:
        """For each target, the arms of ``variants`` and of the sweeps of the parts that mattered most."""
        recipe = self.config.recipe
        trained = self.train(variants(recipe))
        swept = [part for part in _mattered(recipe, trained[0]) if sweep(recipe, part)][:SWEPT_PARTS]
        if recipes := [each for part in swept for each in sweep(recipe, part).values()]:
            trained = [{**own, **more} for own, more in zip(trained, self.train(recipes), strict=True)]
        return trained

    def run_on_halves(self) -> Sequence[Arms | None]:
        """For each target, the plain arm and the recipe's, from two networks that share no training row."""
        train, validation = self.splits[0]
        if len(train) < 2:
            return [None] * len(self.readers)
        order = shuffled(np.arange(self.units.max() + 1), self.seed)[self.units[train]].argsort(kind="stable")
        splits = [Split(half, validation) for half in np.array_split(train[order], 2)]
        halves = replace(self, splits=splits, config=replace(self.config, steps=(self.config.steps + 1) // 2))
        trained = halves.train([Recipe(), self.config.recipe])
        return [arms if arms[Recipe()].rows.weights.any() else None for arms in trained]

    def train(self, recipes: Sequence[Recipe]) -> list[Arms]:
        """For each target, an arm for each recipe."""
        results, count = self.runner.run(self.trials(recipes), self.marks), len(self.splits)
        return [
            {
                recipe: self._arm(reader, rows, results[k * count :][:count])
                for k, recipe in enumerate(recipes)
            }
            for reader, rows in zip(self.readers, self._rows, strict=True)
        ]

    def trials(self, recipes: Sequence[Recipe]) -> list[Trial]:
        seeds = np.random.SeedSequence([self.seed, 1]).generate_state(len(self.splits)).tolist()
        shown = Recipe(), self.config.recipe
        return [
            Trial(
                replace(self.config, recipe=each),
                split,
                seed,
                self._training_sample,
                keep_outputs=each in shown,
            )
            for each in recipes
            for split, seed in zip(self.splits, seeds, strict=True)
        ]

    def describe(self, whole: "Ablation") -> str:
        """How the arms were trained, given the ablation that this one was shortened from."""
        rows, steps = len(self.splits[0].train), self.config.steps
        all_rows, all_steps = len(whole.splits[0].train), whole.config.steps
        note = (
            f"Each comparison trains {len(self.splits)} networks a recipe for {steps:,} steps on about "
            f"{rows:,} rows, and scores them on {len(self.validation):,} others after early stopping and any "
            f"calibration."
        )
        if rows < all_rows:
            note += f" To save time, that is fewer than all {all_rows:,} rows, so effects may look larger."
        if rows / steps > 1.2 * all_rows / all_steps:
            note += f" It is shorter than the fit's {all_steps:,} steps, so strong parts may look worse."
        return note

    @cached_property
    def validation(self) -> np.ndarray:
        """The rows that any network is validated on."""
        return np.unique(np.concatenate([split.validation for split in self.splits]))

    @cached_property
    def _training_sample(self) -> np.ndarray:
        """Rows that every network trains on."""
        rows = self.splits[0].train
        for split in self.splits[1:]:
            rows = np.intersect1d(rows, split.train)
        return shuffled(rows, 0)[: min(_TRAINING_SAMPLE, 4 * len(self.validation))] if len(rows) else NO_ROWS

    @cached_property
    def _rows(self) -> list[Rows]:
        validated = np.array([np.isin(self.validation, split.validation) for split in self.splits])
        constants = [reader.constant(self.validation) for reader in self.readers]
        return [
            Rows(weights, self.units[self.validation], validated, losses) for losses, weights in constants
        ]

    def _arm(self, reader: Reader, rows: Rows, results: Sequence[TrialResult]) -> Arm:
        def scored(evaluation: Evaluation, on: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            if not evaluation.losses.size:
                return reader.losses(evaluation.outputs, on)
            return evaluation.losses, evaluation.weights

        def spread_out(members: Sequence[np.ndarray], axis: int) -> np.ndarray:
            """From each network's own rows to all rows, with zeros at those that it trained on."""
            shape = list(members[0].shape)
            shape[axis] = len(self.validation)
            whole = np.zeros((len(members), *shape), members[0].dtype)
            for own, values, split in zip(whole, members, self.splits, strict=True):
                np.moveaxis(own, axis, 0)[self.validation.searchsorted(split.validation)] = np.moveaxis(
                    values, axis, 0
                )
            return whole

        runs, sample = [result.snapshots for result in results], self._training_sample
        pairs = zip(runs, self.splits, strict=True)
        losses = [
            np.array([scored(each.validation, split.validation)[0] for each in run]) for run, split in pairs
        ]
        arm = Arm(rows, [each.step for each in runs[0]], spread_out(losses, -1))
        if len(sample):
            on_sample = [[scored(each.training, sample) for each in run] for run in runs]
            weights = on_sample[0][0][1]
            mean = np.mean([[each for each, _ in run] for run in on_sample], 0)
            arm = replace(arm, training=mean @ weights / (weights.sum() or 1))
        if not runs[0][0].validation.outputs:
            return arm
        if rows.validated.all():
            moments = (
                stack([each.validation.outputs for each in moment]) for moment in zip(*runs, strict=True)
            )
            means = (map_tensors(lambda values: values.float().mean(0), each) for each in moments)
            arm = replace(arm, of_mean=np.array([reader.losses(each, self.validation)[0] for each in means]))
        if reader.truth(self.validation) is None:
            return arm
        vectors = [np.array([reader.vectors(each.validation.outputs) for each in run]) for run in runs]
        separates = False
        if reader.has_classes and len(sample):
            right = [
                reader.vectors(run[-1].training.outputs).argmax(1) == reader.truth(sample) for run in runs
            ]
            separates = bool(np.array(right)[:, weights > 0].all())
        return replace(arm, outputs=spread_out(vectors, 1), separates=separates)


def variants(recipe: Recipe) -> list[Recipe]:
    """The recipe, none at all, and the recipe less each part."""
    return list(dict.fromkeys([recipe, Recipe(), *(recipe.without(part) for part in recipe)]))


def sweep(recipe: Recipe, part: Regularizer) -> dict[float, Recipe]:
    """The recipe with ``part`` weaker and stronger, by strength; nothing if that has no meaning."""
    if not isinstance(strength := part.strength, float) or isinstance(part, Mirror):
        return {}
    widely = strength < _SMALL_STRENGTH or isinstance(part, WeightDecay)
    recipes = {}
    for factor in (1 / 3, 3.0) if widely else (0.5, 2.0):
        if isinstance(part, EMA):
            value = round(1 - (1 - strength) * factor**1.5, 4)
        else:
            value = float(f"{strength * factor:.2g}")
        try:
            recipes[value] = Recipe(recipe.without(part), part.at(value))
        except CorralError:
            continue  # past what the regularizer allows
    return recipes


def _mattered(recipe: Recipe, arms: Arms) -> list[Regularizer]:
    """The parts with a measurable effect, largest first."""
    full = arms[recipe]
    gains = [(paired(full.rows, arms[recipe.without(part)].stopped, full.stopped), part) for part in recipe]
    ordered = sorted(gains, key=lambda pair: -abs(pair[0].value))
    return [part for gain, part in ordered if gain.low > 0 or gain.high < 0]
