"""Classification of sequences, with a reservoir."""

from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_array, check_consistent_length, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.backends import Backend, budgeted
from ketlearn.backends.model_api import TieTolerance, check_cost, track_fit
from ketlearn.backends.replacement import iter_devices
from ketlearn.model_selection.folds import make_random_folds
from ketlearn.reservoirs.base import Reservoir, as_columns
from ketlearn.reservoirs.device_candidates import select_reservoir
from ketlearn.reservoirs.input_scaling import (
    ScaledReservoir,
    advance_state,
    build_scaled_reservoir,
    get_planned_backend,
)
from ketlearn.reservoirs.readout import LinearReadout, RidgeStatistics, list_penalties
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_flag

_N_FOLDS = 5
_BATCH_SIZE, _CHUNK_STEPS = 64, 64


def as_sequences(X: Any) -> list[Floats]:
    """Convert `X` to a list of float arrays of shape (steps, inputs), one for each sequence.

    `X` is a list of sequences, or an array with one sequence in each row. Raise ValueError if the sequences are
    empty or differ in their number of inputs.
    """
    if isinstance(X, list | tuple) or (getattr(X, "ndim", 0) == 1 and X.dtype == object):
        sequences = [check_array(as_columns(sequence), dtype=np.float64, input_name="A sequence") for sequence in X]
    else:
        array = check_array(X, dtype=np.float64, allow_nd=True, input_name="X")
        sequences = list(array[..., None] if array.ndim == 2 else array)
    if len({sequence.shape[1:] for sequence in sequences}) != 1 or sequences[0].ndim != 2 or not sequences[0].size:
        raise ValueError("X must hold sequences of shape (steps,) or (steps, inputs), all with as many inputs.")
    return sequences


def _assign_folds(codes: Indices, random_state: Any) -> Indices:
    """Return, for each sequence, the index of the stratified cross-validation fold that tests it.

    `codes` holds each sequence's class index. Renumbering the classes does not change the result.
    """
    first_rows = np.unique(codes, return_index=True)[1]
    codes_by_appearance = np.argsort(np.argsort(first_rows))[codes]
    folds = make_random_folds(len(codes), _N_FOLDS, check_random_state(random_state), class_codes=codes_by_appearance)
    fold_indices = np.empty(len(codes), np.intp)
    for fold_index, (_, test_rows) in enumerate(folds):
        fold_indices[test_rows] = fold_index
    return fold_indices


