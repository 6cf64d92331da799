"""Rewrite classically controlled gates as quantum-controlled gates, which is exact on average over the outcomes."""

from collections.abc import Iterator, Mapping
from typing import Any

from qiskit.circuit import AnnotatedOperation, ClassicalRegister, Clbit, ControlModifier, Gate, QuantumCircuit


def _iter_controlled_gates(instruction: Any, qubit_by_clbit: Mapping[Clbit, Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Yield (controlled gate, qubits) pairs equivalent to the `if_test` in `instruction`.

    `qubit_by_clbit` maps each classical bit to the qubit that was measured into it and has not changed since.
    """
    condition = instruction.operation.condition
    if not isinstance(condition, tuple):
        raise ValueError("An if_test must compare a bit or a register with a number, as in if_test((bit, 1)).")
    target, value = condition[0], int(condition[1])
    bits = list(target) if isinstance(target, ClassicalRegister) else [target]
    controls = [qubit_by_clbit.get(bit) for bit in bits]
    if None in controls or len({*controls, *instruction.qubits}) < len(controls) + len(instruction.qubits):
        raise ValueError(
            "An if_test must follow the measurement of its bits in the same step, and may act only on other qubits. "
            "Put any reset or gate on the measured qubits after it."
        )
    for is_else, body in enumerate(instruction.operation.blocks):
        gates = QuantumCircuit(body.qubits)
        for body_instruction in body.data:
            if not isinstance(body_instruction.operation, Gate | AnnotatedOperation):
                raise ValueError(f"An if_test may hold only gates, and not {body_instruction.name!r}.")
            gates.append(body_instruction)
        if not gates.data:
            continue
        if is_else:
            control_states = [state for state in range(1 << len(bits)) if state != value]
        else:
            control_states = [value] if value < 1 << len(bits) else []
        for state in control_states:
            gate = AnnotatedOperation(gates.to_gate(), ControlModifier(len(bits), state))
            yield gate, [*controls, *instruction.qubits]


def replace_conditions_with_controls(circuit: QuantumCircuit) -> QuantumCircuit:
    """Return `circuit` with each `if_test` replaced by gates controlled on the qubits that its condition measured."""
    if not circuit.has_control_flow_op():
        return circuit
    out = circuit.copy_empty_like()
    qubit_by_clbit: dict[Clbit, Any] = {}
    for instruction in circuit.data:
        if instruction.name == "if_else":
            for gate, qubits in _iter_controlled_gates(instruction, qubit_by_clbit):
                out.append(gate, qubits)
        else:
            out.append(instruction)
        if instruction.name == "measure":
            qubit_by_clbit[instruction.clbits[0]] = instruction.qubits[0]
        elif instruction.name != "barrier":
            qubit_by_clbit = {bit: qubit for bit, qubit in qubit_by_clbit.items() if qubit not in instruction.qubits}
    return out
