"""The off-diagonal Hamiltonians of a graph, in the format of the Chebyshev propagator."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.evolution.chebyshev import (
    LANE_PARITY,
    LANE_QUBITS,
    FlipOperator,
    SpectralBounds,
    build_chebyshev_series,
    evolve_states,
)
from ketlearn.graphs.dynamics.single_state import tabulate_form
from ketlearn.runtime.simd import LANES


class SpinHamiltonian(NamedTuple):
    """A Hamiltonian as a diagonal plus bit-flip terms, with bounds on its spectrum."""

    flips: FlipOperator
    bounds: SpectralBounds

    def evolve_state(self, state: Floats, time: float, scratch: tuple[Floats, Floats]) -> None:
        """Apply exp(-i H time) to `state` in place, using two `scratch` arrays of the same size."""
        evolve_states(state[None], self.flips, build_chebyshev_series(self.bounds, time), scratch)


def _build_hamiltonian(
    n_qubits: int, form: Floats, masks: Integers, amplitudes: Floats, norm: float
) -> SpinHamiltonian:
    """Return the Hamiltonian with the quadratic `form` on its diagonal, and a bit-flip term for each of `masks`.

    `amplitudes` has shape (n_terms, 2), indexed by the parity of the flipped qubits. `norm` bounds the sum of those
    terms.
    """
    diagonal = np.empty(1 << n_qubits)
    tabulate_form(diagonal, n_qubits, form)
    order = np.argsort(masks % LANES, kind="stable")
    masks, n_straight = masks[order], int(np.count_nonzero(masks % LANES == 0))
    parities = LANE_PARITY[masks % LANES][:, None, :] ^ np.arange(2)[:, None]
    flips = FlipOperator(
        diagonal, masks, masks >> LANE_QUBITS, amplitudes[order[:, None, None], parities], n_straight, len(masks)
    )
    return SpinHamiltonian(flips, SpectralBounds.from_diagonal(diagonal, float(norm)))


def build_xy_hamiltonian(n_qubits: int, form: Floats) -> SpinHamiltonian:
    """Return the XY Hamiltonian in which `form[i, i]` is a field on n_i, and `form[i, j]` exchanges excitations."""
    fields = np.diag(np.diag(form))
    couplings = form - fields
    left, right = np.nonzero(np.triu(couplings))
    weights = couplings[left, right]
    # H is half of a sum of stars, and a star with d equal arms has a norm of at most (d + 1) / 2.
    stars = np.abs(couplings).max(axis=1) @ (np.count_nonzero(couplings, axis=1) + 1) / 4
    norm = min(stars, np.abs(weights).sum())
    return _build_hamiltonian(n_qubits, fields, 1 << left | 1 << right, np.outer(weights, [0.0, 1.0]), norm)


def build_driven_hamiltonian(n_qubits: int, form: Floats, drive: float) -> SpinHamiltonian:
    """Return the Hamiltonian of the quadratic `form` plus `drive` times the sum of X over all qubits."""
    masks = 1 << np.arange(n_qubits)
    return _build_hamiltonian(n_qubits, form, masks, np.full((n_qubits, 2), drive), abs(drive) * n_qubits)
