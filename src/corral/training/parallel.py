"""Running independent groups of members side by side, within a time limit, until Ctrl-C."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

from corral.training.cluster import Shared, remote_backend

Value = TypeVar("Value")
Result = TypeVar("Result")


def count_workers(n_jobs: int | None, device: torch.device) -> int:
    """How many groups to run at once. By default, as many as torch has threads or a cluster has."""
    from joblib import effective_n_jobs

    if n_jobs is None and remote_backend() is None:
        return torch.get_num_threads() if device.type == "cpu" else 1
    return effective_n_jobs(n_jobs)


def run_side_by_side(jobs: Sequence[Callable[[], Result]], workers: int, threads: int = 1) -> list[Result]:
    """Run each job in this process, on one thread of its own or on ``threads`` of them.

    Small networks use cores far better this way than by splitting each operation, and the result
    then does not depend on how many cores there are.
    """
    from joblib import Parallel, delayed

    with _threads_restored():
        return Parallel(max(min(workers, len(jobs)), 1), backend="threading")(
            delayed(_on_own_threads)(job, threads) for job in jobs
        )


def spread(
    jobs: Sequence[Callable[[Value], Result]],
    shared: Shared[Value],
    workers: int,
    threads: int = 1,
    on_result: Callable[[int, Result], None] = lambda index, result: None,
) -> list[Result]:
    """``run_side_by_side`` on the shared value, but in other processes if joblib has a backend for that.

    Jobs must then pickle, and each gets one thread. ``on_result`` always runs in this process.
    """
    from joblib import Parallel, delayed

    def run_here(index: int) -> Result:
        result = jobs[index](shared.value)
        on_result(index, result)
        return result

    if (backend := remote_backend()) is None:
        return run_side_by_side([partial(run_here, index) for index in range(len(jobs))], workers, threads)
    value, results = shared.for_backend(backend, len(jobs)), {}
    # Bound into the function, a job is not scattered, so it cannot be lost with a worker.
    calls = (delayed(partial(_run_there, index, job))(value) for index, job in enumerate(jobs))
    pool = Parallel(workers, batch_size=1, pre_dispatch="all", return_as="generator_unordered")
    with _threads_restored():
        for index, result in pool(calls):
            results[index] = result
            on_result(index, result)
    return [results[index] for index in range(len(jobs))]


def _run_there(index: int, job: Callable[[Value], Result], value: Value) -> tuple[int, Result]:
    return index, _on_own_threads(partial(job, value), 1)


@contextmanager
def _threads_restored() -> Iterator[None]:
    before = torch.get_num_threads()
    try:
        yield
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
