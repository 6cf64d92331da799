"""The Fisher kernel from each weight's exact term, as the Hadamard tests of a device would estimate it."""

from collections.abc import Callable

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.protocols import FisherForm
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.requests import FisherKernelValues, get_operand_batches
from ketlearn.circuits.derivatives import WeightOccurrences
from ketlearn.noise.insertion import combine_readout_errors, compute_survival_probability
from ketlearn.runtime.sampling import (
    estimate_mean_variance,
    estimate_product_variance,
    estimate_squared_mean,
    sample_signs,
)

TermFunction = Callable[[int, list[Floats]], tuple[Floats, list[Floats]]]
"""Takes a weight index and each operand's (occurrences, rows) angle derivatives.

Returns Re <f(x)|f(y)> for each pair of rows and, for a centred form, each operand's <0|f>.
"""


class VarianceForm(FisherForm):
    """Requests the estimated shot variance of a `FisherForm`'s values. With one seed, both use the same draws."""

    __slots__ = ()


def sum_hadamard_tests(
    request: FisherKernelValues, context: SimulationContext, chain: WeightOccurrences, compute_term: TermFunction
) -> Floats:
    """Return the Fisher kernel of `request` as a sum of Hadamard tests, one for each weight of `chain`.

    `compute_term` gives each test's exact value, to which the noise and shots of `context` are applied. If the
    request's form is a `VarianceForm` and there are shots, return the estimated variances instead.
    """
    batches, form, keys = (
        get_operand_batches(request),
        request.form,
        context.make_row_keys(request.batch, request.right),
    )
    derivatives = [
        np.broadcast_to(chain.compute_derivatives(batch.rows, batch.weights), (len(chain.angles), len(batch.rows)))
        for batch in batches
    ]
    offset, contrast = combine_readout_errors(
        context.noise, request.batch.n_qubits
    )  # The ancilla follows the map's qubits.
    contrast *= compute_survival_probability(context.noise)

    def compute_expected_outcomes(exact: Floats, bound: Floats) -> Floats:
        return offset + contrast * np.divide(exact, bound, out=np.zeros_like(bound), where=bound > 0)

    total = np.zeros((len(keys[0]), len(keys[1])))
    sums_variances = isinstance(form, VarianceForm) and bool(context.shots)
    for weight, occurrences in chain.group_by_weight().items():
        if not form.metric[weight]:
            continue
        term, generator_values = compute_term(weight, derivatives)
        # Each shot picks an occurrence on either side in proportion to its derivative, so an outcome is +-bound.
        operand_bounds = [np.abs(operand_derivatives[occurrences]).sum(axis=0) for operand_derivatives in derivatives]
        bound = np.outer(operand_bounds[0], operand_bounds[-1])
        term = compute_expected_outcomes(term, bound)
        context.sample_pair_signs(term, keys[0] + np.uint64(weight), keys[1] + np.uint64(weight))
        bound *= form.metric[weight]
        if form.centered:
            measured = [
                compute_expected_outcomes(value, operand_bound)[:, None]
                for value, operand_bound in zip(generator_values, operand_bounds, strict=True)
            ]
            for operand_outcomes, streams in zip(measured if context.shots else (), keys, strict=False):
                sample_signs(operand_outcomes, streams, np.array([weight], np.uint64), context.shots)
        if sums_variances:
            variance = estimate_mean_variance(term, context.shots)
            if form.centered:
                variance += estimate_product_variance(
                    measured[0], measured[-1].T, keys[0][:, None] == keys[1], context.shots
                )
            total += bound**2 * variance
            continue
        if form.centered:
            products = measured[0] * measured[-1].T
            if not request.right:
                np.fill_diagonal(products, estimate_squared_mean(measured[0][:, 0], context.shots))
            term -= products
        total += np.multiply(term, bound, out=term)
    return total
