"""A fitted image model, and its form in a saved folder."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from corral.core import Recipe
from corral.core.randomness import seeded
from corral.data.pixels import Images, PixelFormat
from corral.errors import CorralError
from corral.estimators.labels import classes_from_json, classes_to_json
from corral.estimators.score_format import score_from_json, score_to_json
from corral.models.backbones import Backbone
from corral.models.convolutional import ImageNetwork, to_channels_last
from corral.models.heads import Classification
from corral.models.image_features import ImageEncoder, ImageProbe
from corral.models.predictors import ImagePredictor
from corral.report.contents import BackboneFindings, Candidate, Effect
from corral.validation.estimates import Interval, Score

_DESIGN = 2  # the layout of the network, which every release has written
_BACKBONE = "backbone."
_PROBE = "probe."


class WrongPrediction(NamedTuple):
    """Of a labelled image, by its position among those. Classes are indices."""

    row: int
    label: int
    predicted: int
    confidence: float


@dataclass(frozen=True)
class ImageModel:
    """All that ``fit`` learns. Its logits are the probe's plus the networks', and either may be absent.

    Attributes:
        predictor: The built-in networks. Their inverse temperature includes their ensemble weight.
        width: The networks' width factor.
        steps, all_steps: Those of the final network, and of all that the search trained.
        probe_recipes: The penalties of the probes that were kept, with their ensemble weights.
        backbone: How the backbone fared, if one was tried.
        mistakes: The most confident ones in validation. They are never saved.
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
    probe: ImageProbe | None = None
    probe_recipes: Sequence[tuple[Recipe, float]] = ()
    backbone: BackboneFindings | None = None
    mistakes: Sequence[WrongPrediction] = ()

    @property
    def recipes(self) -> list[tuple[Recipe, float]]:
        weight = 1.0 if self.backbone is None else self.backbone.network_weight
        recipes = [(self.predictor.recipe, weight), *self.probe_recipes]
        return sorted((each for each in recipes if each[1]), key=lambda each: -each[1])

    def predict(self, images: Images) -> Tensor:
        """Probabilities ``[images, classes]``."""
        predictor, pixels, logits = self.predictor, self.pixels.matching(images), []
        if len(predictor.networks):
            batches = (torch.from_numpy(each).movedim(-1, 1) for each in pixels.batches(images))
            logits.append(torch.cat(list(map(predictor.logits, batches))) * predictor.inverse_temperature)
        if self.probe is not None:
            logits.append(self.probe.logits(images, pixels))
        return predictor.task.predict(torch.stack([each.double() for each in logits]).sum(0))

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
        tensors = dict(predictor.networks.state_dict())
        if self.backbone is not None:
            settings["comparison"] = asdict(self.backbone)
        if self.probe is not None:
            encoder = self.probe.encoder
            settings["backbone"], weights = encoder.backbone.export()
            settings["probe"] = {
                "height": encoder.height,
                "width": encoder.width,
                "mean": encoder.mean,
                "deviation": encoder.deviation,
                "recipes": [(recipe.to_json(), weight) for recipe, weight in self.probe_recipes],
            }
            tensors |= {_BACKBONE + name: values for name, values in weights.items()}
            tensors |= {_PROBE + "weight": self.probe.weight, _PROBE + "bias": self.probe.bias}
        return settings, tensors

    @classmethod
    def restore(cls, settings: dict[str, Any], tensors: dict[str, Tensor]) -> "ImageModel":
        fit, classes = settings["fit"], classes_from_json(settings["classes"])
        if fit.get("design") != _DESIGN:
            raise CorralError(
                f"An image model must have network design {_DESIGN}, but this one has design "
                f"{fit.get('design', 1)}, from before Corral's first release. Fit it again."
            )
        with seeded(0), torch.device("cpu"):  # building a network draws weights
            networks = nn.ModuleList(
                ImageNetwork(tensors["0.patches"], len(classes), fit["breadth"])
                for _ in range(settings["networks"])
            )
        networks.load_state_dict(
            {name: values for name, values in tensors.items() if not name.startswith((_BACKBONE, _PROBE))}
        )
        recipe, task = Recipe.from_json(settings["recipe"]), Classification(tuple(fit["shares"]))
        probe_recipes = settings["probe"]["recipes"] if "probe" in settings else []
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
            _restore_probe(settings, tensors) if "probe" in settings else None,
            [(Recipe.from_json(each), weight) for each, weight in probe_recipes],
            _restore_comparison(settings["comparison"]) if "comparison" in settings else None,
        )


def _restore_probe(settings: dict[str, Any], tensors: dict[str, Tensor]) -> ImageProbe:
    weights = {
        name.removeprefix(_BACKBONE): each for name, each in tensors.items() if name.startswith(_BACKBONE)
    }
    backbone, saved = Backbone.restore(settings["backbone"], weights), settings["probe"]
    encoder = ImageEncoder(
        backbone, saved["height"], saved["width"], tuple(saved["mean"]), tuple(saved["deviation"])
    )
    return ImageProbe(encoder, tensors[_PROBE + "weight"], tensors[_PROBE + "bias"])


def _restore_comparison(saved: dict[str, Any]) -> BackboneFindings:
    overall, *effects = (
        Effect(each["part"], Interval(*each["gain"])) for each in (saved["overall"], *saved["effects"])
    )
    candidates = [Candidate(**each) for each in saved["candidates"]]
    return replace(BackboneFindings(**saved), candidates=candidates, overall=overall, effects=effects)
