"""Noisy overlaps, expectations and Fisher terms, against Qiskit's density matrices."""

import numpy as np
import pytest
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import XGate
from qiskit.quantum_info import PTM, DensityMatrix, Kraus, SparsePauliOp, random_quantum_channel, random_unitary

import ketlearn
from ketlearn import noise
from ketlearn.backends import FisherForm, Simulator
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import AlternatingMap, CircuitMap, ProductMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel

ONE_QUBIT_KRAUS = Kraus(random_quantum_channel(2, seed=1))
ONE_QUBIT_KRAUS = Kraus([0.9**0.5 * np.eye(2), *(0.1**0.5 * k for k in ONE_QUBIT_KRAUS.data)])
TWO_QUBIT_KRAUS = Kraus(
    [0.9**0.5 * np.eye(4), *(0.1**0.5 * k for k in Kraus(random_quantum_channel(4, rank=2, seed=2)).data)]
)
NOISE = [noise.KrausChannel(ONE_QUBIT_KRAUS), noise.KrausChannel(TWO_QUBIT_KRAUS)]
I, X, Y, Z = (SparsePauliOp(letter).to_matrix() for letter in "IXYZ")  # noqa: E741


def evolve_with_noise(state, circuit):
    for instruction in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        state = state.evolve(instruction.operation, qubits)
        for qubit in qubits:
            state = state.evolve(ONE_QUBIT_KRAUS, [qubit])
        if len(qubits) == 2:
            state = state.evolve(TWO_QUBIT_KRAUS, qubits)
    return state


def make_zero_state(n_qubits):
    return DensityMatrix.from_label("0" * n_qubits)


def build_chain_circuit(n_qubits, wide=False):
    x = ParameterVector("x", 2)
    circuit = QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.u(x[qubit % 2], 0.3 * qubit, x[0] * x[1], qubit)
    for qubit in range(n_qubits - 2):  # The last qubit is not entangled.
        circuit.cx(qubit + 1, qubit)
        circuit.rzx(x[1] - 0.2, qubit, qubit + 1)
    if wide:
        circuit.unitary(random_unitary(16, seed=0), [2, 0, 3, 1])
    return circuit


