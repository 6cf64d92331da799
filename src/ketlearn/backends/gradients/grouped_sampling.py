"""Sampled gradients in which one shot reads a whole group of Pauli strings that commute qubit by qubit.

A sample of a derivative selects a gate, a row and a group, and takes one shot under each shift. Groups are selected in
proportion to their root mean square, which is estimated from earlier samples only.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, cached_property, partial
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import hadamard

from ketlearn.arrays import Floats, Indices, Integers, Mask
from ketlearn.backends.capabilities import get_shot_count, supports_adjoint
from ketlearn.backends.gradients.base import Cotangents
from ketlearn.backends.gradients.weighted_sampling import RepeatedSampling, WeightedSampling
from ketlearn.backends.protocols import SupportsExpectations
from ketlearn.backends.simulator import dispatch
from ketlearn.backends.simulator.sampling.shared_shots import MAX_JOINT_QUBITS
from ketlearn.circuits.observables import Observables, group_measurement_settings
from ketlearn.circuits.program import Pauli, Program
from ketlearn.circuits.projectors import MAX_EXPANDED_PROJECTORS, has_projectors
from ketlearn.runtime.memory import require_memory

SAMPLINGS = ("groups", "terms")
# The products of Pauli strings have wider light cones. Past this width, simulating them could cost far more.
_MAX_QUBITS = 14
# The fraction of the statistics on each group's root mean square that is retained after an iteration.
_STATISTICS_DECAY = 0.9
# The prior on a group's root mean square has the weight of this many samples.
_PRIOR_SAMPLES = 2.0
_PARTITION_ITERATIONS = 10


class _JointBlocks(NamedTuple):
    """Sets of Pauli strings whose outcomes are drawn jointly. Every set has the same number of generators."""

    groups: Indices
    """Each block's group."""
    products: Indices
    """(blocks, 2**generators): the string that each subset of the generators multiplies to. The identity is -1."""
    terms: Indices
    """As `products`, with -1 wherever the string is not one of the block's own terms."""


def _generate_spans(
    supports: dict[int, frozenset[int]], max_generators: int
) -> Iterator[tuple[list[frozenset[int]], list[int]]]:
    """Partition the Pauli strings of one measurement basis into sets whose outcomes can be sampled jointly.

    `supports` maps each Pauli string's index to its set of qubits. Yield (span, indices) pairs. A span lists every
    product of at most `max_generators` chosen Pauli strings, each product as a set of qubits. `indices` has each
    product's key in `supports`, or -1 if the product is not in `supports` or was in an earlier span.
    """
    while supports:
        span: list[frozenset[int]] = [frozenset()]
        for support in supports.values():
            if support not in span and len(span) < 2**max_generators:
                span += [support ^ other for other in span]
        indices = {support: index for index, support in supports.items()}
        yield span, [indices.pop(support, -1) for support in span]
        supports = {index: support for support, index in indices.items()}


def _group_terms(
    paulis: Sequence[Pauli], magnitudes: Floats, allows_overlap: bool
) -> tuple[list[dict[int, str]], Floats]:
    """Group the Pauli strings `paulis` into measurement bases, in order of decreasing coefficient `magnitudes`.

    Return each basis as a map from qubit to Pauli letter, and a (bases, Pauli strings) array of the fraction of each
    Pauli string's coefficient that each basis measures. If `allows_overlap`, a Pauli string is split among all the
    bases that can measure it, in proportion to their shots; otherwise each fraction is 0 or 1.
    """
    order = np.argsort(-magnitudes, kind="stable")
    settings = group_measurement_settings([paulis[k] for k in order])
    fractions = np.zeros((len(settings), len(paulis)))
    for group, (_, members) in enumerate(settings):
        fractions[group, order[members]] = 1
    if allows_overlap:
        is_readable = np.zeros(fractions.shape, bool)
        for (group, (axes, _)), term in product(enumerate(settings), order):
            letters = dict(zip(*paulis[term], strict=True))
            if all(axes.get(qubit, axis) == axis for qubit, axis in letters.items()):
                axes.update(letters)
                is_readable[group, term] = True
        # A group's shots depend on its magnitude, which depends on its fractions.
        for _ in range(_PARTITION_ITERATIONS):
            fractions = is_readable * np.linalg.norm(
                fractions * (magnitudes / magnitudes.max()), axis=1, keepdims=True
            ).clip(1e-12)
            fractions /= fractions.sum(axis=0)
    return [axes for axes, _ in settings], fractions


