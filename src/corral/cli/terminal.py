"""Printing. Users' text is shown as it is, never read as markup or as terminal codes."""

import errno
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from rich.cells import cell_len

from corral.errors import CorralError

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDEST_COLUMN = 32

_write_errors: list[OSError] = []


def say(text: str = "") -> None:
    _print(text, sys.stdout)


def complain(text: str) -> None:
    _print(text, sys.stderr)


@contextmanager
def surviving_lost_output() -> Iterator[None]:
    """Let a command finish its work though its output is closed or full, and report a full one afterwards."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    _write_errors.clear()
    try:
        yield
    except SystemExit as stop:
        # A closed pipe is no fault: its reader, such as `head`, has seen enough.
        errors = [error for error in _write_errors if error.errno not in (errno.EPIPE, errno.EINVAL)]
        if errors and not stop.code:
            raise CorralError(
                f"The work is done, but its messages were lost: {errors[0].strerror}."
            ) from None
        raise
    finally:
        _print("", sys.stdout, end="")


def _print(text: str, stream: TextIO, end: str = "\n") -> None:
    try:
        print(_visible(text, stream.encoding), file=stream, end=end, flush=True)
    except OSError as error:
        _write_errors.append(error)
        with Path(os.devnull).open("w") as nowhere, suppress(OSError):
            os.dup2(nowhere.fileno(), stream.fileno())  # or Python would fail on its last flush


def say_rows(rows: Iterable[Sequence[str]]) -> None:
    """Print indented rows with their columns lined up."""
    cells = [[_visible(cell, sys.stdout.encoding) for cell in row] for row in rows]
    widths = [min(max(map(cell_len, column)), _WIDEST_COLUMN) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(("  " + "  ".join(padded)).rstrip())


def _visible(text: str, encoding: str | None) -> str:
    shown = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return shown.encode(encoding or "utf-8", "backslashreplace").decode(encoding or "utf-8")
