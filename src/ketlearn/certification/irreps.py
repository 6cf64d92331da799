"""Irreducible representations of U(d) in the Gelfand-Tsetlin basis.

A pattern is flat: first the diagram's d row lengths, then those of the letters below d - 1, and so on.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.special import jv

from ketlearn.arrays import Complexes, Floats, Integers


def compute_irrep_dimension(shape: Sequence[int]) -> int:
    """Return the dimension of the irreducible representation of U(len(shape)) whose Young diagram has the row lengths
    `shape`, by Weyl's formula.
    """
    pairs = [(i, j) for j in range(len(shape)) for i in range(j)]
    return math.prod(shape[i] - shape[j] + j - i for i, j in pairs) // math.prod(j - i for i, j in pairs)


def expand_counts(counts: Integers) -> tuple[Integers, Integers]:
    """List the pairs (i, k) with k below counts[i], as two arrays."""
    parent_indices = np.repeat(np.arange(len(counts)), counts)
    return parent_indices, np.arange(len(parent_indices)) - (counts.cumsum() - counts)[parent_indices]


def _encode_patterns(patterns: Integers) -> NDArray[np.bytes_]:
    """Encode each row of `patterns`, a flattened Gelfand-Tsetlin pattern, as a byte string that sorts in lexicographic
    order.
    """
    return np.ascontiguousarray(patterns, ">u2").view(f"S{2 * patterns.shape[1]}")[:, 0]


class Irrep(NamedTuple):
    """An irreducible representation of U(d): its Gelfand-Tsetlin basis, weights and generators."""

    patterns: NDArray[np.bytes_]
    """The encoded pattern of each basis vector, in ascending order."""
    weights: Integers
    """(vectors, d): how often each letter occurs."""
    generators: Any
    """Sparse; row (v d + a) d + b is row v of E_ab."""

    def rotate_basis_vector(self, tableau: Integers, logarithm: Complexes, radius: float) -> Complexes:
        """Return exp(sum of logarithm[a, b] E_ab) applied to the basis vector of `tableau`, given as counts[row,
        letter].

        `radius` bounds the eigenphases of that rotation.
        """
        (size, d), lengths = self.weights.shape, tableau.cumsum(axis=1)
        pattern = np.concatenate([lengths[: letter + 1, letter] for letter in reversed(range(d))])
        older = (self.patterns == _encode_patterns(pattern[None])).astype(complex)
        if radius < 1e-14:
            return older
        entries = self.generators
        values = entries.data * np.repeat(np.tile(logarithm.ravel() * (2 / radius), size), np.diff(entries.indptr))
        scaled_generator = sparse.csr_array((values, entries.indices, entries.indptr[:: d * d].copy()), (size, size))
        bessel = jv(np.arange(int(radius + 12 * radius ** (1 / 3)) + 8), radius)
        newer = scaled_generator @ older / 2
        total = bessel[0] * older + 2 * bessel[1] * newer
        for weight in 2 * bessel[2:]:  # Chebyshev's expansion.
            older, newer = newer, scaled_generator @ newer + older
            total += weight * newer
        return total


def _list_patterns(shape: tuple[int, ...]) -> Integers:
    """Return all Gelfand-Tsetlin patterns with the top row `shape`, one flat pattern per row, in ascending order."""
    patterns = np.array([shape])
    for above in range(len(shape), 1, -1):
        start = patterns.shape[1] - above
        for k in range(start, start + above - 1):
            parent_indices, excess = expand_counts(patterns[:, k] - patterns[:, k + 1] + 1)
            patterns = np.column_stack([patterns[parent_indices], patterns[parent_indices, k + 1] + excess])
    return patterns


def _build_raising_operator(patterns: Integers, keys: NDArray[np.bytes_], rows: list[slice], k: int) -> Any:
    """Return the sparse matrix of E_(k-1, k), which adds a box to one entry of a pattern's row of length `k`.

    `keys` are the encoded `patterns`, and `rows[n]` is the slice of a flat pattern that holds its row of length n.
    """
    below, here, above = (patterns[:, rows[n]] - np.arange(n, dtype=float) for n in (k - 1, k, k + 1))
    ceiling = above[:, :k].copy()
    ceiling[:, 1:] = np.minimum(ceiling[:, 1:], below - 1)
    sources, entries = np.nonzero(here < ceiling)
    x: Floats = here[sources, entries][:, None]
    gaps = here[sources] - x
    others = np.where(gaps == 0, 1, gaps * (gaps - 1)).prod(axis=1)
    squares = -(above[sources] - x).prod(axis=1) * (below[sources] - x - 1).prod(axis=1) / others
    raised = patterns[sources]
    raised[np.arange(len(sources)), rows[k].start + entries] += 1
    return sparse.csr_array(
        (np.sqrt(squares), (keys.searchsorted(_encode_patterns(raised)), sources)), (len(keys),) * 2
    )


@lru_cache(maxsize=16)
def build_irrep(shape: tuple[int, ...]) -> Irrep:
    """Build the irreducible representation of U(len(shape)) whose Young diagram has the row lengths `shape`."""
    d, patterns = len(shape), _list_patterns(shape)
    size, keys = len(patterns), _encode_patterns(patterns)
    rows = [slice(end - n, end) for n in range(d + 1) for end in [patterns.shape[1] - n * (n - 1) // 2]]
    weights = np.diff([patterns[:, row].sum(axis=1) for row in rows], axis=0).T
    vectors, letters = np.nonzero(weights)
    parts = [(vectors * d * d + letters * (d + 1), vectors, weights[vectors, letters])]
    simple = [_build_raising_operator(patterns, keys, rows, k) for k in range(1, d)]
    for a in range(d - 1):
        generator = simple[a]
        for b in range(a + 1, d):
            if b > a + 1:
                generator = generator @ simple[b - 1] - simple[b - 1] @ generator
            nonzero_mask = np.abs(generator.data) > 1e-12
            row, column = (
                expand_counts(np.diff(generator.indptr))[0][nonzero_mask],
                generator.indices[nonzero_mask].astype(np.int64),
            )
            values = generator.data[nonzero_mask]
            parts += [((row * d + a) * d + b, column, values), ((column * d + b) * d + a, row, values)]
    row, column, values = map(np.concatenate, zip(*parts, strict=True))
    return Irrep(keys, np.asarray(weights, np.int64), sparse.csr_array((values, (row, column)), (size * d * d, size)))