def _plan_joint_sampling(
    paulis: Sequence[Pauli], magnitudes: Floats, n_qubits: int
) -> tuple[tuple[Pauli, ...], Floats, list[_JointBlocks]]:
    """Plan the sampling of `paulis`, whose coefficients have the sizes `magnitudes`, in shared measurement bases.

    Return the Pauli strings to simulate (`paulis`, then the products that joint sampling needs), the (bases, paulis)
    fraction of each coefficient that each basis measures, and the sets of Pauli strings that are sampled jointly.
    """
    # On more qubits, overlapping groups would multiply the strings to simulate.
    bases, fractions = _group_terms(paulis, magnitudes, allows_overlap=n_qubits <= MAX_JOINT_QUBITS)
    required, by_size = list(paulis), defaultdict(list)
    max_generators = MAX_JOINT_QUBITS if n_qubits <= _MAX_QUBITS else 1
    columns = {frozenset(zip(*pauli, strict=True)): index for index, pauli in enumerate(paulis)}
    for group, axes in enumerate(bases):
        indices = sorted(np.flatnonzero(fractions[group]).tolist(), key=lambda k: -magnitudes[k])
        for span, terms in _generate_spans({k: frozenset(paulis[k].qubits) for k in indices}, max_generators):
            products = [-1]
            for qubits in map(sorted, span[1:]):
                products.append(columns.setdefault(frozenset((q, axes[q]) for q in qubits), len(required)))
                if products[-1] == len(required):
                    required.append(Pauli(tuple(qubits), "".join(axes[q] for q in qubits)))
            by_size[len(span)].append((group, products, terms))
    return (
        tuple(required),
        fractions,
        [_JointBlocks(*map(np.array, zip(*blocks, strict=True))) for blocks in by_size.values()],
    )


_get_sign_matrix = cache(partial(hadamard, dtype=float))


def _append_column(array: Floats | Mask, value: float) -> Floats:
    """Return `array` with a last column of `value`, which index -1 then selects."""
    return np.concatenate([array, np.full((*array.shape[:-1], 1), value)], axis=-1)


