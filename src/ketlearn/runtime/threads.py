"""Thread pools that last for one call, so that forks and concurrent callers are safe and Ctrl-C interrupts a call."""

import copy
import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache
from numbers import Integral
from typing import Any, Self

import joblib
import numpy as np
import scipy.linalg  # noqa: F401  Loads SciPy's BLAS before the libraries are listed.
from threadpoolctl import OpenBLASController, ThreadpoolController

from ketlearn.arrays import Mask

StopFlag = Mask

_pool_thread_state = threading.local()
_UNSET_FLAG = np.zeros(1, bool)
_POLL_SECONDS = 0.1


@cache
def _count_cores_for_affinity(affinity: object) -> int:
    """Return joblib's count of usable cores. `affinity` only serves as the cache key."""
    return int(joblib.cpu_count())


def _count_cores() -> int:
    """Return joblib's count of usable cores. That reads files, so it is cached until the CPU affinity changes."""
    return _count_cores_for_affinity(frozenset(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None)


def resolve_thread_count(n_jobs: int | str | None = "auto") -> int:
    """Return the number of threads for `n_jobs`. Negative values count back from the number of cores, as in joblib.

    "auto" and None mean every core that the CPU affinity, OMP_NUM_THREADS and joblib allow.
    """
    if n_jobs is None or n_jobs == "auto":
        # joblib sets this variable in its worker processes.
        limit = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        n_cores = _count_cores()
        return min(n_cores, int(limit)) if limit.isdigit() and int(limit) else n_cores
    if not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ValueError(f'n_jobs must be "auto" or a whole number other than 0, not {n_jobs!r}.')
    return int(n_jobs) if int(n_jobs) > 0 else max(1, _count_cores() + 1 + int(n_jobs))


@cache
def _list_blas_libraries() -> list[Any]:
    """Return threadpoolctl's controller for each loaded BLAS library."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def _set_blas_threads(counts: Iterable[tuple[Any, int]]) -> None:
    """Set each BLAS library's thread count, from `counts`, pairs of (controller, thread count)."""
    for blas, count in counts:
        blas.set_num_threads(count)
    # Otherwise threadpoolctl would obey only this thread, and another thread may have to restore the counts.
    OpenBLASController.clear_controlling_thread()


class _SerialBlas:
    """Limits BLAS to one thread while any pool is open. Idle BLAS threads spin, and would slow the pool's threads."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        """Clear the lock, the caller count and the saved thread counts, as a forked child process must."""
        self._lock = threading.Lock()
        self._caller_count = 0
        self._saved_thread_counts: list[tuple[Any, int]] = []

    def acquire_limit(self) -> None:
        """Register a caller. The first caller saves the BLAS thread counts and sets them to 1."""
        with self._lock:
            if not self._caller_count:
                self._saved_thread_counts = [
                    (blas, n) for blas in _list_blas_libraries() if (n := blas.get_num_threads()) != 1
                ]
                _set_blas_threads((blas, 1) for blas, _ in self._saved_thread_counts)
            self._caller_count += 1

    def release_limit(self) -> None:
        """Unregister a caller. The last caller restores the saved BLAS thread counts."""
        with self._lock:
            self._caller_count -= 1
            if not self._caller_count:
                _set_blas_threads(self._saved_thread_counts)


_serial_blas = _SerialBlas()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_serial_blas.reset_state)


def _initialize_pool_thread(stop: StopFlag) -> None:
    """Mark this thread as a pool thread, which the flag `stop` cancels."""
    _pool_thread_state.stop = stop


def is_inside_task() -> bool:
    """Return whether this thread belongs to a `Workers` pool or a Dask worker, and so should start no more threads."""
    on_dask = getattr(sys.modules.get("distributed.utils"), "thread_state", None)
    return hasattr(_pool_thread_state, "stop") or hasattr(on_dask, "execution_state")


def raise_if_cancelled() -> None:
    """Raise CancelledError if this thread's pool was closed, after Ctrl-C or an error. Long Python loops call this."""
    if getattr(_pool_thread_state, "stop", _UNSET_FLAG)[0]:
        raise CancelledError


def _wait_for_result[Result](future: Future[Result]) -> Result:
    """Return the result of `future`, polling it, since on Windows before Python 3.14 Ctrl-C cannot end a wait."""
    while not future.done():
        wait([future], _POLL_SECONDS)
        raise_if_cancelled()
    return future.result()


def _wait_for_results[Result](futures: list[Future[Result]]) -> list[Result]:
    """Return the results of `futures`, in order. On any exception, cancel those that have not started."""
    try:
        return [_wait_for_result(future) for future in futures]
    except BaseException:
        for future in futures:
            future.cancel()
        raise


class Workers:
    """A thread pool for the duration of a `with` block. Inside another pool's task, it runs serially."""

    def __init__(self, n_jobs: int | str | None = "auto") -> None:
        self.count = 1 if is_inside_task() else resolve_thread_count(n_jobs)

    def __enter__(self) -> Self:
        _serial_blas.acquire_limit()
        self._stop = _UNSET_FLAG.copy()
        self._pool: ThreadPoolExecutor | None = None
        return self

    def __exit__(self, *error: object) -> None:
        self._stop[0] = True
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        _serial_blas.release_limit()

    @property
    def serial(self) -> Workers:
        """A single-threaded copy of this pool, for a task that runs subtasks."""
        serial_pool = copy.copy(self)
        serial_pool.count = 1
        return serial_pool

    def map[Task, Result](
        self, function: Callable[[Task], Result], tasks: Iterable[Task], are_long: bool = False
    ) -> list[Result]:
        """Return `function(task)` for each of `tasks`, in order.

        Python sees Ctrl-C only in its main thread, and between compiled calls. So if `are_long` is true the tasks
        always
        run on pool threads, and should pass `get_stop_flag()` to their compiled loops.
        """
        tasks = list(tasks)
        if (self.count > 1 and len(tasks) > 1) or (are_long and not is_inside_task()):
            self._pool = self._pool or ThreadPoolExecutor(
                self.count, initializer=_initialize_pool_thread, initargs=(self._stop,)
            )
            # Each task sees the caller's context variables, as it would if it ran here.
            return _wait_for_results([self._pool.submit(copy_context().run, function, task) for task in tasks])
        results = []
        for task in tasks:
            results.append(function(task))
            raise_if_cancelled()
        return results


def get_stop_flag() -> StopFlag:
    """Return the flag that a compiled loop polls. Once it is set, the loop may return early with any result."""
    return getattr(_pool_thread_state, "stop", _UNSET_FLAG)


def _find_root_cause(error: BaseException) -> BaseException:
    """Return the exception at the end of the `__cause__` chain of `error`."""
    return _find_root_cause(error.__cause__) if error.__cause__ else error


def call_interruptibly[Result](function: Callable[..., Result], *arguments: Any, is_long: bool = True) -> Result:
    """Return `function(*arguments)`, letting Ctrl-C interrupt the wait for it.

    `function` releases the GIL and cannot be stopped, like libsvm's. If `is_long`, it runs on a daemon thread that
    Ctrl-C abandons. It must not call BLAS, whose buffers are freed at exit: use `call_blas_interruptibly` for that.
    """
    if not is_long:
        try:
            return function(*arguments)
        except SystemError as error:  # Numba wraps Ctrl-C in this if the function returns a tuple of arrays.
            raise _find_root_cause(error) from None
    future: Future[Result] = Future()

    def set_future_result() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=set_future_result, daemon=True).start()
    return _wait_for_result(future)


def call_with_stop_flag[Result](function: Callable[..., Result], *arguments: Any, is_long: bool = True) -> Result:
    """Return `function(*arguments, stop_flag)`. If `is_long`, Ctrl-C sets the flag, so that nothing is left running."""
    if not is_long:
        return call_interruptibly(function, *arguments, _UNSET_FLAG, is_long=False)
    with Workers(1) as workers:
        return workers.map(lambda _: function(*arguments, get_stop_flag()), [None], are_long=True)[0]
