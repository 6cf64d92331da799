"""A joblib backend on Dask that survives the loss of a worker. Only `runtime.cluster` imports it, on demand.

joblib's Dask backend stores large arguments on workers, where they are lost with the worker, and waits indefinitely on
a task that Dask has cancelled. Here every task includes its arguments, so the scheduler can always run it again.
"""

import pickle
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from typing import Any
from uuid import uuid4

import cloudpickle
import dask
from distributed import Client, Future, KilledWorker, get_worker
from distributed.comm import get_address_host_port
from joblib.parallel import ParallelBackendBase, SequentialBackend

from ketlearn.runtime.memory import limit_task_memory
from ketlearn.runtime.threads import call_interruptibly

# Workers that a job queue or a container starts take this many times longer to respond than a scheduler.
_WORKER_TIMEOUT_FACTOR = 6


def _run_pickled_batch(batch: bytes) -> Any:
    """Unpickle and call `batch` on a Dask worker, limited to one thread's fraction of the worker's memory."""
    worker = get_worker()
    with limit_task_memory(worker.memory_manager.memory_limit, worker.state.nthreads):
        return pickle.loads(batch)()


class DaskBackend(ParallelBackendBase):
    """A joblib backend that submits each batch, together with its arguments, to a Dask `client`."""

    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(self, client: Client) -> None:
        super().__init__(nesting_level=0)
        self.client = client
        self._running_futures: set[Future] = set()

    def count_slots(self) -> int:
        """Return the total number of worker threads in the cluster, at least 1."""
        return max(1, sum(self.client.nthreads().values()))

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Return the number of parallel jobs that joblib should assume: 1 if `n_jobs` is 1, otherwise at least 2."""
        return 1 if n_jobs == 1 else max(2, self.count_slots())  # With 1, joblib would run the tasks locally.

    def get_nested_backend(self) -> tuple[SequentialBackend, None]:
        """Return the backend for joblib calls inside a task, which run serially."""
        return SequentialBackend(nesting_level=1), None

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Future:
        """Submit `func` to the cluster and return its future. `callback` is called when it finishes."""
        # As bytes, so that Dask neither searches the arguments nor unpacks them on the scheduler.
        future = self.client.submit(_run_pickled_batch, cloudpickle.dumps(func), key=f"ketlearn-{uuid4().hex}")
        self._running_futures.add(future)
        future.add_done_callback(callback)
        return future

    def retrieve_result_callback(self, out: Future) -> Any:
        """Return the result of the finished future `out`. Raise ConnectionError if Dask could not complete it."""
        self._running_futures.discard(out)
        try:
            return out.result()
        except KilledWorker:
            raise ConnectionError(
                "Every Dask worker that ran one task died, possibly for lack of memory. See the workers' logs."
            ) from None
        except CancelledError:
            raise ConnectionError("The Dask scheduler was lost, or cancelled the work.") from None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Cancel all unfinished tasks."""
        while self._running_futures:
            self._running_futures.pop().release()


def _create_client(scheduler: Any, timeout: float) -> Client:
    """Return a new client for `scheduler`. Raise ConnectionError if it does not respond within `timeout` seconds."""
    try:
        if not hasattr(scheduler, "scheduler_address"):
            # Checked first, since a Client that fails on its address blocks whichever thread later collects it.
            get_address_host_port(scheduler)
        return Client(scheduler, timeout=timeout, set_as_default=False)
    except OSError:
        raise ConnectionError(
            f"No Dask scheduler answered at {scheduler} within {timeout:g} s. "
            "Check the address, and that `dask scheduler` is running there."
        ) from None
    except ValueError, TypeError:
        raise ValueError(f"A scheduler's address looks like tcp://host:8786, not {scheduler!r}.") from None


def _check_workers(client: Client, timeout: float) -> None:
    """Raise an error unless a worker joins within `timeout` seconds and all machines have this version of ketlearn."""
    try:
        client.wait_for_workers(1, timeout)
    except TimeoutError:
        address = client.scheduler.address
        raise ConnectionError(
            f"The Dask scheduler had no worker after {timeout:g} s. Start one with `dask worker {address}`."
        ) from None
    versions = client.get_versions(packages=["ketlearn"])
    for name, machine in {"the scheduler": versions["scheduler"], **versions["workers"]}.items():
        remote_version = machine["packages"]["ketlearn"]
        if remote_version != version("ketlearn"):
            raise ValueError(
                f"The cluster needs ketlearn {version('ketlearn')} everywhere, "
                f"but {name} has {remote_version or 'none'}."
            )


@contextmanager
def connect_to_cluster(scheduler: Any, timeout: float) -> Iterator[Client]:
    """Yield a client for `scheduler` once its cluster has a worker. A client passed as `scheduler` is left open."""
    with ExitStack() as stack:
        if isinstance(scheduler, Client):
            client = scheduler
        else:
            client = call_interruptibly(_create_client, scheduler, timeout)
            stack.callback(client.close)
        # Dask waits ten seconds at a time, and on Windows Ctrl-C cannot end a wait.
        call_interruptibly(_check_workers, client, _WORKER_TIMEOUT_FACTOR * timeout)
        # Dask warns that large tasks should leave their data on workers, where it could be lost.
        stack.enter_context(dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}))
        yield client
