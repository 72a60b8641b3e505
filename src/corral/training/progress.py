"""The progress display of ``train``, ``search`` and the estimators."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_IN_USE = threading.Lock()


class ProgressBar:
    """Any thread may update it. One that is not shown, as any copy in another process, does nothing."""

    def __init__(self, display: Any = None) -> None:
        self._display = display

    def update(
        self,
        completed: float | None = None,
        *,
        advance: float | None = None,
        total: float | None = None,
        description: str | None = None,
        note: str | None = None,
    ) -> None:
        """Change what is given. ``description`` stands before the bar, and ``note`` after it."""
        if self._display is not None:
            fields = {} if note is None else {"note": note}
            (task,) = self._display.task_ids
            self._display.update(
                task, completed=completed, advance=advance, total=total, description=description, **fields
            )

    def advance(self, amount: float = 1) -> None:
        self.update(advance=amount)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return ProgressBar, ()


@contextmanager
def progress_bar(description: str, total: float | None = 1.0, enabled: bool = True) -> Iterator[ProgressBar]:
    """Show a bar on standard error for a block, if that is a terminal, and erase it afterwards.

    Only the outermost block counts, enabled or not, so the runs within a search or a fit add no bars.

    Args:
        total: The amount of work, or ``None`` while it is unknown.
    """
    if not _IN_USE.acquire(blocking=False):
        yield ProgressBar()
        return
    try:
        if enabled and _is_terminal(sys.stderr):
            with _display() as display:
                display.add_task(description, total=total, note="")
                yield ProgressBar(display)
        else:
            yield ProgressBar()
    finally:
        _IN_USE.release()


def _is_terminal(stream: Any) -> bool:
    return hasattr(stream, "isatty") and not getattr(stream, "closed", False) and stream.isatty()


def _display() -> Any:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    note = Column(ratio=1, no_wrap=True)  # on a narrow terminal, only this is cut short
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=12),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[note]}", markup=False, table_column=note),
        console=Console(stderr=True),
        transient=True,
        expand=True,
        refresh_per_second=4,
        redirect_stdout=_is_terminal(sys.stdout),  # what is printed to a file or a pipe must get there
    )
