"""Choosing among linear probes on frozen features, and whether another model should join them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from corral.ensembles.pooling import EnsembleSelector, ValidationRows
from corral.families.probe import Components, ProbeFamily
from corral.models.heads import Classification
from corral.training.budget import Budget
from corral.trials.runner import TrialRunner
from corral.trials.types import NO_ROWS, State, Trial, TrialConfig
from corral.validation.estimates import Interval, Score, mean_interval, score_predictions
from corral.validation.splits import Split


class Labels(NamedTuple):
    """Every row's class, and the code that it shares with the rows that may err with it."""

    task: Classification
    values: np.ndarray
    units: np.ndarray

    def selector(self, rows: np.ndarray, outputs: Tensor) -> EnsembleSelector:
        """Among the constant and ``outputs`` ``[candidates, rows, classes]``."""
        constant = self.task.constant_output().expand(1, len(rows), -1)
        validation = ValidationRows(self.task, self.values[rows], np.ones(len(rows)), self.units[rows])
        return EnsembleSelector(validation, torch.cat([constant, outputs.float()]))


@dataclass(frozen=True)
class OutOfFold:
    """Calibrated logits for some ``rows``, in ascending order, none of which trained or chose its model."""

    labels: Labels
    rows: np.ndarray
    logits: Tensor

    @cached_property
    def probabilities(self) -> np.ndarray:
        return self.labels.task.predict(self.logits).numpy()

    @property
    def losses(self) -> np.ndarray:
        return self.labels.task.row_losses(self.probabilities, self.labels.values[self.rows])

    def score(self) -> Score:
        task, values, units = self.labels
        weights = np.ones(len(self.rows))
        return score_predictions(task, self.probabilities, values[self.rows], weights, units[self.rows])

    def shared_with(self, other: "OutOfFold") -> "OutOfFold":
        shared = np.isin(self.rows, other.rows)
        return OutOfFold(self.labels, self.rows[shared], self.logits[torch.from_numpy(shared)])

    def updated(self, other: "OutOfFold") -> "OutOfFold":
        """With the logits of ``other``, whose rows are among these, where it has them."""
        logits = self.logits.clone()
        logits[torch.from_numpy(np.isin(self.rows, other.rows))] = other.logits.to(logits.dtype)
        return OutOfFold(self.labels, self.rows, logits)

    def gain_over(self, other: "OutOfFold") -> Interval:
        """How much lower the loss is, on the rows that both have."""
        own, theirs = self.shared_with(other), other.shared_with(self)
        return mean_interval(theirs.losses - own.losses, np.ones(len(own.rows)), self.labels.units[own.rows])


class Mixture(NamedTuple):
    """Candidates' weights, the constant's first, with the inverse temperature of their mean."""

    weights: Tensor
    inverse_temperature: float
    validation: OutOfFold

    @classmethod
    def select(cls, labels: Labels, rows: np.ndarray, outputs: Tensor) -> "Mixture":
        selector = labels.selector(rows, outputs)
        return cls(*selector.select(), OutOfFold(labels, rows, selector.cross_fitted))

    @classmethod
    def of_pair(cls, first: OutOfFold, second: OutOfFold) -> "Mixture":
        """On the rows that both have."""
        first, second = first.shared_with(second), second.shared_with(first)
        return cls.select(
            first.labels, first.rows, torch.stack([first.logits.float(), second.logits.float()])
        )


@dataclass(frozen=True)
class Probes:
    """For each configuration, out-of-fold logits ``[configs, rows, classes]`` and a fit to every row."""

    labels: Labels
    configs: Sequence[TrialConfig]
    rows: np.ndarray
    outputs: Tensor
    states: Sequence[State]
    trained_on: int

    @cached_property
    def mixture(self) -> Mixture:
        return Mixture.select(self.labels, self.rows, self.outputs)

    def linear_layer(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias of the calibrated mixture."""
        constant, *shares = (self.mixture.weights * self.mixture.inverse_temperature).tolist()
        weight, bias = (
            torch.stack([share * state[name] for share, state in zip(shares, self.states, strict=True)]).sum(
                0
            )
            for name in ("weight", "bias")
        )
        return weight, bias + constant * self.labels.task.constant_output()

    def among(self, kept: np.ndarray) -> OutOfFold:
        """The predictions of a mixture of only the configurations at those indices."""
        return Mixture.select(self.labels, self.rows, self.outputs[kept]).validation


def fit_probes(
    features: Tensor,
    rows: np.ndarray,
    inputs: Mapping[str, slice],
    labels: Labels,
    splits: Sequence[Split],
    device: torch.device,
    workers: int,
    seconds: float | None,
) -> Probes:
    """Every probe on every split. With too few ``seconds``, each is solved less exactly.

    Args:
        features: Those of ``rows``, which are in ascending order. Other rows are passed over.
        inputs: The columns of each set of features to probe, by name.
        splits: No two validate the same row.
    """
    clock = Budget(seconds)
    components = {name: Components.of(features, columns) for name, columns in inputs.items()}
    family = ProbeFamily(components, labels.values[rows], len(labels.task.frequencies), device)
    own_splits = [Split(*(np.flatnonzero(np.isin(rows, part)) for part in split)) for split in splits]
    own_splits = [split for split in own_splits if len(split.train) and len(split.validation)]
    configs, every_row = family.configs(), Split(np.arange(len(rows)), NO_ROWS)
    trials = [Trial(config, every_row, 0, keep_states="best") for config in configs]
    trials += [Trial(config, split, 0) for split in own_splits for config in configs]
    results = TrialRunner(family, workers).run(trials, seconds=clock.seconds_left())
    snapshots = [result.snapshots[0] for result in results]
    refits, scored = snapshots[: len(configs)], snapshots[len(configs) :]
    validated = np.concatenate([split.validation for split in own_splits])
    order = torch.from_numpy(validated.argsort())
    outputs = torch.stack(
        [
            torch.cat([each.validation.outputs for each in scored[index :: len(configs)]])[order]
            for index in range(len(configs))
        ]
    )
    states = [each.state or {} for each in refits]
    return Probes(labels, configs, rows[np.sort(validated)], outputs, states, len(rows))
