"""Encode one sweep over a block as an instruction."""

from collections.abc import Sequence
from itertools import accumulate, combinations
from operator import xor
from typing import NamedTuple

from ketlearn.backends.simulator.methods.statevector.clifford_frame.frame import (
    FrameQubit,
    RealPauli,
    get_parity,
    make_independent_qubit,
    multiply_paulis,
)
from ketlearn.backends.simulator.methods.statevector.clifford_frame.spans import BitSpan, list_unit_masks
from ketlearn.backends.simulator.methods.statevector.tables import TapeTables
from ketlearn.engine.statevector.clifford_frame import tape as op
from ketlearn.engine.statevector.clifford_frame.tape import CHUNK_BITS, GATES_PER_SWEEP, SIGN_BIT

GateOperands = tuple[int, int, int, int]
Term = tuple[int, int]
"""A Z mask, and the index of its scalar or of its result."""

# Measured processor cycles for one vector.
_CYCLES = {op.RESET: 6, op.LOAD: 90, op.ROTATE: 8, op.INTERLEAVE: 4, op.MEASURE: 9, op.OBSERVE: 10, op.DERIVE: 15}
_PAIR_CYCLES, _PHASOR_CYCLES, _PRODUCT_CYCLES = 11, 16, 4
# For one term on one chunk, and for one instruction on one block.
_TERM_CYCLES, _SETUP_CYCLES = 3, 500


class FrameInstruction(NamedTuple):
    """One instruction of a `FrameTape`, an encoded circuit. `engine.statevector.clifford_frame.tape` defines the fields
    for each opcode.
    """

    opcode: int
    size: int
    traversal: int = 0
    offset: int = 0
    n_items: int = 0
    option: int = 0

    @property
    def cycles(self) -> int:
        """The estimated processor cycles to run this instruction on one cache-sized block of the state."""
        opcode, size, _, _, count, option = self
        if opcode == op.DENSE:
            return size * count * (2 * count + 8 * count.bit_length())
        if opcode == op.PAIR:
            return _SETUP_CYCLES + _PAIR_CYCLES * size * count
        if opcode == op.PHASES:
            return _PRODUCT_CYCLES * size + size // option * ((_PHASOR_CYCLES << CHUNK_BITS) + _TERM_CYCLES * count)
        terms = _TERM_CYCLES * count * size >> CHUNK_BITS if opcode in (op.MEASURE, op.OBSERVE) else 0
        return _SETUP_CYCLES + _CYCLES[opcode] * size + terms

    @property
    def n_scratch_vectors(self) -> int:
        """The SIMD vectors of scratch memory that a DENSE or MEASURE instruction needs. It is 0 for any other."""
        return {op.DENSE: 2 * self.n_items, op.MEASURE: (1 << CHUNK_BITS) + self.n_items}.get(self.opcode, 0)


