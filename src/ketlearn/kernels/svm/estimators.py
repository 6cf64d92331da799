"""Support vector machines on quantum kernels."""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.exceptions import NotFittedError
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Backend
from ketlearn.backends.model_api import track_fit
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.kernel_model import KernelModel, KernelParameter, drop_zero_weight_rows, encode_groups_and_time
from ketlearn.kernels.scaling import BoundedScaler, compute_mean_and_std
from ketlearn.kernels.search.cross_validation import LearningTask
from ketlearn.kernels.search.scoring import CLASSIFICATION_METRICS, RARE_CLASS_METRICS, REGRESSION_METRICS
from ketlearn.kernels.svm.solvers import HingeSolver, RegressionSolver, SquaredHingeSolver, compute_class_margins
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_choice, check_flag, check_number, check_sample_weight

_RARE_CLASS_FRACTION = 0.1
# Nothing can be tuned for a class with fewer rows than the first, and average precision is noisy below the second.
_MIN_RARE_CLASS_ROW_COUNT = 10
_MIN_AVERAGE_PRECISION_ROW_COUNT = 100
# Rows with a margin below _LOW_MARGIN are measured again, up to _MAX_REMEASURED_FRACTION of all rows.
_LOW_MARGIN = 0.5
_MAX_REMEASURED_FRACTION = 0.25


def _compute_class_factors(
    class_weight: dict[Any, float] | str | None, labels: NDArray[Any], weights: Floats
) -> Floats:
    """Return each row's class weight. With "balanced", all classes get the same total of `weights`."""
    if class_weight != "balanced":
        return compute_sample_weight(class_weight, labels)
    codes = np.unique(labels, return_inverse=True)[1]
    class_totals = np.bincount(codes, weights)
    denominators = np.count_nonzero(class_totals) * class_totals[codes]
    return np.divide(weights.sum(), denominators, out=np.ones(len(labels)), where=denominators > 0)


