"""Running independent groups of members side by side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch

from corral.training.cluster import Shared, fetched, remote_backend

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
    as_they_end = "generator_unordered" if backend.supports_return_generator else "list"
    pool = Parallel(workers, batch_size=1, pre_dispatch="all", return_as=as_they_end)
    with _threads_restored():
        for index, result in pool(calls):
            results[index] = result
            on_result(index, result)
    return [results[index] for index in range(len(jobs))]


def _run_there(index: int, job: Callable[[Value], Result], value: Value) -> tuple[int, Result]:
    return index, _on_own_threads(partial(job, fetched(value)), 1)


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
    # glibc keeps twice the largest block that it has freed. With less, each step faults its tensors in anew.
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")
    # Decay drives idle weights and moments into the denormal range, where arithmetic is slow.
    flushed = bool(torch.tensor(1e-30, dtype=torch.float32) * 1e-10 == 0)
    torch.set_flush_denormal(True)
    try:
        return job()
    finally:
        torch.set_flush_denormal(flushed)
