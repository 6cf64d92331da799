"""Transpile a register's blocks for its layout. Blocks that differ only in their varying angles are transpiled once."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import rustworkx as rx
from qiskit.circuit import Barrier, CircuitInstruction, Delay, Parameter, ParameterExpression, QuantumCircuit
from qiskit.circuit.library import UnitaryGate, get_standard_gate_name_mapping
from qiskit.transpiler import Target, TranspilerError, generate_preset_pass_manager

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import Block, Register
from ketlearn.backends.device.experiments.layout import Layout, assign_layouts
from ketlearn.circuits.angles import Angle, AngleTable
from ketlearn.circuits.program import DELAY_NAMES, Gate, decode_square_matrix
from ketlearn.noise.calibration import DEAD_ERROR_THRESHOLD, DeviceNoise

_STANDARD_GATES = get_standard_gate_name_mapping()
# IBM's count of control-system instructions for each operation, and for starting a circuit.
_INSTRUCTIONS = {"barrier": 0, "rz": 1, "sx": 2, "x": 2, "cx": 5, "cz": 5, "ecr": 5, "measure": 10, "reset": 17}
_OTHER_INSTRUCTIONS = 5
START_INSTRUCTIONS = 50
# These are never folded. A Z rotation is a frame change, and has no error to amplify.
_UNFOLDED_NAMES = ("barrier", "delay", "measure", "reset", "id", "rz", "p", "u1")

Region = tuple[int, frozenset[tuple[str, tuple[int, ...]]]]
"""The qubit count of a region, and the (name, qubits) of each working gate in it."""


def list_varying_angles(block: Sequence[Gate]) -> list[Angle]:
    """Return the distinct angles in the gate sequence `block` that depend on the circuit's inputs, in order of first
    use.
    """
    return list(dict.fromkeys(angle for gate in block for angle in gate.angles if not angle.is_constant))


def to_qiskit_operation(gate: Gate, parameters: Mapping[Angle, Parameter]) -> Any:
    """Return `gate` as a Qiskit operation. `parameters` maps each input-dependent angle to its Parameter."""
    if gate.unitary:
        return UnitaryGate(decode_square_matrix(gate.unitary, complex), check_input=False)
    if gate.name == "delay":
        return Delay(round(float(gate.angles[0])))
    if gate.angles:
        return _STANDARD_GATES[gate.name].base_class(*(parameters.get(angle) or float(angle) for angle in gate.angles))
    return Barrier(len(gate.qubits)) if gate.name == "barrier" else _STANDARD_GATES[gate.name]


def to_qiskit_circuit(block: Sequence[Gate], n_qubits: int) -> QuantumCircuit:
    """Return the gate sequence `block` as a Qiskit circuit on `n_qubits`. Each input-dependent angle becomes a
    Parameter named by its expression.
    """
    circuit = QuantumCircuit(n_qubits, max((gate.slot + 1 for gate in block), default=0))
    parameters = {angle: Parameter(str(angle)) for angle in list_varying_angles(block)}
    qubits, clbits = circuit.qubits, circuit.clbits
    for gate in block:
        bits = [clbits[gate.slot]] if gate.name == "measure" else []
        circuit._append(
            CircuitInstruction(to_qiskit_operation(gate, parameters), [qubits[qubit] for qubit in gate.qubits], bits)
        )
    return circuit


def convert_to_block(circuit: QuantumCircuit) -> Block:
    """Return the instructions of a Qiskit `circuit` as a tuple of Gates. This is the inverse of `to_qiskit_circuit`."""
    return tuple(
        Gate(
            instruction.name,
            tuple(circuit.find_bit(qubit).index for qubit in instruction.qubits),
            angles=tuple(
                Angle.parse(str(a)) if isinstance(a, ParameterExpression) else Angle.from_constant(a)
                for a in instruction.params
            ),
            slot=circuit.find_bit(instruction.clbits[0]).index if instruction.clbits else -1,
        )
        for instruction in circuit.data
    )


@lru_cache(maxsize=256)
def _build_pass_manager(region: Region, optimization_level: int, layout: tuple[int, ...] | None) -> Any:
    """Return Qiskit's preset pass manager for `region` (a qubit count and the working native gates), at
    `optimization_level`, with the initial `layout`.
    """
    target, qubits_by_name = Target(num_qubits=region[0]), defaultdict(list)
    for name, qubits in sorted(region[1]):
        qubits_by_name[name].append(qubits)
    for name, qubit_tuples in qubits_by_name.items():
        target.add_instruction(_STANDARD_GATES[name], None if qubit_tuples == [()] else dict.fromkeys(qubit_tuples))
    target.add_instruction(Delay(Parameter("duration")))
    initial_layout = None if layout is None else list(layout)
    return generate_preset_pass_manager(
        optimization_level, target=target, initial_layout=initial_layout, seed_transpiler=0, qubits_initially_zero=False
    )


def _build_unrouting_swaps(circuit: QuantumCircuit, region: Region) -> Block:
    """Return the native swaps that undo the routing permutation of a transpiled `circuit`."""
    permutation = (
        {destination: origin for origin, destination in enumerate(circuit.layout.routing_permutation())}
        if circuit.layout
        else {}
    )
    if all(destination == origin for destination, origin in permutation.items()):
        return ()
    graph = rx.PyGraph(multigraph=False)
    graph.add_nodes_from(range(region[0]))
    graph.add_edges_from_no_data(sorted(qubits for _, qubits in region[1] if len(qubits) == 2))
    swaps = [Gate("swap", tuple(pair)) for pair in rx.graph_token_swapper(graph, permutation, seed=0)]
    return convert_to_block(
        _build_pass_manager(region, 0, tuple(range(region[0]))).run(to_qiskit_circuit(swaps, region[0]))
    )


@lru_cache(maxsize=2048)
def _transpile_block(block: Block, width: int, region: Region, layout: tuple[int, ...] | None, verbatim: bool) -> Block:
    """Transpile the gate sequence `block`, on `width` qubits, to the native gates of `region`, a connected part of the
    chip.

    `layout` has each wire's qubit in the region, or is None to let Qiskit choose. With `verbatim`, no gate is optimised
    away and the routing is undone at the end.
    """
    if not block:
        return ()
    if not verbatim:  # Routing must not pass through a qubit that has been measured.
        operations = [gate for gate in block if gate.slot < 0]
        measurements = [gate for gate in block if gate.slot >= 0]
        block = (*operations, Gate("barrier", tuple(range(width))), *measurements)
    circuit = _build_pass_manager(region, 0 if verbatim else 2, layout).run(to_qiskit_circuit(block, width))
    return convert_to_block(circuit) + (_build_unrouting_swaps(circuit, region) if verbatim else ())


@lru_cache(maxsize=64)
def _select_initial_layout(gates: Block, width: int, region: Region) -> tuple[int, ...]:
    """Return the qubit of `region` that Qiskit's layout passes select for each of the `width` wires of `gates`."""
    layout = _build_pass_manager(region, 1, None).run(to_qiskit_circuit(gates, width)).layout
    return tuple(layout.initial_index_layout(filter_ancillas=True) if layout else range(width))