class GroupedSampling(WeightedSampling):
    """Estimates gradients on an exact simulator by emulating shots that each measure a group of qubit-wise commuting
    Pauli strings.

    Any number of samples costs a few multinomial draws.
    """

    _statistics: Floats | float = 0.0
    """(2, chain-rule terms, groups): the sum of (sample / expected magnitude)**2, and the sample count."""

    @cached_property
    def _grouping(self) -> tuple[tuple[Pauli, ...], Floats, list[_JointBlocks]]:
        """The result of `_plan_joint_sampling` for the observables: the Pauli strings to simulate, the fraction of each
        coefficient that each measurement basis measures, and the jointly sampled sets of Pauli strings.
        """
        paulis, factors, _ = self.observables
        return _plan_joint_sampling(paulis, np.abs(factors).sum(axis=1), self.program.n_qubits)

    @cached_property
    def _terms_by_count(self) -> list[tuple[Indices, Indices]]:
        """The weights, grouped by how many gate angles depend on each, so that one call can sample a whole group.

        Each item is (weight indices, their (weights, terms) chain-rule term indices). A chain-rule term is one gate
        angle's dependence on one weight.
        """
        by_count = defaultdict(list)
        for weight, terms in self.chain.group_by_weight().items():
            by_count[len(terms)].append((weight, terms))
        return [
            (np.array([w for w, _ in pairs]), np.array([terms for _, terms in pairs])) for pairs in by_count.values()
        ]

    def _estimate_relative_rms(self, n_terms: int, n_groups: int) -> Floats:
        """Return the root mean square of earlier gradient samples, relative to their expected magnitudes.

        The shape is (n_terms, n_groups): chain-rule terms (pairs of a gate angle and a weight) by measurement bases.
        Each entry is shrunk towards its basis's mean over all chain-rule terms.
        """
        squares, counts = self._statistics + np.zeros((2, n_terms, n_groups))
        pooled = (squares.sum(axis=0) + _PRIOR_SAMPLES) / (counts.sum(axis=0) + _PRIOR_SAMPLES)
        return np.sqrt((squares + _PRIOR_SAMPLES * pooled) / (counts + _PRIOR_SAMPLES))

    def _allocate_samples(self, importance: Floats, sample_counts: Integers) -> tuple[Integers, Floats]:
        """Distribute `sample_counts[w]` gradient samples of each weight w at random, in proportion to `importance`.

        `importance` has shape (chain-rule terms, input rows, measurement bases), where a chain-rule term is a pair of a
        gate angle and a weight. Return the sample counts and the sampling probabilities, both in that shape. Raise
        ValueError if `importance` is not finite.
        """
        if not np.isfinite(importance.sum()):
            raise ValueError("The gradient is not finite, so training has diverged. Use a smaller learning rate.")
        counts, probabilities = np.zeros(importance.shape, np.int64), np.zeros(importance.shape)
        for weights, terms in self._terms_by_count:
            distribution = importance[terms].reshape(len(terms), -1)
            totals = distribution.sum(axis=1, keepdims=True)
            distribution = distribution / np.where(totals > 0, totals, 1)
            probabilities[terms] = distribution.reshape(*terms.shape, *importance.shape[1:])
            counts[terms] = self._random.multinomial(sample_counts[weights], distribution).reshape(
                probabilities[terms].shape
            )
        return counts * (probabilities > 0), probabilities

    def _draw_shots(self, shifted: Floats, string_cotangents: Floats, counts: Integers) -> tuple[Floats, Floats]:
        """Draw `counts` gradient samples, and return their sums and an unbiased estimate of their summed squares.

        A gradient sample is one shot under each parameter shift, +-pi/2. `counts` and both results have shape (pairs of
        a gate angle and a weight, input rows, measurement bases). `shifted` has the exact shifted expectation values,
        with shape (2, trainable rotations, input rows, Pauli strings). `string_cotangents` has the loss's (input rows,
        Pauli strings) derivatives by the expectation values.
        """
        sums, scatter = np.zeros((2, counts.size))
        values, string_cotangents, light_cone_mask = (
            _append_column(shifted, 1.0),
            _append_column(string_cotangents, 0.0),
            _append_column(self.light_cone_mask, 0.0),
        )
        _, fractions, blocks = self._grouping
        for groups, products, terms in blocks:
            chain_term, row, block = np.nonzero(counts[:, :, groups])
            count_indices, angle = (
                np.ravel_multi_index((chain_term, row, groups[block]), counts.shape),
                self.chain.angles[chain_term],
            )
            shots, signs = counts.take(count_indices), _get_sign_matrix(terms.shape[1])
            # One flat index gathers several times faster than three.
            value_indices = ((angle * values.shape[2] + row) * values.shape[3])[:, None] + (products % values.shape[3])[
                block
            ]
            probabilities = (values.reshape(2, -1).take(value_indices, axis=1) @ signs).clip(0)
            outcome_counts = self._random.multinomial(shots, probabilities / probabilities.sum(axis=2, keepdims=True))
            coefficients = string_cotangents.take(terms, axis=1) * fractions[groups[:, None], terms]
            outcomes = (coefficients[row, block] * light_cone_mask.take(terms, axis=1)[angle, block]) @ signs / 2
            totals = (outcome_counts * outcomes).sum(axis=2)
            np.add.at(sums, count_indices, totals[0] - totals[1])
            np.add.at(
                scatter,
                count_indices,
                (outcome_counts * (outcomes - (totals / shots)[..., None]) ** 2).sum(axis=(0, 2)),
            )
        return sums.reshape(counts.shape), (scatter + sums**2 / np.maximum(counts.ravel(), 1)).reshape(counts.shape)

    def sample_gradient(
        self, rows: Floats, weights: Floats, cotangents: Cotangents, sample_counts: Integers, draw: int
    ) -> tuple[Floats, Floats]:
        """Estimate the loss's gradient by `weights`, and return it with the variance of one sample for each weight.

        Weight w gets `sample_counts[w]` samples, each a pair of parameter-shifted shots in one measurement basis. The
        call updates `shots_spent` and the statistics by which later calls allocate samples.
        """
        chain, (strings, fractions, _) = self.chain, self._grouping
        required_bytes = 64 * len(chain.angles) * len(rows) * len(strings)
        require_memory(
            required_bytes, self._memory_limit_bytes, f"Sampling {len(strings):,} Pauli strings", "Use fewer rows."
        )
        values, shifted = self._measure_strings_and_shifts(rows, weights, draw, paulis=strings)
        string_cotangents = self._sample_string_cotangents(values[:, : fractions.shape[1]], cotangents, sample_counts)
        magnitudes = np.sqrt((self.light_cone_mask[:, None] * string_cotangents**2) @ fractions.T**2)[chain.angles]
        derivatives = np.broadcast_to(chain.compute_derivatives(rows, weights), magnitudes.shape[:2])[..., None]
        relative_rms = self._estimate_relative_rms(len(magnitudes), magnitudes.shape[2])[:, None]
        counts, probabilities = self._allocate_samples(np.abs(derivatives) * magnitudes * relative_rms, sample_counts)
        sums, squares = self._draw_shots(shifted, string_cotangents, counts)
        latest = np.array([(squares / np.where(magnitudes > 0, magnitudes, 1) ** 2).sum(axis=1), counts.sum(axis=1)])
        self._statistics = _STATISTICS_DECAY * self._statistics + latest

        scales = derivatives / np.where(probabilities > 0, probabilities, np.inf)
        gradient = chain.sum_by_weight((scales * sums).sum(axis=(1, 2))) / sample_counts
        total = chain.sum_by_weight((scales**2 * squares).sum(axis=(1, 2)))
        return gradient, (total - sample_counts * gradient**2).clip(0) / np.maximum(sample_counts - 1, 1)


