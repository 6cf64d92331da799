"""Dask on the loopback interface: two workers against one, and the duration and serialised size of tasks."""

import pickle
import time
from contextlib import contextmanager
from itertools import product
from unittest import mock

import cloudpickle
import numpy as np
from sklearn.datasets import make_classification

from benchmarks.harness import time_best_run, time_single_run
from ketlearn.backends.simulator import sharding
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel
from ketlearn.kernels.search import selection
from ketlearn.reservoirs import noise_combinations
from ketlearn.runtime import cluster


@contextmanager
def start_local_cluster(n_workers):
    from distributed import Client, LocalCluster

    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(n_workers=n_workers, threads_per_worker=1, host="127.0.0.1", **options) as local,
        Client(local, set_as_default=False) as client,
    ):
        client.run(warm_up_workloads)
        with cluster.on_cluster(client):
            yield


def run_search(n_kernels=48, n_rows=1500):
    """Search Fisher kernels on 60 qubits, at five values of C."""
    X, y = make_classification(n_rows, 60, n_informative=20, random_state=0)
    kernels = [FisherKernel(AlternatingMap(3, scale=scale)).exp(2) for scale in np.geomspace(0.05, 1, n_kernels)]
    model = QSVC(kernels, "auto", standardize=True, probability=False).fit(X, y)
    return np.array([model.kernel_.kernel.feature_map.scale, model.C_, *model.decision_function(X[:10])])


def run_gram(n_rows=3000):
    return FidelityKernel(ZZMap())(np.random.default_rng(0).uniform(0, 0.3, (n_rows, 13)))


def run_ensemble(n_steps=5000):
    return noise_combinations().run(np.random.default_rng(0).uniform(size=n_steps))[0]


def warm_up_workloads():
    run_search(2, 50), run_gram(8), run_ensemble(2)


WORKLOADS = {
    "search: 48 kernels x 5 C, 60 qubits x 1,500 rows": run_search,
    "ZZ Gram matrix, 13 qubits x 3,000 rows": run_gram,
    "1,024 reservoirs of 4 qubits, 5,000 steps": run_ensemble,
}


def _measure_scaling(names):
    """Time each workload in `names` on 0, 1 and 2 single-threaded workers. The caller and the scheduler share their
    cores.
    """
    warm_up_workloads()
    local_timings, seconds = {name: time_single_run(WORKLOADS[name]) for name in names}, {}
    for n_workers in (1, 2):
        with start_local_cluster(n_workers):
            for name in names:
                seconds[name, n_workers], result = time_single_run(WORKLOADS[name])
                np.testing.assert_allclose(result, local_timings[name].result, atol=1e-10)
    for name in names:
        one_worker_seconds, two_worker_seconds = seconds[name, 1], seconds[name, 2]
        yield {
            "work": name,
            "no cluster s": local_timings[name].seconds,
            "1 worker s": one_worker_seconds,
            "2 workers s": two_worker_seconds,
            "gain": one_worker_seconds / two_worker_seconds,
        }


def bench_search():
    return _measure_scaling(list(WORKLOADS)[:1])


def bench_tiles_and_members():
    return _measure_scaling(list(WORKLOADS)[1:])


def bench_overhead():
    """Measure the overhead per task. The caller and the scheduler share one process, whose CPU time is the
    serial part.
    """
    with start_local_cluster(1):
        round_seconds = time_best_run(lambda: list(cluster.map_on_cluster(abs, [0, 0]))).seconds
        start = time.process_time()
        worker_seconds = time_single_run(lambda: list(cluster.map_on_cluster(abs, range(300)))).seconds / 300
        scheduler_seconds = (time.process_time() - start) / 300
        transfer_seconds = time_best_run(lambda: list(cluster.map_on_cluster(np.ones, [1_000_000] * 16))).seconds
    yield {
        "a round ms": 1e3 * round_seconds,
        "a task, on its worker ms": 1e3 * worker_seconds,
        "a task, on caller and scheduler ms": 1e3 * scheduler_seconds,
        "results MB/s": 16 * 8 / transfer_seconds,
    }


def measure_cpu_time(function):
    start = time.process_time()
    result = function()
    return time.process_time() - start, result


class RecordingCluster:
    """A mock cluster: work is partitioned for `slot_count` slots, and each task runs in this process."""

    def __init__(self, slot_count):
        self.slot_count = slot_count
        self.rounds = []
        self.is_in_task = False
        self.task_seconds = 0.0

    def run_tasks(self, function, tasks):
        """Run `function` on each of `tasks`, and record its CPU seconds, bytes sent and bytes returned."""
        self.is_in_task = True
        start = time.process_time()
        results, sizes = [], []
        for task in tasks:
            seconds, result = measure_cpu_time(lambda: function(task))
            results.append(result)
            sizes.append((seconds, len(cloudpickle.dumps((function, task))), len(pickle.dumps(result))))
        self.rounds.append(np.array(sizes))
        self.is_in_task = False
        self.task_seconds += time.process_time() - start
        return iter(results)

    def record_workload(self, workload):
        """Run `workload` on this mock, and return the CPU seconds that it uses outside its tasks."""
        replacements = {
            cluster.map_on_cluster.__name__: self.run_tasks,
            cluster.has_cluster.__name__: lambda: not self.is_in_task,
            cluster.count_cluster_slots.__name__: lambda: self.slot_count,
        }
        with mock.patch.multiple(sharding, **replacements), mock.patch.multiple(selection, create=True, **replacements):
            return measure_cpu_time(workload)[0] - self.task_seconds


def bench_task_sizes():
    """Partition each workload for 10 and 100 workers. "busy s" is the makespan if each task goes to the first idle
    worker.
    """
    warm_up_workloads()
    for workload, slot_count in product(WORKLOADS.values(), (10, 100)):
        recorder = RecordingCluster(slot_count)
        caller_seconds = recorder.record_workload(workload)
        seconds, sent_bytes, returned_bytes = np.vstack(recorder.rounds).T
        makespan = 0.0
        for sizes in recorder.rounds:
            finish_times = np.zeros(slot_count)
            for task_seconds in sizes[:, 0]:
                finish_times[finish_times.argmin()] += task_seconds
            makespan += finish_times.max()
        yield {
            "workload": workload.__name__.removeprefix("run_"),
            "workers": slot_count,
            "rounds": len(recorder.rounds),
            "tasks": len(seconds),
            "all tasks s": seconds.sum(),
            "busy s": makespan,
            "sent MB": sent_bytes.sum() / 1e6,
            "returned MB": returned_bytes.sum() / 1e6,
            "caller s": caller_seconds,
        }
