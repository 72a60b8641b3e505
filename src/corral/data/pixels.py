"""Files, PIL images and arrays of any size and mode, as arrays of one shape."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from corral.data.cache import collect
from corral.errors import CorralError

MAX_PIXELS = 120_000_000
"""In one image."""
LONGEST_SIDE, SHORTEST_SIDE = 64, 8
"""Of what a network sees. Other sizes are scaled."""

Images = Sequence[Any] | np.ndarray

_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP")
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SAMPLE, _AT_ONCE = 256, 256


@dataclass(frozen=True)
class PixelFormat:
    """The shape and the scale in which a network reads images.

    Attributes:
        float_white: The value of white in arrays of floats, if training had any: 1 or 255.
        mean, deviation: Of pixels from 0 to 1.
    """

    height: int
    width: int
    channels: int
    float_white: float | None = None
    mean: float = 0.0
    deviation: float = 1.0

    @classmethod
    def fit(cls, images: Images) -> "PixelFormat":
        """The typical proportions of a sample, in colour if any of it has colour."""
        picks = np.unique(np.linspace(0, len(images) - 1, _SAMPLE).astype(int))
        sample = [images[index] for index in picks.tolist()]
        height, width = np.median([_size(image) for image in sample], 0)
        shrink = min(LONGEST_SIDE / max(height, width), 1)
        height, width = (max(round(side * shrink), SHORTEST_SIDE) for side in (height, width))
        coloured = cls(height, width, 3, _float_white(sample))
        pixels = coloured.read(sample)
        channels = 3 if np.ptp(pixels, axis=3).max() > 0.02 else 1
        return replace(
            coloured, channels=channels, mean=float(pixels.mean()), deviation=float(pixels.std()) or 1.0
        )

    def batches(self, images: Images) -> Iterator[np.ndarray]:
        """Standardised float32 ``[rows, height, width, channels]``, a few images at a time."""
        known = self if self.float_white else replace(self, float_white=_float_white(images))
        for start in range(0, len(images), _AT_ONCE):
            yield (known.read(images[start : start + _AT_ONCE]) - self.mean) / self.deviation

    def read_all(self, images: Images, wanted: np.ndarray | None = None) -> np.ndarray:
        """The ``batches`` as one array of float16, which holds 8-bit pixels in half the memory.

        One too large for memory is mapped from a temporary file. ``wanted`` marks the images to keep.
        """
        wanted = np.ones(len(images), bool) if wanted is None else wanted
        blocks = (
            batch[wanted[index * _AT_ONCE : (index + 1) * _AT_ONCE]].clip(-1e3, 1e3)
            for index, batch in enumerate(self.batches(images))
        )
        shape = (int(wanted.sum()), self.height, self.width, self.channels)
        return collect(blocks, shape, np.dtype(np.float16), f"A set of {shape[0]:,} images")

    def read(self, images: Images) -> np.ndarray:
        """Pixels from 0 to 1."""
        if isinstance(images, np.ndarray) and images.shape[1:3] == (self.height, self.width):
            return self._in_channels(self._scaled(images.reshape(*images.shape[:3], -1)))
        return np.stack([self._in_channels(self._resized(image)) for image in images])

    def _resized(self, image: Any) -> np.ndarray:
        from PIL import Image

        size = self.width, self.height
        if not isinstance(image, np.ndarray):
            with _opened(image, at_least=2 * max(size)) as picture:
                if not picture.mode.startswith(("I", "F")):
                    if picture.has_transparency_data:
                        picture = Image.alpha_composite(
                            Image.new("RGBA", picture.size, "white"), picture.convert("RGBA")
                        )
                    return (
                        np.asarray(picture.convert("RGB").resize(size, Image.Resampling.BILINEAR), np.float32)
                        / 255
                    )
                image = np.asarray(picture, np.float32 if picture.mode == "F" else np.uint16)
        planes = np.moveaxis(self._scaled(_with_channels(image[None])[0]), -1, 0)
        return np.stack(
            [np.asarray(Image.fromarray(plane).resize(size, Image.Resampling.BILINEAR)) for plane in planes],
            -1,
        )

    def _scaled(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise CorralError("Pixels must be finite, but an image holds NaN or infinity. Fill those in.")
        white = {"f": self.float_white or 1, "b": 1}.get(
            values.dtype.kind, 65535 if values.dtype == np.uint16 else 255
        )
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
