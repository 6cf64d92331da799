"""The gradient method follows from what a backend declares."""

import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from ketlearn.backends import Simulator
from ketlearn.backends.gradients import ParameterShift, open_gradient_method
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.variational import QuantumModel


@pytest.fixture
def lowered_model():
    """RY(t) and then RY(2t), whose Z is cos(3t)."""
    weight, circuit = Parameter("t"), QuantumCircuit(1)
    circuit.ry(weight, 0)
    circuit.ry(2 * weight, 0)
    return QuantumModel(circuit, [], [weight], [SparsePauliOp("Z")]).lowered()


def test_simulator_expectation_gradient_matches_the_closed_form(lowered_model):
    program, observables = lowered_model
    batch = CircuitBatch(program, np.empty((2, 0)), np.array([0.3]))
    gradient = Simulator().expectation_gradient(batch, observables.paulis, [[1.0], [0.5]])
    assert gradient == pytest.approx([-1.5 * 3 * np.sin(0.9)])
    with pytest.raises(ValueError, match="shots=None"):
        Simulator(shots=10).expectation_gradient(batch, observables.paulis, [[1.0], [0.5]])


class HalvingSimulator(Simulator):
    is_exact = True

    def expectations(self, batch, paulis):
        return super().expectations(batch, paulis) / 2


@pytest.mark.parametrize("backend", [Simulator(shots=10), HalvingSimulator()])
def test_shots_and_subclasses_use_parameter_shifts(backend, lowered_model):
    with open_gradient_method(backend, *lowered_model) as gradients:
        assert type(gradients) is ParameterShift