class KernelClassifier(ClassifierMixin, KernelModel):
    """A kernel model with one output for each pair of classes."""

    class_weight: dict[Any, float] | str | None
    _solver_class = HingeSolver

    def _select_metric(self, scoring: str, codes: Indices, weights: Floats) -> str:
        """Return the metric that `scoring` specifies. "auto" depends on how rare the rarest class in `codes` is."""
        if check_choice("scoring", scoring, ("auto", *CLASSIFICATION_METRICS)) != "auto":
            return scoring
        if self.class_weight is not None or not self._list_searches():
            return "accuracy"
        min_class_fraction, min_class_row_count = (
            np.bincount(codes, weights).min() / weights.sum(),
            np.bincount(codes).min(),
        )
        if (
            codes.max() > 1
            or min_class_fraction >= _RARE_CLASS_FRACTION
            or min_class_row_count < _MIN_RARE_CLASS_ROW_COUNT
        ):
            return "accuracy"
        return "average_precision" if min_class_row_count >= _MIN_AVERAGE_PRECISION_ROW_COUNT else "roc_auc"

    def _build_task(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None, scoring: str, groups: Any, time: Any
    ) -> tuple[Floats, LearningTask]:
        """Validate the data and set `classes_`. Return the rows of positive weight and their classification task."""
        rows, labels = validate_rows(self, X, y, dtype=np.float64)
        check_classification_targets(labels)
        weights = check_sample_weight(sample_weight, len(rows))
        factors = _compute_class_factors(self.class_weight, labels, weights)
        weights = weights * factors
        groups_and_time = encode_groups_and_time(weights, groups, time)
        factors = factors[weights > 0]
        rows, labels, weights = drop_zero_weight_rows(rows, labels, weights)
        self.classes_, first_indices, codes = np.unique(labels, return_index=True, return_inverse=True)
        if (n_classes := len(self.classes_)) < 2:
            raise ValueError(f"A classifier needs at least two classes, but y holds one class: {self.classes_[0]!r}.")
        n_pairs = n_classes * (n_classes - 1) // 2
        hint = "Merge rare classes, or use QSVR if the target is a quantity."
        require_memory(
            16 * len(rows) * n_pairs, resolve_memory_limit(), f"Comparing {n_pairs:,} pairs of classes", hint
        )
        metric = self._select_metric(scoring, codes, weights)
        class_weights = np.ones(n_classes)
        if metric in RARE_CLASS_METRICS:  # Only the solver sees class weights, so scores and probabilities stay true.
            weights = weights / factors
            balanced = weights.sum() / (n_classes * np.bincount(codes, weights))
            class_weights = balanced if self.class_weight is None else factors[first_indices]
        return rows, LearningTask(
            self._solver_class(class_weights), metric, codes, weights, *groups_and_time, n_classes=n_classes
        )  # type: ignore[misc]

    def _compute_class_margins(self, X: ArrayLike) -> Floats:
        """Return each class's smallest margin against any other class, of shape (n_rows, n_classes)."""
        return compute_class_margins(self._compute_outputs(X), len(self.classes_))

    def _find_low_margin_rows(self, outputs: Floats, device: Any) -> Indices:
        """Return the indices of the rows of `outputs` to measure again on `device`, because their margin is low.

        These have a winning margin below `_LOW_MARGIN`, and are at most `_MAX_REMEASURED_FRACTION` of the rows.
        """
        margins = compute_class_margins(outputs, len(self.classes_)).max(axis=1)
        lowest_indices = np.argsort(margins, kind="stable")[: math.ceil(_MAX_REMEASURED_FRACTION * len(margins))]
        return np.sort(lowest_indices[device._is_below(margins[lowest_indices], _LOW_MARGIN)])

    def decision_function(self, X: ArrayLike) -> Floats:
        """Score each class for each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows,) or (n_rows, n_classes)
            For two classes, the margin towards `classes_[1]`. For more, each class's worst pairwise margin.
        """
        margins = self._compute_class_margins(X)
        return margins[:, 1] if len(self.classes_) == 2 else margins

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows,)
            The classes.
        """
        class_indices = self._compute_class_margins(X).argmax(axis=1)
        return self.classes_[class_indices]


class QSVC(KernelClassifier):
    """A support vector classifier on a quantum kernel.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        "auto" is `KernelSearch()`: it tunes a projected, Fisher or fidelity kernel, at one qubit per column. "rbf"
        tunes the classical Gaussian kernel in the same way. Searches and lists are cross-validated on an exact
        simulator, unless only the backend can run the circuit.
    C : float, "auto" or list of floats, optional
        The penalty on margin errors. By default "auto" for a searched kernel, and 1 for a given one. "auto" searches
        for as long as the score improves. Several values are compared on one kernel matrix.
    scoring : str, default="auto"
        What the search tunes: "accuracy", "log_loss", "balanced_accuracy", "roc_auc", "average_precision" or "f1".
        The last four bring balanced class weights and, for two classes, a tuned threshold; the rarer class counts as
        positive. "auto" is accuracy, unless the kernel is searched, no `class_weight` is given, and one of two
        classes has under a tenth of the rows. Then it is ROC AUC from 10 such rows, and average precision from 100.
    class_weight : dict or "balanced", optional
        The weight of each class. "balanced" makes the classes count equally.
    probability : bool, default=True
        Calibrate `predict_proba` on held-out training rows. It needs no more kernel values.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    n_landmarks : int, None or "auto", default="auto"
        Train on Nystrom features of this many rows. "auto" takes 1,000 when there are over 8,000 rows. On a device,
        for a kernel that needs a circuit for each pair of rows, it takes the fewest that score as well.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend. On a device, whatever is "auto" here or there is
        chosen for its twin and its budget.
    random_state : int, RandomState or None, default=0
        Draws the folds and the landmarks.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel in use, with its weights resolved. It takes rows that went through `scaler_`.
    C_ : float
        The penalty that was used.
    scoring_ : str
        The metric that was tuned.
    scaler_ : BoundedScaler or None
        Its `column_scales` are the learned ones, if they won.
    plan_ : Plan or None
        What was chosen for a device, with the loss and the cost of all that was tried.
    n_landmarks_ : int or None
        The number of landmarks, or None if the whole matrix was used.
    best_params_ : dict
        The settings with which a clone trains the same model, without a search.
    basis_ : array
        The rows that a prediction compares with: the support vectors or the landmarks.
    n_entries_, n_circuits_, n_shots_ : int
        The kernel values that training took from `kernel_`, and what its backend ran for them.
    validation_loss_ : float or None
        If `backend` is given: the cross-validated loss on the matrix that it measured. That is the error rate or
        the squared error by default, the absolute error for "mae", the log loss, or 1 minus another metric.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> QSVC().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        C: float | Sequence[float] | str | None = None,
        *,
        scoring: str = "auto",
        class_weight: dict[Any, float] | str | None = None,
        probability: bool = True,
        standardize: bool | str | BoundedScaler = "auto",
        n_landmarks: int | str | None = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.scoring = scoring
        self.class_weight = class_weight
        self.probability = probability
        self.standardize = standardize
        self.n_landmarks = n_landmarks
        self.calibration = calibration
        self.backend = backend
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> Self:
        """Select the kernel and `C` if they are searched, and train.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,)
            The class of each row.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row.
        groups : array of shape (n_rows,), optional
            Rows of one group, such as a patient, stay on one side of every validation fold.
        time : array of shape (n_rows,), optional
            Anything that sorts. Each validation fold trains on rows before those that it tests.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            probability = check_flag("probability", self.probability)
            rows, task = self._build_task(X, y, sample_weight, self.scoring, groups, time)
            validates = probability or task.metric in RARE_CLASS_METRICS
            validation, outputs = self._fit_task(rows, task, self.n_landmarks, self.calibration, validates)
            self.temperature_ = 1.0 if probability else None
            self.offsets_ = np.zeros(task.n_classes)
            if outputs is not None:
                threshold = validation.held_out.tune_threshold(outputs)
                self.intercept_ = self.intercept_ - threshold
                if probability:
                    margins = compute_class_margins(outputs - threshold, task.n_classes)
                    _, self.temperature_, self.offsets_ = validation.held_out.fit_softmax(margins)
        return self

    @available_if(lambda self: self.probability)
    def predict_proba(self, X: ArrayLike) -> Floats:
        """Estimate the probability of each class.

        The likeliest class is the predicted one, unless `scoring_` favours rare classes.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        margins = self._compute_class_margins(X)
        if self.temperature_ is None:
            raise NotFittedError("This model was fitted with probability=False. Fit it again.")
        return softmax(margins / self.temperature_ + self.offsets_, axis=1)


