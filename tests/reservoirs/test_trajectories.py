"""Reservoir trajectories against Qiskit's density matrices, and resuming from a state."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Kraus, Operator, SparsePauliOp, random_quantum_channel, random_unitary
from scipy.linalg import expm

import ketlearn
from ketlearn import noise
from ketlearn.backends import Simulator
from ketlearn.reservoirs import (
    CircuitReservoir,
    DelayLine,
    EchoStateNetwork,
    IsingReservoir,
    NoiseInducedReservoir,
    ReservoirEnsemble,
    diverse_ensemble,
    noise_combinations,
)

DAMPING = Kraus([np.diag([1, 0.8]), np.array([[0, 0.6], [0, 0]])])
DEPHASING = Kraus([np.diag([1.0, 0]), np.diag([0, 1.0])])


def draw_step_circuit(n_qubits, rng):
    u, step = ParameterVector("u", 2), QuantumCircuit(n_qubits, 1)
    step.ry(u[0] + u[1] / 3, 0)
    step.reset(n_qubits - 1)
    for _ in range(3 * n_qubits):
        a, b, c, d = np.resize(rng.permutation(n_qubits), 4).tolist()
        angle = [2 * u[0] - 0.3, u[1].sin() * u[0], -u[1], 0.7][rng.integers(4)]
        seed = int(rng.integers(1000))
        choices = [
            (1, step.rx, angle, a),
            (1, step.u, angle, 0.2, u[0], a),
            (1, step.h, a),
            (1, step.reset, a),
            (1, step.measure, a, 0),
            (1, step.append, Kraus(random_quantum_channel(2, seed=seed)), [a]),
            (2, step.append, Kraus(random_quantum_channel(4, rank=2, seed=seed)), [a, b]),
            (2, step.cx, a, b),
            (2, step.rzx, angle, a, b),
            (2, step.ryy, angle, a, b),
            (2, step.cp, angle, a, b),
            (3, step.ccx, a, b, c),
        ]
        if seed % 3 == 0:
            choices.append((4, step.unitary, random_unitary(16, seed), [a, b, c, d]))
        usable = [choice[1:] for choice in choices if choice[0] <= n_qubits]
        add, *arguments = usable[rng.integers(len(usable))]
        add(*arguments)
    return step


def simulate_with_qiskit(step, inputs, observables, initial=None, after_gate=None, after_step=lambda state: state):
    state, rows = DensityMatrix(initial or QuantumCircuit(step.num_qubits)), []
    for values in inputs:
        for instruction in step.assign_parameters(np.atleast_1d(values)).data:
            qubits = [step.find_bit(qubit).index for qubit in instruction.qubits]
            if instruction.name == "reset":
                state = state.reset(qubits)
            else:
                other = {"measure": DEPHASING}.get(instruction.name, instruction.operation)
                state = state.evolve(Kraus(other.params) if instruction.name == "kraus" else other, qubits)
            for qubit in qubits if after_gate and instruction.name != "kraus" else ():
                state = state.evolve(after_gate, [qubit])
        state = after_step(state)
        rows.append([state.expectation_value(SparsePauliOp(o)).real for o in observables])
    return np.array(rows)


@given(st.integers(1, 6), st.integers(0, 2**32), st.booleans())
def test_random_noisy_steps_equal_qiskit(n_qubits, seed, with_gate_noise):
    rng = np.random.default_rng(seed)
    step, inputs = draw_step_circuit(n_qubits, rng), rng.uniform(-2, 2, (4, 2))
    labels = ["".join(rng.choice(list("IIXYZ"), n_qubits)) for _ in range(6)]
    observables = [*labels, SparsePauliOp(labels[:3], [0.5, -1, 2])]
    backend = Simulator(noise=noise.AmplitudeDamping(0.36)) if with_gate_noise else None
    features = CircuitReservoir(step, observables=observables, backend=backend).fit_transform(inputs)
    expected = simulate_with_qiskit(step, inputs, observables, after_gate=DAMPING if with_gate_noise else None)
    np.testing.assert_allclose(features, expected, atol=1e-10, rtol=0)


@pytest.mark.parametrize("n_qubits", [4, 6])
def test_noise_induced_step_with_coherent_and_global_noise_matches_qiskit(n_qubits, rng):
    u, step, initial = Parameter("u"), QuantumCircuit(n_qubits), QuantumCircuit(n_qubits)
    initial.h(initial.qubits)
    for first in range(0, n_qubits, 2):
        step.rx(2.2 * u, [first, first + 1])
        for angle in (2.2 * u, 0):
            step.cx(first, first + 1)
            step.crx(0.05 * np.pi, first, first + 1)
            step.rz(angle, first + 1)
    for qubit in range(n_qubits - 2 if n_qubits == 6 else 0):
        step.crx(0.2 * np.pi, qubit, qubit + 2)
    step.append(DAMPING, [1])
    noises = [noise.OverRotation(0.1), noise.CnotBias(0.05), *[noise.Entangler(0.2, 2)] * (n_qubits == 6)]
    noises += [noise.OnQubits(noise.AmplitudeDamping(0.36), 1), noise.GlobalDepolarizing(0.1)]
    labels, inputs = [label.rjust(n_qubits, "I") for label in ("Z", "ZI", "XIIX", "YZZ")], rng.uniform(size=5)
    mixed = np.eye(2**n_qubits) / 2**n_qubits
    expected = simulate_with_qiskit(
        step, inputs, labels, initial, None, lambda s: DensityMatrix(0.9 * s.data + 0.1 * mixed)
    )
    features = NoiseInducedReservoir(n_qubits, 2, noises, observables=labels).fit_transform(inputs)
    np.testing.assert_allclose(features, expected, atol=1e-12)


def test_noise_induced_features_match_reference_with_and_without_readout_error():
    inputs, expected = [0.1, 0.5, 0.9, 0.3], np.array([0.1, 0.14862721, 0.0669536, 0.11867333])
    reservoir = NoiseInducedReservoir(4, 2, [noise.AmplitudeDamping(0.1)])
    np.testing.assert_allclose(reservoir.fit_transform(inputs), np.tile(expected, (4, 1)).T, atol=1e-8)
    reservoir.set_params(
        backend=Simulator(noise=noise.OnQubits(noise.ReadoutError(0.1, 0.3), 2)), observables=["Z", "IZIZ"]
    )
    misread = 0.2 + 0.6 * expected
    features = reservoir.fit_transform(inputs)
    np.testing.assert_allclose(features[:, [0, 2, 4]].T, [expected, misread, expected * misread], atol=1e-8)


@pytest.mark.parametrize("n_qubits", [3, 5])
def test_ising_reservoir_follows_its_equation(n_qubits, rng):
    couplings, inputs = rng.normal(size=(n_qubits, n_qubits)), [0.0, 0.3, 1.0, 0.8]
    terms = [("XX", (i, j), couplings[i, j]) for j in range(n_qubits) for i in range(j)]
    terms += [("Z", (q,), 0.7) for q in range(n_qubits)]
    third = Operator(expm(-1j * SparsePauliOp.from_sparse_list(terms, n_qubits).to_matrix()))
    state, expected = DensityMatrix.from_label("0" * n_qubits), []
    for u in inputs:
        a, b = u**0.5, (1 - u) ** 0.5
        state = state.reset([0]).evolve(Operator([[a, -b], [b, a]]), [0])
        for _ in range(3):
            state = state.evolve(third)
            expected += [state.probabilities([q]) @ [1, -1] for q in range(n_qubits)]
    reservoir = IsingReservoir(n_qubits, time=3, n_virtual_nodes=3, field=0.7, couplings=couplings)
    np.testing.assert_allclose(reservoir.fit_transform(inputs).ravel(), expected, atol=1e-10)


@pytest.mark.parametrize(
    "reservoir",
    [
        NoiseInducedReservoir(),
        NoiseInducedReservoir(6, noise=[noise.Entangler(0.1), noise.AmplitudeDamping(0.1)]),
        IsingReservoir(4, n_virtual_nodes=2),
        diverse_ensemble(11),
        EchoStateNetwork(10),
        DelayLine(3),
    ],
    ids=lambda reservoir: type(reservoir).__name__,
)
def test_resumed_batched_and_saved_runs_agree(reservoir, rng, tmp_path):
    batch = rng.uniform(size=(3, 100, 1))
    expected = reservoir.fit_transform(batch)
    start, state = reservoir.run(batch[1, :37, 0])
    ketlearn.save([reservoir, state], tmp_path / "saved")
    loaded, loaded_state = ketlearn.load(tmp_path / "saved")
    for model, start_state in ((reservoir, state), (reservoir, state), (loaded, loaded_state)):
        np.testing.assert_allclose(
            np.vstack([start, model.run(batch[1, 37:], start_state)[0]]), expected[1], atol=1e-12
        )
    with pytest.raises(ValueError, match="state must"):
        reservoir.run(batch, state)


def test_ensemble_concatenates_member_features_at_any_thread_count(rng):
    members, u = (
        [*noise_combinations().members[::73], IsingReservoir(3), *diverse_ensemble(20).members],
        rng.uniform(size=3000),
    )
    features = [ReservoirEnsemble(members, Simulator(n_jobs=n)).fit_transform(u) for n in (1, 3)]
    np.testing.assert_array_equal(*features)
    np.testing.assert_allclose(features[0], np.hstack([member.fit_transform(u) for member in members]), atol=1e-13)


def test_shots_are_independent_across_steps_and_equal_members():
    reservoir = NoiseInducedReservoir(noise=None, backend=Simulator(shots=100, random_state=0))
    features = reservoir.fit_transform(np.zeros(2000))
    np.testing.assert_allclose(np.cov(features.T), 0.01 * np.eye(4), atol=0.001)


def test_echo_state_needs_dissipation(rng):
    u = rng.uniform(size=400)
    assert NoiseInducedReservoir().echo_state(u).holds
    unitary = NoiseInducedReservoir(noise=noise.Entangler(0.1)).echo_state(u)
    assert not unitary.holds
    np.testing.assert_allclose(unitary.distances, unitary.distances[0])
    fading = NoiseInducedReservoir(noise=noise.GlobalDepolarizing(0.01)).echo_state(u)
    np.testing.assert_allclose(fading.distances, fading.distances[0] * 0.99**fading.steps)


def test_step_with_channels_round_trips_and_preserves_trace(rng, tmp_path):
    reservoir, u = CircuitReservoir(draw_step_circuit(3, rng), observables=["III", "Z"]), rng.normal(size=(10_000, 2))
    reservoir.step.append(DAMPING, [0])
    reservoir.step.barrier(label="read")
    ketlearn.save(reservoir, tmp_path / "saved")
    features = ketlearn.load(tmp_path / "saved").fit_transform(u)
    np.testing.assert_array_equal(features, reservoir.fit_transform(u))
    np.testing.assert_array_equal(features[:, [0, 4]], 1)


@pytest.mark.parametrize(
    ("reservoir", "error", "message"),
    [
        (NoiseInducedReservoir(24, noise=noise.Entangler(0.1)), ketlearn.ResourceError, "24 connected.*bytes"),
        (NoiseInducedReservoir(120, noise=noise.Entangler(0.1)), ketlearn.ResourceError, "120 connected.*bytes"),
        (IsingReservoir(20), ketlearn.ResourceError, "bytes"),
        (IsingReservoir(), ValueError, r"in \[0, 1\]"),
        (NoiseInducedReservoir(3), ValueError, "even"),
        (NoiseInducedReservoir(scale=1e15), ValueError, "angle"),
        (NoiseInducedReservoir(observables="XYZ"), ValueError, "divisor"),
        (NoiseInducedReservoir(noise=noise.Depolarizing(0.1, 2)), ValueError, "does not fit"),
        (CircuitReservoir(QuantumCircuit(1)), ValueError, "takes 0 inputs"),
        (ReservoirEnsemble([NoiseInducedReservoir(backend=Simulator())]), ValueError, "backend"),
    ],
)
def test_invalid_reservoirs_raise_with_their_cause(reservoir, error, message):
    with pytest.raises(error, match=message):
        reservoir.fit_transform([0.5, 2.0])
