"""Dynamical Lie algebras, and the variance that they predict for deep circuits."""

import math
from collections.abc import Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from qiskit.quantum_info import DensityMatrix, Pauli, PauliList, SparsePauliOp
from scipy.sparse import csr_array, issparse, vstack

from ketlearn.arrays import Floats
from ketlearn.circuits.observables import as_operator
from ketlearn.errors import ResourceError
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_count, check_list
from ketlearn.variational.trainability.closure import (
    StringBasis,
    SumBasis,
    compute_sum_closure,
    select_independent_generators,
)
from ketlearn.variational.trainability.ideals import (
    require_splittable,
    separate_centre_from_ideals,
    split_algebra,
    split_string_algebra,
)
from ketlearn.variational.trainability.pauli_strings import (
    Terms,
    decode_strings,
    encode_label,
    encode_symplectic,
    extract_traceless_terms,
)
from ketlearn.variational.trainability.states import State, compute_string_expectations, parse_state
from ketlearn.variational.trainability.subspaces import Restriction

_DEFAULT_MAX_DIM = 10_000
_ROUNDING_ERROR = 1e-14
_MIN_MEMBERSHIP_FRACTION = 1 - 1e-9


def _build_operator(paulis: PauliList, coefficients: Any) -> SparsePauliOp:
    """Return the sum of `paulis` with the real `coefficients`, without copying them."""
    return SparsePauliOp(paulis, coefficients.astype(complex), ignore_pauli_phase=True, copy=False)


class OperatorSpace:
    """A real space of Hermitian operators.

    Parameters
    ----------
    found : SumBasis or StringBasis
        The basis that `lie_algebra` computed. Only that function constructs spaces.
    rows : array, optional
        Combinations of that basis, which span a part of its space.

    Attributes
    ----------
    dim : int
        The dimension of the space.
    words : PauliList
        The Pauli strings that occur in it.
    coefficients : sparse array of shape (dim, words)
        Orthonormal rows: each is a basis element, as factors of the Pauli strings in `words`.
    basis : list of SparsePauliOp
        The same elements, made on first use.
    """

    def __init__(self, found: SumBasis | StringBasis, rows: Any = None) -> None:
        """Create the span of the basis `found`, or the subspace that the combinations `rows` of it span."""
        self._basis, self._rows = found, rows
        self.n_qubits = found.n_qubits
        self.dim: int = found.dim if rows is None else rows.shape[0]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of dimension {'' if self._basis.complete else 'at least '}{self.dim:,}>"

    @cached_property
    def words(self) -> PauliList:
        """The Pauli strings that index the columns of `coefficients`."""
        return decode_strings(self._basis.space.strings, self.n_qubits)

    @cached_property
    def coefficients(self) -> csr_array:
        """The orthonormal basis, as a sparse (dim, len(words)) matrix of each element's Pauli coefficients."""
        blocks = self._basis.blocks
        required_bytes = sum(
            48 * (rows.nnz if issparse(rows) else len(rows) * expansion.nnz) for rows, expansion in blocks
        )
        require_memory(
            required_bytes, resolve_memory_limit(), f"Writing out {self.dim:,} elements", "Use a smaller max_dim."
        )
        matrix = csr_array(
            vstack([rows @ expansion if issparse(rows) else csr_array(rows @ expansion) for rows, expansion in blocks])
        )
        matrix = matrix if self._rows is None else csr_array(self._rows @ matrix)
        matrix.data[np.abs(matrix.data) < _ROUNDING_ERROR] = 0
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def basis(self) -> list[SparsePauliOp]:
        """The basis elements as Pauli sums, one for each row of `coefficients`."""
        matrix, offsets = self.coefficients, self.coefficients.indptr.tolist()
        return [
            _build_operator(self.words[matrix.indices[start:stop]], matrix.data[start:stop])
            for start, stop in pairwise(offsets)
        ]

    def _project_onto_basis(self, vector: Floats) -> Floats:
        """Return the coordinates in this space's basis of `vector`, which has a coefficient for each Pauli string."""
        coordinates = np.concatenate([rows @ (expansion @ vector) for rows, expansion in self._basis.blocks])
        return coordinates if self._rows is None else self._rows @ coordinates

    def _parse_operator(self, operator: Any, name: str) -> Terms:
        """Return the traceless terms of `operator`, checking its qubit count. `name` labels it in error messages."""
        checked = as_operator(operator, name)
        if checked.num_qubits != self.n_qubits:
            raise ValueError(f"{name} acts on {checked.num_qubits} qubits, but the algebra on {self.n_qubits}.")
        return extract_traceless_terms(checked, name)

    def _project_state(self, state: State) -> Floats:
        """Return the expectation value in `state` of each basis element of this space."""
        return self._project_onto_basis(compute_string_expectations(state, self._basis.space.strings, self.n_qubits))

    def purity(self, operator: SparsePauliOp | State) -> float:
        """Compute the g-purity: the sum of Tr(B A)^2 over a basis of this space with Tr(B^2) = 1.

        Parameters
        ----------
        operator : SparsePauliOp, or a state
            The operator A. A state is a label, a circuit, a state vector or a density matrix.

        Returns
        -------
        float
            The squared size of its part in the space.
        """
        if isinstance(operator, SparsePauliOp | Pauli):
            coordinates = self._project_onto_basis(
                self._basis.space.to_vector(self._parse_operator(operator, "The operator"))
            )
            return float(coordinates @ coordinates * 2.0**self.n_qubits)
        return float(np.square(self._project_state(operator)).sum() * 0.5**self.n_qubits)

    def __contains__(self, operator: SparsePauliOp) -> bool:
        """Return whether the space contains `operator`, up to a multiple of the identity."""
        terms = self._parse_operator(operator, "The operator")
        coordinates = self._project_onto_basis(self._basis.space.to_vector(terms))
        return bool(
            coordinates @ coordinates
            >= _MIN_MEMBERSHIP_FRACTION * sum(coefficient**2 for coefficient in terms.values())
        )


