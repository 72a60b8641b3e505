"""The ``corral`` command: argument parsing and terminal output."""

import sys
import warnings

from corral.cli.commands import app
from corral.cli.terminal import complain
from corral.errors import CorralError


def main(arguments: list[str] | None = None) -> None:
    """Run a command. What the user can mend becomes one message on stderr and exit status 1."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: complain(f"Warning: {message}")
            app(arguments, prog_name="corral")
    except CorralError as error:
        complain(f"Error: {error}")
        sys.exit(1)
    except MemoryError:
        complain("Error: The machine ran out of memory. Use fewer rows or columns, or allow more memory.")
        sys.exit(1)
