"""The programs that a twin simulates: native circuits, with the noise of their gates, idle periods and readout."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.circuit_packing import compute_outcome_table
from ketlearn.backends.device.experiments.experiment import MeasurementCircuit
from ketlearn.backends.device.experiments.idle_noise import (
    IdlePeriod,
    build_idle_channels,
    find_idle_periods,
    find_steady_idle_periods,
    split_idle_periods,
)
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.experiments.reservoirs import ReservoirComponent, plan_reservoirs
from ketlearn.backends.device.experiments.transpilation import (
    PlacedRegister,
    list_varying_angles,
    place_registers,
    to_qiskit_circuit,
)
from ketlearn.backends.simulator.sampling.shared_shots import MAX_JOINT_QUBITS, ShotPlan, plan_shots
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.program import STANDARD_ANGLES, Gate, Pauli, Program, SourceInstruction, decode_square_matrix
from ketlearn.circuits.steps import READ_LABEL, Step, lower_open_circuit
from ketlearn.circuits.transfer import make_channel_gate
from ketlearn.engine.density.feedback import Feedback
from ketlearn.noise import OnQubits, ReadoutError
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.noise.insertion import insert_noise


class TwinOptions(NamedTuple):
    """The settings of a Twin's noise simulation: the error mitigation, and whether idle qubits decay."""

    mitigation: Mitigation
    has_idle_decay: bool


class _NoisyProgramBuilder:
    """Builds one noisy Program from sequences of native gates, adding the noise channels of the calibration `noise`
    under `options`.
    """

    def __init__(self, noise: DeviceNoise, options: TwinOptions) -> None:
        self._noise, self._options = noise, options
        self._gates: list[Gate] = []
        self._sources: list[SourceInstruction] = []

    def build_program(self, n_inputs: int) -> Program:
        """Return a Program of the gates and noise channels appended so far, with `n_inputs` inputs and no weights."""
        empty = Program(self._noise.n_qubits, n_inputs, 0, (), STANDARD_ANGLES, (), ())
        return empty.with_gates(self._gates, self._sources)

    def append_gates(self, gates: Sequence[Gate], name: str = "kraus") -> None:
        """Append `gates` to the program without adding noise, recorded as one source-circuit instruction
        called `name`.
        """
        self._gates += gates
        self._sources.append(SourceInstruction(name, (), len(self._gates)))

    def _add_gate_noise(self, block: Sequence[Gate]) -> Iterator[list[Gate]]:
        """Return an iterator with one list for each native gate in `block`: the equivalent simulator gates, followed by
        the gate's calibrated noise channels.
        """
        varying = list_varying_angles(block)
        ideal = lower_open_circuit(to_qiskit_circuit(block, self._noise.n_qubits), list(map(str, varying)))
        noisy = insert_noise(ideal, (self._noise,))
        angles = [(angle.substitute(varying.__getitem__),) for angle in noisy.expressions]
        twirls_gates = self._options.mitigation.twirls_gates
        gates = []
        for gate in noisy.gates:
            if gate.slot >= 0:
                gate = gate._replace(slot=-1, angles=angles[gate.slot] if gate.angles else ())
            if twirls_gates and gate.transfer and len(gate.qubits) == 2:
                # Averaged over all twirls, a gate's error is a Pauli channel.
                gate = make_channel_gate(gate.qubits, np.diag(np.diag(decode_square_matrix(gate.transfer))))
            gates.append(gate)
        return (gates[start:stop] for start, stop in pairwise([0, *(source.end for source in noisy.sources)]))

    def get_idle_channels(self, period: IdlePeriod) -> tuple[Gate, ...]:
        """Return the noise channels that act on a qubit during its idle `period`, or () if the option `has_idle_decay`
        is False.
        """
        mitigation, has_idle_decay = self._options
        return (
            build_idle_channels(self._noise, period.qubit, period.seconds, mitigation.pulses) if has_idle_decay else ()
        )

    def append_block(self, block: Sequence[Gate], idle_periods: Sequence[IdlePeriod] = ()) -> list[Gate]:
        """Append the native gate sequence `block` to the program, with its gate noise and the noise of `idle_periods`.
        Return the appended gates and noise channels.
        """
        if not block:
            return []
        noise, mitigation = self._noise, self._options.mitigation
        gates: list[Gate] = []
        idle_channels: dict[int, list[Gate]] = defaultdict(list)
        for period in idle_periods:
            idle_channels[period.gate_index] += self.get_idle_channels(period)
        noisy_gates = self._add_gate_noise([gate for gate in block if gate.name != "delay"])
        # Decoupling fills a circuit's own delays, except on a qubit that is still in |0>.
        pulses = mitigation.pulses if mitigation.pass_manager is None else ()
        active_qubits: set[int] = set()
        for gate_index, gate in enumerate(block):
            if gate.name == "delay":
                (qubit,) = gate.qubits
                gates += build_idle_channels(
                    noise, qubit, noise.seconds_of(gate), pulses if qubit in active_qubits else ()
                )
            else:
                gates += next(noisy_gates)
                active_qubits.update(gate.qubits)
            gates += idle_channels[gate_index]
        self.append_gates(gates)
        return gates

    def append_inverse(self, gates: Sequence[Gate]) -> None:
        """Append the inverse of the sequence `gates`, which holds one-qubit gates and noise channels. A channel is
        undone by inverting its transfer matrix, which is unphysical.
        """
        for gate in reversed(gates):
            self.append_gates(
                [
                    make_channel_gate(gate.qubits, np.linalg.inv(decode_square_matrix(gate.transfer)))
                    if gate.transfer
                    else gate.adjoint()
                ]
            )


