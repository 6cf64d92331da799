"""A reservoir's step as blocks of gates, and the circuits of the restart and single-pass protocols."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import (
    SIMULATOR_HINT,
    Experiment,
    MeasurementCircuit,
    Register,
    bind_gates,
    build_basis_rotations,
    build_measurements,
    build_register,
    make_rotation,
)
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.directives import list_directives, merge_directives
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.circuits.program import Gate, Pauli, Program, invert_gates
from ketlearn.circuits.steps import READ_LABEL, Step
from ketlearn.noise import OnQubits
from ketlearn.noise.hardware import BackAction, BuiltDamping, SurrogateDamping

# Lowering turns these into rotations, which would come back as more native gates than were written.
_PRESERVED_GATE_NAMES = ("x", "y", "z", "s", "sdg", "t", "tdg", "sx", "sxdg")


class MeasurementSetting(NamedTuple):
    """One measurement basis of a reservoir's register."""

    rotation_block: int
    measurement_block: int
    inverse_block: int
    """The indices of the blocks that rotate to the Z basis, measure, and rotate back."""
    products: tuple[tuple[int, ...], ...]
    """The bits of each Pauli string."""
    columns: list[int]
    """Each string's output column, at the first read of a step."""

    @property
    def block_indices(self) -> tuple[int, int, int]:
        """The register's indices of the gate blocks that rotate to the Z basis, measure, and rotate back."""
        return self.rotation_block, self.measurement_block, self.inverse_block


class ReservoirComponent(NamedTuple):
    """A connected group of a reservoir's qubits. Gate sequence 0 of its register prepares the initial state, and gate
    sequence k precedes the k-th of the `n_reads` output measurements in a time step.
    """

    n_reads: int
    stride: int
    """The distance between the output columns of one Pauli string at consecutive reads."""
    settings: list[MeasurementSetting]
    is_single_pass: bool


class ReservoirPlan(NamedTuple):
    """A register and a component for each connected group of the reservoirs' qubits."""

    registers: tuple[Register, ...]
    components: list[ReservoirComponent]
    n_outputs: int


def _split_at_reads(program: Program, weights: Sequence[float], is_v1: bool) -> list[list[Gate]]:
    """Return the instructions of `program` as the user wrote them, with `weights` bound, split at each read.

    With `is_v1`, only top-level barriers are kept, and no delay. A read is a marker in a time step at which the
    reservoir's outputs are measured.
    """
    program = program.in_gates() if program.in_gates else program
    all_gates, start = bind_gates(program, weights), 0
    segments: list[list[Gate]] = [[]]
    for source in program.sources:
        gates, first_index, start = all_gates[start : source.end], start, source.end
        if source.name == READ_LABEL:
            segments.append([])
        elif (source.name in ("id", "barrier") and not gates) or (
            source.name in _PRESERVED_GATE_NAMES and len(gates) == 1
        ):
            segments[-1].append(Gate(source.name, source.qubits))
        else:
            directives = [] if is_v1 else list_directives([source])
            segments[-1] += merge_directives(list(enumerate(gates, first_index)), directives)
    return segments


def _iter_damping_gates(step: Step) -> Iterator[Gate]:
    """Yield the gates that implement each BuiltDamping of `step`. The ancilla of qubit q is qubit n_qubits + q."""
    n = step.program.n_qubits
    for noise in step.noise:
        base_noise, qubits = (noise.noise, noise.qubits) if isinstance(noise, OnQubits) else (noise, range(n))
        if isinstance(base_noise, BuiltDamping):
            angle = math.acos(math.sqrt(base_noise.gamma))
            # With the ancilla in |0>, one cx between two rotations is a controlled rotation.
            for qubit in qubits:
                yield make_rotation("ry", n + qubit, angle)
                yield Gate("cx", (qubit, n + qubit))
                yield make_rotation("ry", n + qubit, -angle)
                yield from (Gate("cx", (n + qubit, qubit)), Gate("reset", (n + qubit,)))
        elif not isinstance(base_noise, SurrogateDamping | BackAction):
            raise ValueError(f"noise={noise!r} is simulated. {SIMULATOR_HINT} BuiltDamping runs on both.")