@pytest.mark.parametrize(
    ("channel", "kraus"),
    [
        (noise.BitFlip(0.2), [0.8**0.5 * I, 0.2**0.5 * X]),
        (noise.PhaseFlip(0.2), [0.8**0.5 * I, 0.2**0.5 * Z]),
        (noise.Depolarizing(0.4), [0.7**0.5 * I, *(0.1**0.5 * p for p in (X, Y, Z))]),
        (noise.AmplitudeDamping(0.36), [np.diag([1, 0.8]), [[0, 0.6], [0, 0]]]),
        (noise.PhaseDamping(0.36), [np.diag([1, 0.8]), np.diag([0, 0.6])]),
        (
            noise.AmplitudeDamping(0.36, excited=0.64),
            [np.diag([0.6, 0.48]), [[0, 0.36], [0, 0]], np.diag([0.64, 0.8]), [[0, 0], [0.48, 0]]],
        ),
        (noise.ThermalRelaxation(1, 2, -np.log(0.64)), [np.diag([1, 0.8]), [[0, 0.6], [0, 0]]]),
        (noise.KrausChannel(TWO_QUBIT_KRAUS), TWO_QUBIT_KRAUS.data),
    ],
)
def test_channels_match_their_kraus_operators(channel, kraus, tmp_path):
    np.testing.assert_allclose(channel.transfer, PTM(Kraus([np.array(k) for k in kraus])).data, atol=1e-12)
    ketlearn.save(Simulator(noise=noise.GateNoise({("h", 0): [noise.OnQubits(channel, 0)]})), tmp_path / "saved")
    assert ketlearn.load(tmp_path / "saved").noise == noise.GateNoise({("h", (0,)): noise.OnQubits(channel, [0])})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: noise.BitFlip(1.5), "p must"),
        (lambda: noise.ThermalRelaxation(1, 3, 0.1), "above 2"),
        (lambda: noise.KrausChannel([0.5 * I]), "identity"),
        (lambda: noise.ReadoutError(0.1, -1), "p10"),
        (lambda: noise.GateNoise({"cx": noise.ReadoutError(0.1)}), "no gate"),
        (lambda: FidelityKernel(ZZMap(), Simulator(noise="device"))([[0.1, 0.2]]), "ketlearn.noise"),
        (lambda: Simulator(noise=NOISE).states(ZZMap().encode(np.ones((1, 2)))), "pure states"),
        (lambda: Simulator().overlaps(ZZMap().encode(np.ones((1, 2))), protocol="other"), "protocol"),
    ],
)
def test_invalid_noise_raises(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize(("n_qubits", "wide"), [(1, False), (4, False), (6, False), (5, True)])
def test_noisy_overlaps_and_expectations_match_density_matrices(n_qubits, wide, rng):
    circuit, rows = build_chain_circuit(n_qubits, wide), rng.uniform(-2, 2, (3, 2))
    batch = CircuitMap(circuit, circuit.parameters).encode(rows)
    bound = [circuit.assign_parameters(row) for row in rows]
    states = [evolve_with_noise(make_zero_state(n_qubits), c) for c in bound]
    swap = np.array([[np.vdot(a.data, b.data).real for b in states] for a in states])
    np.testing.assert_allclose(Simulator(noise=NOISE[:n_qubits]).overlaps(batch, protocol="swap"), swap, atol=1e-12)

    zero_readout_probabilities = np.ones(1)
    for qubit in range(n_qubits):
        zero_readout_probabilities = np.kron([0.9, 0.2] if qubit == 0 else [1, 0], zero_readout_probabilities)
    mixed = 0.1 / 2**n_qubits
    inversion_test = np.array(
        [
            [
                (0.9 * evolve_with_noise(a, b.inverse()).probabilities() + mixed) @ zero_readout_probabilities
                for b in bound
            ]
            for a in states
        ]
    )
    simulator = Simulator(
        noise=[*NOISE[:n_qubits], noise.OnQubits(noise.ReadoutError(0.1, 0.2), 0), noise.GlobalDepolarizing(0.1)]
    )
    np.testing.assert_allclose(simulator.overlaps(batch), (inversion_test + inversion_test.T) / 2, atol=1e-12)
    block = simulator.overlaps(batch._replace(rows=rows[:1]), batch)
    np.testing.assert_allclose(block, (inversion_test + inversion_test.T)[:1] / 2, atol=1e-12)

    paulis = [Pauli((q,), axis) for q in range(n_qubits) for axis in "XYZ"]
    if n_qubits > 1:
        paulis.append(Pauli((0, n_qubits - 1), "YX"))
    operators = [SparsePauliOp.from_sparse_list([(w.axes, w.qubits, 1)], n_qubits) for w in paulis]
    expected_values = np.array([[state.expectation_value(o).real for o in operators] for state in states])
    np.testing.assert_allclose(
        Simulator(noise=NOISE[:n_qubits]).expectations(batch, paulis), expected_values, atol=1e-12
    )
    np.testing.assert_allclose(
        simulator.expectations(batch, paulis)[:, 2], 0.1 + 0.7 * 0.9 * expected_values[:, 2], atol=1e-12
    )


def test_fisher_term_matches_hadamard_test(rng):
    x, w = Parameter("x"), Parameter("w")
    before = QuantumCircuit(3)  # Qubit 2 is the ancilla.
    before.ry(x, 0)
    before.rx(2 * x, 1)
    before.cx(0, 1)
    circuit = QuantumCircuit(2)
    for instruction in before.data:
        circuit.append(instruction.operation, [before.find_bit(q).index for q in instruction.qubits])
    circuit.rxx(2 * w, 0, 1)
    rows = rng.uniform(-2, 2, (3, 1))

    def apply_controlled_generator(state):
        return state.evolve(XGate().control(), [2, 0]).evolve(XGate().control(), [2, 1])

    def run_hadamard_test(first, second):
        first_circuit, second_circuit = before.assign_parameters(first), before.assign_parameters(second)
        state = evolve_with_noise(
            apply_controlled_generator(evolve_with_noise(DensityMatrix.from_label("+00"), first_circuit)),
            first_circuit.inverse(),
        )
        return (
            apply_controlled_generator(evolve_with_noise(state, second_circuit))
            .expectation_value(SparsePauliOp("XII"))
            .real
        )

    tests = np.array([[run_hadamard_test(a, b) for b in rows] for a in rows])
    batch = CircuitMap(circuit, [x], {w: 0.4}).encode(rows)
    actual = Simulator(noise=NOISE).fisher(batch, None, FisherForm(np.ones(1)))
    np.testing.assert_allclose(actual, 4 * (tests + tests.T) / 2, atol=1e-12)


@pytest.mark.parametrize("centered", [False, True])
def test_vanishing_noise_gives_the_pure_fisher_kernel(centered, rng):
    x, a, b = ParameterVector("x", 3), Parameter("a"), Parameter("b")
    circuit = QuantumCircuit(3)
    for layer in range(2):
        for qubit in range(3):
            circuit.ry(x[qubit] * a + b * qubit, qubit)
        circuit.cx(layer, layer + 1)
    shared, rows = CircuitMap(circuit, x, {a: 0.7, b: 0.2}), rng.normal(size=(5, 3))
    for feature_map in (shared, AlternatingMap()):
        for p in (0.0, 0.2):
            backends = (
                Simulator(noise=[noise.GlobalDepolarizing(p), *extra_noise]) for extra_noise in ([], [noise.BitFlip(0)])
            )
            closed_form, mixed = (FisherKernel(feature_map, backend, centered)(rows[:2], rows) for backend in backends)
            np.testing.assert_allclose(mixed, closed_form, atol=1e-12)
        sampled = Simulator(10**6, noise.BitFlip(0), random_state=0)
        exact = FisherKernel(feature_map, centered=centered)(rows)
        assert 0 < np.abs(FisherKernel(feature_map, sampled, centered)(rows) - exact).max() < 0.01 * exact.max()


@pytest.mark.parametrize("protocol", ["inversion", "swap"])
def test_global_depolarizing_is_closed_form_at_any_width(protocol, rng):
    batch = ProductMap().encode(rng.normal(0, 0.05, (4, 200)))
    actual = Simulator(noise=noise.GlobalDepolarizing(0.3)).overlaps(batch, protocol=protocol)
    np.testing.assert_allclose(actual, Simulator().overlaps(batch) * (0.49 if protocol == "swap" else 0.7))


@pytest.mark.parametrize(("protocol", "deviation"), [("inversion", 0.05), ("swap", 0.75**0.5 / 10)])
def test_shot_noise_variance_depends_on_protocol(protocol, deviation):
    left, right = ProductMap().encode(np.pi * np.arange(2000.0)[:, None]), ProductMap().encode(np.array([[np.pi / 4]]))
    actual = Simulator(shots=100, random_state=0).overlaps(left, right, protocol)
    assert actual.mean() == pytest.approx(0.5, abs=0.006)
    assert actual.std() == pytest.approx(deviation, rel=0.06)


def test_noisy_wide_map_runs_in_light_cones_and_dense_map_raises(rng):
    rows, backend = rng.normal(0, 0.2, (4, 40)), Simulator(noise=noise.Depolarizing(0.01))
    noisy, exact = (ProjectedKernel(AlternatingMap(), backend=b)(rows) for b in (backend, None))
    assert (noisy >= exact - 1e-12).all()
    assert (noisy > exact).any()
    with pytest.raises(ketlearn.ResourceError, match="bytes"):
        FidelityKernel(ZZMap(), backend)(rows[:, :20])


def test_coherent_errors_match_equivalent_gates(rng):
    x = Parameter("x")
    ideal_circuit, perturbed_circuit = QuantumCircuit(2), QuantumCircuit(2)
    for circuit, angle_factor in ((ideal_circuit, 1), (perturbed_circuit, 1.1)):
        circuit.rx(angle_factor * x, 0)
        circuit.ry(x, 1)
        circuit.cx(0, 1)
    perturbed_circuit.crx(0.2 * np.pi, 0, 1)
    rows, paulis = rng.normal(size=(3, 1)), [Pauli((q,), axis) for q in (0, 1) for axis in "XYZ"]
    simulator = Simulator(noise=[noise.OverRotation(0.1, "X"), noise.CnotBias(0.2)])
    actual = simulator.expectations(CircuitMap(ideal_circuit, [x]).encode(rows), paulis)
    np.testing.assert_allclose(
        actual, Simulator().expectations(CircuitMap(perturbed_circuit, [x]).encode(rows), paulis), atol=1e-12
    )