@lru_cache(maxsize=1024)
def build_noisy_circuit(
    placement: PlacedRegister, circuit: MeasurementCircuit, n_inputs: int, options: TwinOptions, has_shots: bool = False
) -> tuple[Program, list[Pauli], list[list[int]], ShotPlan]:
    """Build the noisy Program that simulates the measurement `circuit` on the physical qubits of `placement`.

    Return (program, Pauli strings, factor indices, plan for sampling shots). Result k is the product of the expectation
    values of the Pauli strings that `factor_indices[k]` indexes, one for each connected component of qubits. The
    results
    are those of `circuit.products` and, with `has_shots`, the further products that sampling them jointly needs.
    """
    (block,) = placement.blocks
    size = circuit.group_size
    builder = _NoisyProgramBuilder(placement.noise, options)
    gates = [gate for gate in block.gates if gate.name != "measure"]
    builder.append_block(gates, find_idle_periods(gates, placement.noise))
    groups = [block.measured_qubits[start : start + size] for start in range(0, block.n_bits, size)]
    # Append a linear map after which the expectation value of Z...Z is the group's mean outcome.
    for qubits in groups:
        table = compute_outcome_table(
            circuit,
            [(0, 0) if options.mitigation.corrects_readout else placement.noise.readout[q] for q in qubits],
            invert=False,
        )
        transfer, z_strings = np.eye(4**size), [0, 3, 12, 15][: 2**size]
        transfer[-1, z_strings] = hadamard(2**size) @ table / 2**size
        builder.append_gates([make_channel_gate(qubits, transfer)])
    program = builder.build_program(n_inputs)
    labels = label_components((gate.qubits for gate in program.gates), placement.noise.n_qubits)
    component_groups = [[k for k, qubits in enumerate(groups) if labels[qubits[0]] == label] for label in set(labels)]
    z_products = [Pauli(product, "Z" * len(product)) for product in circuit.products]
    is_narrow = max(Counter(labels).values()) <= MAX_JOINT_QUBITS + 2  # Routing may add a qubit or two.
    sampled_products, shot_plan = plan_shots(
        z_products, component_groups, len(groups), MAX_JOINT_QUBITS if is_narrow else 0
    )
    pauli_indices: dict[Pauli, int] = {}
    factor_indices = []
    for product, _ in sampled_products if has_shots else z_products:
        qubits_by_label: dict[int, list[int]] = defaultdict(list)
        for group in product:
            qubits_by_label[labels[groups[group][0]]] += groups[group]
        strings = [Pauli(tuple(qubits), "Z" * len(qubits)) for qubits in qubits_by_label.values()]
        factor_indices.append([pauli_indices.setdefault(string, len(pauli_indices)) for string in strings])
    return program, list(pauli_indices), factor_indices, shot_plan


