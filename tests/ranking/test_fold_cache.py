"""`compare_models` resumes from its cache, uses a cluster, and keeps a device's spending limit."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from distributed import Client
from qiskit.circuit import Gate, Parameter, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, zz_feature_map
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import SparsePauliOp
from scipy import stats
from sklearn.base import clone
from sklearn.datasets import make_classification
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.preprocessing import FunctionTransformer

from ketlearn import compare_models, noise, on_cluster
from ketlearn.backends import Device, Simulator, Twin
from ketlearn.feature_maps import ProductMap
from ketlearn.kernels import QSVC, FidelityKernel, ProjectedKernel
from ketlearn.runtime.dask_backend import DaskBackend
from ketlearn.studies.ranking.content_hash import hash_content

X, Y = make_classification(20, 2, n_redundant=0, random_state=0)
pytestmark = pytest.mark.filterwarnings("ignore:.*has no QubitProperties")

DATASETS = {"data": (X, Y)}
SCRIPT = """
import os, sys
from qiskit.circuit.library import zz_feature_map
from sklearn.datasets import make_classification
from sklearn.naive_bayes import GaussianNB
from ketlearn import compare_models

fit_count = 0

class Model(GaussianNB):
    def __init__(self, extras=None):
        super().__init__()
        self.extras = extras

    def fit(self, X, y):
        global fit_count
        fit_count += 1
        if fit_count == 4:
            os._exit(9)
        return super().fit(X, y)

