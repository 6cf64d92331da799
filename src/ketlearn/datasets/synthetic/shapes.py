"""Small classification tasks, after Suzuki (2024, Fig. 4.3 and Eq. 4.47).

The original points are not published, so these match only their shapes and sizes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_number

LabelledData = tuple[Floats, Integers]
_MAX_ROUNDS = 1000


def draw_balanced_sample(draw_rows: Callable[[int], LabelledData], n_samples: int) -> LabelledData:
    """Return (X, y) of `n_samples` rows with the alternating labels 1 and -1, by rejection sampling.

    `draw_rows(count)` returns random rows and their labels, and rows labelled 0 are discarded. Raise ValueError
    if a class is still incomplete after `_MAX_ROUNDS` draws.
    """
    y = np.where(np.arange(check_count("n_samples", n_samples, 2)) % 2, -1, 1)
    pools: dict[int, list[Floats]] = {1: [], -1: []}
    for _ in range(_MAX_ROUNDS):
        rows, labels = draw_rows(max(n_samples, 256))
        for label, pool in pools.items():
            pool.extend(rows[labels == label][: (y == label).sum() - len(pool)])
        if sum(map(len, pools.values())) == n_samples:
            return np.array([pools[label][k // 2] for k, label in enumerate(y)]), y
    raise ValueError(f"One class is too rare to draw n_samples={n_samples} balanced rows in {_MAX_ROUNDS:,} rounds.")


def _sample_by_score_sign(
    score: Callable[[Any, Any], Any], margin: float, n_samples: int, random_state: Any
) -> LabelledData:
    """Return (X, y) of `n_samples` points in [-1, 1]^2, labelled by the sign of `score(x0, x1)`.

    The classes are balanced. Points whose absolute score is at most `margin` are discarded.
    """
    random = check_random_state(random_state)

    def draw_rows(count: int) -> LabelledData:
        X = random.uniform(-1, 1, (count, 2))
        scores = score(*X.T)
        return X, np.where(np.abs(scores) > margin, np.sign(scores), 0)

    return draw_balanced_sample(draw_rows, n_samples)


def make_circle(n_samples: int = 100, random_state: Any = None) -> LabelledData:
    """Generate two classes: a disc, and the square around it.

    Parameters
    ----------
    n_samples : int, default=100
        The number of points. The classes alternate.
    random_state : int, Generator or RandomState, optional
        Seeds the points.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        The points, in [-1, 1]^2.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> X, y = make_circle(6, random_state=0)
    >>> X.shape, y.tolist()
    ((6, 2), [1, -1, 1, -1, 1, -1])
    """
    return _sample_by_score_sign(lambda a, b: 0.6 - np.hypot(a, b), 0.05, n_samples, random_state)


def make_exp(n_samples: int = 100, random_state: Any = None) -> LabelledData:
    """Generate two classes on the two sides of an exponential curve.

    Parameters
    ----------
    n_samples : int, default=100
        The number of points. The classes alternate.
    random_state : int, Generator or RandomState, optional
        Seeds the points.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        The points, in [-1, 1]^2.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> X, y = make_exp(6, random_state=0)
    >>> X.shape, y.tolist()
    ((6, 2), [1, -1, 1, -1, 1, -1])
    """
    return _sample_by_score_sign(lambda a, b: b - (np.exp(2 * a) / 3 - 0.6), 0.05, n_samples, random_state)


def make_xor(n_samples: int = 100, random_state: Any = None) -> LabelledData:
    """Generate two classes, each of which fills two opposite quadrants.

    Parameters
    ----------
    n_samples : int, default=100
        The number of points. The classes alternate.
    random_state : int, Generator or RandomState, optional
        Seeds the points.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        The points, in [-1, 1]^2.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> X, y = make_xor(6, random_state=0)
    >>> X.shape, y.tolist()
    ((6, 2), [1, -1, 1, -1, 1, -1])
    """
    return _sample_by_score_sign(lambda a, b: a * b, 0.01, n_samples, random_state)


def make_moon(n_samples: int = 100, random_state: Any = None) -> LabelledData:
    """Generate two classes on interleaved half circles.

    Parameters
    ----------
    n_samples : int, default=100
        The number of points. The classes alternate.
    random_state : int, Generator or RandomState, optional
        Seeds the points.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        The points, in [-1, 1]^2.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> X, y = make_moon(6, random_state=0)
    >>> X.shape, y.tolist()
    ((6, 2), [1, -1, 1, -1, 1, -1])
    """
    random = check_random_state(random_state)
    y = np.where(np.arange(check_count("n_samples", n_samples, 2)) % 2, -1, 1)
    angles = random.uniform(0, np.pi, n_samples)
    arcs = y[:, None] * np.column_stack([np.cos(angles) - 0.5, np.sin(angles) - 0.25])
    return ((arcs + random.normal(0, 0.1, arcs.shape)) / [1.75, 1.0]).clip(-1, 1), y


def make_sine(
    n_samples: int = 100, frequency: float = 2.0, phase: float = 0.3, random_state: Any = None
) -> LabelledData:
    """Generate one column, labelled by the sign of sin(frequency * x + phase).

    Parameters
    ----------
    n_samples : int, default=100
        The number of points.
    frequency : float, default=2.0
        The angular frequency of the wave. A higher one makes the task harder.
    phase : float, default=0.3
        The phase of the wave, in radians.
    random_state : int, Generator or RandomState, optional
        Seeds the points.

    Returns
    -------
    X : ndarray of shape (n_samples, 1)
        The points, uniform in [-pi, pi).
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> make_sine(4, random_state=0)[0].shape
    (4, 1)
    """
    x = check_random_state(random_state).uniform(-np.pi, np.pi, check_count("n_samples", n_samples))
    wave = np.sin(check_number("frequency", frequency) * x + check_number("phase", phase))
    return x[:, None], np.where(wave < 0, -1, 1)
