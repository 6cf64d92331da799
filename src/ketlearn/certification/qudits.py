"""The exact sampler for unequal states that span three or more dimensions.

Joining diagrams adds to their contents the measured value of the exchange operator. That operator commutes
with the total weight, so the weight is measured first and Lanczos runs in that sector alone.
"""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
from scipy.linalg import eigh_tridiagonal, schur

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.certification.exchange import build_exchange_matrix, run_lanczos_steps
from ketlearn.certification.irreps import Irrep, build_irrep, compute_irrep_dimension, expand_counts
from ketlearn.errors import ResourceError
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.threads import call_interruptibly

MAX_COPIES = 1000
MAX_LEVELS = 16
# Limits the product of the irrep dimensions of all sources but the largest, since those product states are listed.
_MAX_PRODUCT_DIMENSION = 20_000_000
MAX_SECONDS = 600
_MAX_SECTOR_SIZE = 3_000_000
_MAX_GENERATOR_ROWS = 1_000_000
_MAX_LANCZOS_STEPS = 5000
_INTERRUPTIBLE_SECTOR_SIZE = 50_000
RESOURCE_HINT = (
    'Use fewer copies, or method="moments", which approximates the statistic from its exact mean and variance.'
)


def build_resource_error(reason: str) -> ResourceError:
    """Return a ResourceError that says why exact sampling is infeasible (`reason`), and what to use instead."""
    return ResourceError(f"Exact sampling of unequal states beyond qubits {reason}. {RESOURCE_HINT}")


