"""Small dense linear algebra on LANES rows at once, real or complex.

Every tensor is stored in one `arena` of vectors, and is identified by its offset. On matrices this small, LAPACK spends
most of its time outside arithmetic, whereas here all lanes run the same instructions.
"""

from typing import Any

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from ketlearn.arrays import Integers
from ketlearn.runtime.jit import jit_internal
from ketlearn.runtime.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    conj,
    copysign,
    get_real,
    is_any_above,
    load_element,
    make_zero_vector,
    reciprocal,
    select_above,
    sqrt,
    store_element,
)

Arena = NDArray[Any]

# Keeps a division finite in a lane whose matrix is already reduced. Its square does not underflow.
_TINY = 1e-100
_MACHINE_EPSILON = 2.0**-52
_MAX_SHIFT_COUNT = 40
# Added to a Gram matrix's diagonal, relative to it, so that a singular one has a Cholesky factor.
_JITTER = 1e-14


@jit_internal
def _read_table(tables: Integers, index: int) -> int:
    """Return `tables[index]`, without Numba's check for a negative index."""
    return tables[uint64(index)]


@jit_internal
def _multiply_tile(
    arena: Arena,
    left_offsets: Any,
    right_offsets: Any,
    out_offsets: Any,
    column_offsets: Any,
    tables: Integers,
    terms_start: int,
    term_count: int,
) -> None:
    """Write a tile of four rows by two columns of a matrix product into `arena`, accumulating it in registers.

    `left_offsets` and `out_offsets` locate the four rows in the left operand and in the result. `right_offsets` and
    `column_offsets` locate the two columns in the right operand and within a result row. From `terms_start`, `tables`
    holds the offsets of each of the `term_count` summed terms in both operands.
    """
    p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = make_zero_vector(arena)
    for term in range(terms_start, terms_start + 2 * term_count, 2):
        left_term, right_term = _read_table(tables, term), _read_table(tables, term + 1)
        p, q = load_element(arena, right_offsets[0] + right_term), load_element(arena, right_offsets[1] + right_term)
        value = load_element(arena, left_offsets[0] + left_term)
        p0, q0 = p0 + value * p, q0 + value * q
        value = load_element(arena, left_offsets[1] + left_term)
        p1, q1 = p1 + value * p, q1 + value * q
        value = load_element(arena, left_offsets[2] + left_term)
        p2, q2 = p2 + value * p, q2 + value * q
        value = load_element(arena, left_offsets[3] + left_term)
        p3, q3 = p3 + value * p, q3 + value * q
    store_element(arena, out_offsets[0] + column_offsets[0], p0)
    store_element(arena, out_offsets[0] + column_offsets[1], q0)
    store_element(arena, out_offsets[1] + column_offsets[0], p1)
    store_element(arena, out_offsets[1] + column_offsets[1], q1)
    store_element(arena, out_offsets[2] + column_offsets[0], p2)
    store_element(arena, out_offsets[2] + column_offsets[1], q2)
    store_element(arena, out_offsets[3] + column_offsets[0], p3)
    store_element(arena, out_offsets[3] + column_offsets[1], q3)


@jit_internal
def _read_four_offsets(tables: Integers, index: int, last_index: int, base_offset: int) -> tuple[int, int, int, int]:
    """Return `base_offset` plus each of the table entries at `index`, `index + 2`, `index + 4` and `index + 6`.

    Indices are clamped to `last_index`, so a partial tile needs no separate code.
    """
    return (
        base_offset + _read_table(tables, index),
        base_offset + _read_table(tables, min(index + 2, last_index)),
        base_offset + _read_table(tables, min(index + 4, last_index)),
        base_offset + _read_table(tables, min(index + 6, last_index)),
    )


@jit_internal
def contract_tensors(arena: Arena, a: int, b: int, out: int, tables: Integers, table_start: int) -> None:
    """Write out[batch, row, column] = sum over terms of a[batch, row, term] * b[batch, term, column].

    `a`, `b` and `out` are offsets in `arena`. From `table_start`, `tables` holds the numbers of batches, rows, columns
    and terms, and then each index's offset in the tensors that have it. So no leg order needs a transposition.
    """
    n_batches, n_rows = _read_table(tables, table_start), _read_table(tables, table_start + 1)
    n_columns, n_terms = _read_table(tables, table_start + 2), _read_table(tables, table_start + 3)
    rows_start = table_start + 4 + 3 * n_batches
    columns_start = rows_start + 2 * n_rows
    terms_start = columns_start + 2 * n_columns
    for batch in range(table_start + 4, rows_start, 3):
        left, right, result = (
            a + _read_table(tables, batch),
            b + _read_table(tables, batch + 1),
            out + _read_table(tables, batch + 2),
        )
        if n_rows > 2 and n_columns > 1:
            for row in range(rows_start, columns_start, 8):
                left_offsets, out_offsets = (
                    _read_four_offsets(tables, row, columns_start - 2, left),
                    _read_four_offsets(tables, row + 1, columns_start - 1, result),
                )
                for column in range(columns_start, terms_start, 4):
                    next_column = min(column + 2, terms_start - 2)
                    right_offsets = right + _read_table(tables, column), right + _read_table(tables, next_column)
                    column_offsets = _read_table(tables, column + 1), _read_table(tables, next_column + 1)
                    _multiply_tile(
                        arena, left_offsets, right_offsets, out_offsets, column_offsets, tables, terms_start, n_terms
                    )
            continue
        for row in range(rows_start, columns_start, 2):
            for column in range(columns_start, terms_start, 2):
                left_offset, right_offset, total = (
                    left + _read_table(tables, row),
                    right + _read_table(tables, column),
                    make_zero_vector(arena),
                )
                for term in range(terms_start, terms_start + 2 * n_terms, 2):
                    total += load_element(arena, left_offset + _read_table(tables, term)) * load_element(
                        arena, right_offset + _read_table(tables, term + 1)
                    )
                store_element(arena, result + _read_table(tables, row + 1) + _read_table(tables, column + 1), total)


