"""Write states, expectation values and adjoint sweeps onto a frame tape."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

import numpy as np

from ketlearn.backends.simulator.methods.statevector.assembler import compute_pauli_masks, map_qubits_to_bits
from ketlearn.backends.simulator.methods.statevector.clifford_frame.frame import (
    FrameQubit,
    compute_frame_qubits,
    compute_initial_x_strings,
)
from ketlearn.backends.simulator.methods.statevector.clifford_frame.instructions import (
    BlockEncoder,
    FrameInstruction,
    Term,
)
from ketlearn.backends.simulator.methods.statevector.clifford_frame.passes import choose_block_bits, split_into_passes
from ketlearn.backends.simulator.methods.statevector.clifford_frame.spans import BitSpan, list_unit_masks
from ketlearn.backends.simulator.methods.statevector.clifford_frame.steps import FrameStep, StepType, convert_to_steps
from ketlearn.backends.simulator.methods.statevector.tables import TapeTables
from ketlearn.circuits.program import Gate, Pauli, Program
from ketlearn.engine.statevector.clifford_frame import tape as op
from ketlearn.engine.statevector.clifford_frame.tape import (
    CHUNK_BITS,
    LANE_BITS,
    MAX_PARTITIONS,
    MIN_SCRATCH_VECTORS,
    SIGN_BIT,
    FrameTape,
)

BlockStep = tuple[FrameStep, list[FrameQubit]]
"""A step, and its qubits in a block's basis."""

# Measured processor cycles to load and store a vector in main memory, and to convert an angle to a rotation.
_COPY_CYCLES, _ROTATION_CYCLES = 30, 100


