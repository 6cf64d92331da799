"""Sums of Pauli strings as the Chebyshev propagator takes them, and single rotations on the same states."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.engine.evolution.chebyshev import (
    LANE_PARITY,
    LANE_QUBITS,
    MIN_QUBITS,
    TERM_SECONDS,
    FlipOperator,
    SpectralBounds,
)
from ketlearn.engine.evolution.tables import evaluate_affine_forms
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.simd import LANES, allocate_aligned, flip_lanes, load_complex, load_real, popcount, store_vector
from ketlearn.runtime.threads import call_interruptibly

_LANE_SIGNS = 1.0 - 2.0 * LANE_PARITY


class PauliSum(NamedTuple):
    """A sum of Pauli strings, each with X on the qubits only in mask `x`, Z on those only in `z`, and Y on those in
    both.
    """

    x: Integers
    z: Integers
    coefficients: Complexes

    @property
    def weights(self) -> Complexes:
        """The coefficient of each term when its Pauli string is written as Z^z X^x: a factor -i for each Y."""
        return self.coefficients * np.array([1, -1j, -1, 1j])[np.bitwise_count(self.x & self.z) % 4]


def allocate_zero_states(n_rows: int, size: int) -> Floats:
    """Return `n_rows` all-zero states of `size` amplitudes, padded to at least `MIN_QUBITS` qubits.

    Each state is a real array in the lane layout: LANES real parts alternate with LANES imaginary parts.
    """
    states = allocate_aligned(n_rows * max(size, 1 << MIN_QUBITS) // LANES).reshape(n_rows, -1)
    states.fill(0)
    return states


def allocate_series_scratch(size: int) -> tuple[Floats, Floats]:
    """Return the two scratch states of `size` amplitudes that `evolve_states` needs."""
    even, odd = allocate_zero_states(2, size)
    return even, odd


def pack_states(real: Floats, imag: Floats) -> Floats:
    """Return one flat real array for each state, from the (rows, size) `real` and `imag` parts of the amplitudes.

    The arrays are in the lane layout: LANES real parts alternate with LANES imaginary parts.
    """
    states, width = allocate_zero_states(*real.shape), min(LANES, real.shape[1])
    vectors = states.reshape(len(states), -1, 2, LANES)[:, : real.shape[1] // width, :, :width]
    vectors[:, :, 0], vectors[:, :, 1] = real.reshape(len(states), -1, width), imag.reshape(len(states), -1, width)
    return states


def _unpack_part(states: Floats, part: int, size: int) -> Floats:
    """Return the real (`part` 0) or imaginary (`part` 1) parts of `states`, with shape (rows, size)."""
    return np.ascontiguousarray(
        states.reshape(len(states), -1, 2, LANES)[:, :, part].reshape(len(states), -1)[:, :size]
    )


def unpack_states(states: Floats, size: int) -> Complexes:
    """Return the (rows, size) complex amplitudes of `states`, which store them as SIMD vectors (see `pack_states`)."""
    return _unpack_part(states, 0, size) + 1j * _unpack_part(states, 1, size)


def evaluate_z_sum(z: Integers, weights: Floats, size: int) -> Floats:
    """Return the sum over k of `weights[k]` times the Z string with mask `z[k]`, on each of `size` basis states.

    It is computed by a Walsh-Hadamard transform.
    """
    values = np.bincount(z, weights, size).astype(float)
    for qubit in range(size.bit_length() - 1 if len(z) else 0):
        zero, one = values.reshape(-1, 2, 1 << qubit).swapaxes(0, 1)
        zero[:], one[:] = zero + one, zero - one
    return values


class PencilArrays(NamedTuple):
    """The arrays of a `Pencil`, for compiled code."""

    diagonals: Floats
    """(operators, amplitudes of a state)."""
    amplitudes: Floats
    """Each operator's term amplitudes, flattened from the shape that they have in a `FlipOperator`."""
    bounds: Floats
    """Each operator's center, radius and damping."""
    terms: Integers
    """Three rows: flip masks, sign masks, and categories (0: real within lanes, 1: other real, 2: imaginary)."""


