"""The built-in table network as a family of models. Its trials are members of one population."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from corral.core import Objective, Recipe
from corral.data.cells import spread_rows
from corral.data.encoding import Encoded, Layout
from corral.models.heads import Regression, Task
from corral.models.predictors import Origin, WeightedNetworks, build_network
from corral.models.tabular import Architecture, TableNetwork
from corral.training.batches import Source, take
from corral.training.hardware import has_bfloat16
from corral.training.loop import Loop, flat_then_linear
from corral.training.optimizer import MemberOptimizer, RateGroup
from corral.trials.course import Course
from corral.trials.types import Evaluation, Snapshot, Trial, TrialConfig, TrialResult

SNAPSHOT_MARKS = (0.1, 0.2, 0.35, 0.55, 0.8, 1.0)

_ROWS_AT_ONCE = 512
_MEMBER_OVERHEAD = 8000  # a member's fixed cost, in weights
_WORKING_COPIES = 6  # weights, gradients, moments, averages and their temporaries
_SMALLEST_UNLABELLED_BATCH = 64
_ROWS_FOR_TOTALS = 50_000
_TOTAL_FACTORS = (0.5, 4.0)  # the least and the most
_SCALE_RATE = 4  # input scales learn faster, which makes them a soft feature selection


@dataclass(frozen=True)
class TableSettings:
    """A table network's hyperparameters besides the recipe and Adam's rate."""

    architecture: Architecture
    lookup_lr: float = 0.02
    muon_lr: float = 0.1


@dataclass(frozen=True, eq=False)
class TableFamily:
    """An encoded table on the training device. An evaluation's outputs are ``[rows, k]`` by head.

    Attributes:
        values: Each target as class indices (-1 if missing) or as float64 (NaN if missing).
        weights: Each row's weight, with a mean of about 1.
        unlabelled: The inputs of the rows that have no target, if there are any.
    """

    inputs: Encoded
    layout: Layout
    tasks: Sequence[Task]
    values: Sequence[np.ndarray]
    weights: np.ndarray
    unlabelled: Encoded | None = None
    stack_size: int = 1
    draws_globally: bool = False

    @property
    def device(self) -> torch.device:
        return self.inputs.numbers.device

    @cached_property
    def heads(self) -> dict[str, Task]:
        """The tasks that need a head, by the name of that head, which is the target's position."""
        return {str(index): task for index, task in enumerate(self.tasks) if not task.constant}

    @cached_property
    def targets(self) -> list[Tensor]:
        return [task.encode(values) for task, values in zip(self.tasks, self.values, strict=True)]

    def count_weights(self, architecture: Architecture) -> int:
        """How many one member has, in its matrices and lookups."""
        outputs = sum(len(task.head(architecture.quantiles)[0]) for task in self.heads.values())
        return architecture.count_weights(self.layout, outputs)

    def stack_key(self, trial: Trial) -> Hashable:
        return trial.config.settings.architecture, trial.config.steps, trial.config.batch_size

    def cost(self, config: TrialConfig) -> float:
        return config.steps * (self.count_weights(config.settings.architecture) + _MEMBER_OVERHEAD)

    def memory(self, config: TrialConfig) -> int:
        return 4 * self.count_weights(config.settings.architecture) * (len(SNAPSHOT_MARKS) + _WORKING_COPIES)

    def fingerprint(self) -> Iterable[Any]:
        return self.inputs, self.unlabelled, self.values, self.weights, self.device.type

    def train(self, trials: Sequence[Trial], course: Course) -> list[TrialResult]:
        loop = self.start(trials, course.seconds)
        network = loop.objective.model

        def add_snapshot(results: list[TrialResult]) -> None:
            with self._matching_totals(network, trials):
                state = {name: values.to("cpu", copy=True) for name, values in network.state_dict().items()}
                validation = self._evaluate(network, [trial.split.validation for trial in trials])
                training = self._evaluate(network, [trial.training_sample for trial in trials])
            for member, (trial, result) in enumerate(zip(trials, results, strict=True)):
                own = None if trial.keep_states == "none" else take(state, slice(member, member + 1))
                result.snapshots.append(Snapshot(loop.step, validation[member], training[member], own))

        return course.follow(loop, len(trials), add_snapshot)

    def start(self, trials: Sequence[Trial], seconds: float | None = None) -> Loop:
        """A loop over a new population, with a member for each trial."""
        configs, seeds = [trial.config for trial in trials], [trial.seed for trial in trials]
        architecture, batch_size = configs[0].settings.architecture, configs[0].batch_size
        network = build_network(self.tasks, self.layout, architecture, seeds).to(self.device)
        losses = {name: task.head(architecture.quantiles)[1] for name, task in self.heads.items()}
        objective = Objective(network, Recipe.stack([each.recipe for each in configs]), losses, seed=seeds)
        bfloat16 = has_bfloat16(self.device)
        groups = _rate_groups(objective, network, configs)
        optimizer = MemberOptimizer(objective, groups, betas=(0.9, 0.95), muon_steps=2, bfloat16=bfloat16)
        targets = {name: self.targets[int(name)] for name in self.heads}
        weights = None if (self.weights == 1).all() else torch.from_numpy(self.weights).float()
        source = Source((self.inputs, targets, weights), batch_size, self.device, len(trials))
        batches = source.endless(seeds, [torch.from_numpy(trial.split.train) for trial in trials])
        unlabelled = None
        if self.unlabelled is not None and any(config.recipe.reads_unlabelled for config in configs):
            size = max(batch_size, _SMALLEST_UNLABELLED_BATCH)
            unlabelled = Source(self.unlabelled, size, self.device, len(trials), False).endless(seeds)
        return Loop(
            objective,
            optimizer,
            batches,
            configs[0].steps,
            schedule=flat_then_linear,
            seconds=seconds,
            bfloat16=bfloat16,
            unlabelled=unlabelled,
        )

    @contextmanager
    def _matching_totals(self, network: Any, trials: Sequence[Trial]) -> Iterator[None]:
        """Stretch each head of quantiles until its predictions add up to its training targets.

        The mean of a few quantiles leaves out the far tail, which can hold much of the total.
        """
        amounts = {name: task for name, task in self.heads.items() if isinstance(task, Regression)}
        if not amounts or network.architecture.quantiles == 1:
            yield
            return
        rows = [each.split.train[spread_rows(len(each.split.train), _ROWS_FOR_TOTALS)] for each in trials]
        evaluations = self._evaluate(network, rows)
        before = {name: values.clone() for name, values in network.heads.state_dict().items()}
        for name, task in amounts.items():
            head, target = network.heads[name], self.targets[int(name)].numpy()
            for member, (own, evaluation) in enumerate(zip(rows, evaluations, strict=True)):
                predicted = evaluation.outputs[name][:, 0].numpy()
                factor, shift = _stretch(task, predicted, target[own], self.weights[own])
                head.weight[member].mul_(factor)
                head.bias[member].mul_(factor).add_(shift)
        try:
            yield
        finally:
            network.heads.load_state_dict(before)

    def _evaluate(self, network: Any, rows: Sequence[np.ndarray]) -> list[Evaluation]:
        """Each member's outputs on its own rows."""
        if not any(map(len, rows)):
            return [Evaluation() for _ in rows]
        padded = pad_sequence([torch.from_numpy(own) for own in rows], batch_first=True).to(self.device)
        blocks = [network(*take(self.inputs, block)) for block in padded.split(_ROWS_AT_ONCE, dim=1)]
        outputs = {
            name: torch.cat([task.read_head(block[name]).cpu() for block in blocks], 1)
            for name, task in self.heads.items()
        }
        return [
            Evaluation(outputs={name: each[member, : len(own)] for name, each in outputs.items()})
            for member, own in enumerate(rows)
        ]


