"""PennyLane's circuits give PennyLane's values and gradients."""

import numpy as np
import pennylane as qml
import pytest

import ketlearn
from ketlearn.variational import QuantumModel

WIRES = [0, 1, 2]
HERMITIAN = np.array([[1, 2j, 0, 0], [-2j, 0, 1, 0], [0, 1, 3, 0], [0, 0, 0, -1]])
UNITARY = np.linalg.eigh(HERMITIAN)[1]


def prepend_angle_embedding(template):
    return lambda x, w: (qml.AngleEmbedding(x, WIRES, rotation="Y"), template(w))


def apply_small_gates(x, w):
    qml.AngleEmbedding(np.arctan(x) * np.pi, WIRES)
    qml.Rot(w[0], x[0] * w[1], qml.math.cos(x[1]) - w[2] / 2, 0), qml.U3(*w[:3], 1), qml.U2(w[3], x[2] ** 2, 2)
    for gate in (qml.CRX, qml.CRY, qml.CRZ, qml.IsingXX, qml.IsingYY, qml.IsingZZ, qml.IsingXY, qml.CPhase):
        gate(w[3], wires=[2, 0]), qml.T(0), qml.SX(2)
    for gate in (qml.CY, qml.CH, qml.ISWAP, qml.SWAP, qml.ECR, qml.SISWAP):
        gate([1, 0]), qml.RX(0.3, 1)
    qml.CRot(*w[:3], wires=[1, 2]), qml.SingleExcitation(w[0], [0, 2]), qml.Barrier(), qml.GlobalPhase(w[0])


def apply_multi_qubit_gates(x, w):
    qml.StatePrep(UNITARY[:, 0], [2, 0]), qml.BasisEmbedding([1], [1]), qml.AngleEmbedding(x, WIRES)
    qml.QubitUnitary(UNITARY, [2, 1]), qml.Toffoli([2, 0, 1]), qml.CSWAP([1, 2, 0]), qml.QFT(WIRES)
    qml.PauliRot(w[0], "XYZ", WIRES), qml.MultiRZ(w[1], WIRES), qml.adjoint(qml.Rot)(*w[:3], wires=0)
    qml.ctrl(qml.RY, control=[0, 2], control_values=[0, 1])(w[3], wires=1), qml.pow(qml.RX(w[0], 2), 2)
    qml.ctrl(qml.U3(*w[1:], 0), 2), qml.ctrl(qml.IsingXY(w[0], [2, 1]), 0), qml.ctrl(qml.GlobalPhase(w[1]), 1)
    qml.evolve(qml.X(2) @ qml.Z(0) + 0.5 * qml.Y(0), w[1]), qml.evolve(qml.Y(1), x[0])
    qml.ApproxTimeEvolution(qml.Hamiltonian([0.5, 2.0], [qml.X(0) @ qml.Y(1), qml.Z(1)]), w[2], 2)


def apply_reuploading_layers(x, w):
    for layer in w:
        qml.AngleEmbedding(x * layer[0], WIRES)
        qml.StronglyEntanglingLayers(layer[None, 1:], WIRES, imprimitive=qml.CZ)


def apply_mps_block(weights, wires):
    qml.RY(weights[0], wires[0]), qml.RX(weights[1], wires[1]), qml.CNOT(wires)


CIRCUITS = {
    "strong": (prepend_angle_embedding(lambda w: qml.StronglyEntanglingLayers(w, WIRES)), (2, 3, 3)),
    "basic": (prepend_angle_embedding(lambda w: qml.BasicEntanglerLayers(w, WIRES, rotation=qml.RZ)), (2, 3)),
    "random": (prepend_angle_embedding(lambda w: qml.RandomLayers(w, WIRES, seed=1)), (2, 4)),
    "two-design": (lambda x, w: qml.SimplifiedTwoDesign(x, w, WIRES), (2, 2, 2)),
    "unitary": (prepend_angle_embedding(lambda w: qml.ArbitraryUnitary(w, [0, 1])), 15),
    "chain": (prepend_angle_embedding(lambda w: qml.MPS(WIRES, 2, apply_mps_block, 2, w)), (2, 2)),
    "iqp": (lambda x, w: (qml.IQPEmbedding(x, WIRES, n_repeats=2), qml.RX(w, 0)), ()),
    "qaoa": (lambda x, w: qml.QAOAEmbedding(x, w, WIRES), (2, 6)),
    "amplitudes": (lambda x, w: (qml.AmplitudeEmbedding(x, [2, 0], pad_with=0.3), qml.RX(w, 0)), ()),
    "zeros": (lambda x, w: (qml.AmplitudeEmbedding(x, WIRES, pad_with=0), qml.RX(w, 0)), ()),
    "unused": (lambda x, w: qml.RX(x[1] + w[2], 1), 4),
    "small gates": (apply_small_gates, 4),
    "larger gates": (apply_multi_qubit_gates, 4),
    "reuploading": (apply_reuploading_layers, (2, 4, 3)),
}