def _build_measurement_blocks(axes: dict[int, str], strength: float, n_qubits: int) -> list[list[Gate]]:
    """Return three gate sequences that measure each qubit in `axes` along its Pauli axis: the rotation to the Z basis,
    the measurements, and the rotation back.

    With `strength` below 1, the measurement is weak: qubit q is partly copied to ancilla `n_qubits` + q, which is
    measured.
    """
    rotations = build_basis_rotations(axes)
    if strength == 1:
        return [rotations, build_measurements(axes), invert_gates(rotations)]
    ancillas = {n_qubits + qubit: "Z" for qubit in axes}
    copy_gates = [make_rotation("ry", ancilla, math.acos(strength)) for ancilla in ancillas]
    copy_gates += [Gate("cx", (qubit, n_qubits + qubit)) for qubit in axes]
    return [
        rotations + copy_gates,
        build_measurements(ancillas),
        [Gate("reset", (ancilla,)) for ancilla in ancillas] + invert_gates(rotations),
    ]


def _build_step_blocks(step: Step, is_v1: bool = False) -> list[list[Gate]]:
    """Return lists of gates: those that prepare the initial state of `step`, then those before each of its readouts.

    The last list ends with the damping gates. `is_v1` builds them as journal version 1 did, without delays.
    """
    segments = _split_at_reads(step.program, step.weights, is_v1)
    segments[-1] += _iter_damping_gates(step)
    return [[gate for gates in _split_at_reads(step.initial, (), is_v1) for gate in gates], *segments]


def _iter_components(
    step: Step, qubit_offset: int, output_offset: int
) -> Iterator[tuple[Register, ReservoirComponent]]:
    """Yield a register and its description for each connected group of measured qubits of the reservoir `step`.

    `qubit_offset` and `output_offset` count the qubits and the outputs of the preceding reservoirs.
    """
    n, step_blocks, v1_step_blocks = (
        step.program.n_qubits,
        _build_step_blocks(step),
        _build_step_blocks(step, is_v1=True),
    )
    edges = [gate.qubits for gates in step_blocks for gate in gates if gate.name != "barrier"]
    strength = min((noise.strength for noise in step.noise if isinstance(noise, BackAction)), default=1.0)
    edges += [(qubit, n + qubit) for pauli in step.paulis for qubit in pauli.qubits if strength < 1]
    labels = label_components(edges + [pauli.qubits for pauli in step.paulis if pauli.qubits], 2 * n)
    indices_by_label: dict[int, list[int]] = defaultdict(list)
    for pauli_index, pauli in enumerate(step.paulis):
        if pauli.qubits:
            indices_by_label[labels[pauli.qubits[0]]].append(pauli_index)
    is_single_pass = any(isinstance(noise, BackAction) for noise in step.noise)
    for label, pauli_indices in sorted(indices_by_label.items()):
        blocks, settings = list(step_blocks), []
        component_paulis: list[Pauli] = [step.paulis[pauli_index] for pauli_index in pauli_indices]
        for axes, members in group_measurement_settings(component_paulis):
            bits = {qubit: bit for bit, qubit in enumerate(axes)}
            products = tuple(tuple(bits[qubit] for qubit in component_paulis[k].qubits) for k in members)
            columns = [output_offset + pauli_indices[k] for k in members]
            settings.append(MeasurementSetting(len(blocks), len(blocks) + 1, len(blocks) + 2, products, columns))
            blocks += _build_measurement_blocks(axes, strength, n)
        qubits = [qubit for qubit in range(2 * n) if labels[qubit] == label]
        register = build_register(qubits, blocks, n, True, qubit_offset)
        if v1_step_blocks != step_blocks:
            v1_blocks = v1_step_blocks + blocks[len(step_blocks) :]
            register = register._replace(v1_register=build_register(qubits, v1_blocks, n, True, qubit_offset))
        yield register, ReservoirComponent(step.n_reads, len(step.paulis), settings, is_single_pass)


@lru_cache(maxsize=8)
def plan_reservoirs(steps: tuple[Step, ...]) -> ReservoirPlan:
    """Return a ReservoirPlan for `steps`, each reservoir's circuit for one time step: a register and its measurement
    bases for each connected group of qubits. Qubits and outputs are numbered consecutively across the reservoirs.
    """
    pairs: list[tuple[Register, ReservoirComponent]] = []
    n_qubits = n_outputs = 0
    for step in steps:
        pairs += _iter_components(step, n_qubits, n_outputs)
        n_qubits, n_outputs = n_qubits + step.program.n_qubits, n_outputs + step.n_outputs
    return ReservoirPlan(tuple(register for register, _ in pairs), [component for _, component in pairs], n_outputs)


class RestartExperiment(NamedTuple):
    """An experiment whose results, reshaped, are outputs[:, times, columns]."""

    experiment: Experiment
    times: slice
    columns: list[int]