def extract_template(block: Sequence[Gate], keep_constants: bool) -> tuple[Block, list[Angle]]:
    """Return the gate sequence `block` with variable k in place of its k-th distinct angle, and the list of the
    replaced angles.

    With `keep_constants`, only input-dependent angles are replaced.
    """
    variables: dict[Angle, Angle] = {}

    def replace_angle(angle: Angle) -> Angle:
        if keep_constants and angle.is_constant:
            return angle
        return variables.setdefault(angle, Angle.from_variable(len(variables)))

    template = tuple(
        gate._replace(angles=tuple(map(replace_angle, gate.angles))) if gate.angles else gate for gate in block
    )
    return template, list(variables)


def bind_template(template: Sequence[Gate], angles: Sequence[Angle]) -> Block:
    """Return the gates of `template` with `angles[k]` substituted for variable k."""
    return tuple(
        gate._replace(angles=tuple([angle.substitute(angles.__getitem__) for angle in gate.angles]))
        if gate.angles
        else gate
        for gate in template
    )


@lru_cache(maxsize=4096)
def _build_inverse_template(name: str, qubits: tuple[int, ...], region: Region) -> Block:
    """Return the inverse of gate `name` on `qubits` in the native gates of `region`, with variables for its angles."""
    gate = Gate(name, qubits, angles=tuple(map(Angle.from_variable, range(len(_STANDARD_GATES[name].params)))))
    return convert_to_block(
        _build_pass_manager(region, 0, tuple(range(region[0]))).run(to_qiskit_circuit([gate], region[0]).inverse())
    )


