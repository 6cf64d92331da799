"""Write gates onto a tape."""

from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ketlearn.backends.simulator.methods.statevector.schedule import split_into_layers, split_into_passes
from ketlearn.backends.simulator.methods.statevector.tables import Factor, TapeTables
from ketlearn.circuits.program import BACK_QUARTER_TURN, HALF_TURN, QUARTER_TURN, Gate, Pauli, Program
from ketlearn.engine.statevector import tape as op
from ketlearn.engine.statevector.tape import Tape

Instruction = tuple[int, int, int, int, int]
QubitBits = dict[int, int]

_AXES = {"X": op.X_AXIS, "Y": op.Y_AXIS, "Z": op.Z_AXIS}
# A CZ touches a quarter of the state, so a few are cheaper one by one than as a sweep of phases.
_MAX_SEPARATE_CZ = 8


class Pass(NamedTuple):
    """Instructions that run on one cache-sized block of a state of `n_qubits` at a time. `local_mask` marks the qubits
    that vary within a block.
    """

    n_qubits: int
    local_mask: int
    instructions: list[Instruction]


def invert_passes(passes: Sequence[Pass]) -> list[Pass]:
    """Return the passes (instruction lists) that exactly undo the unitary `passes`, global phase included."""
    return [
        Pass(n_qubits, mask, [(opcode, 1 - inverse, a, b, c) for opcode, inverse, a, b, c in reversed(instructions)])
        for n_qubits, mask, instructions in reversed(passes)
    ]


def make_full_state_pass(n_qubits: int, *instructions: Instruction) -> Pass:
    """Return a `Pass` that runs `instructions` on the full state of `n_qubits` at once, instead of on cache-sized
    blocks.
    """
    return Pass(n_qubits, (1 << n_qubits) - 1, list(instructions))