class QuditCoupler:
    """Samples the joint Young diagram of copies of qudit states with the eigenbases `bases`. The computation uses the
    eigenbasis of the first state.
    """

    def __init__(self, bases: Complexes) -> None:
        self._logarithms, self._radii = [], []
        for basis in bases:
            triangle, vectors = schur(bases[0].conj().T @ basis, output="complex")
            phases = np.angle(np.diag(triangle))
            phases -= (phases.max() + phases.min()) / 2
            self._logarithms.append(1j * vectors * phases @ vectors.conj().T)
            self._radii.append(phases.max())

    @staticmethod
    def estimate_draw_seconds(tableaux: Integers) -> float:
        """Estimate the single-core seconds that one `sample_joint_content` call takes on these Young `tableaux`.

        Raise ResourceError if their irreducible representations exceed a size limit.
        """
        shapes = tableaux.sum(axis=2)
        (n_sources, d), sizes = shapes.shape, sorted(compute_irrep_dimension(shape) for shape in shapes.tolist())
        if sizes[-1] > (max_dimension := _MAX_GENERATOR_ROWS // d**2):
            raise build_resource_error(
                f"is limited to {max_dimension:,} dimensions for one source, and its copies span {sizes[-1]:,}"
            )
        if math.prod(sizes[:-1]) > _MAX_PRODUCT_DIMENSION:
            dimension_text = f"about 10^{math.log10(math.prod(sizes[:-1])):.1f}"
            raise build_resource_error(
                f"is limited to {_MAX_PRODUCT_DIMENSION:,} dimensions beside the largest source's, not {dimension_text}"
            )
        # The weights are about normal, with the Casimir invariant for their variance. The central one is the likeliest.
        casimir = d * shapes.var(axis=1).sum() + (shapes @ (d - 1 - 2 * np.arange(d))).sum()
        sector = math.prod(sizes) / max(1, d**0.5 * (2 * math.pi * casimir / (d * d - 1)) ** ((d - 1) / 2))
        # The measured coefficients are seconds per draw, per irrep vector, and per matrix entry in a Lanczos step.
        entries = sector * d * d * n_sources * (n_sources - 1)
        seconds = float(2e-3 + 2e-7 * d * d * sum(sizes) + 4e-10 * entries * 2 * shapes.sum())
        if sector > _MAX_SECTOR_SIZE:
            raise build_resource_error(
                f"is limited to {_MAX_SECTOR_SIZE:,} states of one weight, and would take {seconds:,.0f} s a draw"
            )
        return seconds

    def build_irrep_states(self, tableaux: Integers) -> list[tuple[Irrep, Complexes]]:
        """Return (irrep, state vector) for each nonempty tableau of `tableaux`, by ascending irrep dimension."""
        shapes = [tuple(shape) for shape in tableaux.sum(axis=2).tolist()]
        sizes = [compute_irrep_dimension(shape) for shape in shapes]
        drawn = [k for k in np.argsort(sizes, kind="stable") if shapes[k][0]]
        return [
            (
                representation,
                representation.rotate_basis_vector(tableaux[k], self._logarithms[k], self._radii[k] * sum(shapes[k])),
            )
            for k in drawn
            for representation in [build_irrep(shapes[k])]
        ]

    def sample_joint_content(self, contents: Integers, tableaux: Integers, rng: np.random.Generator) -> float:
        """Sample the Young diagram of all copies together, and return its content: the sum over boxes of column - row.

        `contents[i]` is the content of state i's own diagram, and `tableaux[i, row, letter]` counts its tableau's
        boxes.
        """
        irrep_states = self.build_irrep_states(tableaux)
        if len(irrep_states) < 2:
            return float(contents.sum())
        weight = sum(
            representation.weights[_sample_index(np.abs(state) ** 2, rng)] for representation, state in irrep_states
        )
        values, probabilities = compute_exchange_distribution(irrep_states, np.asarray(weight))
        return float(contents.sum() + values[_sample_index(probabilities, rng)])


def _sample_index(probabilities: Floats, rng: np.random.Generator) -> int:
    """Sample an index in proportion to the unnormalised `probabilities`."""
    cumulative = probabilities.cumsum()
    return int(cumulative.searchsorted(rng.random() * cumulative[-1], side="right"))


def compute_exchange_distribution(
    irrep_states: Sequence[tuple[Irrep, Complexes]], weight: Integers
) -> tuple[Floats, Floats]:
    """Return the exchange operator's eigenvalues on the product of `irrep_states`, and the joint probability of each
    with the total `weight`.
    """
    representations = [representation for representation, _ in irrep_states]
    members, matrix = _build_weight_sector(representations, weight)
    state = np.concatenate([state for _, state in irrep_states])[members].prod(axis=1)
    # The operator is real, so the real and imaginary parts contribute separately.
    distributions = [_compute_spectral_measure(matrix, part) for part in (state.real, state.imag) if part.any()]
    values, probabilities = map(np.concatenate, zip((np.zeros(0), np.zeros(0)), *distributions, strict=True))
    return values, probabilities


def _build_weight_sector(representations: Sequence[Irrep], weight: Integers) -> tuple[Integers, Any]:
    """Return the product basis states of `representations` with the total `weight`, and the exchange operator on them
    as CSR arrays.
    """
    d, sizes = len(weight), [len(representation.weights) for representation in representations]
    offsets = np.cumsum([0, *sizes])
    digit_values = np.cumprod([1, *(weight[:-1] + 1)])
    # A vector with too many of a letter gets a code that no sum can use.
    unreachable_code = digit_values[-1] * (weight[-1] + 1)
    codes = [
        np.where(
            (representation.weights <= weight).all(axis=1), representation.weights @ digit_values, unreachable_code
        )
        for representation in representations
    ]
    # Equal codes mean equal weights: a carry between digits would change the number of letters.
    required_codes = weight @ digit_values - reduce(np.add.outer, codes[:-1]).ravel()
    order = codes[-1].argsort(kind="stable")
    ordered = codes[-1][order]
    first_indices = ordered.searchsorted(required_codes)
    counts = ordered.searchsorted(required_codes, side="right") - first_indices
    prefixes, ranks_in_prefix = expand_counts(counts)
    members = (
        np.column_stack([*np.unravel_index(prefixes, sizes[:-1]), order[first_indices[prefixes] + ranks_in_prefix]])
        + offsets[:-1]
    )

    steps, ranks = np.zeros((2, offsets[-1]), np.int64)
    for k, size in enumerate(sizes[:-1]):
        steps[offsets[k] : offsets[k + 1]] = np.arange(size) * math.prod(sizes[k + 1 : -1])
    ranks[offsets[-2] + order] = np.arange(len(order)) - ordered.searchsorted(ordered)
    generators = (
        np.concatenate(
            [[0], *(np.diff(representation.generators.indptr) for representation in representations)]
        ).cumsum(dtype=np.int64),
        np.concatenate(
            [
                representation.generators.indices + offset
                for representation, offset in zip(representations, offsets, strict=False)
            ]
        ),
        np.concatenate([representation.generators.data for representation in representations]),
    )
    layout = members, generators, d, steps, counts.cumsum() - counts, ranks
    build = partial(
        call_interruptibly, build_exchange_matrix, *layout, is_long=len(members) > _INTERRUPTIBLE_SECTOR_SIZE
    )
    entries = int(build(0)[0][-1])
    require_memory(12 * entries, resolve_memory_limit(), "Exact sampling of these states", RESOURCE_HINT)
    return members, build(entries)


def _compute_spectral_measure(matrix: Any, start: Floats) -> tuple[Floats, Floats]:
    """Return the integer eigenvalues of the CSR `matrix`, and the squared norm of `start` in each one's eigenspace.

    Lanczos steps continue until the nodes of the Gauss quadrature have converged to integers.
    """
    mass = start @ start
    vectors = np.array([start / np.abs(start).max(), np.zeros(len(start))])
    vectors[0] /= np.linalg.norm(vectors[0])
    coefficients, n_completed, step_limit = np.empty((_MAX_LANCZOS_STEPS, 2)), 0, 32
    is_long = len(start) > _INTERRUPTIBLE_SECTOR_SIZE
    while n_completed < _MAX_LANCZOS_STEPS:
        n_completed = call_interruptibly(
            run_lanczos_steps, matrix, vectors, coefficients[:step_limit], n_completed, is_long=is_long
        )
        nodes, basis = eigh_tridiagonal(coefficients[:n_completed, 0], coefficients[: n_completed - 1, 1])
        probabilities, residuals = basis[0] ** 2, coefficients[n_completed - 1, 1] * basis[-1]
        if probabilities @ (np.abs(nodes - np.rint(nodes)) + np.minimum(residuals**2, 1)) < 1e-8:
            return np.rint(nodes), mass * probabilities
        step_limit = n_completed * 3 // 2
    raise build_resource_error(f"is limited to {_MAX_LANCZOS_STEPS:,} Lanczos steps, and these copies need more")
