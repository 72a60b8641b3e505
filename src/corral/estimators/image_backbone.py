"""The backbone of an image fit: whether to use one, at what resolution, and the probes on its features."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from corral.data.pixels import LONGEST_SIDE, Images, PixelFormat, pick
from corral.errors import CorralError
from corral.models.backbones import Backbone
from corral.models.hub import locate
from corral.models.image_features import IMAGES_AT_ONCE, PREPROCESSOR_FILE, ImageEncoder
from corral.training.budget import Budget, Effort
from corral.training.hardware import has_bfloat16
from corral.training.parallel import run_side_by_side
from corral.training.progress import ProgressBar
from corral.trials.dataset import shuffled
from corral.tuning.images import ImageProblem
from corral.tuning.probing import Labels, Probes, fit_probes

DEFAULT_BACKBONE = "facebook/dinov2-small"

_DEFAULT_LICENCE = "apache-2.0"
_SMALLEST_IMAGE = 32  # in pixels along the longer side
_MOST_SMALL_IMAGES = 10_000  # with more, the built-in network does about as well in far less time
_SHORTEST_LIMIT = 20  # in seconds; importing transformers alone takes several
_SIDES: dict[Effort, int] = {"fast": 168, "default": 224, "high": 224}
_IMAGES_AT_FULL_SIDE: dict[Effort, int] = {"fast": 1000, "default": 5000, "high": 50_000}  # on a CPU
_MOST_ENLARGEMENT = 4
_SMALLEST_SIDE = 112  # that a large set or a time limit brings it down to
_FEWEST_IMAGES = 50  # worth probing, if the time runs out before all are read
_ACCELERATOR_BATCH = 64
# Shares of the time that is left at each stage.
_DOWNLOAD_SHARE = 0.5
_PLANNED_SHARE = 0.7
_FEATURES_SHARE = 0.8
_PROBES_SHARE = 0.5


def default_backbone(pixels: PixelFormat, rows: int, time_limit: float | None) -> str | None:
    """``None`` where the built-in network serves better alone."""
    side = max(pixels.height, pixels.width)
    if side < _SMALLEST_IMAGE or (side < LONGEST_SIDE and rows > _MOST_SMALL_IMAGES):
        return None
    return DEFAULT_BACKBONE if time_limit is None or time_limit >= _SHORTEST_LIMIT else None


def load_encoder(
    name: str | os.PathLike[str], pixels: PixelFormat, budget: Budget, announce: Callable[[str], None]
) -> ImageEncoder:
    source = locate(name, [PREPROCESSOR_FILE])
    if source.download_bytes:
        announce(
            f"Downloading the backbone {source.name} from the Hugging Face hub, once: "
            f"{source.download_bytes / 1e6:,.0f} MB. None of your data is sent."
        )
    folder = source.fetch(budget.seconds_left(_DOWNLOAD_SHARE))
    licence = _DEFAULT_LICENCE if name == DEFAULT_BACKBONE else None
    return ImageEncoder.of(Backbone.load(source.name, folder, "vision_config", licence), folder, pixels)


@dataclass(frozen=True)
class FeaturePlan:
    """How the labelled ``rows`` of ``images`` will go through a backbone.

    Attributes:
        inputs: The columns of the features that each probe reads.
        seconds: The expected time for all the images.
    """

    encoder: ImageEncoder
    images: Images
    rows: np.ndarray
    pixels: PixelFormat
    problem: ImageProblem
    inputs: dict[str, slice]
    seconds: float

    @classmethod
    def of(
        cls,
        encoder: ImageEncoder,
        images: Images,
        rows: np.ndarray,
        pixels: PixelFormat,
        problem: ImageProblem,
        effort: Effort,
        budget: Budget,
    ) -> "FeaturePlan":
        """Only under a time limit does the resolution depend on the machine's speed."""
        device, limited = problem.data.device, budget.deadline is not None
        side = min(
            _SIDES["default" if limited else effort], _MOST_ENLARGEMENT * max(pixels.height, pixels.width)
        )
        encoder.backbone.model.to(device)
        sample, bfloat16 = (
            pick(images, rows[problem.data.sample(_batch_size(device) // 2)]),
            has_bfloat16(device),
        )

        def time_sample() -> tuple[dict[str, Tensor], float]:
            full = encoder.sized(side, pixels)
            parts = full.parts(sample[:1], pixels, bfloat16)  # the first call sets much up
            started = time.monotonic()
            full.parts(sample, pixels, bfloat16)
            return parts, (time.monotonic() - started) / len(sample)

        try:
            ((parts, each_image),) = run_side_by_side([time_sample], 1)
        except CorralError:
            raise
        except (RuntimeError, ValueError, TypeError, AttributeError) as error:
            raise CorralError(
                f"A backbone must give hidden states for images of any size, but {encoder.backbone.name!r} "
                f"fails at {side} pixels ({error}). Choose another."
            ) from error
        seconds = each_image * len(rows) / problem.workers
        if limited:
            area = (budget.seconds_left(_PLANNED_SHARE) or 0) / max(seconds, 1e-9)
        else:
            area = _IMAGES_AT_FULL_SIDE[effort] / len(rows) if device.type == "cpu" else 1
        chosen = min(max(side * math.sqrt(area), _SMALLEST_SIDE), side)
        ends = accumulate(values.shape[1] for values in parts.values())
        inputs = {name: slice(end) for name, end in zip(parts, ends, strict=True)}
        return cls(
            encoder.sized(chosen, pixels),
            images,
            rows,
            pixels,
            problem,
            inputs,
            seconds * (chosen / side) ** 2,
        )

    @property
    def description(self) -> str:
        encoder, backbone = self.encoder, self.encoder.backbone
        return f"{backbone.name} (licence: {backbone.licence}) at {encoder.width} × {encoder.height} pixels"

    def probes(self, labels: Labels, budget: Budget, bar: ProgressBar) -> Probes | None:
        """``None`` if the time ran out, or Ctrl-C came, before enough images were read."""
        problem, folds = self.problem, self.problem.folds
        rows, features = self._features(budget, bar)
        self.encoder.backbone.model.cpu()
        if (
            len(rows) < min(_FEWEST_IMAGES, len(self.rows))
            or not np.isin(folds.scoring.validation, rows).any()
        ):
            return None
        if not features.isfinite().all():
            raise CorralError(
                f"A backbone's features must be finite, but {self.encoder.backbone.name!r} gives NaN or "
                f"infinity. Check its weights and the scale of the pixels."
            )
        splits, seconds = [folds.scoring, *folds.racing], budget.seconds_left(_PROBES_SHARE)
        return fit_probes(
            features, rows, self.inputs, labels, splits, problem.data.device, problem.workers, seconds
        )

    def _features(self, budget: Budget, bar: ProgressBar) -> tuple[np.ndarray, Tensor]:
        """Images are read in random order, so those that there is time for are a fair sample."""
        device, count = self.problem.data.device, len(self.rows)
        clock, size = Budget(budget.seconds_left(_FEATURES_SHARE)), _batch_size(device)
        features = torch.empty(count, max(each.stop for each in self.inputs.values()), device="cpu")
        done = np.zeros(count, bool)

        def read(rows: np.ndarray) -> None:
            if not (clock.spent or budget.interrupted):
                batch = self.encoder.features(
                    pick(self.images, self.rows[rows]), self.pixels, has_bfloat16(device)
                )
                features.numpy()[rows], done[rows] = batch.numpy(), True
                bar.advance(len(rows))

        bar.update(0, total=count, description="Reading features")
        batches = np.split(shuffled(np.arange(count), 0), range(size, count, size))
        run_side_by_side([partial(read, rows) for rows in batches], self.problem.workers)
        bar.update(0, description="Training")
        return np.flatnonzero(done), features if done.all() else features[done]


def _batch_size(device: torch.device) -> int:
    return IMAGES_AT_ONCE if device.type == "cpu" else _ACCELERATOR_BATCH
