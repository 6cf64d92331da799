"""Observables with many projectors, against Qiskit's states and closed forms."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import Operator, SparseObservable, Statevector

import ketlearn
from ketlearn.backends import Device, Simulator, Twin
from ketlearn.circuits import projectors
from ketlearn.errors import ResourceError
from ketlearn.noise import AmplitudeDamping, GlobalDepolarizing, ReadoutError
from ketlearn.primitives import Estimator
from ketlearn.torch import QuantumLayer
from ketlearn.variational import QuantumModel, effective_dimension

MIXED_OBSERVABLE = SparseObservable.from_list([("0+r1", 1), ("l-XI", -2), ("IZ0Y", 0.5), ("ZZII", 3), ("IIII", 1)])


def estimate_values(circuit, observables, backend=None):
    return Estimator(backend).run([(circuit, observables)]).result()[0].data.evs


def build_random_circuit(n_qubits, rng):
    circuit = efficient_su2(n_qubits, entanglement="linear", reps=2)
    return circuit.assign_parameters(rng.normal(size=circuit.num_parameters))


def build_ghz_circuit(n_qubits, angle):
    circuit = QuantumCircuit(n_qubits)
    circuit.ry(angle, 0)
    circuit.cx(range(n_qubits - 1), range(1, n_qubits))
    return circuit


@pytest.mark.parametrize("n_qubits", [10, 14, 20, 40])
def test_ghz_probabilities_match_closed_form(n_qubits):
    labels = ["0" * n_qubits, "1" * n_qubits, "1" + "0" * (n_qubits - 1), "+" * n_qubits]
    actual = estimate_values(build_ghz_circuit(n_qubits, 0.8), [SparseObservable(label) for label in labels])
    assert_allclose(actual[:3], [np.cos(0.4) ** 2, np.sin(0.4) ** 2, 0], atol=1e-12)
    assert actual[3] == pytest.approx((1 + np.sin(0.8)) / 2**n_qubits, rel=1e-9, abs=0)


@pytest.mark.parametrize("n_qubits", [13, 18])
def test_random_strings_match_qiskit(n_qubits, rng):
    circuit = build_random_circuit(n_qubits, rng)
    state = Statevector(circuit)
    for _ in range(3):
        letters = rng.permutation([*rng.choice(list("01+-rl"), 11), *rng.choice(list("IXYZ"), n_qubits - 11)])
        projected = state
        for qubit, letter in enumerate(letters[::-1]):
            projected = projected.evolve(Operator.from_label(letter), [qubit])
        expected = state.inner(projected).real
        assert estimate_values(circuit, SparseObservable("".join(letters))) == pytest.approx(
            expected, rel=1e-7, abs=1e-16
        )


@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [
        (Simulator(noise=[AmplitudeDamping(0.05), ReadoutError(0.02, 0.1), GlobalDepolarizing(0.1)]), 1e-10),
        (Simulator(noise=GlobalDepolarizing(0.2)), 1e-10),
        (Simulator(shots=10**6, random_state=0), 0.02),
        (Twin(GenericBackendV2(4, seed=0)), 0.01),
        (Twin(GenericBackendV2(4, seed=0), 10**6, random_state=0), 0.03),
        (Device(GenericBackendV2(4, noise_info=False, seed=0), 20_000, random_state=0), 0.1),
    ],
)
def test_every_backend_matches_the_sum_of_pauli_strings(backend, tolerance, rng, monkeypatch):
    circuit = build_random_circuit(4, rng)
    expected = estimate_values(circuit, MIXED_OBSERVABLE.as_paulis(), backend)
    monkeypatch.setattr(projectors, "MAX_EXPANDED_PROJECTORS", 0)
    assert estimate_values(circuit, MIXED_OBSERVABLE, backend) == pytest.approx(expected, abs=tolerance)


def test_pauli_only_backend_rejects_wide_projectors():
    class PauliBackend:
        def expectations(self, batch, paulis):
            raise AssertionError("It must not receive projectors.")

    with pytest.raises(ResourceError, match="only Pauli strings"):
        estimate_values(QuantumCircuit(40), SparseObservable("0" * 40), PauliBackend())
    with pytest.raises(ResourceError, match="only Pauli strings"):
        QuantumModel(QuantumCircuit(40), [], [], [SparseObservable("0" * 40)], PauliBackend())(None, [])


def test_a_saved_model_has_the_gradient_of_a_wide_probability(tmp_path):
    x, w = Parameter("x"), ParameterVector("w", 1)
    ketlearn.save(QuantumModel(build_ghz_circuit(40, x * w[0]), [x], w, SparseObservable("1" * 40)), tmp_path / "model")
    model = ketlearn.load(tmp_path / "model")
    values, jacobian = model.value_and_jacobian([[0.5], [2.0]], [0.7])
    rows = np.array([0.5, 2.0])
    assert_allclose(values[:, 0], np.sin(0.35 * rows) ** 2)
    assert_allclose(jacobian[:, 0, 0], rows * np.sin(0.7 * rows) / 2)
    reference = QuantumModel(build_ghz_circuit(2, x * w[0]), [x], w, ["IZ"])
    assert effective_dimension(model, [[0.5]], 1000) == pytest.approx(effective_dimension(reference, [[0.5]], 1000))


def test_a_torch_layer_differentiates_a_wide_probability():
    x, w = Parameter("x"), Parameter("w")
    model = QuantumModel(build_ghz_circuit(12, x + w), [x], [w], [SparseObservable("1" * 12)])
    layer = QuantumLayer(model, initial_weight=[0.3])
    layer(torch.tensor([[0.5]])).sum().backward()
    assert layer.weight.grad.item() == pytest.approx(np.sin(0.8) / 2, abs=1e-6)