def _stretch(
    task: Regression, predicted: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """The factor and shift that give ``predicted`` the total of ``target``, about its nearer end."""
    weights = np.where(np.isnan(target), 0, weights)
    end = min(task.standardised(task.low), task.standardised(task.high), key=abs)
    wanted, found = (float(weights @ np.nan_to_num(each - end)) for each in (target, predicted))
    factor = float(np.clip(wanted / found, *_TOTAL_FACTORS)) if found else 1.0
    return factor, end * (1 - factor)


def origin_of(config: TrialConfig, steps: int, stops: Sequence[int]) -> Origin:
    hyperparameters = {
        "lr": config.lr,
        "planned_steps": config.steps,
        "batch_size": config.batch_size,
        "lookup_lr": config.settings.lookup_lr,
        "muon_lr": config.settings.muon_lr,
    }
    return Origin(config.recipe, steps, tuple(stops), hyperparameters)


def config_of(population: WeightedNetworks, usual: TrialConfig) -> TrialConfig:
    """The inverse of ``origin_of``. What a saved model lacks is taken from ``usual``."""
    origin = population.origin
    saved = origin_of(usual, 0, ()).hyperparameters | {"planned_steps": origin.steps} | origin.hyperparameters
    settings = TableSettings(population.network.architecture, saved["lookup_lr"], saved["muon_lr"])
    return TrialConfig(origin.recipe, saved["lr"], saved["planned_steps"], saved["batch_size"], settings)


def _rate_groups(
    objective: Objective, network: TableNetwork, configs: Sequence[TrialConfig]
) -> list[RateGroup]:
    matrices = [layer.get_parameter("weight") for layer in network.hidden]
    lookups = [weight for each in (network.steps, network.levels) if each for weight in each.parameters()]
    placed = {*matrices, *lookups, network.input_scale}
    others = [parameter for parameter in objective.parameters() if parameter not in placed]
    return [
        RateGroup(matrices, [config.settings.muon_lr for config in configs], muon=True),
        RateGroup(lookups, [config.settings.lookup_lr for config in configs]),
        RateGroup([network.input_scale], [config.lr * _SCALE_RATE for config in configs]),
        RateGroup(others, [config.lr for config in configs]),
    ]
