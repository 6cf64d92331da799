"""Gates on states (columns, cutoff, ..., cutoff). What a gate sends past the cutoff is lost, not folded back."""

import cmath
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal

from ketlearn.arrays import Complexes, Floats
from ketlearn.photonic.gates import Gate, beamsplitter, phase


def decompose_gate(gate: Gate) -> Iterator[Gate]:
    """Yield an interferometer `gate` as beamsplitters and phases, by Givens rotations. Yield other gates unchanged."""
    if gate.name == "symplectic":
        raise ValueError(
            "A symplectic matrix cannot be combined with a non-Gaussian gate. Use squeeze and interferometer."
        )
    if gate.name != "interferometer":
        yield gate
        return
    remainder, modes = np.array(gate.matrix), gate.modes
    for last in range(len(remainder) - 1, 0, -1):
        for k in range(last):
            left, right = remainder[last, k : k + 2]
            theta, phi = math.atan2(abs(left), abs(right)), cmath.phase(left) - cmath.phase(right)
            reflection = cmath.rect(math.sin(theta), phi)
            remainder[:, k : k + 2] @= np.array(
                [[math.cos(theta), reflection.conjugate()], [-reflection, math.cos(theta)]]
            )
            yield beamsplitter(theta, phi, modes[k : k + 2])
    yield from (phase(cmath.phase(remainder[k, k]), mode) for k, mode in enumerate(modes))


def invert_gate(gate: Gate) -> Gate:
    """Return the inverse of `gate`, which is elementary or has a unitary matrix."""
    if gate.matrix is not None:
        return Gate(gate.name, gate.modes, matrix=gate.matrix.conj().T)
    if gate.name == "beamsplitter":
        return Gate(gate.name, gate.modes, (-gate.values[0], gate.values[1]))
    return Gate(gate.name, gate.modes, tuple(-value for value in gate.values))


def _diagonalize_ladder(couplings: Floats, retained_rows: slice) -> tuple[Floats, Floats]:
    """Return the eigenvalues and the `retained_rows` of the eigenvectors of L + L', where L has the subdiagonal
    `couplings`.
    """
    values, vectors = eigh_tridiagonal(np.zeros(len(couplings) + 1), couplings)
    return values, vectors[retained_rows].copy()


def _exponentiate_ladder(ladder: tuple[Floats, Floats], magnitude: float, angle: float) -> Complexes:
    """Return exp(magnitude (exp(i angle) L - h.c.)) for a real raising operator L.

    `ladder` is the eigensystem of L + L'.
    """
    values, vectors = ladder
    phases = np.exp(1j * (angle + math.pi / 2) * np.arange(len(vectors)))
    phased_vectors = vectors * phases[:, None]
    return np.asarray(phased_vectors * np.exp(-1j * magnitude * values) @ phased_vectors.conj().T, np.complex128)


@lru_cache(maxsize=8)
def _diagonalize_padded_ladder(cutoff: int, parity: int | None) -> tuple[Floats, Floats]:
    """Return the eigensystem of L + L' in a space of twice the `cutoff`, with eigenvectors truncated to the cutoff.

    L is a+ if `parity` is None, and otherwise a+^2 / 2 on the photon numbers of that parity.
    """
    if parity is None:
        return _diagonalize_ladder(np.sqrt(np.arange(1, 2 * cutoff + 20)), slice(cutoff))
    n = np.arange(parity, 2 * cutoff + 40, 2)
    return _diagonalize_ladder(np.sqrt((n + 1.0) * (n + 2)) / 2, slice((cutoff + 1 - parity) // 2))


@lru_cache(maxsize=4)
def _diagonalize_exchange_ladders(cutoff: int) -> list[tuple[Any, Any, tuple[Floats, Floats]]]:
    """Return, per total photon number, the two modes' numbers below `cutoff` and the eigensystem of a b+ + a+ b."""
    blocks = []
    for total in range(1, 2 * cutoff - 1):
        n, retained_rows = np.arange(total + 1), slice(max(0, total - cutoff + 1), cutoff)
        blocks.append(
            (
                total - n[retained_rows],
                n[retained_rows],
                _diagonalize_ladder(np.sqrt(n[1:] * (total - n[:-1])), retained_rows),
            )
        )
    return blocks


def _build_gate_matrix(gate: Gate, cutoff: int) -> Complexes:
    """Return the Fock-basis matrix, of size `cutoff`, of a displacement, squeezer or one-mode matrix `gate`."""
    if gate.matrix is not None:
        return gate.matrix[:cutoff, :cutoff]
    if gate.name == "displace":
        return _exponentiate_ladder(_diagonalize_padded_ladder(cutoff, None), *cmath.polar(complex(*gate.values)))
    matrix = np.zeros((cutoff, cutoff), complex)
    for parity in range(2):
        matrix[parity::2, parity::2] = _exponentiate_ladder(
            _diagonalize_padded_ladder(cutoff, parity), -gate.values[0], 0
        )
    return matrix


def apply_gate(gate: Gate, states: Complexes, axes: list[int]) -> Complexes:
    """Return `states` after `gate` acts on the mode `axes`. The input may be overwritten."""
    cutoff = states.shape[1]
    if gate.name in ("phase", "kerr"):
        phases = np.exp(1j * gate.values[0] * np.arange(cutoff) ** (1 if gate.name == "phase" else 2))
        states *= phases.reshape(-1, *[1] * (states.ndim - 1 - axes[0]))
        return states
    front = list(range(len(axes)))
    moved = np.ascontiguousarray(np.moveaxis(states, axes, front))
    if gate.name == "beamsplitter":
        flat = moved.reshape(cutoff, cutoff, -1)
        for first, second, ladder in _diagonalize_exchange_ladders(cutoff):
            flat[first, second] = _exponentiate_ladder(ladder, *gate.values) @ flat[first, second]
    else:
        moved = (_build_gate_matrix(gate, cutoff) @ moved.reshape(cutoff, -1)).reshape(moved.shape)
    return np.moveaxis(moved, front, axes)
