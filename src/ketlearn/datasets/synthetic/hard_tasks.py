"""The tasks on which quantum kernels have a proven advantage, at sizes that can be simulated."""

import math
from typing import Any

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.datasets.synthetic.shapes import LabelledData, draw_balanced_sample
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count

MAX_PRIME = 1 << 20
MAX_FORRELATION_QUBITS = 16


def list_generator_powers(prime: int, generator: int) -> Integers:
    """Return the array of `generator` ** k modulo `prime`, for k from 0 to `prime` - 2.

    Raise ValueError unless `prime` is a prime from 5 to `MAX_PRIME` and `generator` is a primitive root of
    `prime`.
    """
    if check_count("prime", prime, 5) > MAX_PRIME or any(prime % k == 0 for k in range(2, math.isqrt(prime) + 1)):
        raise ValueError(f"prime must be a prime of at most {MAX_PRIME:,}, not {prime}.")
    powers = np.ones(1, np.int64)
    while len(powers) < prime - 1:
        powers = np.concatenate([powers, powers * pow(check_count("generator", generator), len(powers), prime) % prime])
    powers = powers[: prime - 1]
    if not powers.all() or (powers[1:] == 1).any():
        raise ValueError(f"generator={generator} does not generate every non-zero residue modulo {prime}.")
    return powers


def make_discrete_log(
    n_samples: int = 200, prime: int = 8191, generator: int = 17, random_state: Any = None
) -> LabelledData:
    """Generate the discrete logarithm task of Liu, Arunachalam and Temme (2021).

    A residue is labelled 1 if its logarithm lies in a secret half of the range. Use it with `DiscreteLogMap`, on the
    same prime and generator.

    Parameters
    ----------
    n_samples : int, default=200
        The number of residues, at most prime - 1.
    prime : int, default=8191
        The modulus, a prime from 5 to 2**20.
    generator : int, default=17
        The base of the logarithm. Its powers must give every non-zero residue.
    random_state : int, Generator or RandomState, optional
        Seeds the secret and the residues.

    Returns
    -------
    X : ndarray of shape (n_samples, 1)
        The residues, all different.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> X, y = make_discrete_log(10, prime=11, generator=2, random_state=0)
    >>> sorted(X[:, 0].astype(int).tolist()), int(y.sum())
    ([1, 2, 3, 4, 5, 6, 7, 8, 9, 10], 0)
    """
    powers, random = list_generator_powers(prime, generator), check_random_state(random_state)
    if check_count("n_samples", n_samples) > len(powers):
        raise ValueError(f"There are only {len(powers):,} residues modulo {prime}, fewer than n_samples={n_samples}.")
    start, logarithms = random.randint(len(powers)), random.permutation(len(powers))[:n_samples]
    is_inside = (logarithms - start) % len(powers) <= (prime - 3) // 2
    return powers[logarithms, None].astype(float), np.where(is_inside, 1, -1)


def compute_forrelation_states(bits: Floats, n_qubits: int) -> Floats:
    """Return the forrelation circuit's statevector for each row of `bits`, of shape (n_rows, 2**n_qubits).

    The state starts as the uniform superposition. Each run of `n_qubits` columns of `bits` applies a multi-
    controlled Z to the qubits whose bit is 1, and then a Hadamard gate to every qubit. Raise ValueError if
    `n_qubits` is above `MAX_FORRELATION_QUBITS` or does not divide the column count.
    """
    if check_count("n_qubits", n_qubits) > MAX_FORRELATION_QUBITS or bits.shape[1] % n_qubits:
        raise ValueError(
            f"n_qubits={n_qubits} must be at most {MAX_FORRELATION_QUBITS} and divide the {bits.shape[1]} columns."
        )
    masks = bits.reshape(len(bits), -1, n_qubits).astype(np.int64) @ (1 << np.arange(n_qubits))
    indices = np.arange(1 << n_qubits)
    states = np.full((len(bits), len(indices)), len(indices) ** -0.5)
    for mask in masks.T[:, :, None]:
        states[(indices & mask == mask) & (mask > 0)] *= -1
        for qubit in range(n_qubits):
            zero, one = states.reshape(len(bits), -1, 2, 1 << qubit).transpose(2, 0, 1, 3)
            zero[:], one[:] = (zero + one) * 0.5**0.5, (zero - one) * 0.5**0.5
    return states


def make_forrelation(n_samples: int = 200, n_qubits: int = 5, k: int = 3, random_state: Any = None) -> LabelledData:
    """Generate the k-fold forrelation task of Jager and Krems (2023). Use it with `ForrelationMap`.

    A row holds k Boolean functions, each of which is minus one to the product of up to three of its arguments. It is
    labelled 1 if their forrelation is at least 3/5, and -1 if that is within 1/100 of 0.

    Parameters
    ----------
    n_samples : int, default=200
        The number of rows. The classes alternate.
    n_qubits : int, default=5
        The number of arguments of each function, at most 16.
    k : int, default=3
        The number of functions in each row.
    random_state : int, Generator or RandomState, optional
        Seeds the functions.

    Returns
    -------
    X : ndarray of shape (n_samples, k * n_qubits)
        For each function in turn, a 1 for each argument in its product.
    y : ndarray of shape (n_samples,)
        The labels, -1 or 1.

    Examples
    --------
    >>> make_forrelation(8, n_qubits=4, k=3, random_state=0)[0].shape
    (8, 12)
    """
    random = check_random_state(random_state)
    shape = check_count("k", k), check_count("n_qubits", n_qubits)

    def draw_rows(count: int) -> LabelledData:
        count = min(count, max(1, (1 << 22) >> n_qubits))
        ranks = random.uniform(size=(count, *shape)).argsort(axis=2)
        X = (ranks < random.randint(4, size=(count, k, 1))).reshape(count, -1).astype(float)
        forrelation = compute_forrelation_states(X, n_qubits)[:, 0]
        return X, (forrelation >= 0.6).astype(int) - (np.abs(forrelation) <= 0.01)

    return draw_balanced_sample(draw_rows, n_samples)
