"""How long a fit may go on: until its time limit, or until Ctrl-C."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from corral.training.cluster import remote_backend

Effort = Literal["fast", "default", "high"]


class Budget:
    """The time left for a fit, and whether the user has asked it to stop."""

    def __init__(self, seconds: float | None = None) -> None:
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.interrupted = False

    def seconds_left(self, fraction: float = 1.0) -> float | None:
        """That fraction of the seconds left, or ``None`` without a limit."""
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0) * fraction

    @property
    def spent(self) -> bool:
        return self.interrupted or self.seconds_left() == 0

    def __getstate__(self) -> dict[str, Any]:
        """Machines share only the wall clock."""
        return vars(self) | {"deadline": self.deadline and self.deadline - time.monotonic() + time.time()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.deadline = self.deadline and self.deadline - time.time() + time.monotonic()

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Hold the first Ctrl-C back until the block ends, so that it can keep what it has so far.

        Jobs in other processes cannot hear of it, so with those it is not held back.
        """
        ours = threading.current_thread() is threading.main_thread() and remote_backend() is None
        if not ours or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return

        def interrupt(*_: object) -> None:
            self.interrupted = True
            signal.signal(signal.SIGINT, signal.default_int_handler)

        signal.signal(signal.SIGINT, interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if self.interrupted:
            raise KeyboardInterrupt
