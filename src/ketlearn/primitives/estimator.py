"""Qiskit's Estimator."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from qiskit.primitives import BaseEstimatorV2, DataBin, PubResult
from qiskit.primitives.containers.estimator_pub import EstimatorPub
from scipy.sparse import csc_array

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import as_backend
from ketlearn.backends.capabilities import check_projector_support, get_shot_count
from ketlearn.backends.model_api import amplify_errors, get_max_error, record_simulations
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import read_sparse_terms
from ketlearn.primitives.circuits import PreparedCircuit, prepare_circuit
from ketlearn.primitives.pubs import FinishedJob, PubGroup, SeededPrimitive, group_pubs
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_number

_IDENTITY = Pauli((), "")
Terms = dict[Pauli, float]


class _ValueBlock(NamedTuple):
    """Part of a group of Qiskit pubs (circuit, observables, parameter values) in which each of `observables` is
    requested on each of `rows` of parameter values.
    """

    rows: Floats
    observables: list[Terms]
    output_indices: Indices
    """The index of each value in `out`, with shape (n_rows, n_observables)."""
    out: Floats
    """The group's values and standard errors, flat, with shape (2, values)."""


class Estimator(BaseEstimatorV2, SeededPrimitive):
    """Qiskit's V2 Estimator on any ketlearn backend.

    A precision is a target for the standard error. Exact values meet every target, so by default no noise is added
    to them. A backend with shots runs each circuit as often as it takes to reach 1 / precision**2 of them.
    A backend's `tolerance` holds for each value, with its coefficients, and `stds` includes the estimated error.
    Measurements at the end of a circuit are left out, and a reset is exact.

    Parameters
    ----------
    backend : Backend, optional
        By default, the exact simulator.
    default_precision : float, default=0
        Used if neither the pub nor the run has a precision. Above 0, a backend with no shots returns values with
        normal errors of each pub's precision, as Qiskit's StatevectorEstimator does.
    seed : int or Generator, optional
        For those errors, as in Qiskit: with an int, every run repeats the same draw.
    random_state : int, RandomState or Generator, optional
        For those errors, as in the rest of ketlearn: every run is a new draw, and the program repeats.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("x"), 0)
    >>> Estimator().run([(circuit, [["Z"], ["X"]], [[0.0], [1.0]])]).result()[0].data.evs.round(3)
    array([[1.   , 0.54 ],
           [0.   , 0.841]])
    """

    def __init__(
        self, backend: Any = None, *, default_precision: float = 0.0, seed: Any = None, random_state: Any = None
    ) -> None:
        self.backend = backend
        self.default_precision = default_precision
        self.seed = seed
        self.random_state = random_state

    def run(self, pubs: Iterable[Any], *, precision: float | None = None) -> FinishedJob:
        """Estimate the expectation values of each of `pubs`, Qiskit's (circuit, observables, parameter values) tuples,
        and return a finished job. Pubs on one circuit run as one batch.

        Parameters
        ----------
        pubs : iterable
            Each is a tuple of a circuit, its observables, its parameter values and optionally its precision. The
            observables broadcast against the values.
        precision : float, optional
            Used for each pub that has no precision.

        Returns
        -------
        BasePrimitiveJob
            It has finished. Its result holds `evs` and their standard errors `stds` for each pub.
        """
        backend = as_backend(self.backend, "expectations")
        rng = self._make_generator()
        default_precision = check_number("default_precision", self.default_precision, 0)
        shots = get_shot_count(backend)
        if rng and shots:
            raise ValueError("The backend draws the shots, so give it the random_state and leave the Estimator none.")
        groups = group_pubs(
            pubs, lambda pub: EstimatorPub.coerce(pub, default_precision if precision is None else precision), 2
        )
        results: dict[int, Any] = {}
        for group, (evs, stds) in zip(groups, _estimate_groups(backend, groups), strict=True):
            pub = group.pub
            if default_precision and not shots:
                rng = rng or np.random.default_rng()
                evs, stds = rng.normal(evs, pub.precision), stds + pub.precision
            metadata = {"target_precision": pub.precision, "circuit_metadata": pub.circuit.metadata}
            if shots:
                metadata["shots"] = shots * _count_repeats(shots, pub.precision)
            for index_in_group, pub_index in enumerate(group.pub_indices):
                data = DataBin(evs=evs[index_in_group, ...], stds=stds[index_in_group, ...], shape=pub.shape)
                results[pub_index] = PubResult(data, metadata.copy())
        return FinishedJob(results)