def count_sweeps(instructions: Iterable[Instruction]) -> int:
    """Return the cost of running `instructions` over a state, in units of one-qubit gates, including a fixed overhead
    of 4.
    """
    return 4 + sum(b // 3 if opcode == op.DENSE else 1 for opcode, _, _, b, _ in instructions)


def map_qubits_to_bits(qubits: Iterable[int]) -> QubitBits:
    """Return a dictionary from each of `qubits` to its position, which is its bit in an amplitude's index."""
    return {qubit: bit for bit, qubit in enumerate(qubits)}


def compute_pauli_masks(pauli_string: Gate | Pauli, bits: QubitBits) -> tuple[int, int]:
    """Return the X mask and the Z mask of `pauli_string`, where `bits` maps each qubit to its bit. A Y is in both."""
    letters = list(zip(pauli_string.qubits, pauli_string.axes, strict=True))
    x_mask = sum(1 << bits[qubit] for qubit, axis in letters if axis != "Z")
    return x_mask, sum(1 << bits[qubit] for qubit, axis in letters if axis != "X")


def split_leading_gates(gates: Iterable[Gate]) -> tuple[dict[int, Gate], list[Gate]]:
    """Split `gates` into the fused gate that each qubit starts with, by qubit, and a list of the remaining gates.

    The leading gates together prepare a product state.
    """
    leading, remaining_gates = {}, []
    touched: set[int] = set()
    for gate in gates:
        if gate.name == "fused" and gate.qubits[0] not in touched:
            leading[gate.qubits[0]] = gate
        else:
            remaining_gates.append(gate)
        touched.update(gate.qubits)
    return leading, remaining_gates


class Assembler(TapeTables):
    """Builds a `Tape`, a circuit encoded as instruction arrays. Its states may differ in width, and share angles and
    matrices.
    """

    def __init__(self, program: Program, n_sums: int = 0) -> None:
        super().__init__(program, n_sums)
        self._passes: list[Pass] = []
        self._matrix_indices: dict[Gate | None, int] = {}

    def add_passes(self, *passes: Pass) -> None:
        """Append `passes` to the tape, merging consecutive passes on a state that fits in one block.

        A pass is a list of instructions that run on one cache-sized block of the state at a time.
        """
        for new_pass in passes:
            # Without blocks, neighbouring passes are the same loop.
            if self._passes and new_pass.n_qubits <= op.BLOCK_QUBITS and self._passes[-1][:2] == new_pass[:2]:
                self._passes[-1].instructions.extend(new_pass.instructions)
            elif new_pass.instructions:
                self._passes.append(new_pass._replace(instructions=list(new_pass.instructions)))

    def add_state_preparation(
        self, gates: Sequence[Gate], qubits: Sequence[int], return_inverse: bool = True
    ) -> list[Pass]:
        """Append the instructions that apply `gates` to |0...0> on `qubits`, which are in ascending order.

        Return the passes that undo them if `return_inverse`, and otherwise an empty list.
        """
        leading, remaining_gates = split_leading_gates(gates)
        passes = self.translate_gates(remaining_gates, qubits)
        first = passes[0]
        order = sorted(range(len(qubits)), key=lambda bit: not first.local_mask >> bit & 1)
        offset = self.add_operands(self._add_fused_matrix(leading.get(qubits[bit])) for bit in order)
        self.add_passes(first._replace(instructions=[(op.PRODUCT, 0, offset, 0, 0), *first.instructions]), *passes[1:])
        return invert_passes(self.translate_gates(list(leading.values()), qubits) + passes) if return_inverse else []

    def translate_gates(self, gates: Sequence[Gate], qubits: Sequence[int], pinned: Sequence[int] = ()) -> list[Pass]:
        """Return at least one pass that applies `gates` to a state on the ascending `qubits`, without appending any.

        A pass is a list of instructions that run on one cache-sized block of the state at a time. The `pinned` qubits
        vary within every block.
        """
        passes = []
        for block_qubits, pass_gates in split_into_passes(gates, qubits, pinned):
            bits = map_qubits_to_bits([*block_qubits, *(qubit for qubit in qubits if qubit not in block_qubits)])
            instructions: list[Instruction] = []
            for layer in split_into_layers(pass_gates):
                instructions += (
                    self._translate_diagonal_layer(layer, bits)
                    if layer[0].is_diagonal
                    else self._translate_mixing_layer(layer, bits)
                )
            passes.append(
                Pass(len(qubits), sum(1 << k for k, q in enumerate(qubits) if q in block_qubits), instructions)
            )
        return passes

    def convert_to_factors(self, parts: Iterable[Gate]) -> list[Factor]:
        """Return the one-qubit gates `parts` as (axis, angle index, 0) rotations, adding their angles to the angle
        table.
        """
        factors = []
        for part in parts:
            if part.name == "h":
                factors += [(op.Z_AXIS, self.add_angle(HALF_TURN), 0), (op.Y_AXIS, self.add_angle(QUARTER_TURN), 0)]
            else:
                factors.append((_AXES[part.axes], self.add_angle(part.slot), 0))
        return factors

    def _add_fused_matrix(self, gate: Gate | None) -> int:
        """Return the index of the matrix of the fused `gate`, or of the identity if it is None, adding it
        if it is new.
        """
        if gate not in self._matrix_indices:
            self._matrix_indices[gate] = self.add_matrix(self.convert_to_factors(gate.parts if gate else ()))
        return self._matrix_indices[gate]

    def _translate_mixing_layer(self, layer: Sequence[Gate], bits: QubitBits) -> list[Instruction]:
        """Return the instructions for a `layer` of non-diagonal gates, merging consecutive Hadamards into one."""
        instructions: list[Instruction] = []
        for gate in layer:
            if gate.name != "h":
                instructions.append(self._translate_gate(gate, bits))
                continue
            mask = 1 << bits[gate.qubits[0]]
            if instructions and instructions[-1][0] == op.HADAMARDS:
                mask ^= instructions.pop()[2]
            instructions.append((op.HADAMARDS, 0, mask, 0, 0))
        return instructions

    def _translate_diagonal_layer(self, layer: Sequence[Gate], bits: QubitBits) -> list[Instruction]:
        """Return the instructions for a `layer` of diagonal gates, merging Z, ZZ and CZ gates into one sweep if
        cheaper.
        """
        quadratic = [gate for gate in layer if gate.name in ("rotation", "cz") and len(gate.qubits) <= 2]
        if sum(1 if gate.name == "cz" else _MAX_SEPARATE_CZ for gate in quadratic) <= _MAX_SEPARATE_CZ:
            return [self._translate_gate(gate, bits) for gate in layer]
        terms: list[int] = []
        for gate in quadratic:
            first, second = bits[gate.qubits[0]], bits[gate.qubits[1]] if len(gate.qubits) == 2 else -1
            top, low = max(first, second), min(first, second)
            if gate.name == "cz":
                quarter = self.add_angle(QUARTER_TURN)
                terms += [top, -1, quarter, low, -1, quarter, top, low, self.add_angle(BACK_QUARTER_TURN)]
            else:
                terms += [top, low, self.add_angle(gate.slot)]
        others = [gate for gate in layer if gate.name not in ("rotation", "cz") or len(gate.qubits) > 2]
        sweep = (op.PHASES, 0, self.add_operands(terms), len(terms) // 3, 0)
        return [sweep, *(self._translate_gate(gate, bits) for gate in others)]

    def _translate_gate(self, gate: Gate, bits: QubitBits) -> Instruction:
        """Return the instruction for `gate`, where `bits` maps each qubit to its bit in an amplitude's index."""
        masks = [1 << bits[qubit] for qubit in gate.qubits]
        if gate.name == "fused":
            return op.SINGLE, 0, masks[0], self._add_fused_matrix(gate), 0
        if gate.name == "rotation":
            return op.ROTATION, 0, *compute_pauli_masks(gate, bits), self.add_angle(gate.slot)
        if gate.name == "cz":
            return op.CZ, 0, sum(masks), 0, 0
        if gate.name == "cx":
            return op.CX, 0, masks[0], masks[1], 0
        offsets = [0]
        for mask in masks:
            offsets += [offset + mask for offset in offsets]
        return op.DENSE, 0, self.add_operands(offsets), len(offsets), gate.slot

    def build_tape(self, n_results: int = 0) -> Tape:
        """Return all appended instructions and their tables as a `Tape`, which outputs `n_results` real results for
        each input row, or the final state if `n_results` is 0.
        """
        ends = accumulate(len(p.instructions) for p in self._passes)
        passes = [(*p[:2], end - len(p.instructions), end) for p, end in zip(self._passes, ends, strict=True)]
        instructions = [
            (opcode, inverse, a, b, self.add_unitary(c, inverse) if opcode == op.DENSE else c)
            for p in self._passes
            for opcode, inverse, a, b, c in p.instructions
        ]
        return Tape(
            **self._build_table_arrays(),
            passes=np.array(passes, np.int64),
            instructions=np.array(instructions, np.int64),
            width=max(p.n_qubits for p in self._passes),
            n_results=n_results,
            has_save=any(instruction[0] == op.SAVE for instruction in instructions),
            n_scratch_vectors=max(
                (2 * instruction[3] for instruction in instructions if instruction[0] in (op.DENSE, op.OBSERVE)),
                default=0,
            ),
            operation_count=min(
                2**60, sum(count_sweeps(p.instructions) * (4 + (1 << p.n_qubits)) for p in self._passes)
            ),
        )
