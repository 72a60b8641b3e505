"""The ``corral`` command: argument parsing and terminal output."""

import re
import sys
import warnings
from functools import cache
from typing import NoReturn

from corral.cli.commands import app
from corral.cli.terminal import complain, surviving_lost_output
from corral.errors import CorralError, CorralWarning

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc|can't start new thread")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. What the user can mend becomes one message on stderr and exit status 1."""
    complain_once = cache(complain)
    try:
        with surviving_lost_output(), warnings.catch_warnings():
            warnings.simplefilter("always", CorralWarning)
            warnings.showwarning = lambda message, *_, **__: complain_once(f"Warning: {message}")
            app(arguments, prog_name="corral")
    except (CorralError, OSError) as error:
        _fail(str(error))
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        _fail("The machine ran out of memory. Use fewer rows or columns, or allow more memory.")


def _fail(message: str) -> NoReturn:
    complain(f"Error: {message}")
    sys.exit(1)
