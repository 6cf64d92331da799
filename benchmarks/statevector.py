"""State vectors compared with qsim, Lightning and MindQuantum: states, gradients, Gram matrices, memory and first
calls.

ketlearn's time is a complete warm call, angles included. Each peer's circuit is built and translated outside the
timing, and qsim gets the best of its three fused gate sizes. The engine was tuned on seeds from 100 up.
"""

import os
import tempfile
from functools import partial
from unittest import mock

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import zz_feature_map
from qiskit.quantum_info import SparsePauliOp

from benchmarks import _peers
from benchmarks import _simulators as peers
from benchmarks._peer_process import qulacs
from benchmarks.harness import BenchmarkSkippedError, measure_peak_memory, time_best_run, time_single_run
from ketlearn.backends import Simulator
from ketlearn.backends.simulator.methods.statevector.state_plans import plan_state
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import FidelityKernel
from ketlearn.runtime.threads import resolve_thread_count
from ketlearn.variational import QuantumModel

SEED = 0
PRECISIONS = ("single", "double")
# Larger batches are left out, and a peer is timed on this many amplitudes or one row, and scaled.
MAX_AMPLITUDES, PEER_AMPLITUDES = 1 << 26, 1 << 20


def _make_inputs(n_rows, n_qubits):
    return np.random.default_rng(SEED).uniform(-3, 3, (n_rows, n_qubits))


def _encode_batch(gates, X):
    circuit, inputs, _ = peers.to_qiskit_circuit(gates, X.shape[1])
    return CircuitMap(circuit, list(inputs)).encode(X)


def _compute_state_distance(state, exact):
    """Return the norm of `state` minus `exact`, up to a global phase."""
    overlap = np.vdot(state, exact)
    return float(np.linalg.norm(state * (overlap / abs(overlap)) - exact))


