"""Write states, expectation values and adjoint sweeps onto a tape whose lanes are rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ketlearn.backends.simulator.methods.statevector.assembler import (
    Assembler,
    Instruction,
    compute_pauli_masks,
    invert_passes,
    make_full_state_pass,
    map_qubits_to_bits,
    split_leading_gates,
)
from ketlearn.circuits.program import Gate, Pauli, Program
from ketlearn.engine.statevector import tape as op


class RowWriter(Assembler):
    """Builds a `Tape`: instruction arrays for a circuit that runs one input row in each SIMD lane. Each `add_state`
    starts a state, which the later method calls then use.
    """

    def __init__(self, program: Program, n_sums: int = 0) -> None:
        super().__init__(program, n_sums)
        self._slot_by_angle: dict[int, int] = {}
        self._angles_by_matrix: dict[int, list[int]] = {}

    def add_angle(self, slot: int) -> int:
        """Return the angle table's index for the program's angle at index `slot`, and record `slot` for derivatives."""
        angle = super().add_angle(slot)
        self._slot_by_angle[angle] = slot
        return angle

    def _add_fused_matrix(self, gate: Gate | None) -> int:
        """Return the index of the matrix of the fused `gate`, and record the angles of its rotations for
        derivatives.
        """
        matrix = super()._add_fused_matrix(gate)
        if gate and matrix not in self._angles_by_matrix:
            self._angles_by_matrix[matrix] = [angle for _, angle, _ in self.convert_to_factors(gate.parts)]
        return matrix

    def _add_angle_derivative(self, sum_index: int, angle: int) -> int:
        """Return the result index for the derivative of observable `sum_index` by entry `angle` of the angle table, or
        -1 if that angle depends on no weight.
        """
        return self.add_derivative(sum_index, self._slot_by_angle[angle])

    def add_state(self, gates: Sequence[Gate], qubits: Sequence[int]) -> None:
        """Append the instructions that prepare the state of `gates` on `qubits`, which are in ascending order."""
        self._gates, self._qubits = gates, qubits
        if self._program.has_initial_state:
            self.add_passes(
                make_full_state_pass(len(qubits), (op.LOAD, 0, 0, 0, 0)), *self.translate_gates(gates, qubits)
            )
        else:
            self.add_state_preparation(gates, qubits, return_inverse=False)

    def add_expectations(self, strings: Iterable[tuple[Pauli, int]]) -> None:
        """Append instructions that write the expectation value of each (Pauli string, result index) in `strings`."""
        bits = map_qubits_to_bits(self._qubits)
        self.add_passes(
            make_full_state_pass(
                len(bits), *((op.EXPECT, 0, *compute_pauli_masks(pauli, bits), k) for pauli, k in strings)
            )
        )

    def add_costate_input(self) -> None:
        """Append an instruction that loads the costate (the adjoint vector), whose real and imaginary parts follow the
        varying angles in the inputs.
        """
        self.add_passes(
            make_full_state_pass(len(self._qubits) + 1, (op.COSTATE, 0, self._program.angles.n_varying, 0, 0))
        )

    def add_observable(self, strings: Iterable[tuple[Pauli, int]], sum_index: int) -> None:
        """Append instructions that set the costate (the adjoint vector) to an observable times the state, and add the
        observable's expectation value to result `sum_index`.

        The observable is the sum of `strings`, pairs of (Pauli string, source of its coefficient).
        """
        bits = map_qubits_to_bits(self._qubits)
        terms_by_x_mask = defaultdict(list)
        for pauli, source in strings:
            x_mask, z_mask = compute_pauli_masks(pauli, bits)
            terms_by_x_mask[x_mask].append((z_mask, source))
        instructions: list[Any] = []
        for x_mask, terms in terms_by_x_mask.items():
            offset = self.add_operands([sum_index, *(mask for mask, _ in terms), *(source for _, source in terms)])
            instructions.append((op.OBSERVE, int(bool(instructions)), x_mask, len(terms), offset))
        self.add_passes(make_full_state_pass(len(bits) + 1, *instructions))

    def _insert_derivatives(self, instruction: Instruction, sum_index: int, undo: bool) -> Iterator[Instruction]:
        """Yield the instructions that differentiate observable `sum_index` by the angles of the inverse gate
        `instruction`.

        If `undo`, they also apply that inverse gate.
        """
        opcode, _, a, b, c = instruction
        if opcode == op.SINGLE:
            results = [self._add_angle_derivative(sum_index, angle) for angle in self._angles_by_matrix[b]]
            if max(results) >= 0:
                yield op.DERIVE_SINGLE, int(undo), a, b, self.add_operands(results)
                return
        elif opcode == op.ROTATION and (result := self._add_angle_derivative(sum_index, c)) >= 0:
            yield op.DERIVE_ROTATION, 0, a, b, result
        elif opcode == op.PHASES:
            for offset in range(a, a + 3 * b, 3):
                top, low, angle = self._operands[offset : offset + 3]
                if (result := self._add_angle_derivative(sum_index, angle)) >= 0:
                    yield op.DERIVE_ROTATION, 0, 0, 1 << top | (1 << low if low >= 0 else 0), result
        if undo:
            yield instruction

    def add_adjoint_sweep(self, sum_index: int) -> None:
        """Append instructions that undo the gates on the state and the costate (the adjoint vector), back to the first
        weight, and differentiate observable `sum_index`.
        """
        selector_qubit = self._program.n_qubits  # This extra qubit selects the state or the costate.
        leading, remaining_gates = split_leading_gates(self._gates)
        passes = []
        for gates, undo in ((remaining_gates, True), (list(leading.values()), False)):
            for inverse_pass in invert_passes(
                self.translate_gates(gates, [*self._qubits, selector_qubit], [selector_qubit])
            ):
                instructions: list[Instruction] = []
                for instruction in inverse_pass.instructions:
                    instructions += self._insert_derivatives(instruction, sum_index, undo)
                passes.append(inverse_pass._replace(instructions=instructions))
        # Nothing before the first weight needs undoing.
        while passes:
            instructions = passes[-1].instructions
            if not instructions:
                passes.pop()
            elif instructions[-1][0] in (op.DERIVE_ROTATION, op.DERIVE_SINGLE):
                break
            else:
                instructions.pop()
        self.add_passes(*passes)
