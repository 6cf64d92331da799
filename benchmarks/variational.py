"""Gradients, complete fits, Lie closures and shot-frugal steps, compared with their fastest peers.

sQUlearn and PauLie have requirements of their own, so name their interpreters in SQULEARN_PYTHON and PAULIE_PYTHON.
"""

import json
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import networkx as nx
import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn import datasets
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import RepeatedStratifiedKFold, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

from benchmarks._peer_process import lightning, qulacs
from benchmarks.harness import (
    BenchmarkSkippedError,
    get_data_directory,
    measure_peak_memory,
    time_best_run,
    time_single_run,
)
from ketlearn.datasets.io.hamiltonians import read_hamiltonian
from ketlearn.variational import (
    ICANS,
    LayeredAnsatz,
    QNNClassifier,
    QuantumModel,
    ising_generators,
    lie_algebra,
    minimize_energy,
)

ROWS, LAYERS = 256, 4


def _apply_gates(x, weights, n, ry, rz, cx):
    """Apply RY(x), then layers of RY, RZ and a CX chain. Every gate is in the light cone of the sum of Z."""
    for qubit in range(n):
        ry(x[qubit], qubit)
    for layer in range(LAYERS):
        for qubit in range(n):
            ry(weights[2 * (layer * n + qubit)], qubit)
            rz(weights[2 * (layer * n + qubit) + 1], qubit)
        for qubit in range(n - 1):
            cx(qubit, qubit + 1)


def _list_gates(row, theta):
    gates = []
    add_ry, add_rz = (lambda angle, qubit, name=name: gates.append((name, [qubit], angle)) for name in ("ry", "rz"))
    _apply_gates(row, theta, len(row), add_ry, add_rz, lambda *qubits: gates.append(("cx", qubits, None)))
    return gates


def _prepare_qulacs_gradient(n, X, theta):
    return qulacs.prepare_gradients(_list_gates(X[0], theta), n, X)


def _prepare_lightning_gradient(n, X, theta):
    compute_jacobians = lightning.prepare_gradients([_list_gates(row, theta) for row in X], n, len(theta))

    def compute_gradient():
        values, jacobians = compute_jacobians()
        return values, jacobians.sum(axis=0)

    return compute_gradient


def _build_qnode(n, device, **options):
    import pennylane as qml

    @qml.qnode(qml.device(device, wires=n), **options)
    def measure_z_sum(x, weights):
        _apply_gates(x, weights, n, qml.RY, qml.RZ, lambda *wires: qml.CNOT(wires))
        return qml.expval(qml.sum(*map(qml.Z, range(n))))

    return measure_z_sum


def _prepare_jax_gradient(n, X, theta):
    import jax

    jax.config.update("jax_enable_x64", True)
    node = jax.vmap(_build_qnode(n, "default.qubit", interface="jax"), (0, None))
    compute_value_and_gradient = jax.jit(
        jax.value_and_grad(lambda w, rows: ((v := node(rows, w)).sum(), v), has_aux=True)
    )

    def compute_gradient():
        (_, values), gradient = compute_value_and_gradient(theta, X)
        return np.array(values), np.array(gradient)

    return compute_gradient


_UNCOMPILED_PEERS = {"Qulacs": _prepare_qulacs_gradient, "Lightning": _prepare_lightning_gradient}


def _compare_gradients(n, peer_rows, peers):
    x, w, circuit = ParameterVector("x", n), ParameterVector("w", 2 * LAYERS * n), QuantumCircuit(n)
    _apply_gates(x, w, n, circuit.ry, circuit.rz, circuit.cx)
    model = QuantumModel(circuit, x, w, [SparsePauliOp.from_sparse_list([("Z", [q], 1) for q in range(n)], n)])
    rng = np.random.default_rng(0)
    X, theta = rng.uniform(-3, 3, (ROWS, n)), rng.uniform(-3, 3, len(w))
    timing = time_best_run(lambda: model.value_and_jacobian(X, theta))
    values, jacobian = (part[:peer_rows, 0] for part in timing.result)
    seconds = {}
    for name, peer in peers.items():
        peer_timing = time_best_run(peer(n, X[:peer_rows], theta), 0.5)
        np.testing.assert_allclose(peer_timing.result[0], values, atol=1e-9)
        np.testing.assert_allclose(peer_timing.result[1], jacobian.sum(axis=0), atol=1e-8)
        seconds[name] = peer_timing.seconds * ROWS / peer_rows
    sizes = {"qubits": n, "weights": len(w), "peers' rows": peer_rows}
    return {**sizes, "ketlearn": timing.seconds, **seconds, "speed-up": min(seconds.values()) / timing.seconds}


def bench_gradients():
    """Time 256 rows. ketlearn returns every row's gradient. JAX returns their sum, and its compilation is not timed."""
    yield from (
        _compare_gradients(n, ROWS, {**_UNCOMPILED_PEERS, "PennyLane + JAX": _prepare_jax_gradient}) for n in (4, 8)
    )


