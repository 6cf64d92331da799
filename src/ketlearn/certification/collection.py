"""Validation of a collection of states and their probabilities."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Complexes, Floats
from ketlearn.backends.model_api import compute_statevector
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import INPUT_TOLERANCE, as_array, check_distributions
from ketlearn.runtime.memory import require_memory, resolve_memory_limit

ROUNDING_TOLERANCE = 1e-12


class StateCollection(NamedTuple):
    """The quantum states of an identity test, with their probabilities. States of probability 0 are omitted."""

    states: Complexes
    """Density matrices restricted to the subspace that the states span, which every measurement preserves."""
    probabilities: Floats
    dimension: int
    """The dimension of the states as the user gave them."""


def read_collection(states: Any, probabilities: Any = None) -> StateCollection:
    """Validate `states` and their `probabilities` (uniform if None), and return a `StateCollection` of density matrices
    restricted to the subspace that the states span.
    """
    is_collection = isinstance(states, Iterable) and not isinstance(states, QuantumCircuit)
    states = list(states) if is_collection else []
    if len(states) < 2:
        raise ValueError("states must be a list of at least two states.")
    factors = [_factorize_state(f"states[{k}]", state) for k, state in enumerate(states)]
    if len(dimensions := {len(factor) for factor in factors}) > 1:
        raise ValueError(f"The states must have one dimension, not {sorted(dimensions)}.")
    if probabilities is None:
        probabilities = np.full(len(factors), 1 / len(factors))
    if (weights := as_array("probabilities", probabilities)).shape != (len(factors),):
        raise ValueError(
            f"probabilities must hold a number for each of the {len(factors)} states, not {weights.shape}."
        )
    weights = check_distributions("probabilities", weights)
    factors = [factor for factor, weight in zip(factors, weights, strict=True) if weight > 0]
    basis, singular_values, _ = interruptible_linalg.svd(np.hstack(factors), full_matrices=False)
    basis = basis[:, singular_values > ROUNDING_TOLERANCE * singular_values[0]]
    required_bytes = 64 * len(factors) * basis.shape[1] ** 2
    require_memory(
        required_bytes, resolve_memory_limit(), f"Holding {len(factors):,} states", "Use fewer or smaller states."
    )
    reduced = [basis.conj().T @ factor for factor in factors]
    return StateCollection(np.array([factor @ factor.conj().T for factor in reduced]), weights[weights > 0], len(basis))


def _factorize_state(name: str, state: Any) -> Complexes:
    """Validate `state` and return a matrix F such that its density matrix is F F^dagger. `name` labels error messages.

    A state vector stays one column, so it never becomes a square matrix.
    """
    array = as_array(name, compute_statevector(state) if isinstance(state, QuantumCircuit) else state, complex)
    if array.ndim == 1 or array.shape[1:] == (1,):
        if abs((norm := np.linalg.norm(array)) - 1) > INPUT_TOLERANCE:
            raise ValueError(f"{name} is not a valid state: a state vector has norm 1, not {norm:.7g}.")
        return array.reshape(-1, 1) / norm
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise ValueError(
            f"{name} is not a valid state: it must be a vector or a square matrix, not of shape {array.shape}."
        )
    if np.abs(array - array.conj().T).max() > INPUT_TOLERANCE:
        raise ValueError(f"{name} is not a valid state: the matrix is not Hermitian.")
    eigenvalues, vectors = interruptible_linalg.eigh(array)
    if abs(eigenvalues.sum() - 1) > INPUT_TOLERANCE:
        raise ValueError(f"{name} is not a valid state: its trace is {eigenvalues.sum():.7g}, not 1.")
    if eigenvalues[0] < -INPUT_TOLERANCE:
        raise ValueError(
            f"{name} is not a valid state: it is not positive semidefinite, with the eigenvalue {eigenvalues[0]:.3g}."
        )
    support_mask = eigenvalues > (INPUT_TOLERANCE if np.asarray(state).dtype.char in "fF" else ROUNDING_TOLERANCE)
    return vectors[:, support_mask] * np.sqrt(eigenvalues[support_mask] / eigenvalues[support_mask].sum())
