"""The exchange operator between irreps of U(d), within one total weight, and Lanczos steps on it."""

import math

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point

CSRArrays = tuple[Integers, Integers, Floats]
"""Row starts, columns and values."""


@jit_entry_point
def build_exchange_matrix(
    members: Integers, generators: CSRArrays, d: int, steps: Integers, starts: Integers, ranks: Integers, capacity: int
) -> tuple[Integers, NDArray[np.uint32], Floats]:
    """Return the CSR arrays (row offsets, columns, values) of the sum over i < j, a and b of E_ab^i E_ba^j.

    If there are more than `capacity` entries, only the row offsets are valid. Basis vectors of all the irreps are
    numbered together, and members[r] lists those of product state r. Row (v d + a) d + b of `generators` is E_ab on
    vector v. A product state's index is starts[sum of steps[v]] + sum of ranks[v].
    """
    row_offsets, targets, factors = generators
    output_offsets, columns, values = (
        np.zeros(len(members) + 1, np.int64),
        np.empty(capacity, np.uint32),
        np.empty(capacity),
    )
    count = 0
    for row in range(len(members)):
        prefix = rank = 0
        for vector in members[row]:
            prefix, rank = prefix + steps[vector], rank + ranks[vector]
        diagonal = 0.0
        for i in range(members.shape[1]):
            for j in range(i):
                u, v = members[row, i], members[row, j]
                for pair in range(d * d):
                    left, right = u * d * d + pair, (v * d + pair % d) * d + pair // d
                    for p in range(row_offsets[left], row_offsets[left + 1]):
                        for q in range(row_offsets[right], row_offsets[right + 1]):
                            x, y = targets[p], targets[q]
                            if x == u:
                                diagonal += factors[p] * factors[q]
                                continue
                            if count < capacity:
                                start = starts[prefix + steps[x] + steps[y] - steps[u] - steps[v]]
                                columns[count] = start + rank + ranks[x] + ranks[y] - ranks[u] - ranks[v]
                                values[count] = factors[p] * factors[q]
                            count += 1
        if count < capacity:
            columns[count], values[count] = row, diagonal
        count += 1
        output_offsets[row + 1] = count
    return output_offsets, columns, values


@jit_entry_point
def run_lanczos_steps(
    matrix: tuple[Integers, NDArray[np.uint32], Floats], vectors: Floats, coefficients: Floats, n_completed: int
) -> int:
    """Run Lanczos steps on the CSR `matrix`, filling the rows (alpha, beta) of `coefficients` from `n_completed` on.

    Return the number of filled rows, which is less than all if the Krylov space is exhausted. Step k reads vectors[k %
    2], and overwrites the other row, which holds the previous vector.
    """
    row_offsets, columns, values = matrix
    for step in range(n_completed, len(coefficients)):
        current, other = vectors[step % 2], vectors[1 - step % 2]
        beta = coefficients[step - 1, 1] if step else 0.0
        alpha = squared_norm = 0.0
        for row in range(len(current)):
            total = -beta * other[row]
            for k in range(np.uint64(row_offsets[row]), np.uint64(row_offsets[row + 1])):
                total += values[k] * current[columns[k]]
            other[row] = total
            alpha += total * current[row]
        for row in range(len(current)):
            other[row] -= alpha * current[row]
            squared_norm += other[row] ** 2
        coefficients[step, 0], coefficients[step, 1] = alpha, math.sqrt(squared_norm)
        if squared_norm < 1e-18:
            return step + 1
        for row in range(len(current)):
            other[row] /= coefficients[step, 1]
    return len(coefficients)
