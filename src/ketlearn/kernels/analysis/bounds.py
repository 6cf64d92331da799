"""How shots and noise weaken a kernel's generalisation bound."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.kernels.alignment import check_gram
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_count, check_fraction, check_number, check_shots


class GeneralizationBound(NamedTuple):
    """The generalisation bound for noisy kernels of Wang et al. (2021), without its hidden constants and logarithms.

    Attributes
    ----------
    c1 : float
        y K^-1 y, for the exact Gram matrix K.
    c2 : float
        The theorem's measure of how far the least eigenvalue of K stands above the noise.
    ideal : float
        sqrt(c1 / n): the bound for n rows with an exact kernel.
    noise : float
        sqrt(n / (c2 sqrt(m))), for m shots. It is infinite when c2 is 0: the theorem then promises nothing.
    least_shots : float
        Above this many shots c2 is positive. It is infinite when no number of shots offsets the noise.
    total : float
        The sum of `ideal` and `noise`.
    """

    c1: float
    c2: float
    ideal: float
    noise: float
    least_shots: float

    @property
    def total(self) -> float:
        """The whole bound: the sum of the terms `ideal` and `noise`."""
        return self.ideal + self.noise


def generalization_bound(
    gram: ArrayLike, y: ArrayLike, shots: int, n_qubits: int, depolarizing: float = 0.0, delta: float = 0.05
) -> GeneralizationBound:
    """Bound the generalisation error of a fidelity kernel under shots and noise (Wang et al., 2021, Theorem 1).

    Parameters
    ----------
    gram : array-like of shape (n_rows, n_rows)
        The exact fidelities. The matrix must be invertible.
    y : array-like of shape (n_rows,)
        Numeric labels, such as -1 and 1.
    shots : int
        The shots for each entry.
    n_qubits : int
        The width of the feature map.
    depolarizing : float, default=0.0
        The total probability of global depolarising noise.
    delta : float, default=0.05
        The probability with which the bound may fail.

    Returns
    -------
    GeneralizationBound
        The bound's terms, without its hidden constants.

    Examples
    --------
    >>> bound = generalization_bound(np.eye(4), [1, -1, 1, -1], shots=10**6, n_qubits=2)
    >>> round(bound.ideal, 3), round(bound.noise, 3)
    (1.0, 0.087)
    """
    spectrum, vectors = interruptible_linalg.eigh(check_gram(gram))
    labels, n = np.asarray(y), len(spectrum)
    if labels.shape != (n,) or labels.dtype.kind not in "iuf":
        raise ValueError(f"y must be {n} numbers, such as -1 and 1.")
    sqrt_shots = math.sqrt(check_shots("shots", shots))
    bias = check_number("depolarizing", depolarizing, 0, 1) * (1 + 0.5 ** (check_count("n_qubits", n_qubits) + 1))
    deviation_bound = math.sqrt(math.log(4 * n**2 / check_fraction("delta", delta)) / 2)
    min_eigenvalue = float(spectrum[0])  # 1 / c_W
    if min_eigenvalue <= 1e-12 * spectrum[-1]:
        raise ValueError("The theorem needs an invertible Gram matrix. Use fewer rows, with no duplicates.")
    c1 = float(((vectors.T @ labels) ** 2 / spectrum).sum())
    c2 = max(min_eigenvalue**2 / (deviation_bound + sqrt_shots * bias) - n * min_eigenvalue / sqrt_shots, 0.0)
    noise = math.sqrt(n / (c2 * sqrt_shots)) if c2 else math.inf
    least_shots = (n * deviation_bound / (min_eigenvalue - n * bias)) ** 2 if min_eigenvalue > n * bias else math.inf
    return GeneralizationBound(c1, c2, math.sqrt(c1 / n), noise, least_shots)