class Pencil:
    """A family of Hamiltonians or Lindbladians: a fixed operator plus drive operators with real amplitudes.

    Only the fixed operator, which comes first, may be non-Hermitian.
    """

    def __init__(self, operators: Sequence[PauliSum], n_qubits: int, eigenvalue_ranges: Floats | None = None) -> None:
        """Tabulate the terms of `operators` on `n_qubits` qubits.

        `eigenvalue_ranges`, if not None, has the least and the greatest eigenvalue of each operator's Hermitian part.
        """
        tables: dict[tuple[int, int, int], Floats] = {}
        diagonals, bounds = [], []
        for index, operator in enumerate(operators):
            diagonals.append(
                evaluate_z_sum(
                    operator.z[operator.x == 0], operator.weights.real[operator.x == 0], 1 << max(n_qubits, MIN_QUBITS)
                )
            )
            norm, damping = (
                np.abs(operator.coefficients.real[operator.x != 0]).sum(),
                np.abs(operator.coefficients.imag).sum(),
            )
            bounds.append(
                SpectralBounds.from_diagonal(diagonals[-1], norm, damping)
                if eigenvalue_ranges is None
                else SpectralBounds.from_diagonal(eigenvalue_ranges[index], 0, damping)
            )
            for x, z, weight in zip(operator.x.tolist(), operator.z.tolist(), operator.weights.tolist(), strict=True):
                for category, value in ((int(x % LANES > 0), weight.real if x else 0), (2, weight.imag)):
                    if value:
                        table = tables.setdefault((category, x, z >> LANE_QUBITS), np.zeros((len(operators), 2, LANES)))
                        table[index] += value * np.outer([1, -1], _LANE_SIGNS[z % LANES])
        keys = sorted(tables)
        amplitudes = np.array([[tables[key][index] for key in keys] for index in range(len(operators))])
        terms = np.array([[key[k] for key in keys] for k in (1, 2, 0)], np.int64)
        self.arrays = PencilArrays(np.array(diagonals), amplitudes.reshape(len(operators), -1), np.array(bounds), terms)
        self.term_seconds = TERM_SECONDS * (len(keys) + 2) * len(diagonals[0])
        """Approximate seconds for one term of a series on one state."""

    def evaluate_at(self, amplitudes: Sequence[float] = ()) -> tuple[FlipOperator, SpectralBounds]:
        """Return the fixed operator plus each drive operator times its entry of `amplitudes`, and spectral bounds."""
        result: tuple[FlipOperator, SpectralBounds] = call_interruptibly(
            combine_pencil, self.arrays, np.array(amplitudes, float), is_long=False
        )
        return result


@jit_entry_point
def combine_pencil(pencil: PencilArrays, amplitudes: Floats) -> tuple[FlipOperator, SpectralBounds]:
    """Return the fixed operator plus each drive operator times its entry of `amplitudes`, and spectral bounds.

    `pencil` holds those operators, with the fixed one first. The bounds enclose the eigenvalues of the sum.
    """
    center, radius, n_within_lanes, n_real = pencil.bounds[0, 0], pencil.bounds[0, 1], 0, 0
    for k in range(1, len(pencil.bounds)):
        center += amplitudes[k - 1] * pencil.bounds[k, 0]
        radius += abs(amplitudes[k - 1]) * pencil.bounds[k, 1]
    for category in pencil.terms[2]:
        n_within_lanes, n_real = n_within_lanes + (category < 1), n_real + (category < 2)
    diagonal = evaluate_affine_forms(pencil.diagonals, amplitudes) if len(pencil.diagonals) > 1 else pencil.diagonals[0]
    table = evaluate_affine_forms(pencil.amplitudes, amplitudes).reshape(pencil.terms.shape[1], 2, LANES)
    operator = FlipOperator(diagonal, pencil.terms[0], pencil.terms[1], table, n_within_lanes, n_real)
    return operator, SpectralBounds(center, radius, pencil.bounds[0, 2])


@jit_entry_point
def apply_pauli_rotations(state: Floats, x: Integers, z: Integers, weights: Complexes, angles: Floats) -> None:
    """Apply exp(-i angles[k] P / 2) to `state` in place, for each Pauli string P = weights[k] Z^z[k] X^x[k] in order.

    `x` and `z` are bit masks of qubits.
    """
    for k in range(len(x)):
        cosine, sine = math.cos(angles[k] / 2), -1j * weights[k] * math.sin(angles[k] / 2)
        vector_mask, sign_mask = x[k] >> LANE_QUBITS, z[k] >> LANE_QUBITS
        lane_factors = load_real(_LANE_SIGNS, z[k] % LANES) * sine
        for i in range(len(state) // (2 * LANES)):
            j = i ^ vector_mask
            if j >= i:
                first, second = load_complex(state, i), load_complex(state, j)
                store_vector(
                    state,
                    i,
                    first * cosine
                    + flip_lanes(second, x[k]) * lane_factors * (1.0 - 2 * (popcount(i & sign_mask) & 1)),
                )
                store_vector(
                    state,
                    j,
                    second * cosine
                    + flip_lanes(first, x[k]) * lane_factors * (1.0 - 2 * (popcount(j & sign_mask) & 1)),
                )