@jit_internal
def _compute_squared_modulus(value: Vector) -> Vector:
    """Return |value|^2 in each lane, as a real vector."""
    return get_real(value * conj(value))


@jit_internal
def compute_cholesky_factor(arena: Arena, gram: int, out: int, n: int) -> None:
    """Write at `out` the lower triangular L with L L^dagger = the (n, n) matrix at `gram`, which may be singular."""
    for i in range(n):
        for j in range(i + 1):
            residual = load_element(arena, gram + i * n + j)
            for k in range(j):
                residual -= load_element(arena, out + i * n + k) * conj(load_element(arena, out + j * n + k))
            if j < i:
                store_element(
                    arena, out + i * n + j, residual * reciprocal(get_real(load_element(arena, out + j * n + j)))
                )
                store_element(arena, out + j * n + i, 0.0)
            else:
                min_pivot = _JITTER * get_real(load_element(arena, gram + i * n + i)) + _TINY
                store_element(
                    arena,
                    out + i * n + i,
                    sqrt(min_pivot + select_above(get_real(residual), min_pivot, get_real(residual), min_pivot)),
                )


@jit_internal
def _apply_reflection(arena: Arena, normal: int, vector: int, start: int, n: int) -> None:
    """Subtract normal (normal^dagger vector) from `vector`, on entries `start` to `n`. Both are offsets in `arena`."""
    overlap = make_zero_vector(arena)
    for i in range(start, n):
        overlap += conj(load_element(arena, normal + i)) * load_element(arena, vector + i)
    for i in range(start, n):
        store_element(arena, vector + i, load_element(arena, vector + i) - overlap * load_element(arena, normal + i))


@jit_internal
def _tridiagonalize_matrix(arena: Arena, matrix: int, phases: int, scratch: int, bands: Arena, n: int) -> None:
    """Reduce the (n, n) Hermitian matrix at offset `matrix` to tridiagonal form by Householder reflections.

    Only the upper triangle is read. Row k of the matrix is overwritten by the normal of reflection k. The phases that
    make the off-diagonal real are written at `phases`, and the diagonal and off-diagonal to the first two rows of
    `bands`. `scratch` is the offset of `n` temporary vectors.
    """
    store_element(arena, phases, 1.0)
    for k in range(n - 1):
        normal, start = matrix + k * n, k + 1
        store_element(bands, k, get_real(load_element(arena, normal + k)))
        store_element(arena, normal + start, load_element(arena, normal + start) + _TINY)
        total = broadcast_scalar(0.0)
        for i in range(start, n):
            total += _compute_squared_modulus(load_element(arena, normal + i))
        head = conj(load_element(arena, normal + start))
        length, head_modulus = sqrt(total), sqrt(_compute_squared_modulus(head))
        phase, scale = head * reciprocal(head_modulus), reciprocal(sqrt(length * (length + head_modulus)))
        for i in range(start, n):
            store_element(arena, normal + i, conj(load_element(arena, normal + i)) * scale)
            store_element(arena, scratch + i, 0.0)
        store_element(arena, normal + start, phase * ((head_modulus + length) * scale))
        store_element(bands, n + k, length)
        store_element(arena, phases + start, -1.0 * phase * load_element(arena, phases + k))

        projection = broadcast_scalar(0.0)
        for i in range(start, n):
            component = load_element(arena, normal + i)
            image = load_element(arena, scratch + i) + get_real(load_element(arena, matrix + i * n + i)) * component
            for j in range(i + 1, n):
                entry = load_element(arena, matrix + i * n + j)
                image += entry * load_element(arena, normal + j)
                store_element(arena, scratch + j, load_element(arena, scratch + j) + conj(entry) * component)
            store_element(arena, scratch + i, image)
            projection += get_real(conj(component) * image)
        for i in range(start, n):
            store_element(
                arena,
                scratch + i,
                load_element(arena, scratch + i) - (0.5 * projection) * load_element(arena, normal + i),
            )
        for i in range(start, n):
            component, image = load_element(arena, normal + i), load_element(arena, scratch + i)
            for j in range(i, n):
                change = component * conj(load_element(arena, scratch + j)) + image * conj(
                    load_element(arena, normal + j)
                )
                store_element(arena, matrix + i * n + j, load_element(arena, matrix + i * n + j) - change)
    store_element(bands, n - 1, get_real(load_element(arena, matrix + n * n - 1)))