def _build_noisy_step(
    placement: PlacedRegister, component: ReservoirComponent, n_inputs: int, options: TwinOptions
) -> tuple[Step, dict[int, int]]:
    """Build one time step of `component`, an independent part of a reservoir, as noisy native gates on `placement`.

    Return the Step, and a map from each output index of the reservoirs to the output index of that Step.
    """
    noise, blocks = placement.noise, placement.blocks
    initial_builder, builder = _NoisyProgramBuilder(noise, options), _NoisyProgramBuilder(noise, options)
    initial_builder.append_block(blocks[0].gates)
    pauli_indices: dict[Pauli, int] = {}
    output_sources = []
    rotation, measurement, inverse = (blocks[index].gates for index in component.settings[0].block_indices)
    mid_circuit_gates = rotation + measurement + inverse if component.is_single_pass else ()
    cycle = [gates for read in range(component.n_reads) for gates in (blocks[1 + read].gates, mid_circuit_gates)]
    idle_periods = find_steady_idle_periods(cycle, noise)
    for read in range(component.n_reads):
        gates = blocks[1 + read].gates
        if component.is_single_pass:
            periods_before, periods_after = idle_periods[2 * read], idle_periods[2 * read + 1]
        else:
            periods_before, periods_after = split_idle_periods(
                gates, idle_periods[2 * read], rotation + measurement, noise
            )
        builder.append_block(gates, periods_before)
        for setting_index, setting in enumerate(component.settings):
            noisy_rotation = builder.append_block(blocks[setting.rotation_block].gates)
            measured = blocks[setting.measurement_block].measured_qubits
            builder.append_gates([], READ_LABEL)
            native_read = read * len(component.settings) + setting_index
            for bits, column in zip(setting.products, setting.columns, strict=True):
                pauli = Pauli(tuple(measured[bit] for bit in bits), "Z" * len(bits))
                pauli_index = pauli_indices.setdefault(pauli, len(pauli_indices))
                output_sources.append((column + read * component.stride, native_read, pauli_index))
            if component.is_single_pass:
                builder.append_block(blocks[setting.measurement_block].gates + blocks[setting.inverse_block].gates)
            else:
                builder.append_inverse(noisy_rotation)
        builder.append_gates([gate for period in periods_after for gate in builder.get_idle_channels(period)])
    readout_noise: tuple[OnQubits, ...] = ()
    if not options.mitigation.corrects_readout:
        readout_noise = tuple(OnQubits(ReadoutError(*errors), qubit) for qubit, errors in enumerate(noise.readout))
    step = Step(
        builder.build_program(n_inputs), (), initial_builder.build_program(0), tuple(pauli_indices), readout_noise
    )
    return step, {column: read * len(pauli_indices) + index for column, read, index in output_sources}


class NoisyReservoirs(NamedTuple):
    """The noisy native `steps` of reservoirs. Reservoir output `columns[k]` is output `sources[k]` of those steps."""

    steps: tuple[Step, ...]
    columns: list[int]
    sources: list[int]
    n_outputs: int

    @property
    def error_gain(self) -> float:
        """The maximum factor by which `select_outputs`, which drops or repeats simulated outputs, multiplies their
        root-mean-square error.
        """
        max_repeat_count = max(Counter(self.sources).values(), default=0)
        return (max_repeat_count * sum(step.n_outputs for step in self.steps) / max(1, self.n_outputs)) ** 0.5

    def select_outputs(self, native_outputs: Floats) -> Floats:
        """Return the (sequences, time steps, n_outputs) reservoir outputs, gathered from `native_outputs`, the
        simulated outputs of the noisy `steps`. An identity Pauli string's output is 1.
        """
        outputs = np.ones((*native_outputs.shape[:2], self.n_outputs))
        outputs[..., self.columns] = native_outputs[..., self.sources]
        return outputs

    def convert_feedback(self, feedback: Feedback) -> Feedback:
        """Return `feedback`, an affine map from reservoir outputs to the next inputs, re-indexed to take the simulated
        outputs of the noisy `steps`.
        """
        gains = np.zeros((len(feedback.gains), sum(step.n_outputs for step in self.steps)))
        np.add.at(gains.T, self.sources, feedback.gains.T[self.columns])
        offsets = feedback.offsets + np.delete(feedback.gains, self.columns, axis=1).sum(axis=1)
        return feedback._replace(gains=gains, offsets=offsets)


@lru_cache(maxsize=8)
def build_noisy_reservoirs(
    noise: DeviceNoise, steps: tuple[Step, ...], pinned_qubits: tuple[int, ...] | None, options: TwinOptions
) -> NoisyReservoirs:
    """Transpile `steps`, each reservoir's circuit for one time step, to native gates with the noise channels of the
    calibration `noise`. `pinned_qubits` are the physical qubits to use, or None for an automatic layout.
    """
    plan, n_inputs = plan_reservoirs(steps), max(step.program.n_inputs for step in steps)
    native_steps, sources, output_offset = [], {}, 0
    for placement, component in zip(
        place_registers(noise, plan.registers, pinned_qubits), plan.components, strict=True
    ):
        native_step, step_sources = _build_noisy_step(placement, component, n_inputs, options)
        native_steps.append(native_step)
        sources.update({column: output_offset + source for column, source in step_sources.items()})
        output_offset += native_step.n_outputs
    return NoisyReservoirs(tuple(native_steps), list(sources), list(sources.values()), plan.n_outputs)
