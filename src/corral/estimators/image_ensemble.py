"""The ensemble of an image fit: what validation keeps of the probes and the network, and what each bought."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.estimators.image_format import WrongPrediction
from corral.models.backbones import Backbone
from corral.models.convolutional import to_channels_last
from corral.models.heads import Classification
from corral.models.image_features import WITH_MIDDLE_LAYERS
from corral.models.predictors import ImagePredictor
from corral.report.contents import BackboneFindings, Candidate, Effect
from corral.tuning.final import Trained
from corral.tuning.probing import Labels, Mixture, OutOfFold, Probes
from corral.validation.calibration import fit_inverse_temperature, log_losses
from corral.validation.estimates import cross_fitting_parts

_MOST_MISTAKES = 10


@dataclass(frozen=True)
class ScoredNetworks:
    """The built-in network's runs, each on a fold of its own."""

    runs: Sequence[Trained]
    validation: OutOfFold
    inverse_temperature: float

    @classmethod
    def of(cls, runs: Sequence[Trained], labels: Labels) -> "ScoredNetworks":
        """No validation image chooses its own stop or temperature."""
        rows = np.concatenate([run.trial.split.validation for run in runs])
        order = rows.argsort()
        at_stop, cross_fitted = (
            torch.cat(each)[order] for each in zip(*(_logits(run, labels.task) for run in runs), strict=True)
        )
        rows, weights = rows[order], np.ones(len(rows))
        target, parts = labels.task.encode(labels.values[rows]), cross_fitting_parts(labels.units[rows])
        losses = log_losses(cross_fitted, target)
        factors = [
            fit_inverse_temperature(losses, weights * (parts != part)) for part in range(parts.max() + 1)
        ]
        validation = OutOfFold(labels, rows, cross_fitted * torch.from_numpy(np.array(factors)[parts, None]))
        return cls(runs, validation, fit_inverse_temperature(log_losses(at_stop, target), weights))


