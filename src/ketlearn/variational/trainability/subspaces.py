"""A Lie algebra on an invariant subspace, and the gradient variance where it is controllable there."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from qiskit.quantum_info import SparsePauliOp
from scipy.linalg import orth

from ketlearn.arrays import Complexes, Floats
from ketlearn.circuits.observables import as_operator, extract_hermitian_terms
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import as_array
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.variational.trainability.spans import TOLERANCE, BlockMaps, compute_invariant_span
from ketlearn.variational.trainability.states import State, factor_density_matrix

_MAX_CLOSURE_SUBSPACE_DIM = 100


def _compute_traceless_squared_norm(matrix: Complexes) -> float:
    """Return Tr A^2 - (Tr A)^2 / d for the Hermitian d x d `matrix` A."""
    return float(np.vdot(matrix, matrix).real - np.trace(matrix).real ** 2 / len(matrix))


def controllable_variance(generator: Any, observable: Any, density: Any) -> float:
    """Predict the gradient variance on a subspace where every unitary can be reached (Larocca et al., 2021).

    Parameters
    ----------
    generator : array-like of shape (d, d)
        The H of a gate exp(-i t H) in the middle of a deep circuit, on the subspace.
    observable : array-like of shape (d, d)
        The cost is its expectation value.
    density : array-like of shape (d, d)
        The density matrix that the circuit acts on.

    Returns
    -------
    float
        The variance of the cost's derivative by t.

    Examples
    --------
    >>> Z = np.diag([1.0, -1.0])
    >>> round(controllable_variance(Z, Z, np.diag([1.0, 0.0])) * 9, 9)
    8.0
    """
    arguments = {"generator": generator, "observable": observable, "density": density}
    matrices = [as_array(name, matrix, complex) for name, matrix in arguments.items()]
    d = len(np.atleast_1d(matrices[0]))
    if any(m.shape != (d, d) or not np.allclose(m, m.conj().T) for m in matrices):
        raise ValueError("The generator, observable and density must be Hermitian matrices of one size.")
    return (
        2 * d / (d**2 - 1) ** 2 * float(np.prod([_compute_traceless_squared_norm(m) for m in matrices]))
        if d > 1
        else 0.0
    )


def _build_single_block_maps(apply_map: Any, n_maps: int, size: int) -> BlockMaps:
    """Return `n_maps` maps on one block of dimension `size`, where `apply_map(map index, rows)` gives the images."""
    return BlockMaps(lambda k, _, rows: apply_map(k, rows), np.zeros((n_maps, 1), int), [size])


def compute_invariant_subspace(generators: Sequence[SparsePauliOp], vectors: Complexes, max_dim: int) -> Complexes:
    """Return orthonormal columns for the smallest subspace that contains `vectors` and that `generators` preserve.

    Raise ResourceError if its dimension exceeds `max_dim`.
    """
    hint = "Use fewer qubits."
    require_memory(
        64 * len(vectors) * sum(map(len, generators)), resolve_memory_limit(), "The generators' matrices", hint
    )
    matrices = [generator.to_matrix(sparse=True) for generator in generators]

    def apply_generator(index: int, rows: Floats) -> Floats:
        states = np.ascontiguousarray(rows).view(complex)
        images = (matrices[index] @ states.T).T if index < len(matrices) else 1j * states
        return np.ascontiguousarray(images).view(float)

    seeds = np.ascontiguousarray((vectors / np.linalg.norm(vectors, axis=0)).T).view(float)
    maps, max_entries = (
        _build_single_block_maps(apply_generator, len(matrices) + 1, seeds.shape[1]),
        resolve_memory_limit() // 128,
    )
    (rows,), complete = compute_invariant_span(
        [(0, seeds)], maps, lambda dim, entry_count: dim > 2 * max_dim or entry_count > max_entries
    )
    if len(rows) > 2 * max_dim:
        raise ResourceError(
            f"The state's invariant subspace has more than {max_dim:,} dimensions. Raise max_subspace_dim."
        )
    if not complete and rows.size > max_entries:
        raise ResourceError(f"The state's invariant subspace outgrew memory at {len(rows) // 2:,} dimensions. {hint}")
    if not complete:
        raise ValueError("Rounding hides the state's invariant subspace: the coefficients differ too widely.")
    return orth(np.ascontiguousarray(rows).view(complex).T, rcond=0.1)


class Restriction:
    """A Lie algebra restricted to the smallest invariant subspace that contains a state.

    `LieAlgebra.restrict` makes one.

    Parameters
    ----------
    generators : sequence of SparsePauliOp
        The generators of the algebra.
    state : label, circuit, state vector or density matrix
        For a mixed state, the subspace holds its whole support.
    n_qubits : int
        The number of qubits.
    most : int
        A subspace of more dimensions is refused.

    Attributes
    ----------
    vectors : array of shape (2**qubits, subspace_dim)
        Orthonormal columns.
    subspace_dim : int
        The dimension of the subspace.
    """

    def __init__(self, generators: Sequence[SparsePauliOp], state: State, n_qubits: int, most: int) -> None:
        columns = factor_density_matrix(state, n_qubits)
        self.vectors = compute_invariant_subspace(generators, columns, most)
        self.subspace_dim: int = self.vectors.shape[1]
        projected = self.vectors.conj().T @ columns
        self._density, self._generators = projected @ projected.conj().T, generators

    def reduce(self, operator: SparsePauliOp) -> Complexes:
        """Write an operator as a matrix on the subspace.

        Parameters
        ----------
        operator : SparsePauliOp
            A Hermitian operator on all the qubits.

        Returns
        -------
        ndarray of shape (subspace_dim, subspace_dim)
            Its matrix in the basis `vectors`.
        """
        checked = as_operator(operator, "The operator")
        extract_hermitian_terms(checked, "The operator")
        if 1 << checked.num_qubits != len(self.vectors):
            raise ValueError(f"The operator acts on {checked.num_qubits} qubits, unlike the algebra.")
        return self.vectors.conj().T @ (checked.to_matrix(sparse=True) @ self.vectors)

    @cached_property
    def dim(self) -> int:
        """The dimension of the restricted algebra, excluding the identity, which is only a global phase."""
        d = self.subspace_dim
        if d > _MAX_CLOSURE_SUBSPACE_DIM:
            raise ResourceError(
                f"The subspace has {d:,} dimensions; an algebra is closed on at most {_MAX_CLOSURE_SUBSPACE_DIM}."
            )
        reduced = (self.reduce(generator) for generator in self._generators)
        traceless = (matrix - np.trace(matrix) / d * np.eye(d) for matrix in reduced)
        unit_generators = np.array([m / norm for m in traceless if (norm := np.linalg.norm(m)) > TOLERANCE]).reshape(
            -1, d, d
        )

        def apply_bracket(index: int, rows: Floats) -> Floats:
            # A Hermitian matrix is stored as the sum of its real and imaginary parts.
            stored = rows.reshape(-1, d, d)
            products = unit_generators[index] @ (stored * (1 + 1j) + stored.mT * (1 - 1j)) * (d**0.5 / 4j)
            brackets = products + products.conj().mT
            return (brackets.real + brackets.imag).reshape(len(rows), -1)

        seeds = (unit_generators.real + unit_generators.imag).reshape(-1, d * d)
        (rows,), complete = compute_invariant_span(
            [(0, seeds)], _build_single_block_maps(apply_bracket, len(unit_generators), d * d - 1)
        )
        if not complete:
            raise ValueError("Rounding hides the restricted algebra's dimension: the coefficients differ too widely.")
        return len(rows)

    @property
    def controllable(self) -> bool:
        """Whether every unitary on the subspace can be reached."""
        return self.dim == self.subspace_dim**2 - 1

    def _require_controllable(self) -> None:
        """Raise ValueError unless the algebra generates every unitary on the subspace."""
        if not self.controllable:
            raise ValueError(
                f"The formula needs a controllable subspace, but the algebra has dimension {self.dim:,} there, not "
                f"{self.subspace_dim**2 - 1:,}. Use the whole algebra's variance() or gradient_variance()."
            )

    def variance(self, observable: SparsePauliOp) -> float:
        """Predict the variance of the mean of `observable` over deep random circuits, on a controllable subspace.

        Parameters
        ----------
        observable : SparsePauliOp
            The cost is its expectation value.

        Returns
        -------
        float
            The variance.
        """
        self._require_controllable()
        return (
            _compute_traceless_squared_norm(self.reduce(observable))
            * _compute_traceless_squared_norm(self._density)
            / max(self.dim, 1)
        )

    def gradient_variance(self, generator: SparsePauliOp, observable: SparsePauliOp) -> float:
        """Predict the variance of the cost's derivative by the angle of `generator`, on a controllable subspace.

        Parameters
        ----------
        generator : SparsePauliOp
            The H of a gate exp(-i t H) in the middle of a deep circuit.
        observable : SparsePauliOp
            The cost is its expectation value.

        Returns
        -------
        float
            The variance of the cost's derivative by t.
        """
        self._require_controllable()
        return controllable_variance(self.reduce(generator), self.reduce(observable), self._density)
