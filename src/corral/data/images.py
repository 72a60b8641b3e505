"""Finding the images and their labels in a folder or an ``.npz`` file."""

import os
import warnings
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corral.data.atomic import PathLike
from corral.data.limits import check_memory
from corral.errors import CorralError, CorralWarning

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")

_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".svg", ".dcm")
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


class ImageSet(NamedTuple):
    """Images as an array, or as paths that are opened only when needed.

    Attributes:
        labels: One for each image, or ``None`` where nothing shows them.
        names: Each file's path within the folder, or each array row's index.
    """

    images: list[Path] | np.ndarray
    labels: np.ndarray | None
    names: list[str]


def is_image_data(path: PathLike) -> bool:
    """Whether ``path`` is an image, an ``.npz`` file, or a folder with an image somewhere in it."""
    path = Path(path)
    if path.is_dir():
        return any(_is_image(name) for _, _, names in os.walk(path, followlinks=True) for name in names)
    return path.suffix.lower() in (*SUFFIXES, ".npz")


def read_labelled(path: PathLike) -> ImageSet:
    """Images to fit on: a folder of class folders, or ``x_train`` and ``y_train`` of an ``.npz`` file."""
    path = _existing(path)
    if not path.is_dir():
        if path.suffix.lower() != ".npz" or not {"x_train", "y_train"} <= set(_array_names(path)):
            found = f"holds {_array_names(path)}" if path.suffix.lower() == ".npz" else "is neither"
            raise CorralError(
                f"Images to fit on are a folder of class folders, or an .npz file with x_train and y_train, "
                f"but {str(path)!r} {found}."
            )
        return _from_arrays(path, "x_train", "y_train")
    everything = _image_files(path)
    files = [file for file in everything if file.parent != path]
    classes = sorted({file.relative_to(path).parts[0] for file in files})
    if len(classes) < 2 or {name.lower() for name in classes} <= _SPLIT_NAMES:
        raise CorralError(
            f"A folder to fit on holds a folder of images for each of two or more classes, but the folders "
            f"with images in {str(path)!r} are {classes}. Give the one that holds the class folders."
        )
    if loose := len(everything) - len(files):
        message = f"{loose:,} image(s) in {str(path)!r} are in no class folder, and are left out."
        warnings.warn(message, CorralWarning, stacklevel=2)
    return _from_files(path, files)


def read_unlabelled(path: PathLike) -> ImageSet:
    """Images to predict: every one below a folder, a single image, or an ``.npz`` file.

    Of an ``.npz`` it takes ``x_test``, or else ``x``, ``x_train`` or the only array, with the ``y`` to match.
    """
    path = _existing(path)
    if path.is_dir():
        return _from_files(path, _image_files(path))
    if path.suffix.lower() != ".npz":
        return _from_files(path.parent, [path])
    names = _array_names(path)
    known = [name for name in ("x_test", "x", "x_train") if name in names] or names * (len(names) == 1)
    if not known:
        raise CorralError(
            f"An .npz file to predict needs x_test, x or x_train, but {str(path)!r} holds {names}."
        )
    labels = "y" + known[0][1:]
    return _from_arrays(path, known[0], labels if labels in names and labels != known[0] else None)


def _existing(path: PathLike) -> Path:
    if not Path(path).exists():
        raise CorralError(f"There is no file or folder at {str(path)!r}. Check the path.")
    return Path(path)


def _is_image(name: str) -> bool:
    return name.lower().endswith(SUFFIXES) and not name.startswith(".")


def _image_files(folder: Path) -> list[Path]:
    """In sorted order, less hidden files. Links are followed, but never twice to one folder."""
    files, unread, visited = [], [], set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        files += [Path(parent, name) for name in names if _is_image(name)]
        unread += [name for name in names if name.lower().endswith(_UNREAD_SUFFIXES)]
    if unread:
        message = f"{len(unread):,} file(s) such as {unread[0]!r} are left out. Convert them to PNG."
        warnings.warn(message, CorralWarning, stacklevel=3)
    if not files:
        raise CorralError(
            f"Images are files that end in {', '.join(SUFFIXES)}, but {str(folder)!r} holds none."
        )
    return sorted(files, key=lambda file: file.parts)


def _from_files(folder: Path, files: list[Path]) -> ImageSet:
    paths = (os.fsencode(file.relative_to(folder).as_posix()) for file in files)
    names = [path.decode(errors="backslashreplace") for path in paths]  # a name need not be UTF-8
    labelled = all("/" in name for name in names)
    return ImageSet(
        files, np.array([name.split("/")[0] for name in names], object) if labelled else None, names
    )


def _array_names(path: Path) -> list[str]:
    try:
        with zipfile.ZipFile(path) as archive:
            return [name.removesuffix(".npy") for name in archive.namelist()]
    except (OSError, zipfile.BadZipFile) as error:
        raise _unreadable(path, error) from error


def _from_arrays(path: Path, x_name: str, y_name: str | None) -> ImageSet:
    try:
        with np.load(path, allow_pickle=False) as arrays:
            check_memory(arrays.zip.getinfo(f"{x_name}.npy").file_size, f"{x_name} in {str(path)!r}")
            images, labels = arrays[x_name], None if y_name is None else arrays[y_name]
    except CorralError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise _unreadable(path, error) from error
    if images.ndim < 3 or (labels is not None and labels.size != len(images)):
        raise CorralError(
            f"An .npz file needs images [count, height, width] or [count, height, width, channels] and one "
            f"label for each, but {str(path)!r} has shape {images.shape} and "
            f"{0 if labels is None else labels.size:,} labels."
        )
    return ImageSet(images, None if labels is None else labels.ravel(), list(map(str, range(len(images)))))


def _unreadable(path: Path, cause: Exception) -> CorralError:
    return CorralError(f"Cannot read {str(path)!r} as arrays ({cause}). Save it again with numpy.savez.")