class LieAlgebra(OperatorSpace):
    """What `lie_algebra` returns: an `OperatorSpace` that is closed under i[A, B], if `complete`.

    Parameters
    ----------
    found : SumBasis or StringBasis
        The basis that `lie_algebra` computed. Only that function constructs algebras.
    generators : list of dict
        The Pauli terms of each generator.

    Attributes
    ----------
    complete : bool
        If False, `dim` is only a lower bound: the size cap was reached, or rounding hid the rest.
    """

    def __init__(self, found: SumBasis | StringBasis, generators: list[Terms]) -> None:
        super().__init__(found)
        self._generators = generators
        self.complete = found.complete
        """If False, `dim` is only a lower bound: the size cap was reached, or rounding hid the rest."""

    def _build_adjoint_matrix(self, terms: Terms) -> Any:
        """Return the matrix of B -> [G, B] / 2i in the algebra's basis, where G is the operator `terms`."""
        bracket, blocks = self._basis.space.build_bracket_matrix(terms), self._basis.blocks
        if issparse(blocks[0][0]):
            return bracket
        return np.block([[a @ ((left @ bracket @ right.T) @ b.T) for b, right in blocks] for a, left in blocks])

    @cached_property
    def _centre_and_ideals(self) -> tuple[OperatorSpace, list[OperatorSpace]]:
        """The centre and the simple ideals. Raises ValueError if the algebra is incomplete."""
        if not self.complete:
            raise ValueError(
                f"The closure stopped at dimension {self.dim:,}, short of the algebra. {self._basis.stop_reason}."
            )
        are_strings = issparse(self._basis.blocks[0][0])
        if not are_strings:
            require_splittable(self.dim)
            required_bytes = 8 * self.dim**2 * (len(self._generators) + 8)
            require_memory(
                required_bytes, resolve_memory_limit(), "Splitting the algebra", "Use fewer qubits or generators."
            )
        adjoints = [self._build_adjoint_matrix(terms) for terms in self._generators]
        centre, ideals = separate_centre_from_ideals(
            (split_string_algebra if are_strings else split_algebra)(adjoints), self.dim
        )
        return OperatorSpace(self._basis, centre), [OperatorSpace(self._basis, rows) for rows in ideals]

    @property
    def centre(self) -> OperatorSpace:
        """The subspace of elements that commute with the whole algebra."""
        return self._centre_and_ideals[0]

    @property
    def ideals(self) -> list[OperatorSpace]:
        """The simple ideals, largest first. With the centre, they add up to the algebra."""
        return self._centre_and_ideals[1]

    def variance_shares(self, observable: SparsePauliOp, state: State = None) -> list[float]:
        """Return the part of `variance(observable, state)` that each simple ideal of the algebra contributes.

        Parameters
        ----------
        observable : SparsePauliOp
            The cost is its expectation value. It or the state must lie in the algebra.
        state : label, circuit, state vector or density matrix, optional
            What the circuit acts on. By default |0...0>.

        Returns
        -------
        list of float
            The part that comes from each of `ideals`.
        """
        ideals, terms = self.ideals, self._parse_operator(observable, "The observable")
        state_coordinates, observable_coordinates = (
            self._project_state(state),
            self._project_onto_basis(self._basis.space.to_vector(terms)),
        )
        if observable not in self:
            parsed_state = parse_state(state, self.n_qubits)
            purity = parsed_state.purity().real if isinstance(parsed_state, DensityMatrix) else 1.0
            if (state_coordinates @ state_coordinates + 1) * 0.5**self.n_qubits < _MIN_MEMBERSHIP_FRACTION * purity:
                raise ValueError(
                    "The variance formula needs the observable or the state to lie in the algebra, and neither does. "
                    "Use restrict(state) for the state's subspace, or diagnose() for a sampled variance."
                )
        return [
            float(
                np.square(ideal._rows @ state_coordinates).sum() * np.square(ideal._rows @ observable_coordinates).sum()
            )
            / ideal.dim
            for ideal in ideals
        ]

    def variance(self, observable: SparsePauliOp, state: State = None) -> float:
        """Predict the variance of the expectation value of `observable` over deep random circuits on `state`.

        Parameters
        ----------
        observable : SparsePauliOp
            The cost is its expectation value. It or the state must lie in the algebra.
        state : label, circuit, state vector or density matrix, optional
            What the circuit acts on. By default |0...0>.

        Returns
        -------
        float
            The variance.
        """
        return math.fsum(self.variance_shares(observable, state))

    def gradient_variance(self, generator: SparsePauliOp, observable: SparsePauliOp, state: State = None) -> float:
        """Predict the variance of the cost's derivative by the angle of `generator`, amid a deep random circuit.

        Parameters
        ----------
        generator : SparsePauliOp
            The H of that angle's gate exp(-i t H).
        observable : SparsePauliOp
            The cost is its expectation value. It or the state must lie in the algebra.
        state : label, circuit, state vector or density matrix, optional
            What the circuit acts on. By default |0...0>.

        Returns
        -------
        float
            The variance of the derivative by t.
        """
        if generator not in self:
            raise ValueError("The generator does not lie in the algebra.")
        contributions = self.variance_shares(observable, state)
        adjoint = self._build_adjoint_matrix(self._parse_operator(generator, "The generator"))
        factors = (4 * ((ideal._rows @ adjoint) ** 2).sum() / ideal.dim for ideal in self.ideals)
        return math.fsum(contribution * factor for contribution, factor in zip(contributions, factors, strict=True))

    def restrict(self, state: State, max_subspace_dim: int = 4096) -> Restriction:
        """Restrict the algebra to the smallest invariant subspace that contains `state`.

        Parameters
        ----------
        state : label, circuit, state vector or density matrix
            For a mixed state, the subspace holds its whole support.
        max_subspace_dim : int, default=4096
            A larger subspace is refused.

        Returns
        -------
        Restriction
            The subspace, and the algebra on it.
        """
        operators = [
            _build_operator(decode_strings(list(t), self.n_qubits), np.array([*t.values()])) for t in self._generators
        ]
        return Restriction(operators, state, self.n_qubits, check_count("max_subspace_dim", max_subspace_dim))


