"""Temporal information processing capacity (Suzuki, 2024, section 5.2.2)."""

from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import chi2
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.reservoirs.analysis.delays import MIN_DELAY, find_delay_limits, iter_input_terms
from ketlearn.reservoirs.analysis.terms import (
    Factor,
    Product,
    compute_expansion_coefficients,
    iter_products,
    whiten_states,
)
from ketlearn.reservoirs.base import as_columns
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_number, is_auto

_DEFAULT_MAX_TERMS = 2000
_STEPS_PER_TERM = 4
_N_SURROGATES = 5


class Term(NamedTuple):
    """One function of the history, and the capacity to compute it.

    Attributes
    ----------
    label : str
        Such as "P2(u[t]) P1(u[t-1]) x0[t-1]". P is a Legendre polynomial, and x a normalised state.
    capacity : float
        The fraction of its variance that a linear readout of the states can reconstruct, from 0 to 1.
    degree : int
        Its degree in the inputs.
    delay : int
        The delay of its oldest input.
    inputs : tuple of (int, int, int)
        The column, delay and power of each factor that is an input.
    states : tuple of (int, int, int)
        The same for each factor that is a past state. A time-invariant term has none.
    """

    label: str
    capacity: float
    degree: int
    delay: int
    inputs: tuple[Factor, ...]
    states: tuple[Factor, ...]


@dataclass(frozen=True, eq=False)
class Capacity:
    """The result of `capacity`. An entry of the four arrays is NaN if none of its terms was evaluated.

    Attributes
    ----------
    rank : int
        The number of independent states, which the total cannot pass.
    threshold : float
        Smaller capacities were dropped as not significant.
    time_invariant : ndarray of shape (max_degree + 1,)
        The capacity for functions of the inputs alone, by degree from 0.
    time_variant : ndarray of shape (max_degree + 1,)
        The capacity for terms that also hold past states, by degree in the inputs.
    by_delay : ndarray of shape (max_degree + 1, max_delay + 1)
        The time-invariant capacity, by degree and by the delay of each term's oldest input.
    variant_by_delay : ndarray of shape (max_degree + 1, max_delay + 1)
        The same for the time-variant capacity.
    terms : list of Term
        The terms above the threshold, largest first.
    n_terms : int
        How many terms were tried.
    complete : bool
        False if some of the requested terms were not evaluated, and could have capacity.
    total : float
        The sum of all evaluated capacities.
    """

    rank: int
    threshold: float
    time_invariant: Floats
    time_variant: Floats
    by_delay: Floats = field(repr=False)
    variant_by_delay: Floats = field(repr=False)
    terms: list[Term] = field(repr=False)
    n_terms: int
    complete: bool

    @property
    def total(self) -> float:
        """The total capacity: the sum of `time_invariant` and `time_variant` over all evaluated degrees."""
        return float(np.nansum(self.time_invariant) + np.nansum(self.time_variant))


def _format_term_label(product: Product, n_inputs: int) -> str:
    """Return a label such as "P2(u[t]) x0[t-1]" for `product`. Inputs are numbered only if `n_inputs` exceeds 1."""

    def format_delay(delay: int) -> str:
        return f"[t-{delay}]" if delay else "[t]"

    inputs = [
        f"P{power}(u{column if n_inputs > 1 else ''}{format_delay(delay)})" for column, delay, power in product.inputs
    ]
    states = [
        f"x{column}{format_delay(delay)}{f'^{power}' if power > 1 else ''}" for column, delay, power in product.states
    ]
    return " ".join(inputs + states)


def validate_aligned_series(states: ArrayLike, inputs: ArrayLike, max_delay: int) -> tuple[Floats, Floats]:
    """Return `states` and `inputs` as 2-D arrays. Raise ValueError unless their lengths match and allow `max_delay`."""
    X = check_array(as_columns(states), dtype=np.float64, input_name="states")
    u = check_array(as_columns(inputs), dtype=np.float64, input_name="u")
    if len(X) != len(u):
        raise ValueError(f"There must be a row of states after each input, but there are {len(X)} and {len(u)}.")
    if len(X) < max_delay + 2 * _STEPS_PER_TERM:
        raise ValueError(
            f"Delays up to {max_delay} need at least {max_delay + 2 * _STEPS_PER_TERM} steps, not {len(X)}."
        )
    return X, u


