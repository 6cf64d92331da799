"""Write a process as instructions for the mixed-state engine."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Integers
from ketlearn.backends.simulator.methods.density.processes import (
    DEPOLARIZE,
    EXPECTATION,
    Process,
    list_expectation_terms,
)
from ketlearn.backends.simulator.methods.density.signals import extract_linear_terms
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.program import Gate, decode_square_matrix
from ketlearn.circuits.transfer import build_rotation_transfer, list_rotation_planes, make_channel_gate
from ketlearn.engine.density import mixed as op
from ketlearn.runtime.simd import LANES

_LANE_BITS = LANES.bit_length() - 1
# From this width on, one state fills the lanes by itself, which keeps it in a faster cache.
_MIN_FOLDED_QUBITS = 5
_DEFAULT_LANE_QUBITS = (0, 1)
_IDENTITY = np.eye(4)

GateRun = list[Gate]


class TapeShape(NamedTuple):
    """An encoded gate sequence without its coefficients. Sequences with equal shapes can run together in SIMD lanes."""

    n_qubits: int
    n_lanes: int
    """LANES, or 1 if folded."""
    instructions: tuple[tuple[int, int, int, int, int], ...]
    operands: tuple[int, ...]
    n_phasors: int
    n_expectations: int
    n_scratch: int


def _append_to_run(gate_run: GateRun, gate: Gate) -> None:
    """Append `gate` to `gate_run`, a list of gates on the same qubits, multiplying consecutive fixed gates together."""
    if gate.name == "rotation" and len(gate.qubits) == 1 and gate.angles[0].is_constant:
        angle = float(gate.angles[0])
        gate = make_channel_gate(gate.qubits, build_rotation_transfer(gate.axes, math.cos(angle), math.sin(angle)))
    if gate_run and gate_run[-1].name == gate.name == "channel":
        gate = make_channel_gate(
            gate.qubits, decode_square_matrix(gate.transfer) @ decode_square_matrix(gate_run.pop().transfer)
        )
    gate_run.append(gate)


def _iter_gate_runs(gates: Sequence[Gate]) -> Iterator[GateRun]:
    """Yield `gates` as runs: consecutive one-qubit gates on one qubit together, and every other gate alone."""
    pending_runs: dict[int, GateRun] = defaultdict(list)
    last_run: GateRun = []
    for gate in gates:
        if len(gate.qubits) == 1 and gate.name in ("rotation", "channel"):
            _append_to_run(pending_runs[gate.qubits[0]], gate)
            continue
        # One qubit's expectation value is a sum over the others, which is correct only if they preserve the trace.
        flushed_qubits = (
            list(pending_runs) if gate.name in (EXPECTATION, DEPOLARIZE) else pending_runs.keys() & gate.qubits
        )
        if (
            not flushed_qubits
            and last_run
            and last_run[0].name == gate.name == "channel"
            and last_run[0].qubits == gate.qubits
        ):
            _append_to_run(last_run, gate)
            continue
        yield from filter(None, [last_run, *(pending_runs.pop(qubit) for qubit in sorted(flushed_qubits))])
        last_run = [gate]
    yield from filter(None, [last_run, *pending_runs.values()])


@lru_cache(maxsize=1024)
def _list_offsets(masks: tuple[int, ...]) -> Integers:
    """Return the sum of each subset of `masks`; bit k of the array index says whether `masks[k]` is included."""
    offsets = [0]
    for mask in masks:
        offsets += [offset + mask for offset in offsets]
    return np.array(offsets)


@lru_cache(maxsize=256)
def _encode_sparse_rows(transfer_bytes: bytes, masks: tuple[int, ...]) -> tuple[list[int], int, list[float]]:
    """Encode the rows of the transfer matrix `transfer_bytes` that differ from the identity, on the index bits `masks`.

    Return the operands of a SPARSE instruction, the number of those rows, and their nonzero entries.
    """
    matrix, offsets = decode_square_matrix(transfer_bytes), _list_offsets(masks)
    changed = np.flatnonzero((matrix != np.eye(len(matrix))).any(axis=1))
    operands = []
    for row in changed:
        columns = offsets[matrix[row] != 0].tolist()
        operands += [int(offsets[row]), len(columns), *columns]
    return operands, len(changed), matrix[changed][matrix[changed] != 0].tolist()


class MixedTapeWriter:
    """Encodes `process.gates` for the mixed-state engine: the instructions in `shape`, their `coefficients`, and the
    `columns` of the signals (inputs and nonlinear expressions of them) on which the angles depend.
    """

    def __init__(self, process: Process) -> None:
        self._n_qubits = process.n_qubits
        runs = list(_iter_gate_runs(process.gates))
        self._run_qubits = [set() if gate_run[0].name == EXPECTATION else set(gate_run[0].qubits) for gate_run in runs]
        max_run_qubits = max(map(len, self._run_qubits), default=0)
        self._is_folded = process.n_qubits >= max(_MIN_FOLDED_QUBITS, max_run_qubits + 3)
        self._shift = _LANE_BITS * self._is_folded
        self._index_mask = (4**process.n_qubits >> self._shift) - 1
        self._bits = list(range(2 * process.n_qubits))
        self._lane_qubits = _DEFAULT_LANE_QUBITS
        self._instructions: list[tuple[int, int, int, int, int]] = []
        self._operands: list[int] = []
        self._phasor_indices: dict[Angle, int] = {}
        self._n_expectations, self._n_scratch = 0, 2 * LANES
        self.coefficients: list[float] = []
        self.columns: dict[int, int] = {}
        for position, gate_run in enumerate(runs):
            if self._is_folded and self._run_qubits[position].intersection(self._lane_qubits):
                self._move_out_of_lanes(position)
            self._write_run(gate_run)
        self._restore_lane_qubits()
        self.shape = TapeShape(
            process.n_qubits,
            1 if self._is_folded else LANES,
            tuple(self._instructions),
            tuple(self._operands),
            len(self._phasor_indices),
            self._n_expectations,
            self._n_scratch,
        )

    def _emit_instruction(
        self, opcode: int, free_mask: int, operands: Sequence[int], count: int, values: Sequence[float], c: int = 0
    ) -> None:
        """Append an instruction with its `operands` and its coefficients `values`.

        Its last field is the offset of `values`, or `c` if there are none.
        """
        self._instructions.append(
            (opcode, free_mask, len(self._operands), count, len(self.coefficients) if values else c)
        )
        self._operands += operands
        self.coefficients += values

    def _move_out_of_lanes(self, position: int) -> None:
        """Emit exchanges so that the gates of run `position` act on no qubit whose index bits select a SIMD lane.

        If qubits 0 and 1 cannot stay in the lanes, the two qubits that later runs need last replace them.
        """
        self._restore_lane_qubits()
        if self._run_qubits[position].intersection(_DEFAULT_LANE_QUBITS):
            upcoming_qubits = self._run_qubits[position : position + 8 * self._n_qubits]
            distance_by_qubit = {
                qubit: len(upcoming_qubits) for qubit in range(len(_DEFAULT_LANE_QUBITS), self._n_qubits)
            }
            for distance, qubits in reversed(list(enumerate(upcoming_qubits))):
                distance_by_qubit.update(dict.fromkeys(qubits & distance_by_qubit.keys(), distance))
            first, second = sorted(distance_by_qubit, key=distance_by_qubit.__getitem__)[-2:]
            self._lane_qubits = first, second
            self._emit_exchange()

    def _restore_lane_qubits(self) -> None:
        """Emit an exchange so that the index bits of qubits 0 and 1 select the SIMD lane again, unless they do."""
        if self._lane_qubits != _DEFAULT_LANE_QUBITS:
            self._emit_exchange()
            self._lane_qubits = _DEFAULT_LANE_QUBITS

    def _emit_exchange(self) -> None:
        """Emit the instruction that swaps the state's SIMD lane index bits with the index bits of `_lane_qubits`.

        The recorded position of each bit is updated.
        """
        others = [2 * qubit + half for qubit in self._lane_qubits for half in (0, 1)][:_LANE_BITS]
        masks = tuple(1 << bit - _LANE_BITS for bit in others)
        self._emit_instruction(op.EXCHANGE, self._index_mask - sum(masks), _list_offsets(masks).tolist(), 0, ())
        for lane_bit, other in enumerate(others):
            self._bits[lane_bit], self._bits[other] = self._bits[other], self._bits[lane_bit]

    def _add_phasor(self, angle: Angle) -> int:
        """Return the index of the cosine and sine of `angle`, emitting an instruction for them if `angle` is new."""
        if angle not in self._phasor_indices:
            self._phasor_indices[angle] = len(self._phasor_indices)
            offset, angle_signals, coefficients = extract_linear_terms(angle)
            signals = [self.columns.setdefault(signal, len(self.columns)) for signal in angle_signals]
            self._emit_instruction(
                op.ANGLE, self._phasor_indices[angle], signals, len(signals), [offset, *coefficients]
            )
        return self._phasor_indices[angle]

    def _write_run(self, gate_run: GateRun) -> None:
        """Emit the instructions for `gate_run`, a run from `_iter_gate_runs`."""
        first = gate_run[0]
        bits = [self._bits[2 * qubit + half] for qubit in first.qubits for half in (0, 1)]
        if first.name == EXPECTATION:
            indices, values = zip(*list_expectation_terms(first), strict=True)
            positions = [sum((index >> k & 1) << bit for k, bit in enumerate(bits)) for index in indices]
            positions = [position * LANES >> self._shift for position in positions]
            self._emit_instruction(op.READ, self._n_expectations, positions, len(positions), values)
            self._n_expectations += 1
            return
        masks = tuple(1 << bit - self._shift for bit in bits)
        free_mask = self._index_mask - sum(masks)
        if first.name == DEPOLARIZE:
            self._emit_instruction(op.DEPOLARIZE, free_mask, (), 0, np.frombuffer(first.transfer).tolist())
        elif first.name == "rotation" and len(gate_run) == 1:
            planes = _list_offsets(masks)[list_rotation_planes(first.axes)]
            self._emit_instruction(
                op.ROTATE, free_mask, planes.ravel().tolist(), len(planes), (), self._add_phasor(first.angles[0])
            )
        elif len(first.qubits) == 1:
            self._write_one_qubit_run(gate_run, free_mask, masks)
        else:
            operands, count, entries = _encode_sparse_rows(first.transfer, masks)
            self._emit_instruction(op.SPARSE, free_mask, operands, count, entries)
            self._n_scratch = max(self._n_scratch, 2 * count)

    def _write_one_qubit_run(self, gate_run: GateRun, free_mask: int, masks: tuple[int, ...]) -> None:
        """Emit instructions that multiply the one-qubit gates in `gate_run` into one matrix, and apply it.

        `masks` are the qubit's two index bits, and `free_mask` covers the others.
        """
        if gate_run[0].name == "rotation":
            gate_run = [make_channel_gate(gate_run[0].qubits, _IDENTITY), *gate_run]
        changes_trace = False
        for position, gate in enumerate(gate_run):
            if gate.name == "rotation":
                ((first, second),) = list_rotation_planes(gate.axes).tolist()
                phasor_index = self._add_phasor(gate.angles[0])
                self._instructions.append((op.ROTATE_MATRIX, 0, first, second, phasor_index))
            else:
                entries = np.frombuffer(gate.transfer).tolist()
                changes_trace |= entries[:4] != [1, 0, 0, 0]
                self._emit_instruction(op.MULTIPLY_MATRIX if position else op.SET_MATRIX, 0, (), 0, entries)
        self._instructions.append((op.SINGLE, free_mask, masks[0], masks[1], int(changes_trace)))