def _normalize_generator(generator: Any) -> tuple[int, Terms]:
    """Return the qubit count of `generator`, and its traceless terms at norm 1 without those at rounding level.

    An anti-Hermitian generator is multiplied by i, which generates the same algebra.
    """
    if isinstance(generator, str) and generator and not generator.strip("IXYZ"):  # Qiskit reads labels slowly.
        string = encode_label(generator)
        return len(generator), {string: 1.0} if string else {}
    operator = as_operator(generator, "A generator")
    if len(operator.coeffs) == 1:  # The coefficient is normalised away, and converting a long string to terms is slow.
        x_bits = operator.paulis.x[0]
        string = encode_symplectic(x_bits, operator.paulis.z[0])
        return len(x_bits), {string: 1.0} if string and operator.coeffs[0] else {}
    if np.abs(operator.coeffs.real).max() <= _ROUNDING_ERROR * np.abs(operator.coeffs.imag).max():
        operator = 1j * operator
    terms = extract_traceless_terms(operator, "A generator")
    norm = math.hypot(*terms.values())
    unit_terms = {
        string: coefficient / norm for string, coefficient in terms.items() if abs(coefficient) > _ROUNDING_ERROR * norm
    }
    return operator.num_qubits, unit_terms


def lie_algebra(generators: Iterable[SparsePauliOp], max_dim: int | None = None) -> LieAlgebra:
    """Find the span of all nested commutators of the generators, whatever their order and scale.

    Parameters
    ----------
    generators : list of SparsePauliOp
        Each is one generator, whether a string or a sum. Multiples of the identity are left out.
    max_dim : int, optional
        Past this the result is marked incomplete. Without it, an algebra past 10,000 sums is refused. One of single
        strings always gets its exact dimension, but past 100,000 they are not listed.

    Returns
    -------
    LieAlgebra
        Its dimension, basis, centre and ideals.

    Examples
    --------
    >>> algebra = lie_algebra([SparsePauliOp(["ZZI", "IZZ"]), SparsePauliOp(["XII", "IXI", "IIX"])])
    >>> algebra.dim, algebra.complete, algebra.centre.dim, [ideal.dim for ideal in algebra.ideals]
    (9, True, 1, [8])
    """
    if isinstance(generators, SparsePauliOp | str):
        raise ValueError("generators must be a list: [H] for one sum, or list(H) for a generator from each term.")
    normalized = list(map(_normalize_generator, check_list("generators", generators)))
    if len(widths := {width for width, _ in normalized}) > 1:
        raise ValueError(f"The generators must act on the same number of qubits, not on {sorted(widths)}.")
    # Sort them, so that the caller's order cannot even change the rounding.
    distinct = sorted({tuple(sorted(terms.items())) for _, terms in normalized if terms})
    if not distinct:
        raise ValueError("Give at least one generator that is not a multiple of the identity.")
    unit_generators, n_qubits = [dict(terms) for terms in distinct], widths.pop()
    if any(len(terms) > 1 for terms in unit_generators):
        unit_generators = select_independent_generators(unit_generators)
    dim_limit = None if max_dim is None else check_count("max_dim", max_dim)
    if all(len(terms) == 1 for terms in unit_generators):
        return LieAlgebra(StringBasis([string for (string,) in unit_generators], n_qubits, dim_limit), unit_generators)
    algebra = LieAlgebra(compute_sum_closure(unit_generators, n_qubits, dim_limit or _DEFAULT_MAX_DIM), unit_generators)
    if dim_limit is None and not algebra.complete:
        raise ResourceError(
            f"The algebra has at least {algebra.dim:,} dimensions. {algebra._basis.stop_reason}. "
            "With max_dim given, such a lower bound is returned instead."
        )
    return algebra
