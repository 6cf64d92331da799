"""Durr and Hoyer's maximum finding."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ketlearn.amplitude.grover import search_maxima
from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.distributions import as_array, as_generator, draw_key
from ketlearn.runtime.threads import call_interruptibly
from ketlearn.validation import check_fraction, check_positive

_INTERRUPTIBLE_STEP_COUNT = 1 << 24


@dataclass(frozen=True)
class Maximum:
    """The greatest entry that quantum maximum finding found, and the cost in oracle calls.

    Attributes
    ----------
    index : int
        The position of the entry.
    value : float
        The entry itself.
    oracle_calls : int
        Reads of an entry or their inverses. An attempt of j Grover steps takes 2j + 1.
    classical_calls : int
        Reads that a classical search takes: one for each entry.
    """

    index: int
    value: float
    oracle_calls: int
    classical_calls: int


def resolve_search_budget(n_items: int, budget: float | None) -> float:
    """Return the Grover steps allowed in one run of maximum finding over `n_items` values: `budget`, or if None enough
    to find the maximum half of the time.
    """
    if budget is None:
        return 22.5 * math.sqrt(n_items) + 1.4 * math.log2(n_items) ** 2
    return check_positive("budget", budget)


def search_row_maxima(
    values: Floats, weights: Floats, n_items: int, budget: float, runs: int, rng: np.random.Generator
) -> tuple[Integers, int]:
    """Search each row of `values` for its maximum. Return the best column index of each row, and the oracle calls.

    `weights` holds each entry's probability in the prepared state. Each of `runs` runs takes at most `budget` Grover
    steps.
    """
    order = np.argsort(-values, axis=1)
    rows = np.arange(len(values))[:, None]
    cumulative = weights[rows, order].cumsum(axis=1)
    arguments = draw_key(rng), values[rows, order], cumulative, n_items, budget, runs
    best_ranks, calls = call_interruptibly(
        search_maxima, *arguments, is_long=len(values) * runs * budget > _INTERRUPTIBLE_STEP_COUNT
    )
    return order[rows[:, 0], best_ranks], calls


def find_maximum(values: Any, delta: float = 0.05, random_state: Any = None, *, budget: float | None = None) -> Maximum:
    """Find the greatest of N values in about sqrt(N) oracle calls (Durr and Hoyer, 1996).

    Parameters
    ----------
    values : array-like of shape (n_values,)
        The numbers to search.
    delta : float, default=0.05
        The probability of missing the maximum, with the default `budget`.
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    budget : float, optional
        Grover steps allowed to each run. The default finds the maximum in at least half of the runs.

    Returns
    -------
    Maximum
        The best entry found, and the oracle calls.

    Examples
    --------
    >>> find_maximum([3, 1, 4, 1, 5, 9, 2, 6], random_state=0).index
    5
    """
    values = as_array("values", values)
    if values.ndim != 1:
        raise ValueError(f"values must be a list of numbers, not an array of shape {values.shape}.")
    size, runs = len(values), math.ceil(-math.log2(check_fraction("delta", delta)))
    weights, rng = np.full((1, size), 1 / size), as_generator(random_state)
    (index,), calls = search_row_maxima(values[None], weights, size, resolve_search_budget(size, budget), runs, rng)
    return Maximum(int(index), float(values[index]), calls, size)
