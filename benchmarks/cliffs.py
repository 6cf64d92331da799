"""Unusually large inputs. Each must finish in seconds, or raise ResourceError immediately."""

from functools import partial

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, UnitaryGate
from qiskit.quantum_info import PauliList, SparsePauliOp, random_density_matrix
from scipy.linalg import dft

from benchmarks.harness import time_single_run
from ketlearn import ResourceError
from ketlearn.certification import sample_statistic
from ketlearn.datasets import make_xor
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import QSVC, DualQSVC, FidelityKernel, FisherKernel


def make_rows(n_rows, n_columns):
    return np.random.default_rng(0).uniform(size=(n_rows, n_columns))


def prepare_deep_fisher_gram(n_layers):
    return partial(FisherKernel(AlternatingMap(layers=n_layers)), make_rows(8, 10))


def prepare_commuting_terms_gram(n_terms):
    rng, circuit = np.random.default_rng(0), QuantumCircuit(14)
    z = 1 + rng.choice(2**14 - 1, (n_terms, 1), replace=False) >> np.arange(14) & 1
    operator = SparsePauliOp(PauliList.from_symplectic(z, 0 * z), rng.normal(size=n_terms))
    circuit.h(circuit.qubits)
    circuit.append(PauliEvolutionGate(operator, Parameter("x")), circuit.qubits)
    return partial(FidelityKernel(circuit), make_rows(8, 1))


def prepare_unitary_gate_gram(n_qubits):
    circuit, x = QuantumCircuit(n_qubits), Parameter("x")
    circuit.ry(x, circuit.qubits)
    circuit.append(UnitaryGate(dft(2**n_qubits, "sqrtn"), check_input=False), circuit.qubits)
    circuit.rz(x, circuit.qubits)
    return partial(FidelityKernel(circuit), make_rows(8, 1))


def prepare_dual_svm_fit(n_rows):
    return partial(DualQSVC().fit, *make_xor(n_rows, random_state=0))


def prepare_multiclass_fit(n_classes):
    rng, y = np.random.default_rng(0), np.arange(5 * n_classes) % n_classes
    return partial(QSVC().fit, rng.normal(size=(n_classes, 4))[y] + 0.1 * rng.normal(size=(len(y), 4)), y)


def prepare_qutrit_sampling(copies, draws=10):
    states = [random_density_matrix(3, seed=seed) for seed in range(2)]
    return partial(sample_statistic, states, copies=copies, draws=draws, random_state=0)


# Each case, a small size that loads its compiled code, and the size that is timed.
CASES = {
    "Fisher kernel on 10 qubits, by layers": (prepare_deep_fisher_gram, 5, 100),
    "commuting terms on 14 qubits": (prepare_commuting_terms_gram, 50, 5000),
    "UnitaryGate, by qubits": (prepare_unitary_gate_gram, 9, 11),
    "DualQSVC, by rows": (prepare_dual_svm_fit, 100, 3000),
    "QSVC, by classes": (prepare_multiclass_fit, 14, 200),
    "10 draws on two qutrits, by copies": (prepare_qutrit_sampling, 10, 160),
    "100,000 draws on two qutrits, by copies": (partial(prepare_qutrit_sampling, draws=100_000), None, 160),
}


def run_and_describe_outcome(function):
    try:
        function()
    except ResourceError as error:
        return str(error).split(". ")[0]
    return "ran"


def bench_cliffs():
    for name, (prepare_case, warm_up_size, size) in CASES.items():
        if warm_up_size:
            prepare_case(warm_up_size)()
        seconds, result = time_single_run(partial(run_and_describe_outcome, prepare_case(size)))
        yield {"case": name, "size": size, "seconds": seconds, "outcome": result}