def build_qnode(gates, measure=None, wires=3):
    def run_circuit(inputs, weights):
        gates(inputs, weights)
        if measure:
            return measure()
        observables = [qml.Z(0), qml.X(1) @ qml.Y(2), 0.5 * qml.Y(0) - qml.Hadamard(2) + 2 * qml.I(0)]
        return [
            qml.expval(observable)
            for observable in [*observables, qml.Hermitian(HERMITIAN, [2, 0]), qml.Projector([1], 1)]
        ]

    return qml.QNode(run_circuit, qml.device("default.qubit", wires=wires))


@pytest.mark.parametrize("name", CIRCUITS)
def test_converted_values_match_pennylane(name, rng):
    qnode, shape = build_qnode(CIRCUITS[name][0]), CIRCUITS[name][1]
    row, weights = rng.normal(size=3) * 3, rng.normal(size=shape) * 3
    actual = QuantumModel.from_pennylane(qnode, 3, shape)([row], np.ravel(weights))
    np.testing.assert_allclose(actual[0], qnode(row, weights), atol=1e-10)


def test_saved_model_gradient_matches_pennylane(rng, tmp_path):
    def apply_gates(x, w):
        qml.AngleEmbedding(x[:2], ["b", "a"]), qml.StronglyEntanglingLayers(w[:1], ["a", "b"])

    qnode = qml.set_shots(build_qnode(apply_gates, lambda: qml.expval(qml.Z("b")), wires=None), 10)
    ketlearn.save(QuantumModel.from_pennylane(qnode, 3, (2, 2, 3)), tmp_path / "model")
    row, weights = rng.normal(size=3), qml.numpy.array(rng.normal(size=(2, 2, 3)))
    actual = ketlearn.load(tmp_path / "model").gradient([row], weights.ravel().numpy(), [[1.0]])
    np.testing.assert_allclose(actual, qml.grad(qml.set_shots(qnode, None))(row, weights).ravel(), atol=1e-12)


def test_unconvertible_qnodes_raise_value_error():
    angles = iter(range(9))
    for qnode, message in [
        (lambda x, w: 0, "must be a PennyLane QNode"),
        (build_qnode(lambda x, w: qml.RX(x[0], 0), qml.probs), "must return expectation values"),
        (build_qnode(lambda x, w: qml.RX(x[0] if x[0] > 0 else 0, 0)), "with symbols"),
        (build_qnode(lambda x, w: qml.AmplitudeEmbedding(x, [0], normalize=True)), "length 2"),
        (build_qnode(lambda x, w: qml.BitFlip(0.1, 0)), "noise="),
        (build_qnode(lambda x, w: qml.measure(0)), "no decomposition"),
        (build_qnode(lambda x, w: qml.RX(next(angles), 0)), "PennyLane gives"),
    ]:
        with pytest.raises(ValueError, match=message):
            QuantumModel.from_pennylane(qnode, 3, 1)


def flip_if_one(x, w):
    if x[0] == 1:
        qml.PauliX(0)


def flip_if_nonzero(x, w):
    if x[0]:
        qml.PauliX(0)


