"""Kernel matrices compared with Qulacs, PennyLane, qmlkit and Qiskit Machine Learning, and models with
classical ones.
"""

from functools import partial

import numpy as np
import pandas as pd
from qiskit.circuit.library import zz_feature_map
from scipy.linalg.blas import dsyrk, zherk
from sklearn.datasets import load_breast_cancer, make_classification, make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks import _peers as peers
from benchmarks._peer_process import qulacs
from benchmarks.harness import get_data_directory, measure_peak_memory, time_best_run, time_single_run
from ketlearn.backends import Simulator
from ketlearn.backends.simulator.methods.statevector.fisher_plan import plan_fisher
from ketlearn.feature_maps import AlternatingMap, HardwareEfficientMap, ZZMap
from ketlearn.kernels import QSVC, QSVR, FidelityKernel, FisherKernel, KernelSearch, ProjectedKernel

ZZ_SIZES = [(4, 2000), (8, 1000), (12, 500), (16, 100)]
PEER_AMPLITUDES = 1 << 19


def make_rows(n_qubits, n_rows):
    return np.random.default_rng(0).uniform(0, 1, (n_rows, n_qubits))


def time_herk(n_qubits, n_rows):
    states = make_rows(2 << n_qubits, n_rows).view(complex)
    return time_best_run(lambda: zherk(1.0, states.T, trans=2), 0.3).seconds


def time_peer_gram(compute_gram, expected, n_qubits):
    """Return a peer's seconds for the full matrix. If that exceeds 3 s, a slice of the rows is timed and scaled
    linearly.
    """
    count = min(len(expected), PEER_AMPLITUDES >> n_qubits)
    seconds, gram = time_best_run(lambda: compute_gram(count), 0.3)
    if count < len(expected) and seconds * len(expected) / count < 3:
        count = len(expected)
        seconds, gram = time_best_run(lambda: compute_gram(count), 0.3)
    np.testing.assert_allclose(gram, expected[:count, :count], atol=1e-10)
    return seconds * len(expected) / count


def compare_fidelity_gram(feature_map, X, **extra_peers):
    n_rows, n_qubits = X.shape
    seconds, gram = time_best_run(lambda: FidelityKernel(feature_map)(X), 0.5)
    gates = peers.list_gates(feature_map, X)
    qulacs_states, pennylane = qulacs.prepare_states(gates, n_qubits), peers.prepare_pennylane_states(gates, n_qubits)
    peer_functions = {
        "Qulacs": lambda n: peers.compute_blas_gram(qulacs_states(n)),
        "PennyLane": lambda n: peers.compute_blas_gram(pennylane(n)),
    }
    times = {
        name: time_peer_gram(function, gram, n_qubits) for name, function in {**peer_functions, **extra_peers}.items()
    }
    return {
        "qubits x rows": f"{n_qubits} x {n_rows}",
        "ketlearn ms": 1e3 * seconds,
        **{f"{name} ms": 1e3 * time for name, time in times.items()},
        "speed-up": min(times.values()) / seconds,
        "ketlearn / herk": seconds / time_herk(n_qubits, n_rows),
    }


def bench_zz():
    import qmlkit

    for n_qubits, n_rows in ZZ_SIZES:
        X = make_rows(n_qubits, n_rows)

        def compute_qmlkit_gram(count, X=X):
            return qmlkit.QuantumKernel(qmlkit.ZZFeatureMap(X.shape[1], 2, "full"))(X[:count])

        yield compare_fidelity_gram(zz_feature_map(n_qubits), X, qmlkit=compute_qmlkit_gram)


def bench_qiskit_ml():
    """The peer computes a state for each row and an overlap for each pair. Both are timed on a slice and scaled."""
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel

    for n_qubits, n_rows in ZZ_SIZES:
        X, circuit = make_rows(n_qubits, n_rows), zz_feature_map(n_qubits)
        seconds, expected = time_best_run(lambda: FidelityKernel(circuit)(X), 0.5)
        count = min(200, (1 << 18) >> n_qubits)
        peer = FidelityStatevectorKernel(feature_map=circuit, auto_clear_cache=False, enforce_psd=False)
        uncached_seconds, gram = time_single_run(lambda: peer.evaluate(X[:count]))
        overlap_seconds = time_single_run(lambda: peer.evaluate(X[:count])).seconds
        np.testing.assert_allclose(gram, expected[:count, :count], atol=1e-10)
        total = (uncached_seconds - overlap_seconds) * n_rows / count + overlap_seconds * (n_rows / count) ** 2
        yield {
            "qubits x rows": f"{n_qubits} x {n_rows}",
            "ketlearn ms": 1e3 * seconds,
            "Qiskit ML ms": 1e3 * total,
            "speed-up": total / seconds,
        }


