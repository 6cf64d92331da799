"""The polynomial basis of the capacity analysis, and its orthonormalisation."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from numpy.polynomial.legendre import legvander
from scipy.linalg import solve_triangular

from ketlearn.arrays import Floats
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.blas import multiply_rows

Factor = tuple[int, int, int]
"""(column, delay, power)."""

_CHUNK_STEPS = 4096
_CHOLESKY_BLOCK_SIZE = 128
# A term is linearly dependent if less than this fraction of its squared norm is orthogonal to the earlier terms.
_DEPENDENCE_TOLERANCE = 1e-8


class Product(NamedTuple):
    """One basis term: a product of Legendre polynomials of past inputs and powers of past states."""

    inputs: tuple[Factor, ...]
    states: tuple[Factor, ...]

    @property
    def degree(self) -> int:
        """The degree in the inputs."""
        return sum(power for _, _, power in self.inputs)

    @property
    def delay(self) -> int:
        """The delay of the oldest input."""
        return max((delay for _, delay, _ in self.inputs), default=0)


def iter_monomials(degree: int, n_columns: int, delays: range) -> Iterator[tuple[Factor, ...]]:
    """Yield the factors of each monomial of `degree` in `n_columns` columns at `delays`, shortest memory first."""
    if degree == 0:
        yield ()
        return
    variables = [(column, delay) for delay in delays for column in range(n_columns)]
    for last, oldest in enumerate(variables):
        for others in combinations_with_replacement(variables[: last + 1], degree - 1):
            yield tuple((*variable, power) for variable, power in Counter((*others, oldest)).items())


def iter_products(
    n_inputs: int, max_degree: int, max_delay: int, rank: int, state_degree: int, state_delay: int
) -> Iterator[Product]:
    """Yield every product of past inputs and past states within the degree and delay limits.

    `max_degree` and `max_delay` limit the factors from `n_inputs` input columns, and `state_degree` and
    `state_delay` those from `rank` state columns. The order is by total degree, then by the number of state
    factors.
    """
    for total in range(1, max_degree + state_degree + 1):
        for n_states in range(max(0, total - max_degree), min(total, state_degree) + 1):
            for inputs in iter_monomials(total - n_states, n_inputs, range(max_delay + 1)):
                for states in iter_monomials(n_states, rank, range(1, state_delay + 1)):
                    yield Product(inputs, states)


def whiten_states(states: Floats, start: int, noise_floor: float) -> Floats:
    """Return independent linear combinations of the columns of `states`, centred and orthonormal from row `start` on.

    Combinations whose standard deviation is below `noise_floor` are dropped.
    """
    mean = states[start:].mean(axis=0)
    left, values, right = interruptible_linalg.svd(states[start:] - mean, full_matrices=False)
    floor = max(noise_floor, 1e-13 * np.abs(states).max()) * np.sqrt(len(left))
    rank = np.count_nonzero(values > max(floor, 1e-10 * values[0]))
    return np.vstack([(states[:start] - mean) @ right[:rank].T / values[:rank], left[:, :rank]])


def _evaluate_legendre(inputs: Floats, max_power: int) -> Floats:
    """Return the (power, column, step) Legendre polynomials of `inputs`, with each column's range mapped to [-1, 1]."""
    low, width = inputs.min(axis=0), np.ptp(inputs, axis=0)
    return np.ascontiguousarray(legvander(2 * (inputs - low) / np.where(width > 0, width, 1) - 1, max_power).T)


def _compute_orthonormal_coefficients(gram: Floats, cross: Floats) -> Floats:
    """Return the (terms, targets) coefficients on the terms after Gram-Schmidt orthonormalisation, in order.

    `gram` has the terms' inner products, of which only the upper triangle is read, and `cross` their inner products
    with the targets. It is a blocked Cholesky factorisation, in which a dependent term gets zero coefficients.
    """
    size = len(gram)
    norms = gram.diagonal().copy()
    factor = np.hstack([gram, cross])
    for start in range(0, size, _CHOLESKY_BLOCK_SIZE):
        block = slice(start, min(start + _CHOLESKY_BLOCK_SIZE, size))
        factor[block, start:] -= factor[:start, block].T @ factor[:start, start:]
        diagonal_block, independent = np.triu(factor[block, block]), []
        for k in range(len(diagonal_block)):
            row = diagonal_block[k, k:] - diagonal_block[:k, k] @ diagonal_block[:k, k:]
            is_new = row[0] > _DEPENDENCE_TOLERANCE * norms[start + k]
            diagonal_block[k, k:] = row / np.sqrt(row[0]) if is_new else 0
            if is_new:
                independent.append(k)
        trailing = factor[block, block.stop :]
        solved = (
            solve_triangular(diagonal_block[np.ix_(independent, independent)], trailing[independent], trans="T")
            if independent
            else 0
        )
        trailing[:] = 0
        trailing[independent] = solved
    return factor[:, size:]


def compute_expansion_coefficients(targets: Floats, inputs: Floats, states: Floats, terms: Sequence[Product]) -> Floats:
    """Return the (terms, target columns) coefficients of `targets` on the orthonormalised `terms`.

    The targets are the last steps of the inputs and states, which begin earlier by at least the longest delay.
    """
    legendre = _evaluate_legendre(inputs, max((power for term in terms for *_, power in term.inputs), default=0))
    state_rows = np.ascontiguousarray(states.T)
    warmup_steps, size = len(inputs) - len(targets), 1 + len(terms)
    gram, cross = np.zeros((size, size)), np.zeros((size, targets.shape[1]))
    buffer = np.ones((size, min(len(targets), _CHUNK_STEPS)))  # Row 0 stays the constant term.
    for chunk_start in range(0, len(targets), _CHUNK_STEPS):
        target_chunk = targets[chunk_start : chunk_start + _CHUNK_STEPS]
        rows = buffer[:, : len(target_chunk)]
        start = warmup_steps + chunk_start
        stop = start + len(target_chunk)
        for row, term in zip(rows[1:], terms, strict=True):
            factors = [legendre[power, column, start - delay : stop - delay] for column, delay, power in term.inputs]
            for column, delay, power in term.states:
                factors += [state_rows[column, start - delay : stop - delay]] * power
            np.multiply(factors[0], factors[1] if len(factors) > 1 else 1.0, out=row)
            for other in factors[2:]:
                row *= other
        multiply_rows(rows, None, gram, add=True)
        cross += rows @ target_chunk
    return _compute_orthonormal_coefficients(gram, cross)[1:]
