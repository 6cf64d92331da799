"""Lower a pub's circuit to programs, and find the qubit that each of its classical bits measures."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import (
    Barrier,
    CircuitInstruction,
    Delay,
    Gate,
    Instruction,
    Measure,
    Parameter,
    QuantumCircuit,
    Qubit,
    Reset,
)
from qiskit.circuit.library import Initialize

from ketlearn.arrays import Floats
from ketlearn.backends.capabilities import is_exact
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.directives import iter_directive_sources
from ketlearn.circuits.loading import is_raw_feature_vector
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.program import Program
from ketlearn.circuits.steps import lower_open_circuit
from ketlearn.noise.base import as_noise_tuple
from ketlearn.noise.insertion import has_only_global_noise
from ketlearn.variational.model import snapshot_gates

_MAX_CACHED_CIRCUITS = 64
NO_WEIGHTS = np.empty(0)


class PreparedCircuit(NamedTuple):
    """A circuit with its measurements removed. Its inputs are the original's parameters, in Qiskit's order."""

    circuit: QuantumCircuit
    parameters: list[Parameter]
    qubit_by_clbit: dict[int, int]
    """For each classical bit's index, the qubit whose final measurement gives its value."""
    n_ancillas: int
    keeps_resets: bool
    """Whether resets are channels. Otherwise the circuit is unitary."""
    program: Program | None = None
    """None if each row's parameter values must be assigned before lowering."""
    has_symbolic_delay: bool = False

    def build_program(self, circuit: QuantumCircuit, inputs: Sequence[str] = ()) -> Program:
        """Compile `circuit` to the gate list that backends run, with the parameters named `inputs` as inputs.

        `circuit` is `self.circuit`, or a copy with assigned parameters. Resets become channels if `keeps_resets` is
        set.
        """
        return lower_open_circuit(circuit, inputs) if self.keeps_resets else lower_circuit(circuit, inputs)

    def build_batches(self, rows: Floats) -> list[CircuitBatch]:
        """Return the state batches that a backend runs for `rows` of parameter values: one batch for all rows if the
        compiled `program` is set, else one batch for each row.
        """
        if self.program:
            return [CircuitBatch(self.program, rows, NO_WEIGHTS)]
        bindings = (dict(zip(self.parameters, row, strict=True)) for row in rows)
        bound = (self.circuit.assign_parameters(binding, strict=False) for binding in bindings)
        return [CircuitBatch(self.build_program(circuit), np.empty((1, 0)), NO_WEIGHTS) for circuit in bound]


_prepared_cache: dict[tuple[int, bool], tuple[Any, PreparedCircuit]] = {}
_lock = threading.Lock()


def prepare_circuit(circuit: QuantumCircuit, backend: Any) -> PreparedCircuit:
    """Return `circuit` with its measurements moved to the end, compiled to the form that `backend` runs.

    Raise ValueError if `backend` has gate or readout noise and a qubit is used again after its measurement.
    """
    prepared = _get_prepared(circuit, keeps_resets=False)
    # The gates that move a state to an ancilla would get noise that the user's circuit does not have.
    if prepared.n_ancillas and not has_only_global_noise(as_noise_tuple(getattr(backend, "noise", None))):
        prepared = _get_prepared(circuit, keeps_resets=True)
        if prepared.n_ancillas:
            raise ValueError(
                "A qubit that is used again after its measurement cannot run under noise. Give the later gates "
                "another qubit, or use a backend without noise."
            )
    if prepared.has_symbolic_delay and not is_exact(backend):
        return prepared._replace(program=None)
    return prepared


def _get_prepared(circuit: QuantumCircuit, keeps_resets: bool) -> PreparedCircuit:
    """Return `_build_prepared(circuit, keeps_resets)`, from a cache unless `circuit` has been edited since."""
    snapshot = circuit.qubits[:], circuit.clbits[:], circuit.global_phase, snapshot_gates(circuit)
    cached_snapshot, prepared = _prepared_cache.get((id(circuit), keeps_resets), (None, None))
    if prepared is None or cached_snapshot != snapshot:
        prepared = _build_prepared(circuit, keeps_resets)
        with _lock:
            if len(_prepared_cache) >= _MAX_CACHED_CIRCUITS:
                del _prepared_cache[next(iter(_prepared_cache))]
            _prepared_cache[id(circuit), keeps_resets] = snapshot, prepared
    return prepared


