"""Any ``nn.Module`` as a family of models: the user's own, or the built-in image network."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import torch
from torch import nn

from corral.core import Objective, Recipe
from corral.core.modes import evaluating
from corral.core.network import Network, call
from corral.core.randomness import seeded, seeded_alone
from corral.core.snapshots import trainable_state
from corral.core.trees import Tree, select, tensors
from corral.errors import CorralError
from corral.families.evaluation import DIVERGED, FINITE_BELOW, MetricRows, row_losses
from corral.families.profile import ModelProfile, profile_model, scale_logits
from corral.models import Stack
from corral.models.convolutional import to_channels_last
from corral.training.batches import Data, Examples, for_members
from corral.training.loop import Loop
from corral.training.setup import Setup, enter_training_mode
from corral.trials.course import Course
from corral.trials.dataset import IndexedData
from corral.trials.types import Evaluation, Snapshot, State, Trial, TrialConfig, TrialResult
from corral.validation.calibration import INVERSE_TEMPERATURES, UNCALIBRATED, best_temperature, choose_stop
from corral.validation.metrics import Metric

MakeModel = Callable[[], nn.Module]

_LARGEST_STACK = 8
_MOST_KEPT_OUTPUTS = 4_000_000  # in one snapshot; a language model has a vocabulary for each token
_STACKED_EVALUATION_BATCH = 512


def new_model(make_model: MakeModel, seed: int, device: torch.device | None = None) -> nn.Module:
    """A model from the user's factory, in training mode."""
    if isinstance(make_model, nn.Module) or not callable(make_model):
        raise CorralError(
            f"Several models are trained, so make_model must be a function that builds one, but got "
            f"{type(make_model).__name__}. Pass lambda: MyModel(...)."
        )
    with seeded_alone(seed, device or torch.device("cpu")):
        model = make_model()
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise CorralError(f"make_model must return an nn.Module with parameters, but gave {model!r}.")
    model.to(device)
    enter_training_mode(model)
    return model


def check_independent(one: nn.Module, other: nn.Module) -> None:
    if {each for each in one.parameters() if each.requires_grad} & set(other.parameters()):
        raise CorralError(
            "make_model must build a new model at each call, but two of its models hold the same weights. "
            "Build the layers inside it, or return copy.deepcopy(model)."
        )


