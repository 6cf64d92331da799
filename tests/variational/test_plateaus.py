import numpy as np
import pytest
from matplotlib.figure import Figure
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate, efficient_su2, n_local
from qiskit.quantum_info import SparsePauliOp, Statevector

from ketlearn.backends import Simulator
from ketlearn.noise import BitFlip
from ketlearn.variational import diagnose, ising_ansatz, ising_generators


def build_pauli_observable(label, n):
    return SparsePauliOp.from_sparse_list([(label, range(len(label)), 1)], n)


def assert_sample_matches_prediction(diagnosis):
    assert diagnosis.sampled_variance == pytest.approx(diagnosis.predicted_variance, rel=0.15)
    assert diagnosis.sampled_gradient_variances[diagnosis.middle_weight] == pytest.approx(
        diagnosis.predicted_gradient_variance, rel=0.2
    )


@pytest.mark.parametrize("state", ["++++", Statevector.from_label("++++")])
def test_shared_angles_give_sum_generators(state):
    diagnosis = diagnose(ising_ansatz(4, 30), ising_generators(4)[0], state, n_samples=2000)
    assert (diagnosis.algebra_dim, diagnosis.plateau, diagnosis.plateau_when_larger) == (16, False, False)
    assert diagnosis.predicted_gradient_variance == pytest.approx(4.3022, abs=1e-4)
    assert_sample_matches_prediction(diagnosis)


def test_evolution_gates_after_fixed_preparation_give_known_variance():
    generators = ising_generators(4) * 20
    circuit = QuantumCircuit(4)
    circuit.h(range(4))
    for angle, generator in zip(ParameterVector("t", 40), generators, strict=True):
        circuit.append(PauliEvolutionGate(generator, angle), range(4))
    assert diagnose(circuit, generators[0], n_samples=8).predicted_variance == pytest.approx(11 / 15)


def test_clifford_gates_conjugate_generators():
    assert diagnose(n_local(5, "ry", "cz", "linear", 12), build_pauli_observable("Z", 5), n_samples=8).algebra_dim == 30
    diagnosis = diagnose(n_local(3, ["ry", "rz"], "ecr", "linear", 16), build_pauli_observable("Z", 3), n_samples=2000)
    assert diagnosis.predicted_variance == pytest.approx(1 / 9)
    assert_sample_matches_prediction(diagnosis)


def test_other_fixed_gates_count_as_generators():
    assert diagnose(n_local(3, "ry", "ccx", "linear", 2), build_pauli_observable("Z", 3), n_samples=8).algebra_dim > 28


def test_hardware_efficient_circuit_has_plateau_only_when_deep():
    shallow = diagnose(efficient_su2(8, entanglement="pairwise", reps=2), build_pauli_observable("Z", 8), n_samples=128)
    deep = diagnose(efficient_su2(8, entanglement="pairwise", reps=25), build_pauli_observable("Z", 8), n_samples=128)
    assert (shallow.plateau, deep.plateau, deep.plateau_when_larger) == (False, True, True)
    assert str(deep).startswith("A barren plateau is expected")


def test_global_cost_has_plateau_despite_small_algebra():
    circuit = n_local(14, ["ry", "rx", "ry"], [], reps=0)
    assert diagnose(circuit, build_pauli_observable("Z" * 14, 14), n_samples=64).plateau
    assert not diagnose(circuit, build_pauli_observable("Z", 14), n_samples=64).plateau


def test_large_algebra_predicts_plateau_when_larger():
    diagnosis = diagnose(ising_ansatz(6, 20, True, True), ising_generators(6, closed=True)[0], "+" * 6, n_samples=64)
    assert (diagnosis.algebra_dim, diagnosis.plateau, diagnosis.plateau_when_larger) == (425, False, True)


def test_longitudinal_field_causes_plateau():
    cost = ising_generators(8)[0]
    tfim, ltfim = (
        diagnose(ising_ansatz(8, 32, extra), cost, "+" * 8, n_samples=64, max_dim=300) for extra in (False, True)
    )
    assert (tfim.plateau, ltfim.plateau) == (False, True)
    axes = tfim.plot(Figure().subplots())
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), tfim.sampled_gradient_variances)


@pytest.mark.parametrize("backend", [Simulator(shots=100), Simulator(noise=BitFlip(0.1))])
def test_sampling_or_noisy_backend_raises_value_error(backend):
    with pytest.raises(ValueError, match="no shots and no noise"):
        diagnose(ising_ansatz(2, 1), ising_generators(2)[0], backend=backend)
