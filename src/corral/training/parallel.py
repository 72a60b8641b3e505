"""Running independent groups of members side by side, within a time limit, until Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")


def count_workers(n_jobs: int | None, device: torch.device) -> int:
    """How many groups to run at once. By default, as many as torch has threads."""
    from joblib import effective_n_jobs

    if n_jobs is None:
        return torch.get_num_threads() if device.type == "cpu" else 1
    return effective_n_jobs(n_jobs)


def run_side_by_side(jobs: Sequence[Callable[[], Result]], workers: int, threads: int = 1) -> list[Result]:
    """Run each job on one thread of its own, or on ``threads`` of them.

    Small networks use cores far better this way than by splitting each operation, and the result
    then does not depend on how many cores there are.
    """
    from joblib import Parallel, delayed

    before = torch.get_num_threads()
    try:
        return Parallel(max(min(workers, len(jobs)), 1), prefer="threads")(
            delayed(_on_own_threads)(job, threads) for job in jobs
        )
    finally:
        torch.set_num_threads(before)


def _on_own_threads(job: Callable[[], Result], threads: int) -> Result:
    torch.get_num_threads()  # torch sets a new thread up on first use, which would undo the next line
    torch.set_num_threads(threads)
    # Decay drives idle weights and moments into the denormal range, where arithmetic is slow.
    flushed = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        return job()
    finally:
        torch.set_flush_denormal(flushed)


class Budget:
    """The time left for a fit, and whether the user has asked it to stop."""

    def __init__(self, seconds: float | None = None) -> None:
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.interrupted = False

    def share(self, fraction: float) -> float | None:
        """That fraction of the seconds left, or ``None`` without a limit."""
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0.0) * fraction

    @property
    def spent(self) -> bool:
        return self.interrupted or self.share(1) == 0

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """Hold the first Ctrl-C back until the block ends, so that it can keep what it has so far."""
        ours = threading.current_thread() is threading.main_thread()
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
