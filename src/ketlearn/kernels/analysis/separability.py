"""Minimum accuracy: how well a threshold on a single Pauli expectation separates the classes (Suzuki, 2024)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.utils import check_X_y
from sklearn.utils.multiclass import check_classification_targets

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, SupportsExpectations, as_backend, budgeted
from ketlearn.circuits.batches import Batch
from ketlearn.circuits.program import Pauli
from ketlearn.errors import ResourceError
from ketlearn.feature_maps import as_feature_map
from ketlearn.kernels.analysis.paulis import (
    AllPauliExpectations,
    build_pauli_from_masks,
    count_paulis_by_weight,
    format_pauli_label,
    iter_local_paulis,
    parse_pauli_label,
    sample_local_paulis,
)
from ketlearn.kernels.analysis.splits import TIE_TOLERANCE, compute_best_margins
from ketlearn.runtime.threads import Workers
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_list

MAX_COEFFICIENT_COUNT = 2 * 10**10
MAX_LISTED_PAULI_COUNT = 10**7
_VALUES_PER_TASK = 1 << 16
_VALUES_PER_CALL = 1 << 23


class Split(NamedTuple):
    """A threshold on one expectation value, which predicts `label` where side * (<pauli> - threshold) > 0.

    Attributes
    ----------
    label : object
        The class that it separates from the rest.
    pauli : str
        The Pauli string.
    threshold : float
        An infinite threshold gives every row the same prediction.
    side : int
        1 if the class lies above the threshold, and -1 if below.
    accuracy : float
        The accuracy at telling this class from the rest.
    """

    label: Any
    pauli: str
    threshold: float
    side: int
    accuracy: float


@dataclass(frozen=True)
class MinimumAccuracy:
    """A lower bound on the training accuracy of the best linear classifier on a feature map's states.

    Attributes
    ----------
    accuracy : float
        The accuracy that the splits reach on these rows.
    splits : tuple of Split
        One split for two classes. Otherwise one for each class against the rest, and the largest margin wins.
    shuffled : ndarray of shape (n_shuffles,)
        The same accuracy under each shuffle of the labels, which shows what this many Pauli strings find in noise.
    n_paulis : int
        The number of Pauli strings tried.
    """

    accuracy: float
    splits: tuple[Split, ...]
    shuffled: Floats
    n_paulis: int

    @property
    def pauli(self) -> str:
        """The Pauli string of the most accurate of `splits`, as a Qiskit label."""
        return max(self.splits, key=lambda split: split.accuracy).pauli

    @property
    def threshold(self) -> float:
        """The most accurate split's threshold on the expectation value of `pauli` (2**n times its coefficient)."""
        return max(self.splits, key=lambda split: split.accuracy).threshold

    @property
    def excess(self) -> float:
        """`accuracy` minus the mean accuracy under shuffled labels. Use it to rank feature maps."""
        if not len(self.shuffled):
            raise ValueError("The excess over shuffled labels needs n_shuffles of at least 1.")
        return self.accuracy - float(self.shuffled.mean())


class _BestPaulis(NamedTuple):
    """For each set of labels: the best margin, the Pauli string that reaches it, and its expectation values."""

    margins: NDArray[np.int32]
    paulis: list[Pauli]
    values: Floats


def _find_best_paulis(values: Floats, signs: NDArray[np.int32], get_pauli: Callable[[int], Pauli]) -> _BestPaulis:
    """Return, for each column of +-1 labels in `signs`, the Pauli string whose best threshold is most accurate.

    `values` has shape (n_paulis, n_rows), and `values[k]` are the expectation values of `get_pauli(k)`.
    """
    margins = compute_best_margins(values, signs)
    best = margins.argmax(axis=0)
    return _BestPaulis(margins.max(axis=0), [get_pauli(k) for k in best.tolist()], values[best])