def _build_window_experiment(
    plan: ReservoirPlan, circuits: Sequence[MeasurementCircuit], inputs: Floats, depth: int
) -> Experiment:
    """Return an experiment of `circuits` with a row for each window of `depth` consecutive steps of `inputs`.

    `inputs` has shape (n_sequences, n_steps, n_inputs).
    """
    windows = np.moveaxis(sliding_window_view(inputs, depth, axis=1), 3, 2)

    def get_rows(start: int, stop: int) -> Floats:
        return windows[np.unravel_index(np.arange(start, stop), windows.shape[:2])]

    return Experiment(plan.registers, tuple(circuits), len(windows) * windows.shape[1], get_rows, (inputs,), depth)


def _offset_bits(products: Sequence[tuple[int, ...]], offset: int) -> list[tuple[int, ...]]:
    """Return `products`, each a tuple of the measured bits whose parity gives one Pauli string, with `offset` added to
    each bit index.
    """
    return [tuple(offset + bit for bit in bits) for bits in products]


def iter_restart_experiments(
    plan: ReservoirPlan, inputs: Floats, n_past: int, window: int
) -> Iterator[RestartExperiment]:
    """Yield the experiments that measure reservoirs by restarting: each output has its own circuit, which reruns the
    earlier time steps and then measures.

    `inputs` has shape (n_sequences, n_steps, n_inputs). Its first `n_past` steps are history, and have no outputs. A
    circuit runs at most `window` steps.
    """
    # Keyed by read and setting. An entry has a circuit, the number of bits that it measures before its products (a
    # fixed count, and a count for each earlier step), and its output columns.
    circuit_groups: dict[tuple[int, int], list[tuple[MeasurementCircuit, int, int, list[int]]]] = defaultdict(list)
    for register_index, (register, component) in enumerate(zip(plan.registers, plan.components, strict=True)):
        body = tuple(range(1, 1 + component.n_reads))
        for read in range(0 if component.is_single_pass else component.n_reads):
            for k, setting in enumerate(component.settings):
                tail = (*body[: read + 1], setting.rotation_block, setting.measurement_block)
                circuit = MeasurementCircuit(register_index, setting.products, head=(0,), body=body, tail=tail)
                columns = [column + read * component.stride for column in setting.columns]
                circuit_groups[read, k].append(
                    (circuit, register.count_bits(range(read + 2)), register.count_bits(body), columns)
                )
    for depth in range(min(n_past + 1, window), min(inputs.shape[1], window) + 1):
        start = max(depth - 1, n_past)
        stop = inputs.shape[1] if depth == window else depth
        for group in circuit_groups.values():
            circuits = [
                circuit._replace(
                    products=tuple(_offset_bits(circuit.products, fixed_bits + (depth - 1) * bits_per_step))
                )
                if fixed_bits or bits_per_step
                else circuit
                for circuit, fixed_bits, bits_per_step, _ in group
            ]
            experiment = _build_window_experiment(plan, circuits, inputs[:, start + 1 - depth : stop], depth)
            yield RestartExperiment(
                experiment,
                slice(start - n_past, stop - n_past),
                [column for *_, circuit_columns in group for column in circuit_columns],
            )


def build_single_pass_experiment(
    plan: ReservoirPlan, inputs: Floats, n_past: int
) -> tuple[Experiment, list[list[int]]]:
    """Return an experiment that runs each input sequence once through the reservoirs that have measurement back-action,
    measuring mid-circuit at every time step, and the reservoir output columns of each circuit.

    `inputs` and `n_past` are as for `iter_restart_experiments`. Circuit k's results reshape to (n_steps - n_past,
    len(columns[k])).
    """
    circuits, columns = [], []
    for register_index, (register, component) in enumerate(zip(plan.registers, plan.components, strict=True)):
        if component.is_single_pass:
            (setting,) = component.settings
            body = tuple(block for read in range(component.n_reads) for block in (1 + read, *setting.block_indices))
            initial_bits, bits_per_step = register.count_bits([0]), register.count_bits(body)
            read_offsets = [
                initial_bits + register.count_bits(body[: 4 * read + 1]) for read in range(component.n_reads)
            ]
            bit_offsets = [
                read_offset + bits_per_step * time
                for time in range(n_past, inputs.shape[1])
                for read_offset in read_offsets
            ]
            products = tuple(bits for offset in bit_offsets for bits in _offset_bits(setting.products, offset))
            circuits.append(MeasurementCircuit(register_index, products, head=(0,), body=body, tail=body[:-1]))
            columns.append(
                [column + read * component.stride for read in range(component.n_reads) for column in setting.columns]
            )
    return _build_window_experiment(plan, circuits, inputs, inputs.shape[1]), columns