@pytest.mark.parametrize("n_wires", [3, 30])
@pytest.mark.parametrize(
    "gates",
    [
        flip_if_one,
        flip_if_nonzero,
        lambda x, w: qml.RX(1.0 if w[0] != 0 else 0.0, 0),
        lambda x, w: qml.RX(np.where(x == 1, np.pi, 0)[0], 0),
        lambda x, w: qml.RX(np.where(x, np.pi, 0)[0], 0),
        lambda x, w: qml.RX(np.count_nonzero(x), 0),
        lambda x, w: qml.RX(np.any(2 * x - 1) * 1.0, 0),
        lambda x, w: qml.RX(x.astype(bool).sum(), 0),
        lambda x, w: qml.RX({1: np.pi}.get(x[0], 0.0), 0),
        lambda x, w: qml.cond(x[0] == 1, qml.PauliX)(0),
        lambda x, w: qml.cond(x[0], qml.PauliX)(0),
    ],
)
def test_branch_on_symbol_raises_value_error(gates, n_wires):
    with pytest.raises(ValueError, match=r"branches on the value of .*(inputs|weights)"):
        QuantumModel.from_pennylane(build_qnode(gates, lambda: qml.expval(qml.Z(0)), n_wires), 3, 1)


def test_wide_conversion_detects_gate_mismatch():
    def apply_embedding(x, w):
        qml.AngleEmbedding(np.sin(x), range(30))
        qml.BasicEntanglerLayers(w, range(30))

    QuantumModel.from_pennylane(build_qnode(apply_embedding, wires=30), 30, (1, 30))
    angles = iter(range(99))
    for gates in (lambda x, w: qml.RX(next(angles), 0), lambda x, w: isinstance(x[0], float) and qml.PauliX(0)):
        with pytest.raises(ValueError, match="builds other gates"):
            QuantumModel.from_pennylane(build_qnode(gates, wires=30), 3, 1)
    with pytest.raises(ValueError, match="builds other gates"):
        QuantumModel.from_pennylane(qml.noise.insert(build_qnode(apply_embedding, wires=30), qml.RX, 0.1), 30, (1, 30))


@pytest.mark.parametrize("name", CIRCUITS)
def test_gate_check_accepts_every_template(name):
    QuantumModel.from_pennylane(build_qnode(CIRCUITS[name][0], wires=30), 3, CIRCUITS[name][1])


def test_barriers_are_converted_unless_only_visual():
    def apply_gates(x, w):
        qml.RX(x[0], 0), qml.Barrier([0, 2]), qml.Barrier(), qml.Barrier([1], only_visual=True)

    circuit = QuantumModel.from_pennylane(build_qnode(apply_gates), 3, 1).circuit
    assert [len(instruction.qubits) for instruction in circuit.data if instruction.name == "barrier"] == [2, 3]


@pytest.mark.parametrize("n_wires", [9, 40])
def test_wide_projector_gives_outcome_probability(n_wires, rng):
    bits, wires = rng.integers(2, size=n_wires), rng.permutation(n_wires).tolist()
    qnode = build_qnode(
        lambda x, w: qml.AngleEmbedding(x * w[0], wires), lambda: qml.expval(qml.Projector(bits, wires)), n_wires
    )
    row = np.pi * bits + rng.normal(size=n_wires) / 3
    expected = np.prod(np.where(bits, np.sin(row / 2), np.cos(row / 2)) ** 2)
    assert QuantumModel.from_pennylane(qnode, n_wires, 1)([row], [1.0])[0, 0] == pytest.approx(expected)


def test_sums_and_products_of_wide_observables_match_pennylane(rng):
    def measure_observables():
        projector = qml.Projector([1, 0, 0, 1, 1, 0, 1], [7, 0, 3, 2, 6, 5, 1])
        state = np.arange(128) / np.linalg.norm(np.arange(128))
        observables = 2 * projector @ qml.Y(4) - qml.Hermitian(HERMITIAN, [4, 0]), qml.Projector(state, range(7))
        return [qml.expval(observable) for observable in observables]

    qnode = build_qnode(lambda x, w: qml.StronglyEntanglingLayers(x[0] * w, range(8)), measure_observables, 8)
    weights = rng.normal(size=(2, 8, 3))
    actual = QuantumModel.from_pennylane(qnode, 1, weights.shape)([[1.5]], weights.ravel())
    np.testing.assert_allclose(actual[0], qnode([1.5], weights), atol=1e-10)
