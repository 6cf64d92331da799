"""A real matrix product state as a distribution over bit strings: p(x) = psi(x)^2.

tensors[j, a, x, b] is site j, and bonds[j] counts the values of a that it uses. The last axis is padded with
zeros to whole vectors, so a step along the chain is a few fused multiply-adds for each string. Between calls
the state is right-canonical, with norm 1. Bits are (sites, strings).
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import draw_uniform
from ketlearn.runtime.simd import LANES, Vector, broadcast_scalar, load_real, store_vector
from ketlearn.runtime.threads import StopFlag

Bits = NDArray[np.uint8]
Bonds = Integers

# A relative Schmidt weight below this is rounding error in the reduced density matrix.
_MIN_SCHMIDT_WEIGHT = 1e-14
# Keeps a string of amplitude 0 from giving an infinite gradient.
_PROBABILITY_FLOOR = 1e-24
_RESCALE_EVERY = 8
# Far below any mass that sampling can reach. Zeroing smaller ones avoids slow subnormal numbers.
_NEGLIGIBLE_MASS = 1e-200
# One chunk of strings is sampled together.
_VECTORS_PER_CHUNK = 8
_CHUNK = _VECTORS_PER_CHUNK * LANES


@intrinsic
def _sum_lanes(typing: Any, value: Any) -> Any:
    """Return the sum of the lanes of the SIMD vector `value`."""

    def emit_reduction(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        function_type = ir.FunctionType(ir.DoubleType(), [ir.DoubleType(), args[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, function_type, f"llvm.vector.reduce.fadd.v{LANES}f64")
        return builder.call(reduce, [ir.DoubleType()(-0.0), args[0]], fastmath=("reassoc",))

    return types.float64(value), emit_reduction


@jit_internal
def _combine_vectors(rows: Floats, row: int, count: int, matrix: Floats, start: int, stride: int) -> Vector:
    """Return the sum over a < `count` of rows[row, a] times the SIMD vector `start + a * stride` of `matrix`."""
    total = broadcast_scalar(0.0)
    for a in range(count):
        total += load_real(matrix, start + a * stride) * rows[np.uint64(row), np.uint64(a)]
    return total


@jit_internal
def _contract_site(before: Floats, bond_dimension: int, site: Floats, bits: Bits, after: Floats) -> None:
    """Contract the matrix-product-state tensor `site` into each bit string s: after[s] = before[s] @ site[:, bits[s],
    :]. `bond_dimension` is the tensor's left bond dimension.
    """
    n_vectors = after.shape[1] // LANES
    for k in range(n_vectors):
        for s in range(len(bits)):
            store_vector(
                after,
                s * n_vectors + k,
                _combine_vectors(before, s, bond_dimension, site, bits[s] * n_vectors + k, 2 * n_vectors),
            )


@jit_internal
def _normalize_row(rows: Floats, row: int) -> float:
    """Scale rows[row] to norm 1 in place, and return its previous squared norm."""
    n_vectors = rows.shape[1] // LANES
    squares = broadcast_scalar(0.0)
    for k in range(row * n_vectors, (row + 1) * n_vectors):
        squares += load_real(rows, k) * load_real(rows, k)
    square = _sum_lanes(squares)
    for k in range(row * n_vectors, (row + 1) * n_vectors):
        store_vector(rows, k, load_real(rows, k) * (1 / math.sqrt(square) if square else 0.0))
    return square


@jit_internal
def _transpose_site(site: Floats, out: Floats) -> None:
    """Write the matrix-product-state tensor `site` to `out` with its left and right bond axes exchanged."""
    for a in range(len(site)):
        for b in range(len(site)):
            out[b, 0, a], out[b, 1, a] = site[a, 0, b], site[a, 1, b]


@jit_internal
def _apply_gradient_step(
    pair: Floats,
    data_term: Floats,
    bond_dimension: int,
    left: Floats,
    right: Floats,
    bits: Bits,
    weights: Floats,
    step: float,
) -> None:
    """Apply one clipped gradient step of the weighted negative log-likelihood to two merged matrix-product-state
    tensors, `pair`, in place.

    Row 2 a + x of `pair` holds (y, b). `left` and `right` are each string's contractions on either side, and `bits` its
    two bits. The gradient is 2 (pair - data_term), where `data_term` is workspace.
    """
    n_vectors = left.shape[1] // LANES
    size = 4 * n_vectors * bond_dimension
    for k in range(size):
        store_vector(data_term, k, broadcast_scalar(0.0))
    for s in range(len(weights)):
        start = (2 * bits[0, s] + bits[1, s]) * n_vectors
        products = broadcast_scalar(0.0)
        for k in range(n_vectors):
            products += _combine_vectors(left, s, bond_dimension, pair, start + k, 4 * n_vectors) * load_real(
                right, s * n_vectors + k
            )
        amplitude = _sum_lanes(products)
        factor = weights[s] * amplitude / (amplitude * amplitude + _PROBABILITY_FLOOR)
        for k in range(n_vectors):
            scaled = load_real(right, s * n_vectors + k) * factor
            for a in range(bond_dimension):
                offset = start + k + 4 * n_vectors * a
                store_vector(
                    data_term, offset, load_real(data_term, offset) + scaled * left[np.uint64(s), np.uint64(a)]
                )
    squares = broadcast_scalar(0.0)
    for k in range(size):
        squares += (load_real(pair, k) - load_real(data_term, k)) * (load_real(pair, k) - load_real(data_term, k))
    rate = 2 * step / max(1.0, 2 * math.sqrt(_sum_lanes(squares)))
    for k in range(size):
        store_vector(pair, k, load_real(pair, k) * (1 - rate) + load_real(data_term, k) * rate)


@jit_internal
def _compute_reduced_density(pair: Floats, density: Floats) -> None:
    """Write pair @ pair.T, the reduced density matrix of the left one of the two matrix-product-state tensors merged in
    `pair`, to `density`.
    """
    n_vectors = pair.shape[1] // LANES
    for i in range(len(density)):
        for j in range(i + 1):
            products = broadcast_scalar(0.0)
            for k in range(n_vectors):
                products += load_real(pair, i * n_vectors + k) * load_real(pair, j * n_vectors + k)
            density[i, j] = density[j, i] = _sum_lanes(products)


@jit_internal
def _split_pair(
    pair: Floats, spectrum: Floats, vectors: Floats, max_bond: int, left_site: Floats, right_site: Floats
) -> int:
    """Split `pair`, two merged matrix-product-state tensors, into `left_site` and `right_site`, and return the
    dimension of the bond between them.

    It retains at most `max_bond` leading eigenvectors (`vectors`, with the ascending `spectrum`) of the reduced density
    matrix, and leaves `right_site` with norm 1.
    """
    n_rows, n_vectors = len(spectrum), pair.shape[1] // LANES
    n_retained, weight = 0, 0.0
    while (
        n_retained < min(max_bond, n_rows)
        and spectrum[n_rows - 1 - n_retained] > _MIN_SCHMIDT_WEIGHT * spectrum[n_rows - 1]
    ):
        weight += spectrum[n_rows - 1 - n_retained]
        n_retained += 1
    for k in range(left_site.size // LANES):
        store_vector(left_site, k, broadcast_scalar(0.0))
        store_vector(right_site, k, broadcast_scalar(0.0))
    for c in range(n_retained):
        for i in range(n_rows):
            left_site[i >> 1, i & 1, c] = vectors[n_rows - 1 - c, i]
        for k in range(n_vectors):
            store_vector(
                right_site,
                c * n_vectors + k,
                _combine_vectors(vectors, n_rows - 1 - c, n_rows, pair, k, n_vectors) * weight**-0.5,
            )
    return n_retained


@jit_entry_point
def run_training_pass(
    tensors: Floats,
    bonds: Bonds,
    bits: Bits,
    weights: Floats,
    max_bond: int,
    step: float,
    contractions: Floats,
    pass_index: int,
    stop: StopFlag,
) -> None:
    """Train each pair of adjacent matrix-product-state `tensors` from left to right in place, then reverse the chain,
    which leaves it right-canonical.

    `contractions`, of shape (sites + 1, strings, width), holds each string's contraction up to each bond. The pass with
    `pass_index` 0 fills it, and each pass leaves what the next needs. With `step` 0, the pass only canonicalises.
    """
    n_sites, width = len(tensors), tensors.shape[3]
    n_vectors = 2 * width // LANES
    transposed = np.empty((width, 2, width))
    pair, data_term = np.empty((2 * width, 2 * width)), np.empty((2 * width, 2 * width))
    origin, direction = (n_sites, -1) if pass_index & 1 else (0, 1)
    for s in range(0 if pass_index else len(weights)):
        for a in range(width):
            contractions[0, s, a] = contractions[n_sites, s, a] = a == 0
    for j in range(0 if pass_index else n_sites - 1, 1, -1):
        if stop[0]:
            return
        _transpose_site(tensors[j], transposed)
        _contract_site(contractions[j + 1], bonds[j + 1], transposed, bits[j], contractions[j])
        for s in range(0 if j % _RESCALE_EVERY else len(weights)):
            _normalize_row(contractions[j], s)

    for j in range(n_sites - 1):
        if stop[0]:
            return
        rows = tensors[j].reshape(2 * width, width)
        for i in range(2 * bonds[j]):
            for k in range(n_vectors):
                store_vector(
                    pair, i * n_vectors + k, _combine_vectors(rows, i, bonds[j + 1], tensors[j + 1], k, n_vectors)
                )
        left, following = contractions[origin + direction * j], contractions[origin + direction * (j + 1)]
        _apply_gradient_step(
            pair, data_term, bonds[j], left, contractions[origin + direction * (j + 2)], bits[j : j + 2], weights, step
        )
        density = np.empty((2 * bonds[j], 2 * bonds[j]))
        _compute_reduced_density(pair, density)
        spectrum, vectors = np.linalg.eigh(density)
        bonds[j + 1] = _split_pair(pair, spectrum, vectors.T, max_bond, tensors[j], tensors[j + 1])
        _contract_site(left, bonds[j], tensors[j], bits[j], following)
        for s in range(0 if j % _RESCALE_EVERY else len(weights)):
            _normalize_row(following, s)

    for j in range((n_sites + 1) // 2):
        _transpose_site(tensors[j], transposed)
        _transpose_site(tensors[n_sites - 1 - j], tensors[j])
        for k in range(transposed.size // LANES):
            store_vector(tensors[n_sites - 1 - j], k, load_real(transposed, k))
        bonds[j], bonds[n_sites - j] = bonds[n_sites - j], bonds[j]


@jit_entry_point
def compute_log_probabilities(tensors: Floats, bonds: Bonds, bits: Bits) -> Floats:
    """Return log psi(x)^2 for each bit string x, where psi is the matrix product state `tensors` with the bond
    dimensions `bonds`. `bits` has shape (n_bits, n_strings).
    """
    n_strings, width = bits.shape[1], tensors.shape[3]
    rows, following, logs = np.zeros((n_strings, width)), np.zeros((n_strings, width)), np.zeros(n_strings)
    for s in range(n_strings):
        rows[s, 0] = 1.0
    for j in range(len(tensors)):
        _contract_site(rows, bonds[j], tensors[j], bits[j], following)
        rows, following = following, rows
        for s in range(0 if (len(tensors) - 1 - j) % _RESCALE_EVERY else n_strings):
            logs[s] += np.log(_normalize_row(rows, s))
    return logs


@jit_internal
def _add_scaled(target: Floats, source: Floats, factor: float) -> None:
    """Add `source * factor` to `target` in place."""
    for k in range(len(target)):
        target[k] += source[k] * factor


@jit_entry_point
def fill_cardinality_environments(tensors: Floats, bonds: Bonds, out: Floats) -> float:
    """Fill out[j, :, :, r], zero on entry, with the sum of v v^T over the bit-string suffixes from site j that have r
    ones, where v is the suffix's contraction with the matrix-product-state `tensors`.

    Each site is scaled separately. Return the log of the state's weight on strings with out.shape[3] - 1 ones.
    """
    n_sites, cardinality = len(tensors), out.shape[3] - 1
    partial_product = np.empty(cardinality + 1)
    out[n_sites, 0, 0, 0] = 1.0
    log_weight, largest = 0.0, 1.0
    for j in range(n_sites - 1, -1, -1):
        low, end = max(0, cardinality - j), min(cardinality, n_sites - j) + 1
        for x in range(2):
            start = max(low, x)
            part = partial_product[start:end]
            for a in range(bonds[j]):
                for c in range(bonds[j + 1]):
                    part.fill(0.0)
                    for b in range(bonds[j + 1]):
                        _add_scaled(part, out[j + 1, b, c, start - x :], tensors[j, a, x, b] / largest)
                    for d in range(bonds[j]):
                        _add_scaled(out[j, a, d, start:end], part, tensors[j, d, x, c])
        log_weight, largest = log_weight + np.log(largest), 0.0
        for r in range(low, end):
            trace = 0.0
            for a in range(bonds[j]):
                trace += out[j, a, a, r]
            largest = max(largest, trace)
            for a in range(bonds[j] if trace < _NEGLIGIBLE_MASS else 0):
                for d in range(bonds[j]):
                    out[j, a, d, r] = 0.0
    return log_weight + np.log(largest)


@jit_internal
def _extend_prefixes(rows: Floats, site: Floats, n_left: int, n_right: int, branches: Floats, masses: Floats) -> None:
    """Contract the matrix-product-state tensor `site` into `rows`, the vectors of partly sampled bit strings, for both
    values of the next bit.

    The two results go to `branches`, and their squared norms, the bit's unnormalised probabilities, to `masses`.

    `n_left` and `n_right` are the site's bond dimensions. Strings are the innermost axis, two SIMD vectors at a time.
    """
    width = len(rows)
    for k in range(0, _VECTORS_PER_CHUNK, 2):
        zeros = zeros_next = ones = ones_next = broadcast_scalar(0.0)
        for b in range(n_right):
            zero = zero_next = one = one_next = broadcast_scalar(0.0)
            for a in range(n_left):
                row, row_next = (
                    load_real(rows, a * _VECTORS_PER_CHUNK + k),
                    load_real(rows, a * _VECTORS_PER_CHUNK + k + 1),
                )
                to_zero, to_one = site[np.uint64(a), 0, np.uint64(b)], site[np.uint64(a), 1, np.uint64(b)]
                zero, zero_next = zero + row * to_zero, zero_next + row_next * to_zero
                one, one_next = one + row * to_one, one_next + row_next * to_one
            store_vector(branches, b * _VECTORS_PER_CHUNK + k, zero)
            store_vector(branches, b * _VECTORS_PER_CHUNK + k + 1, zero_next)
            store_vector(branches, (width + b) * _VECTORS_PER_CHUNK + k, one)
            store_vector(branches, (width + b) * _VECTORS_PER_CHUNK + k + 1, one_next)
            zeros, zeros_next = zeros + zero * zero, zeros_next + zero_next * zero_next
            ones, ones_next = ones + one * one, ones_next + one_next * one_next
        store_vector(masses, k, zeros)
        store_vector(masses, k + 1, zeros_next)
        store_vector(masses, _VECTORS_PER_CHUNK + k, ones)
        store_vector(masses, _VECTORS_PER_CHUNK + k + 1, ones_next)


@jit_internal
def _compute_constrained_masses(
    branch: Floats, environment: Floats, n_right: int, remaining_ones: Bonds, x: int, masses: Floats
) -> None:
    """Write to `masses` the unnormalised probability that each partly sampled bit string continues with the bit `x`.

    Only completions with exactly `remaining_ones` more ones, including `x`, count. `branch` holds each string's
    matrix-product-state contraction after `x`, of length `n_right`. `environment` is the entry of
    `fill_cardinality_environments` for the remaining sites.
    """
    masses.fill(0.0)
    for a in range(n_right):
        for b in range(a + 1):
            counts, left, right, factor = environment[a, b], branch[a], branch[b], 1.0 + (a != b)
            for s in range(_CHUNK):
                masses[s] += factor * left[s] * right[s] * counts[np.uint64(max(remaining_ones[s] - x, 0))]
    for s in range(_CHUNK):
        masses[s] = max(masses[s], 0.0) if remaining_ones[s] >= x else 0.0


@jit_entry_point
def sample_strings(tensors: Floats, bonds: Bonds, environments: Floats, key: np.uint64, out: Integers) -> None:
    """Fill each row of `out` with an exact bit-string sample of the matrix product state `tensors`, using the random
    stream `key`.

    Samples have the cardinality of `environments`, from `fill_cardinality_environments`, or any cardinality if that
    array is empty.
    """
    n_sites, width = len(tensors), tensors.shape[3]
    rows, branches = np.empty((width, _CHUNK)), np.empty((2, width, _CHUNK))
    masses, scales, remaining_ones = np.empty((2, _CHUNK)), np.empty((2, _CHUNK)), np.empty(_CHUNK, np.int64)
    bits = np.empty((n_sites, _CHUNK), np.uint8)
    for start in range(0, len(out), _CHUNK):
        rows.fill(1.0)
        remaining_ones.fill(environments.shape[3] - 1)
        for j in range(n_sites):
            _extend_prefixes(rows, tensors[j], bonds[j], bonds[j + 1], branches, masses)
            for x in range(2 if len(environments) else 0):
                _compute_constrained_masses(
                    branches[x], environments[j + 1], bonds[j + 1], remaining_ones, x, masses[x]
                )
            for s in range(_CHUNK):
                zero, one = masses[0, s], masses[1, s]
                is_one = draw_uniform(key, start * n_sites + j * _CHUNK + s) * (zero + one) < one
                scale = 1 / math.sqrt(one if is_one else zero)
                scales[0, s], scales[1, s] = (0.0, scale) if is_one else (scale, 0.0)
                bits[j, s] = is_one
                remaining_ones[s] -= is_one
            for b in range(bonds[j + 1]):
                for k in range(_VECTORS_PER_CHUNK):
                    selected = load_real(branches, b * _VECTORS_PER_CHUNK + k) * load_real(scales, k)
                    selected += load_real(branches, (width + b) * _VECTORS_PER_CHUNK + k) * load_real(
                        scales, _VECTORS_PER_CHUNK + k
                    )
                    store_vector(rows, b * _VECTORS_PER_CHUNK + k, selected)
        for s in range(min(_CHUNK, len(out) - start)):
            for j in range(n_sites):
                out[np.uint64(start + s), j] = bits[j, s]