def _fold_gates(block: Block, noise_factor: int, region: Region) -> Block:
    """Return the gate sequence `block` with each noisy gate G replaced by G (G^-1 G)..., `noise_factor` gates in all,
    to amplify noise for zero-noise extrapolation.

    Barriers stop the provider from cancelling the repeats. Each delay is repeated `noise_factor` times.
    """
    gates: list[Gate] = []
    for gate in block:
        gates += [gate] * (noise_factor if gate.name == "delay" else 1)
        if noise_factor > 1 and gate.name not in _UNFOLDED_NAMES:
            barrier, inverse_gates = (
                Gate("barrier", gate.qubits),
                bind_template(_build_inverse_template(gate.name, gate.qubits, region), gate.angles),
            )
            gates += [barrier, *inverse_gates, barrier, gate] * (noise_factor // 2)
    return tuple(gates)


class NativeBlock:
    """A transpiled gate sequence on a register's physical qubits, renumbered from 0, with its gate counts
    and duration.
    """

    def __init__(self, gates: Block, noise: DeviceNoise) -> None:
        self.gates = gates
        self.varying_angles = list_varying_angles(gates)
        self.measured_qubits = [
            gate.qubits[0] for gate in sorted(gates, key=lambda gate: gate.slot) if gate.name == "measure"
        ]
        self.n_varying, self.n_bits = len(self.varying_angles), len(self.measured_qubits)
        self.n_two_qubit = sum(len(gate.qubits) == 2 and gate.name != "barrier" for gate in gates)
        instruction_counts: Counter[int] = Counter()
        finish_times = [0.0] * noise.n_qubits
        for gate in gates:
            finish_time = max(finish_times[qubit] for qubit in gate.qubits) + noise.seconds_of(gate)
            for qubit in gate.qubits:
                instruction_counts[qubit] += _INSTRUCTIONS.get(gate.name, _OTHER_INSTRUCTIONS)
                finish_times[qubit] = finish_time
        self.n_instructions, self.seconds = max(instruction_counts.values(), default=0), max(finish_times)

    def evaluate_angles(self, inputs: Floats) -> Floats:
        """Return the input-dependent angles for each row of `inputs`, modulo 4 pi, with shape (n_rows, n_varying)."""
        angles = _compile_angles(tuple(self.varying_angles), inputs.shape[1])
        return np.fmod(angles.evaluate(inputs, np.empty(0)).varying.T, 4 * np.pi)


_compile_angles = lru_cache(maxsize=1024)(AngleTable)


def _convert_delays_to_dt(register: Register, device: DeviceNoise) -> Register:
    """Return `register` with each delay rounded to an integer multiple of the device's time step `device.dt`. Raise
    ValueError if there is a delay and no `dt`.
    """
    if not any(gate.name in DELAY_NAMES for block in register.blocks for gate in block):
        return register
    if not (dt := device.dt):
        raise ValueError(
            f"The circuit has a delay, and {device.name} reports no dt, so it cannot schedule one. Remove the delay."
        )

    def convert_gate(gate: Gate) -> Gate:
        if gate.name != "delay_seconds":
            return gate
        return Gate("delay", gate.qubits, angles=(Angle.from_constant(round(float(gate.angles[0]) / dt)),))

    return register._replace(blocks=tuple(tuple(map(convert_gate, block)) for block in register.blocks))


class PlacedRegister:
    """A `register` on the physical qubits of `layout`, which is transpiled when `blocks` is first read.

    `native_block` is the register's single block, if a user's pass manager has already transpiled it.
    """

    def __init__(
        self, register: Register, layout: Layout, device: DeviceNoise, native_block: Block | None = None
    ) -> None:
        self.register = _convert_delays_to_dt(register, device)
        self.layout, self.noise, self._native_block = layout, device.on(layout.qubits), native_block

    @cached_property
    def blocks(self) -> list[NativeBlock]:
        """The register's gate sequences in native gates, each noisy gate repeated `noise_factor` times. Raise
        ValueError if the device lacks a required gate.
        """
        working_gates = frozenset(
            (name, qubits) for name, qubits, _, error in self.noise.gates if error < DEAD_ERROR_THRESHOLD
        )
        if "reset" not in {name for name, _ in working_gates} and any(
            gate.name == "reset" for block in self.register.blocks for gate in block
        ):
            raise ValueError(
                f"This circuit resets qubits, and {self.noise.name} cannot. NoiseInducedReservoir needs no reset."
            )
        region = self.noise.n_qubits, working_gates
        try:
            blocks = self._transpile_blocks(region) if self._native_block is None else [self._native_block]
            return [NativeBlock(_fold_gates(block, self.register.noise_factor, region), self.noise) for block in blocks]
        except TranspilerError as error:
            raise ValueError(f"A circuit cannot be written in the gates of {self.noise.name}: {error}") from error

    def _transpile_blocks(self, region: Region) -> list[Block]:
        """Return each gate sequence of the register, transpiled to the native gates of `region`, its part
        of the chip.
        """
        blocks, verbatim = self.register.blocks, self.register.verbatim
        width = len(self.register.qubits)
        layout = tuple(range(width)) if self.layout.is_order_fixed else None
        if layout is None and verbatim:
            gates = [gate for block in blocks for gate in block if gate.name != "delay"]
            layout = _select_initial_layout(extract_template(gates, False)[0], width, region)
        templates = (extract_template(block, keep_constants=True) for block in blocks)
        return [
            bind_template(_transpile_block(template, width, region, layout, verbatim), angles)
            for template, angles in templates
        ]


@lru_cache(maxsize=16)
def place_registers(
    device: DeviceNoise, registers: tuple[Register, ...], pinned_qubits: tuple[int, ...] | None
) -> list[PlacedRegister]:
    """Assign physical qubits of `device` to each of `registers`, and return a PlacedRegister for each. `pinned_qubits`
    is the user's physical qubit for each model qubit, or None for an automatic layout.
    """
    layouts = assign_layouts(device, registers, pinned_qubits)
    return [PlacedRegister(register, layout, device) for register, layout in zip(registers, layouts, strict=True)]
