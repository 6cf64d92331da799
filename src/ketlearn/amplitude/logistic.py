"""Logistic regression by Newton's method with amplitude estimation."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, log_expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.amplitude.design import ScaledDesign
from ketlearn.amplitude.newton import NewtonSolver, Objective
from ketlearn.arrays import Floats, Mask
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_generator
from ketlearn.validation import check_fraction, check_positive


def _build_log_loss(rows: Floats, positive: Mask, ridge: float) -> Objective:
    """Build the mean log loss of `rows` with the binary labels `positive`, plus the `ridge` penalty.

    The rows lie in [-1, 1], so a term's gradient is at most 1 and its Hessian at most 1/4.
    """

    def compute_gradient(x: Floats) -> Floats:
        return (expit(rows @ x) - positive) @ rows / len(rows)

    def compute_hessian(x: Floats) -> Floats:
        probability = expit(rows @ x)
        return interruptible_linalg.matmul(rows.T * (probability * (1 - probability)), rows) / len(rows)

    return Objective(compute_gradient, compute_hessian, 1.0, 0.25, len(rows), ridge, ridge)


class QAELogisticRegression(ClassifierMixin, BaseEstimator):
    """Ridge logistic regression with a proven bound on the coefficients' error, trained by simulated quantum amplitude
    estimation (QAE). More than two classes are fitted one against the rest.

    It minimises the mean log loss plus alpha |a|^2 / 2, with columns scaled into [-1, 1]. The intercept is in
    the penalty, because the certificate needs convexity in every direction.

    Parameters
    ----------
    epsilon : float, default=0.01
        The Euclidean error allowed in each class's scaled coefficients.
    random_state : int, Generator or RandomState, optional
        Seeds the measurements.
    alpha : float, default=1e-3
        The strength of the penalty. A smaller one takes more oracle calls.
    delta : float, default=0.01
        The probability that the certificate is wrong.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The class labels.
    coef_ : ndarray of shape (1, n_features) or (n_classes, n_features)
        The coefficients, in the table's units.
    intercept_ : ndarray of shape (1,) or (n_classes,)
        The intercepts.
    n_iter_ : int
        The most Newton steps that any class took.
    error_bound_ : float
        The largest certified error of any class, at most `epsilon`.
    oracle_calls_ : int
        Calls of the oracle that gives one derivative of one row's loss, over all classes.
    classical_calls_ : int
        The derivatives that direct summation takes.
    break_even_rows_ : int
        The number of rows above which `oracle_calls_` is less than `classical_calls_`.
    n_features_in_ : int
        The number of columns seen in `fit`.

    Examples
    --------
    >>> QAELogisticRegression(random_state=0).fit([[0], [1], [4], [5]], ["a", "a", "b", "b"]).predict([[0.5]])
    array(['a'], dtype='<U1')
    """

    def __init__(
        self, epsilon: float = 0.01, random_state: Any = None, alpha: float = 1e-3, delta: float = 0.01
    ) -> None:
        self.epsilon = epsilon
        self.random_state = random_state
        self.alpha = alpha
        self.delta = delta

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the coefficients by Newton's method on amplitude-estimated gradients and Hessians, until their error is
        provably at most `epsilon`, except with probability `delta`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The training rows.
        y : array-like of shape (n_samples,)
            The class labels.

        Returns
        -------
        self
            The fitted model.
        """
        epsilon, delta = check_fraction("epsilon", self.epsilon), check_fraction("delta", self.delta)
        alpha = check_positive("alpha", self.alpha)
        X, y = validate_data(self, X, y, dtype=np.float64)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError("y holds one class, and a classifier needs at least two.")
        design, rng = ScaledDesign.from_features(X, centred=True), as_generator(self.random_state)
        positives = [1] if len(self.classes_) == 2 else list(range(len(self.classes_)))
        solvers = [
            NewtonSolver(_build_log_loss(design.matrix, labels == label, alpha), epsilon, rng) for label in positives
        ]
        fits = [
            solver.run_until_certified(np.zeros(design.matrix.shape[1]), delta / len(solvers)) for solver in solvers
        ]
        self.coef_ = np.array([design.unscale_coefficients(fit.x) for fit in fits])
        self.intercept_ = np.array([design.unscale_intercept(fit.x) for fit in fits])
        self.n_iter_ = max(fit.iterations for fit in fits)
        self.error_bound_ = max(fit.error_bound for fit in fits)
        self.oracle_calls_ = sum(fit.oracle_calls for fit in fits)
        self.classical_calls_ = sum(fit.classical_calls for fit in fits)
        self.break_even_rows_ = self.oracle_calls_ * len(X) // self.classical_calls_ + 1
        return self

    def decision_function(self, X: Any) -> Floats:
        """Compute the log-odds of each class against the rest.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,) or (n_samples, n_classes)
            With two classes, a positive value means `classes_[1]`.
        """
        check_is_fitted(self)
        scores = validate_data(self, X, dtype=np.float64, reset=False) @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.coef_) == 1 else scores

    def _compute_class_scores(self, X: Any) -> Floats:
        """Return the log-odds of each class, of shape (n_samples, n_classes), for two classes too."""
        scores = self.decision_function(X)
        return np.column_stack([-scores, scores]) if scores.ndim == 1 else scores

    def predict_proba(self, X: Any) -> Floats:
        """Compute the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return softmax(log_expit(self._compute_class_scores(X)), axis=1)

    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the class of each row.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        ndarray of shape (n_samples,)
            The most likely labels.
        """
        best = self._compute_class_scores(X).argmax(axis=1)
        return self.classes_[best]
