"""Structured circuits on which a truncated network's error estimate can fail, small enough to check exactly."""

import itertools
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.quantum_info import Clifford, SparsePauliOp
from qiskit.quantum_info import Pauli as QiskitPauli
from qiskit.transpiler import CouplingMap

from ketlearn import ResourceError, noise
from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.methods.tensor_network import method as network_method
from ketlearn.circuits.program import Pauli
from ketlearn.engine.network import loops
from ketlearn.feature_maps import as_feature_map
from ketlearn.primitives import Estimator
from ketlearn.reservoirs import CircuitReservoir

Edges = list[tuple[int, int]]
Evaluate = Callable[[float | None], Floats]
"""Computes a case's values within a tolerance, or exactly for None."""

TOLERANCES = (0.03, 0.01, 0.003, 0.001)
# A network that is predicted to take longer than this raises, which bounds the time of a run.
MAX_NETWORK_SECONDS = 0.015


class Outcome(NamedTuple):
    family: str
    is_noisy: bool
    error_ratio: float | None
    """The root-mean-square error of the worst row, divided by the tolerance. None if the call raised."""


def list_grid_edges(row_count: int, column_count: int) -> Edges:
    return sorted({(min(edge), max(edge)) for edge in CouplingMap.from_grid(row_count, column_count).get_edges()})


def list_fused_loop_edges(path_lengths: list[int]) -> Edges:
    """Return paths of `path_lengths` edges between qubits 0 and 1. Lengths 2, 10 and 10 give two heavy-hex loops."""
    edges, qubit_count = [], 2
    for length in path_lengths:
        path = [0, *range(qubit_count, qubit_count + length - 1), 1]
        edges += [(min(pair), max(pair)) for pair in itertools.pairwise(path)]
        qubit_count += length - 1
    return edges


def build_kicked_ising(edges: Edges, step_count: int) -> QuantumCircuit:
    """Return steps of RX(h) on every qubit and RZZ(-pi / 2) on every edge, which are Clifford at h = pi / 2."""
    circuit, kick = QuantumCircuit(max(map(max, edges)) + 1), Parameter("h")
    for _ in range(step_count):
        circuit.rx(kick, circuit.qubits)
        for edge in edges:
            circuit.rzz(-np.pi / 2, *edge)
    return circuit


def find_stabilizer(circuit: QuantumCircuit, qubits: list[int]) -> Pauli:
    """Return Z on `qubits`, conjugated by `circuit` with every parameter at pi / 2. The sign is dropped."""
    clifford = Clifford(circuit.assign_parameters([np.pi / 2] * circuit.num_parameters))
    initial = QiskitPauli((np.isin(range(circuit.num_qubits), qubits), np.zeros(circuit.num_qubits, bool)))
    label = initial.evolve(clifford, frame="s").to_label().lstrip("-")[::-1]
    return Pauli(tuple(qubit for qubit, axis in enumerate(label) if axis != "I"), label.replace("I", ""))


def _draw_edges(rng: np.random.Generator, is_noisy: bool, shapes: tuple[str, ...]) -> Edges:
    """Draw a graph of up to 9 qubits, or up to 7 if a density matrix must check it."""
    length = int(rng.integers(4, 7) if is_noisy else rng.integers(6, 10))
    match rng.choice(shapes):
        case "chain":
            return [(qubit, qubit + 1) for qubit in range(length - 1)]
        case "ring":
            return list_fused_loop_edges([2, length - 2])
        case "grid":
            return list_grid_edges(*rng.choice([(2, 2), (2, 3)] if is_noisy else [(2, 3), (2, 4), (3, 3)]).tolist())
    return list_fused_loop_edges([int(rng.integers(1, 3)), *rng.integers(2, 4 if is_noisy else 5, size=2).tolist()])


