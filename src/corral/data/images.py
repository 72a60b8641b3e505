"""Finding the images and their labels in a folder or an ``.npz`` file."""

import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corral.data.atomic import PathLike
from corral.data.cells import quoted
from corral.data.limits import check_memory
from corral.errors import CorralError, CorralWarning

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp")

_UNREAD_SUFFIXES = (".heic", ".heif", ".avif", ".svg", ".dcm")
_SPLIT_NAME = re.compile(
    r"(?:(?:seg|img|images?|data)[ _-]?)?"
    r"(?:(?P<train>train(?:ing)?)|(?P<test>test(?:ing)?|hold[ _-]?out)|(?P<validation>val(?:id|idation)?|dev|"
    r"eval(?:uation)?)|(?P<other>pred(?:ict|iction)?|unlabell?ed))"
    r"(?:[ _-]?(?:set|data|dataset|images?|imgs?|split))?[ _-]?\d*",
    re.IGNORECASE,
)


class ImageSet(NamedTuple):
    """Images as an array, or as paths that are opened only when needed.

    Attributes:
        labels: One for each image, or ``None`` where nothing shows them. In a folder of splits to predict,
            only the images of the test split have one.
        names: Each file's path within the folder, or each array row's index.
        notes: How the folder was read, where that is not obvious.
    """

    images: list[Path] | np.ndarray
    labels: np.ndarray | None
    names: list[str]
    notes: tuple[str, ...] = ()


def is_image_data(path: PathLike) -> bool:
    """Whether ``path`` is an image, an ``.npz`` file, or a folder with an image somewhere in it."""
    path = Path(path)
    if path.is_dir():
        return any(_is_image(name) for _, _, names in os.walk(path, followlinks=True) for name in names)
    return path.suffix.lower() in (*SUFFIXES, ".npz")


def read_labelled(path: PathLike) -> ImageSet:
    """Images to fit on: a folder of class folders, or ``x_train`` and ``y_train`` of an ``.npz`` file.

    Of a folder of splits, such as ``train`` and ``test``, it takes the training split alone.
    """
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
    names, notes = _names(path, everything), []
    labels = _classes(names)
    wanted = len(names)
    if (splits := _Splits.find(names)) is not None:
        labels, wanted = splits.classes("train"), splits.kinds.count("train")
        notes.append(splits.describe())
    rows = [row for row, label in enumerate(labels) if label is not None]
    classes = sorted({label for label in labels if label is not None})
    if len(classes) < 2:
        place = repr(str(path)) if splits is None else f"the training split of {str(path)!r}"
        raise CorralError(
            f"A folder to fit on holds a folder of images for each of two or more classes, but the folders "
            f"with images in {place} are {classes}. Give the one that holds the class folders."
        )
    if loose := wanted - len(rows):
        message = f"{loose:,} image(s) in {str(path)!r} are in no class folder, and are left out."
        warnings.warn(message, CorralWarning, stacklevel=2)
    kept = np.array(labels, object)[rows]
    return ImageSet([everything[row] for row in rows], kept, [names[row] for row in rows], tuple(notes))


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
    names = _names(folder, files)
    if (splits := _Splits.find(names)) is None:
        labels = _classes(names)
        return ImageSet(files, None if None in labels else np.array(labels, object), names)
    labels = splits.classes("test" if "test" in splits.kinds else "validation")
    return ImageSet(files, np.array(labels, object) if any(labels) else None, names)


def relative_names(paths: Iterable[PathLike]) -> list[str]:
    """Each file's path below the folder that holds them all."""
    files = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100, as links keep their own names
    return _names(Path(os.path.commonpath([file.parent for file in files])), files)


def _names(folder: Path, files: list[Path]) -> list[str]:
    paths = (os.fsencode(file.relative_to(folder).as_posix()) for file in files)
    return [path.decode(errors="backslashreplace") for path in paths]  # a name need not be UTF-8


def _classes(names: list[str]) -> list[str | None]:
    return [name.partition("/")[0] if "/" in name else None for name in names]


class _Splits(NamedTuple):
    """For each image: the folder of its split, that split's kind, and the other folders on its path."""

    folders: list[str | None]
    kinds: list[str | None]
    others: list[list[str]]

    @classmethod
    def find(cls, names: list[str]) -> "_Splits | None":
        """Splits lie at the top, within one folder or within each class. A class may be called "train"."""
        paths = [name.split("/")[:-1] for name in names]
        for depth in (0, 1):
            folders = [path[depth] if len(path) > depth else None for path in paths]
            matches = {folder: _SPLIT_NAME.fullmatch(folder) for folder in set(folders) if folder}
            found = {folder: match.lastgroup for folder, match in matches.items() if match}
            kinds = set(found.values())
            if found and (len(found) == len(matches) or ("train" in kinds and len(kinds) > 1)):
                if depth and "train" not in kinds:
                    return None
                others = [path[:depth] + path[depth + 1 :] for path in paths]
                return cls(folders, [found.get(folder or "") for folder in folders], others)
        return None

    def classes(self, kind: str) -> list[str | None]:
        """Of the images in that kind of split: the first folder on their paths that they do not all share."""
        paths = [path if own == kind else [] for path, own in zip(self.others, self.kinds, strict=True)]
        depth = 0
        while len({path[depth] for path in paths if len(path) > depth}) == 1 and any(
            len(path) > depth + 1 for path in paths
        ):
            depth += 1
        return [path[depth] if len(path) > depth else None for path in paths]

    def describe(self) -> str:
        folders = set(zip(self.folders, self.kinds, strict=True))
        used = sorted(folder for folder, kind in folders if folder and kind == "train")
        unused = sorted(folder for folder, kind in folders if folder and kind != "train")
        rest = f", and {quoted(unused)} left for testing" if unused else ""
        return f"The folder holds splits, with {quoted(used)} read for training{rest}."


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
