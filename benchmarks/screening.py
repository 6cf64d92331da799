"""Minimum accuracy, wide fidelity kernels and Pegasos, compared with Qulacs, Aer, quimb and Qiskit Machine Learning."""

import numpy as np
from qiskit.circuit.library import zz_feature_map

from benchmarks import _peers as peers
from benchmarks._peer_process import qulacs
from benchmarks.harness import measure_peak_memory, time_best_run, time_single_run
from benchmarks.kernels import make_rows
from ketlearn.feature_maps import AlternatingMap, ZZMap, as_feature_map
from ketlearn.kernels import FidelityKernel, PegasosQSVC, minimum_accuracy


def make_classification_data(n_qubits, n_rows):
    X = make_rows(n_qubits, n_rows)
    return X, np.where(X[:, 0] + X[:, 1] > 1, 1, -1)


def time_all_paulis(n_qubits):
    return time_single_run(lambda: minimum_accuracy(ZZMap(scale=0.1), *make_classification_data(n_qubits, 200))).seconds


def bench_minimum_accuracy():
    X, y = make_classification_data(6, 200)
    circuit = zz_feature_map(6)
    seconds, result = time_best_run(lambda: minimum_accuracy(circuit, X, y))
    peer_seconds, peer_accuracy = time_best_run(qulacs.prepare_minimum_accuracy(peers.list_gates(circuit, X), X, y))
    assert abs(result.accuracy - peer_accuracy) < 1e-12
    yield {
        "all Paulis": "6 x 200",
        "ketlearn ms": 1e3 * seconds,
        "Qulacs ms": 1e3 * peer_seconds,
        "speed-up": peer_seconds / seconds,
    }
    peak, seconds = measure_peak_memory(time_all_paulis, 10)
    yield {"work": "all Paulis, 10 x 200", "s": seconds, "process peak MiB": peak}
    seconds = time_single_run(
        lambda: minimum_accuracy(AlternatingMap(), *make_classification_data(100, 200), locality=2)
    ).seconds
    yield {"work": "2-local, 100 x 200, 2 layers, with planning", "s": seconds}


def time_aer_overlap(circuit, X, gram, count=40):
    """Return Aer's seconds per overlap, in one job of `count` inversion tests that are built outside the timing."""
    from qiskit_aer import AerSimulator

    bound = [circuit.assign_parameters(row) for row in X[: count + 1]]
    tests = [bound[0].compose(other.inverse()) for other in bound[1:]]
    for test in tests:
        test.save_amplitudes_squared([0])
    simulator = AerSimulator(method="matrix_product_state")
    seconds, result = time_best_run(lambda: simulator.run(tests, shots=1).result())
    overlaps = [result.data(k)["amplitudes_squared"][0] for k in range(count)]
    np.testing.assert_allclose(overlaps, gram[0, 1 : count + 1], atol=1e-8)
    return seconds / count


def bench_wide_fidelity():
    """Aer is timed on 40 pairs and scaled."""
    for n_qubits in (30, 100, 200):
        X, circuit = make_rows(n_qubits, 569) / n_qubits, zz_feature_map(n_qubits, entanglement="linear")
        seconds, gram = time_best_run(lambda: FidelityKernel(circuit)(X))
        row = {"qubits x rows": f"{n_qubits} x 569", "ketlearn s": seconds, "ms per qubit": 1e3 * seconds / n_qubits}
        if n_qubits == 30:
            aer = time_aer_overlap(circuit, X, gram) * 569 * 568 / 2
            row |= {"Aer s": aer, "speed-up": aer / seconds}
        yield row


def bench_quimb():
    """quimb builds each state once, then contracts each pair; both are timed on 12 rows and scaled."""
    import quimb.tensor as qtn

    X, circuit = make_rows(30, 569) / 30, ZZMap(entanglement="linear").circuit(30)
    seconds, gram = time_best_run(lambda: FidelityKernel(circuit)(X))
    gates = peers.list_gates(as_feature_map(circuit), X[:12])

    def build_state(row):
        mps_circuit = qtn.CircuitMPS(30, cutoff=1e-24)
        for name, qubits, angle in gates:
            mps_circuit.apply_gate(name.upper(), params=[] if angle is None else [angle[row]], qubits=qubits)
        return mps_circuit.psi

    state_seconds, states = time_best_run(lambda: [build_state(row) for row in range(12)])
    overlap_seconds, overlaps = time_best_run(lambda: [abs(states[0].overlap(other)) ** 2 for other in states])
    np.testing.assert_allclose(overlaps, gram[0, :12], atol=1e-8)
    total = (state_seconds * 569 + overlap_seconds * 569 * 568 / 2) / 12
    yield {"ketlearn s": seconds, "quimb s": total, "speed-up": total / seconds}


def bench_pegasos():
    """Both have lambda = 1/1000 and an offset of 1. They visit rows in different orders, so accuracies are compared."""
    from qiskit_machine_learning.algorithms import PegasosQSVC as TheirPegasos
    from qiskit_machine_learning.kernels import FidelityStatevectorKernel

    X, y = make_classification_data(8, 1200)
    X, circuit = X / 25, zz_feature_map(8)
    seconds, model = time_best_run(
        lambda: PegasosQSVC(FidelityKernel(circuit), C=1, n_steps=1000).fit(X[:1000], y[:1000])
    )
    kernel = FidelityStatevectorKernel(feature_map=circuit, auto_clear_cache=False, enforce_psd=False)
    peer_seconds, peer_model = time_single_run(
        lambda: TheirPegasos(quantum_kernel=kernel, C=1000, num_steps=1000, seed=0).fit(X[:1000], y[:1000])
    )
    yield {
        "ketlearn ms": 1e3 * seconds,
        "Qiskit ML ms": 1e3 * peer_seconds,
        "speed-up": peer_seconds / seconds,
        "entries": model.n_entries_,
        "our accuracy": model.score(X[1000:], y[1000:]),
        "theirs": peer_model.score(X[1000:], y[1000:]),
    }