@dataclass(frozen=True, eq=False)
class ModuleFamily:
    """A model factory, its data, and what all its trials share.

    Attributes:
        setup: How to train, but for what a trial's configuration gives.
        valid: A validation set. Its rows are numbered on from the last of ``data``.
        units: For each row, a code that rows which may err together share.
    """

    make_model: MakeModel
    data: IndexedData
    setup: Setup
    metric: Metric | None = None
    valid: IndexedData | None = None
    unlabelled: IndexedData | None = None
    units: np.ndarray = field(default_factory=lambda: np.arange(0))
    _batches: dict[bytes, list[Examples]] = field(default_factory=dict, init=False, repr=False)

    def changed(self, **fields: Any) -> Self:
        """A copy that keeps the profile, so ``fields`` must not change the model or the batches."""
        family = replace(self, **fields)
        vars(family)["profile"] = self.profile
        return family

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def loss(self) -> Any:
        return self.setup.loss

    @cached_property
    def example(self) -> Examples:
        """One batch of the usual size."""
        return self.data.batches(self.data.sample(self.setup.batch_size), self.setup.batch_size)[0]

    @cached_property
    def profile(self) -> ModelProfile:
        with seeded(0, self.device):
            return profile_model(partial(self.build, 0), self.example, self.loss)

    @cached_property
    def draws_globally(self) -> bool:
        return self.profile.draws_globally or self.data.augments_at_random()

    @property
    def stack_size(self) -> int:
        """A stack needs rows picked for each member, and an optimizer with a rate for each."""
        plain = self.setup.optimizer is None and self.setup.accumulation == 1
        return _LARGEST_STACK if plain and self.profile.stacks and self.data.tensors is not None else 1

    @property
    def grid(self) -> np.ndarray:
        """The inverse temperatures at which losses are taken."""
        return UNCALIBRATED if self.profile.logit_layer is None else INVERSE_TEMPERATURES

    def stack_key(self, trial: Trial) -> Hashable:
        config = trial.config
        return (
            config.steps,
            config.batch_size,
            trial.split.validation.tobytes(),
            trial.training_sample.tobytes(),
        )

    def cost(self, config: TrialConfig) -> float:
        return config.steps

    def memory(self, config: TrialConfig) -> int:
        return self.profile.memory

    def fingerprint(self) -> Iterable[Any]:
        """The model counts by its attributes and by what it computes. Of a ``Dataset``, a sample counts."""
        model, given = self.build(0), [each for each in (self.data, self.valid, self.unlabelled) if each]
        with seeded(0, self.device), torch.no_grad():
            output = list(tensors(call(model, self.example.x)))
        rows = [(each.rows, each.tensors or each.batches(each.sample(512), 64)) for each in given]
        setup = self.setup
        return model, output, *rows, *vars(setup).values(), self.metric and self.metric.function

    def build(self, seed: int, state: State | None = None, inverse_temperature: float = 1.0) -> nn.Module:
        """A model on the data's device, with the ``state`` that a trial of this seed reached."""
        model = new_model(self.make_model, seed, self.device)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            with seeded_alone(seed, self.device), evaluating(model):
                call(model, self.example.x)
        if state is not None:
            model.load_state_dict(state, strict=False)
        if inverse_temperature != 1 and self.profile.logit_layer is not None:
            scale_logits(model, self.profile.logit_layer, inverse_temperature)
        return model

    def batches(self, rows: np.ndarray) -> list[Examples]:
        """Rows to evaluate on, loaded once."""
        if (key := rows.tobytes()) not in self._batches:
            size = _STACKED_EVALUATION_BATCH if self.stack_size > 1 else 2 * self.setup.batch_size
            if self.valid is not None and rows[0] >= self.data.rows:
                self._batches[key] = self.valid.batches(rows - self.data.rows, size)
            else:
                self._batches[key] = self.data.batches(rows, size)
        return self._batches[key]

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        loop = self.start(trials, course.seconds)
        results = course.follow(loop, len(trials), partial(self._add_snapshot, loop, trials))
        self._add_metric_blocks(trials, results)
        return results

    def setup_for(self, trials: Sequence[Trial]) -> Setup:
        """That of the first trial, with every trial's seed."""
        config = trials[0].config
        return replace(
            self.setup,
            recipe=config.recipe,
            lr=config.lr,
            batch_size=config.batch_size,
            seed=[trial.seed for trial in trials],
            bfloat16=self.profile.bfloat16,
        )

    def start(self, trials: Sequence[Trial], seconds: float | None = None) -> Loop:
        """A loop over one trial's model, or over a stack for several."""
        configs, seeds = [trial.config for trial in trials], [trial.seed for trial in trials]
        first, batch_size = configs[0], configs[0].batch_size
        setup, models = self.setup_for(trials), [self._starting_model(trial) for trial in trials]
        if len(trials) > 1:
            model: nn.Module = Stack(models)
            recipe = Recipe.stack([config.recipe for config in configs])
            setup = replace(setup, recipe=recipe, lr=[config.lr for config in configs])
        else:
            model = to_channels_last(models[0]) if self.profile.channels_last else models[0]
        if self.unlabelled is not None and any(config.recipe.reads_unlabelled for config in configs):
            every_row = np.arange(self.unlabelled.rows)
            setup = replace(setup, unlabelled=self.unlabelled.for_training(every_row, batch_size, seeds[0]))
        source = setup.source(model, self._training_data(trials[0]))
        rows = None if source.tensors is None else [torch.from_numpy(trial.split.train) for trial in trials]
        return setup.start(model, source, first.steps, rows=rows, seconds=seconds)

    def metric_rows(self, evaluation: Evaluation, rows: np.ndarray) -> MetricRows:
        """An evaluation's outputs, calibrated, for the user's metric."""
        assert self.metric is not None
        factor = float(self.grid[best_temperature(evaluation.losses, evaluation.weights)])
        return MetricRows(self.metric, evaluation.outputs, self.batches(rows), factor)

    def _starting_model(self, trial: Trial) -> nn.Module:
        return self.build(trial.seed, trial.start)

    def _training_data(self, trial: Trial) -> Data:
        return self.data.for_training(trial.split.train, trial.config.batch_size, trial.seed)

    def _add_metric_blocks(self, trials: Sequence[Trial], results: list[TrialResult]) -> None:
        for trial, result in zip(trials, results, strict=True):
            if self.metric is not None and len(rows := trial.split.validation):
                best = result.snapshots[best_snapshot(result)].validation
                best.metric_blocks = self.metric_rows(best, rows).blocks(self.units[rows])
                if not trial.keep_outputs:
                    best.outputs = None

    def _add_snapshot(self, loop: Loop, trials: Sequence[Trial], results: list[TrialResult]) -> None:
        self._record(loop.objective, loop.step, trials, results)

    def _record(
        self, objective: Objective, step: int, trials: Sequence[Trial], results: list[TrialResult]
    ) -> None:
        model, keep_outputs = objective.model, any(trial.keep_outputs for trial in trials)
        validation = self._evaluate(objective, trials[0].split.validation, keep_outputs)
        training = self._evaluate(objective, trials[0].training_sample, keep_outputs)
        for member, (trial, result) in enumerate(zip(trials, results, strict=True)):
            latest = Snapshot(step, validation[member], training[member])
            result.snapshots.append(latest)
            best = result.snapshots[best_snapshot(result)]
            if trial.keep_states == "all" or (trial.keep_states == "best" and best is latest):
                latest.state = trainable_state(model.member(member) if isinstance(model, Stack) else model)
            for snapshot in result.snapshots:
                if best is latest and snapshot is not best and trial.keep_states == "best":
                    snapshot.state = None
                if not trial.keep_outputs:
                    snapshot.training.outputs = None
                    if snapshot is not best or self.metric is None:
                        snapshot.validation.outputs = None

    def _evaluate(self, objective: Objective, rows: np.ndarray, keep_outputs: bool) -> list[Evaluation]:
        """One for each member."""
        network = Network(objective.model)
        if not len(rows):
            return [Evaluation() for _ in range(network.members)]
        scored: list[tuple[np.ndarray, np.ndarray]] = []
        outputs: list[list[Tree]] = []
        for batch in self.batches(rows):
            output = network(for_members(batch.x, network.members))
            scored.append(row_losses(objective.criterion, output, batch, self.grid))
            small = (
                sum(each[0].numel() for each in tensors(output)) * len(self.batches(rows))
                < _MOST_KEPT_OUTPUTS
            )
            if (keep_outputs and small and len(outputs) == len(scored) - 1) or self.metric is not None:
                outputs.append([self._kept(by_row(select(output, k)), batch) for k in range(network.members)])
        losses, weights = (np.concatenate(each, -1) for each in zip(*scored, strict=True))
        if not weights.any():
            raise CorralError(
                "Each fold needs a row with a target, but one has none. Drop the unlabelled rows."
            )
        outputs = outputs if len(outputs) == len(scored) else []
        evaluations = [
            Evaluation(own, weights, [each[k] for each in outputs]) for k, own in enumerate(losses)
        ]
        for evaluation in evaluations if self.metric is not None else ():
            evaluation.metric = float(np.nan_to_num(self.metric_rows(evaluation, rows).value(), nan=DIVERGED))
        return evaluations

    def _kept(self, output: Tree, batch: Examples) -> Tree:
        return output if self.metric is None else self.metric.condensed(output, batch.y)


def by_row(output: Tree) -> Tree:
    """A model's output, less the entries that are not by row, such as its own loss or a cache."""
    if not isinstance(output, Mapping):
        return output
    return {key: each for key, each in output.items() if any(values.ndim for values in tensors(each))}


def best_snapshot(result: TrialResult, patience: float = 1.0) -> int:
    """Where to stop, by the metric or else by the loss. Without validation rows, at the end."""
    evaluations = [snapshot.validation for snapshot in result.snapshots]
    if not len(weights := evaluations[0].weights):
        return len(evaluations) - 1
    if evaluations[0].metric is not None:
        return min(reversed(range(len(evaluations))), key=lambda index: evaluations[index].metric or 0.0)
    return choose_stop(validation_losses(result), weights, patience)[0]


def validation_losses(result: TrialResult) -> np.ndarray:
    """``[snapshots, temperatures, rows]``."""
    return np.array([snapshot.validation.losses for snapshot in result.snapshots])


def has_diverged(snapshot: Snapshot) -> bool:
    if (losses := snapshot.validation.losses).size:
        return not losses.mean() < FINITE_BELOW
    return any(values.isnan().any() for values in tensors(snapshot.state))  # a mask may hold infinity