def bench_hardware_efficient():
    for n_qubits, n_rows in [(12, 300), (18, 16)]:
        yield compare_fidelity_gram(HardwareEfficientMap(layers=4).circuit(n_qubits), make_rows(n_qubits, n_rows))


def _count_fisher_features(n_qubits):
    plan = plan_fisher(AlternatingMap(layers=3).encode(make_rows(n_qubits, 1)).program)
    return sum(block.tape.n_outputs for block in plan.blocks)


def _time_syrk(n_rows, n_columns):
    features = make_rows(n_columns, n_rows)
    return time_best_run(lambda: dsyrk(1.0, features.T, trans=1), 0.3).seconds


def bench_fisher_dense():
    """Qulacs simulates 4 of the 100 rows, scaled linearly; its Gram product is left out, in its favour."""
    X = make_rows(14, 100)
    seconds, gram = time_best_run(lambda: FisherKernel(AlternatingMap(layers=3))(X))
    dense = partial(qulacs.compute_fisher_features, peers.list_gates(AlternatingMap(layers=3).circuit(14), X), 14)
    peer_seconds, features = time_single_run(lambda: dense(4))
    np.testing.assert_allclose(features @ features.T, gram[:4, :4], atol=1e-10)
    yield {
        "ketlearn ms": 1e3 * seconds,
        "dense Qulacs ms": 25e3 * peer_seconds,
        "speed-up": 25 * peer_seconds / seconds,
        "Gram MFLOP": 100**2 * _count_fisher_features(14) / 1e6,
        "syrk alone ms": 1e3 * _time_syrk(100, _count_fisher_features(14)),
    }


def compute_wide_fisher_gram(n_qubits):
    FisherKernel(AlternatingMap(layers=3))(make_rows(n_qubits, 500))


def bench_fisher_wide():
    for n_qubits in (100, 1000):
        cold_seconds = time_single_run(lambda: compute_wide_fisher_gram(n_qubits)).seconds
        seconds = time_best_run(lambda: compute_wide_fisher_gram(n_qubits)).seconds
        yield {
            "qubits x rows": f"{n_qubits} x 500",
            "ketlearn ms": 1e3 * seconds,
            "with planning ms": 1e3 * cold_seconds,
            "ketlearn / syrk": seconds / _time_syrk(500, _count_fisher_features(n_qubits)),
            "process peak MiB": measure_peak_memory(compute_wide_fisher_gram, n_qubits)[0],
        }


def bench_threads():
    for kernel, X in [
        (FidelityKernel(ZZMap()), make_rows(12, 2000)),
        (FidelityKernel(ZZMap()), make_rows(16, 200)),
        (FidelityKernel(HardwareEfficientMap(layers=4)), make_rows(18, 64)),
        (FidelityKernel(HardwareEfficientMap(layers=4)), make_rows(18, 640)),
        (FisherKernel(AlternatingMap(layers=3)), make_rows(1000, 500)),
        (ProjectedKernel(AlternatingMap(layers=3)), make_rows(100, 5000)),
    ]:
        one_thread_seconds, two_thread_seconds = (
            time_best_run(lambda: kernel.set_params(backend=Simulator(n_jobs=n))(X)).seconds for n in (1, 2)
        )
        name = f"{type(kernel).__name__}, {type(kernel.feature_map).__name__}, {X.shape[1]} x {len(X)}"
        yield {
            "work": name,
            "one thread ms": 1e3 * one_thread_seconds,
            "two threads ms": 1e3 * two_thread_seconds,
            "gain": one_thread_seconds / two_thread_seconds,
        }


def compute_memory_limited_gram(n_rows):
    FidelityKernel(ZZMap(), Simulator(max_memory="512 MiB"))(make_rows(16, n_rows))


def fit_repeatedly(count):
    X = make_rows(8, 200)
    for k in range(count):
        QSVC(FisherKernel(AlternatingMap(scale=0.5 + k / 1000))).fit(X, X[:, 0] > 0.5)


def bench_memory():
    before, after = (
        measure_peak_memory(compute_memory_limited_gram, 1)[0],
        measure_peak_memory(compute_memory_limited_gram, 2000)[0],
    )
    yield {"work": "16 qubits x 2,000 rows on a 512 MiB budget", "growth MiB": after - before}
    before, after = measure_peak_memory(fit_repeatedly, 20)[0], measure_peak_memory(fit_repeatedly, 200)[0]
    yield {"work": "200 fits, against 20", "growth MiB": after - before}


def load_real_table(name, target=-1, **options):
    """Return `name`, the shuffled rows with one-hot categories, and the target."""
    table = (
        pd.read_csv(get_data_directory() / "tabular" / f"{name}.csv", **options).dropna().sample(frac=1, random_state=0)
    )
    y = table.pop(table.columns[target] if isinstance(target, int) else target)
    y = y.to_numpy(float) if y.nunique() > 5 else pd.factorize(y)[0]
    return name, pd.get_dummies(table).to_numpy(float), y