def bench_gradients_16():
    """JAX is left out: it takes minutes to compile this."""
    yield _compare_gradients(16, 8, _UNCOMPILED_PEERS)


def _time_wide_fit(n_columns, n_rows):
    X, y = datasets.make_classification(n_rows, n_columns, n_informative=10, random_state=0)
    QNNClassifier(max_epochs=1).fit(X[:50, :3], y[:50])
    timing = time_single_run(lambda: QNNClassifier().fit(X, y))
    return timing.seconds, timing.result.n_iter_


def bench_wide_fits():
    for n_columns, n_rows in ((30, 1000), (200, 1000), (20, 50_000)):
        mebibytes, (seconds, epochs) = measure_peak_memory(_time_wide_fit, n_columns, n_rows)
        yield {"qubits": n_columns, "rows": n_rows, "epochs": epochs, "seconds": seconds, "peak MiB": mebibytes}


def _get_interpreter(variable):
    if not (python := os.environ.get(variable)):
        raise BenchmarkSkippedError(f"set {variable} to an interpreter that has this peer")
    return python


def _run_json_process(arguments, request):
    process = subprocess.run(arguments, input=json.dumps(request), text=True, stdout=subprocess.PIPE, check=True)
    return json.loads(process.stdout.splitlines()[-1])


def _compare_fits(load, max_seconds):
    """Train each peer to a held-out accuracy of 0.93, and ketlearn until it reaches both 0.93 and the
    peer's accuracy.
    """
    X, X_test, y, y_test = train_test_split(*load(return_X_y=True), test_size=0.3, random_state=0)
    full_timing = time_best_run(lambda: QNNClassifier().fit(X, y))
    scaler = MinMaxScaler((0, np.pi), clip=True).fit(X)
    arrays = [part.tolist() for part in (scaler.transform(X), y, scaler.transform(X_test), y_test)]
    for peer, python in (("squlearn", _get_interpreter("SQULEARN_PYTHON")), ("vqc", sys.executable)):
        seconds, accuracy = _run_json_process(
            [python, "-P", Path(__file__).with_name("_variational_fits.py")], [peer, *arrays, 0.93, max_seconds]
        )
        models = (QNNClassifier(max_epochs=k).fit(X, y) for k in range(1, full_timing.result.n_iter_ + 1))
        matching_model = next((m for m in models if m.score(X_test, y_test) >= max(0.93, accuracy)), full_timing.result)
        matching_timing = time_best_run(partial(matching_model.fit, X, y))
        yield {
            "data": load.__name__.removeprefix("load_"),
            "peer": peer,
            "peer's seconds": seconds,
            "peer's accuracy": accuracy,
            "ours to match": matching_timing.seconds,
            "with accuracy": matching_model.score(X_test, y_test),
            "speed-up": seconds / matching_timing.seconds,
            "our whole fit": full_timing.seconds,
            "its accuracy": full_timing.result.score(X_test, y_test),
            "whole speed-up": seconds / full_timing.seconds,
        }


def bench_fit_iris():
    yield from _compare_fits(datasets.load_iris, 35)


def bench_fit_wine():
    yield from _compare_fits(datasets.load_wine, 25)


