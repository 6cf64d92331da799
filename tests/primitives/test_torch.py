"""The PyTorch layer."""

import copy
import io

import numpy as np
import pytest
import torch
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import SparsePauliOp, Statevector

from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.noise import Depolarizing
from ketlearn.torch import QuantumLayer
from ketlearn.variational import QuantumModel
from workloads.tutorial_torch_tasks import score_adversarial, score_hybrid

# Probabilities on few qubits are computed from Pauli strings, and on more from the state vector.
OUTPUT_KWARGS = [{}, *({"output": "probabilities", "qubits": qubits} for qubits in ([3, 1], [4, 0, 3, 1], None))]


def build_model(backend=None, n_qubits=5):
    circuit, x, w = QuantumCircuit(n_qubits), ParameterVector("x", 2), ParameterVector("w", 3)
    for qubit in range(n_qubits):
        circuit.ry(x[qubit % 2] + 0.3 * qubit, qubit)
    circuit.rzz(x[0] * x[1], 0, 1), circuit.crx(w[0], 1, 2), circuit.rx(x[1].sin() * w[1], 3)
    circuit.cx(range(n_qubits - 1), range(1, n_qubits)), circuit.ry(w[2], 4), circuit.rx(w[0] + w[2], 1)
    observables = [[("Z", [1], 1)], [("XZ", [4, 3], 2), ("", [], 1), ("Y", [1], -1)]]
    return QuantumModel(circuit, x, w, [SparsePauliOp.from_sparse_list(o, n_qubits) for o in observables], backend)


def make_random_tensor(*shape):
    return torch.tensor(np.random.default_rng(shape).normal(size=shape), requires_grad=True)


def compute_outputs_and_gradients(layer, *arguments):
    outputs = layer(*arguments)
    return outputs, *torch.autograd.grad((outputs * make_random_tensor(*outputs.shape)).sum(), arguments)


@pytest.mark.parametrize("kwargs", OUTPUT_KWARGS)
def test_values_match_qiskit(kwargs):
    quantum_model, rows, weights = build_model(), make_random_tensor(3, 2), make_random_tensor(3, 3)
    outputs = QuantumLayer(quantum_model, **kwargs)(rows, weights).detach()
    for output, row, weight in zip(outputs, rows.tolist(), weights.tolist(), strict=True):
        state = Statevector(
            quantum_model.circuit.assign_parameters({quantum_model.inputs: row, quantum_model.weights: weight})
        )
        expected = (
            state.probabilities(kwargs["qubits"]) if kwargs else map(state.expectation_value, quantum_model.observables)
        )
        np.testing.assert_allclose(output, np.real(list(expected)), atol=1e-12)


@pytest.mark.parametrize("kwargs", OUTPUT_KWARGS)
@pytest.mark.parametrize("shapes", [((3, 2), (3,)), ((3, 2), (3, 3)), ((2,), (2, 3)), ((2, 1, 2), (2, 3))])
def test_gradients_pass_gradcheck(kwargs, shapes):
    layer, (rows, weights) = QuantumLayer(build_model(), **kwargs), (make_random_tensor(*shape) for shape in shapes)
    assert torch.autograd.gradcheck(layer, (rows, weights), fast_mode=True)
    assert torch.autograd.gradcheck(layer, (rows.detach(), weights), fast_mode=True)


def test_row_gradients_are_independent_of_batch_size():
    layer, rows, weights = QuantumLayer(build_model()), make_random_tensor(3000, 2), make_random_tensor(3000, 3)
    full_batch, small_batch = (
        torch.autograd.grad(layer(rows[:n], weights[:n]).prod(dim=1).sum(), (rows, weights)) for n in (3000, 3)
    )
    torch.testing.assert_close([grad[:3] for grad in full_batch], [grad[:3] for grad in small_batch])


def test_gradcheck_under_noise_and_on_a_wide_chain():
    for quantum_model in (build_model(Simulator(noise=Depolarizing(0.05))), build_model(n_qubits=50)):
        assert torch.autograd.gradcheck(
            QuantumLayer(quantum_model), (make_random_tensor(2, 2), make_random_tensor(3)), fast_mode=True
        )