def _build_layers(rng: np.random.Generator, edges: Edges, max_layer_count: int) -> QuantumCircuit:
    """Draw layers of one input rotation on each qubit and one gate type on each edge."""
    qubit_count = max(map(max, edges)) + 1
    circuit, inputs = QuantumCircuit(qubit_count), ParameterVector("x", qubit_count)
    gate, strength, offset = rng.choice(["rzz", "rzz", "rxx", "cz"]), rng.uniform(0.2, 1.0), rng.choice([0, 0.5])
    for _ in range(rng.integers(2, 1 + max_layer_count)):
        for qubit in range(qubit_count):
            getattr(circuit, rng.choice(["rx", "ry"]))(inputs[qubit] + rng.uniform(0, offset), qubit)
        for edge in edges:
            getattr(circuit, gate)(*([] if gate == "cz" else [strength]), *edge)
    return circuit


def _build_evaluation(circuit: QuantumCircuit, rows: Floats, paulis: list[Pauli], noises: list | None) -> Evaluate:
    batch = as_feature_map(circuit).encode(rows)
    return lambda tolerance: Simulator(noise=noises, tolerance=tolerance, n_jobs=1).expectations(batch, paulis)


def _draw_kicks(rng: np.random.Generator) -> Floats:
    return np.pi / 2 - rng.choice([0.03, 0.3, 0.8]) * np.linspace(0, 1, 4)[:, None]


def draw_near_clifford(rng: np.random.Generator, noises: list | None) -> Evaluate:
    """Perturb a random Clifford circuit, and read its stabilisers or strings that only the perturbation reaches."""
    edges = _draw_edges(rng, bool(noises), ("chain", "ring", "grid", "fused"))
    circuit, kick = QuantumCircuit(max(map(max, edges)) + 1), Parameter("h")
    for _ in range(rng.integers(2, 4)):
        for qubit in range(circuit.num_qubits):
            getattr(circuit, rng.choice(["rx", "ry"]))(kick + rng.choice([0, 0, np.pi / 2]), qubit)
        for edge in edges:
            circuit.cz(*edge)
    stabilizer = find_stabilizer(circuit, [int(rng.integers(circuit.num_qubits))])
    paulis = [stabilizer]
    if rng.random() < 0.5:
        paulis = [Pauli(stabilizer.qubits, axis + stabilizer.axes[1:]) for axis in "XYZ"]
    return _build_evaluation(circuit, _draw_kicks(rng), paulis, noises)


def draw_long_string(rng: np.random.Generator, noises: list | None) -> Evaluate:
    edges = _draw_edges(rng, bool(noises), ("chain", "ring", "grid", "grid"))
    if rng.random() < 0.5:
        circuit = build_kicked_ising(edges, int(rng.integers(2, 4)))
        qubits = rng.choice(circuit.num_qubits, rng.integers(1, 3), replace=False).tolist()
        return _build_evaluation(circuit, _draw_kicks(rng), [find_stabilizer(circuit, qubits)], noises)
    circuit = _build_layers(rng, edges, 4)
    parity = Pauli(tuple(range(circuit.num_qubits)), "Z" * circuit.num_qubits)
    return _build_evaluation(circuit, rng.normal(0, 0.3, (4, circuit.num_qubits)), [parity], noises)


def draw_fused_loops(rng: np.random.Generator, noises: list | None) -> Evaluate:
    """Read one-qubit operators on two loops that share a path, where each loop alone may contribute nothing."""
    circuit = build_kicked_ising(_draw_edges(rng, bool(noises), ("fused",)), int(rng.integers(2, 4 if noises else 5)))
    qubits = range(circuit.num_qubits) if rng.random() < 0.5 else [int(rng.integers(circuit.num_qubits))]
    kicks = _draw_kicks(rng) if rng.random() < 0.6 else rng.uniform(0.1, 0.8, (4, 1))
    return _build_evaluation(circuit, kicks, [Pauli((qubit,), "Z") for qubit in qubits], noises)


def draw_outlier_rows(rng: np.random.Generator, noises: list | None) -> Evaluate:
    circuit = _build_layers(rng, _draw_edges(rng, bool(noises), ("chain", "ring", "grid", "fused")), 4)
    rows = rng.normal(0, 0.05, (24, circuit.num_qubits))
    rows[rng.choice(len(rows), 2)] += rng.uniform(0.5, 1.5)
    paulis = [Pauli((qubit,), axis) for qubit in range(circuit.num_qubits) for axis in rng.choice(["Z", "XYZ"])]
    return _build_evaluation(circuit, rows, paulis, noises)


