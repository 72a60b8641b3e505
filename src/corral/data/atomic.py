"""Replacing a file or a folder so that a kill or a full disk leaves the old one whole at its path."""

import ctypes
import errno
import os
import secrets
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from glob import escape
from pathlib import Path

from corral.errors import CorralError

PathLike = str | os.PathLike[str]

_ABANDONED_AFTER_SECONDS = 24 * 3600
_AT_FDCWD = -100
_EXCHANGE = 2  # RENAME_EXCHANGE on Linux, RENAME_SWAP on macOS


def check_writable(path: PathLike) -> None:
    """Fail now, leaving nothing behind, if `path` could not be written later."""
    with _writing_errors(path):
        target = _resolve(path)
        if target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
        # Not `tempfile`, which on Windows tries one name after another in a protected folder.
        with _draft_beside(next(each for each in (target, *target.parents) if each.parent.exists())) as probe:
            probe.write_bytes(b"\0")


def check_folder(path: PathLike, is_ours: Callable[[Path], bool]) -> None:
    """Refuse a path that `replacing_folder` would refuse: all but a new one, an empty folder, or ours."""
    with _writing_errors(path):
        target = _resolve(path)
        if Path.cwd().is_relative_to(target) or os.path.ismount(target):
            raise CorralError(
                f"The output folder is replaced whole, so it cannot be the working folder or a mount point, "
                f"as {str(path)!r} is. Name a folder inside it."
            )
        if target.exists() and not (target.is_dir() and (not any(target.iterdir()) or is_ours(target))):
            raise CorralError(
                f"Corral replaces only what it wrote, but {str(path)!r} holds something else. Choose "
                "another path, or move that away."
            )
    check_writable(path)


@contextmanager
def replacing_file(path: PathLike) -> Iterator[Path]:
    """Yield a path to write. If the block ends without an error, that file takes the place of `path`."""
    with _writing_errors(path), _draft_beside(target := _resolve(path)) as draft:
        if target.exists() and not target.is_file():
            raise CorralError(f"The output must be a file, but {str(path)!r} is not. Choose another path.")
        draft.touch()
        _copy_mode(target, draft)
        yield draft
        _flush(draft)
        draft.replace(target)


@contextmanager
def replacing_folder(path: PathLike, is_ours: Callable[[Path], bool]) -> Iterator[Path]:
    """Yield an empty folder to fill. If the block ends without an error, it takes the place of `path`.

    `is_ours(folder)` says whether everything in an existing folder may be deleted.
    """
    check_folder(path, is_ours)
    with _writing_errors(path), _draft_beside(target := _resolve(path)) as draft:
        draft.mkdir()
        _copy_mode(target, draft)
        yield draft
        for entry in (*draft.rglob("*"), draft):
            _flush(entry)
        check_folder(path, is_ours)  # the user may have put something there meanwhile
        if not target.exists():
            draft.rename(target)
        elif not _exchange(draft, target):
            _exchange_in_steps(draft, target)


@contextmanager
def _draft_beside(target: Path) -> Iterator[Path]:
    """A hidden path on the target's file system, removed afterwards along with drafts that kills left."""
    if not target.parent.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
    prefix = f".{target.name[:40]}.corral-draft-"
    for old in target.parent.glob(escape(prefix) + "?" * 8):
        with suppress(FileNotFoundError):
            if time.time() - old.lstat().st_ctime > _ABANDONED_AFTER_SECONDS:
                _remove(old)
    draft = target.with_name(prefix + secrets.token_hex(4))
    try:
        yield draft
        _flush(target.parent)
    finally:
        _remove(draft)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step, if the system and the file system can."""
    if sys.platform == "win32":
        return False
    library, one, other = ctypes.CDLL(None), os.fsencode(first), os.fsencode(second)
    if hasattr(library, "renameat2"):
        return library.renameat2(_AT_FDCWD, one, _AT_FDCWD, other, _EXCHANGE) == 0
    return hasattr(library, "renamex_np") and library.renamex_np(one, other, _EXCHANGE) == 0


def _exchange_in_steps(draft: Path, target: Path) -> None:
    """A kill between the two renames leaves the old folder whole, but beside its path, as NAME.previous-*."""
    previous = target.with_name(f"{target.name}.previous-{secrets.token_hex(4)}")
    try:
        target.rename(previous)
        draft.rename(target)
    finally:
        if previous.exists():
            previous.rename(draft if target.exists() else target)


def _resolve(path: PathLike) -> Path:
    """Links are followed, so that the link stays and what it points to is replaced."""
    return Path(os.path.realpath(path))


def _copy_mode(target: Path, draft: Path) -> None:
    with suppress(OSError):  # no old one, or a file system without modes
        shutil.copymode(target, draft)


def _flush(path: Path) -> None:
    """Wait for the disk, where a lack of space may show only now. Not every system can do so for a folder."""
    is_folder = path.is_dir()
    with suppress(*([OSError] if is_folder else [])):
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


@contextmanager
def _writing_errors(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, BrokenPipeError):  # the terminal's, not the file's
            raise
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        raise CorralError(
            f"Cannot write {str(path)!r}: {error.strerror or error}. What was there is unchanged. "
            + ("Free some space, or choose another disk." if full else "Choose another path.")
        ) from error
