"""A fitted table model, and its form in a saved folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from corral.core import Recipe
from corral.data.encoding import Encoder
from corral.data.schema import Schema
from corral.estimators.labels import classes_from_json, classes_to_json
from corral.models.tabular import Architecture
from corral.tuning.tables.ensemble import TableEnsemble, Team, network_from
from corral.tuning.tables.pooling import Score
from corral.tuning.tables.tasks import Amounts, Classes, Task


@dataclass(frozen=True)
class TableModel:
    """All that ``fit`` learns. ``names``, ``classes`` and ``scores`` have one entry for each target."""

    schema: Schema
    encoder: Encoder
    ensemble: TableEnsemble
    names: Sequence[str]
    classes: Sequence[np.ndarray | None]
    scores: Sequence[Score | None]

    @property
    def recipes(self) -> list[tuple[Recipe, float]]:
        shares: dict[str, tuple[Recipe, float]] = {}
        for team in self.ensemble.teams:
            _, so_far = shares.get(repr(team.recipe), (None, 0.0))
            shares[repr(team.recipe)] = team.recipe, so_far + float(team.shares.sum(1).mean())
        return sorted(shares.values(), key=lambda pair: -pair[1])

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        ensemble = self.ensemble
        targets = [
            {
                "name": name,
                "classes": None if classes is None else classes_to_json(classes),
                "task": asdict(task),
                "sharpness": sharpness,
                "score": score and asdict(score),
            }
            for name, classes, task, sharpness, score in zip(
                self.names, self.classes, ensemble.tasks, ensemble.sharpness, self.scores, strict=True
            )
        ]
        tensors = {f"encoder.{name}": torch.tensor(values) for name, values in asdict(self.encoder).items()}
        teams = []
        for index, team in enumerate(ensemble.teams):
            shape = asdict(team.network.architecture)
            teams.append(
                {
                    "recipe": team.recipe.to_json(),
                    "architecture": shape,
                    "stops": team.stops,
                    "steps": team.steps,
                }
            )
            tensors[f"team{index}.shares"] = team.shares
            tensors |= team.network.state_dict(prefix=f"team{index}.network.")
        return {"schema": self.schema.to_json(), "targets": targets, "teams": teams}, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "TableModel":
        encoder = Encoder(*(tensors[f"encoder.{field.name}"].numpy() for field in fields(Encoder)))
        targets = settings["targets"]
        tasks = [_task(target) for target in targets]
        teams = []
        for index, team in enumerate(settings["teams"]):
            prefix = f"team{index}.network."
            state = {
                name.removeprefix(prefix): each for name, each in tensors.items() if name.startswith(prefix)
            }
            network = network_from(tasks, encoder.layout, Architecture(**team["architecture"]), state)
            recipe, shares = Recipe.from_json(team["recipe"]), tensors[f"team{index}.shares"]
            teams.append(Team(recipe, network, shares, tuple(team["stops"]), team["steps"]))
        return cls(
            Schema.from_json(settings["schema"]),
            encoder,
            TableEnsemble(tasks, teams, [target["sharpness"] for target in targets]),
            [target["name"] for target in targets],
            [target["classes"] and classes_from_json(target["classes"]) for target in targets],
            [target["score"] and Score.from_json(target["score"]) for target in targets],
        )


def _task(target: dict[str, Any]) -> Task:
    return (
        Amounts(**target["task"]) if target["classes"] is None else Classes(tuple(target["task"]["shares"]))
    )