def _time_memory_pass(n_bytes):
    """Return the seconds to read and write an array of `n_bytes` once, in place, on one thread."""
    array = np.ones(n_bytes // 8)
    return time_best_run(lambda: np.negative(array, out=array), 0.1).seconds


def _compare_states(family, n_qubits, n_rows, extra_peers):
    gates, X = peers.draw_gates(family, n_qubits, SEED), _make_inputs(n_rows, n_qubits)
    batch, seconds, first_states = _encode_batch(gates, X), {}, {}
    for precision in PRECISIONS:
        seconds[precision], states = time_best_run(partial(Simulator(precision=precision).states, batch), 0.3)
        first_states[precision] = states[0].copy()
    sample_rows = X[: max(1, PEER_AMPLITUDES >> n_qubits)]
    circuits = [peers.prepend_encoding(gates, row) for row in sample_rows]
    peer_functions = [
        ("qsim", peers.prepare_qsim_states(circuits, n_qubits, resolve_thread_count(), fused)) for fused in (2, 3, 4)
    ]
    for name, run_peer in peer_functions + [(name, peer(gates, sample_rows)) for name, peer in extra_peers.items()]:
        elapsed_seconds, states = time_best_run(run_peer, 0.3)
        assert _compute_state_distance(states[0], first_states["double"]) < (1e-4 if name == "qsim" else 1e-9), name
        seconds[name] = min(seconds.get(name, np.inf), elapsed_seconds * n_rows / len(sample_rows))
    n_passes = int((plan_state(batch.program, "single").passes[:, 5] > 1).sum())
    return {
        "circuit": family,
        "qubits x rows": f"{n_qubits} x {n_rows}",
        **{f"{name} ms": 1e3 * elapsed_seconds for name, elapsed_seconds in seconds.items()},
        **{f"qsim / {precision}": seconds["qsim"] / seconds[precision] for precision in PRECISIONS},
        "passes": max(1, n_passes),
        "one pass at bandwidth, ms": 1e3 * n_rows * _time_memory_pass(8 << n_qubits),
        "error in single": _compute_state_distance(first_states["single"], first_states["double"]),
    }


def bench_states():
    """Time six layers of each family. One pass at memory bandwidth is the lower bound, and ketlearn makes `passes` of
    them.
    """
    extra_peers = {"Lightning": peers.prepare_lightning_states, "MindQuantum": peers.prepare_mindquantum_states}
    for n_qubits in (14, 18, 22):
        for n_rows in (1, 8, 64):
            if n_rows << n_qubits <= MAX_AMPLITUDES:
                yield from (_compare_states(family, n_qubits, n_rows, extra_peers) for family in peers.FAMILIES)


def bench_states_26():
    """Lightning and MindQuantum are left out, since they take minutes."""
    yield from (_compare_states(family, 26, 1, {}) for family in peers.FAMILIES)


def _compare_gradients(family, n_qubits, n_rows):
    gates, X = peers.draw_gates(family, n_qubits, SEED), _make_inputs(n_rows, n_qubits)
    total = SparsePauliOp.from_sparse_list([("Z", [k], 1) for k in range(n_qubits)], n_qubits)
    seconds, jacobians, theta = {}, {}, peers.get_angles(gates)
    for precision in PRECISIONS:
        model = QuantumModel(
            *peers.to_qiskit_circuit(gates, n_qubits, True), [total], backend=Simulator(precision=precision)
        )
        seconds[precision], (_, jacobian) = time_best_run(partial(model.value_and_jacobian, X, theta), 0.3)
        jacobians[precision] = jacobian[:, 0]
    sample_rows = X[: max(resolve_thread_count(), 1 << 18 >> n_qubits)]
    peer_functions = {
        "Lightning": peers.prepare_lightning_gradients(gates, sample_rows),
        "MindQuantum": peers.prepare_mindquantum_gradients(gates, sample_rows, resolve_thread_count()),
    }
    for name, run_peer in peer_functions.items():
        elapsed_seconds, (_, jacobian) = time_best_run(run_peer, 0.3) if n_qubits < 20 else time_single_run(run_peer)
        np.testing.assert_allclose(jacobian, jacobians["double"][: len(sample_rows)], atol=1e-8)
        seconds[name] = elapsed_seconds * n_rows / len(sample_rows)
    fastest = min(seconds[name] for name in peer_functions)
    return {
        "circuit": family,
        "qubits x rows": f"{n_qubits} x {n_rows}",
        **{f"{name} ms": 1e3 * elapsed_seconds for name, elapsed_seconds in seconds.items()},
        **{f"speed-up, {precision}": fastest / seconds[precision] for precision in PRECISIONS},
        "error in single": float(np.abs(jacobians["single"] - jacobians["double"]).max()),
    }


def bench_gradients():
    """Time the sum of Z and its derivative with respect to every non-input angle, for each row."""
    for n_qubits, batch_size in ((4, 256), (12, 256), (16, 64), (20, 8)):
        for n_rows in (1, batch_size):
            yield from (_compare_gradients(family, n_qubits, n_rows) for family in list(peers.FAMILIES)[:4])


def _list_zz_gates(row):
    pairs = [(j, k) for j in range(len(row)) for k in range(j + 1, len(row))]
    layer = [
        peers.GateSpec("unitary", (k,), np.diag([1, np.exp(2j * x)]) @ [[1, 1], [1, -1]] / 2**0.5)
        for k, x in enumerate(row)
    ]
    return 2 * (layer + [peers.GateSpec("rzz", (j, k), 2 * (np.pi - row[j]) * (np.pi - row[k])) for j, k in pairs])


def bench_gram():
    """Time the ZZ map. A peer's time is its states, scaled from a slice of the rows, plus one `herk`."""
    from scipy.linalg.blas import cherk, zherk

    for n_qubits, n_rows in ((12, 500), (16, 100)):
        X, circuit = np.random.default_rng(SEED).uniform(0, 1, (n_rows, n_qubits)), zz_feature_map(n_qubits)
        seconds, grams, count = {}, {}, 8
        for precision in PRECISIONS:
            kernel = FidelityKernel(circuit, Simulator(precision=precision))
            seconds[precision], grams[precision] = time_best_run(partial(kernel, X), 0.5)
        circuits = [_list_zz_gates(row) for row in X[:count]]
        peer_functions = [("Qulacs", zherk, qulacs.prepare_states(_peers.list_gates(circuit, X), n_qubits, count))]
        peer_functions += [
            ("qsim", cherk, peers.prepare_qsim_states(circuits, n_qubits, resolve_thread_count(), fused))
            for fused in (2, 3, 4)
        ]
        for name, herk, run_peer in peer_functions:
            elapsed_seconds, states = time_best_run(run_peer, 0.3)
            np.testing.assert_allclose(
                _peers.compute_blas_gram(np.array(states)), grams["double"][:count, :count], atol=1e-4
            )
            all_states = np.resize(states, (n_rows, 1 << n_qubits))
            elapsed_seconds = (
                elapsed_seconds * n_rows / count + time_best_run(partial(herk, 1.0, all_states.T, trans=2), 0.2).seconds
            )
            seconds[name] = min(seconds.get(name, np.inf), elapsed_seconds)
        yield {
            "qubits x rows": f"{n_qubits} x {n_rows}",
            **{f"{name} ms": 1e3 * elapsed_seconds for name, elapsed_seconds in seconds.items()},
            **{
                f"{peer} / {precision_name}": seconds[peer] / seconds[precision_name]
                for peer in ("Qulacs", "qsim")
                for precision_name in PRECISIONS
            },
            "error in single": float(np.abs(grams["single"] - grams["double"]).max()),
        }


def _time_wide_expectations(n_qubits, precision):
    """Return the seconds to compute <Z> of each qubit after strongly entangling layers."""
    batch = _encode_batch(peers.draw_gates("strongly entangling", n_qubits, SEED), _make_inputs(1, n_qubits))
    simulator = Simulator(precision=precision, max_memory="10 GiB")
    return time_single_run(lambda: simulator.expectations(batch, [Pauli((k,), "Z") for k in range(n_qubits)])).seconds


def _measure_memory(n_qubits, precision):
    import psutil

    state = (8 if precision == "single" else 16) << n_qubits >> 20
    if psutil.virtual_memory().available >> 20 < 1.3 * state:
        raise BenchmarkSkippedError(f"{n_qubits} qubits need {state:,} MiB")
    _time_wide_expectations(14, precision)
    (idle, _), (peak, seconds) = (
        measure_peak_memory(_time_wide_expectations, size, precision) for size in (14, n_qubits)
    )
    sizes = {"qubits": n_qubits, "precision": precision, "state MiB": state}
    return {**sizes, "process MiB": peak, "growth / state": (peak - idle) / state, "seconds": seconds}


def bench_memory():
    yield from (_measure_memory(n_qubits, precision) for n_qubits in (22, 26) for precision in PRECISIONS)


def bench_memory_30():
    yield _measure_memory(30, "single")


def bench_wide_unitary():
    """Time an 11-qubit UnitaryGate after an RY of each input, and one NumPy product with its input states."""
    n_qubits, x = 11, ParameterVector("x", 11)
    matrix = np.linalg.qr(_make_inputs(2**n_qubits, 2 ** (n_qubits + 1)).view(complex))[0]
    circuit = QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.ry(x[qubit], qubit)
    encoded = CircuitMap(circuit.copy(), list(x))
    circuit.unitary(matrix, range(n_qubits))
    for n_rows in (1, 64, 512):
        X = _make_inputs(n_rows, n_qubits)
        batch, before = CircuitMap(circuit, list(x)).encode(X), Simulator().states(encoded.encode(X))
        encoding_timing = time_best_run(lambda: Simulator().states(CircuitMap(circuit, list(x)).encode(X)))
        ketlearn_timing, numpy_timing = (
            time_best_run(lambda: Simulator().states(batch)),
            time_best_run(lambda: before @ matrix.T),
        )
        assert _compute_state_distance(ketlearn_timing.result[0], numpy_timing.result[0]) < 1e-9
        times = {"ketlearn": ketlearn_timing, "with reading the circuit": encoding_timing, "NumPy": numpy_timing}
        yield {"rows": n_rows, **{f"{name} ms": 1e3 * timing.seconds for name, timing in times.items()}}


def _time_first_call(family, n_qubits, job):
    gates, X = peers.draw_gates(family, n_qubits, SEED), _make_inputs(8, n_qubits)
    if job == "states":
        return time_single_run(lambda: Simulator().states(_encode_batch(gates, X))).seconds
    model = QuantumModel(*peers.to_qiskit_circuit(gates, n_qubits, True), [SparsePauliOp("Z" * n_qubits)])
    return time_single_run(lambda: model.value_and_jacobian(X, peers.get_angles(gates))).seconds


def bench_first_call():
    """Time the first call on an empty cache, compilation included. Six qubits use the engine whose lanes are rows."""
    for family in ("strongly entangling", "QAOA"):
        for job in ("states", "gradients"):
            row = {"circuit": family, "job": job}
            for n_qubits in (6, 14):
                with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, NUMBA_CACHE_DIR=cache):
                    row[f"{n_qubits} qubits"] = measure_peak_memory(_time_first_call, family, n_qubits, job)[1]
            yield row