class ReservoirClassifier(ClassifierMixin, BaseEstimator):
    """Classify sequences of any lengths by the time average of a reservoir's linear readout (Suzuki, 2024).

    X is a list of arrays of shape (steps,) or (steps, inputs), or an array with one such sequence in each row.

    Parameters
    ----------
    reservoir : "auto" or Reservoir, default="auto"
        "auto" is `diverse_ensemble()`. On a device, it keeps as many members as its twin shows to be worth their cost.
    train_on : {"auto", "steps", "means"}, default="auto"
        Fit the one-hot label at every step, or to each sequence's mean features. "auto" chooses, with `alpha`, by
        cross-validation over the training sequences.
    washout : int, default=0
        Steps left out at the start of each sequence.
    alpha : float or "auto", default="auto"
        The readout's ridge penalty. "auto" chooses it by cross-validation.
    scale_inputs : bool, default=True
        Map the training range to [0, 1]; for "auto", match that interval's mean and standard deviation instead.
    backend : Backend, optional
        Overrides the reservoir's backend.
    random_state : int, RandomState or None, default=0
        Draws the "auto" reservoir.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    reservoir_ : ScaledReservoir
        The reservoir, with the scaling of its inputs.
    coef_ : ndarray of shape (n_classes, n_features)
        The readout's coefficients.
    intercept_ : ndarray of shape (n_classes,)
        Its intercepts.
    alpha_ : float
        The penalty that was used.
    train_on_ : str
        "steps" or "means", as chosen.
    validation_score_ : float
        The cross-validated accuracy of that choice.
    plan_ : Plan or None
        What was chosen for a device, with the loss and the cost of all that was tried.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> waves = [np.sin(speed * np.arange(length)) for length in range(20, 30) for speed in (0.3, 1.2)]
    >>> ReservoirClassifier().fit(waves, ["slow", "fast"] * 10).predict([np.sin(1.2 * np.arange(40))])
    array(['fast'], dtype='<U4')
    """

    def __init__(
        self,
        reservoir: Reservoir | str = "auto",
        train_on: str = "auto",
        washout: int = 0,
        alpha: float | str = "auto",
        scale_inputs: bool = True,
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.reservoir = reservoir
        self.train_on = train_on
        self.washout = washout
        self.alpha = alpha
        self.scale_inputs = scale_inputs
        self.backend = backend
        self.random_state = random_state

    def _iter_batches(self, lengths: Indices, backend: Any) -> Iterator[Indices]:
        """Yield batches of indices into the sequence lengths `lengths`, shortest sequences first.

        The caller pads each batch to its longest sequence. A quantum device would bill the padding, so if `backend`
        uses a device, all the sequences in a batch have the same length.
        """
        order, is_billed = np.argsort(lengths, kind="stable"), any(iter_devices(backend))
        for group in np.split(order, np.flatnonzero(np.diff(lengths[order])) + 1 if is_billed else []):
            yield from np.array_split(group, -(-len(group) // _BATCH_SIZE))

    def _iter_feature_chunks(
        self, sequences: list[Floats], reservoir: ScaledReservoir, backend: Any
    ) -> Iterator[tuple[Indices, Floats, Mask]]:
        """Run `reservoir` on `sequences` with `backend`, and yield the features in chunks of time steps.

        Each chunk is the sequence indices, their (sequences, steps, features) array, and a (sequences, steps) mask
        that is false on padding. The first `washout` steps are discarded; raise ValueError if a sequence has no more.
        """
        lengths, washout = np.array([len(sequence) for sequence in sequences]), check_count("washout", self.washout, 0)
        if washout >= lengths.min():
            raise ValueError(f"washout={washout} leaves nothing of a sequence of {lengths.min()} steps.")
        drive = reservoir.drive(backend)
        for indices in self._iter_batches(lengths, backend):
            inputs = np.tile(reservoir.mean, (len(indices), lengths[indices].max(), 1))
            for row, index in enumerate(indices):
                inputs[row, : lengths[index]] = sequences[index]
            state = advance_state(drive, inputs[:, :washout], None)
            for start in range(washout, inputs.shape[1], _CHUNK_STEPS):
                features, state = drive(inputs[:, start : start + _CHUNK_STEPS], state)
                steps = np.arange(start, start + features.shape[1])
                yield indices, features, steps < lengths[indices, None]

    def _compute_mean_features(
        self, sequences: list[Floats], reservoir: ScaledReservoir, backend: Any, on_chunk: Any = None
    ) -> Floats:
        """Run `reservoir` on `backend`, and return the (sequences, features) time averages for `sequences`.

        The first `washout` steps are excluded. If given, `on_chunk(sequence_indices, features, step_mask)` is called
        with each chunk of time steps.
        """
        totals = np.empty(0)
        for indices, features, step_mask in self._iter_feature_chunks(sequences, reservoir, backend):
            totals = totals if totals.size else np.zeros((len(sequences), features.shape[2]))
            totals[indices] += (step_mask[:, None].astype(float) @ features)[:, 0]
            if on_chunk:
                on_chunk(indices, features, step_mask)
        return totals / [[len(sequence) - self.washout] for sequence in sequences]

    def fit(self, X: Any, y: ArrayLike) -> Self:
        """Run the reservoir on each sequence in `X`, and fit a linear readout to the class labels `y`.

        Parameters
        ----------
        X : list of array-like of shape (n_steps,) or (n_steps, n_inputs)
            The sequences, whose lengths may differ.
        y : array-like of shape (n_sequences,)
            The class of each.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            check_choice("train_on", self.train_on, ("auto", "steps", "means"))
            sequences = as_sequences(X)
            labels = check_array(column_or_1d(y, warn=True), ensure_2d=False, dtype=None)
            check_consistent_length(sequences, labels)
            check_classification_targets(labels)
            self.classes_, codes = np.unique(labels, return_inverse=True)
            if len(self.classes_) < 2:
                raise ValueError(f"y holds one class, {self.classes_[0]!r}, and a classifier needs at least two.")
            gain = 1.0 if check_flag("scale_inputs", self.scale_inputs) else None
            inputs = np.vstack(sequences)
            reservoir = build_scaled_reservoir(self.reservoir, inputs, gain, self.random_state)
            self.n_features_in_ = sequences[0].shape[1]
            folds = _assign_folds(codes, self.random_state)

            def make_requests(candidate: ScaledReservoir, backend: Any) -> None:
                deque(self._iter_feature_chunks(sequences, candidate, backend), 0)

            def compute_loss(candidate: ScaledReservoir, backend: Any) -> float:
                return 1 - copy(self)._fit_readout(sequences, codes, folds, candidate, backend).validation_score_

            tolerance = TieTolerance(len(codes))
            self.reservoir_, self.plan_ = select_reservoir(
                self, reservoir, inputs, make_requests, compute_loss, tolerance
            )
            backend = get_planned_backend(self)
            check_cost(make_requests, self.reservoir_, backend)
            return self._fit_readout(sequences, codes, folds, self.reservoir_, backend)

    def _fit_readout(
        self, sequences: list[Floats], codes: Indices, folds: Indices, reservoir: ScaledReservoir, backend: Any
    ) -> Self:
        """Run `reservoir` on `sequences` with `backend`, fit the linear readout by ridge regression, and return self.

        Cross-validation selects the penalty `alpha_`, and `train_on_`: whether to fit every time step or the time
        averages. `codes` has each sequence's class index, and `folds` the index of the fold that tests the sequence.
        """
        targets, n_folds = np.eye(len(self.classes_))[codes], int(folds.max()) + 1
        statistics = {mode: RidgeStatistics(n_folds) for mode in ("steps", "means") if self.train_on in (mode, "auto")}

        def add_steps(indices: Indices, features: Floats, step_mask: Mask) -> None:
            for fold in range(n_folds):
                rows, steps = np.nonzero(step_mask & (folds[indices] == fold)[:, None])
                statistics["steps"].add_rows(fold, features[rows, steps], targets[indices[rows]])

        means = self._compute_mean_features(sequences, reservoir, backend, add_steps if "steps" in statistics else None)
        for fold in range(n_folds if "means" in statistics else 0):
            statistics["means"].add_rows(fold, means[folds == fold], targets[folds == fold])

        trials = []
        for mode, mode_statistics in statistics.items():
            alphas = list_penalties(self.alpha, mode_statistics)
            scores = np.empty((len(alphas), *targets.shape))
            for fold in range(n_folds):
                path = mode_statistics.build_path(other for other in range(n_folds) if other != fold)
                scores[:, folds == fold] = [path.build_readout(alpha)(means[folds == fold]) for alpha in alphas]
            best_index = ((scores - targets) ** 2).sum(axis=(1, 2)).argmin()
            accuracy = np.mean(scores[best_index].argmax(axis=1) == codes)
            trials.append((accuracy, -np.sum((scores[best_index] - targets) ** 2), mode, alphas[best_index]))
        self.validation_score_, _, self.train_on_, alpha = max(trials)
        self.alpha_ = alpha * statistics[self.train_on_].count_rows()
        self.coef_, self.intercept_ = statistics[self.train_on_].build_path(range(n_folds)).build_readout(alpha)
        return self

    @budgeted
    def _compute_class_scores(self, X: Any) -> Floats:
        """Return the (n_sequences, n_classes) class scores of the sequences `X`: the readout's time averages."""
        check_is_fitted(self)
        sequences = as_sequences(X)
        if sequences[0].shape[1] != self.n_features_in_:
            raise ValueError(
                f"These sequences have {sequences[0].shape[1]} inputs at each step, "
                f"but the model was trained on {self.n_features_in_}."
            )
        return LinearReadout(self.coef_, self.intercept_)(
            self._compute_mean_features(sequences, self.reservoir_, get_planned_backend(self))
        )

    def decision_function(self, X: Any) -> Floats:
        """Return the class scores of each sequence in `X`, which are the time averages of the linear readout.

        For two classes, return the score of `classes_[1]` minus the score of `classes_[0]`.

        Parameters
        ----------
        X : list of array-like of shape (n_steps,) or (n_steps, n_inputs)
            The sequences, whose lengths may differ.

        Returns
        -------
        ndarray of shape (n_sequences, n_classes) or (n_sequences,)
            With two classes, the score of `classes_[1]` minus that of `classes_[0]`.
        """
        scores = self._compute_class_scores(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1] == 2 else scores

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each sequence.

        Parameters
        ----------
        X : list of array-like of shape (n_steps,) or (n_steps, n_inputs)
            The sequences, whose lengths may differ.

        Returns
        -------
        ndarray of shape (n_sequences,)
            The classes.
        """
        class_indices = self._compute_class_scores(X).argmax(axis=1)
        return self.classes_[class_indices]