models = {"model": Model([zz_feature_map(2), lambda x: x in {"a", "b", "c"}])}
result = compare_models(models, {"data": make_classification(30, random_state=0)}, cache_directory=sys.argv[1])
print(fit_count, result.scores.score.count())
"""


@pytest.fixture
def count_fits(tmp_path):
    """A function that runs a cached comparison, and returns the number of cache entries that it wrote."""

    def run_comparison(model, data=(X, Y), **options):
        before = {path: path.stat().st_ino for path in tmp_path.glob("*.npz")}
        result = compare_models({"model": model}, {"data": data}, cache_directory=tmp_path, **options)
        assert result.failures.empty
        return sum(before.get(path) != path.stat().st_ino for path in tmp_path.glob("*.npz"))

    return run_comparison


def test_new_process_resumes_after_a_kill(tmp_path):
    killed, resumed = (
        subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path],
            capture_output=True,
            text=True,
            check=False,
            env=os.environ | {"PYTHONHASHSEED": seed},
        )
        for seed in "12"
    )
    assert killed.returncode == 9, killed.stderr
    assert resumed.stdout.split() == ["2", "5"], resumed.stderr


def test_only_changed_or_missing_folds_are_fitted(count_fits):
    changed_X = X.copy()
    changed_X[7, 1] += 1e-12
    assert count_fits(GaussianNB()) == 5
    assert count_fits(GaussianNB(), metric="f1") == 0
    assert count_fits(GaussianNB(), repeat_count=2) == 5
    assert count_fits(GaussianNB(), repeat_count=3) == 5
    assert count_fits(GaussianNB(), metric="roc_auc") == 5
    assert count_fits(GaussianNB(), metric="average_precision") == 0
    assert count_fits(GaussianNB(var_smoothing=0.1)) == 5
    assert count_fits(GaussianNB(), (changed_X, Y)) == 5
    assert count_fits(GaussianNB(), (X, 1 - Y)) == 5


class FileCreator:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_corrupt_or_pickled_entry_is_refitted_and_runs_no_code(count_fits, tmp_path):
    count_fits(GaussianNB())
    truncated, empty, pickled, *_ = tmp_path.glob("*.npz")
    truncated.write_bytes(truncated.read_bytes()[:200])
    empty.write_bytes(b"")
    np.savez(pickled, values=np.array([FileCreator(tmp_path / "marker")] * 4), fit_seconds=1.0)
    assert count_fits(GaussianNB()) == 3
    assert not (tmp_path / "marker").exists()


def define_model(source):
    namespace = {"__name__": "__main__", "GaussianNB": GaussianNB}
    exec(source, namespace)
    return namespace["Model"]()


def make_gate_circuit(angle):
    gate, circuit = Gate("custom", 1, []), QuantumCircuit(1)
    gate.definition = QuantumCircuit(1)
    gate.definition.rx(angle, 0)
    circuit.append(gate, [0])
    circuit.ry(Parameter("x"), 0)
    return circuit


VALUE_FACTORIES = {
    "closure": lambda k: FunctionTransformer(lambda X: X * k),
    "method": lambda k: define_model(f"class Model(GaussianNB):\n def predict(self, X): return X > {k}"),
    "global": lambda k: define_model(f"k = {k}\nclass Model(GaussianNB):\n def fit(self, X, y): self.k = k"),
    "helper": lambda k: define_model(f"f = lambda: {k}\nclass Model(GaussianNB):\n def predict(self, X): return f()"),
    "dict": lambda k: define_model(f"c = dict(k={k})\nclass Model(GaussianNB):\n def predict(self, X): return c['k']"),
    "frozen": lambda k: FrozenEstimator(GaussianNB().fit(X * k, Y)),
    "grid": lambda k: GridSearchCV(GaussianNB(), {"var_smoothing": np.linspace(0, k, 5000)}),
    "circuit": lambda k: QSVC(FidelityKernel(zz_feature_map(2, alpha=1 + 1e-9 * k))),
    "gate": make_gate_circuit,
    "evolution": lambda k: PauliEvolutionGate(SparsePauliOp("XZ", k), Parameter("t")),
    "noise": lambda k: QSVC(backend=Simulator(noise=noise.BitFlip(0.1 * k))),
    "twin": lambda k: Twin(GenericBackendV2(2, seed=k)),
    "device": lambda k: Device(GenericBackendV2(2, seed=k)),
    "categories": lambda k: pd.DataFrame({"a": pd.Categorical(["x"], ["x", str(k)]), "b": ["text"]}),
}


@pytest.mark.parametrize("name", VALUE_FACTORIES)
def test_hash_depends_on_content_and_not_on_identity(name):
    first, rebuilt, changed = (hash_content(clone(VALUE_FACTORIES[name](k), safe=False)) for k in (1, 1, 2))
    assert first == rebuilt != changed


def test_log_that_a_model_appends_to_is_not_in_its_key(count_fits):
    source = "log = []\nclass Model(GaussianNB):\n def predict(self, X):\n  log.append(1)\n  return X[:, 0] > 0"
    model = define_model(source)
    assert (count_fits(model), count_fits(model)) == (5, 0)


def test_hash_of_a_search_distribution_ignores_its_generator():
    first, reseeded, changed = (stats.loguniform(1, high) for high in (10, 10, 20))
    reseeded.random_state = 1
    assert hash_content(first) == hash_content(reseeded) != hash_content(changed)


def test_unhashable_model_raises_with_its_name(count_fits):
    lock = threading.Lock()
    with pytest.raises(ValueError, match="'model' cannot be hashed"):
        count_fits(GridSearchCV(GaussianNB(), {}, scoring=lambda *_: lock.locked()))


def make_device_model(**limits):
    device = Device(GenericBackendV2(2, noise_info=False, seed=0), shots=8, **limits)
    return device, QSVC(ProjectedKernel(ProductMap()), C=1.0, backend=device)


def test_device_keeps_its_limit_and_a_rerun_pays_only_for_missing_folds(count_fits, tmp_path):
    reference, model = make_device_model()
    compare_models({"model": model}, DATASETS)
    limited, model = make_device_model(max_shots=reference.spent.shots // 2)
    result = compare_models({"model": model, "Bayes": GaussianNB()}, DATASETS, cache_directory=tmp_path)
    assert result.failures.error[0].startswith("ResourceError")
    assert result.scores.groupby("model").score.count().to_dict() == {"model": 2, "Bayes": 5}
    assert 0 < limited.spent.shots <= reference.spent.shots // 2
    unlimited, model = make_device_model()
    assert (count_fits(model), count_fits(model)) == (3, 0)
    assert unlimited.spent.shots == reference.spent.shots * 3 // 5


def test_cluster_runs_the_folds_except_those_on_a_device(monkeypatch):
    tasks, submit = [], DaskBackend.submit

    def record_and_submit(self, function, callback):
        tasks.append(function)
        return submit(self, function, callback)

    def run_comparison():
        device, model = make_device_model()
        search = GridSearchCV(model.set_params(backend=None), {"backend": [device]}, cv=2, n_jobs=2)
        models = {"Bayes": GaussianNB(), "smoothed": GaussianNB(var_smoothing=1), "search": search}
        result = compare_models(models, {"data": (X[:12], Y[:12], X[12:], Y[12:])})
        return result.scores.score.tolist(), device.spent.shots

    monkeypatch.setattr(DaskBackend, "submit", record_and_submit)
    expected = run_comparison()
    options = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "set_as_default": False}
    with Client(processes=False, n_workers=1, threads_per_worker=1, **options) as client, on_cluster(client):
        assert run_comparison() == expected
    assert len(tasks) == 2
    assert expected[1] > 0
