"""Images as a backbone's frozen features, and the linear layer that classifies them."""

import inspect
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from corral.errors import CorralError
from corral.models.backbones import Backbone

if TYPE_CHECKING:
    from corral.data.pixels import Images, PixelFormat

PREPROCESSOR_FILE = "preprocessor_config.json"
IMAGES_AT_ONCE = 8  # the activations of more outgrow a CPU's caches
WITH_MIDDLE_LAYERS = "last and middle layers"

_IMAGENET_MEAN = (0.485, 0.456, 0.406)
_IMAGENET_DEVIATION = (0.229, 0.224, 0.225)
_USUAL_PATCH = 16
_LEAST_CONTRAST = 0.05  # the deviation of pixels from 0 to 1


@dataclass(frozen=True)
class ImageEncoder:
    """A backbone, with the size and the standardisation at which it sees images."""

    backbone: Backbone
    height: int
    width: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]

    @classmethod
    def of(cls, backbone: Backbone, folder: Path, pixels: "PixelFormat") -> "ImageEncoder":
        """Pixels that do not fill the range from black to white are standardised by their own statistics."""
        if backbone.model.main_input_name != "pixel_values":
            raise CorralError(
                f"Images need a backbone that reads pixels, but {backbone.name!r} does not. Choose another."
            )
        if pixels.negative_fraction or pixels.mean > 1 or pixels.deviation < _LEAST_CONTRAST:
            return cls(backbone, pixels.height, pixels.width, (pixels.mean,), (pixels.deviation,))
        file = folder / PREPROCESSOR_FILE
        try:
            stated = json.loads(file.read_bytes()) if file.is_file() else {}
            mean = torch.tensor(stated.get("image_mean") or _IMAGENET_MEAN).flatten()
            deviation = torch.tensor(stated.get("image_std") or _IMAGENET_DEVIATION).flatten()
        except (ValueError, TypeError, AttributeError) as error:
            raise CorralError(f"Cannot read {str(file)!r} ({error}). Repair it, or move it away.") from error
        return cls(backbone, pixels.height, pixels.width, tuple(mean.tolist()), tuple(deviation.tolist()))

    def sized(self, side: float, pixels: "PixelFormat") -> "ImageEncoder":
        """With about the area of a square of that side, in whole patches and the images' proportions."""
        patch = getattr(self.backbone.model.config, "patch_size", None)
        patch = patch if isinstance(patch, int) else _USUAL_PATCH
        stretch = (pixels.height / pixels.width) ** 0.5
        height, width = (max(round(each / patch), 1) * patch for each in (side * stretch, side / stretch))
        return replace(self, height=height, width=width)

    @torch.no_grad()
    def parts(self, images: "Images", pixels: "PixelFormat", bfloat16: bool = False) -> dict[str, Tensor]:
        """A batch's features, on the CPU. Each name is that of a probe on its part and those before it."""
        model: Any = self.backbone.model
        device, channels = model.device, getattr(model.config, "num_channels", 3)
        form = replace(pixels, height=self.height, width=self.width, channels=channels)
        mean, deviation = (
            torch.tensor(each[:channels], device=device) for each in (self.mean, self.deviation)
        )
        batch = ((torch.from_numpy(form.read(images, bicubic=True)).to(device) - mean) / deviation).movedim(
            -1, 1
        )
        flexible = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        options = {"interpolate_pos_encoding": True} if flexible else {}
        with torch.autocast(device.type, torch.bfloat16, enabled=bfloat16):
            output = model(pixel_values=batch, output_hidden_states=True, return_dict=True, **options)
        last, blocks = output.last_hidden_state, len(output.hidden_states) - 1
        depths = sorted({round(blocks * quarter / 4) for quarter in (1, 2, 3)})
        middle = [_patches(output.hidden_states[depth]) for depth in depths]
        # How much a feature varies over the image shows texture and small flaws, which its mean hides.
        spreads = [each.std(1, correction=0) for each in (*middle, _patches(last))]
        parts = {"class token": last[:, 0]} if last.ndim == 3 else {}
        parts["last layer"] = _patches(last).mean(1)
        parts[WITH_MIDDLE_LAYERS] = torch.cat([*(each.mean(1) for each in middle), *spreads], 1)
        return {name: values.float().cpu() for name, values in parts.items()}

    def features(self, images: "Images", pixels: "PixelFormat", bfloat16: bool = False) -> Tensor:
        return torch.cat(list(self.parts(images, pixels, bfloat16).values()), 1)


@dataclass(frozen=True)
class ImageProbe:
    """A weighted mean of linear probes is one linear layer, which this holds."""

    encoder: ImageEncoder
    weight: Tensor
    bias: Tensor

    def logits(self, images: "Images", pixels: "PixelFormat") -> Tensor:
        starts = range(0, len(images), IMAGES_AT_ONCE)
        batches = (self.encoder.features(images[each : each + IMAGES_AT_ONCE], pixels) for each in starts)
        return torch.cat(
            [F.linear(each.double(), self.weight.double(), self.bias.double()) for each in batches]
        )


def _patches(hidden: Tensor) -> Tensor:
    """``[images, patches, features]``, from a convolution's map or from tokens that follow a class token."""
    if hidden.ndim == 4:
        return hidden.float().flatten(2).transpose(1, 2)
    return hidden[:, 1:].float() if hidden.shape[1] > 1 else hidden.float()