class DualQSVC(QSVC):
    """The L2-regularised dual SVM (Thomsen et al., 2021), which has the attributes of `QSVC`.

    It maximises sum(a) - sum(a_i a_j y_i y_j k_ij) / 2 - sum(a^2) / (2 C) over a >= 0. The last term makes it
    strongly convex, which is what bounds the effect of shot noise.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        "auto" is `KernelSearch()`: it tunes a projected, Fisher or fidelity kernel, at one qubit per column. "rbf"
        tunes the classical Gaussian kernel in the same way. Searches and lists are cross-validated on an exact
        simulator, unless only the backend can run the circuit.
    C : float, "auto" or list of floats, optional
        The penalty on margin errors. By default "auto" for a searched kernel, and 1 for a given one. "auto" searches
        for as long as the score improves. Several values are compared on one kernel matrix.
    scoring : str, default="auto"
        What the search tunes: "accuracy", "log_loss", "balanced_accuracy", "roc_auc", "average_precision" or "f1".
        The last four bring balanced class weights and, for two classes, a tuned threshold; the rarer class counts as
        positive. "auto" is accuracy, unless the kernel is searched, no `class_weight` is given, and one of two
        classes has under a tenth of the rows. Then it is ROC AUC from 10 such rows, and average precision from 100.
    class_weight : dict or "balanced", optional
        The weight of each class. "balanced" makes the classes count equally.
    probability : bool, default=True
        Calibrate `predict_proba` on held-out training rows. It needs no more kernel values.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    n_landmarks : int, None or "auto", default="auto"
        Train on Nystrom features of this many rows. "auto" takes 1,000 when there are over 8,000 rows. On a device,
        for a kernel that needs a circuit for each pair of rows, it takes the fewest that score as well.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend. On a device, whatever is "auto" here or there is
        chosen for its twin and its budget.
    random_state : int, RandomState or None, default=0
        Draws the folds and the landmarks.

    Examples
    --------
    >>> from ketlearn.datasets import make_xor
    >>> DualQSVC(C=100).fit(*make_xor(60, random_state=0)).n_entries_
    1830
    """

    _solver_class = SquaredHingeSolver


