"""Find how far back the input terms of a capacity analysis must reach."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import numpy as np
from scipy.stats import chi2

from ketlearn.arrays import Floats
from ketlearn.reservoirs.analysis.terms import Product, compute_expansion_coefficients, iter_monomials, whiten_states

MIN_DELAY = 10
# The memory of a degree has ended once this many successive delays have no significant term.
_EMPTY_DELAY_COUNT = 3
_SIGNIFICANCE, _THRESHOLD_FACTOR = 1e-4, 2.0


class DelayLimits(NamedTuple):
    """The result of `find_delay_limits`: how far back the input terms of each degree must reach."""

    max_delays: list[int]
    """The longest delay to evaluate for each degree, from degree 1."""
    is_converged: bool
    """Whether the significant terms end before both the longest delay scanned and the highest degree."""


def iter_input_terms(n_inputs: int, max_delays: Sequence[int]) -> Iterator[Product]:
    """Yield the polynomials of `n_inputs` past input columns, with delays up to `max_delays[degree - 1]`.

    The order decides what a limit on the term count omits: linear terms, then the other degrees up to `MIN_DELAY`,
    then their longer delays, alternating between the degrees.
    """

    def iter_degree(degree: int, min_delay: int, max_delay: int) -> Iterator[Product]:
        terms = (Product(factors, ()) for factors in iter_monomials(degree, n_inputs, range(max_delay + 1)))
        return (term for term in terms if term.delay >= min_delay)

    nonlinear = list(enumerate(max_delays[1:], 2))
    yield from iter_degree(1, 0, max_delays[0])
    yield from chain.from_iterable(iter_degree(degree, 0, min(delay, MIN_DELAY)) for degree, delay in nonlinear)
    for terms in zip_longest(*(iter_degree(degree, MIN_DELAY + 1, delay) for degree, delay in nonlinear)):
        yield from filter(None, terms)


def _scan_terms(states: Floats, inputs: Floats, terms: list[Product], noise_floor: float) -> tuple[list[Product], bool]:
    """Return those `terms` (polynomials of past `inputs`) that a linear readout of `states` fits significantly.

    The second result is whether the capacities of `terms` sum to the rank of `states`, so that no other term can
    have any. Directions of `states` with a standard deviation below `noise_floor` are ignored.
    """
    warmup_steps = max(term.delay for term in terms)
    targets = whiten_states(states, warmup_steps, noise_floor)[warmup_steps:]
    step_count, rank = targets.shape
    capacities = np.square(compute_expansion_coefficients(targets, inputs, inputs[:, :0], terms)).sum(axis=1)
    threshold = _THRESHOLD_FACTOR * chi2.isf(_SIGNIFICANCE, max(rank, 1)) / step_count
    significant = [term for term, value in zip(terms, capacities, strict=True) if value > threshold]
    return significant, rank - capacities.sum() < 1e-9


def _find_required_delay(terms: list[Product], degree: int) -> int:
    """Return the longest delay among the `terms` of `degree`, plus `_EMPTY_DELAY_COUNT`, and at least `MIN_DELAY`."""
    delays = [term.delay + _EMPTY_DELAY_COUNT for term in terms if term.degree == degree]
    return max([MIN_DELAY, *delays])


def find_delay_limits(
    states: Floats, inputs: Floats, max_degree: int, max_term_count: int, noise_floor: float
) -> DelayLimits:
    """Return, for each polynomial degree up to `max_degree`, how many steps back `states` remember `inputs`.

    At most `max_term_count` polynomials of past inputs are tested. Directions of `states` with a standard deviation
    below `noise_floor` are ignored.
    """
    n_inputs, degrees = inputs.shape[1], range(1, max_degree + 1)
    scanned_delay = max(MIN_DELAY, min(max_term_count // (2 * n_inputs), len(inputs) // 4))
    linear_terms = list(islice(iter_input_terms(n_inputs, [scanned_delay]), max_term_count))
    significant, is_exhausted = _scan_terms(states, inputs, linear_terms, noise_floor)
    linear_delay = min(_find_required_delay(significant, 1), scanned_delay)
    scanned_delays = [linear_delay, *[scanned_delay] * (max_degree - 1)]
    terms = list(islice(iter_input_terms(n_inputs, scanned_delays), max_term_count))
    if not is_exhausted:
        significant, is_exhausted = _scan_terms(states, inputs, terms, noise_floor)

    required_delays = [_find_required_delay(significant, degree) for degree in degrees]
    max_delays = [min(delay, scanned_delay) for delay in required_delays]
    reached_delays = [max((term.delay for term in terms if term.degree == degree), default=-1) for degree in degrees]
    reached_delays[0] = linear_terms[-1].delay
    has_delays_ended = all(np.less_equal(required_delays, reached_delays))
    has_degrees_ended = all(term.degree < max_degree for term in significant)
    return DelayLimits(max_delays, is_exhausted or (has_delays_ended and has_degrees_ended))
