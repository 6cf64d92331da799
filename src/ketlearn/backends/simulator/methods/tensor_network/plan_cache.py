"""Cache network plans, and abandon the recording of one that exceeds its time limit."""

import gc
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from threading import Lock
from typing import Any

from ketlearn.backends.simulator.method_protocol import UnsupportedRequestError
from ketlearn.engine.network.interpreter import NetworkTape, compute_max_multiplies
from ketlearn.engine.network.recorder import MAX_TENSOR_SIZE, NetworkTooLargeError, TapeRecorder
from ketlearn.runtime.memory import format_bytes
from ketlearn.runtime.simd import LANES
from ketlearn.runtime.threads import Workers

_CACHE_SIZE = 24


@contextmanager
def _pause_garbage_collector() -> Iterator[None]:
    """Disable the garbage collector inside the block.

    Recording makes many acyclic tuples, so collection doubles its time.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_network_plan[Plan](record: Callable[..., Plan]) -> Callable[..., Plan]:
    """Decorate record(recorder, *key) into a cached function with the signature (is_mixed, max_seconds, *key).

    That function raises `UnsupportedRequestError` once the tape would take more than twice `max_seconds` on one SIMD
    group of LANES rows. The failure is cached too, and retried only under a larger limit.
    """
    plans: OrderedDict[Any, tuple[float, Any]] = OrderedDict()
    lock = Lock()

    @wraps(record)
    def get_plan(is_mixed: bool, max_seconds: float, *key: Any) -> Plan:
        with lock:
            recorded_limit, result = plans.pop((is_mixed, *key), (0.0, None))
        if result is None or (isinstance(result, NetworkTooLargeError) and max_seconds > recorded_limit):
            recorded_limit, dtype = 2 * max_seconds, float if is_mixed else complex
            try:
                with _pause_garbage_collector():
                    result = record(TapeRecorder(dtype, compute_max_multiplies(recorded_limit, dtype)), *key)
            except NetworkTooLargeError as error:
                result = error.with_traceback(None)
                if error.size > MAX_TENSOR_SIZE:
                    recorded_limit = math.inf
        with lock:
            plans[is_mixed, *key] = recorded_limit, result
            if len(plans) > _CACHE_SIZE:
                plans.popitem(last=False)
        if not isinstance(result, NetworkTooLargeError):
            return result
        if result.size > MAX_TENSOR_SIZE:
            raise UnsupportedRequestError(
                f"needs a tensor of {format_bytes(result.size * LANES * (8 if is_mixed else 16))} or more"
            )
        raise UnsupportedRequestError("would take too long")

    return get_plan


def estimate_tape_bytes(tape: NetworkTape, n_rows: int, workers: Workers) -> int:
    """Return the bytes needed to run the recorded tensor operations `tape` on `n_rows` input rows.

    That is the outputs, plus a workspace for each thread of `workers` that is used.
    """
    n_groups = -(-n_rows // LANES)
    return (
        min(workers.count, n_groups) * tape.workspace_bytes
        + LANES * n_groups * tape.n_outputs * tape.constants.itemsize
    )
