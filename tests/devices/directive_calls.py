"""The calls that ketlearn 0.2.0 recorded in fixtures/journals/directives-from-0.2.0.sqlite."""

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit

from ketlearn.backends import Device
from ketlearn.kernels import FidelityKernel, ProjectedKernel
from ketlearn.reservoirs import CircuitReservoir


def run_calls_with_directives(backend, journal_path):
    """Return the flat results of models whose circuit has barriers and delays, some inside an instruction."""
    idle = QuantumCircuit(2)
    idle.barrier()
    idle.delay(160, 0)
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x"), [0, 1])
    circuit.append(idle.to_instruction(), [0, 1])
    circuit.cz(0, 1)
    circuit.barrier()
    rows, device = np.array([[0.5], [1.25]]), Device(backend, 50, journal_path)
    results = (
        FidelityKernel(circuit, device)(rows),
        ProjectedKernel(circuit, backend=device).readings(rows),
        CircuitReservoir(circuit, backend=device).fit_transform(rows),
    )
    return np.concatenate([result.ravel() for result in results])
