"""Gradients from a specified number of shots for each weight, with their variances.

A sample of a derivative is a pair of shots, one for each shift. Each shot selects a gate, a row and a Pauli string in
proportion to the magnitude of its coefficient, so it returns plus or minus the sum of those magnitudes.
"""

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.backends.gradients.base import Cotangents
from ketlearn.backends.gradients.parameter_shift import ParameterShift
from ketlearn.backends.protocols import SupportsExpectations
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli, Program

# A loss is not linear in the values, so too few shots would bias its gradient.
_MIN_VALUE_SHOTS = 32


class WeightedSampling(ParameterShift):
    """Estimates gradients on an exact simulator by emulating shots that each measure one randomly selected Pauli
    string.

    Any number of samples costs two binomial draws. If `is_linear`, the loss is linear in the expectation values, so the
    loss receives the exact values, and no shots are counted for them.
    """

    value_weights: Floats | None = None
    """Other weights at which to give the values. The gradient of a linear loss does not depend on them."""

    def __init__(
        self,
        backend: SupportsExpectations,
        program: Program,
        observables: Observables,
        is_linear: bool,
        random: np.random.Generator,
    ) -> None:
        super().__init__(backend, program, observables)
        self._is_linear, self._random = is_linear, random
        self._has_derivative = np.bincount(self.chain.weights, minlength=program.n_weights) > 0

    def _count_shots_per_value(self, n_rows: int, sample_counts: Integers) -> int:
        """Return the shots for estimating one Pauli string's unshifted expectation value on one of `n_rows` input rows.

        The total over all Pauli strings and rows is about twice the largest of `sample_counts` (the gradient samples of
        each weight), with at least _MIN_VALUE_SHOTS for each value. Return 0 for a linear loss, whose derivative does
        not depend on the expectation values.
        """
        if self._is_linear:
            return 0
        return max(_MIN_VALUE_SHOTS, 2 * int(sample_counts.max(initial=0)) // (n_rows * len(self.observables.paulis)))

    def count_sample_shots(self, n_rows: int, sample_counts: Integers) -> int:
        """Return the total shots that `sample_gradient` takes on `n_rows` input rows, with `sample_counts[w]` gradient
        samples for each weight w.
        """
        values = self._count_shots_per_value(n_rows, sample_counts) * n_rows * len(self.observables.paulis)
        return 2 * sum(sample_counts[self._has_derivative].tolist()) + values

    def _measure_strings_and_shifts(
        self, rows: Floats, weights: Floats, draw: int, repeats: Integers | None = None, paulis: tuple[Pauli, ...] = ()
    ) -> tuple[Floats, Floats]:
        """Return the (rows, Pauli strings) expectation values, and the (2, rotations, rows, Pauli strings) shifted
        values.

        Each trainable rotation's angle is shifted by +-pi/2 around `weights`. The unshifted values are at
        `value_weights` if that attribute is set. `repeats` and `paulis` are passed to `measure_shifts`.
        """
        unshifted_rows = None if self.value_weights is None else self.plan.build_rows(rows, self.value_weights, draw)
        return self.measure_shifts(self.plan.build_rows(rows, weights, draw), repeats, paulis, unshifted_rows)

    def _sample_string_cotangents(self, values: Floats, cotangents: Cotangents, sample_counts: Integers) -> Floats:
        """Return the loss's (rows, Pauli strings) derivatives by the expectation values `values`, after adding shot
        noise.

        A linear loss gets `values` without noise. The shots of the whole gradient estimate are added to `shots_spent`.
        """
        if shots := self._count_shots_per_value(len(values), sample_counts):
            values = 2 * self._random.binomial(shots, (1 + values.clip(-1, 1)) / 2) / shots - 1
        string_cotangents = cotangents(self.observables.combine_expectations(values)) @ self.observables.coefficients.T
        self.shots_spent += self.count_sample_shots(len(values), sample_counts)
        return string_cotangents

    def _sum_weighted_outcomes(self, shifted: Floats, string_cotangents: Floats, derivatives: Floats) -> Floats:
        """Return weighted sums, over input rows and Pauli strings, of the parameter-shifted expectation values
        `shifted`.

        The shape is (2 shift signs, pairs of a gate angle and a weight). Each value is multiplied by the loss's
        derivative `string_cotangents` and by |d angle / d weight| from `derivatives`. A negative entry of `derivatives`
        swaps the two shift signs.
        """
        plus, minus = np.einsum("strw,tw,rw->str", shifted, self.light_cone_mask, string_cotangents)[
            :, self.chain.angles
        ]
        swapped = derivatives < 0
        return (np.abs(derivatives) * np.array([np.where(swapped, minus, plus), np.where(swapped, plus, minus)])).sum(
            axis=2
        )

    def sample_gradient(
        self, rows: Floats, weights: Floats, cotangents: Cotangents, sample_counts: Integers, draw: int
    ) -> tuple[Floats, Floats]:
        """Estimate the loss's gradient by `weights`, and return it with the variance of one sample for each weight.

        Weight w gets `sample_counts[w]` samples, each a pair of shots under the parameter shifts +-pi/2. `cotangents`
        maps the (rows, observables) expectation values to the loss's derivatives with respect to them.
        """
        values, shifted = self._measure_strings_and_shifts(rows, weights, draw)
        string_cotangents, derivatives = (
            self._sample_string_cotangents(values, cotangents, sample_counts),
            self.chain.compute_derivatives(rows, weights),
        )
        bounds = self.chain.sum_by_weight(
            ((self.light_cone_mask @ np.abs(string_cotangents).T)[self.chain.angles] * np.abs(derivatives)).sum(
                axis=1, dtype=np.float64
            )
        )
        shifted_sums = np.array(
            [
                self.chain.sum_by_weight(sums)
                for sums in self._sum_weighted_outcomes(shifted, string_cotangents, derivatives)
            ]
        )
        plus, minus = ((1 + shifted_sums / np.where(bounds > 0, bounds, 1)) / 2).clip(0, 1)

        # Half the difference of the two shots is -bound, 0 or bound.
        positive_probability, negative_probability = plus * (1 - minus), minus * (1 - plus)
        nonzero_counts = self._random.binomial(sample_counts, (positive_probability + negative_probability).clip(0, 1))
        positive_counts = self._random.binomial(
            nonzero_counts,
            positive_probability / np.maximum(positive_probability + negative_probability, np.finfo(float).tiny),
        )
        gradient = bounds * (2 * positive_counts - nonzero_counts) / sample_counts
        return gradient, (bounds**2 * nonzero_counts - sample_counts * gradient**2).clip(0) / np.maximum(
            sample_counts - 1, 1
        )


class RepeatedSampling(WeightedSampling):
    """Estimates gradients on a backend with a fixed shot count, by repeating each parameter-shift circuit until every
    weight has its requested number of samples.
    """

    def _count_repeats(self, n_rows: int, sample_counts: Integers) -> Integers:
        """Return how often to run each group of jointly shifted rotations, to reach each weight's `sample_counts`.

        Each run measures `n_rows` rows at the backend's fixed shot count.
        """
        chain = self.chain
        n_gates = np.bincount(chain.weights)[chain.weights]
        required_repeats = -(-sample_counts[chain.weights] // (n_gates * self.count_value_shots(n_rows)))
        repeats = np.ones(len(self.shift_mask), np.int64)
        np.maximum.at(repeats, self.groups[chain.angles], required_repeats)
        return repeats

    def count_sample_shots(self, n_rows: int, sample_counts: Integers) -> int:
        n_circuits = 1 + 2 * sum(self._count_repeats(n_rows, sample_counts).tolist())
        return n_circuits * self.count_value_shots(n_rows)

    def sample_gradient(
        self, rows: Floats, weights: Floats, cotangents: Cotangents, sample_counts: Integers, draw: int
    ) -> tuple[Floats, Floats]:
        """Estimate the loss's gradient by `weights`, and return it with the variance of one sample for each weight.

        The parameter-shift circuits are repeated until weight w has at least `sample_counts[w]` samples, each a pair of
        shots under the shifts +-pi/2.
        """
        chain, repeats = self.chain, self._count_repeats(len(rows), sample_counts)
        values, shifted = self._measure_strings_and_shifts(rows, weights, draw, repeats)
        string_cotangents = cotangents(self.observables.combine_expectations(values)) @ self.observables.coefficients.T
        derivatives = chain.compute_derivatives(rows, weights)
        plus, minus = self._sum_weighted_outcomes(shifted, string_cotangents, derivatives)

        term_repeats = repeats[self.groups[chain.angles]]
        shot_variances = np.einsum("strw,tw,rw->tr", 1 - shifted**2, self.light_cone_mask, string_cotangents**2).clip(
            0
        )[chain.angles]
        variance = chain.sum_by_weight(
            (shot_variances * derivatives**2).sum(axis=1) / (4 * np.maximum(term_repeats * self.shots - 1, 1))
        )
        return chain.sum_by_weight(plus - minus) / 2, variance * chain.sum_by_weight(
            term_repeats.astype(float) * self.count_value_shots(len(rows))
        )