@contextmanager
def open_gradient_sampler(
    backend: SupportsExpectations,
    program: Program,
    observables: Observables,
    is_linear: bool,
    random: np.random.Generator,
    sampling: str = "groups",
) -> Iterator[WeightedSampling]:
    """Yield an estimator of gradients from a chosen number of shots, on `backend`, for the `observables` of `program`.

    `is_linear` says that the loss is linear in the expectation values. With `sampling="groups"` a shot measures a group
    of qubit-wise commuting Pauli strings, and with "terms" one Pauli string. Raise ValueError if `observables` have
    projectors, or for "terms" on a backend with a fixed shot count.
    """
    if has_projectors(observables.paulis):
        raise ValueError(
            f"An optimizer that chooses its shots samples Pauli strings, and an observable has a term with more than "
            f'{MAX_EXPANDED_PROJECTORS} projectors. Use optimizer="adam".'
        )
    is_grouped = sampling == "groups"
    if get_shot_count(backend) and not is_grouped:
        raise ValueError('sampling="terms" draws a term for each shot, so it needs a Simulator with no shot count.')
    if get_shot_count(backend):
        cls: type[WeightedSampling] = RepeatedSampling
    else:
        cls = GroupedSampling if is_grouped else WeightedSampling
    method = cls(backend, program, observables, is_linear, random)
    with ExitStack() as stack:
        # Opening a context costs more than a small gradient, so all gradients use one.
        if supports_adjoint(backend):
            method.expectations = partial(dispatch.compute_expectations, stack.enter_context(backend.running()))
        yield method