def _count_repeats(shots: int, precision: float) -> int:
    """Return how many runs of `shots` shots reach 1 / `precision`**2 shots in total, or 1 if either is 0."""
    if not (shots and precision):
        return 1
    return math.ceil(1 / (precision**2 * shots) - 1e-9) or 1


def _read_real_terms(observable: Any) -> Terms:
    """Return the real part of the coefficient of each term (a product of Pauli operators and projectors) of the
    SparseObservable `observable`.
    """
    return {pauli: coefficient.real for pauli, coefficient in read_sparse_terms(observable).items()}


def _iter_value_blocks(group: PubGroup, out: Floats) -> Iterator[_ValueBlock]:
    """Yield the work of `group` as blocks of (parameter rows x observables), whose results go into `out`.

    `group` holds Qiskit pubs (circuit, observables, parameter values) that differ only in their values. There is
    one block for each index along the broadcast axes on which both observables and values vary, so only requested
    pairs are evaluated.
    """
    pub = group.pub
    rows = group.stack_values()
    terms = [_read_real_terms(observable) for observable in pub.observables.sparse_observables_array().flat]
    shapes = [(1,) * (pub.ndim - part.ndim) + part.shape for part in (pub.parameter_values, pub.observables)]
    # An axis has category 0 if both arrays vary along it, 1 if the observables do not, and 2 if only they do.
    categories = [
        0 if value_count == observable_count > 1 else 1 if observable_count == 1 else 2
        for value_count, observable_count in zip(*shapes, strict=True)
    ]
    order = sorted(range(pub.ndim), key=categories.__getitem__)
    sizes = [1, 1, 1]
    for size, category in zip(pub.shape, categories, strict=True):
        sizes[category] *= size
    bindings, observables = (np.arange(math.prod(shape)).reshape(shape).transpose(order) for shape in shapes)
    flat_indices = np.arange(pub.size).reshape(pub.shape).transpose(order).reshape(sizes)
    starts = pub.size * np.arange(len(rows))[:, None, None]
    for block_indices, binding_indices, observable_indices in zip(
        flat_indices, bindings.reshape(sizes[:2]), observables.reshape(sizes[::2]), strict=True
    ):
        block_rows = rows[:, binding_indices].reshape(len(rows) * len(binding_indices), -1)
        output_indices = (starts + block_indices).reshape(len(block_rows), -1)
        yield _ValueBlock(block_rows, [terms[k] for k in observable_indices], output_indices, out)


