"""Transpile registers with a user's Qiskit pass manager."""

from functools import lru_cache
from typing import Any

from qiskit.transpiler import TranspilerError

from ketlearn.backends.device.experiments.experiment import Block, Register
from ketlearn.backends.device.experiments.layout import Layout
from ketlearn.backends.device.experiments.transpilation import (
    PlacedRegister,
    bind_template,
    convert_to_block,
    extract_template,
    place_registers,
    to_qiskit_circuit,
)
from ketlearn.noise.calibration import DeviceNoise

_DIRECTIVE_NAMES = ("barrier", "delay")


def _run_pass_manager(
    placement: PlacedRegister, device: DeviceNoise, pass_manager: Any, has_layout_stage: bool
) -> Block:
    """Run the user's Qiskit `pass_manager` on the single gate sequence (block) of `placement`, and return the resulting
    gates on physical qubit indices.

    With `has_layout_stage` it receives the untranspiled block, and otherwise ketlearn's transpiled one. Raise
    ValueError if the result has a gate that `device` cannot run, or different measurements.
    """
    if has_layout_stage:
        block, width = placement.register.blocks[0], len(placement.register.qubits)
    else:
        qubits, width = placement.layout.qubits, device.n_qubits
        block = tuple(gate.with_qubits(qubits[qubit] for qubit in gate.qubits) for gate in placement.blocks[0].gates)
    template, angles = extract_template(block, keep_constants=True)
    circuit = to_qiskit_circuit(template, width)
    try:
        output_circuit = pass_manager.run(circuit)
    except TranspilerError as error:
        raise ValueError(f"pass_manager failed on a circuit of {width} qubits: {error}") from error
    for instruction in output_circuit.data:
        name, gate_qubits = (
            instruction.name,
            tuple(output_circuit.find_bit(qubit).index for qubit in instruction.qubits),
        )
        is_valid_delay = name == "delay" and device.dt and instruction.operation.unit == "dt"
        if not (name == "barrier" or is_valid_delay or device.can_run(name, gate_qubits)):
            raise ValueError(
                f"pass_manager left {name!r} on qubits {list(gate_qubits)}, which is no working gate of {device.name}. "
                "Build it for this backend, with scheduling in units of dt."
            )
    gates = bind_template(convert_to_block(output_circuit), angles)
    if sorted(gate.slot for gate in gates if gate.name == "measure") != list(range(circuit.num_clbits)):
        raise ValueError("pass_manager must keep each measurement, and add none.")
    return gates


@lru_cache(maxsize=32)
def place_with_pass_manager(
    pass_manager: Any, device: DeviceNoise, registers: tuple[Register, ...], pinned_qubits: tuple[int, ...] | None
) -> list[PlacedRegister]:
    """Return `registers` laid out and transpiled for `device`, using `pass_manager` if it is not None.

    A pass manager with a layout stage replaces ketlearn's transpilation, and any other runs after it. Registers that it
    leaves on disjoint qubits are still packed together. `pinned_qubits` is as for `assign_layouts`.
    """
    if pass_manager is None:
        return place_registers(device, registers, pinned_qubits)
    if registers and registers[0].noise_factor > 1:  # Every factor must fold the same circuit, on the same qubits.
        unfolded_registers = tuple(register._replace(noise_factor=1) for register in registers)
        unfolded = place_with_pass_manager(pass_manager, device, unfolded_registers, pinned_qubits)
        return [
            PlacedRegister(register, placement.layout, device, placement.blocks[0].gates)
            for register, placement in zip(registers, unfolded, strict=True)
        ]
    has_layout_stage = getattr(pass_manager, "layout", None) is not None
    if has_layout_stage and pinned_qubits is not None:
        raise ValueError("Both qubits and the layout stage of pass_manager choose qubits. Give only one.")
    used_qubits_by_round: list[set[int]] = []
    placements = []
    for placement in place_registers(device, registers, pinned_qubits):
        gates = _run_pass_manager(placement, device, pass_manager, has_layout_stage)
        used_qubits = sorted({qubit for gate in gates if gate.name not in _DIRECTIVE_NAMES for qubit in gate.qubits})
        round_index = next(
            (k for k, occupied in enumerate(used_qubits_by_round) if occupied.isdisjoint(used_qubits)),
            len(used_qubits_by_round),
        )
        used_qubits_by_round[round_index : round_index + 1] = [
            set(used_qubits).union(*used_qubits_by_round[round_index : round_index + 1])
        ]
        wires = {qubit: wire for wire, qubit in enumerate(used_qubits)}
        wire_gates = (gate.with_qubits(wires[qubit] for qubit in gate.qubits if qubit in wires) for gate in gates)
        block = tuple(gate for gate in wire_gates if gate.qubits)
        placements.append(
            PlacedRegister(placement.register, Layout(round_index, tuple(used_qubits), True), device, block)
        )
    return placements
