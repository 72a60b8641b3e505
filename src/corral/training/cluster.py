"""Reaching other processes and machines, through whichever backend joblib has been given."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Generic, TypeVar

from corral.errors import CorralError

Value = TypeVar("Value")

_CONNECTING_SECONDS, _WORKER_SECONDS = 4, 10


def remote_backend() -> Any:
    """The backend that ``joblib.parallel_config`` has set, if it runs jobs outside this process."""
    from joblib.parallel import get_active_backend

    backend, _ = get_active_backend(prefer="threads")
    return None if getattr(backend, "supports_sharedmem", False) else backend


class Shared(Generic[Value]):
    """What many jobs read. A Dask worker is sent it once, however many jobs it runs."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self._future: Any = None

    def for_backend(self, backend: Any, jobs: int = 1) -> Any:
        """The value, or a future that the backend's workers turn into it, ready for so many ``jobs``."""
        client = getattr(backend, "client", None)
        if client is None:
            return self.value
        if self._future is None or self._future.client is not client:
            import dask

            # Scattered data dies with the worker that holds it. The scheduler can run a task again.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1PB"}):
                key = f"corral-data-{id(self)}-{time.time_ns()}"
                self._future = client.submit(partial(_same, self.value), key=key)
        with backend.retrieval_context():  # or a worker that waits here could block its own task
            _copy_to_workers(client, self._future, jobs)
        return self._future


def fetched(value: Any) -> Any:
    """With one core left in a cluster, joblib runs jobs in this process, where a future is still one."""
    distributed = sys.modules.get("distributed")
    return value.result() if distributed is not None and isinstance(value, distributed.Future) else value


def _copy_to_workers(client: Any, data: Any, count: int) -> None:
    """Dask starts a task where its data is, so with one copy a single worker would get every job."""
    workers = sorted(client.nthreads(), key=lambda worker: hash((data.key, worker)))[:count]
    client.gather(
        [client.submit(id, data, workers=[each], allow_other_workers=True, pure=False) for each in workers]
    )


def _same(value: Value) -> Value:
    return value


@contextmanager
def on_cluster(address: str) -> Iterator[None]:
    """Send a block's jobs to the Dask scheduler at ``address``."""
    from joblib import parallel_config

    try:
        from distributed import Client
    except ImportError as error:
        raise CorralError(
            "A scheduler needs Dask, but it is not installed. Install Corral's 'dask' extra."
        ) from error
    try:
        client = Client(address, timeout=_CONNECTING_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise CorralError(
            f"A Dask scheduler must answer within {_CONNECTING_SECONDS} s, but none did at {address!r}. "
            f"Check the address, as in tcp://HOST:8786, and that 'dask scheduler' is running there."
        ) from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_WORKER_SECONDS)
        except TimeoutError as error:
            raise CorralError(
                f"A cluster needs a worker, but {address!r} had none after {_WORKER_SECONDS} s. "
                f"Start one with 'dask worker {address}'."
            ) from error
        with parallel_config(backend="dask", client=client):
            yield
