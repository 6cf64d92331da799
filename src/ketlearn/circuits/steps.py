"""One time step of a reservoir, in the form that is passed to a backend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit

from ketlearn.circuits.conditions import replace_conditions_with_controls
from ketlearn.circuits.lowering import READ_LABEL, Lowering
from ketlearn.circuits.program import Pauli, Program
from ketlearn.circuits.transfer import compute_kraus_transfer, make_channel_gate

_FIXED_CHANNELS = {
    "reset": compute_kraus_transfer([[[1, 0], [0, 0]], [[0, 1], [0, 0]]]),
    "measure": np.diag([1.0, 0, 0, 1]),  # Averaged over its outcomes.
}


class Step(NamedTuple):
    """One time step of a reservoir: its circuit, initial state, observables and noise."""

    program: Program
    """It may contain channels: Kraus instructions, resets, and the back-action of measurements."""
    weights: tuple[float, ...]
    initial: Program
    """Prepares the initial state from |0...0>."""
    paulis: tuple[Pauli, ...]
    """Read without disturbing the state, as the restart protocol reads them."""
    noise: tuple[Any, ...] = ()
    """The simulated noise that is part of the reservoir's definition."""

    @property
    def n_reads(self) -> int:
        """The number of times that the expectation values of the Pauli strings `paulis` are recorded in one reservoir
        time step.
        """
        return 1 + sum(source.name == READ_LABEL for source in self.program.sources)

    @property
    def n_outputs(self) -> int:
        """The number of expectation values per reservoir time step. They are ordered by recording time, and then by
        Pauli string.
        """
        return self.n_reads * len(self.paulis)


class _OpenLowering(Lowering):
    """A conversion from a Qiskit circuit to a Program that also accepts Kraus channels, resets and measurements."""

    def is_read_marker(self, instruction: Any) -> bool:
        """Return whether `instruction` is a barrier labelled `READ_LABEL`, at which the observables' expectation values
        are recorded.
        """
        return bool(instruction.name == "barrier" and instruction.label == READ_LABEL)

    def add_non_unitary(self, operation: Any, qubits: tuple[int, ...]) -> None:
        """Append the channel of a Kraus instruction, reset or measurement on `qubits`. Raise ValueError otherwise."""
        if operation.name == "kraus":
            self.gates.append(make_channel_gate(qubits, compute_kraus_transfer(operation.params)))
        elif operation.name in _FIXED_CHANNELS:
            self.gates.append(make_channel_gate(qubits, _FIXED_CHANNELS[operation.name]))
        else:
            raise ValueError(
                f"A step may hold gates, Kraus channels, resets, measurements and if_test, but not {operation.name!r} "
                f"(on qubits {list(qubits)})."
            )


def lower_open_circuit(circuit: QuantumCircuit, inputs: Sequence[str] = (), weights: Sequence[str] = ()) -> Program:
    """Return the Program (the gate list that backends run) of a Qiskit `circuit` that may contain channels, resets,
    measurements and `if_test`.
    """
    return _OpenLowering(replace_conditions_with_controls(circuit), inputs, weights).build_program()


class _StepLowering(_OpenLowering):
    """A conversion from a Qiskit circuit to a Program that decomposes non-commuting Hamiltonian evolutions only on up
    to 3 qubits.
    """

    max_decomposed_qubits = 3


def lower_step(circuit: QuantumCircuit, inputs: Sequence[str] = ()) -> Program:
    """Compile `circuit`, one reservoir time step, to a Program, decomposing Hamiltonian evolutions only on up to 3
    qubits.

    Otherwise this is `lower_open_circuit`. Undecomposed evolutions are much faster on density matrices.
    """
    program = _StepLowering(replace_conditions_with_controls(circuit), inputs).build_program()
    return (
        replace(program, in_gates=partial(lower_open_circuit, circuit.copy(), inputs))
        if program.has_evolution
        else program
    )
