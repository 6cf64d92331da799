"""Hamiltonian reservoirs and weak measurement, against SciPy's matrix exponential and closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import DensityMatrix, Kraus, Operator, SparsePauliOp, random_pauli_list
from scipy.linalg import expm
from scipy.sparse import csr_array, eye_array, kron
from scipy.sparse.linalg import expm_multiply

import ketlearn
from ketlearn.backends import Simulator, Twin
from ketlearn.noise import AmplitudeDamping
from ketlearn.reservoirs import (
    CircuitReservoir,
    HamiltonianReservoir,
    IsingReservoir,
    ReservoirRegressor,
    WeakMeasurement,
)
from workloads.mock_ibm_service import make_chip

U = np.array([[0.3, -0.7], [1.1, 0.2], [-0.4, 0.9]])
DAMPING = Kraus([np.diag([1, 0.8**0.5]), np.array([[0, 0.2**0.5], [0, 0]])])


def draw_pauli_sum(n_qubits, seed, n_terms=6, is_real=False):
    paulis = random_pauli_list(n_qubits, 8 * n_terms, seed=seed, phase=False)
    paulis = [p for p in paulis if not (is_real and p.to_label().count("Y") % 2)][:n_terms]
    return SparsePauliOp(paulis, np.random.default_rng(seed).normal(size=n_terms))


def build_lowering_operator(qubit, n_qubits):
    return SparsePauliOp.from_sparse_list([("X", [qubit], 0.5), ("Y", [qubit], 0.5j)], n_qubits)


def compute_qubit_expectations(state, axes="XYZ"):
    return [state.expectation_value(SparsePauliOp(axis), [q]).real for axis in axes for q in range(state.num_qubits)]


def evolve_lindblad(state, hamiltonian, jumps, time):
    h, identity = csr_array(hamiltonian.to_matrix()), eye_array(state.dim)
    generator = -1j * (kron(h, identity) - kron(identity, h.T))
    for jump in (csr_array(operator.to_matrix()) for operator in jumps):
        loss = jump.conj().T @ jump
        generator += kron(jump, jump.conj()) - (kron(loss, identity) + kron(identity, loss.T)) / 2
    return DensityMatrix(expm_multiply(time * generator.tocsr(), state.data.ravel()).reshape(state.dim, -1))


@pytest.mark.parametrize(
    ("n_qubits", "rate", "is_damped", "time"),
    [(1, 1, False, 0.7), (2, 40, False, 1), (4, 0.3, True, 3), (2, 0, False, 1), (5, 0, False, 1), (3, 0, True, 9),
     (6, 0, True, 0.1), (1, 0, True, 70)],
)  # fmt: skip
def test_features_match_lindblad_master_equation(n_qubits, rate, is_damped, time):
    h0, *drives = (draw_pauli_sum(n_qubits, seed) for seed in range(3))
    mixed = draw_pauli_sum(n_qubits, 3, 2) + 1j * draw_pauli_sum(n_qubits, 4, 1)
    jumps = [rate**0.5 * build_lowering_operator(0, n_qubits), 0.3 * mixed] if rate else []
    noise = AmplitudeDamping(0.2) if is_damped else None
    reservoir = HamiltonianReservoir(h0, drives, jumps, time, 2, observables=list("XYZ"), noise=noise)
    state, expected = DensityMatrix.from_label("0" * n_qubits), []
    for u in U:
        for node in range(2):
            state = evolve_lindblad(state, h0 + u[0] * drives[0] + u[1] * drives[1], jumps, time / 2)
            for qubit in range(n_qubits * is_damped * node):
                state = state.evolve(DAMPING, [qubit])
            expected.append(compute_qubit_expectations(state))
    first, reservoir_state = reservoir.run(np.stack([U[:1], -U[:1]]))
    second, _ = reservoir.run(np.stack([U[1:], -U[1:]]), reservoir_state)
    assert_allclose(np.vstack([first[0], second[0]]), np.reshape(expected, (3, -1)), atol=1e-10)


def test_spontaneous_decay_matches_closed_form():
    excited = QuantumCircuit(1)
    excited.x(0)
    reservoir = HamiltonianReservoir("Z", "Z", np.array([[0, 0.5], [0, 0]]), time=2, initial=excited)
    assert_allclose(reservoir.fit_transform([1, 2, 3])[:, 0], 1 - 2 * np.exp(-0.5 * np.arange(1, 4)), atol=1e-13)


@pytest.mark.parametrize(("n_qubits", "is_real"), [(4, True), (5, False), (7, True)])
def test_evolution_gates_in_a_step_are_exact(n_qubits, is_real):
    hamiltonian, u = draw_pauli_sum(max(4, n_qubits - 1), 0, 9, is_real), Parameter("u")
    qubits, step = list(range(n_qubits))[::-1][: hamiltonian.num_qubits], QuantumCircuit(n_qubits)
    step.rx(u, 0)
    step.rzz(2 * u, 0, n_qubits - 1)
    step.cx(0, 1)
    for time in (u, 0.4, u**2):
        step.append(PauliEvolutionGate(hamiltonian, time), qubits)
        step.barrier(label="read")
    step.reset(1)
    step.append(PauliEvolutionGate(hamiltonian, 0.3), qubits)
    state, expected = DensityMatrix.from_label("0" * n_qubits), []
    for value in U[:, 0]:
        for instruction in step.assign_parameters([value]).data:
            operation, qubit_indices = (
                instruction.operation,
                [step.find_bit(qubit).index for qubit in instruction.qubits],
            )
            if operation.name == "PauliEvolution":
                operation = Operator(expm(-1j * float(operation.time) * hamiltonian.to_matrix()))
            if instruction.name == "barrier":
                expected.append(compute_qubit_expectations(state))
            state = state.evolve(operation, qubit_indices)
        expected.append(compute_qubit_expectations(state))
    features = CircuitReservoir(step, observables=list("XYZ")).fit_transform(U[:, 0])
    assert_allclose(features, np.reshape(expected, (3, -1)), atol=1e-11)


def test_ising_evolution_gate_matches_dense_unitary():
    reservoir = IsingReservoir(8, n_virtual_nodes=3, observables=["Z", "XY"])
    ((step, _),) = reservoir.lowered(1)
    in_gates = step._replace(program=step.program.in_gates())
    assert step.program.has_evolution
    assert not in_gates.program.has_evolution
    expected, _ = Simulator().trajectories([in_gates], np.abs(U[None, :, 1:]))
    assert_allclose(reservoir.fit_transform(np.abs(U[:, 1])), expected[0], atol=1e-11)


def test_trotter_error_is_second_order_and_twin_matches_simulator():
    reservoir = HamiltonianReservoir(
        SparsePauliOp(["ZZ", "IX"], [0.7, 0.4]), ["XI", "IY"], [build_lowering_operator(0, 2)], 0.5
    )
    exact = reservoir.fit_transform(U)
    coarse, fine = (np.abs(reservoir.set_params(trotter_steps=k).fit_transform(U) - exact).max() for k in (3, 6))
    assert 3.5 < coarse / fine < 4.5
    with pytest.raises(ValueError, match="cannot run Lindblad jumps"):
        reservoir.set_params(backend=Twin(make_chip())).fit_transform(U)
    with pytest.raises(ValueError, match="set trotter_steps"):
        reservoir.set_params(jumps=(), trotter_steps=None).fit_transform(U)
    twin_features = reservoir.set_params(trotter_steps=2).fit_transform(U)
    assert_allclose(twin_features, reservoir.set_params(backend=None).fit_transform(U), atol=1e-9)


def test_weak_measurement_trades_disturbance_for_shot_noise():
    quarters = np.full(2, np.pi / 4)
    reservoir = HamiltonianReservoir("I", "X", protocol=WeakMeasurement(0.6), trotter_steps=1)
    for backend in (Twin(make_chip()), None):
        assert_allclose(reservoir.set_params(backend=backend).fit_transform(quarters)[:, 0], [0, -0.8], atol=1e-9)
    reservoir.set_params(backend=Simulator(shots=100, random_state=0))
    first = reservoir.fit_transform(np.full((2000, 1, 1), np.pi / 4))
    assert first.std() == pytest.approx(0.1 / 0.6, rel=0.06)


def test_saved_regressor_recalls_previous_input(tmp_path):
    jumps = [build_lowering_operator(qubit, 3) for qubit in range(3)]
    reservoir = HamiltonianReservoir(draw_pauli_sum(3, 0), draw_pauli_sum(3, 1), jumps, observables=list("XYZ"))
    u = np.random.default_rng(0).uniform(size=300)
    model = ReservoirRegressor(reservoir).fit(u, np.roll(u, 1))
    ketlearn.save(model, tmp_path / "model")
    assert np.corrcoef(ketlearn.load(tmp_path / "model").predict(u)[1:], u[:-1])[0, 1] > 0.7
    assert reservoir.echo_state(u[:60]).holds


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"drives": ["XI", "IX"]}, "2 drives, but the data has 1"),
        ({"drives": "X"}, "acts on 1 qubits"),
        ({"h0": SparsePauliOp("ZZ", 1j)}, "must be Hermitian"),
        ({"jumps": np.eye(3)}, r"2\^n x 2\^n"),
        ({"time": 1e9}, "Scale the inputs or the operator"),
        ({"h0": "Z" * 30, "drives": "X" * 30, "observables": "Z" * 30}, "memory budget"),
    ],
)
def test_invalid_parameters_raise_with_their_cause(settings, message):
    with pytest.raises((ValueError, ketlearn.ResourceError), match=message):
        HamiltonianReservoir(**{"h0": "ZZ", "drives": "XI"} | settings).fit_transform([0.1])


def test_measured_bit_controls_later_gates(tmp_path):
    step, u = QuantumCircuit(2, 1), Parameter("u")
    step.reset([0, 1])
    step.ry(u, 0)
    step.measure(0, 0)
    with step.if_test((0, 1)) as otherwise:
        step.rx(2 * u, 1)
    with otherwise:
        step.ry(0.4, 1)
    ones = np.sin(U[:, 0] / 2) ** 2
    expected = np.c_[1 - 2 * ones, ones * np.cos(2 * U[:, 0]) + (1 - ones) * np.cos(0.4)]
    ketlearn.save(CircuitReservoir(step), tmp_path / "step")
    for backend in (None, Twin(make_chip())):
        reservoir = ketlearn.load(tmp_path / "step").set_params(backend=backend)
        assert_allclose(reservoir.fit_transform(U[:, 0]), expected, atol=1e-9)
    step.h(0)
    with step.if_test((0, 1)):
        step.x(1)
    with pytest.raises(ValueError, match="must follow the measurement"):
        CircuitReservoir(step).fit(U[:, 0])