def bench_accuracy():
    """Report mean accuracies over two repeats of five folds."""
    folds = RepeatedStratifiedKFold(n_splits=5, n_repeats=2, random_state=0)
    models = {
        "QNNClassifier()": QNNClassifier(),
        "without CZ": QNNClassifier(LayeredAnsatz(entangle=False)),
        "logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    }
    for load in (datasets.load_iris, datasets.load_wine, datasets.load_breast_cancer):
        X, y = load(return_X_y=True)
        scores = {name: cross_val_score(model, X, y, cv=folds).mean() for name, model in models.items()}
        yield {"data": load.__name__.removeprefix("load_"), "qubits": X.shape[1], **scores}


def _to_pauli_sentence(operator):
    from pennylane.pauli import PauliSentence, PauliWord

    terms = operator.to_sparse_list()
    return PauliSentence({PauliWord(dict(zip(qubits, axes, strict=True))): c.real for axes, qubits, c in terms})


def _list_tfim_terms(n):
    return [term for generator in ising_generators(n) for term in generator]


def _compute_closure_dimension(generators, as_objects):
    algebra = lie_algebra(generators)
    _ = algebra.words, algebra.coefficients
    return len(algebra.basis) if as_objects else algebra.dim


def bench_lie():
    """Time the basis as Pauli strings and coefficients. "as objects" also builds a SparsePauliOp for each element."""
    import pennylane as qml

    for name, generators in (("TFIM words, 20", _list_tfim_terms(20)), ("LTFIM sums, 4", ising_generators(4, True))):
        timing, object_timing = (
            time_best_run(partial(_compute_closure_dimension, generators, as_objects), 0.5)
            for as_objects in (False, True)
        )
        sentences = [_to_pauli_sentence(generator) for generator in generators]
        peers = [time_best_run(partial(qml.lie_closure, sentences, pauli=True))]
        if generators[0].num_qubits < 6:
            peers.append(time_best_run(partial(qml.lie_closure, [s.operation() for s in sentences], matrix=True)))
        assert all(len(peer.result) == timing.result for peer in peers)
        best = min(peer.seconds for peer in peers)
        row = {"generators, qubits": name, "dimension": timing.result, "PennyLane": best, "ketlearn": timing.seconds}
        yield {
            **row,
            "speed-up": best / timing.seconds,
            "as objects": object_timing.seconds,
            "its speed-up": best / object_timing.seconds,
        }


def _time_ltfim_closure(n):
    timing = time_single_run(lambda: lie_algebra(ising_generators(n, True)))
    return timing.seconds, timing.result.dim, timing.result.complete


def bench_lie_large():
    for n in (6, 7):
        mebibytes, (seconds, dim, complete) = measure_peak_memory(_time_ltfim_closure, n)
        yield {"LTFIM qubits": n, "dimension": dim, "complete": complete, "seconds": seconds, "peak MiB": mebibytes}


_PAULIE_SCRIPT = """
import json, sys, timeit
from paulie import get_pauli_string
words = json.load(sys.stdin)
count = lambda: get_pauli_string(words).get_dla_dim()
once = timeit.timeit(count, number=1)
print(json.dumps([min([once, *timeit.repeat(count, number=1, repeat=min(30, int(1 / once)))]), int(count())]))
"""


def _list_chain_labels(n, *terms):
    return [("I" * q + term).ljust(n, "I") for term in terms for q in range(n + 1 - len(term))]


def _list_generator_sets(n):
    rng = np.random.default_rng(n)
    ring = "Z" + "I" * (n - 2) + "Z"
    yield "TFIM", _list_chain_labels(n, "ZZ", "X")
    yield "TFIM ring", [*_list_chain_labels(n, "ZZ", "X"), ring]
    yield "XY chain", _list_chain_labels(n, "XX", "YY")
    yield "Heisenberg chain", _list_chain_labels(n, "XX", "YY", "ZZ")
    yield "LTFIM", _list_chain_labels(n, "ZZ", "X", "Z")
    yield "cluster chain", _list_chain_labels(n, "ZXZ", "X", "ZZ")
    edges = nx.random_regular_graph(3, n, seed=0).edges
    yield (
        "MaxCut, degree 3",
        [*_list_chain_labels(n, "X"), *("".join("IZ"[q in edge] for q in range(n)) for edge in edges)],
    )
    yield "random strings", ["".join(row) for row in rng.choice(list("IXYZ"), (2 * n, n))]


def bench_paulie():
    """Time only the dimension, from labels on both sides, since PauLie lists no basis."""
    for n in (20, 100):
        for name, labels in _list_generator_sets(n):
            seconds, dim = _run_json_process([_get_interpreter("PAULIE_PYTHON"), "-c", _PAULIE_SCRIPT], labels)
            timing = time_best_run(partial(lie_algebra, labels), 0.2)
            operators = time_best_run(partial(lie_algebra, list(map(SparsePauliOp, labels))), 0.2)
            assert timing.result.dim == operators.result.dim == dim
            yield {
                "generators": name,
                "qubits": n,
                "dimension": f"{dim:.5g}",
                "PauLie": seconds,
                "ketlearn": timing.seconds,
                "speed-up": seconds / timing.seconds,
                "from SparsePauliOps": seconds / operators.seconds,
            }


def bench_icans():
    """Time one iteration on tapered He2+ with 50 weights, and 100 samples for each partial derivative on both sides."""
    hamiltonian = read_hamiltonian(get_data_directory() / "hamiltonians" / "he2plus_631g_tapered.txt")
    theta = np.random.default_rng(0).uniform(0, 2 * np.pi, 50)
    run = partial(minimize_energy, hamiltonian, optimizer=ICANS(min_shots=100), initial=theta, tol=0, random_state=0)
    single_timing, long_timing = (time_best_run(partial(run, max_iterations=count)) for count in (1, 101))
    terms = [
        (float(coefficient), dict(word)) for word, coefficient in _to_pauli_sentence(hamiltonian).items() if len(word)
    ]
    peer_timing = time_single_run(lightning.prepare_icans_step(terms, theta, 100))
    first_energy, shot_count = peer_timing.result
    offset = hamiltonian.coeffs[hamiltonian.paulis.to_labels().index("IIIII")].real
    np.testing.assert_allclose(first_energy + offset, single_timing.result.history["energy"][0])
    assert shot_count == single_timing.result.shots
    iteration_seconds = (long_timing.seconds - single_timing.seconds) / 100
    row = {
        "shots": single_timing.result.shots,
        "PennyLane": peer_timing.seconds,
        "a call of one iteration": single_timing.seconds,
    }
    yield {
        **row,
        "speed-up": peer_timing.seconds / single_timing.seconds,
        "each later one": iteration_seconds,
        "its speed-up": peer_timing.seconds / iteration_seconds,
    }
