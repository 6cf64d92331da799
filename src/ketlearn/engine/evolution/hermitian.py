"""Density matrices as real matrices, on which real changes of basis cost a quarter of complex ones.

A Hermitian matrix rho is stored as M = Re rho + Im rho, which preserves inner products. Then (1 - i) rho = M - i M^T,
so any linear map on rho may act on that complex matrix instead, and the result's real part is the new M.
Compiled functions take M flattened and padded to a multiple of LANES, and return a new array.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.engine.evolution.tables import allocate_zeros
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    broadcast_scalar,
    flip_lanes,
    get_imag,
    get_real,
    load_real,
    popcount,
    store_transposed,
    store_vector,
)
from ketlearn.runtime.trig import compute_half_angle_phasor

# Entries of the states that are read at once in an eigenbasis, few enough to stay in cache.
_READ_ENTRIES = 1 << 14


def encode_hermitian(matrices: Any) -> Any:
    """Return Re rho + Im rho, the real encoding of each Hermitian matrix rho in `matrices`."""
    return matrices.real + matrices.imag


def decode_hermitian(states: Floats) -> Complexes:
    """Return the complex matrix (1 - i) rho for each real encoding Re rho + Im rho of a Hermitian matrix rho.

    `states` holds the encodings, from `encode_hermitian`, with shape (n, size, size).
    """
    out = np.empty(states.shape, complex)
    out.real = states
    np.negative(states.swapaxes(1, 2), out=out.imag)
    return out


def stack_real_and_imag(unitary: NDArray[Any]) -> Floats:
    """Return the real and imaginary parts of `unitary` side by side, or only the real part if it is real."""
    return np.hstack([unitary.real, unitary.imag]) if unitary.imag.any() else np.ascontiguousarray(unitary.real)


@jit_entry_point
def transpose_flat_matrix(state: Floats, size: int) -> Floats:
    """Return the transpose of the flattened (size, size) matrix `state`, as a new flat array."""
    out, tile = allocate_zeros(size * size), allocate_zeros(LANES * LANES)
    if size < LANES:
        for i in range(size):
            for j in range(size):
                out[i * size + j] = state[j * size + i]
    for top in range(size // LANES):
        for left in range(size // LANES):
            for k in range(LANES):
                store_vector(tile, k, load_real(state, left * size + k * size // LANES + top))
            store_transposed(out, LANES * (top * size + left), size, tile, 0)
    return out


@jit_entry_point
def build_complex_block(real: Floats, imag: Floats, size: int) -> Floats:
    """Return the block matrix [[real, -imag], [imag, real]], from two flattened (size, size) matrices."""
    block = np.empty((2 * size, 2 * size))
    for i in range(size):
        upper, lower, real_row, imag_row = block[i], block[size + i], real[i * size :], imag[i * size :]
        for j in range(size):
            upper[j], upper[np.uint64(size + j)] = real_row[j], -imag_row[j]
        for j in range(size):
            lower[j], lower[np.uint64(size + j)] = imag_row[j], real_row[j]
    return block


@jit_entry_point
def conjugate_by_unitary(unitary: Floats, state: Floats) -> Floats:
    """Return U rho U^dagger for the density matrix `state`. Both are encoded as real matrices, Re rho + Im rho.

    `unitary` has the real and imaginary parts of U side by side, or only the real part if U is real.
    """
    size = len(unitary)
    matrix = state[: size * size].reshape(size, size)
    if unitary.shape[1] > size:
        matrix = build_complex_block(state, transpose_flat_matrix(state, size), size)
    matrix, out = np.dot(matrix, unitary.T), allocate_zeros(size * size)
    np.dot(unitary, matrix, out[: size * size].reshape(size, size))
    return out


@jit_entry_point
def _fill_phasors(phases: Floats, scale: float, cosines: Floats, sines: Floats) -> None:
    """Fill `cosines` and `sines` with the cosine and sine of `scale * phases`."""
    for k in range(len(phases) // LANES):
        value = compute_half_angle_phasor(2 * scale * load_real(phases, k))
        store_vector(cosines, k, get_real(value))
        store_vector(sines, k, get_imag(value))


@jit_internal
def _apply_diagonal_unitary(
    state: Floats, state_transpose: Floats, cosines: Floats, sines: Floats, size: int, start_row: int, out: Floats
) -> None:
    """Fill `out` with the rows from `start_row` on of D rho D^dagger, where D = diag(cosines - i sines) and rho is
    `state`.
    """
    for row in range(min(size, len(out) // size)):
        state_row, transpose_row, target = (
            state[(start_row + row) * size :],
            state_transpose[(start_row + row) * size :],
            out[row * size :],
        )
        c, s = cosines[start_row + row], sines[start_row + row]
        for j in range(size):
            target[j] = (c * cosines[j] + s * sines[j]) * state_row[j] + (
                c * sines[j] - s * cosines[j]
            ) * transpose_row[j]


@jit_entry_point
def evolve_diagonal(
    state: Floats, size: int, energies: Floats, times: Floats, observables: Floats, results: Floats
) -> Floats:
    """Return `state` evolved for `times[-1]` under the diagonal Hamiltonian `energies`, padded to a multiple of LANES.

    At each earlier time, the expectation values of the columns of `observables` are added to `results`.
    """
    state_transpose, n_reads, n_values = transpose_flat_matrix(state, size), len(times) - 1, observables.shape[1]
    cosines, sines = np.empty((len(times), len(energies))), np.empty((len(times), len(energies)))
    for t in range(len(times)):
        _fill_phasors(energies, times[t], cosines[t], sines[t])
    if n_reads:
        n_rows = size
        while n_rows > 1 and n_reads * n_rows * size > _READ_ENTRIES:
            n_rows //= 2
        rows, values = np.empty((n_reads, n_rows * size)), np.empty((n_reads, n_values))
        for start_row in range(0, size, n_rows):
            for t in range(n_reads):
                _apply_diagonal_unitary(state, state_transpose, cosines[t], sines[t], size, start_row, rows[t])
            np.dot(rows, observables[start_row * size : (start_row + n_rows) * size], values)
            for t in range(n_reads):
                for k in range(n_values):
                    results[t * n_values + k] += values[t, k]
    out = allocate_zeros(size * size)
    _apply_diagonal_unitary(state, state_transpose, cosines[n_reads], sines[n_reads], size, 0, out)
    return out


@jit_entry_point
def apply_local_map(state: Floats, size: int, entries: Integers, weights: Floats, free_mask: int) -> Floats:
    """Return the (size, size) density matrix `state`, flattened and encoded as real, after a channel on a few qubits.

    The channel is a sparse linear map. `free_mask` covers the bits of a SIMD vector's index that the map does not act
    on. Entry k adds vector k of `weights`, times a vector of `state`, to a vector of the result. A row of `entries` is
    (target offset, source offset, lane mask to flip, whether the source is the transpose), sorted by target.
    """
    needs_transpose = False
    for k in range(len(entries)):
        needs_transpose |= entries[k, 3] != 0
    out = allocate_zeros(size * size)
    _accumulate_map_entries(
        state, transpose_flat_matrix(state, size) if needs_transpose else state, entries, weights, free_mask, out
    )
    return out


@jit_internal
def _accumulate_map_entries(
    state: Floats, state_transpose: Floats, entries: Integers, weights: Floats, free_mask: int, out: Floats
) -> None:
    """Write to `out` the real-encoded density matrix `state` after a sparse linear map on a few qubits.

    `state_transpose` is the transpose of `state`. `entries`, `weights` and `free_mask` define the map, as in
    `apply_local_map`.
    """
    i = 0
    for _ in range(1 << popcount(free_mask)):
        total = broadcast_scalar(0.0)
        for k in range(len(entries)):
            source = load_real(state_transpose if entries[k, 3] else state, i + entries[k, 1])
            total += load_real(weights, k) * flip_lanes(source, entries[k, 2])
            if k + 1 == len(entries) or entries[k + 1, 0] != entries[k, 0]:
                store_vector(out, i + entries[k, 0], total)
                total = broadcast_scalar(0.0)
        i = (i - free_mask) & free_mask


def multiply_on_axes(matrix: NDArray[Any], tensors: NDArray[Any], axes: list[int], n_axes: int) -> NDArray[Any]:
    """Multiply the `axes` of each of `tensors` by `matrix`, or by one matrix for each tensor, and return the result.

    Each tensor is viewed as having `n_axes` axes of length 2, numbered from 1.
    """
    order = [0, *axes, *(axis for axis in range(1, n_axes + 1) if axis not in axes)]
    shape = (len(tensors), *[2] * n_axes)
    product = matrix @ tensors.reshape(shape).transpose(order).reshape(len(tensors), matrix.shape[-1], -1)
    return product.reshape(shape).transpose(sorted(range(len(order)), key=order.__getitem__)).reshape(tensors.shape)
