"""Feedback in the compiled loop, against loops written with Qiskit, and against the step-by-step route."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Kraus, Operator, SparsePauliOp
from scipy.linalg import expm

import ketlearn
from ketlearn.backends import Simulator, Twin
from ketlearn.datasets import lorenz
from ketlearn.noise import AmplitudeDamping
from ketlearn.reservoirs import (
    CircuitReservoir,
    FeedbackReservoir,
    HamiltonianReservoir,
    IsingReservoir,
    NoiseInducedReservoir,
    ReservoirEnsemble,
    ReservoirForecaster,
    ReservoirRegressor,
    WeakMeasurement,
    diverse_ensemble,
)
from tests.reservoirs.test_hamiltonian import (
    DAMPING,
    build_lowering_operator,
    compute_qubit_expectations,
    draw_pauli_sum,
    evolve_lindblad,
)
from workloads.mock_ibm_service import make_chip

U = np.random.default_rng(0).uniform(size=100)
H0, *DRIVES = (draw_pauli_sum(2, seed) for seed in range(3))


class StepwiseSimulator(Simulator):
    """A simulator subclass, which is called once per step because it may override what a step does."""

    n_calls = 0

    def trajectories(self, *arguments, **settings):
        self.n_calls += 1
        return super().trajectories(*arguments, **settings)


def apply_to_each_qubit(state, channel):
    for qubit in range(state.num_qubits):
        state = state.evolve(channel, [qubit])
    return state


def build_circuit_case():
    step, (a, b) = QuantumCircuit(2), ParameterVector("u", 2)
    step.ry(a.sin() + (b / 3).tan() * (a / 9).arcsin() - (b / 9).arccos() + (a * b).cos(), 0)
    step.cx(0, 1)
    step.rx(-((b.abs() + 1).log() ** 1.5) + a.exp() / (2 + b.arctan()) + (a - 0.5).sign(), 1)

    def advance_state(state, u):
        state = apply_to_each_qubit(state.evolve(step.assign_parameters(u)), DAMPING)
        return state, compute_qubit_expectations(state, "Z")

    return CircuitReservoir(step, noise=AmplitudeDamping(0.2)), "00", 2, 2, advance_state


def build_noise_induced_case():
    """Its observable joins two pairs that never interact, and is a sum."""
    observable = SparsePauliOp(["IZZI", "IIIZ"], [2, -1])

    def advance_state(state, u):
        step = QuantumCircuit(4)
        step.rx(np.pi * u[0], range(4))
        step.rzz(np.pi * u[0], [0, 2], [1, 3])
        state = apply_to_each_qubit(state.evolve(Operator(step)), DAMPING)
        return state, [state.expectation_value(observable).real]

    return NoiseInducedReservoir(4, noise=AmplitudeDamping(0.2), observables=observable), "++++", 1, 1, advance_state


def build_ising_case():
    couplings = np.random.default_rng(1).uniform(-0.5, 0.5, (4, 4))
    terms = [("XX", (i, j), couplings[i, j]) for j in range(4) for i in range(j)] + [("Z", [q], 0.5) for q in range(4)]
    half = Operator(expm(-2j * SparsePauliOp.from_sparse_list(terms, 4).to_matrix()))

    def advance_state(state, u):
        amplitudes = np.sqrt([u.clip(0, 1)[0], 1 - u.clip(0, 1)[0]])
        rest = state.data[::2, ::2] + state.data[1::2, 1::2]
        middle = DensityMatrix(np.kron(rest, np.outer(amplitudes, amplitudes))).evolve(half)
        state = middle.evolve(half)
        return state, compute_qubit_expectations(middle, "Z") + compute_qubit_expectations(state, "Z")

    return IsingReservoir(4, n_virtual_nodes=2, couplings=couplings), "0000", 1, 8, advance_state


def build_lindblad_case():
    def advance_state(state, u):
        state = evolve_lindblad(state, H0 + u[0] * DRIVES[0] + u[1] * DRIVES[1], [build_lowering_operator(0, 2)], 1)
        return state, compute_qubit_expectations(state, "Z")

    return HamiltonianReservoir(H0, DRIVES, build_lowering_operator(0, 2)), "00", 2, 2, advance_state


def build_weak_measurement_case():
    coherence = 0.8
    back_action = Kraus([np.sqrt((1 + coherence) / 2) * np.eye(2), np.sqrt((1 - coherence) / 2) * np.diag([1, -1])])

    def advance_state(state, u):
        state = state.evolve(Operator(expm(-1j * (H0 + u[0] * DRIVES[0]).to_matrix())))
        return apply_to_each_qubit(state, back_action), compute_qubit_expectations(state, "Z")

    return HamiltonianReservoir(H0, DRIVES[0], protocol=WeakMeasurement(0.6)), "00", 1, 2, advance_state


def build_pure_state_case():
    def advance_state(state, u):
        state = state.evolve(Operator(expm(-0.1j * (H0 + u[0] * DRIVES[0]).to_matrix())))
        return state, compute_qubit_expectations(state, "Y")

    return HamiltonianReservoir(H0, DRIVES[0], time=0.1, observables="Y"), "00", 1, 2, advance_state


@pytest.mark.parametrize(
    "case",
    [
        build_circuit_case,
        build_noise_induced_case,
        build_ising_case,
        build_lindblad_case,
        build_weak_measurement_case,
        build_pure_state_case,
    ],
)
def test_feedback_matches_qiskit_and_resumes_from_saved_state(case, tmp_path, monkeypatch):
    inner, start, n_inputs, n_features, advance_state = case()
    gains = np.random.default_rng(2).uniform(-0.4, 0.4, (n_inputs, n_features))
    state, expected = DensityMatrix.from_label(start), [np.zeros(n_features)]
    for u in U:
        state, features = advance_state(state, gains @ expected[-1] + u * np.eye(n_inputs)[0])
        expected.append(features)
    monkeypatch.setattr(Simulator, "trajectories", lambda *_: pytest.fail("It ran step by step."))
    reservoir = FeedbackReservoir(inner, gains)
    assert_allclose(reservoir.fit_transform(U), expected[1:], atol=1e-9)
    first, state = reservoir.run(U[:37])
    ketlearn.save([reservoir, state], tmp_path / "both")
    reservoir, state = ketlearn.load(tmp_path / "both")
    assert_allclose(np.vstack([first, reservoir.run(U[37:], state)[0]]), expected[1:], atol=1e-9)


def test_compiled_ensemble_feedback_matches_stepwise_loop_on_two_threads():
    members = [
        *diverse_ensemble(3).members,
        IsingReservoir(3, n_virtual_nodes=1),
        IsingReservoir(4, n_virtual_nodes=1),
        HamiltonianReservoir(H0, DRIVES[0], time=0.1),
    ]
    gains, u = np.random.default_rng(0).uniform(-0.1, 0.1, (1, 18)), U.reshape(5, 20, 1)
    reservoir = FeedbackReservoir(ReservoirEnsemble(members), gains, stepwise_backend := StepwiseSimulator())
    expected = reservoir.run(u)[0]
    assert stepwise_backend.n_calls == 20
    batch_features = reservoir.set_params(backend=Simulator(n_jobs=2)).run(np.tile(u, (200, 1, 1)))[0]
    assert_allclose(batch_features, np.tile(expected, (200, 1, 1)), atol=1e-10)


def test_sampled_outcomes_are_fed_back():
    step, (u,) = QuantumCircuit(1), ParameterVector("u", 1)
    step.reset(0)
    step.ry(u, 0)
    reservoir = FeedbackReservoir(CircuitReservoir(step), [[np.pi / 2]], Simulator(shots=1, random_state=0))
    outcomes = reservoir.run(np.full((400, 4, 1), np.pi / 2))[0][..., 0]
    assert abs(outcomes[:, 0].mean()) < 0.2
    assert (outcomes[:, 1:] == -outcomes[:, :-1]).all()  # One outcome of +-1 turns the next angle to pi or 0.
    assert (reservoir.run(np.full((400, 4, 1), np.pi / 2))[0][..., 0] != outcomes).any()


def test_twin_runs_compiled_loop_and_matches_simulator(monkeypatch):
    inner = HamiltonianReservoir("ZZ", ["XI", "IY"], observables=["Z", "II", "XY"], trotter_steps=1)
    reservoir = FeedbackReservoir(inner, [[0.3, -0.2, 0.4, 0.1], [0.8, 0.5, -0.3, 0.6]])
    expected = reservoir.fit_transform(U[:4])
    monkeypatch.setattr(Twin, "trajectories", lambda *_: pytest.fail("It ran step by step."))
    assert_allclose(reservoir.set_params(backend=Twin(make_chip())).fit_transform(U[:4]), expected, atol=1e-9)


def test_closed_loop_forecast_matches_stepwise_backend():
    model = ReservoirForecaster(diverse_ensemble(30), 24, difference=0).fit(lorenz(600))
    assert model.is_loop_
    assert_allclose(model.predict(50), model.set_params(backend=StepwiseSimulator()).predict(50), atol=1e-5)


def test_regressor_with_feedback_and_weak_measurement_round_trips(tmp_path):
    inner = HamiltonianReservoir(H0, DRIVES[0], build_lowering_operator(0, 2), protocol=WeakMeasurement(0.5))
    model = ReservoirRegressor(FeedbackReservoir(inner, [[0.3, -0.2]])).fit(U, np.roll(U, 1))
    ketlearn.save(model, tmp_path / "model")
    assert_allclose(ketlearn.load(tmp_path / "model").predict(U), model.predict(U))


def test_feedback_on_integer_inputs_is_not_rounded():
    reservoir, bits = FeedbackReservoir(HamiltonianReservoir("Z", "X"), [[0.4]]), np.array([[[0], [1], [1], [0]]])
    assert_allclose(reservoir.drive(1)(bits, None)[0], reservoir.run(bits)[0])


def test_invalid_feedback_reservoirs_raise_with_their_cause():
    inner, step = HamiltonianReservoir("Z", "X", build_lowering_operator(0, 1)), QuantumCircuit(1)
    step.rx(ParameterVector("u", 1)[0].log(), 0)
    with pytest.raises(ValueError, match="put the ensemble inside it"):
        ReservoirEnsemble([FeedbackReservoir(inner, [[1]])]).fit(U)
    with pytest.raises(ValueError, match="each of its 1 features"):
        FeedbackReservoir(inner, [[1, 1]]).fit(U)
    with pytest.raises(ketlearn.ResourceError, match="Scale the inputs or the operator"):
        FeedbackReservoir(inner, [[1e9]]).run(U)
    with pytest.raises(ValueError, match="gate angle is not a real number"):
        FeedbackReservoir(CircuitReservoir(step), [[-5]]).run([1.0, 1.0])
