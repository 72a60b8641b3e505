"""Telling a file that Corral wrote from one that it must leave alone."""

from pathlib import Path

from corral.data.atomic import PathLike, check_writable
from corral.errors import CorralError


def check_replaceable(path: PathLike, mark: bytes, what: str) -> None:
    """Refuse a path that cannot be written, or that holds anything but a file with ``mark`` at its top."""
    check_writable(path)
    target = Path(path)
    if target.is_file():
        with target.open("rb") as file:
            start = file.read(512)
        if mark in start or not start:
            return
    if target.exists():
        raise CorralError(
            f"A {what} replaces only an earlier one, but {str(path)!r} is something else. "
            f"Choose another path, or move that away."
        )
