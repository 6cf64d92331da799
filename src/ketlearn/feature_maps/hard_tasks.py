"""Maps for tasks with a proven quantum advantage. They return amplitudes and no circuit, so they need a simulator."""

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.circuits.batches import StateBatch
from ketlearn.datasets.synthetic.hard_tasks import compute_forrelation_states, list_generator_powers
from ketlearn.feature_maps.base import FeatureMap, check_rows
from ketlearn.feature_maps.elementary import check_bits
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_count


def _check_state_memory(n_rows: int, n_qubits: int) -> None:
    """Raise ResourceError if `n_rows` state vectors of `n_qubits` qubits exceed the memory limit."""
    operation_name = f"Holding {n_rows:,} states of {n_qubits} qubits"
    require_memory(
        24 * n_rows << n_qubits, resolve_memory_limit(), operation_name, "Use fewer rows or a smaller problem."
    )


class DiscreteLogMap(FeatureMap):
    """Encodes an integer x as the uniform superposition of |x * generator**i mod prime>, for i below 2**k.

    Two rows overlap when their logarithms are within 2**k, though no logarithm is ever taken. By default
    2**k is about an eighth of the prime.

    Parameters
    ----------
    prime : int, default=8191
        The modulus. The one column contains integers from 1 to prime - 1.
    generator : int, default=17
        A generator of the residues.
    k : int, optional
        Sets the width of the superposition.

    Examples
    --------
    >>> DiscreteLogMap(prime=7, generator=3, k=1).encode(np.array([[2.0]])).rows.round(2)
    array([[0.  , 0.  , 0.71, 0.  , 0.  , 0.  , 0.71, 0.  ]])
    """

    def __init__(self, prime: int = 8191, generator: int = 17, k: int | None = None) -> None:
        self.prime = prime
        self.generator = generator
        self.k = k

    def encode(self, X: Floats) -> StateBatch:
        X = check_rows(X)
        powers = list_generator_powers(self.prime, self.generator)
        n_qubits = int(self.prime).bit_length()
        k = max(0, n_qubits - 3) if self.k is None else check_count("k", self.k, 0)
        if k >= n_qubits:
            raise ValueError(f"2**k must be below the prime {self.prime}, so k={k} is too large.")
        if X.shape[1] != 1 or (X % 1).any() or X.min() < 1 or X.max() >= self.prime:
            raise ValueError(f"DiscreteLogMap takes one unscaled column of whole numbers from 1 to {self.prime - 1}.")
        _check_state_memory(len(X), n_qubits)
        states = np.zeros((len(X), 1 << n_qubits))
        np.put_along_axis(states, X.astype(np.int64) * powers[: 1 << k] % self.prime, 2 ** (-k / 2), axis=1)
        return StateBatch(states, 1)


class ForrelationMap(FeatureMap):
    """Encodes Boolean functions as layers of Hadamard gates, with one function's phase oracle between each two.

    Each block of `n_qubits` columns of 0 and 1 is one function: minus one to the product of the qubits that
    it marks. The amplitude of |0...0> is then the functions' forrelation.

    Parameters
    ----------
    n_qubits : int, default=5
        The qubits, and the columns of each function.

    Examples
    --------
    >>> ForrelationMap(n_qubits=2).encode(np.array([[1.0, 1.0]])).rows.round(2)
    array([[ 0.5,  0.5,  0.5, -0.5]])
    """

    def __init__(self, n_qubits: int = 5) -> None:
        self.n_qubits = n_qubits

    def encode(self, X: Floats) -> StateBatch:
        _check_state_memory(len(X), check_count("n_qubits", self.n_qubits))
        return StateBatch(compute_forrelation_states(check_bits(X, "ForrelationMap"), self.n_qubits), 1)