class BlockEncoder:
    """Encodes the instructions of one pass, which visits the state one cache-sized block at a time. The blocks are the
    cosets of `span`, numbered by the masks `outer`.

    In the pass's basis, an index's bits select the lane, then the vector within a block, then the block.
    """

    def __init__(self, tables: TapeTables, span: BitSpan, outer: list[int], lane_bits: int) -> None:
        self._tables, self._lane_bits = tables, lane_bits
        self.basis, self.outer = span.basis, outer
        self.n_bits, self.size = len(span), 1 << len(span)
        self.is_copied = span.pivots != self.size - 1

    def add_traversal(self, basis: Sequence[int]) -> int:
        """Store a Gray-code traversal of the span of `basis` in the operands, and return its offset."""
        return self._tables.add_operands([*accumulate(basis, xor), 0])

    def _add_terms(self, terms: Sequence[Term]) -> int:
        """Store `terms`, flattened, in the operands, and return their offset."""
        return self._tables.add_operands(number for term in terms for number in term)

    def _rebase_z_mask(self, mask: int, basis: Sequence[int], preserved_mask: int) -> int:
        """Return the Pauli Z bit `mask` after a change of basis of the state's vector indices to the bit masks `basis`.

        The bits that select a SIMD lane, and those in `preserved_mask`, are kept.
        """
        bits, vector = self._lane_bits, mask >> self._lane_bits
        rebased = sum(((vector & member).bit_count() & 1) << bit for bit, member in enumerate(basis))
        return mask & ((1 << bits) - 1 | preserved_mask) | rebased << bits

    def to_block_basis(self, qubit: FrameQubit) -> FrameQubit:
        """Return `qubit` with its Pauli masks in the index basis of a cache-sized block of the state, as instructions
        require.
        """
        if not self.is_copied:
            return qubit
        bits, basis = self._lane_bits, self.basis + self.outer
        vector = sum((qubit.x_mask >> bits + member.bit_length() - 1 & 1) << k for k, member in enumerate(self.basis))
        x_mask = qubit.x_mask & (1 << bits) - 1 | vector << bits
        return FrameQubit(
            x_mask,
            self._rebase_z_mask(qubit.z_mask, basis, SIGN_BIT),
            self._rebase_z_mask(qubit.x_phase_mask, basis, SIGN_BIT),
        )

    def _arrange_gates(
        self, gates: list[tuple[FrameQubit, int]], active_basis: list[int]
    ) -> tuple[list[GateOperands], int]:
        """Return the operands of the one-qubit `gates`, padded to the four of one instruction, and their coupling bits.

        `gates` are (frame qubit, matrix index) pairs. The padding is identities on independent qubits, taken from
        `active_basis` where possible. Coupling bit 4 * k + j is set if the X phase mask of gate j has odd overlap with
        the X mask of gate k.
        """
        bits, identity = self._lane_bits, self._tables.add_matrix(())
        x_span, candidate_masks = (
            BitSpan(qubit.x_mask >> bits for qubit, _ in gates),
            iter(active_basis + list_unit_masks(self.n_bits)),
        )
        while len(x_span) < GATES_PER_SWEEP:
            for x_mask in x_span.extend([next(candidate_masks)]):
                gates = [*gates, (make_independent_qubit(x_mask << bits, [qubit for qubit, _ in gates]), identity)]
        gates = [*sorted(gates, key=lambda gate: not gate[0].x_mask >> bits), (FrameQubit(0, 0, 0), identity)]
        qubits, matrices = zip(*gates[: GATES_PER_SWEEP + 1], strict=True)
        x_phase_masks, couplings = [qubit.x_phase_mask for qubit in qubits], 0
        for j, k in combinations(range(len(qubits)), 2):
            if get_parity(qubits[j].x_phase_mask & qubits[k].x_mask):
                x_phase_masks[j] ^= qubits[k].z_mask
                x_phase_masks[k] ^= qubits[j].z_mask
                couplings |= 1 << 4 * k + j
        return [
            (*q[:2], x_phase_mask, matrix)
            for q, x_phase_mask, matrix in zip(qubits, x_phase_masks, matrices, strict=True)
        ], couplings

    def _encode_sweep(
        self, opcode: int, rows: list[GateOperands], couplings: int, active_basis: list[int], option: int
    ) -> FrameInstruction:
        """Return the instruction `opcode`, ROTATE or DERIVE, for the one-qubit gates whose operands are `rows`.

        It visits the vector indices in the span of `active_basis`. `couplings` and `option` are stored as its fields.
        """
        x_span = BitSpan(row[0] >> self._lane_bits for row in rows)
        traversal = self.add_traversal(x_span.extend(active_basis))
        offset = self._tables.add_operands([*(number for row in rows for number in row), self.size // 2])
        return FrameInstruction(opcode, 1 << len(x_span), traversal, offset, couplings, option)

    def encode_rotations(
        self, gates: list[tuple[FrameQubit, int]], active_basis: list[int], inverse: bool
    ) -> FrameInstruction:
        """Return the instruction that applies one-qubit `gates`, or their `inverse`, on the span of `active_basis`."""
        return self._encode_sweep(op.ROTATE, *self._arrange_gates(gates, active_basis), active_basis, inverse)

    def encode_phases(self, terms: list[Term]) -> FrameInstruction:
        """Return the instruction that applies the Z-string rotations `terms` to a cache-sized block of the state.

        Its traversal takes early the directions in which no phase changes, so that few chunks of phases are computed.
        """
        masks = BitSpan(mask >> self._lane_bits & self.size - 1 for mask, _ in terms)
        rows, unit_masks = {1 << row.bit_length() - 1: row for row in masks.basis}, list_unit_masks(self.n_bits)
        invariant_masks = [
            unit + sum(pivot for pivot, row in rows.items() if row & unit) for unit in unit_masks if unit not in rows
        ]
        early, late = list(rows)[:CHUNK_BITS] + invariant_masks, list(rows)[CHUNK_BITS:]
        basis = sorted(early[:CHUNK_BITS]) + early[CHUNK_BITS:] + late
        if basis != unit_masks:
            terms = [
                (self._rebase_z_mask(mask, basis, -self.size << self._lane_bits), scalar_index)
                for mask, scalar_index in terms
            ]
        return FrameInstruction(
            op.PHASES, self.size, self.add_traversal(basis), self._add_terms(terms), len(terms), 1 << len(early)
        )

    def encode_dense(self, qubits: Sequence[FrameQubit], unitary: int, active_basis: list[int]) -> FrameInstruction:
        """Return the instruction that applies the matrix at offset `unitary` to `qubits`, on the span of
        `active_basis`.
        """
        images: list[RealPauli] = [(0, 0)]
        for qubit in qubits:
            images += [multiply_paulis(image, (qubit.x_mask, qubit.x_phase_mask)) for image in images]
        basis = BitSpan(qubit.x_mask >> self._lane_bits for qubit in qubits).extend(active_basis)
        opcode, count, image_order = op.DENSE, len(images), []
        if len(qubits) == 2:
            in_vector = {images[image_index][0] >> self._lane_bits: image_index for image_index in (3, 2, 1, 0)}
            image_order = sorted(range(4), key=lambda image_index: image_index not in in_vector.values())
            opcode, count, images = op.PAIR, len(in_vector), [images[image_index] for image_index in image_order]
        masks = [*(mask for image in images for mask in image), *(qubit.z_mask for qubit in qubits), *image_order]
        return FrameInstruction(
            opcode, 1 << len(basis), self.add_traversal(basis), self._tables.add_operands(masks), count, unitary
        )

    def encode_pauli_strings(self, opcode: int, x_mask: int, terms: Sequence[Term], option: int) -> FrameInstruction:
        """Return the MEASURE or OBSERVE instruction for the Pauli strings that share `x_mask` and have the
        Z `terms`.
        """
        return FrameInstruction(opcode, self.size, x_mask, self._add_terms(terms), len(terms), option)

    def encode_phase_derivatives(self, terms: Sequence[Term]) -> FrameInstruction:
        """Return the instruction that differentiates by the angles of the Z strings `terms`.

        Here and in `encode_gate_derivatives`, the block's top bit selects the costate.
        """
        half = self.size // 2
        return self.encode_pauli_strings(op.MEASURE, half << self._lane_bits, terms, 1)._replace(size=half)

    def encode_gate_derivatives(
        self, gates: list[tuple[FrameQubit, int]], active_basis: list[int], first_sum: int
    ) -> tuple[FrameInstruction, list[int]]:
        """Return the DERIVE instruction for the one-qubit `gates`, and their matrix indices in the instruction's order.

        `gates` are (frame qubit, matrix index) pairs, where a frame qubit is the two Pauli strings that act as a
        qubit's X and Z. They are padded with identities to four. For each gate, the instruction adds the derivatives by
        X, Y and Z rotations on its qubit to three entries of the interpreter's `sums` buffer, starting at index
        `first_sum`. It visits the state's vector indices in the span of the bit masks `active_basis`.
        """
        rows, couplings = self._arrange_gates(gates, active_basis)
        return self._encode_sweep(op.DERIVE, rows, couplings, active_basis, first_sum), [matrix for *_, matrix in rows]
