"""The hybrid PyTorch network that ketlearn and PennyLane both train."""

import pennylane as qml
import torch


def build_qnode(n_qubits, device_name, options):
    """Return a QNode of angle embedding and strongly entangling layers, which measures each Z."""

    def apply_circuit(inputs, weights):
        qml.AngleEmbedding(inputs, range(n_qubits))
        qml.StronglyEntanglingLayers(weights, range(n_qubits))
        return [qml.expval(qml.Z(wire)) for wire in range(n_qubits)]

    return qml.QNode(apply_circuit, qml.device(device_name, wires=n_qubits), **options)


def prepare_training_step(quantum_layer, n_qubits, weights):
    """Return a step of Linear, `quantum_layer` and Linear at learning rate 0. It returns the first layer's gradient."""
    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.Linear(8, n_qubits), quantum_layer, torch.nn.Linear(n_qubits, 1))
    (parameter,) = quantum_layer.parameters()
    parameter.data = torch.tensor(weights, dtype=torch.float32).reshape(parameter.shape)
    optimizer, X = torch.optim.SGD(network.parameters(), 0.0), torch.rand(256, 8)

    def run_training_step(row_count):
        optimizer.zero_grad()
        network(X[:row_count]).square().mean().backward()
        optimizer.step()
        return network[0].weight.grad.numpy().copy()

    return run_training_step


def prepare_pennylane_step(n_qubits, device_name, options, weights):
    """Return the training step with PennyLane's `TorchLayer` as its quantum layer."""
    layer = qml.qnn.TorchLayer(build_qnode(n_qubits, device_name, options), {"weights": weights.shape})
    return prepare_training_step(layer, n_qubits, weights)
