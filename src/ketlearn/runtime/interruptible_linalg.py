"""NumPy's dense linear algebra, made interruptible by Ctrl-C.

LAPACK cannot be stopped, and takes seconds on a matrix of a few thousand rows. So a large call runs on a thread that
Ctrl-C abandons. Use these functions instead of `np.linalg` wherever the user's data determines the size.
"""

import atexit
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from ketlearn.runtime.threads import call_interruptibly

# A decomposition with about this many multiplications takes a tenth of a second.
_LONG_CALL_MULTIPLICATIONS = 10**8
_threads: WeakSet[threading.Thread] = WeakSet()


@atexit.register
def _join_abandoned_threads() -> None:
    """Wait at exit for abandoned BLAS calls, which would crash or hang once OpenBLAS frees its buffers.

    A script that ends in an uncaught KeyboardInterrupt need not wait: Python ends it by a signal, which frees nothing.
    """
    if hasattr(sys, "ps1") or not isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
        for thread in list(_threads):
            thread.join()


def call_blas_interruptibly[Result](function: Callable[..., Result], *arguments: Any, n_multiplications: int) -> Result:
    """Return `function(*arguments)`, letting Ctrl-C interrupt the wait. `function` uses BLAS and has no side effects.

    `n_multiplications` is the approximate number of multiplications. Small calls run directly on this thread.
    """

    def call_on_tracked_thread() -> Result:
        _threads.add(threading.current_thread())
        return function(*arguments)

    return (
        call_interruptibly(call_on_tracked_thread)
        if n_multiplications > _LONG_CALL_MULTIPLICATIONS
        else function(*arguments)
    )


def _make_interruptible(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a version of the NumPy matrix routine `function` that Ctrl-C can interrupt."""

    def call_routine(*arrays: NDArray[Any], **options: Any) -> Any:
        n_multiplications = max(array.size * min(array.shape[-2:]) for array in arrays)
        return call_blas_interruptibly(partial(function, **options), *arrays, n_multiplications=n_multiplications)

    return call_routine


cholesky = _make_interruptible(np.linalg.cholesky)
eigh = _make_interruptible(np.linalg.eigh)
eigvals = _make_interruptible(np.linalg.eigvals)
eigvalsh = _make_interruptible(np.linalg.eigvalsh)
matmul = _make_interruptible(np.matmul)
qr = _make_interruptible(np.linalg.qr)
solve = _make_interruptible(np.linalg.solve)
svd = _make_interruptible(np.linalg.svd)
