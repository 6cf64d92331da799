"""Evolve a density matrix, stored as in `hermitian`, under a generator that changes from step to step."""

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.engine.evolution.chebyshev import (
    ChebyshevSeries,
    FlipOperator,
    SpectralBounds,
    apply_series,
    expand_propagator,
)
from ketlearn.engine.evolution.hermitian import build_complex_block, conjugate_by_unitary, transpose_flat_matrix
from ketlearn.engine.evolution.tables import allocate_zeros
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.runtime.simd import LANES, get_imag, get_real, load_complex, load_real, make_complex, store_vector
from ketlearn.runtime.threads import StopFlag

# Up to this size, multiplying by the unitary costs less than a second series.
MAX_UNITARY_DIMENSION = 128


@jit_entry_point
def _evolve_rows(
    operator: FlipOperator,
    expansion_terms: ChebyshevSeries,
    real: Floats,
    imag: Floats,
    sign: float,
    length: int,
    n_rows: int,
    stop: StopFlag,
) -> tuple[Floats, Floats]:
    """Apply the Chebyshev series `expansion_terms` of `operator` to each row of `real + 1j * sign * imag`.

    That matrix is flattened, with `n_rows` rows of `length` amplitudes.

    Return the real and imaginary parts of the result.
    """
    width, n_vectors = 2 * len(operator.diagonal), length // LANES
    rows, even, odd = allocate_zeros(width).reshape(1, width), allocate_zeros(width), allocate_zeros(width)
    row, new_real, new_imag = rows[0], allocate_zeros(len(real)), allocate_zeros(len(real))
    for k in range(n_rows):
        for j in range(n_vectors):
            store_vector(
                row, j, make_complex(load_real(real, k * n_vectors + j), sign * load_real(imag, k * n_vectors + j))
            )
        for j in range(0 if n_vectors else length):
            row[j], row[LANES + j] = real[k * length + j], sign * imag[k * length + j]
        apply_series(operator, expansion_terms, rows, even, odd, stop)
        for j in range(n_vectors):
            store_vector(new_real, k * n_vectors + j, get_real(load_complex(row, j)))
            store_vector(new_imag, k * n_vectors + j, get_imag(load_complex(row, j)))
        for j in range(0 if n_vectors else length):
            new_real[k * length + j], new_imag[k * length + j] = row[j], row[LANES + j]
    return new_real, new_imag


@jit_entry_point
def _build_unitary(
    operator: FlipOperator, expansion_terms: ChebyshevSeries, size: int, n_squarings: int, stop: StopFlag
) -> Floats:
    """Return the (size, size) unitary of the Chebyshev series `expansion_terms`, squared `n_squarings` times.

    Its real and imaginary parts are side by side. `stop` is the cancellation flag.
    """
    real, imag, unitary = allocate_zeros(size * size), allocate_zeros(size * size), np.empty((size, 2 * size))
    for k in range(size):
        real[k * size + k] = 1.0
    real, imag = _evolve_rows(operator, expansion_terms, real, imag, 1.0, size, np.int64(size), stop)
    real, imag = transpose_flat_matrix(real, size), transpose_flat_matrix(imag, size)
    for k in range(size):
        for j in range(size):
            unitary[k, j], unitary[k, size + j] = real[k * size + j], imag[k * size + j]
    for _ in range(n_squarings):
        if stop[0]:
            break
        for k in range(size):
            for j in range(size):
                real[k * size + j], imag[k * size + j] = unitary[k, j], -unitary[k, size + j]
        np.dot(unitary.copy(), build_complex_block(real, imag, size), unitary)
    return unitary


@jit_entry_point
def evolve_under_hamiltonian(
    state: Floats,
    size: int,
    operator: FlipOperator,
    bounds: SpectralBounds,
    time: float,
    max_phase: float,
    stop: StopFlag,
) -> Floats:
    """Return the flattened (size, size) density matrix `state` after `time` under the Hamiltonian `operator`.

    `bounds` encloses the Hamiltonian's spectrum, and `stop` is the cancellation flag. If energy times time is above
    `max_phase`, the unitary of a shorter time is squared, which is cheaper than a longer Chebyshev series.
    """
    n_squarings = np.int64(0)
    while bounds.radius * abs(time) > max_phase:
        time, n_squarings = time / 2, n_squarings + 1
    expansion_terms = expand_propagator(bounds, time)
    if n_squarings or size <= MAX_UNITARY_DIMENSION:
        return conjugate_by_unitary(_build_unitary(operator, expansion_terms, size, n_squarings, stop), state)
    # Each row evolves as a state vector, in the L1 cache: first the rows of conj(rho), then those of the adjoint.
    real, imag = _evolve_rows(
        operator, expansion_terms, state, transpose_flat_matrix(state, size), 1.0, size, size, stop
    )
    real, imag = _evolve_rows(
        operator,
        expansion_terms,
        transpose_flat_matrix(real, size),
        transpose_flat_matrix(imag, size),
        -1.0,
        size,
        size,
        stop,
    )
    for k in range(len(imag)):
        imag[k] = -imag[k]
    return imag


@jit_entry_point
def evolve_under_lindbladian(
    state: Floats, size: int, operator: FlipOperator, bounds: SpectralBounds, time: float, stop: StopFlag
) -> Floats:
    """Return the flattened (size, size) density matrix `state` after `time` under the Lindbladian `operator`.

    `bounds` holds the Lindbladian's spectral bounds, and `stop` is the cancellation flag.
    """
    expansion_terms = expand_propagator(bounds, time)
    return _evolve_rows(
        operator, expansion_terms, state, transpose_flat_matrix(state, size), -1.0, size * size, np.int64(1), stop
    )[0]