class FrameWriter(TapeTables):
    """Builds a `FrameTape`: instruction arrays for a circuit whose CX and CZ gates are commuted to the start and
    dropped. Each `add_state` starts a state, which the later method calls then use.
    """

    def __init__(self, program: Program, precision: str, n_sums: int = 0) -> None:
        super().__init__(program, n_sums)
        self._lane_bits = LANE_BITS[precision]
        self._passes: list[tuple[BlockEncoder, list[FrameInstruction]]] = []
        self._coefficients: dict[int, int] = {}
        self._differentiated_gates: list[tuple[int, int]] = []
        self._width = 0

    def _make_block_encoder(self, span: BitSpan, state_basis: Sequence[int]) -> BlockEncoder:
        """Return the instruction encoder for a pass that visits the state one cache-sized block at a time.

        Each block is a coset of `span`, a subspace of vector indices. The blocks cover the span of `state_basis`.
        """
        # Instructions address a contiguous block from its first vector, so that index must have no bits of `span`.
        block_starts = BitSpan(span.basis).extend(map(span.reduce_mask, state_basis))
        return BlockEncoder(self, span, block_starts, self._lane_bits)

    def _make_contiguous_encoder(self) -> BlockEncoder:
        """Return the instruction encoder that visits the full state in contiguous cache-sized blocks, which need no
        copying.
        """
        return self._make_block_encoder(
            BitSpan(list_unit_masks(choose_block_bits(self._n_bits))), list_unit_masks(self._n_bits)
        )

    def _add_step_matrix(self, step: FrameStep) -> int:
        """Return the matrix table's index for the product of the one-qubit rotations in `step`, adding it if new."""
        return self.add_matrix(("XYZ".index(axis), self.add_angle(slot), 0) for axis, slot in step.rotations)

    def _encode_sweep(
        self, block: BlockEncoder, sweep: list[BlockStep], active_basis: list[int], inverse: bool
    ) -> FrameInstruction:
        """Return the instruction that applies the group of gates `sweep`, or its `inverse`, to the span of
        `active_basis`. `block` is the encoder for the current cache-sized blocks of the state.
        """
        first_step, qubits = sweep[0]
        if first_step.step_type is StepType.DENSE:
            return block.encode_dense(qubits, self.add_unitary(first_step.unitary, inverse), active_basis)
        if first_step.step_type is StepType.ROTATE:
            return block.encode_rotations(
                [(step_qubits[0], self._add_step_matrix(step)) for step, step_qubits in sweep], active_basis, inverse
            )
        return block.encode_phases(
            [
                (step_qubits[0].z_mask ^ SIGN_BIT * inverse, self.add_angle(step.rotations[0].slot))
                for step, step_qubits in sweep
            ]
        )

    def _iter_passes(self, pinned: list[int]) -> Iterator[tuple[BlockEncoder, list[tuple[list[BlockStep], list[int]]]]]:
        """Yield (instruction encoder, sweeps) for each pass, which visits the current state one cache-sized block at a
        time. A sweep is a group of gates that share an instruction. Every block includes the `pinned` masks.

        Each sweep comes with its active basis, which spans the block's vectors that may be nonzero so far.
        """
        bits, state_span = (
            self._lane_bits,
            BitSpan(list_unit_masks(self._n_bits) if self._program.has_initial_state else []),
        )
        for span, sweeps in split_into_passes(
            self._steps, self._frame_qubits, self._n_bits + len(pinned), bits, pinned
        ):
            block, block_sweeps = self._make_block_encoder(span, state_span.basis), []
            block_span = BitSpan(list_unit_masks(len(span) - len(pinned)) if state_span else [])
            for positions in sweeps:
                sweep = [(self._steps[k], list(map(block.to_block_basis, self._frame_qubits[k]))) for k in positions]
                state_span.extend(qubit.x_mask >> bits for k in positions for qubit in self._frame_qubits[k])
                block_span.extend(qubit.x_mask >> bits for _, qubits in sweep for qubit in qubits)
                block_sweeps.append((sweep, block_span.basis))
            yield block, block_sweeps

    def add_state(self, gates: Sequence[Gate], qubits: Sequence[int]) -> None:
        """Append the instructions that prepare the state of `gates` on `qubits`."""
        self._n_bits = max(len(qubits) - self._lane_bits, CHUNK_BITS)
        self._width = max(self._width, self._n_bits + self._lane_bits)
        self._bits, self._steps = map_qubits_to_bits(qubits), convert_to_steps(gates, qubits, self._program)
        self._frame_qubits = compute_frame_qubits(self._steps, len(qubits))
        contiguous = self._make_contiguous_encoder()
        initializer = FrameInstruction(op.RESET, contiguous.size)
        if self._program.has_initial_state:
            strings = compute_initial_x_strings(self._steps, self._n_bits + self._lane_bits)
            initializer = FrameInstruction(
                op.LOAD, contiguous.size, 0, self.add_operands(chain(*strings)), len(strings)
            )
        self._passes.append((contiguous, [initializer]))
        for block, sweeps in self._iter_passes([]):
            self._passes.append(
                (block, [self._encode_sweep(block, sweep, active_basis, False) for sweep, active_basis in sweeps])
            )

    def _group_strings(self, strings: Iterable[tuple[Pauli, int]]) -> dict[tuple[int, int], list[Term]]:
        """Group `strings`, pairs of (Pauli string, index), so that one instruction can evaluate each group.

        Return lists of (Z mask with a sign bit, index) terms, keyed by (X mask, 1 if the number of Y factors is odd and
        otherwise 0).
        """
        groups = defaultdict(list)
        for pauli, index in strings:
            x_mask, z_mask = compute_pauli_masks(pauli, self._bits)
            n_y = (x_mask & z_mask).bit_count()
            groups[x_mask, n_y & 1].append((z_mask ^ SIGN_BIT * (n_y >> 1 & 1), index))
        return groups

    def add_expectations(self, strings: Iterable[tuple[Pauli, int]]) -> None:
        """Append instructions that write the expectation value of each (Pauli string, result index) in `strings`."""
        block = self._make_contiguous_encoder()
        instructions = [
            block.encode_pauli_strings(
                op.MEASURE, x_mask, [(mask ^ SIGN_BIT * is_imaginary, k) for mask, k in terms], is_imaginary
            )
            for (x_mask, is_imaginary), terms in self._group_strings(strings).items()
        ]
        self._passes.append((block, instructions))

    def add_observable(self, strings: Iterable[tuple[Pauli, int]], sum_index: int) -> None:
        """Append instructions that set the costate (the adjoint vector) to an observable times the state, and add the
        observable's expectation value to result `sum_index`.

        The observable is the sum of `strings`, pairs of (Pauli string, source of its coefficient).
        """
        block, costate_mask, indices = (
            self._make_contiguous_encoder(),
            1 << self._n_bits + self._lane_bits,
            self._coefficients,
        )
        # An instruction writes to other blocks than it reads, so each is a separate pass, to avoid data races.
        for k, ((x_mask, is_imaginary), terms) in enumerate(self._group_strings(strings).items()):
            scalar_terms = [(mask, ~indices.setdefault(source, len(indices))) for mask, source in terms]
            self._passes.append(
                (
                    block,
                    [
                        block.encode_pauli_strings(
                            op.OBSERVE, costate_mask | x_mask, scalar_terms, is_imaginary + 2 * bool(k)
                        )
                    ],
                )
            )
        self._passes.append((block, [block.encode_pauli_strings(op.MEASURE, costate_mask, [(0, sum_index)], 0)]))

    def add_costate_input(self) -> None:
        """Do nothing: for this type of tape, the caller stores the costate (the adjoint vector) beside each state."""

    def _encode_derivatives(
        self, block: BlockEncoder, sweep: list[BlockStep], active_basis: list[int], sum_index: int
    ) -> Iterator[FrameInstruction]:
        """Yield the instruction that differentiates observable `sum_index` by the trainable angles of the gates in
        `sweep`, if any.
        """
        trained = [
            (step, step_qubits[0])
            for step, step_qubits in sweep
            if any(self.is_trained(slot) for _, slot in step.rotations)
        ]
        results = [[self.add_derivative(sum_index, slot) for _, slot in step.rotations] for step, _ in trained]
        if trained and sweep[0][0].step_type is StepType.PHASE:
            yield block.encode_phase_derivatives(
                [(qubit.z_mask, result_indices[0]) for (_, qubit), result_indices in zip(trained, results, strict=True)]
            )
        elif trained:
            gates = [(qubit, self._add_step_matrix(step)) for step, qubit in trained]
            offset_by_matrix = {
                matrix: self.add_operands(result_indices)
                for (_, matrix), result_indices in zip(gates, results, strict=True)
            }
            instruction, matrices = block.encode_gate_derivatives(
                gates, active_basis, 3 * len(self._differentiated_gates)
            )
            self._differentiated_gates += [(matrix, offset_by_matrix.get(matrix, 0)) for matrix in matrices]
            yield instruction

    def add_adjoint_sweep(self, sum_index: int) -> None:
        """Append instructions that undo the gates on the state and the costate (the adjoint vector), back to the first
        weight, and differentiate observable `sum_index`.

        The costate matters only where the state is nonzero, so the active span shrinks as it grew in the forward
        passes.
        """
        self._width = max(self._width, self._n_bits + self._lane_bits + 1)
        passes, is_needed = [], False
        for block, sweeps in self._iter_passes([1 << self._n_bits]):
            instructions: list[FrameInstruction] = []
            for sweep, active_basis in sweeps:
                if is_needed:
                    instructions.append(self._encode_sweep(block, sweep, [*active_basis, block.size // 2], True))
                instructions += self._encode_derivatives(block, sweep, active_basis, sum_index)
                is_needed |= bool(instructions)
            if instructions:
                passes.append((block, instructions[::-1]))
        self._passes += reversed(passes)

    def build_tape(self, n_results: int = 0) -> FrameTape:
        """Return all appended instructions and their tables as a `FrameTape`, which outputs `n_results` real results
        for each input row, or the final state if `n_results` is 0.
        """
        if not n_results:
            block, last_instructions = self._passes[-1]
            last_instructions.append(FrameInstruction(op.INTERLEAVE, block.size))
        passes, cycles = [], 0
        instructions: list[FrameInstruction] = []
        for block, pass_instructions in self._passes:
            traversal, n_blocks = block.add_traversal(block.basis) if block.is_copied else -1, 1 << len(block.outer)
            passes.append(
                (
                    len(instructions),
                    len(instructions) + len(pass_instructions),
                    block.size,
                    traversal,
                    self.add_operands(block.outer),
                    n_blocks,
                )
            )
            instructions += pass_instructions
            cycles += n_blocks * sum(
                (instruction.cycles for instruction in pass_instructions), _COPY_CYCLES * block.size * (n_blocks > 1)
            )
        return FrameTape(
            **self._build_table_arrays(),
            passes=np.array(passes, np.int64),
            instructions=np.array(instructions, np.int64),
            coefficients=np.array(list(self._coefficients), np.int64),
            differentiated_gates=np.array(self._differentiated_gates, np.int64).reshape(-1, 2),
            width=self._width,
            lane_bits=self._lane_bits,
            n_results=n_results,
            opcode_mask=sum({1 << instruction.opcode for instruction in instructions}),
            n_partitions=min(MAX_PARTITIONS, max(n_blocks for *_, n_blocks in passes)),
            n_buffer_vectors=max(block.size * block.is_copied for block, _ in self._passes),
            n_scratch_vectors=max(
                MIN_SCRATCH_VECTORS, *(instruction.n_scratch_vectors for instruction in instructions)
            ),
            operation_count=min(2**60, cycles + _ROTATION_CYCLES * sum(map(len, self._matrices))),
        )
