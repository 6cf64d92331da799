"""The tables of operands, angles and matrices that a tape's instructions refer to, for both types of tape."""

import math
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from ketlearn.arrays import Complexes
from ketlearn.circuits.program import Program

Factor = tuple[int, int, int]
"""A rotation's axis, the index of its angle, and whether it is inverted."""


class TapeTables:
    """Collects the operands, angles and matrices of an encoded circuit. Each `add_` method stores an item and returns
    the index that instructions use for it.
    """

    def __init__(self, program: Program, n_sums: int = 0) -> None:
        self._program, self._n_sums = program, n_sums
        self._operands: list[int] = []
        self._angles: dict[int, int] = {}
        self._matrices: dict[tuple[Factor, ...], int] = {}
        self._unitaries: dict[tuple[int, int], int] = {}
        self.derivative_indices: dict[tuple[int, int], int] = {}
        """For each (sum index, angle slot), the index of the derivative's result. These follow the sums' values."""

    def add_operands(self, values: Iterable[int]) -> int:
        """Append the integers `values` to the operands, and return the offset of the first."""
        offset = len(self._operands)
        self._operands.extend(values)
        return offset

    def add_angle(self, slot: int) -> int:
        """Return the angle table's index for the program's angle at index `slot`, adding the angle if it is new."""
        return self._angles.setdefault(slot, len(self._angles))

    def add_matrix(self, factors: Iterable[Factor]) -> int:
        """Return the index of the one-qubit matrix that is the product of the rotations `factors`, adding it if it is
        new.
        """
        return self._matrices.setdefault(tuple(factors), len(self._matrices))

    def add_unitary(self, slot: int, inverse: int) -> int:
        """Return the offset of the program's unitary `slot`, or of its adjoint if `inverse`, adding it if it is new."""
        if (slot, inverse) not in self._unitaries:
            self._unitaries[slot, inverse] = sum(len(self._program.unitaries[k]) // 16 for k, _ in self._unitaries)
        return self._unitaries[slot, inverse]

    def is_trained(self, slot: int) -> bool:
        """Return whether the program's angle at index `slot` depends on any weight."""
        return bool(self._program.angles.weights_by_slot[slot])

    def add_derivative(self, sum_index: int, slot: int) -> int:
        """Return the result index for the derivative of observable `sum_index` by the program's angle at index `slot`.

        The index is allocated if it is new. Return -1 if that angle depends on no weight.
        """
        if not self.is_trained(slot):
            return -1
        return self.derivative_indices.setdefault((sum_index, slot), self._n_sums + len(self.derivative_indices))

    def _get_unitary_entries(self, slot: int, inverse: int) -> Complexes:
        """Return the row-major entries of the program's unitary `slot`, or of its adjoint if `inverse`."""
        entries = np.frombuffer(self._program.unitaries[slot], complex)
        return entries.reshape(math.isqrt(len(entries)), -1).T.conj().ravel() if inverse else entries

    def _build_table_arrays(self) -> dict[str, Any]:
        """Return the arrays that the encoded circuit's instructions index, keyed by their field names in `Tape`.

        They hold integer operands, constant unitaries, angle sources, and the rotations that form each fused matrix.
        """
        return {
            "operands": np.array(self._operands, np.int64),
            "unitaries": np.concatenate(
                [np.empty(0, complex), *(self._get_unitary_entries(*k) for k in self._unitaries)]
            ),
            "angles": self._program.angles.sources[list(self._angles)],
            "factors": np.array([f for factors in self._matrices for f in factors], np.int64).reshape(-1, 3),
            "matrices": np.array([0, *accumulate(map(len, self._matrices))], np.int64),
        }
