"""A fitted image model, and its form in a saved folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import Recipe
from corral.core.randomness import seeded
from corral.data.pixels import PixelFormat
from corral.errors import CorralError
from corral.estimators.labels import classes_from_json, classes_to_json
from corral.estimators.score_format import score_from_json, score_to_json
from corral.models.convolutional import ImageNetwork, to_channels_last
from corral.models.heads import Classification
from corral.models.predictors import ImagePredictor
from corral.validation.estimates import Score

_DESIGN = 2  # the layout of the network, which every release has written


@dataclass(frozen=True)
class ImageModel:
    """All that ``fit`` learns.

    Attributes:
        width: The networks' width factor.
        steps, all_steps: Those of the final network, and of all that the fit trained.
    """

    pixels: PixelFormat
    predictor: ImagePredictor
    target: str
    classes: np.ndarray
    score: Score
    notes: Sequence[str]
    width: float
    steps: int
    all_steps: int
    seed: int

    def export(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        predictor = self.predictor
        settings = {
            "classes": classes_to_json(self.classes),
            "pixels": asdict(self.pixels),
            "recipe": predictor.recipe.to_json(),
            "score": score_to_json(self.score),
            "fit": {
                "target": self.target,
                "shares": predictor.task.frequencies,
                "breadth": self.width,
                "sharpness": predictor.inverse_temperature,
                "steps": self.steps,
                "work": self.all_steps,
                "seed": self.seed,
                "notes": list(self.notes),
                "design": _DESIGN,
            },
            "networks": len(predictor.networks),
        }
        return settings, predictor.networks.state_dict()

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "ImageModel":
        fit, classes = settings["fit"], classes_from_json(settings["classes"])
        if fit.get("design") != _DESIGN:
            raise CorralError(
                f"An image model must have network design {_DESIGN}, but this one has design "
                f"{fit.get('design', 1)}, from before Corral's first release. Fit it again."
            )
        with seeded(0), torch.device("cpu"):  # building a network draws weights
            shape = tensors["0.patches"], len(classes), fit["breadth"]
            networks = nn.ModuleList(ImageNetwork(*shape) for _ in range(settings["networks"]))
        networks.load_state_dict(tensors)
        recipe, task = Recipe.from_json(settings["recipe"]), Classification(tuple(fit["shares"]))
        return cls(
            PixelFormat(**settings["pixels"]),
            ImagePredictor([to_channels_last(each) for each in networks], recipe, task, fit["sharpness"]),
            fit["target"],
            classes,
            score_from_json(settings["score"]),
            fit["notes"],
            fit["breadth"],
            fit["steps"],
            fit["work"],
            fit["seed"],
        )