@pytest.mark.parametrize("kwargs", OUTPUT_KWARGS[::2])
def test_a_backend_with_shots_is_used(kwargs):
    layer = QuantumLayer(build_model(), **kwargs)
    exact = compute_outputs_and_gradients(layer, make_random_tensor(3, 2), make_random_tensor(3))
    layer.quantum_model.set_params(backend=Simulator(shots=10**6, random_state=0))
    for sampled, expected in zip(
        compute_outputs_and_gradients(layer, make_random_tensor(3, 2), make_random_tensor(3)), exact, strict=True
    ):
        assert 1e-6 < (sampled - expected).abs().max() < 0.03


def test_output_dtype_and_shape_follow_inputs():
    layer, rows = QuantumLayer(build_model()), make_random_tensor(4, 2).float()
    layer(rows).sum().backward()
    assert (layer(rows).dtype, layer.weight.grad.dtype, layer(rows.double()).dtype) == (
        *[torch.float32] * 2,
        torch.float64,
    )
    assert layer(torch.tensor([1, 2])).shape == (2,)
    assert layer(rows.reshape(2, 2, 2)).shape == (2, 2, 2)
    layer(rows[:0]).sum().backward()
    with torch.no_grad():
        assert not layer(rows).requires_grad
    with torch.inference_mode():
        assert layer.double()(rows).dtype == torch.float64


def test_weights_are_seeded_copied_and_restored():
    torch.manual_seed(0)
    layer, other, rows = QuantumLayer(build_model()), QuantumLayer(build_model()), make_random_tensor(2, 2)
    torch.manual_seed(0)
    assert torch.equal(QuantumLayer(build_model()).weight, layer.weight)
    assert torch.equal(*(QuantumLayer(build_model(), random_state=1).weight for _ in range(2)))
    assert QuantumLayer(build_model(), initial_weight=[1, 2, 3]).weight.tolist() == [1, 2, 3]
    expected = layer(rows)
    assert not torch.equal(other(rows), expected)
    torch.save(layer.state_dict(), file := io.BytesIO())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    copied = copy.deepcopy(layer)
    del layer
    expected.sum().backward()
    assert torch.equal(other(rows), expected)
    assert torch.equal(copied(rows), expected)


def test_layer_can_be_pickled_after_backward():
    layer, rows = QuantumLayer(build_model()), make_random_tensor(2, 2)
    (expected := layer(rows)).sum().backward()
    torch.save(layer, file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()), weights_only=False)(rows), expected)


def test_torch_compile_needs_no_graph_break():
    layer = QuantumLayer(build_model())
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for arguments in [
        (make_random_tensor(3, 2), make_random_tensor(3)),
        (make_random_tensor(5, 2), make_random_tensor(5, 3)),
    ]:
        torch.testing.assert_close(
            compute_outputs_and_gradients(compiled, *arguments), compute_outputs_and_gradients(layer, *arguments)
        )


