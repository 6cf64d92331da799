"""Quantum data: ground states labelled by their phase, and classical shadows of any states."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from qiskit.quantum_info import SparsePauliOp
from scipy.sparse.linalg import eigsh

from ketlearn.arrays import Complexes, Mask
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_flag, check_number

MAX_QUBITS = 16
_MAX_AMPLITUDES_PER_BLOCK = 1 << 22
_COUPLINGS = {"ising": "ZZ", "cluster": "ZXZ"}
# For X, Y and Z, the bra of the outcome 0 and then that of the outcome 1.
_BRAS = np.array([[[1, 1], [1, -1]], [[1, -1j], [1, 1j]], [[2**0.5, 0], [0, 2**0.5]]]) / 2**0.5


def make_ground_states(
    n_samples: int = 100,
    n_qubits: int = 6,
    hamiltonian: str = "ising",
    *,
    margin: float = 0.1,
    return_fields: bool = False,
    random_state: Any = None,
) -> tuple[NDArray[Any], ...]:
    """Generate ground states of a ring of spins in a transverse field h, labelled by their phase.

    Both rings change phase at h = 1 when they are long, and that point sets the labels. The ferromagnet's state is
    the one that flipping every spin leaves alone. Use the states with `StateMap`.

    Parameters
    ----------
    n_samples : int, default=100
        The number of states. Half are of each phase.
    n_qubits : int, default=6
        The length of the ring, from 3 to 16.
    hamiltonian : {"ising", "cluster"}, default="ising"
        "ising" is -sum ZZ - h sum X, a ferromagnet in a weak field. "cluster" is -sum ZXZ - h sum X, which is then in
        a symmetry-protected topological phase.
    margin : float, default=0.1
        Fields are uniform from 0 to 2, but no nearer than this to the transition.
    return_fields : bool, default=False
        Also return each state's field.
    random_state : int, RandomState or None, default=None
        Draws the fields.

    Returns
    -------
    X : array of shape (n_samples, 2**n_qubits)
        Real state vectors.
    y : array of shape (n_samples,)
        0 for the ordered phase, and 1 for the paramagnet.
    fields : array of shape (n_samples,)
        Only with `return_fields`.

    Examples
    --------
    >>> X, y = make_ground_states(10, n_qubits=4, random_state=0)
    >>> X.shape, int(y.sum())
    ((10, 16), 5)
    """
    n, random = check_count("n_qubits", n_qubits, 3, MAX_QUBITS), check_random_state(random_state)
    coupling = _COUPLINGS[check_choice("hamiltonian", hamiltonian, _COUPLINGS)]
    check_flag("return_fields", return_fields)

    def build_term_matrix(axes: str, n_terms: int) -> Any:
        terms = [(axes, [(first + k) % n for k in range(len(axes))], -1) for first in range(n_terms)]
        return SparsePauliOp.from_sparse_list(terms, n).to_matrix(sparse=True).real

    y = random.permutation(np.arange(check_count("n_samples", n_samples, 1, (1 << 28) >> n)) % 2)
    fields = 1 + (2 * y - 1) * random.uniform(check_number("margin", margin, 0, 1), 1, len(y))
    fixed, transverse = build_term_matrix(coupling, n), build_term_matrix("X", n)
    # Flipping every spin commutes with the other terms, so it only splits the two lowest levels.
    if hamiltonian == "ising":
        fixed = fixed + build_term_matrix("X" * n, 1)
    start = random.uniform(size=2**n)
    X = np.array([eigsh(fixed + field * transverse, 1, which="SA", v0=start)[1][:, 0] for field in fields])
    X *= np.sign(X[:, :1])
    return (X, y, fields) if return_fields else (X, y)


def _measure_snapshots(state: Complexes, bases: NDArray[Any], uniform_values: NDArray[Any]) -> Mask:
    """Measure copies of `state` in the Pauli `bases`, of shape (n_snapshots, n_qubits), and return the bits.

    Qubits are measured and collapsed from the lowest up, each with its entry of `uniform_values`.
    """
    copies, snapshots = np.broadcast_to(state, (len(bases), len(state))), np.arange(len(bases))
    bits = np.empty(bases.shape, bool)
    for qubit in range(bases.shape[1]):
        branches = _BRAS[bases[:, qubit]] @ copies.reshape(len(bases), -1, 2).mT
        probabilities = np.square(np.abs(branches)).sum(axis=2)
        bits[:, qubit] = uniform_values[:, qubit] * probabilities.sum(axis=1) >= probabilities[:, 0]
        copies = branches[snapshots, bits[:, qubit].astype(int)]
    return bits


def classical_shadows(states: ArrayLike, n_snapshots: int = 500, random_state: Any = None) -> NDArray[np.uint8]:
    """Simulate measuring each qubit of many copies of each state in a random Pauli basis (Huang et al., 2020).

    Parameters
    ----------
    states : array of shape (n_rows, 2**n_qubits)
        Real or complex state vectors.
    n_snapshots : int, default=500
        The copies that are measured of each state.
    random_state : int, RandomState or None, default=None
        Draws the bases and the outcomes.

    Returns
    -------
    array of shape (n_rows, 2, n_snapshots, n_qubits)
        For each row, the measured bits and then the bases, with 0, 1 and 2 for X, Y and Z. `StateMap` takes this form.

    Examples
    --------
    >>> bits, bases = classical_shadows([[0, 1]], 50, random_state=0)[0]
    >>> bool(bits[bases == 2].all())
    True
    """
    vectors, random = np.asarray(states, complex), check_random_state(random_state)
    n_qubits = vectors.shape[1].bit_length() - 1 if vectors.ndim == 2 else 0
    if (
        n_qubits < 1
        or vectors.shape[1] != 2**n_qubits
        or not np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    ):
        raise ValueError(
            f"states must be rows of 2**n amplitudes, each of norm 1. They have the shape {vectors.shape}."
        )
    count = check_count("n_snapshots", n_snapshots, 1, (1 << 30) // max(len(vectors) * n_qubits, 1))
    shadows, block_size = (
        np.empty((len(vectors), 2, count, n_qubits), np.uint8),
        max(1, _MAX_AMPLITUDES_PER_BLOCK >> n_qubits),
    )
    for state, (bits, bases) in zip(vectors, shadows, strict=True):
        bases[:], uniform_values = random.randint(3, size=bases.shape), random.uniform(size=bases.shape)
        for block in (slice(start, start + block_size) for start in range(0, count, block_size)):
            bits[block] = _measure_snapshots(state, bases[block], uniform_values[block])
    return shadows