def _estimate_groups(backend: Any, groups: list[PubGroup]) -> list[Floats]:
    """Return, for each of `groups`, its expectation values and standard errors on `backend`.

    A group holds Qiskit pubs (circuit, observables, parameter values) that differ only in their values. Its result
    has shape (2, n_pubs, *pub.shape).
    """
    outputs = [np.zeros((2, len(group.pub_indices), *group.pub.shape)) for group in groups]
    circuits = {id(group.pub.circuit): group.pub.circuit for group in groups}
    prepared = {key: prepare_circuit(circuit, backend) for key, circuit in circuits.items()}
    blocks_by_rows: dict[Any, list[_ValueBlock]] = defaultdict(list)
    for group, out in zip(groups, outputs, strict=True):
        for block in _iter_value_blocks(group, out.reshape(2, -1)) if out.size else ():
            repeats = _count_repeats(get_shot_count(backend), group.pub.precision)
            blocks_by_rows[id(group.pub.circuit), repeats, len(block.rows), block.rows.tobytes()].append(block)
    block_lists_by_strings: dict[Any, list[list[_ValueBlock]]] = defaultdict(list)
    for (key, repeats, *_), blocks in blocks_by_rows.items():
        paulis = {pauli: None for block in blocks for terms in block.observables for pauli in terms if pauli.qubits}
        block_lists_by_strings[key, repeats, tuple(paulis)].append(blocks)

    for (key, repeats, strings), block_lists in block_lists_by_strings.items():
        rows = np.concatenate([blocks[0].rows for blocks in block_lists])
        # A tolerance limits the strings' root-mean-square error, so this gain makes it hold for every value.
        gain = max(_compute_gains(block, len(strings)).max() for blocks in block_lists for block in blocks)
        with record_simulations() as records, amplify_errors(gain):
            string_values = _evaluate_pauli_strings(backend, prepared[key], rows, strings, repeats)
        columns = (_IDENTITY, *strings)
        string_error = (get_max_error(records) or 0.0) / max(1.0, gain)
        errors = (
            np.sqrt((1 - string_values**2).clip(0) / (repeats * get_shot_count(backend)))
            if get_shot_count(backend)
            else None
        )
        start = 0
        for blocks in block_lists:
            row_slice = slice(start, start + len(blocks[0].rows))
            start = row_slice.stop
            for block in blocks:
                coefficients = _build_coefficient_matrix(block.observables, columns)
                block.out[0, block.output_indices] = string_values[row_slice] @ coefficients
                if string_error:
                    block.out[1, block.output_indices] = string_error * _compute_gains(block, len(strings))
                if errors is not None:  # Strings may share shots, so this is a bound, as in Qiskit.
                    block.out[1, block.output_indices] += errors[row_slice] @ abs(coefficients)
    return outputs


def _compute_gains(block: _ValueBlock, string_count: int) -> Floats:
    """Return the factor by which each observable in `block` can amplify the errors of its Pauli strings.

    It bounds the observable's error if `string_count` strings have a root-mean-square error of 1.
    """
    squares = [
        sum(coefficient**2 for pauli, coefficient in terms.items() if pauli.qubits) for terms in block.observables
    ]
    return np.sqrt(string_count * np.array(squares))


def _build_coefficient_matrix(observables: list[Terms], paulis: tuple[Pauli, ...]) -> Any:
    """Return the (n_paulis, n_observables) matrix of the coefficients of `observables`. It is sparse if it is large."""
    if len(observables) * len(paulis) <= 1024:
        return np.array([[terms.get(pauli, 0.0) for terms in observables] for pauli in paulis])
    row_by_pauli = {pauli: index for index, pauli in enumerate(paulis)}
    entries = [coefficient for terms in observables for coefficient in terms.values()]
    starts = np.cumsum([0, *map(len, observables)])
    row_indices = [row_by_pauli[pauli] for terms in observables for pauli in terms]
    return csc_array((entries, row_indices, starts), shape=(len(paulis), len(observables)))


def _evaluate_pauli_strings(
    backend: Any, prepared: PreparedCircuit, rows: Floats, paulis: tuple[Pauli, ...], repeats: int
) -> Floats:
    """Return a column of ones, then the expectation values of `paulis` on `rows`, averaged over `repeats` runs."""
    check_projector_support(backend, paulis)
    required_bytes = 16 * repeats * len(rows) * (rows.shape[1] + len(paulis))
    hint = "Ask for a coarser precision, or give the backend more shots." if repeats > 1 else "Send fewer pubs."
    require_memory(required_bytes, resolve_memory_limit(), f"Running {repeats * len(rows):,} circuits", hint)
    string_values = np.ones((len(rows), 1 + len(paulis)))
    if paulis:
        batches = (batch._replace(rows=batch.rows.repeat(repeats, axis=0)) for batch in prepared.build_batches(rows))
        values = np.concatenate([backend.expectations(batch, paulis) for batch in batches])
        string_values[:, 1:] = values if repeats == 1 else values.reshape(len(rows), repeats, -1).mean(axis=1)
    return string_values
