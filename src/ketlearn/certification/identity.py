"""The identity test for a collection of states."""

import copy
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.certification.collection import StateCollection, read_collection
from ketlearn.certification.moments import compute_min_mean_statistic, compute_moments, copies_needed
from ketlearn.certification.schur import SchurSampler
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import as_generator
from ketlearn.validation import check_choice, check_count, check_fraction, check_positive

_METHODS = ("exact", "moments")
_MAX_COPIES = 1e18


@dataclass(frozen=True)
class IdentityResult:
    """The outcome of `identity_test`, which decides whether a collection of quantum states are all equal.

    Attributes
    ----------
    identical : bool or None
        Whether the statistic is at most the threshold. None means inconclusive, because `max_copies` ran out.
    statistic : float
        An unbiased estimate of the mean squared Hilbert-Schmidt distance. It can be negative.
    copies : float
        The mean of the Poisson number of copies, as given or planned.
    copies_drawn : int
        The number of copies that this test drew.
    threshold : float
        The statistic above which the states are called different.
    variance : float
        The statistic's exact variance on these states. The verdict does not use it.
    method : str
        The `method` that was asked for.
    approximate : bool
        True for method="moments", where no measurement was simulated.
    sampler : {"identical", "qubits", "qudits", "normal approximation"}
        The algorithm that drew the outcome.
    """

    identical: bool | None
    statistic: float
    copies: float
    copies_drawn: int
    threshold: float
    variance: float
    method: str
    approximate: bool
    sampler: str


class _IdentityExperiment:
    """A simulated test of whether the quantum states of a collection are all equal. The number of state copies is
    Poisson distributed with mean `copies`.
    """

    def __init__(self, collection: StateCollection, copies: float, method: str, random_state: Any) -> None:
        if copies > _MAX_COPIES:
            raise ResourceError(
                f"copies={copies:.3g} exceeds the limit of {_MAX_COPIES:g}. Raise epsilon, or use fewer copies."
            )
        self.weights, self.copies = collection.probabilities, copies
        self.moments = compute_moments(collection, copies)
        exact = check_choice("method", method, _METHODS) == "exact"
        self.sampler = SchurSampler(collection.states, copies) if exact else None
        self.rng = as_generator(random_state)

    def check_feasibility(self, n_draws: int, copy_counts: Any = None) -> None:
        """Raise ResourceError if sampling the test statistic exactly `n_draws` more times would exceed a limit.

        `copy_counts` holds each state's number of copies. If it is None, they are drawn from a copy of the generator.
        """
        if self.sampler:
            rng = copy.deepcopy(self.rng)
            self.sampler.check_feasibility(
                lambda: rng.poisson(self.copies * self.weights) if copy_counts is None else copy_counts, rng, n_draws
            )

    def draw_copy_counts(self) -> Any:
        """Draw the Poisson number of copies of each state."""
        return self.rng.poisson(self.copies * self.weights)

    def draw_statistic(self, copy_counts: Any) -> float:
        """Draw the test statistic measured on `copy_counts[i]` copies of state i."""
        if self.sampler is None:
            return self.rng.normal(self.moments.mean, math.sqrt(self.moments.variance))
        blocks, joint = self.sampler.sample_contents(copy_counts, self.rng)
        # Dividing by the mean number of copies, not the number drawn, is what keeps this unbiased.
        return float(4 * ((blocks / self.weights).sum() - joint) / self.copies**2)


def identity_test(
    states: Any,
    probabilities: Any = None,
    epsilon: float = 0.25,
    delta: float = 1 / 3,
    copies: float | None = None,
    method: str = "exact",
    random_state: Any = None,
    *,
    max_copies: int | None = None,
) -> IdentityResult:
    """Decide whether the quantum `states` are all equal, or more than `epsilon` in mean trace distance from every
    single state (Fanizza et al., 2021).

    Parameters
    ----------
    states : list
        Two or more density matrices, state vectors, Qiskit states or circuits, all of one dimension.
    probabilities : array-like of shape (n_states,), optional
        The probability with which each state is drawn. By default they are equal.
    epsilon : float, default=0.25
        The least mean trace distance from any one state that the test must detect.
    delta : float, default=1/3
        The probability allowed to each kind of wrong verdict.
    copies : float, optional
        The mean of the Poisson number of copies. By default it is enough for `delta`; see `copies_needed`.
    method : {"exact", "moments"}, default="exact"
        Simulate the measurement, or draw from a normal distribution with the statistic's exact mean and variance.
    random_state : int, Generator or RandomState, optional
        Seeds the number of copies and the measurements.
    max_copies : int, optional
        A hard limit. A draw that needs more copies is inconclusive.

    Returns
    -------
    IdentityResult
        The verdict, the statistic and the copies used.

    Examples
    --------
    >>> identity_test([np.eye(2) / 2] * 3, random_state=0).identical
    True
    >>> identity_test([[1, 0], [0, 1]], random_state=0).identical
    False
    """
    epsilon, delta = check_fraction("epsilon", epsilon), check_fraction("delta", delta)
    collection = read_collection(states, probabilities)
    if copies is None:
        copies = copies_needed(len(collection.states), collection.dimension, epsilon, delta)
    experiment = _IdentityExperiment(collection, check_positive("copies", copies), method, random_state)
    copy_counts, threshold = (
        experiment.draw_copy_counts(),
        compute_min_mean_statistic(collection.dimension, epsilon) / 2,
    )
    exceeds_max_copies = max_copies is not None and copy_counts.sum() > check_count("max_copies", max_copies)
    experiment.check_feasibility(0 if exceeds_max_copies else 1, copy_counts)
    statistic = math.nan if exceeds_max_copies else experiment.draw_statistic(copy_counts)
    return IdentityResult(
        identical=None if exceeds_max_copies else statistic <= threshold,
        statistic=statistic,
        copies=copies,
        copies_drawn=int(copy_counts.sum()),
        threshold=threshold,
        variance=experiment.moments.variance,
        method=method,
        approximate=experiment.sampler is None,
        sampler=experiment.sampler.name if experiment.sampler else "normal approximation",
    )


def sample_statistic(
    states: Any,
    probabilities: Any = None,
    *,
    copies: float,
    draws: int = 1000,
    method: str = "exact",
    random_state: Any = None,
) -> Floats:
    """Draw the statistic of `identity_test` in many independent experiments.

    Parameters
    ----------
    states : list
        Two or more density matrices, state vectors, Qiskit states or circuits, all of one dimension.
    probabilities : array-like of shape (n_states,), optional
        The probability with which each state is drawn. By default they are equal.
    copies : float
        The mean of the Poisson number of copies.
    draws : int, default=1000
        The number of experiments.
    method : {"exact", "moments"}, default="exact"
        Simulate the measurement, or draw from a normal distribution with the statistic's exact mean and variance.
    random_state : int, Generator or RandomState, optional
        Seeds the number of copies and the measurements.

    Returns
    -------
    ndarray of shape (draws,)
        The statistic in each experiment.

    Examples
    --------
    >>> float(sample_statistic([[1, 0], [0, 1]], copies=100, random_state=0).mean().round(1))
    1.0
    """
    collection = read_collection(states, probabilities)
    experiment = _IdentityExperiment(collection, check_positive("copies", copies), method, random_state)
    draws = check_count("draws", draws, limit=10_000_000)
    experiment.check_feasibility(draws)
    return np.array([experiment.draw_statistic(experiment.draw_copy_counts()) for _ in range(draws)])