def draw_weighted_sum(rng: np.random.Generator, noises: list | None) -> Evaluate:
    edges = _draw_edges(rng, bool(noises), ("chain", "chain", "ring", "fused"))
    circuit, scale = _build_layers(rng, edges, 3 if noises else 5), rng.choice([0.3, 1, 10])
    terms = [("ZZ", list(edge), scale) for edge in edges]
    terms += [("X", [qubit], scale * rng.normal()) for qubit in range(circuit.num_qubits)]
    pub = (
        circuit,
        SparsePauliOp.from_sparse_list(terms, circuit.num_qubits),
        rng.normal(0, 0.3, (4, circuit.num_qubits)),
    )
    return lambda tolerance: (
        Estimator(Simulator(noise=noises, tolerance=tolerance, n_jobs=1)).run([pub]).result()[0].data.evs
    )


def draw_streamed_reservoir(rng: np.random.Generator, noises: list | None) -> Evaluate:
    """Stream small inputs and then large ones. Without noise, resetting the first qubit is the only dissipation."""
    qubit_count, angle, drive = int(rng.integers(4, 6)), rng.uniform(0.1, 0.7), Parameter("u")
    circuit = QuantumCircuit(qubit_count)
    if not noises:
        circuit.reset(0)
    circuit.rx(drive, circuit.qubits)
    for qubit in range(qubit_count - (rng.random() < 0.8)):
        circuit.rzz(angle, qubit, (qubit + 1) % qubit_count)
    series = np.concatenate([rng.uniform(0, 0.05, 10), rng.uniform(0.2, rng.uniform(0.3, 1.2), 8)])
    chunks, damping = np.array_split(series, rng.choice([1, 3, 18])), noises and noise.AmplitudeDamping(0.2)

    def compute_values(tolerance: float | None) -> Floats:
        backend = Simulator(tolerance=tolerance, n_jobs=1)
        reservoir = CircuitReservoir(circuit, observables=["Z"], noise=damping, backend=backend)
        outputs, state = [], None
        for chunk in chunks if tolerance else [series]:
            values, state = reservoir.run(chunk, state)
            outputs.append(values)
        return np.vstack(outputs)

    return compute_values


FAMILIES = {
    "near-Clifford": draw_near_clifford,
    "long strings": draw_long_string,
    "fused loops": draw_fused_loops,
    "outlier rows": draw_outlier_rows,
    "weighted sums": draw_weighted_sum,
    "streamed reservoirs": draw_streamed_reservoir,
}


def check_case(seed: int) -> Outcome:
    """Run the case of `seed` with the truncated network forced, and compare it with an exact method.

    Graphs this small would be contracted exactly, so half of the cases force the boundary that wide graphs use.
    """
    rng, family = np.random.default_rng(seed), list(FAMILIES)[seed % len(FAMILIES)]
    is_noisy, tolerance, uses_boundary = rng.random() < 1 / 3, float(rng.choice(TOLERANCES)), rng.random() < 0.5
    noises = [noise.AmplitudeDamping(0.005), noise.Depolarizing(0.01, 2)] if is_noisy else None
    evaluate = FAMILIES[family](rng, noises)
    with ExitStack() as patches:
        patches.enter_context(mock.patch.object(method_registry, "METHODS", [network_method.TRUNCATED]))
        patches.enter_context(mock.patch.object(network_method, "_CALL_SECONDS", MAX_NETWORK_SECONDS))
        if uses_boundary:
            patches.enter_context(mock.patch.object(loops, "is_exact_contraction_cheaper", return_value=False))
        try:
            values = evaluate(tolerance)
        except ResourceError:
            return Outcome(family, is_noisy, None)
    squares = np.square(values - evaluate(None)).reshape(len(values), -1)
    error = np.nan_to_num(np.sqrt(squares.mean(axis=1)), nan=math.inf).max()
    return Outcome(family, is_noisy, float(error / tolerance))
