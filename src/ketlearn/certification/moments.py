"""The estimator's exact mean and variance, and the copies that they imply."""

import math
from typing import Any, NamedTuple

import numpy as np

from ketlearn.certification.collection import StateCollection, read_collection
from ketlearn.validation import check_count, check_fraction, check_positive


class Moments(NamedTuple):
    """The mean and variance of the identity test's statistic.

    Attributes
    ----------
    mean : float
        The mean squared Hilbert-Schmidt distance between two drawn states.
    variance : float
        The variance of the statistic about that mean.
    """

    mean: float
    variance: float


def compute_min_mean_statistic(dimension: int, epsilon: float) -> float:
    """Return the minimum mean of the identity test's statistic, for states of `dimension` that are `epsilon` from every
    single state in mean trace distance.
    """
    return 8 * epsilon**2 / dimension


def copies_needed(n_states: int, dimension: int, epsilon: float = 0.25, delta: float = 1 / 3) -> int:
    """Return the number of state copies with which each error probability of `identity_test` is at most `delta`, by
    Cantelli's inequality.

    Parameters
    ----------
    n_states : int
        The number of states in the collection.
    dimension : int
        The dimension of each state, such as 2 for a qubit.
    epsilon : float, default=0.25
        The least mean trace distance from any one state that the test must detect.
    delta : float, default=1/3
        The probability allowed to each kind of wrong verdict.

    Returns
    -------
    int
        The mean number of copies, over all the states together.

    Examples
    --------
    >>> copies_needed(n_states=4, dimension=2)
    268
    """
    n_states, dimension = check_count("n_states", n_states), check_count("dimension", dimension)
    odds = 32 * (1 / check_fraction("delta", delta) - 1)
    root = odds / 2 + math.sqrt(odds**2 / 4 + odds * (n_states - 1))
    return math.ceil(round(root / compute_min_mean_statistic(dimension, check_fraction("epsilon", epsilon)), 9))


def compute_moments(collection: StateCollection, copies: float) -> Moments:
    """Return the exact mean and variance of the identity test's statistic for `collection`, with a Poisson mean of
    `copies` state copies.
    """
    states, weights, _ = collection
    offsets = states - np.tensordot(weights, states, 1)
    mean = 2 * weights @ (np.abs(offsets) ** 2).sum(axis=(1, 2))
    skew = float(weights @ ((states @ offsets) * offsets.conj()).real.sum(axis=(1, 2)))
    return Moments(float(mean), float(8 * (len(states) - 1) / copies**2 + 16 * max(skew, 0) / copies))


def statistic_moments(states: Any, probabilities: Any = None, *, copies: float) -> Moments:
    """Compute the exact mean and variance of the statistic of `identity_test`.

    Parameters
    ----------
    states : list
        Two or more density matrices, state vectors, Qiskit states or circuits, all of one dimension.
    probabilities : array-like of shape (n_states,), optional
        The probability with which each state is drawn. By default they are equal.
    copies : float
        The mean of the Poisson number of copies.

    Returns
    -------
    Moments
        The mean and the variance.

    Examples
    --------
    >>> np.round(statistic_moments([[1, 0], [0, 1]], copies=100), 4)
    array([1.    , 0.0408])
    """
    return compute_moments(read_collection(states, probabilities), check_positive("copies", copies))
