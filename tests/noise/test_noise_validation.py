"""Noise acts on the gates that it names, or raises ValueError."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, QuantumCircuit, library
from qiskit.quantum_info import PTM, Choi, SparsePauliOp, SuperOp, random_quantum_channel
from scipy.linalg import expm

from ketlearn import noise
from ketlearn.backends import Simulator
from ketlearn.circuits.definitions import wrap_in_circuit
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.variational import QNNRegressor

X = np.random.default_rng(0).uniform(size=(3, 4))
ONE_QUBIT_NOISE, TWO_QUBIT_NOISE = noise.AmplitudeDamping(0.1), noise.Depolarizing(0.2, 2)
WORKLOADS = {
    "fidelity": lambda backend: FidelityKernel(AlternatingMap(), backend)(X),
    "projected": lambda backend: ProjectedKernel(AlternatingMap(), backend=backend)(X),
    "fisher": lambda backend: FisherKernel(AlternatingMap(), backend)(X),
    "qnn": lambda backend: QNNRegressor(max_epochs=1, backend=backend).fit(X, X[:, 0]),
}


def compute_gram(feature_map, noise_model, **kwargs):
    return FidelityKernel(feature_map, Simulator(noise=noise_model), **kwargs)(X)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "noise_model", [TWO_QUBIT_NOISE, ONE_QUBIT_NOISE, noise.GateNoise({"cx": TWO_QUBIT_NOISE}), noise.CnotBias(0.1)]
)
def test_noise_acts_inside_composite_gates(noise_model):
    flat = library.zz_feature_map(4)
    expected = compute_gram(flat, noise_model)
    assert np.abs(expected - compute_gram(flat, None)).max() > 0.05
    for wrapped in (library.ZZFeatureMap(4), wrap_in_circuit(wrap_in_circuit(flat.to_gate()).to_instruction())):
        assert_allclose(compute_gram(wrapped, noise_model), expected, atol=1e-12)


def test_named_composite_gate_gets_noise_once():
    inner = QuantumCircuit(1, name="block")
    inner.ry(Parameter("x"), 0)
    inner.ry(0.3, 0)
    backend = Simulator(noise=noise.GateNoise({"block": noise.Depolarizing(0.2)}))
    assert FidelityKernel(wrap_in_circuit(inner.to_gate()), backend)([[0.1]]).item() == pytest.approx((1 + 0.8**2) / 2)


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize(
    "noise_model",
    [
        noise.GateNoise({"cx": TWO_QUBIT_NOISE}),
        noise.GateNoise({"CZ": TWO_QUBIT_NOISE}),
        noise.GateNoise({"ry": ONE_QUBIT_NOISE, "cx": TWO_QUBIT_NOISE}),
        noise.GateNoise({"cz": TWO_QUBIT_NOISE, "ry": TWO_QUBIT_NOISE}),
        noise.GateNoise({"cz": TWO_QUBIT_NOISE, ("cz", (3, 17)): TWO_QUBIT_NOISE}),
        noise.GateNoise({("cz", (0, 2)): TWO_QUBIT_NOISE}),
        noise.OnQubits(ONE_QUBIT_NOISE, 17),
        noise.OnQubits(ONE_QUBIT_NOISE, [0, 4]),
        noise.OnQubits(TWO_QUBIT_NOISE, [0, 2]),
        noise.OnQubits(noise.ReadoutError(0.1), 5),
        noise.Depolarizing(0.1, 3),
        noise.CnotBias(0.1),
        noise.OverRotation(0.1, "X"),
        [ONE_QUBIT_NOISE, noise.Entangler(0.1, hops=4)],
    ],
    ids=str,
)
def test_noise_that_matches_no_gate_raises(noise_model, workload):
    with pytest.raises(ValueError, match=r"would be ignored.*qubits 0 to 3.*'ry'.*'cz'"):
        WORKLOADS[workload](Simulator(noise=noise_model))


def test_gate_noise_table_may_have_unused_standard_entries():
    table = noise.GateNoise({"cx": TWO_QUBIT_NOISE, "cz": TWO_QUBIT_NOISE, "rzz": TWO_QUBIT_NOISE})
    for feature_map in (ZZMap(), AlternatingMap()):
        assert_allclose(compute_gram(feature_map, table), compute_gram(feature_map, TWO_QUBIT_NOISE))


def test_zero_strength_noise_is_accepted():
    zero_noise = [noise.OverRotation(0.0), noise.OnQubits(noise.OverRotation(0.0), 1), noise.ReadoutError(0.0)]
    assert_allclose(compute_gram(ZZMap(), zero_noise), compute_gram(ZZMap(), None), atol=1e-12)


def test_readout_error_on_ancilla_requires_swap_protocol():
    readout_error = noise.OnQubits(noise.ReadoutError(0.1), 4)
    assert_allclose(
        compute_gram(ZZMap(), readout_error, protocol="swap"), 0.8 * compute_gram(ZZMap(), None), atol=1e-12
    )
    with pytest.raises(ValueError, match=r"qubits \[4\]"):
        compute_gram(ZZMap(), readout_error)


def test_weak_lindblad_channel_preserves_trace():
    n = 4
    drive = SparsePauliOp.from_sparse_list([("XX", [q, q + 1], 1) for q in range(n - 1)], n).to_matrix()
    eye = np.eye(2**n)
    generator = -1j * (np.kron(eye, drive) - np.kron(drive.T, eye))
    for qubit in range(n):
        jump = SparsePauliOp.from_sparse_list([("X", [qubit], 0.1), ("Y", [qubit], 0.1j)], n).to_matrix()
        loss = jump.conj().T @ jump
        generator += np.kron(jump.conj(), jump) - (np.kron(eye, loss) + np.kron(loss.T, eye)) / 2
    channel = SuperOp(expm(0.3 * generator))
    assert_allclose(noise.KrausChannel(channel).transfer, PTM(channel).data.real, atol=1e-13)


@pytest.mark.parametrize("form", [SuperOp, Choi, PTM])
def test_kraus_channel_accepts_every_qiskit_representation(form):
    channel = random_quantum_channel(4, seed=0)
    assert_allclose(noise.KrausChannel(form(channel)).transfer, PTM(channel).data.real, atol=1e-13)


@pytest.mark.parametrize(
    ("operators", "message"),
    [(PTM(np.diag([1, 1, -1, 1])), "completely positive"), (PTM(0.9 * np.eye(4)), "identity"), ("junk", "operators")],
)
def test_invalid_channel_raises(operators, message):
    with pytest.raises(ValueError, match=message):
        noise.KrausChannel(operators)
