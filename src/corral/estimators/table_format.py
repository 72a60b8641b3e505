"""A fitted table model, and its form in a saved folder.

The keys are written out here, so that renaming a field in the code cannot change the format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.data.encoding import Encoder
from corral.data.features import Features
from corral.data.schema import Schema
from corral.estimators.labels import classes_from_json, classes_to_json
from corral.estimators.linear_inputs import linear_inputs
from corral.estimators.ngrams import Vocabulary, apply_ngrams
from corral.estimators.score_format import score_from_json, score_to_json
from corral.models.heads import Classification, Regression, Task
from corral.models.linear import LinearMembers, LinearOrigin
from corral.models.predictors import Origin, TablePredictor, WeightedNetworks, network_from
from corral.models.tabular import Architecture
from corral.validation.estimates import Score

# In the order of each class's fields.
_ENCODER_KEYS = ("order", "centre", "scale", "edges", "ranks", "gappy", "flagged", "embedded")
_ARCHITECTURE_KEYS = (
    "width",
    "depth",
    "step_functions",
    "level_size",
    "ranked",
    "quantiles",
    "waves",
    "frequency",
)
_REGRESSION_KEYS = ("centre", "spread", "low", "high")
_LINEAR_KEYS = ("l1", "l2", "reads_text")


@dataclass(frozen=True)
class TableModel:
    """All that ``fit`` learns. ``names``, ``classes`` and ``scores`` have one entry for each target.

    Attributes:
        vocabularies: Empty unless a linear member reads n-grams.
    """

    schema: Schema
    encoder: Encoder
    ensemble: TablePredictor
    names: Sequence[str]
    classes: Sequence[np.ndarray | None]
    scores: Sequence[Score | None]
    vocabularies: Sequence[Vocabulary] = ()

    @property
    def recipes(self) -> list[tuple[Recipe, float]]:
        """The recipes of the ensemble's networks with their weights, largest first."""
        weights: dict[Recipe, float] = {}
        for population in self.ensemble.populations:
            recipe = population.origin.recipe
            weights[recipe] = weights.get(recipe, 0.0) + float(population.ensemble_weights.sum(1).mean())
        return sorted(weights.items(), key=lambda pair: -pair[1])

    @property
    def linear_members(self) -> list[tuple[LinearOrigin, float]]:
        """The linear models in the ensemble with their weights, largest first."""
        if (linear := self.ensemble.linear) is None:
            return []
        weights = linear.ensemble_weights.mean(0).tolist()
        return sorted(zip(linear.origins, weights, strict=True), key=lambda pair: -pair[1])

    def predict(self, features: Features) -> list[np.ndarray]:
        encoded = self.encoder.apply(features)
        if self.ensemble.linear is None:
            return self.ensemble.predict(encoded)
        ngrams = [] if features.texts is None else apply_ngrams(features.texts, self.vocabularies)
        linear = linear_inputs(features, encoded.flags, encoded.codes, self.encoder.layout, ngrams)
        return self.ensemble.predict(encoded, linear)

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ensemble = self.ensemble
        targets = [
            {
                "name": name,
                "classes": None if classes is None else classes_to_json(classes),
                "task": _task_to_json(task),
                "sharpness": inverse_temperature,
                "score": score and score_to_json(score),
            }
            for name, classes, task, inverse_temperature, score in zip(
                self.names,
                self.classes,
                ensemble.tasks,
                ensemble.inverse_temperatures,
                self.scores,
                strict=True,
            )
        ]
        tensors = {
            f"encoder.{key}": torch.tensor(each, device="cpu")
            for key, each in _by_key(_ENCODER_KEYS, self.encoder).items()
        }
        populations = []
        for index, population in enumerate(ensemble.populations):
            origin = population.origin
            populations.append(
                {
                    "recipe": origin.recipe.to_json(),
                    "architecture": _by_key(_ARCHITECTURE_KEYS, population.network.architecture),
                    "stops": origin.stops,
                    "steps": origin.steps,
                    "hyperparameters": origin.hyperparameters,
                }
            )
            tensors[f"team{index}.shares"] = population.ensemble_weights
            tensors |= population.network.state_dict(prefix=f"team{index}.network.")
        settings: dict[str, Any] = {"schema": self.schema.to_json(), "targets": targets, "teams": populations}
        if (linear := ensemble.linear) is not None:
            settings["linear"] = [dict(zip(_LINEAR_KEYS, each, strict=True)) for each in linear.origins]
            tensors["linear.weight"], tensors["linear.bias"] = linear.weight, linear.bias
            tensors["linear.shares"] = linear.ensemble_weights
        if self.schema.text_names:
            settings["ngrams"] = len(self.vocabularies)
        for index, (hashes, idf) in enumerate(self.vocabularies):
            tensors[f"ngrams{index}.hashes"], tensors[f"ngrams{index}.idf"] = map(
                torch.from_numpy, (hashes, idf)
            )
        return settings, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "TableModel":
        encoder = Encoder(*(tensors[f"encoder.{key}"].numpy() for key in _ENCODER_KEYS))
        targets = settings["targets"]
        tasks = [_task_from_json(target) for target in targets]
        populations = []
        for index, saved in enumerate(settings["teams"]):
            prefix = f"team{index}.network."
            state = {
                name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)
            }
            shape = saved["architecture"]
            architecture = Architecture(*(shape[key] for key in _ARCHITECTURE_KEYS if key in shape))
            network = network_from(tasks, encoder.layout, architecture, state)
            recipe, hyperparameters = Recipe.from_json(saved["recipe"]), saved.get("hyperparameters", {})
            origin = Origin(recipe, saved["steps"], tuple(saved["stops"]), hyperparameters)
            populations.append(WeightedNetworks(network, tensors[f"team{index}.shares"], origin))
        linear = None
        if "linear" in settings:
            origins = [LinearOrigin(*(each[key] for key in _LINEAR_KEYS)) for each in settings["linear"]]
            linear = LinearMembers(
                tensors["linear.weight"], tensors["linear.bias"], tensors["linear.shares"], origins
            )
        return cls(
            Schema.from_json(settings["schema"]),
            encoder,
            TablePredictor(tasks, populations, [target["sharpness"] for target in targets], linear),
            [target["name"] for target in targets],
            [target["classes"] and classes_from_json(target["classes"]) for target in targets],
            [target["score"] and score_from_json(target["score"]) for target in targets],
            [
                Vocabulary(tensors[f"ngrams{index}.hashes"].numpy(), tensors[f"ngrams{index}.idf"].numpy())
                for index in range(settings.get("ngrams", 0))
            ],
        )


def _by_key(keys: Sequence[str], record: Any) -> dict[str, Any]:
    return dict(zip(keys, (getattr(record, each.name) for each in fields(record)), strict=True))


def _task_to_json(task: Task) -> dict[str, Any]:
    if isinstance(task, Classification):
        return {"shares": task.frequencies}
    saved = dict(zip(_REGRESSION_KEYS, (task.centre, task.spread, task.low, task.high), strict=True))
    return saved if task.limits is None else saved | {"limits": task.limits}


def _task_from_json(target: dict[str, Any]) -> Task:
    if target["classes"] is None:
        centre, spread, low, high = (target["task"][key] for key in _REGRESSION_KEYS)
        limits = target["task"].get("limits")
        return Regression(centre, spread, low, high, limits and tuple(limits))
    return Classification(tuple(target["task"]["shares"]))