class QSVR(RegressorMixin, KernelModel):
    """Support vector regression on a quantum kernel. It has the attributes of `QSVC`.

    Parameters
    ----------
    kernel : "auto", "rbf", KernelSearch, Kernel or a list of these, default="auto"
        "auto" is `KernelSearch()`: it tunes a projected, Fisher or fidelity kernel, at one qubit per column. "rbf"
        tunes the classical Gaussian kernel in the same way. Searches and lists are cross-validated on an exact
        simulator, unless only the backend can run the circuit.
    C : float, "auto" or list of floats, optional
        The penalty on margin errors. By default "auto" for a searched kernel, and 1 for a given one. "auto" searches
        for as long as the score improves. Several values are compared on one kernel matrix.
    scoring : {"auto", "r2", "rmse", "mae"}, default="auto"
        What the search tunes. "auto" is "r2".
    epsilon : float, default=0.1
        Errors below this cost nothing. When the columns are standardised the target is too, and it then counts standard
        deviations.
    standardize : bool, "auto" or BoundedScaler, default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for a searched kernel.
    n_landmarks : int, None or "auto", default="auto"
        Train on Nystrom features of this many rows. "auto" takes 1,000 when there are over 8,000 rows. On a device,
        for a kernel that needs a circuit for each pair of rows, it takes the fewest that score as well.
    calibration : "auto", "denoise", "clip", "flip", "shift", "nearest" or None, default="auto"
        How a noisy training matrix is made positive (see `calibrate`). "auto" denoises, unless the kernel is exact.
    backend : Backend, optional
        Where the chosen kernel runs, if not on its own backend. On a device, whatever is "auto" here or there is
        chosen for its twin and its budget.
    random_state : int, RandomState or None, default=0
        Draws the folds and the landmarks.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 80)[:, None]
    >>> QSVR().fit(X[::2], 1000 * np.sin(X[::2, 0])).score(X[1::2], 1000 * np.sin(X[1::2, 0])) > 0.9
    True
    """

    def __init__(
        self,
        kernel: KernelParameter = "auto",
        C: float | Sequence[float] | str | None = None,
        *,
        scoring: str = "auto",
        epsilon: float = 0.1,
        standardize: bool | str | BoundedScaler = "auto",
        n_landmarks: int | str | None = "auto",
        calibration: str | None = "auto",
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.C = C
        self.scoring = scoring
        self.epsilon = epsilon
        self.standardize = standardize
        self.n_landmarks = n_landmarks
        self.calibration = calibration
        self.backend = backend
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        time: ArrayLike | None = None,
    ) -> Self:
        """Select the kernel and `C` if they are searched, and train.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,)
            The quantity of each row.
        sample_weight : array-like of shape (n_rows,), optional
            The weight of each row.
        groups : array of shape (n_rows,), optional
            Rows of one group, such as a patient, stay on one side of every validation fold.
        time : array of shape (n_rows,), optional
            Anything that sorts. Each validation fold trains on rows before those that it tests.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            metric = check_choice("scoring", self.scoring, ("auto", *REGRESSION_METRICS)).replace("auto", "r2")
            solver = RegressionSolver(check_number("epsilon", self.epsilon, low=0))
            rows, target = validate_rows(self, X, y, dtype=np.float64, y_numeric=True)
            weights = check_sample_weight(sample_weight, len(rows))
            groups_and_time = encode_groups_and_time(weights, groups, time)
            rows, target, weights = drop_zero_weight_rows(rows, target.astype(float), weights)
            target_mean, target_std = (
                (0.0, 1.0) if self._make_scaler() is None else compute_mean_and_std(target, weights)
            )
            target_std = target_std or 1.0
            task = LearningTask(solver, metric, (target - target_mean) / target_std, weights, *groups_and_time)
            self._fit_task(rows, task, self.n_landmarks, self.calibration)
            self.coefficients_ *= target_std
            self.intercept_ = self.intercept_ * target_std + target_mean
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Predict the target value of each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predictions, in the target's own units.
        """
        return self._compute_outputs(X)[:, 0]
