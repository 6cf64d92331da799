"""Quantum metric learning: train a feature map's weights so that its kernel suits the labels."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Backend, as_backend, budgeted
from ketlearn.backends.gradients import Cotangents, compute_overlap_gradient, open_gradient_method
from ketlearn.backends.model_api import check_cost, track_fit
from ketlearn.circuits.batches import CircuitBatch, count_system_qubits
from ketlearn.circuits.observables import Observables
from ketlearn.feature_maps import AlternatingMap
from ketlearn.feature_maps.base import clone_with_weights
from ketlearn.kernels import FidelityKernel, ProjectedKernel
from ketlearn.kernels.alignment import build_target_matrix, center_gram
from ketlearn.kernels.input_validation import validate_rows
from ketlearn.kernels.observables import as_readout
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.kernels.svm.solvers import HingeSolver, RegressionSolver
from ketlearn.validation import check_choice, check_count, check_flag, check_positive
from ketlearn.variational.optimizers.adam import Adam
from ketlearn.variational.optimizers.optimization_loop import make_rng
from ketlearn.variational.training import iter_with_progress

_EPSILON = 0.1  # As in QSVR.


def compute_alignment_and_gradient(gram: Floats, targets: Floats) -> tuple[float, Floats]:
    """Return the centred kernel-target alignment of the Gram matrix `gram`, and its gradient by `gram`.

    The alignment is the cosine between the centred `gram` and `targets @ targets.T`, or 0 if either is zero.
    `targets` has shape (rows, outputs) and must be centred.
    """
    centred, ideal = center_gram(gram), targets @ targets.T
    norm, ideal_norm = np.linalg.norm(centred), np.linalg.norm(ideal)
    if norm < 1e-12 or not ideal_norm:
        return 0.0, np.zeros_like(gram)
    cosine = float(np.vdot(centred, ideal) / (norm * ideal_norm))
    return cosine, (ideal / ideal_norm - cosine * centred / norm) / norm


def compute_svm_loss_and_gradient(gram: Floats, y: NDArray[Any], C: float) -> tuple[float, Floats]:
    """Return the optimal objective of an SVM with penalty `C` on `gram`, and its gradient with respect to `gram`.

    A float `y` is a regression target, and an integer `y` has class indices. At the optimum, the change of the dual
    coefficients adds nothing to the gradient (Danskin's theorem).
    """
    is_regression = y.dtype.kind == "f"
    solver = RegressionSolver(_EPSILON) if is_regression else HingeSolver(np.ones(max(y.max() + 1, 2)))
    duals = solver.solve(gram, y, np.ones(len(y)), C).coefficients
    linear_term = y @ duals[:, 0] - _EPSILON * np.abs(duals).sum() if is_regression else np.abs(duals).sum()
    gram_gradient = -duals @ duals.T / 2
    return float(linear_term + np.vdot(gram_gradient, gram)), gram_gradient


def _compute_projected_kernel_gradient(
    kernel: ProjectedKernel, batch: CircuitBatch, cotangents: Cotangents, draw: int
) -> Floats:
    """Return the gradient with respect to `batch.weights` of a loss on the projected `kernel`'s Gram matrix.

    `cotangents` maps the Gram matrix to the loss's derivatives with respect to its entries. `draw` is an index for
    the random shots: different values give independent shot noise.
    """
    gamma, readout = check_positive("gamma", kernel.gamma), as_readout(kernel.observables, count_system_qubits(batch))

    def compute_point_gradient(points: Floats) -> Floats:
        gram = np.exp(-gamma / 2 * cdist(points, points, "sqeuclidean"))
        distance_gradient = 2 * gamma * cotangents(gram) * gram
        return distance_gradient @ points - distance_gradient.sum(axis=1, keepdims=True) * points

    observables = Observables(readout.paulis, readout.coordinate_matrix.toarray(), np.zeros(len(readout.offsets)))
    with open_gradient_method(as_backend(kernel.backend, "expectations"), batch.program, observables) as gradients:
        return gradients.vjp(batch.rows, batch.weights, compute_point_gradient, draw)


def compute_kernel_gradient(kernel: Any, batch: CircuitBatch, cotangents: Cotangents, draw: int = 0) -> Floats:
    """Return the gradient with respect to `batch.weights` of a loss on a fidelity or projected Gram matrix.

    `cotangents` maps the Gram matrix of `kernel` to the loss's derivatives with respect to its entries. `draw` is
    an index for the random shots: different values give independent shot noise.
    """
    if isinstance(kernel, ProjectedKernel):
        return _compute_projected_kernel_gradient(kernel, batch, cotangents, draw)
    return compute_overlap_gradient(as_backend(kernel.backend, "overlaps"), batch, cotangents, draw, kernel.protocol)


class KernelAligner(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """Trains the weights of a kernel's feature map by centred kernel-target alignment, or by an SVM's own loss.

    Use `kernel_` in any kernel model, or follow this step with an estimator that has kernel="precomputed".
    Like every kernel, it computes on the numbers given, so scale the columns first. Give a continuous target as
    floats, and classes as any other type.

    Parameters
    ----------
    kernel : FidelityKernel or ProjectedKernel, optional
        On a map with weights, which are the starting point. By default, projected on `AlternatingMap(scale=0.5)`.
    loss : {"alignment", "svm"}, default="alignment"
        "svm" lowers the optimum of the SVM's objective, which widens its margin (Glick et al., 2024). Several classes
        add their one-vs-one objectives, and a target with non-integer values uses that of `QSVR`.
    C : float, default=1.0
        The SVM's penalty on margin errors. Only `loss="svm"` takes another value.
    n_steps : int, default=100
        The steps of Adam. Each uses the Gram matrix of one random batch.
    batch_size : int, default=64
        The rows in a batch.
    learning_rate : float, default=0.05
        Adam's step size.
    verbose : bool, default=False
        Show progress on standard error.
    backend : Backend, optional
        Where the kernel runs, if not on its own backend.
    random_state : int, RandomState or None, default=0
        Draws the batches.

    Attributes
    ----------
    kernel_ : Kernel
        The kernel with its trained weights.
    history_ : array of shape (n_steps,)
        The alignment, or the SVM's loss, of each step's batch.
    basis_ : array
        The training rows.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> history = KernelAligner().fit(*make_moons(60, random_state=0)).history_
    >>> bool(history[-1] > history[0])
    True
    """

    def __init__(
        self,
        kernel: FidelityKernel | ProjectedKernel | None = None,
        *,
        loss: str = "alignment",
        C: float = 1.0,
        n_steps: int = 100,
        batch_size: int = 64,
        learning_rate: float = 0.05,
        verbose: bool = False,
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.C = C
        self.n_steps = n_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.verbose = verbose
        self.backend = backend
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _build_objective(self, labels: NDArray[Any]) -> Callable[[Floats, Indices], tuple[float, Floats]]:
        """Return the training objective for `labels`, as a function of a mini-batch's Gram matrix and row indices.

        The function returns the alignment or the SVM objective, as `loss` selects, and the gradient by the Gram
        matrix of the quantity to minimise (the negated alignment, or the SVM objective).
        """
        C = check_positive("C", self.C)
        if check_choice("loss", self.loss, ("alignment", "svm")) == "svm":
            is_regression = labels.dtype.kind == "f" and type_of_target(labels) == "continuous"
            y = labels if is_regression else np.unique(labels, return_inverse=True)[1]
            if not y.any():
                raise ValueError(f"An SVM needs at least two classes, but y holds one class: {labels[0]!r}.")
            return lambda gram, indices: compute_svm_loss_and_gradient(gram, y[indices], C)
        if C != 1:
            raise ValueError(f'C={C:g} has no effect on the alignment. Use loss="svm", or leave C out.')

        def compute_alignment_objective(gram: Floats, indices: Indices) -> tuple[float, Floats]:
            value, gram_gradient = compute_alignment_and_gradient(
                gram, build_target_matrix(labels[indices], len(indices))
            )
            return value, -gram_gradient

        return compute_alignment_objective

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the weights of the kernel's feature map on `X` and `y` by Adam, and store the result as `kernel_`.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows, which are not scaled.
        y : array-like of shape (n_rows,)
            Their targets.

        Returns
        -------
        self
            The fitted transformer.
        """
        with track_fit(self):
            check_cost(self._train_weights, X, y)
            return self._train_weights(X, y)

    def _train_weights(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Train the kernel's weights on `X` and `y` by Adam, store the fitted attributes, and return self."""
        rows, labels = validate_rows(self, X, y, dtype=np.float64, copy=True, ensure_min_samples=2)
        initial_kernel = ProjectedKernel(AlternatingMap(scale=0.5)) if self.kernel is None else self.kernel
        if not isinstance(initial_kernel, FidelityKernel | ProjectedKernel):
            raise ValueError(f"kernel must be a FidelityKernel or a ProjectedKernel, not {initial_kernel!r}.")
        kernel: Any = copy_with_backend(initial_kernel, self.backend).resolve(rows)
        batch = kernel._encode(rows, None, as_gates=not kernel.is_exact)[0]
        if not isinstance(batch, CircuitBatch) or not len(batch.weights):
            raise ValueError("The feature map has no weights to train. Use AlternatingMap() or give CircuitMap some.")

        objective = self._build_objective(labels)
        rng = make_rng(self.random_state)
        history: list[float] = []
        batch_size = min(check_count("batch_size", self.batch_size, 2), len(rows))
        moves = Adam(self.learning_rate).moves(1.0)
        next(moves)

        def compute_cotangents(gram: Floats) -> Floats:
            value, gram_gradient = objective(gram, indices)
            history.append(value)
            return gram_gradient

        for step in iter_with_progress(
            range(check_count("n_steps", self.n_steps)), "Aligning", check_flag("verbose", self.verbose)
        ):
            indices = rng.choice(len(rows), batch_size, replace=False)
            gradient = compute_kernel_gradient(
                kernel, batch._replace(rows=batch.rows[indices]), compute_cotangents, step
            )
            batch = batch._replace(weights=batch.weights - moves.send((gradient, np.empty(0))).step)

        kernel.feature_map = clone_with_weights(kernel.feature_map, batch.weights)
        self.kernel_, self.basis_, self.history_ = kernel, rows, np.array(history)
        return self

    @budgeted
    def transform(self, X: ArrayLike) -> Floats:
        """Return the trained kernel's values between each row of `X` and each training row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            New rows.

        Returns
        -------
        ndarray of shape (n_rows, n_training_rows)
            The kernel values.
        """
        check_is_fitted(self)
        rows = validate_rows(self, X, dtype=np.float64, reset=False)
        backend = getattr(self.kernel, "backend", None) if self.backend is None else self.backend
        return copy_with_backend(self.kernel_, as_backend(backend)).compute(rows, self.basis_)

    def fit_transform(self, X: ArrayLike, y: Any = None) -> Floats:
        """Train the feature map's weights on `X` and `y`, and return the trained kernel's Gram matrix of `X`.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The training rows, which are not scaled.
        y : array-like of shape (n_rows,), optional
            Their targets.

        Returns
        -------
        ndarray of shape (n_rows, n_rows)
            The trained kernel's values.
        """
        with track_fit(self):
            check_cost(self._train_and_compute_gram, X, y)
            return self._train_and_compute_gram(X, y)

    def _train_and_compute_gram(self, X: ArrayLike, y: ArrayLike) -> Floats:
        """Train the weights on `X` and `y`, and return the Gram matrix of the training rows."""
        return self._train_weights(X, y).kernel_.compute(self.basis_, None)

    @property
    def _n_features_out(self) -> int:
        """The number of output columns, which is one for each training row."""
        return len(self.basis_)
