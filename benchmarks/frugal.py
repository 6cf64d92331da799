"""Fewer shots and less bias: the Fisher kernel row by row, shadows, extrapolation, and molecular energies."""

from itertools import combinations, product

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import SparsePauliOp
from qiskit_ibm_runtime.fake_provider import FakeFez, FakeSherbrooke, FakeTorino
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler

from benchmarks.harness import get_data_directory
from ketlearn.backends import Twin, estimate_cost
from ketlearn.backends.device.experiments.shadows import MAX_SHADOW_HITS, select_shadow_bases
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.circuits.program import Pauli
from ketlearn.datasets import read_hamiltonian
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import FisherKernel, ProjectedKernel
from ketlearn.variational import minimize_energy

ACCURACY = 1.6e-3
ROWS = StandardScaler().fit_transform(load_breast_cancer().data)


def load_calibrations():
    return (Twin(backend_class()).noise for backend_class in (FakeFez, FakeTorino, FakeSherbrooke))


def compute_rms(values):
    return float(np.sqrt(np.mean(values**2)))


def bench_fisher():
    """Compare the two Fisher protocols. The cost is for all 569 rows. The error per entry is independent of the row
    count, and is measured on 24.
    """
    rows = ROWS[::24]
    for noise, scale in product(load_calibrations(), (0.3, 1.0)):
        feature_map, results = AlternatingMap(scale=scale), []
        exact = FisherKernel(feature_map)(rows)
        for protocol in ("pairwise", "amplitudes"):
            expected, *draws = (
                FisherKernel(feature_map, Twin(noise, shots, random_state=seed, fisher_protocol=protocol))(rows)
                for shots, seed in ((None, 0), (4096, 0), (4096, 1))
            )
            cost = estimate_cost(FisherKernel(feature_map), ROWS, backend=Twin(noise, 4096, fisher_protocol=protocol))
            results.append((cost.seconds, compute_rms(draws - expected), compute_rms(expected - exact)))
        (pair_seconds, pair_std, pair_bias), (seconds, std, bias) = results
        yield {
            "device": noise.name,
            "scale": scale,
            "pairwise, h": pair_seconds / 3600,
            "by rows, h": seconds / 3600,
            "ratio of spreads": std / pair_std,
            "saving at equal spread": pair_seconds / seconds * (pair_std / std) ** 2,
            "pairwise bias": pair_bias,
            "bias by rows": bias,
        }


def bench_shadows():
    """Count the shots, in units of `shots` and before packing, that measure every two-qubit Pauli string
    equally often.
    """
    for n_qubits in (6, 12, 30):
        pairs = product(combinations(range(n_qubits), 2), product("XYZ", repeat=2))
        paulis = [Pauli(qubits, "".join(axes)) for qubits, axes in pairs]
        fixed, shadows = (
            len(group_measurement_settings(paulis)),
            len(select_shadow_bases(paulis, MAX_SHADOW_HITS)) / MAX_SHADOW_HITS,
        )
        yield {"qubits": n_qubits, "fixed bases": fixed, "shadows": shadows}


def bench_extrapolation():
    """Measure the root-mean-square bias of the Bloch vectors of 20 rows on 6 qubits."""
    rows = ROWS[::29, :6]
    for noise, layers in product(load_calibrations(), (10, 20, 40)):
        backends = None, Twin(noise, mitigate="readout"), Twin(noise, mitigate="zne")
        exact, *results = (
            ProjectedKernel(AlternatingMap(layers), backend=backend).readings(rows) for backend in backends
        )
        readout, zne = (compute_rms(readings - exact) for readings in results)
        yield {"device": noise.name, "layers": layers, "readout": readout, "zne": zne, "ratio": zne / readout}


def read_molecule(name):
    return read_hamiltonian(get_data_directory() / "hamiltonians" / f"{name}.txt")


def summarize_runs(runs):
    return {
        "reached": sum(run.stopped_by == "target" for run in runs),
        "iterations": float(np.median([run.n_iterations for run in runs])),
        "shots": float(np.median([run.shots for run in runs])),
    }


def bench_helium():
    """Minimise tapered He2+ to 1.6 millihartree, and report the medians of ten random starts."""
    hamiltonian, target = read_molecule("he2plus_631g_tapered"), -4.93025062 + ACCURACY
    for rule in ("gcans", "gcans-published"):
        runs = [minimize_energy(hamiltonian, None, rule, target=target, random_state=seed) for seed in range(10)]
        yield {"rule": rule} | summarize_runs(runs)


def build_excitation_ansatz(hamiltonian, n_electrons):
    """Build the Hartree-Fock state, then one rotation for each excitation that `hamiltonian` couples to it."""
    circuit, occupied = QuantumCircuit(hamiltonian.num_qubits), 2**n_electrons - 1
    circuit.x(range(n_electrons))
    couplings = hamiltonian.to_matrix(sparse=True)[:, occupied].toarray().ravel()
    for state in np.flatnonzero(np.abs(couplings) > 1e-4):
        if qubits := [qubit for qubit in range(circuit.num_qubits) if (state ^ occupied) >> qubit & 1]:
            generator = SparsePauliOp("X" * (len(qubits) - 1) + "Y", 0.5)
            circuit.append(PauliEvolutionGate(generator, Parameter(f"t{state:04}")), qubits)
    return circuit


def bench_lithium_hydride():
    """Minimise LiH on 12 qubits to 1.6 millihartree, from the Hartree-Fock state."""
    hamiltonian = read_molecule("lih_sto3g")
    ansatz = build_excitation_ansatz(hamiltonian, 4)
    params = {"initial": np.zeros(ansatz.num_parameters), "target": -7.88240341 + ACCURACY}
    yield {"weights": ansatz.num_parameters} | summarize_runs([minimize_energy(hamiltonian, ansatz, **params)])
