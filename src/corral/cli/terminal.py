"""Printing. Users' text is shown as it is, never read as markup or as terminal codes."""

import re
import sys
from collections.abc import Iterable, Sequence

from rich.cells import cell_len

_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_WIDEST_COLUMN = 32


def say(text: str = "") -> None:
    print(_visible(text, sys.stdout.encoding), flush=True)


def complain(text: str) -> None:
    print(_visible(text, sys.stderr.encoding), file=sys.stderr, flush=True)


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
