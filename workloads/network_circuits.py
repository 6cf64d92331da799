"""Random circuits on chains, rings, grids and heavy-hex lattices, narrow enough for a state vector to check."""

import numpy as np
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.transpiler import CouplingMap

from ketlearn import noise
from ketlearn.backends import Simulator
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import as_feature_map
from ketlearn.reservoirs import CircuitReservoir

GATES = {"ising": ["rzz"], "xy": ["rxx", "ryy"], "heisenberg": ["rxx", "ryy", "rzz"], "cz": ["cz"], "cx": ["cx"]}


def list_edges(coupling_map):
    return sorted({tuple(sorted(edge)) for edge in coupling_map.get_edges()})


def list_one_qubit_paulis(n_qubits, axes="XYZ"):
    return [Pauli((qubit,), axis) for qubit in range(n_qubits) for axis in axes]


def build_lattice_circuit(edges, layers, seed=0):
    """Return `layers` layers that rotate each qubit by its input plus a constant, and then couple each of `edges`."""
    rng, n_qubits = np.random.default_rng(seed), max(map(max, edges)) + 1
    x, circuit = ParameterVector("x", n_qubits), QuantumCircuit(n_qubits)
    for _ in range(layers):
        for qubit in range(n_qubits):
            circuit.rx(x[qubit] + rng.uniform(0.1, 0.6), qubit)
        for edge in edges:
            circuit.rzz(0.7, *edge)
    return circuit


def draw_random_case(seed, topologies=("chain", "ring", "grid", "heavy-hex"), max_layers=10, lengths=(10, 17)):
    """Return a batch of 16 rows of a random circuit, Pauli strings, and a tolerance."""
    rng = np.random.default_rng(seed)
    topology, length = rng.choice(topologies), int(rng.integers(*lengths))
    coupling_map = {
        "chain": CouplingMap.from_line(length),
        "ring": CouplingMap.from_ring(length),
        "grid": CouplingMap.from_grid(int(rng.integers(2, 5)), 4),
        "heavy-hex": CouplingMap.from_heavy_hex(3),
    }[topology]
    edges, n_qubits = list_edges(coupling_map), coupling_map.size()
    if rng.random() < 0.5:
        edges = [edges[k] for k in rng.permutation(len(edges))]
    names = GATES[rng.choice(list(GATES), p=[0.4, 0.15, 0.15, 0.15, 0.15])]
    strength, max_offset = rng.uniform(0.1, 1) / min(2, len(names)), rng.uniform(0.2, 1.2)
    x, circuit = ParameterVector("x", n_qubits), QuantumCircuit(n_qubits)
    for _ in range(rng.integers(2, 1 + (min(5, max_layers) if topology == "grid" else max_layers))):
        for qubit in range(n_qubits):
            getattr(circuit, rng.choice(["rx", "ry"]))(x[qubit] + rng.uniform(0, max_offset), qubit)
        for edge in edges:
            angle = strength * rng.uniform(0.5, 1)
            for name in names:
                parameters = [angle] if name.startswith("r") else []
                getattr(circuit, name)(*parameters, *edge)
    choices = list_one_qubit_paulis(n_qubits), [Pauli(edge, "ZZ") for edge in edges], list_one_qubit_paulis(1, "Z")
    paulis = choices[rng.choice(3, p=[0.6, 0.25, 0.15])]
    batch = as_feature_map(circuit).encode(0.3 * rng.normal(size=(16, n_qubits)))
    return batch, paulis, float(rng.choice([3e-2, 1e-2, 1e-3, 1e-4]))


def build_damped_reservoir(n_qubits, is_ring=False, **simulator_params):
    """Return a noisy reservoir on a chain of `n_qubits`, or on a ring if `is_ring`."""
    drive, circuit = Parameter("u"), QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.rx((1 + qubit % 3) * drive / 2, qubit)
    for qubit in range(n_qubits if is_ring else n_qubits - 1):
        circuit.rzz(0.4, qubit, (qubit + 1) % n_qubits)
    noises = [noise.AmplitudeDamping(0.3), noise.ReadoutError(0.01, 0.03)]
    observables = ["Z", "X", "ZZ".rjust(n_qubits, "I")]
    return CircuitReservoir(circuit, observables=observables, noise=noises, backend=Simulator(**simulator_params))
