"""The final training of a search's winner: once to score it, and once on every row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from torch import nn

from corral.families.evaluation import FINITE_BELOW, MetricRows
from corral.families.module import ModuleFamily, best_snapshot, has_diverged, validation_losses
from corral.training.budget import Budget
from corral.trials.runner import TrialRunner
from corral.trials.types import Snapshot, Trial, TrialResult
from corral.validation.calibration import best_temperature, cross_fitted_stops, fit_inverse_temperature
from corral.validation.estimates import Interval, block_error, cross_fitting_parts, mean_interval

_MOST_SNAPSHOTS = 8
_EVALUATION_SHARE = 0.15  # rows evaluated for each row trained on, which takes about a twentieth of the time
_NEAR_THE_END = 0.75
_CONTINUATION_LENGTH = 0.55  # of the scored run's
_CONTINUATION_RATE = 0.7
_SHORTEST_RUN = 0.01  # in seconds


@dataclass(frozen=True)
class Trained:
    """A scored run and, if there is one, the same configuration refitted on every row.

    Attributes:
        patience: The standard errors by which an earlier stop must win.
        refit: The refitted weights, of a network built from ``refit_seed``.
        inherited_steps: The steps of the scored run that the refit went on from, if it did.
    """

    family: ModuleFamily
    trial: Trial
    result: TrialResult
    patience: float = 1.0
    refit: Snapshot | None = None
    refit_seed: int = 0
    refit_steps: int = 0
    inherited_steps: int | None = None

    @property
    def stop(self) -> int:
        return best_snapshot(self.result, self.patience)

    @property
    def scored(self) -> Snapshot:
        return self.result.snapshots[self.stop]

    @property
    def weights(self) -> np.ndarray:
        """Those of the validation rows."""
        return self.scored.validation.weights

    @property
    def inverse_temperature(self) -> float:
        return fit_inverse_temperature(validation_losses(self.result)[self.stop], self.weights)

    @cached_property
    def cross_fitted_choices(self) -> tuple[np.ndarray, np.ndarray]:
        """For each validation row, the snapshot and the temperature that other rows choose."""
        losses, units = validation_losses(self.result), self.family.units[self.trial.split.validation]
        if self.family.metric is None:
            return cross_fitted_stops(losses, self.weights, units, self.patience)
        parts, stops = cross_fitting_parts(units), np.full(len(units), self.stop)
        temperatures = np.empty_like(stops)
        for part in np.unique(parts):
            others = np.flatnonzero(parts != part)
            if len(others) and self._metric_rows:
                scores = np.nan_to_num([each.value(others) for each in self._metric_rows], nan=np.inf)
                stops[parts == part] = len(scores) - 1 - scores[::-1].argmin()
            stop = stops[parts == part][0]
            temperatures[parts == part] = best_temperature(losses[stop], self.weights * (parts != part))
        return stops, temperatures

    @property
    def cross_fitted_losses(self) -> np.ndarray:
        return validation_losses(self.result)[*self.cross_fitted_choices, np.arange(len(self.weights))]

    @property
    def losses_by_row(self) -> np.ndarray:
        """For every row of the data, its cross-fitted loss, or NaN if it was not validated."""
        losses = np.full(self.family.data.rows, np.nan)
        losses[self.trial.split.validation] = np.where(self.weights > 0, self.cross_fitted_losses, np.nan)
        return losses

    def estimated_loss(self) -> Interval:
        return mean_interval(
            self.cross_fitted_losses, self.weights, self.family.units[self.trial.split.validation]
        )

    def estimated_metric(self) -> Interval | None:
        """In the metric's own units. Its interval is a jackknife's."""
        if (metric := self.family.metric) is None:
            return None
        blocks = self.scored.validation.metric_blocks
        if self._metric_rows:
            mixed = MetricRows.mixed(self._metric_rows, self.cross_fitted_choices[0])
            blocks = mixed.blocks(self.family.units[self.trial.split.validation])
        if blocks is None or not blocks.mean() < FINITE_BELOW:
            return Interval(math.nan, math.nan, math.nan)
        value, margin = float(metric.as_loss(blocks.mean())), 2 * block_error(blocks)
        return Interval(value, value - margin, value + margin)

    @cached_property
    def _metric_rows(self) -> list[MetricRows]:
        """One for each snapshot, if their outputs were kept."""
        evaluations = [snapshot.validation for snapshot in self.result.snapshots]
        if not all(each.outputs for each in evaluations):
            return []
        return [self.family.metric_rows(each, self.trial.split.validation) for each in evaluations]

    def models(self, inverse_temperature: float = 1.0) -> list[nn.Module]:
        """The scored network, and then any refit, on the CPU and in eval mode."""
        states = [(self.trial.seed, self.scored.state)]
        if self.refit is not None:
            states.append((self.refit_seed, self.refit.state))
        return [self.family.build(seed, state, inverse_temperature).cpu().eval() for seed, state in states]


def snapshot_marks(trial: Trial) -> list[float]:
    """As many as are cheap beside the training, and closer together early on."""
    evaluated = len(trial.split.validation) + len(trial.training_sample)
    affordable = _EVALUATION_SHARE * trial.config.steps * trial.config.batch_size // max(evaluated, 1)
    count = int(min(max(affordable, 1), _MOST_SNAPSHOTS))
    return [(index / count) ** 1.5 for index in range(1, count + 1)]


def train_side_by_side(
    runner: TrialRunner, family: ModuleFamily, trials: Sequence[Trial], seconds: float | None, patience: float
) -> Trained | None:
    """The refit, if there is one, runs as the scored network does, and stops where that did."""
    result, *others = runner.run(trials, snapshot_marks(trials[0]), seconds=seconds, stack=False)
    if not result.snapshots:
        return None
    trained = Trained(family, trials[0], result, patience)
    if not others or not others[0].snapshots:
        return trained
    progress, steps = trained.scored.step / result.steps, others[0].steps
    refit = min(others[0].snapshots, key=lambda each: abs(each.step / steps - progress))
    if runner.budget.interrupted or refit.step < trained.scored.step / 2 or has_diverged(refit):
        return trained
    return replace(trained, refit=refit, refit_seed=trials[1].seed, refit_steps=steps)


def train_and_continue(
    runner: TrialRunner, family: ModuleFamily, trials: Sequence[Trial], seconds: float, patience: float
) -> Trained | None:
    """With time for one network only, it is scored and then goes on with every row."""
    scored, refit = trials
    whole, config = 1 + _CONTINUATION_LENGTH, scored.config
    clock = Budget(seconds)
    scored = replace(scored, config=replace(config, steps=math.ceil(config.steps / whole)))
    trained = train_side_by_side(runner, family, [scored], seconds / whole, patience)
    if trained is None or runner.budget.interrupted or has_diverged(trained.scored):
        return trained
    snapshots, stop = trained.result.snapshots, trained.stop
    peak, more = trained.scored.step, _CONTINUATION_LENGTH * trained.result.steps
    config = replace(config, steps=math.ceil(_CONTINUATION_LENGTH * scored.config.steps))
    if peak < more / _NEAR_THE_END:
        # It overfitted early, so there is time to start anew, at a rate that gets no further than it did.
        refit, inherited = replace(refit, config=replace(config, lr=config.lr * min(peak / more, 1))), 0
    else:
        start = snapshots[stop - 1 if 0 < stop < len(snapshots) - 1 else stop]  # from before a peak
        config = replace(config, lr=_CONTINUATION_RATE * config.lr)
        refit, inherited = replace(refit, config=config, seed=scored.seed, start=start.state), start.step
    (result,) = runner.run([refit], seconds=max(clock.seconds_left() or 0, _SHORTEST_RUN))
    if runner.budget.interrupted or has_diverged(
        result.snapshots[-1]
    ):  # cut short, it is left at a high rate
        return trained
    return replace(
        trained,
        refit=result.snapshots[-1],
        refit_seed=refit.seed,
        refit_steps=result.steps,
        inherited_steps=inherited,
    )