@jit_internal
def _apply_ql_step(bands: Arena, start: int, shift: Vector, n: int) -> None:
    """Apply one QL step with `shift` to rows `start` to `n` of the tridiagonal matrix in `bands`, and its eigenvectors.

    The shift is explicit, so the step is valid in a lane whose off-diagonal has a zero.
    """
    pivot, cosine, sine = load_element(bands, n - 1) - shift, broadcast_scalar(1.0), broadcast_scalar(0.0)
    for i in range(n - 2, start - 1, -1):
        pivot += copysign(broadcast_scalar(_TINY), pivot)
        off_diagonal, diagonal = load_element(bands, n + i), load_element(bands, i) - shift
        rotated_off_diagonal, rotated_pivot = cosine * off_diagonal, cosine * pivot
        length = sqrt(pivot * pivot + off_diagonal * off_diagonal)
        store_element(bands, n + i + 1, sine * length)
        inverse = reciprocal(length)
        cosine, sine = pivot * inverse, off_diagonal * inverse
        pivot = cosine * diagonal - sine * rotated_off_diagonal
        store_element(bands, i + 1, rotated_pivot + sine * (cosine * rotated_off_diagonal + sine * diagonal) + shift)
        for k in range((i + 2) * n, (i + 3) * n):
            upper, lower = load_element(bands, k), load_element(bands, k + n)
            store_element(bands, k, cosine * upper - sine * lower)
            store_element(bands, k + n, sine * upper + cosine * lower)
    store_element(bands, n + start, sine * pivot)
    store_element(bands, start, cosine * pivot + shift)


@jit_internal
def _diagonalize_bands(bands: Arena, n: int) -> None:
    """Diagonalize the (n, n) tridiagonal matrix in the first two rows of `bands`, in place.

    Row 0 receives the eigenvalues, and rows 2 to n + 1 the eigenvectors.
    """
    trace = broadcast_scalar(0.0)
    for i in range(n):
        trace += load_element(bands, i)
        for j in range(n):
            store_element(bands, (i + 2) * n + j, 1.0 if i == j else 0.0)
    negligible = (_MACHINE_EPSILON * trace) * (_MACHINE_EPSILON * trace) + _TINY
    for start in range(n - 1):
        for _ in range(_MAX_SHIFT_COUNT):
            square = _compute_squared_modulus(load_element(bands, n + start))
            if not is_any_above(square, negligible):
                break
            gap = 0.5 * (load_element(bands, start + 1) - load_element(bands, start))
            wilkinson = square * reciprocal(gap + copysign(sqrt(gap * gap + square) + _TINY, gap))
            _apply_ql_step(bands, start, load_element(bands, start) - wilkinson, n)


def count_eigenvector_workspace(n: int, count: int) -> tuple[int, int]:
    """Return the numbers of vectors that `compute_leading_eigenvectors` needs at `out` and in `bands`, for `count`
    eigenvectors of an (n, n) matrix.
    """
    return (count + n + 2) * n, (n + 2) * n


@jit_internal
def compute_leading_eigenvectors(arena: Arena, source: int, out: int, n: int, count: int, bands: Arena) -> None:
    """Write at `out` the `count` leading eigenvectors of the positive semi-definite (n, n) matrix at `source`.

    They are stored as rows, in order of decreasing eigenvalue. `bands` is workspace.
    """
    matrix = out + count * n
    phases, scratch = matrix + n * n, matrix + (n + 1) * n
    for i in range(n):
        for j in range(i, n):
            store_element(arena, matrix + i * n + j, load_element(arena, source + i * n + j))
    _tridiagonalize_matrix(arena, matrix, phases, scratch, bands, n)
    _diagonalize_bands(bands, n)
    for row in range(count):
        for lane in range(LANES):
            best = 0
            for i in range(1, n):
                best = i if bands[uint64(LANES * i + lane)] > bands[uint64(LANES * best + lane)] else best
            bands[uint64(LANES * best + lane)] = -np.inf
            for i in range(n):
                bands[uint64(LANES * (n + i) + lane)] = bands[uint64(LANES * ((best + 2) * n + i) + lane)]
        for i in range(n):
            store_element(arena, out + row * n + i, load_element(arena, phases + i) * load_element(bands, n + i))
        for k in range(n - 2, -1, -1):
            _apply_reflection(arena, matrix + k * n, out + row * n, k + 1, n)