def test_invalid_input_raises():
    layer, rows = QuantumLayer(build_model()), make_random_tensor(2, 2)
    for call, message in [
        (lambda: layer(make_random_tensor(2, 3)), "inputs must have 2"),
        (layer, "inputs must have 2"),
        (lambda: layer(rows, make_random_tensor(2)), "weight must have 3"),
        (lambda: layer(rows * 1j), "real numbers"),
        (lambda: layer(rows * torch.nan), "finite"),
        (lambda: QuantumLayer(build_model(), "probabilities", [0, 5]), "different qubits"),
        (lambda: QuantumLayer(build_model(), qubits=[0]), "applies only"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(NotImplementedError, match="first derivatives"):
        torch.autograd.grad(layer(rows).sum(), rows, create_graph=True)
    with pytest.raises(ResourceError, match="Measure fewer"):
        QuantumLayer(build_model(n_qubits=50), "probabilities")(rows)


def test_tutorial_tasks_reach_reference_scores():
    assert min(score_hybrid(0, quick=True)) > 0.9
    assert score_adversarial(0, quick=True) > 0.7


def test_raw_feature_vector_input_gradients_are_correct_or_raise():
    from qiskit_machine_learning.circuit.library import raw_feature_vector

    circuit = raw_feature_vector(4)
    inputs, weight = list(circuit.parameters), Parameter("w")
    circuit.ry(weight, 0)
    layer = QuantumLayer(QuantumModel(circuit, inputs, [weight], ["ZX"])).double()
    assert torch.autograd.gradcheck(layer, torch.tensor([[0.6, 0, 0, 0.8]], dtype=torch.float64, requires_grad=True))
    with pytest.raises(ValueError, match="pair of amplitudes"):
        layer(torch.tensor([[0, 0, 0.6, 0.8]], dtype=torch.float64, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("n_rows", [1, 64])
def test_default_backend_matches_explicit_simulator_on_large_unitary(n_rows):
    circuit, x, w = QuantumCircuit(9), Parameter("x"), Parameter("w")
    circuit.ry(x, range(9))
    circuit.unitary(np.fft.fft(np.eye(512), norm="ortho"), range(9))
    circuit.rx(w, 0)
    observables = ["I" * k + "X" + "I" * (7 - k) + "Z" for k in range(8)]
    default, explicit = (
        compute_outputs_and_gradients(
            QuantumLayer(QuantumModel(circuit, [x], [w], observables, backend)),
            make_random_tensor(n_rows, 1),
            make_random_tensor(1),
        )
        for backend in (None, Simulator())
    )
    torch.testing.assert_close(default, explicit)


MODEL_EDITS = {
    "append": lambda model: model.circuit.x(1),
    "replace_gate": lambda model: model.circuit.data.__setitem__(0, model.circuit.data[1]),
    "replace_circuit": lambda model: model.set_params(circuit=model.circuit.reverse_bits()),
    "reorder_inputs": lambda model: model.set_params(inputs=list(model.inputs)[::-1]),
    "replace_observables": lambda model: model.set_params(observables=["ZIIII", "IIIIZ"]),
    "edit_observable": lambda model: model.observables[0].coeffs.fill(2),
}


@pytest.mark.parametrize("edit", MODEL_EDITS)
def test_forward_raises_after_model_is_edited(edit):
    layer, rows = QuantumLayer(build_model()), make_random_tensor(2, 2)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    layer(rows)
    MODEL_EDITS[edit](layer.quantum_model)
    for forward in (layer, torch.no_grad()(layer), *([compiled] if edit == "append" else [])):
        with pytest.raises(ValueError, match="changed after this QuantumLayer"):
            forward(rows)
    new_layer = QuantumLayer(layer.quantum_model, initial_weight=layer.weight)
    expected = layer.quantum_model(rows.detach(), layer.weight.detach())
    np.testing.assert_allclose(new_layer(rows).detach(), expected, atol=1e-12)


@pytest.mark.parametrize("kwargs", OUTPUT_KWARGS[:2])
def test_forward_raises_after_in_place_edit_inside_a_gate(kwargs):
    quantum_model, rows = build_model(), make_random_tensor(2, 2)
    quantum_model.circuit.append(PauliEvolutionGate(SparsePauliOp("XY"), 0.4), [1, 3])
    layer = QuantumLayer(quantum_model, **kwargs)
    layer(rows)
    quantum_model.circuit.data[-1].operation.operator.coeffs[0] = 0.5
    with pytest.raises(ValueError, match="changed after this QuantumLayer"):
        layer(rows)


def test_equal_circuit_is_accepted_and_model_cannot_be_replaced():
    layer, rows = QuantumLayer(build_model()), make_random_tensor(2, 2)
    expected = layer(rows)
    layer.quantum_model.set_params(**build_model().get_params())
    assert torch.equal(layer(rows), expected)
    with pytest.raises(AttributeError, match="quantum_model"):
        layer.quantum_model = build_model()
