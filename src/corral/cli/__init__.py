"""The ``corral`` command: argument parsing and terminal output."""

import re
import sys
import warnings

from corral.cli.commands import app
from corral.cli.terminal import complain
from corral.errors import CorralError

_OUT_OF_MEMORY = re.compile("can't allocate memory|out of memory|bad_alloc|can't start new thread")


def main(arguments: list[str] | None = None) -> None:
    """Run a command. What the user can mend becomes one message on stderr and exit status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
            app(arguments, prog_name="corral")
    except CorralError as error:
        complain(f"Error: {error}")
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        complain("Error: The machine ran out of memory. Use fewer rows or columns, or allow more memory.")
        sys.exit(1)
