"""A loopback Dask cluster gives the same results as one machine, even when a worker is killed."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections import namedtuple

import dask
import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster, WorkerPlugin
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.model_selection import GridSearchCV

from ketlearn import ResourceError, noise
from ketlearn.backends import Simulator
from ketlearn.backends.simulator import sharding
from ketlearn.feature_maps import AlternatingMap, AmplitudeMap, ZZMap
from ketlearn.kernels import QSVC, QSVR, FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.reservoirs import diverse_ensemble
from ketlearn.runtime.cluster import map_on_cluster, on_cluster
from ketlearn.runtime.dask_backend import DaskBackend
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.runtime.threads import Workers

Cluster = namedtuple("Cluster", "client scheduler address")
# A busy machine may stall every process for a long while.
TIMEOUT_SECONDS = 120
DASK_CONFIG = {
    "distributed.comm.timeouts.connect": TIMEOUT_SECONDS,
    "distributed.comm.timeouts.tcp": TIMEOUT_SECONDS,
    "distributed.scheduler.worker-ttl": None,
    # A LocalCluster permanently drops a killed worker that has not restarted within this, 15 s by default.
    "distributed.deploy.lost-worker-timeout": "1 hour",
}


def start_loopback_cluster(n_workers):
    return LocalCluster(
        n_workers=n_workers,
        threads_per_worker=1,
        host="127.0.0.1",
        memory_limit="4 GiB",
        dashboard_address=None,
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
        silence_logs=50,
    )


@pytest.fixture(scope="module")
def cluster():
    environment = dict(os.environ)
    with (
        dask.config.set(DASK_CONFIG),
        start_loopback_cluster(2) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield Cluster(client, local.scheduler, local.scheduler_address)
    for name in set(os.environ) - set(environment):  # Dask limits its workers' threads through our environment.
        del os.environ[name]
    os.environ.update(environment)


@pytest.fixture
def submitted_tasks(monkeypatch):
    """The tasks that were submitted to the cluster."""
    tasks, submit = [], DaskBackend.submit

    def record_and_submit(self, function, callback):
        tasks.append(function)
        return submit(self, function, callback)

    monkeypatch.setattr(DaskBackend, "submit", record_and_submit)
    monkeypatch.setattr(sharding, "_MIN_UPDATE_COUNT", 1)
    return tasks


def run_locally_and_on_cluster(workload, cluster, submitted_tasks):
    local_result = workload()
    assert not submitted_tasks
    with on_cluster(cluster.client, TIMEOUT_SECONDS):
        cluster_result = workload()
    assert len(submitted_tasks) > 1
    return local_result, cluster_result


DAMPING = noise.AmplitudeDamping(0.05)
KERNELS = {
    "fidelity": lambda shots: FidelityKernel(ZZMap(), Simulator(shots, random_state=1)),
    "amplitudes": lambda shots: FidelityKernel(AmplitudeMap(), Simulator(shots, random_state=1), "swap"),
    "noisy fidelity": lambda shots: FidelityKernel(ZZMap(), Simulator(shots, DAMPING, 1)),
    "projected": lambda shots: ProjectedKernel(ZZMap(), 0.5, Simulator(shots, DAMPING, 1)),
    "Fisher": lambda shots: FisherKernel(AlternatingMap(), Simulator(shots, random_state=1), centered=True),
    "noisy Fisher": lambda shots: FisherKernel(AlternatingMap(), Simulator(shots, DAMPING, 1)),
}


@pytest.mark.parametrize("shots", [None, 100])
@pytest.mark.parametrize("name", KERNELS)
def test_kernel_matrices_on_cluster_match_local(name, shots, cluster, submitted_tasks, rng):
    X, Y, kernel = rng.normal(size=(261, 3)), rng.normal(size=(75, 3)), KERNELS[name]
    local_result, cluster_result = run_locally_and_on_cluster(
        lambda: (kernel(shots)(X), kernel(shots)(Y, X)), cluster, submitted_tasks
    )
    for expected, actual in zip(local_result, cluster_result, strict=True):
        assert_allclose(actual, expected, rtol=0, atol=1e-13)
    assert_array_equal(cluster_result[0], cluster_result[0].T)


def test_equal_tiles_get_independent_shots(cluster, rng):
    X = np.tile(rng.normal(size=(100, 3)), (2, 1))
    with on_cluster(cluster.client, TIMEOUT_SECONDS):
        gram = FisherKernel(AlternatingMap(), Simulator(10))(X)
    assert np.isclose(gram[:100, :100], gram[100:, 100:]).mean() < 0.5


def fit_and_summarize(model):
    X, y = make_classification(120, 5, flip_y=0.1, random_state=0)
    model.fit(X, y)
    return repr(model.kernel_), model.C_, model.coefficients_.tolist()


@pytest.mark.parametrize(
    "model",
    [
        QSVC(C="auto"),
        QSVR(backend=Simulator(1000, random_state=0)),
        QSVR([FisherKernel(AlternatingMap(scale=0.3)).exp(gamma) for gamma in (0.1, 1, 1, 10)], [0.1, 30, 1]),
    ],
    ids=["auto", "shots", "list"],
)
def test_model_search_on_cluster_matches_local(model, cluster, submitted_tasks):
    local_result, cluster_result = run_locally_and_on_cluster(
        lambda: fit_and_summarize(clone(model)), cluster, submitted_tasks
    )
    assert cluster_result == local_result


def run_ensemble(shots=100):
    u = np.random.default_rng(0).uniform(size=(2, 60, 1))
    reservoir = diverse_ensemble(11).set_params(backend=Simulator(shots, random_state=0))
    first, state = reservoir.run(u[:, :37])
    return np.concatenate([first, reservoir.run(u[:, 37:], state)[0]], axis=1)


@pytest.mark.parametrize("shots", [None, 100])
def test_ensemble_on_cluster_matches_local(shots, cluster, submitted_tasks):
    local_result, cluster_result = run_locally_and_on_cluster(lambda: run_ensemble(shots), cluster, submitted_tasks)
    assert_allclose(cluster_result, local_result, rtol=0, atol=1e-13)


def run_grid_search():
    X, y = make_classification(200, 4, random_state=0)
    grid = GridSearchCV(QSVC(FidelityKernel(ZZMap(scale=0.2))), {"C": [0.1, 1, 10]}, cv=3, refit=False)
    return grid.fit(X, y).cv_results_["mean_test_score"]


class WorkerKiller(WorkerPlugin):
    """Kills the first worker to start a second task, once."""

    def __init__(self, marker):
        self.marker, self.n_started = marker, 0

    def transition(self, key, start, finish, **extra_options):
        self.n_started += finish == "executing"
        if self.n_started == 2:
            try:
                self.marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    "workload",
    [
        lambda: KERNELS["Fisher"](100)(np.linspace(0, 9, 900).reshape(300, 3)),
        lambda: fit_and_summarize(QSVC(C="auto"))[2],
        run_ensemble,
        run_grid_search,
    ],
    ids=["tiles", "search", "members", "grid search"],
)
def test_killed_worker_does_not_change_results(workload, cluster, submitted_tasks, tmp_path):
    cluster.client.register_plugin(WorkerKiller(tmp_path / "killed"), "worker-killer")
    local_result, cluster_result = run_locally_and_on_cluster(workload, cluster, submitted_tasks)
    assert (tmp_path / "killed").exists()
    assert_allclose(cluster_result, local_result, rtol=0, atol=1e-13)
    cluster.client.wait_for_workers(2, TIMEOUT_SECONDS)


def test_task_that_kills_its_workers_raises_connection_error(cluster, monkeypatch):
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)
    with (
        on_cluster(cluster.client, TIMEOUT_SECONDS),
        pytest.raises(ConnectionError, match="worker that ran one task died"),
    ):
        list(map_on_cluster(lambda fatal: fatal and os._exit(1), [False, True]))
    cluster.client.wait_for_workers(2, TIMEOUT_SECONDS)


def test_resource_error_on_worker_propagates_to_caller(cluster):
    with on_cluster(cluster.client, TIMEOUT_SECONDS), pytest.raises(ResourceError, match="bytes"):
        FidelityKernel(ZZMap())(np.ones((200, 36)))


def test_task_uses_one_thread_and_its_fraction_of_worker_memory(cluster):
    with on_cluster(cluster.address, TIMEOUT_SECONDS):
        observed = set(map_on_cluster(lambda _: (os.getpid(), Workers(4).count, resolve_memory_limit()), range(4)))
    assert {(pid == os.getpid(), *limits) for pid, *limits in observed} == {
        (False, 1, min(2 << 30, resolve_memory_limit()))
    }


def test_joblib_dask_backend_distributes_tasks(cluster, submitted_tasks):
    model = QSVC(C="auto")
    local_result = fit_and_summarize(model)
    with joblib.parallel_config("dask", client=cluster.client):
        assert fit_and_summarize(model) == local_result
    assert submitted_tasks


def write_table(path):
    X, y = make_classification(60, 4, random_state=0)
    pd.DataFrame(X).add_prefix("x").assign(label=y).to_csv(path, index=False)


@pytest.mark.parametrize("name", ["fit", "forecast", "screen"])
def test_commands_write_same_summary_on_cluster(name, cluster, submitted_tasks, command, tmp_path, monkeypatch):
    monkeypatch.setattr(on_cluster.__wrapped__, "__defaults__", (TIMEOUT_SECONDS,))
    write_table(tmp_path / "data.csv")
    options = ["--column", "x0", "--horizon", 2] if name == "forecast" else ["--target", "label"]
    summaries = []
    for directory, extra_options in [("local", []), ("cluster", ["--scheduler", cluster.address])]:
        assert not submitted_tasks
        result = command(name, tmp_path / "data.csv", *options, "--out", tmp_path / directory, *extra_options)
        assert result.code == 0, result.err
        summaries.append(json.loads((tmp_path / directory / "summary.json").read_text(), parse_float=lambda x: x[:8]))
    assert submitted_tasks
    assert summaries[0] == summaries[1]


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"tcp://127.0.0.1:{reserved.getsockname()[1]}"


def test_unreachable_scheduler_prints_one_error_line(closed_port, command, tmp_path, monkeypatch):
    monkeypatch.setattr(on_cluster.__wrapped__, "__defaults__", (0.2,))
    write_table(tmp_path / "data.csv")
    result = command("fit", tmp_path / "data.csv", "--out", tmp_path / "out", "--scheduler", closed_port)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert f"No Dask scheduler answered at {closed_port}" in result.err


@pytest.mark.parametrize("address", ["", "127.0.0.1", "127.0.0.1:port", "http://127.0.0.1:1", 8786])
def test_malformed_address_raises_value_error(address):
    with pytest.raises(ValueError, match="looks like tcp://host:8786"), on_cluster(address):
        pass


def test_cluster_without_workers_raises_connection_error():
    with (
        dask.config.set(DASK_CONFIG),
        start_loopback_cluster(0) as empty,
        Client(empty, set_as_default=False) as client,
        pytest.raises(ConnectionError, match="no worker"),
        on_cluster(client, 0.02),
    ):
        pass


def test_local_run_does_not_import_dask():
    code = """
import sys, numpy as np, ketlearn.studies.dispatch
from ketlearn.runtime.cluster import on_cluster
from ketlearn.kernels import QSVC
with on_cluster(None):
    QSVC().fit(np.arange(400.0).reshape(200, 2), np.arange(200) > 99)
assert not {"dask", "distributed"} & set(sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
