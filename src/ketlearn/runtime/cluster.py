"""Run independent tasks on a Dask cluster while one is joblib's backend, and locally otherwise."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any

import joblib
from joblib.parallel import get_active_backend

from ketlearn.extras import import_optional
from ketlearn.runtime.threads import Workers, is_inside_task
from ketlearn.validation import check_positive
lazy from ketlearn.runtime.dask_backend import DaskBackend, connect_to_cluster


@contextmanager
def on_cluster(scheduler: Any, timeout: float = 5.0) -> Iterator[None]:
    """Distribute the computations inside the block among the workers of a Dask cluster.

    Gram tiles, kernel searches and reservoir ensembles go there, and so does whatever else uses joblib, such as
    `GridSearchCV`. The results are those of one machine, even if a worker is lost.

    Parameters
    ----------
    scheduler : str, distributed.Client, a Dask cluster, or None
        An address such as "tcp://host:8786". With None, the work stays on this machine.
    timeout : float, default=5.0
        Seconds to wait for the scheduler to answer.

    Examples
    --------
    >>> with on_cluster(None):
    ...     list(map_on_cluster(abs, [-1, -2]))
    [1, 2]
    """
    check_positive("timeout", timeout)
    if scheduler is None:
        yield
        return
    import_optional("distributed", "cluster")
    with connect_to_cluster(scheduler, timeout) as client, joblib.parallel_config(DaskBackend(client)):
        yield


def _get_dask_backend() -> Any:
    """Return a `DaskBackend` under `on_cluster` or joblib's "dask" backend. Return None otherwise, or inside a task."""
    if "distributed" not in sys.modules or is_inside_task():
        return None
    client = getattr(get_active_backend()[0], "client", None)
    if not isinstance(client, sys.modules["distributed"].Client):
        return None
    return DaskBackend(client)


def has_cluster() -> bool:
    """Return whether tasks submitted from this thread would run on a Dask cluster."""
    return _get_dask_backend() is not None


def count_cluster_slots() -> int:
    """Query the scheduler for the number of tasks that the cluster runs at once. Return 0 without a cluster."""
    backend = _get_dask_backend()
    return backend.count_slots() if backend else 0


def partition_range(count: int, max_partitions: int) -> list[slice]:
    """Split `range(count)` into at most `max_partitions` non-empty slices of nearly equal length."""
    n_partitions = max(1, min(count, max_partitions))
    return [slice(*bounds) for bounds in pairwise(count * k // n_partitions for k in range(n_partitions + 1))]


def map_on_cluster[Task, Result](
    function: Callable[[Task], Result], tasks: Sequence[Task], workers: Workers | None = None
) -> Iterator[Result]:
    """Return an iterator over `function(task)` for each of `tasks`, in order.

    Without a cluster, the tasks run on `workers`, or serially if that is None. On a cluster they start at once,
    receive copies of their arguments, and may run twice. A single task runs locally, so that its subtasks can be
    distributed.
    """
    if len(tasks) < 2 or (backend := _get_dask_backend()) is None:
        return iter(workers.map(function, tasks)) if workers else map(function, tasks)
    parallel = joblib.Parallel(-1, backend, return_as="generator", batch_size=1, pre_dispatch="all")
    return _exhaust_before_last_result(parallel(joblib.delayed(function)(task) for task in tasks), len(tasks))


def _exhaust_before_last_result[Result](results: Iterator[Result], count: int) -> Iterator[Result]:
    """Yield the `count` items of `results`, exhausting it before the last, since joblib warns if it is unfinished."""
    yield from islice(results, count - 1)
    yield from list(results)
