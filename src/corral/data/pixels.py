"""Files, PIL images and arrays of any size and mode, as arrays of one shape."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from corral.data.cache import collect
from corral.errors import CorralError, CorralWarning

MAX_PIXELS = 120_000_000
"""In one image."""
LONGEST_SIDE = 64
SHORTEST_SIDE = 8
"""Of what a network sees. Other sizes are scaled."""

Images = Sequence[Any] | np.ndarray

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLE = 256
_AT_ONCE = 256
_OTHER_SCALE = 16  # brighter or darker by this factor is nearer to 255 times than to the same


@dataclass(frozen=True)
class PixelFormat:
    """The shape and the scale in which a network reads images.

    Attributes:
        float_white: The value of white in arrays of floats, if training had any: 1 or 255.
        mean, deviation: Of pixels from 0 to 1.
        negative_fraction: Of the training pixels, where the model records it.
    """

    height: int
    width: int
    channels: int
    float_white: float | None = None
    mean: float = 0.0
    deviation: float = 1.0
    negative_fraction: float | None = None

    @classmethod
    def fit(cls, images: Images) -> "PixelFormat":
        """The typical proportions of a sample, in colour if any of it has colour."""
        sample = _sample(images)
        height, width = np.median([_size(image) for image in sample], 0)
        shrink = min(LONGEST_SIDE / max(height, width), 1)
        height, width = (max(round(side * shrink), SHORTEST_SIDE) for side in (height, width))
        coloured = cls(height, width, 3, _float_white(sample))
        pixels = coloured.read(sample)
        channels = 3 if np.ptp(pixels, axis=3).max() > 0.02 else 1
        statistics = float(pixels.mean()), float(pixels.std()) or 1.0, float((pixels < 0).mean())
        return cls(height, width, channels, coloured.float_white, *statistics)

    def batches(self, images: Images) -> Iterator[np.ndarray]:
        """Standardised float32 ``[rows, height, width, channels]``, a few images at a time.

        Call it on the ``matching`` format.
        """
        for start in range(0, len(images), _AT_ONCE):
            yield (self.read(images[start : start + _AT_ONCE]) - self.mean) / self.deviation

    def read_all(self, images: Images, wanted: np.ndarray | None = None) -> np.ndarray:
        """The ``batches`` as one array of float16, which holds 8-bit pixels in half the memory.

        One too large for memory is mapped from a temporary file. ``wanted`` marks the images to keep.
        """
        wanted = np.ones(len(images), bool) if wanted is None else wanted
        blocks = (
            batch[wanted[index * _AT_ONCE : (index + 1) * _AT_ONCE]].clip(-1e3, 1e3)
            for index, batch in enumerate(self.matching(images).batches(images))
        )
        shape = (int(wanted.sum()), self.height, self.width, self.channels)
        return collect(blocks, shape, np.dtype(np.float16), f"A set of {shape[0]:,} images")

    def read(self, images: Images, bicubic: bool = False) -> np.ndarray:
        """Pixels from 0 to 1. Backbones are pretrained on ``bicubic`` resizing."""
        if isinstance(images, np.ndarray) and images.shape[1:3] == (self.height, self.width):
            return self._in_channels(self._scaled(images.reshape(*images.shape[:3], -1)))
        return np.stack([self._in_channels(self._resized(image, bicubic)) for image in images])

    def matching(self, images: Images) -> "PixelFormat":
        """This format, with the value of white at which the images are about as bright as in training."""
        own = replace(self, float_white=self.float_white or _float_white(images))
        sample, was_signed = _sample(images), (self.negative_fraction or 0) > 0.25
        if not was_signed and all(getattr(image, "dtype", np.uint8) == np.uint8 for image in sample):
            return own  # files and bytes say what white is

        def brightness(pixels: np.ndarray) -> float:
            return float(
                np.sqrt(np.mean(np.square(pixels, dtype=float))) / np.hypot(self.mean, self.deviation)
            )

        pixels = own.read(sample)
        ratio, negative = brightness(pixels), (pixels < 0).mean()
        other_sign = (negative > 0.25 and self.negative_fraction == 0) or (
            negative == 0 and was_signed and len(sample) >= 16
        )
        if not other_sign and (ratio == 0 or 1 / _OTHER_SCALE < ratio < _OTHER_SCALE):
            return own
        for white in () if other_sign else (1.0, 255.0, 65535.0):
            if 1 / 4 < brightness((rescaled := replace(self, float_white=white)).read(sample)) < 4:
                return rescaled
        message = (
            f"Images must be on the scale of training, where pixels had a mean of {self.mean:.3g} and a "
            f"deviation of {self.deviation:.3g} times white, but these have {pixels.mean():.3g} and "
            f"{pixels.std():.3g}. Convert and normalise them as the training images were."
        )
        if other_sign or ratio > 1:
            raise CorralError(message)
        warnings.warn(message, CorralWarning, stacklevel=4)  # they may really be that dark
        return own

    def _resized(self, image: Any, bicubic: bool) -> np.ndarray:
        from PIL import Image

        size, white = (self.width, self.height), None
        method = Image.Resampling.BICUBIC if bicubic else Image.Resampling.BILINEAR
        if not isinstance(image, np.ndarray):
            with _opened(image, at_least=2 * max(size)) as picture:
                if not picture.mode.startswith(("I", "F")):
                    if picture.has_transparency_data:
                        picture = Image.alpha_composite(
                            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
                        )
                    return np.asarray(picture.convert("RGB").resize(size, method), np.float32) / 255
                image, white = np.asarray(picture), None if picture.mode == "F" else 65535
        planes = np.moveaxis(self._scaled(_with_channels(image[None])[0], white), -1, 0)
        return np.stack([np.asarray(Image.fromarray(plane).resize(size, method)) for plane in planes], -1)

    def _scaled(self, values: np.ndarray, white: float | None = None) -> np.ndarray:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise CorralError("Pixels must be finite, but an image holds NaN or infinity. Fill those in.")
        by_type = 65535 if values.dtype == np.uint16 else 255
        white = white or {"f": self.float_white or 1, "b": 1}.get(values.dtype.kind, by_type)
        return values.astype(np.float32) / np.float32(white)

    def _in_channels(self, pixels: np.ndarray) -> np.ndarray:
        if pixels.shape[-1] == 4:
            pixels = 1 + (pixels[..., :3] - 1) * pixels[..., 3:]
        if pixels.shape[-1] == self.channels:
            return pixels
        return pixels.repeat(3, -1) if self.channels == 3 else (pixels @ _LUMA)[..., None]


def as_images(X: Any) -> Images:
    """An array ``[count, height, width, channels]``, or a list of paths, PIL images or arrays."""
    if isinstance(X, str | os.PathLike) or not hasattr(X, "__len__") or not len(X):
        raise CorralError(
            f"X must be an array of images, or a list of paths, PIL images or arrays, but got {X!r:.60}. "
            f"For a folder, use corral.data.images.read_labelled or read_unlabelled."
        )
    if not isinstance(X, list | tuple) and (array := np.asarray(X)).dtype.kind not in "OUS":
        return _with_channels(array)
    items = X if isinstance(X, list | tuple) else np.ravel(X).tolist()
    return [
        each if isinstance(each, str | os.PathLike) or hasattr(each, "getbands") else np.asarray(each)
        for each in items
    ]


def _with_channels(images: np.ndarray) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and images.shape[1] in (1, 3) and images.shape[3] not in (1, 3):
        images = np.moveaxis(images, 1, -1)
    if (
        images.ndim != 4
        or images.shape[3] not in (1, 3, 4)
        or images.dtype.kind not in "buif"
        or not images.size
    ):
        raise CorralError(
            f"An image is an array of numbers [height, width], with 1, 3 or 4 channels after or 1 or 3 "
            f"before, but got {images.dtype} of shape {list(images.shape[1:])}. Reshape flat rows."
        )
    return images


def pick(images: Images, rows: np.ndarray) -> Images:
    return images[rows] if isinstance(images, np.ndarray) else [images[row] for row in rows.tolist()]


def _sample(images: Images) -> Images:
    return pick(images, np.unique(np.linspace(0, len(images) - 1, _SAMPLE).astype(int)))


def _float_white(images: Images) -> float | None:
    arrays = [images] if isinstance(images, np.ndarray) else images
    tops = [each.max(initial=0) for each in arrays if isinstance(each, np.ndarray) and each.dtype.kind == "f"]
    return None if not tops else 255.0 if max(tops) > 8 else 1.0


def _size(image: Any) -> tuple[int, ...]:
    if isinstance(image, np.ndarray):
        return _with_channels(image[None]).shape[1:3]
    with _opened(image, at_least=LONGEST_SIDE) as picture:
        return picture.height, picture.width


@contextmanager
def _opened(image: Any, at_least: int) -> Iterator[Any]:
    """An image turned upright. A large JPEG is decoded at a fraction of its size."""
    from PIL import Image, ImageOps

    is_path = isinstance(image, str | os.PathLike)
    name = repr(str(image if is_path else getattr(image, "filename", "") or image))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            source = Image.open(image, formats=_FORMATS) if is_path else image
        try:
            if source.width * source.height > MAX_PIXELS:
                raise Image.DecompressionBombError(f"{source.width:,} × {source.height:,}")
            if is_path:
                source.draft(None, (at_least, at_least))
            yield ImageOps.exif_transpose(source)
        finally:
            if is_path:
                source.close()
    except CorralError:
        raise
    except Image.DecompressionBombError as error:
        raise CorralError(
            f"An image may have {MAX_PIXELS:,} pixels, but {name} has more. Scale it down."
        ) from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise CorralError(f"Cannot read the image {name} ({error}). Repair it, or move it away.") from error
