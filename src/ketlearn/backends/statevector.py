"""The state that a user's circuit prepares."""

import numpy as np
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Complexes
from ketlearn.backends.simulator import Simulator
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.lowering import lower_circuit


def compute_statevector(circuit: QuantumCircuit) -> Complexes:
    """Return the exact state vector of `circuit` before any final measurements, up to a global phase.

    Raise ValueError if `circuit` has unbound parameters.
    """
    if circuit.parameters:
        names = [parameter.name for parameter in circuit.parameters]
        raise ValueError(f"The circuit has the unbound parameters {names}. Give them values with assign_parameters.")
    if circuit.num_clbits:
        circuit = circuit.remove_final_measurements(inplace=False)
    return Simulator().states(CircuitBatch(lower_circuit(circuit, ()), np.zeros((1, 0)), np.zeros(0)))[0]
