"""Threads, processes, memory and Ctrl-C, in every family of methods."""

import gc
import signal
import sys
import threading
import time
import tracemalloc
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import cache

import joblib
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

from ketlearn import ResourceError, noise
from ketlearn.amplitude import estimate_amplitude
from ketlearn.backends import Simulator
from ketlearn.backends.simulator.methods.statevector.state_plans import plan_state
from ketlearn.certification import identity_test
from ketlearn.feature_maps import HardwareEfficientMap, ZZMap
from ketlearn.generative import BornMachine
from ketlearn.graphs import EvolutionKernel
from ketlearn.kernels import FidelityKernel
from ketlearn.reservoirs import NoiseInducedReservoir
from ketlearn.runtime import threads
from ketlearn.runtime.threads import Workers, call_interruptibly, raise_if_cancelled
from tests.engine.workloads import WORKLOADS, make_uniform_array

for_each_workload = pytest.mark.parametrize("workload", WORKLOADS)


@for_each_workload
def test_concurrent_callers_get_same_results_and_restore_blas_threads(workload):
    expected, before = [workload(seed) for seed in range(2)], threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for index, result in enumerate(pool.map(workload, [0, 1] * 4)):
            assert_array_equal(result, expected[index % 2])
    assert threadpool_info() == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib_processes_give_same_results(backend):
    expected = [workload(0) for workload in WORKLOADS]
    results = joblib.Parallel(2, backend=backend)(joblib.delayed(workload)(0) for workload in WORKLOADS)
    for pair in zip(results, expected, strict=True):
        assert_allclose(*pair, atol=1e-13)


@for_each_workload
def test_thread_limit_is_obeyed_and_does_not_change_results(workload, monkeypatch):
    sizes = []

    def create_pool(n_threads, **kwargs):
        sizes.append(n_threads)
        return ThreadPoolExecutor(n_threads, **kwargs)

    monkeypatch.setattr(threads, "ThreadPoolExecutor", create_pool)
    monkeypatch.setattr(threads, "_count_cores", lambda: 4)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    expected = workload(0)
    sizes.clear()
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert_array_equal(workload(0), expected)
    assert set(sizes) <= {1}


def list_caches():
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("ketlearn.")]
    return {value for module in modules for value in vars(module).values() if hasattr(type(value), "cache_info")}


def test_unbounded_caches_do_not_grow_with_parameters():
    for workload in WORKLOADS:
        workload(0)
    unlimited = {
        cached_function: cached_function.cache_info().currsize
        for cached_function in list_caches()
        if cached_function.cache_info().maxsize is None
    }
    for workload in WORKLOADS:
        workload(1)
        workload(2)
    assert {cached_function: cached_function.cache_info().currsize for cached_function in unlimited} == unlimited


@for_each_workload
def test_no_memory_is_retained_outside_caches(workload):
    def measure_retained_bytes(seeds):
        for seed in seeds:
            workload(seed)
        for cached_function in list_caches():
            if cached_function.cache_info().maxsize:
                cached_function.cache_clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    workload(0)
    tracemalloc.start()
    try:
        before = measure_retained_bytes([1, 2])
        assert measure_retained_bytes(range(3, 9)) - before < 50_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "workload",
    [
        lambda: FidelityKernel(ZZMap(), Simulator(noise=noise.Depolarizing(0.01)))(make_uniform_array(0, 2, 20)),
        lambda: NoiseInducedReservoir(20, noise=noise.Entangler(0.1, 1)).run([0.5]),
        lambda: BornMachine(10**6).fit([[0, 1]]),
        lambda: BornMachine().fit([[0, 1]]).sample(10**13),
    ],
)
def test_oversized_request_raises_resource_error_with_bytes(workload):
    with pytest.raises(ResourceError, match="bytes"):
        workload()


@cache
def make_planned_batch(size):
    batch = HardwareEfficientMap(300).encode(make_uniform_array(0, 16, 10 + 10 * size))
    plan_state(batch.program, "double")
    return batch


def make_tape_workload(n_jobs):
    """Return a workload that plans both sizes at its first call, so that Ctrl-C arrives in the compiled loop."""
    return lambda size: Simulator(n_jobs=n_jobs).states([make_planned_batch(0), make_planned_batch(1)][size])


# Each takes seconds with size 1, and compiles the same code with size 0.
LONG_WORKLOADS = {
    "tape on one thread": make_tape_workload(1),
    "tape on two threads": make_tape_workload(2),
    "matrix product states": lambda size: FidelityKernel(HardwareEfficientMap(2 + 5 * size))(
        make_uniform_array(0, 32, 40)
    ),
    "Young diagrams": lambda size: identity_test([np.eye(16) / 16] * 2, copies=10 + 6e7 * size),
    "Born machine": lambda size: BornMachine(4 + 60 * size).fit(make_uniform_array(0, 5 + 4000 * size, 100) > 0.5),
    "XY graph": lambda size: EvolutionKernel(hamiltonian="xy", max_qubits=22)([nx.complete_graph(8 + 14 * size)]),
}


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs an interval timer")
@pytest.mark.parametrize("name", LONG_WORKLOADS)
def test_ctrl_c_stops_every_thread(name):
    """Time is measured in CPU seconds, so that machine load does not affect the result."""
    LONG_WORKLOADS[name](0)
    existing_threads, start = set(threading.enumerate()), time.process_time()

    # Python ignores an interrupt that arrives in a finaliser, so there are two.
    interrupt_times = [start + 1.7, start + 0.7]

    def raise_interrupt(*signal_and_frame):
        if interrupt_times and time.process_time() > interrupt_times[-1]:
            interrupt_times.pop()
            raise KeyboardInterrupt

    handler = signal.signal(signal.SIGALRM, raise_interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            LONG_WORKLOADS[name](1)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    for thread in set(threading.enumerate()) - existing_threads:
        thread.join()
    assert time.process_time() - start < 0.7 + 2


def test_unstoppable_call_is_abandoned_on_daemon_thread():
    entered, release, cancelled = threading.Event(), threading.Event(), threading.Event()

    def block_until_released():
        assert threading.current_thread().daemon
        entered.set()
        release.wait()

    def run_task(fails):
        if fails:
            entered.wait()
            raise ValueError("failed")
        with pytest.raises(CancelledError):
            call_interruptibly(block_until_released)
        cancelled.set()

    with pytest.raises(ValueError, match="failed"), Workers(2) as workers:
        workers.map(run_task, [True, False])
    assert cancelled.wait(600)
    release.set()
    raise_if_cancelled()  # The calling thread is not cancelled.


def test_ctrl_c_in_compiled_call_returning_tuple_raises_keyboard_interrupt():
    def workload():
        while True:
            estimate_amplitude(np.full(200, 0.3), 1e-8)

    estimate_amplitude(0.3)
    handler = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
    try:
        with pytest.raises(KeyboardInterrupt):
            workload()
    finally:
        signal.signal(signal.SIGVTALRM, handler)
