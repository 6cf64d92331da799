"""The exact sampler for unequal states that span two dimensions: their copies couple as spins."""

import numpy as np

from ketlearn.arrays import Complexes, Integers
from ketlearn.certification.spins import sample_total_spin
from ketlearn.runtime.distributions import draw_key
from ketlearn.runtime.threads import call_interruptibly

MAX_COPIES = 300_000
_INTERRUPTIBLE_COPY_COUNT = 20_000


class QubitCoupler:
    """Couples copies of qubit states as spins. It stores the Euler angles between consecutive eigenbases in `bases`."""

    def __init__(self, bases: Complexes) -> None:
        rotations = bases.conj().mT @ np.roll(bases, 1, axis=0)
        diagonal, off_diagonal = (rotations[:, :, 0] / np.sqrt(np.linalg.det(rotations))[:, None]).T
        before, after = np.angle(diagonal) + np.angle(off_diagonal), np.angle(diagonal) - np.angle(off_diagonal)
        # Coupling commutes with rotations about z, so each rotation's last z angle merges with the next one's first.
        self._z_angles, self._y_angles = (
            before + np.roll(after, 1),
            2 * np.arctan2(np.abs(off_diagonal), np.abs(diagonal)),
        )

    def sample_joint_content(self, contents: Integers, tableaux: Integers, rng: np.random.Generator) -> float:
        """Sample the Young diagram of all copies together, and return its content: the sum over boxes of column - row.

        `tableaux[i, row, letter]` counts the boxes of state i's tableau. `contents` is unused: for qubits, the total
        spin determines the result.
        """
        zeros, ones, second_row = tableaux[:, 0, 0], tableaux[:, 0, 1], tableaux[:, 1, 1]
        spins, projections = (zeros + ones - second_row) / 2, (zeros - ones - second_row) / 2
        copies, coupling = float(tableaux.sum()), (spins, projections, self._z_angles, self._y_angles)
        spin = call_interruptibly(
            sample_total_spin, draw_key(rng), *coupling, is_long=copies > _INTERRUPTIBLE_COPY_COUNT
        )
        return spin * (spin + 1) + copies * (copies - 4) / 4