@dataclass(frozen=True)
class ImageEnsemble:
    """At least one of the two is there.

    The network has fewer validation images than the probes may have, so the probes are mixed first, and
    the network then joins that mixture if it gains a standard error.
    """

    probes: Probes | None
    networks: ScoredNetworks | None

    @cached_property
    def pair(self) -> Mixture | None:
        """The constant, the probes and the network."""
        if self.probes is None or self.networks is None:
            return None
        first, second = self.probes.mixture.validation, self.networks.validation
        return Mixture.of_pair(first, second) if np.isin(first.rows, second.rows).any() else None

    @property
    def network_is_promising(self) -> bool:
        return self.pair is not None and bool(self.pair.weights[2])

    @cached_property
    def chosen(self) -> Mixture:
        """Weights for the constant, the probes and the network."""
        probes, networks, pair = self.probes, self.networks, self.pair
        if probes is not None and (networks is None or probes.mixture.weights[0] < 1):
            alone = Mixture(torch.tensor([0.0, 1.0, 0.0], device="cpu"), 1.0, probes.mixture.validation)
            if pair is None or not self.network_is_promising:
                return alone
            gain = pair.validation.gain_over(alone.validation)
            if gain.value <= (gain.high - gain.value) / 2:
                return alone
            if pair.weights[1]:
                return pair
        assert networks is not None
        return Mixture(torch.tensor([0.0, 0.0, 1.0], device="cpu"), 1.0, networks.validation)

    @property
    def probe_weight(self) -> float:
        return float(self.chosen.weights[1])

    @property
    def network_weight(self) -> float:
        return float(self.chosen.weights[2])

    def linear_layer(self, probes: Probes) -> tuple[Tensor, Tensor]:
        """All of the model's logits but the network's."""
        constant, share, _ = (self.chosen.weights * self.chosen.inverse_temperature).tolist()
        weight, bias = probes.linear_layer()
        return share * weight, share * bias + constant * probes.labels.task.constant_output()

    def probe_recipes(self, probes: Probes) -> list[tuple[Recipe, float]]:
        weights: dict[Recipe, float] = {}
        for config, weight in zip(probes.configs, probes.mixture.weights[1:].tolist(), strict=True):
            weights[config.recipe] = weights.get(config.recipe, 0.0) + self.probe_weight * weight
        return [(recipe, weight) for recipe, weight in weights.items() if weight]

    def findings(self, probes: Probes, backbone: Backbone) -> BackboneFindings:
        labels, configs, delivered = probes.labels, probes.configs, self.chosen.validation
        names, candidates = np.array([config.settings for config in configs]), []
        for name in dict.fromkeys(names.tolist()):
            own = np.flatnonzero(names == name)
            weight = self.probe_weight * float(probes.mixture.weights[1:][own].sum())
            candidates.append(_candidate(f"Probe on the {name}", probes.among(own), weight))
        weakest = np.flatnonzero([config.recipe == configs[-1].recipe for config in configs])
        mixed = probes.mixture.validation
        effects = [
            Effect(
                "The middle layers",
                mixed.gain_over(probes.among(np.flatnonzero(names != WITH_MIDDLE_LAYERS))),
            ),
            Effect("The probes' L2, down to the weakest tried", mixed.gain_over(probes.among(weakest))),
        ]
        if self.networks is None or self.pair is None:
            constant = labels.task.constant_output().expand(len(delivered.rows), -1)
            without = OutOfFold(labels, delivered.rows, constant)
        else:
            without = self.networks.validation
            candidates.append(_candidate("Built-in network", without, self.network_weight))
            effects.append(Effect("The built-in network", delivered.gain_over(mixed)))
        return BackboneFindings(
            backbone.name,
            backbone.licence,
            candidates,
            self.network_weight,
            float(delivered.shared_with(without).losses.mean()),
            Effect("The backbone", delivered.gain_over(without)),
            effects,
        )

    def mistakes(self) -> list[WrongPrediction]:
        """The most confident. The probes alone speak for images that the network was not scored on."""
        validation = self.chosen.validation
        if self.probes is not None and self.probe_weight:
            validation = self.probes.mixture.validation.updated(validation)
        rows, probabilities = validation.rows, validation.probabilities
        labels, predicted, confidence = (
            validation.labels.values[rows],
            probabilities.argmax(1),
            probabilities.max(1),
        )
        wrong = np.flatnonzero(predicted != labels)
        return [
            WrongPrediction(int(rows[each]), int(labels[each]), int(predicted[each]), float(confidence[each]))
            for each in wrong[np.argsort(-confidence[wrong], kind="stable")[:_MOST_MISTAKES]]
        ]


def _candidate(name: str, validation: OutOfFold, weight: float) -> Candidate:
    score = validation.score()
    return Candidate(name, score.loss, score.skill, score.rows, weight)


@torch.no_grad()
def _logits(run: Trained, task: Classification) -> tuple[Tensor, Tensor]:
    """Of the validation images: at the run's stop, and each at the stop that other images choose."""
    family, stops = run.family, run.cross_fitted_choices[0]
    images = torch.cat([each.x for each in family.batches(run.trial.split.validation)])

    def logits_at(stop: int, which: np.ndarray) -> Tensor:
        network = to_channels_last(family.build(run.trial.seed, run.result.snapshots[stop].state))
        predictor = ImagePredictor([network], run.trial.config.recipe, task, 1.0)
        return predictor.logits(images[torch.from_numpy(which)]).cpu()

    at_stop = logits_at(run.stop, np.arange(len(stops)))
    cross_fitted = at_stop.clone()
    for stop in set(stops.tolist()) - {run.stop}:
        cross_fitted[torch.from_numpy(stops == stop)] = logits_at(stop, np.flatnonzero(stops == stop))
    return at_stop, cross_fitted