def _search_all_paulis(batch: Batch, signs: NDArray[np.int32]) -> Iterator[_BestPaulis]:
    """Yield the best Pauli strings for `signs` in each chunk of all 4**n strings, from the exact states of `batch`."""
    n, size = batch.n_qubits, 1 << batch.n_qubits
    all_paulis = AllPauliExpectations(batch)
    step = max(1, _VALUES_PER_TASK // (size * len(signs)))

    def search_chunk(first_x_mask: int) -> _BestPaulis:
        values = all_paulis.compute_expectations(range(first_x_mask, min(first_x_mask + step, size)))
        return _find_best_paulis(values, signs, lambda k: build_pauli_from_masks(first_x_mask + k // size, k % size, n))

    with Workers() as workers:
        for start in range(0, size, 64 * step):
            yield from workers.map(search_chunk, range(start, min(start + 64 * step, size), step))


def _search_listed_paulis(
    batch: Batch, signs: NDArray[np.int32], paulis: Iterator[Pauli], backend: SupportsExpectations
) -> Iterator[_BestPaulis]:
    """Yield the best Pauli strings for `signs` in each chunk of `paulis`, measured on `backend`."""
    while chunk := list(islice(paulis, max(1, _VALUES_PER_CALL // len(signs)))):
        yield _find_best_paulis(backend.expectations(batch, chunk).T, signs, chunk.__getitem__)


def _find_best_threshold(values: Floats, signs: NDArray[np.int32]) -> tuple[float, int]:
    """Return the (threshold, side) for which sign(side * (values - threshold)) best predicts the +-1 `signs`.

    Of equally accurate thresholds, the one in the widest gap between values is returned. The threshold is -inf if
    none is better than a constant prediction.
    """
    order = np.argsort(values)
    gaps = np.diff(values[order])
    balances = np.where(gaps > TIE_TOLERANCE, signs.sum() - 2 * np.cumsum(signs[order])[:-1], 0)
    if np.abs(balances).max(initial=0) <= abs(signs.sum()):
        return -np.inf, 1 if signs.sum() > 0 else -1
    gap_index = np.lexsort((gaps, np.abs(balances)))[-1]
    return float(values[order[gap_index]] + gaps[gap_index] / 2), int(np.sign(balances[gap_index]))


def _fit_splits(values: Floats, signs: NDArray[np.int32]) -> tuple[float, list[tuple[float, int]]]:
    """Fit a threshold on `values[k]` to the +-1 labels `signs[:, k]`, for each class k.

    Return the accuracy of the combined classifier, and each class's (threshold, side).
    """
    thresholds = [_find_best_threshold(row, column) for row, column in zip(values, signs.T, strict=True)]
    margins = np.array([side * (row - threshold) for row, (threshold, side) in zip(values, thresholds, strict=True)])
    if len(thresholds) == 1:
        return float(np.mean((margins[0] > 0) == (signs[:, 0] > 0))), thresholds
    # A class with no finite threshold is predicted where no other class has a positive margin.
    margins[np.isinf(margins)] = 0
    accuracy = np.mean(signs[np.arange(len(signs)), margins.argmax(axis=0)] > 0)
    return float(max(accuracy, (signs > 0).mean(axis=0).max())), thresholds


def _select_paulis(
    n_qubits: int, locality: int | None, paulis: int | Sequence[str | Pauli] | None, random: np.random.RandomState
) -> tuple[Iterator[Pauli], int]:
    """Return an iterator of the Pauli strings that `locality` and `paulis` specify, and their count."""
    max_weight = n_qubits if locality is None else min(n_qubits, check_count("locality", locality))
    if paulis is None:
        return iter_local_paulis(n_qubits, max_weight), sum(count_paulis_by_weight(n_qubits, max_weight))
    if isinstance(paulis, int | np.integer):
        count = min(check_count("paulis", paulis), sum(count_paulis_by_weight(n_qubits, max_weight)))
        if count > MAX_LISTED_PAULI_COUNT:
            raise ResourceError(
                f"paulis={paulis:,} exceeds the limit of {MAX_LISTED_PAULI_COUNT:,} strings. Ask for fewer."
            )
        selected_paulis = sample_local_paulis(n_qubits, max_weight, count, random)
    elif locality is not None or not (labels := check_list("paulis", paulis)):
        raise ValueError("A list of Pauli labels must not be empty, and cannot be combined with locality.")
    else:
        selected_paulis = [item if isinstance(item, Pauli) else parse_pauli_label(item, n_qubits) for item in labels]
    return iter(selected_paulis), len(selected_paulis)


@budgeted
def minimum_accuracy(
    feature_map: Any,
    X: ArrayLike,
    y: ArrayLike,
    locality: int | None = None,
    *,
    paulis: int | Sequence[str | Pauli] | None = None,
    n_shuffles: int = 0,
    backend: Backend | None = None,
    random_state: Any = 0,
) -> MinimumAccuracy:
    """Find the best training accuracy of a threshold on one Pauli expectation value.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        The map that turns rows into states.
    X : array-like of shape (n_samples, n_features)
        The rows.
    y : array-like of shape (n_samples,)
        The class labels.
    locality : int, optional
        Try only Pauli strings on at most this many qubits. A shallow map then works at any width.
    paulis : int or list of str, optional
        Try only this many Pauli strings, drawn at random, or only those with these Qiskit labels.
    n_shuffles : int, default=0
        Also find the accuracy under this many shuffles of the labels.
    backend : Backend, optional
        Where the expectation values are measured. By default they are simulated exactly.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the choice of Pauli strings and the shuffles.

    Returns
    -------
    MinimumAccuracy
        The accuracy, the splits that reach it, and the accuracies under shuffled labels.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> X = [[0.4, 0.4], [-0.4, -0.4], [0.4, -0.4], [-0.4, 0.4]]
    >>> result = minimum_accuracy(ProductMap(), X, ["same", "same", "different", "different"])
    >>> result.accuracy, result.pauli
    (1.0, 'XX')
    """
    rows, labels = check_X_y(X, y, dtype=np.float64)
    check_classification_targets(labels)
    classes, codes = np.unique(labels, return_inverse=True)
    if len(classes) < 2:
        raise ValueError("Minimum accuracy needs at least two classes.")
    random = check_random_state(random_state)
    batch = as_feature_map(feature_map).encode(rows)
    selected_paulis, n_paulis = _select_paulis(batch.n_qubits, locality, paulis, random)
    is_complete = backend is None and paulis is None and n_paulis == 4**batch.n_qubits - 1
    if n_paulis * len(rows) > MAX_COEFFICIENT_COUNT or (not is_complete and n_paulis > MAX_LISTED_PAULI_COUNT):
        raise ResourceError(
            f"{n_paulis + 1:,} Pauli strings on {len(rows):,} rows exceed the limit of {MAX_COEFFICIENT_COUNT:,} "
            f"values, or of {MAX_LISTED_PAULI_COUNT:,} taken one by one. "
            "Use locality=2, or a random subset such as paulis=1000."
        )

    positive_classes = np.arange(len(classes))[1:] if len(classes) == 2 else np.arange(len(classes))
    label_sets = [codes, *(random.permutation(codes) for _ in range(check_count("n_shuffles", n_shuffles, 0)))]
    signs = np.hstack([np.where(label_set[:, None] == positive_classes, 1, -1) for label_set in label_sets]).astype(
        np.int32
    )
    chunk_results = (
        _search_all_paulis(batch, signs)
        if is_complete
        else _search_listed_paulis(batch, signs, selected_paulis, as_backend(backend, "expectations"))
    )
    best = next(chunk_results)
    for chunk_best in chunk_results:
        for k in np.flatnonzero(chunk_best.margins > best.margins):
            best.margins[k], best.paulis[k], best.values[k] = (
                chunk_best.margins[k],
                chunk_best.paulis[k],
                chunk_best.values[k],
            )

    label_slices = [slice(k, k + len(positive_classes)) for k in range(0, signs.shape[1], len(positive_classes))]
    (accuracy, thresholds), *shuffled = (
        _fit_splits(best.values[label_slice], signs[:, label_slice]) for label_slice in label_slices
    )
    splits = tuple(
        Split(label, format_pauli_label(pauli, batch.n_qubits), *threshold_and_side, float(1 + margin / len(rows)) / 2)
        for label, pauli, threshold_and_side, margin in zip(
            classes[positive_classes].tolist(), best.paulis, thresholds, best.margins, strict=False
        )
    )
    return MinimumAccuracy(accuracy, splits, np.array([score for score, _ in shuffled]), n_paulis + is_complete)