def _build_prepared(circuit: QuantumCircuit, keeps_resets: bool) -> PreparedCircuit:
    """Move the measurements of `circuit` to the end, and compile it to the gate list that backends run.

    The result's `program` is None if compilation needs bound parameters. With `keeps_resets`, a reset stays a
    channel instead of becoming a swap with an ancilla.
    """
    deferred, measured = _defer_measurements(circuit, keeps_resets)
    n_ancillas = deferred.num_qubits - circuit.num_qubits
    prepared = PreparedCircuit(deferred, list(circuit.parameters), measured, n_ancillas, keeps_resets)
    try:
        program = prepared.build_program(deferred, [parameter.name for parameter in prepared.parameters])
    except ValueError:
        if not deferred.parameters:
            raise
        # A gate's definition may need bound parameters. Any other error is raised again after binding.
        return prepared
    durations = (source.duration for source in iter_directive_sources(program.sources) if source.duration)
    return prepared._replace(program=program, has_symbolic_delay=any(value is None for value, _ in durations))


def _has_reset_or_measurement(operation: Any) -> bool:
    """Return whether the definition of `operation` has a reset or a measurement, at any depth."""
    if isinstance(operation, Gate) or not isinstance(operation, Instruction) or is_raw_feature_vector(operation):
        return False
    return operation.definition is not None and any(
        isinstance(part.operation, Reset | Measure) or _has_reset_or_measurement(part.operation)
        for part in operation.definition.data
        if not part.is_standard_gate()
    )


def _iter_instructions(circuit: QuantumCircuit) -> Iterator[CircuitInstruction]:
    """Yield the instructions, with each composite one that resets or measures replaced by its definition.

    An `initialize` on unused qubits resets nothing, and stays one instruction.
    """
    stack, used = list(reversed(circuit.data)), set[Qubit]()
    while stack:
        instruction = stack.pop()
        operation = None if instruction.is_standard_gate() else instruction.operation
        is_first_initialize = isinstance(operation, Initialize) and used.isdisjoint(instruction.qubits)
        if is_first_initialize or not _has_reset_or_measurement(operation):
            used.update(() if isinstance(operation, Barrier | Delay) else instruction.qubits)
            yield instruction
            continue
        body = instruction.operation.definition
        bits = dict(zip([*body.qubits, *body.clbits], [*instruction.qubits, *instruction.clbits], strict=True))
        stack += [
            part.replace(qubits=[bits[bit] for bit in part.qubits], clbits=[bits[bit] for bit in part.clbits])
            for part in reversed(body.data)
        ]


def _defer_measurements(circuit: QuantumCircuit, keeps_resets: bool) -> tuple[QuantumCircuit, dict[int, int]]:
    """Return `circuit` without its measurements, and the qubit to measure at the end for each classical bit.

    A qubit that is used after a measurement is first copied to an ancilla. A reset swaps its qubit with an ancilla,
    unless `keeps_resets` is set and the qubit stores no measurement outcome.
    """
    if circuit.has_control_flow_op():
        raise ValueError("Control flow is not supported. Write each conditional gate as a controlled gate.")
    unitary = QuantumCircuit(circuit.qubits, global_phase=circuit.global_phase)
    qubit_by_clbit: dict[Any, Qubit] = {}
    used: set[Qubit] = set()
    measured_qubits: set[Qubit] = set()
    # A delay after a measurement cannot change its outcome, so it is added only once the outcome has been moved.
    pending_delays: dict[Qubit, list[CircuitInstruction]] = defaultdict(list)

    def move_to_ancilla(qubit: Qubit, gate: Any) -> None:
        ancilla = Qubit()
        unitary.add_bits([ancilla])
        gate(qubit, ancilla)
        qubit_by_clbit.update(
            {bit: ancilla for bit, measured_qubit in qubit_by_clbit.items() if measured_qubit == qubit}
        )
        measured_qubits.discard(qubit)
        for delay in pending_delays.pop(qubit, ()):
            unitary._append(delay)

    for instruction in _iter_instructions(circuit):
        operation = None if instruction.is_standard_gate() else instruction.operation
        qubits = instruction.qubits
        if isinstance(operation, Measure):
            if qubits[0] in pending_delays:
                move_to_ancilla(qubits[0], unitary.cx)
            qubit_by_clbit[instruction.clbits[0]] = qubits[0]
            measured_qubits.add(qubits[0])
        elif isinstance(operation, Reset):
            if keeps_resets and qubits[0] not in measured_qubits:
                unitary._append(instruction)
            elif qubits[0] in used or qubits[0] in measured_qubits:
                move_to_ancilla(qubits[0], unitary.swap)
            used.discard(qubits[0])
        elif instruction.clbits:
            raise ValueError(f"The instruction {instruction.name!r} holds classical bits. Call decompose() first.")
        elif isinstance(operation, Delay) and qubits[0] in measured_qubits:
            pending_delays[qubits[0]].append(instruction)
        else:
            if not isinstance(operation, Barrier | Delay):
                for qubit in [qubit for qubit in qubits if qubit in measured_qubits]:
                    move_to_ancilla(qubit, unitary.cx)
                used.update(qubits)
            unitary._append(instruction)
    return unitary, {
        circuit.find_bit(bit).index: unitary.find_bit(qubit).index for bit, qubit in qubit_by_clbit.items()
    }