def check_max_delay(max_delay: Any) -> int:
    """Return `max_delay`, or the delay from which "auto" starts."""
    return MIN_DELAY if is_auto(max_delay) else check_count('max_delay ("auto" or a count)', max_delay, 0)


def resolve_max_terms(max_terms: Any, n_steps: int) -> int:
    """Return the limit on the term count for a series of `n_steps`: `max_terms`, checked, or the default for "auto"."""
    if is_auto(max_terms):
        return min(_DEFAULT_MAX_TERMS, n_steps // _STEPS_PER_TERM)
    if check_count('max_terms ("auto" or a count)', max_terms) > n_steps // 2:
        raise ValueError(f"max_terms={max_terms} would fit {n_steps} steps by chance; the limit is {n_steps // 2}.")
    required_bytes = 8 * max_terms * (3 * max_terms + 4096)
    require_memory(required_bytes, resolve_memory_limit(), f"A basis of {max_terms:,} terms", "Lower max_terms.")
    return int(max_terms)


def _tabulate_capacities(terms: list[Product], values: Floats, shape: tuple[int, int], fill_value: float) -> Floats:
    """Return the sums of `values`, the capacities of the polynomial `terms`, in an array of shape (2, *shape).

    Its axes are whether a term involves past states, its input degree and its delay. A cell with none of `terms`
    holds `fill_value`.
    """
    tables = np.full((2, *shape), np.nan)
    tables[0, 0] = 0  # The states are centred, so the constant term has no capacity.
    for term, value in zip(terms, values, strict=True):
        cell = int(bool(term.states)), term.degree, term.delay
        tables[cell] = value if np.isnan(tables[cell]) else tables[cell] + value
    return np.nan_to_num(tables, nan=fill_value)


def capacity(
    states: ArrayLike,
    inputs: ArrayLike,
    max_degree: int = 3,
    max_delay: int | str = "auto",
    state_degree: int = 1,
    state_delay: int = 1,
    *,
    threshold: str | float = "chi2",
    significance: float = 1e-4,
    factor: float = 2.0,
    max_terms: int | str = "auto",
    noise_floor: float = 1e-12,
    random_state: Any = 0,
) -> Capacity:
    """Find which polynomials of past inputs, and of past states, a linear readout of these states can compute.

    This is the temporal information processing capacity (Suzuki, 2024, section 5.2.2).

    Parameters
    ----------
    states : array of shape (steps,) or (steps, n_states)
        Row t follows input t. Any record serves: a reservoir's, a device's, or a task's own target.
    inputs : array of shape (steps,) or (steps, n_inputs)
        The inputs that drove the states.
    max_degree : int, default=3
        The highest degree of a term in the inputs.
    max_delay : "auto" or int, default="auto"
        The longest delay of an input. Delays start at 0. "auto" extends each degree's delays, from 10, until its
        capacity ends. It evaluates time-variant terms only if the input terms also end below `max_degree`, since
        past states would otherwise absorb the capacity of the omitted ones. An int truncates there regardless.
    state_degree : int, default=1
        The highest degree of a term in past states. 0 leaves the time-variant terms out.
    state_delay : int, default=1
        The longest delay of a past state. Delays start at 1.
    threshold : "chi2", "surrogate" or float, default="chi2"
        `factor` times the chi-squared value that chance passes with probability `significance`; `factor` times the
        largest capacity of any term on five shuffles of the steps; or this number.
    significance : float, default=1e-4
        The probability with which chance passes the chi-squared value.
    factor : float, default=2.0
        Multiplies the "chi2" or "surrogate" threshold.
    max_terms : "auto" or int, default="auto"
        The limit on the term count, which omits high degrees first. "auto" is a quarter of the steps, up to 2,000.
    noise_floor : float, default=1e-12
        Combinations of states whose standard deviation is smaller do not count towards the rank.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the shuffles of "surrogate".

    Returns
    -------
    Capacity
        The capacity of each term, and its sums by degree and by delay.

    Examples
    --------
    >>> u = np.random.default_rng(0).uniform(-1, 1, 5000)
    >>> result = capacity(np.column_stack([u, u * np.roll(u, 1)]), u)
    >>> result.rank, result.time_invariant.round(1), result.terms[1].label
    (2, array([0., 1., 1., 0.]), 'P1(u[t]) P1(u[t-1])')
    """
    check_count("max_degree", max_degree)
    check_count("state_degree", state_degree, 0)
    base_delay = check_max_delay(max_delay)
    warmup_steps = max(base_delay, check_count("state_delay", state_delay, 0) * (state_degree > 0))
    check_number("noise_floor", noise_floor, 0)
    check_number("significance", significance, 1e-300, 1)
    check_number("factor", factor, 0)
    if isinstance(threshold, str):
        check_choice("threshold", threshold, ("chi2", "surrogate"))
    X, u = validate_aligned_series(states, inputs, warmup_steps)
    limit = resolve_max_terms(max_terms, len(X) - warmup_steps)
    max_delays, has_state_terms = [base_delay] * max_degree, True
    if is_auto(max_delay):
        max_delays, has_state_terms = find_delay_limits(X, u, max_degree, limit, noise_floor)
    warmup_steps = max(warmup_steps, *max_delays)
    n_steps = len(X) - warmup_steps
    X = whiten_states(X, warmup_steps, noise_floor)
    rank = X.shape[1]

    state_degree *= state_delay > 0
    requested = iter_products(u.shape[1], max_degree, base_delay, rank, state_degree * has_state_terms, state_delay)
    if is_auto(max_delay):
        state_terms = (term for term in requested if term.states) if state_degree and has_state_terms else ()
        requested = chain(iter_input_terms(u.shape[1], max_delays), state_terms)
    evaluated = list(islice(requested, limit + 1)) if rank else []
    complete = len(evaluated) <= limit and (has_state_terms or not state_degree)
    evaluated = sorted(evaluated[:limit], key=lambda product: np.inf if product.states else product.degree)
    rng = check_random_state(random_state)
    copies = [
        X[warmup_steps:],
        *(rng.permutation(X[warmup_steps:]) for _ in range(_N_SURROGATES * (threshold == "surrogate"))),
    ]
    coefficients = compute_expansion_coefficients(np.hstack(copies), u, X, evaluated)
    capacities = np.square(coefficients).reshape(len(evaluated), len(copies), rank).sum(axis=2)
    if threshold == "chi2":
        min_capacity = factor * chi2.isf(significance, max(rank, 1)) / n_steps
    elif threshold == "surrogate":
        min_capacity = factor * capacities[:, 1:].max(initial=0)
    else:
        min_capacity = check_number("threshold", threshold, 0)

    values = np.where(capacities[:, 0] > min_capacity, capacities[:, 0], 0)
    terms = [
        Term(_format_term_label(product, u.shape[1]), value, product.degree, product.delay, *product)
        for product, value in zip(evaluated, values.tolist(), strict=True)
        if value
    ]
    terms.sort(key=lambda term: -term.capacity)
    values *= min(1.0, (1 - 1e-14) * rank / (values.sum() or 1))  # Rounding must not carry the total past the rank.
    # If the rest of the rank is under the threshold, every term that was not evaluated is known to be dropped.
    is_exhausted = bool(rank - values.sum() <= max(min_capacity, 1e-9))
    complete = complete or is_exhausted
    tables = _tabulate_capacities(
        evaluated, values, (max_degree + 1, max(max_delays) + 1), 0.0 if is_exhausted else np.nan
    )
    by_degree = np.where(np.isnan(tables).all(axis=2), np.nan, np.nansum(tables, axis=2))
    return Capacity(
        rank, float(min_capacity), by_degree[0], by_degree[1], tables[0], tables[1], terms, len(evaluated), complete
    )
