"""Find the occurrences of weights in a circuit, and apply the chain rule from gate angles to weights."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from scipy.sparse import csr_array

from ketlearn.arrays import Floats, Integers
from ketlearn.circuits.angles import Angle
from ketlearn.circuits.program import Gate, Program


def _is_sum_of_variables(angle: Angle) -> bool:
    """Return whether the derivative of `angle` with respect to each of its variables is 1."""
    return not angle.shape.strip("{}+() ") and len(set(angle.leaves)) == len(angle.leaves)


def check_differentiable_by_rotations(program: Program) -> None:
    """Raise ValueError if `program` has an initial state, or a weight in an undecomposed evolution gate.

    Differentiation rules for Pauli rotations support neither.
    """
    has_trainable_evolution = program.has_evolution and any(
        gate.generator and program.angles.weights_by_slot[gate.slot] for gate in program.gates
    )
    if has_trainable_evolution or program.has_initial_state:
        program.require_gates("This way of differentiating")


class WeightOccurrences:
    """Every occurrence of a trainable weight in a list of a compiled circuit's gate angles, in the list's order.

    Occurrence k is that of weight `weights[k]` in entry `angles[k]` of the list, whose slot is `slots[k]`.
    """

    def __init__(self, program: Program, slots: Integers) -> None:
        self._program = program
        slot_weights = program.angles.weights_by_slot
        occurrences = [
            (k, slot, rank, weight)
            for k, slot in enumerate(slots.tolist())
            if slot >= 0
            for rank, weight in enumerate(slot_weights[slot])
        ]
        self.angles, self.slots, ranks, self.weights = np.array(occurrences, np.int64).reshape(-1, 4).T.copy()
        self._occurrences_by_rank = [np.flatnonzero(ranks == rank) for rank in range(ranks.max(initial=-1) + 1)]
        self._has_unit_derivatives = all(
            _is_sum_of_variables(program.expressions[slot]) for slot in self.slots.tolist()
        )
        self.is_varying = program.angles.sources[self.slots] >= 0
        """Whether each occurrence's angle depends on the inputs too."""

    @classmethod
    def from_gates(cls, program: Program, gates: Iterable[Gate]) -> WeightOccurrences:
        """Return the occurrences of trainable weights in `gates`, which belong to `program`. `angles` then contains
        indices into `gates`.
        """
        check_differentiable_by_rotations(program)
        return cls(program, np.array([gate.slot if gate.name == "rotation" else -1 for gate in gates], np.int64))

    def group_by_weight(self) -> dict[int, list[int]]:
        """Return a map from weight index to the indices of that weight's occurrences in gate angles. Weights that never
        occur are omitted.
        """
        occurrences_by_weight = defaultdict(list)
        for occurrence, weight in enumerate(self.weights.tolist()):
            occurrences_by_weight[weight].append(occurrence)
        return dict(occurrences_by_weight)

    def compute_derivatives(self, rows: Floats, weights: Floats) -> Floats:
        """Return, for each occurrence of a trainable weight in a gate angle, the derivative of the angle with respect
        to that weight, at the input `rows` and `weights`.

        The shape is (n_occurrences, n_rows), or (n_occurrences, 1) if the result is the same for all `rows`.
        """
        if self._has_unit_derivatives:
            return np.ones((len(self.angles), 1))
        angles = self._program.angles
        if not self.is_varying.any():
            rows = rows[:1]
        out = np.empty((len(self.angles), len(rows)))
        for rank, occurrences in enumerate(self._occurrences_by_rank):
            out[occurrences] = angles.gather_values(
                angles.compute_derivatives(rows, weights, rank), self.slots[occurrences]
            )
        return out

    def sum_by_weight(self, terms: Floats) -> Floats:
        """Return, for each weight, the sum of `terms` over that weight's occurrences in gate angles. `terms` has shape
        (n_occurrences,).
        """
        return np.bincount(self.weights, terms, self._program.n_weights).astype(float)


def build_scatter_add_matrix(targets: Integers, n_targets: int) -> csr_array:
    """Return the sparse (n_targets, len(targets)) matrix that adds entry k of a vector to entry `targets[k]`."""
    return csr_array((np.ones(len(targets)), (targets, np.arange(len(targets)))), shape=(n_targets, len(targets)))
