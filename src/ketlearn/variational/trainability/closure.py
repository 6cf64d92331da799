"""The Lie closure of Pauli strings and of their sums. Commutators with the generators alone reach every element."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.sparse.csgraph import connected_components

from ketlearn.arrays import Floats, Integers
from ketlearn.errors import ResourceError
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.variational.trainability.exact_spans import compute_exact_span
from ketlearn.variational.trainability.pauli_strings import StringSpace, Terms, compute_string_closure
from ketlearn.variational.trainability.spans import BlockMaps, compute_invariant_span
from ketlearn.variational.trainability.string_counts import count_algebra_strings

_DEFAULT_MAX_STRINGS = 100_000
# Up to this many strings are listed before the closure, so that symmetries can shrink the space.
_MAX_LISTED_STRINGS = 1 << 16
_MAX_DENSE_COORDINATES = 256
_DIGITS = 13
# A generator this close to the span of the others is replaced by its component orthogonal to them.
_MIN_RESIDUAL_NORM = 0.05
_ROUNDING_ERROR = 1e-14


class SumBasis(NamedTuple):
    """An orthonormal basis of sums of Pauli strings, in blocks.

    Each of `blocks` is a pair: rows in the block's coordinates, and the matrix from those coordinates to strings.
    """

    space: StringSpace
    blocks: list[tuple[Any, csr_array]]
    stop_reason: str | None
    """Why the closure stopped before spanning the algebra, with a hint; None if it is complete."""

    @property
    def complete(self) -> bool:
        """Whether the basis spans the whole Lie algebra, which is so if there is no `stop_reason`."""
        return self.stop_reason is None

    @property
    def n_qubits(self) -> int:
        """The number of qubits on which the Pauli strings act."""
        return self.space.n_qubits

    @property
    def dim(self) -> int:
        """The number of basis elements, over all blocks."""
        return sum(block.shape[0] for block, _ in self.blocks)


def _format_max_dim_message(max_dim: int) -> str:
    """Return the error message for an algebra whose dimension exceeds `max_dim`."""
    return f"It passes the limit of {max_dim:,} dimensions. Give a larger max_dim"


class StringBasis:
    """A basis of single Pauli strings, with the interface of `SumBasis`. They are counted, and listed on first use."""

    def __init__(self, generators: Sequence[int], n_qubits: int, max_dim: int | None) -> None:
        self._generators, self.n_qubits = list(dict.fromkeys(generators)), n_qubits
        count = count_algebra_strings(self._generators, n_qubits)
        self.dim = min(count, max_dim or count)
        self._max_string_count = max_dim or _DEFAULT_MAX_STRINGS
        self.complete = self.dim == count
        self.stop_reason = None if self.complete else _format_max_dim_message(self.dim)

    @cached_property
    def space(self) -> StringSpace:
        """The Pauli strings of the basis, with their indices. Raises ResourceError if there are too many to list."""
        if self.dim > self._max_string_count:
            reason = _format_max_dim_message(self._max_string_count)
            raise ResourceError(f"The algebra's {self.dim:,} strings cannot be listed. {reason}.")
        return StringSpace(compute_string_closure(self._generators, self.n_qubits, self.dim)[0], self.n_qubits)

    @cached_property
    def blocks(self) -> list[tuple[Any, csr_array]]:
        """The basis as in `SumBasis.blocks`: one pair of identity matrices, since each element is one string."""
        identity = csr_array(eye_array(len(self.space)))
        return [(identity, identity)]


def _hash_signed(values: Integers) -> Integers:
    """Return a 64-bit hash of each of `values` that is an odd function: the hash of -v is minus that of v."""
    mixed = np.abs(values) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ mixed >> 31) * 0x5851F42D4C957F2D
    return (mixed ^ mixed >> 29) * np.sign(values)


def _find_orbits(seeds: Floats, brackets: Sequence[csr_array]) -> csr_array:
    """Return orthonormal rows, one for each orbit of Pauli strings, that span a space containing the Lie algebra.

    An orbit is a set of strings whose coefficients agree up to sign in every element of the algebra, and its row is
    their signed sum. `seeds` has the generators' coefficients as rows, and `brackets` their commutator matrices.
    Colour refinement finds the orbits, so the generators' symmetries need not be known.
    """

    def hash_coefficients(coefficients: Floats, salt: int) -> Integers:
        return _hash_signed(_hash_signed(np.rint(coefficients * 10**_DIGITS).astype(np.int64)) * (2 * salt + 1))

    # The seeds' salts differ from the brackets'.
    colours: Any = sum(hash_coefficients(seed, k) for k, seed in enumerate(seeds, len(brackets)))
    edge_hashes = [
        csr_array((hash_coefficients(b.data, k), b.indices, b.indptr), b.shape) for k, b in enumerate(brackets)
    ]
    mixing = sum(edge_hashes[1:], edge_hashes[0])
    previous_count = -1
    while (colour_count := int(np.count_nonzero(np.unique(np.abs(colours))))) > previous_count:
        previous_count = colour_count
        colours = _hash_signed(3 * colours + mixing @ colours)
    (support,) = np.nonzero(colours)
    signed = colours[support]
    _, orbit, sizes = np.unique(np.abs(signed), return_inverse=True, return_counts=True)
    return csr_array((np.sign(signed) / np.sqrt(sizes[orbit]), (orbit, support)), shape=(len(sizes), seeds.shape[1]))


def _find_grading(seeds: Floats, brackets: Sequence[csr_array]) -> tuple[Integers, Integers]:
    """Partition the coordinates into the smallest classes that the Lie closure can treat as separate blocks.

    Each row of `seeds` (a generator's coefficients) lies in one class, and each commutator matrix in `brackets`
    maps a class into one class. Return each coordinate's class, and the (n_brackets, n_classes) table of the class
    into which each maps, or -1 if its image is zero.
    """
    size = seeds.shape[1]
    pairs = [bracket.nonzero() for bracket in brackets]
    labels = np.arange(size)
    while True:
        targets = np.full((len(brackets), size), -1)
        edges = [(np.flatnonzero(seed), np.full(np.count_nonzero(seed), seed.nonzero()[0][0])) for seed in seeds]
        for target, (rows, columns) in zip(targets, pairs, strict=True):
            target[labels[columns]] = rows
            edges.append((rows, target[labels[columns]]))
        endpoints = labels[np.hstack([np.array(edge) for edge in edges])]
        n_labels = labels.max() + 1
        graph = coo_array((np.ones(endpoints.shape[1]), tuple(endpoints)), shape=(n_labels, n_labels))
        n_merged, merged = connected_components(graph, directed=False)
        if n_merged == n_labels:
            return labels, np.where(targets < 0, -1, labels[targets])[:, :n_labels]
        labels = merged[labels]


def _split_into_blocks(
    seeds: Floats, brackets: Sequence[csr_array]
) -> tuple[list[tuple[int, Floats]], BlockMaps, list[Any]]:
    """Split the coordinates of a Lie closure into blocks, so that each commutator maps a block into one block.

    `seeds` has the generators' coefficients as rows, and `brackets` their commutator matrices. Return the (block
    index, seed rows) pairs, the maps between blocks, and each block's coordinate indices.
    """
    if (size := seeds.shape[1]) <= _MAX_DENSE_COORDINATES:
        dense = [bracket.toarray().T for bracket in brackets]
        maps = BlockMaps(lambda k, _, rows: rows @ dense[k], np.zeros((len(dense), 1), int), [size])
        return [(0, seeds)], maps, [slice(None)]
    labels, targets = _find_grading(seeds, brackets)
    members = [np.flatnonzero(labels == label) for label in range(targets.shape[1])]
    submatrices = {(k, b): brackets[k][members[t]][:, members[b]] for (k, b), t in np.ndenumerate(targets) if t >= 0}
    seed_blocks = labels[np.abs(seeds).argmax(axis=1)]
    maps = BlockMaps(
        lambda k, block, rows: (submatrices[k, block] @ rows.T).T, targets, [len(indices) for indices in members]
    )
    return (
        [
            (block_index, seeds[seed_blocks == block_index][:, members[block_index]])
            for block_index in np.unique(seed_blocks)
        ],
        maps,
        members,
    )


def _close_in_listed_space(
    space: StringSpace, generators: Sequence[Terms], should_stop: Callable[[int, int], bool], max_dim: int
) -> tuple[list[tuple[Floats, csr_array]], bool]:
    """Compute the Lie closure of `generators` within `space`, which contains every string that it can reach.

    Return the blocks of a `SumBasis`, and whether they are complete. If rounding errors stop the search, it is repeated
    in exact arithmetic. `should_stop(dimension, stored entry count)` ends it early.
    """
    seeds = np.array([space.to_vector(terms) for terms in generators])
    brackets = [space.build_bracket_matrix(terms) for terms in generators]
    orbits = _find_orbits(seeds, brackets)
    seeds, expansion = (orbits @ seeds.T).T, orbits.T.tocsr()
    brackets = [orbits @ bracket @ expansion for bracket in brackets]
    block_seeds, maps, members = _split_into_blocks(seeds, brackets)
    bases, complete = compute_invariant_span(block_seeds, maps, should_stop)
    is_capped = should_stop(sum(map(len, bases)), sum(rows.size for rows in bases))
    if not (complete or is_capped):
        exact = compute_exact_span(seeds, brackets, np.sqrt(np.diff(orbits.indptr)), max_dim, _split_into_blocks)
        if exact is not None:
            return [(rows, orbits[coordinates]) for rows, coordinates in exact], True
    return [(rows, orbits[coordinates]) for rows, coordinates in zip(bases, members, strict=True)], complete


def _build_growing_maps(space: StringSpace, generators: Sequence[Terms]) -> BlockMaps:
    """Return the commutator maps of `generators`, which add each new string to `space` when it first occurs.

    Terms that cancel add no strings, so a small algebra stays cheap.
    """

    def apply_bracket(generator_index: int, _: int, rows: Floats) -> Floats:
        used = np.flatnonzero(np.abs(rows).max(axis=0) > 10.0**-_DIGITS)
        return (space.build_bracket_matrix(generators[generator_index], used.tolist(), grow=True) @ rows[:, used].T).T

    return BlockMaps(apply_bracket, np.zeros((len(generators), 1), int), [np.inf])


def select_independent_generators(generators: Sequence[Terms]) -> list[Terms]:
    """Return generators of norm 1 with the same span as `generators`, none of them nearly dependent on the others.

    The closure could not distinguish so small a residual from its rounding errors, but here it is as exact as the
    input.
    """
    if len({string for terms in generators for string in terms}) == sum(map(len, generators)):
        return list(generators)
    strings = list(dict.fromkeys(string for terms in generators for string in terms))
    basis = np.empty((min(len(generators), len(strings)), len(strings)))
    rank, selected = 0, {}
    for index, terms in sorted(enumerate(generators), key=lambda pair: len(pair[1])):
        residual = np.array([terms.get(string, 0.0) for string in strings])
        for _ in range(2):
            residual -= basis[:rank] @ residual @ basis[:rank]
        residual[np.abs(residual) < _ROUNDING_ERROR] = 0
        if norm := np.linalg.norm(residual):
            basis[rank] = residual / norm
            residual_terms = {
                string: coefficient
                for string, coefficient in zip(strings, basis[rank].tolist(), strict=True)
                if coefficient
            }
            selected[index] = terms if norm > _MIN_RESIDUAL_NORM else residual_terms
            rank += 1
    return [selected[index] for index in sorted(selected)]


def compute_sum_closure(generators: Sequence[Terms], n_qubits: int, max_dim: int) -> SumBasis:
    """Return a basis of the Lie algebra of `generators`, which are Pauli sums of norm 1, with at most `max_dim`
    elements.
    """
    generator_strings = list(dict.fromkeys(string for terms in generators for string in terms))
    strings, are_listed = compute_string_closure(generator_strings, n_qubits, _MAX_LISTED_STRINGS)
    space = StringSpace(strings if are_listed else generator_strings, n_qubits)
    max_entries, max_entries_in_memory = max(max_dim**2 // 2, 1 << 22), resolve_memory_limit() // 64
    max_strings = max(2 * _MAX_LISTED_STRINGS, 16 * max_dim)

    def describe_exceeded_limit(dim: int, entry_count: int) -> str | None:
        if dim > max_dim:
            return _format_max_dim_message(max_dim)
        prefix = f"Its elements are sums over {len(space):,} Pauli strings"
        if entry_count > max_entries_in_memory:
            return f"{prefix}, and more of them would not fit in memory. Use fewer qubits"
        if entry_count > max_entries or len(space) > max_strings:
            return f"{prefix}, and more of them need more room than max_dim={max_dim:,} allows. Give a larger max_dim"
        return None

    def should_stop(dim: int, entry_count: int) -> bool:
        return describe_exceeded_limit(dim, entry_count) is not None

    if are_listed:
        all_blocks, complete = _close_in_listed_space(space, generators, should_stop, max_dim)
    else:
        seeds = [(0, np.array([space.to_vector(terms) for terms in generators]))]
        (rows,), complete = compute_invariant_span(seeds, _build_growing_maps(space, generators), should_stop)
        all_blocks = [(rows, csr_array(eye_array(rows.shape[1], len(space))))]
    blocks, remaining_dim = [], max_dim
    for rows, expansion in all_blocks:
        if len(rows) and remaining_dim:
            blocks.append((rows[:remaining_dim].copy(), expansion))
            remaining_dim -= len(blocks[-1][0])
    stop_reason = describe_exceeded_limit(
        sum(len(rows) for rows, _ in all_blocks), sum(rows.size for rows, _ in all_blocks)
    ) or ("The rest cannot be told from rounding errors. Make the generators' weakest terms stronger, or drop them")
    return SumBasis(space, blocks, None if complete else stop_reason)