def load_real_tables():
    yield load_real_table("penguins", "species")
    for name in ("ionosphere", "banknote_authentication", "mammography"):
        yield load_real_table(name, header=None)
    yield load_real_table("winequality-red", sep=";")
    yield load_real_table(
        "taxis", "tip", usecols=["passengers", "distance", "fare", "tip", "tolls", "color", "payment"]
    )
    yield load_real_table("diamonds", "price")


def generate_high_frequency_tables(n_rows=800):
    """Yield tables whose targets vary on a much shorter scale than the columns' standard deviation."""
    rng = np.random.default_rng(2027)
    X, noise = rng.uniform(size=(n_rows, 6)), 0.1 * rng.normal(size=n_rows)
    radius = np.linalg.norm(X[:, :2] - 0.5, axis=1)
    yield "rings", X[:, :2], (np.sin(25 * radius) > 0).astype(int)
    yield "parity of three", X[:, :4], (X[:, :3] > 0.5).sum(axis=1) % 2
    yield "chirp", X[:, :1], np.sin(70 * X[:, 0] ** 2) + noise
    yield "ripples, with idle columns", X, np.cos(20 * radius) + noise
    site, hour = rng.integers(12, size=n_rows), rng.integers(24, size=n_rows)
    yield "a curve for each site", np.c_[np.eye(12)[site], hour], np.sin(hour / 2 + site**2) + noise
    yield "a value for each cell", X[:, :2], rng.normal(size=(6, 6))[tuple((6 * X[:, :2].T).astype(int))] + noise


def compute_held_out_score(kernel, X, y):
    """Return the accuracy or R^2 over five folds, or over one fold from 2,000 rows up."""
    model, folds = (QSVR if y.dtype.kind == "f" else QSVC)(kernel), list(KFold(5).split(X))
    return np.mean([model.fit(X[a], y[a]).score(X[b], y[b]) for a, b in folds[: 5 if len(X) < 2000 else 1]])


def compare_with_baseline(baseline_kernel):
    for tables in (load_real_tables, generate_high_frequency_tables):
        for name, X, y in tables():
            score, baseline_score = (compute_held_out_score(kernel, X, y) for kernel in ("auto", baseline_kernel))
            is_within = bool(baseline_score - score <= (0.03 if y.dtype.kind == "f" else 0.015))
            scores = {"default": score, "baseline": baseline_score, "difference": score - baseline_score}
            yield {"table": name, **scores, "within": is_within}


def bench_against_rbf():
    """The default model should be within 1.5 points, or 0.03 of R^2, on nine tables in ten."""
    yield from compare_with_baseline("rbf")


def bench_against_thorough_rbf():
    yield from compare_with_baseline(KernelSearch(["rbf"], thorough=True))


def bench_column_scales():
    """The baseline is the default search without column scales. Only the row counts of these tables influenced its
    design.
    """
    yield from compare_with_baseline(KernelSearch(column_scales=False))


def time_large_fit(name):
    """Return the seconds of the default fit, its score on 4,000 held-out rows, and its training data."""
    X, y = {
        "generated regression": lambda: make_friedman1(64_000, 10, noise=1, random_state=1),
        "generated classes": lambda: make_classification(64_000, 20, n_informative=10, random_state=1),
        "diamonds, price": lambda: load_real_table("diamonds", "price")[1:],
        "diamonds, five cuts": lambda: load_real_table("diamonds", "cut")[1:],
    }[name]()
    model = (QSVR if y.dtype.kind == "f" else QSVC)().fit(X[:200], y[:200])
    seconds = time_single_run(lambda: model.fit(X[4000:], y[4000:])).seconds
    return seconds, model.score(X[:4000], y[:4000]), X[4000:], y[4000:]


def bench_large_fits():
    """One fit, search included, should take at most three of scikit-learn's Nystrom ridge fits."""
    ridge = make_pipeline(StandardScaler(), Nystroem(n_components=1000, random_state=0), Ridge())
    for name in ("generated regression", "generated classes", "diamonds, price", "diamonds, five cuts"):
        peak, (seconds, score, X, y) = measure_peak_memory(time_large_fit, name)
        ridge_seconds = min(time_single_run(lambda: ridge.fit(X, y)).seconds for _ in range(2))
        yield {
            "table": name,
            "s": seconds,
            "ridge s": ridge_seconds,
            "ratio": seconds / ridge_seconds,
            "peak MiB": peak,
            "score": score,
        }


def bench_small_fits():
    """Time the search that the demo repeats, on four fifths of the breast cancer table."""
    X, y = load_breast_cancer(return_X_y=True)
    for kernel in ("auto", "rbf"):
        yield {
            "kernel": kernel,
            "ms": 1e3 * time_best_run(lambda: QSVC(kernel, probability=False).fit(X[:455], y[:455])).seconds,
        }
