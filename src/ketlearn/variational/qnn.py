"""Quantum neural networks: a trained circuit, and a trained linear sum of its observables (Suzuki, 2024, Eq. 3.12)."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import gen_batches
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Plan, SupportsExpectations, as_backend, budgeted, exact_simulator
from ketlearn.backends.capabilities import supports_adjoint
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.backends.model_api import apply_plan, check_cost, track_fit
from ketlearn.backends.replacement import clone_on_same_backends
from ketlearn.circuits.batches import CircuitBatch, count_system_qubits
from ketlearn.circuits.observables import Observables
from ketlearn.feature_maps import FeatureMap
from ketlearn.feature_maps.base import clone_with_weights
from ketlearn.kernels.input_validation import encode_rows, requires_unscaled_rows, validate_rows
from ketlearn.kernels.kernel_model import drop_zero_weight_rows
from ketlearn.kernels.observables import ObservablesLike, as_readout
from ketlearn.kernels.scaling import BoundedScaler, compute_mean_and_std
from ketlearn.validation import (
    check_choice,
    check_count,
    check_flag,
    check_instance,
    check_number,
    check_positive,
    check_sample_weight,
    is_auto,
)
from ketlearn.variational.ansatz import LayeredAnsatz
from ketlearn.variational.custom_loss import UserLoss, wrap_classification_loss, wrap_regression_loss
from ketlearn.variational.model import LoweredModel, QuantumModel, check_weights
from ketlearn.variational.optimizers import as_optimizer
from ketlearn.variational.optimizers.base import Optimizer
from ketlearn.variational.optimizers.optimization_loop import make_rng, start_optimization
from ketlearn.variational.optimizers.scipy_optimizer import ScipyOptimizer
from ketlearn.variational.readout_refit import can_refit_readout, refit_readout
from ketlearn.variational.training import (
    Callback,
    CrossEntropy,
    EarlyStopping,
    Loss,
    SquaredError,
    Training,
    TrainingData,
    add_progress_bar,
)

_PREDICTION_BATCH_SIZE = 4096


class _BaseQNN(BaseEstimator):
    """The base class of the quantum neural networks: a trained circuit followed by a linear readout.

    Once fitted, outputs(X) = model_(scaler_.transform(X), weights_) @ coefficients_ + intercept_.
    """

    weights_: Floats
    coefficients_: Floats
    intercept_: Floats
    scaler_: BoundedScaler | None

    def __init__(
        self,
        ansatz: LayeredAnsatz | QuantumModel | FeatureMap | str = "reuploading",
        optimizer: Optimizer | ScipyOptimizer | str = "adam",
        *,
        observables: ObservablesLike | None = None,
        loss: UserLoss | None = None,
        initial_weights: ArrayLike | None = None,
        warm_start: bool = False,
        alpha: float = 0.3,
        batch_size: int | str = "auto",
        max_epochs: int = 200,
        max_shots: float | None = None,
        early_stopping: EarlyStopping | bool = True,
        standardize: bool | str = "auto",
        verbose: bool = False,
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.ansatz = ansatz
        self.optimizer = optimizer
        self.observables = observables
        self.loss = loss
        self.initial_weights = initial_weights
        self.warm_start = warm_start
        self.alpha = alpha
        self.batch_size = batch_size
        self.max_epochs = max_epochs
        self.max_shots = max_shots
        self.early_stopping = early_stopping
        self.standardize = standardize
        self.verbose = verbose
        self.backend = backend
        self.random_state = random_state

    def _build_initial_model(self, rows: Floats, rng: np.random.Generator) -> tuple[QuantumModel | FeatureMap, Floats]:
        """Return the circuit that `ansatz` gives for the columns of `rows`, and its default initial weights."""
        ansatz, n_features = self.ansatz, rows.shape[1]
        if isinstance(ansatz, FeatureMap):
            feature_map = ansatz.resolve(n_features)
            batch = encode_rows(feature_map, rows[:1], True)
            if not isinstance(batch, CircuitBatch) or not len(batch.weights):
                raise ValueError("As an ansatz, a feature map needs weights to train, as StateMap(circuit) has.")
            return feature_map, batch.weights
        if self.observables is not None:
            raise ValueError("observables applies to a feature map as the ansatz. A QuantumModel brings its own.")
        if isinstance(ansatz, QuantumModel):
            if (n_inputs := ansatz.lowered().program.n_inputs) != n_features:
                raise ValueError(f"The circuit takes {n_inputs} inputs, but the data has {n_features} columns.")
            return clone_on_same_backends(ansatz), rng.normal(0, 0.3, ansatz.n_weights)
        if not isinstance(ansatz, LayeredAnsatz):
            name = "ansatz (if no LayeredAnsatz, feature map or QuantumModel(circuit, inputs, weights, observables))"
            ansatz = LayeredAnsatz(reupload=check_choice(name, ansatz, ("reuploading", "plain")) == "reuploading")
        model = ansatz.model(n_features)
        return model, ansatz.initial_weights(model, rng)

    def _lower_model(
        self, model: QuantumModel | FeatureMap, rows: Floats, as_gates: bool = False
    ) -> tuple[LoweredModel, Floats]:
        """Return `model` compiled to a gate list with its observables, and the circuit's input values for `rows`.

        If `as_gates` is true, a feature map is expressed as gates even where the backend could load amplitudes.
        """
        if isinstance(model, QuantumModel):
            return model.lowered(), rows
        batch: Any = encode_rows(model, rows, not as_gates and supports_adjoint(self._resolve_backend()))
        readout = as_readout("Z" if self.observables is None else self.observables, count_system_qubits(batch))
        observables = Observables(readout.paulis, readout.factors.toarray(), readout.offsets)
        return LoweredModel(batch.program, observables), batch.rows

    def _should_standardize(self) -> bool:
        """Return whether to standardise the input columns before the circuit encodes them.

        `standardize="auto"` is true only for the built-in layered ansatz. Raise ValueError for an invalid
        `standardize`.
        """
        if self.standardize not in (True, False, "auto"):
            raise ValueError(f'standardize must be True, False or "auto", not {self.standardize!r}.')
        if requires_unscaled_rows(self, self.standardize):
            return False
        return isinstance(self.ansatz, LayeredAnsatz | str) if self.standardize == "auto" else bool(self.standardize)

    def _is_warm_start(self) -> bool:
        """Return whether `fit` continues from an earlier fit."""
        return check_flag("warm_start", self.warm_start) and hasattr(self, "weights_")

    def _validate_user_loss(self) -> UserLoss | None:
        """Return the parameter `loss`. Raise ValueError unless it is callable or None."""
        return check_instance("loss", self.loss, Callable | None, "a function of (y, predictions), or None")

    def _resolve_backend(self) -> SupportsExpectations:
        """Return the backend to run on: `backend`, or else the ansatz's, or else the exact simulator."""
        backend = getattr(self.ansatz, "backend", None) if self.backend is None else self.backend
        return as_backend(backend, "expectations")

    def _resolve_batch_size(self, n_rows: int, optimizer: Optimizer | ScipyOptimizer) -> int:
        """Return the number of rows per optimiser step: `batch_size`, or a size chosen from `n_rows` for "auto".

        Raise ValueError if `optimizer` is a full-batch SciPy optimiser and `batch_size` is below `n_rows`.
        """
        if not is_auto(self.batch_size):
            batch_size = check_count('batch_size (if not "auto")', self.batch_size)
            if optimizer._is_full_batch and batch_size < n_rows:
                raise ValueError(f"SciPy's optimisers use every row, so leave out batch_size={self.batch_size!r}.")
            return batch_size
        if optimizer._is_full_batch:
            return n_rows
        # Each shot samples its own row, so sampled derivatives cost no more shots on a large batch.
        return 256 if optimizer.chooses_shots else min(max(32, n_rows // 32), 256)

    def _train_circuit(
        self,
        training: Training,
        circuit: LoweredModel,
        initial_parameters: Floats,
        rng: np.random.Generator,
        callback: Callback | None,
    ) -> int:
        """Train `circuit` and its linear readout from `initial_parameters`, and return the shots spent.

        The result is stored in `training.best_parameters`. On a device with shots="auto", the circuit's weights are
        trained on the simulator if possible, and only the readout is fitted on the device; `plan_` then holds the
        selected shots per circuit, and is otherwise None.
        """
        backend, weights = self._resolve_backend(), initial_parameters[: circuit.program.n_weights]
        has_explicit_shots = self.max_shots is not None or as_optimizer(self.optimizer).chooses_shots
        self.plan_: Plan | None = None
        if has_explicit_shots or not can_refit_readout(backend, circuit, training.examples.rows, weights):
            check_cost(self._run_optimizer, backend, training, circuit, initial_parameters, rng, callback=None)
            return self._run_optimizer(backend, training, circuit, initial_parameters, rng, callback)
        self._run_optimizer(exact_simulator(backend), training, circuit, initial_parameters, rng, callback)
        self.plan_, shots = refit_readout(training, circuit, backend)
        return shots

    def _run_optimizer(
        self,
        backend: SupportsExpectations,
        training: Training,
        circuit: LoweredModel,
        initial_parameters: Floats,
        rng: np.random.Generator,
        callback: Callback | None,
    ) -> int:
        """Optimise the parameters of `circuit` and its readout on `backend`, and return the shots spent.

        The run starts from `initial_parameters`, calls `callback` after each epoch, and stores its result in
        `training`.
        """
        optimizer, max_epochs = as_optimizer(self.optimizer), check_count("max_epochs", self.max_epochs)
        batch_size = self._resolve_batch_size(training.n_rows, optimizer)
        with add_progress_bar(callback, max_epochs, check_flag("verbose", self.verbose)) as callback:
            if optimizer._is_full_batch:
                budget = np.inf if self.max_shots is None else check_positive("max_shots", self.max_shots)
                with open_gradient_method(backend, *circuit) as gradients:
                    optimizer._minimize_loss(training, gradients, initial_parameters, max_epochs, budget, callback)
                return gradients.shots_spent
            with start_optimization(
                backend,
                circuit,
                optimizer,
                initial_parameters,
                lipschitz=training.lipschitz,
                max_shots=self.max_shots,
                rng=rng,
            ) as loop:
                training.run(loop, max_epochs, batch_size, callback)
            return loop.gradients.shots_spent

    def _fit_examples(
        self, examples: TrainingData, loss: Loss, callback: Callback | None, centre: float = 0.0, std: float = 1.0
    ) -> None:
        """Train the circuit and its linear readout on `examples` under `loss`, and set the fitted attributes.

        The targets were standardised as (y - centre) / std. `coefficients_` and `intercept_` are stored in the original
        units. `callback` is called after each epoch.
        """
        rng = make_rng(self.random_state)
        stopping, readout = self.early_stopping, None
        check_instance("callback", callback, Callable | None, "a function or None")
        if not isinstance(stopping, EarlyStopping | bool):
            raise ValueError(f"early_stopping must be True, False or an EarlyStopping, not {stopping!r}.")
        model, weights = self._build_initial_model(examples.rows, rng)
        if not len(weights):
            raise ValueError("The circuit has no weights to train.")
        if self.initial_weights is not None:
            weights = check_weights(self.initial_weights, len(weights), "initial_weights")
        scaler = (
            BoundedScaler().fit(examples.rows, sample_weight=examples.weights) if self._should_standardize() else None
        )
        if self._is_warm_start():
            if len(weights) != len(self.weights_) or (scaler is None) != (self.scaler_ is None):
                raise ValueError("warm_start needs the ansatz and the standardize setting of the last fit.")
            weights, scaler = self.weights_, self.scaler_
            readout = self.coefficients_ / (std or 1.0), (self.intercept_ - centre) / (std or 1.0)
        rows = examples.rows if scaler is None else scaler._transform_array(examples.rows)
        circuit, rows = self._lower_model(model, rows, as_optimizer(self.optimizer)._requires_gates)
        training = Training(
            examples._replace(rows=rows),
            loss,
            circuit,
            check_number("alpha", self.alpha, low=0),
            EarlyStopping() if stopping is True else stopping or None,
            rng,
        )
        self.shots_ = self._train_circuit(training, circuit, training.pack_parameters(weights, readout), rng, callback)
        self.weights_, coefficients, intercepts = training.unpack_parameters(training.best_parameters)
        self.coefficients_, self.intercept_ = coefficients * std, intercepts * std + centre
        self.model_ = model if isinstance(model, QuantumModel) else clone_with_weights(model, self.weights_)
        self.scaler_ = scaler
        self.history_, self.stopped_by_ = training.history, training.stopped_by
        self.n_iter_ = len(training.history["loss"])

    @budgeted
    def _compute_outputs(self, X: ArrayLike) -> Floats:
        """Return the (n_rows, n_outputs) outputs of the fitted network on `X`."""
        check_is_fitted(self, "weights_")
        rows = validate_rows(self, X, dtype=np.float64, reset=False)
        circuit, rows = self._lower_model(
            self.model_, rows if self.scaler_ is None else self.scaler_._transform_array(rows)
        )
        with open_gradient_method(apply_plan(self._resolve_backend(), self.plan_), *circuit) as gradients:
            values = (
                gradients.values(rows[batch], self.weights_) for batch in gen_batches(len(rows), _PREDICTION_BATCH_SIZE)
            )
            return np.vstack([batch_values @ self.coefficients_ for batch_values in values]) + self.intercept_


class QNNClassifier(ClassifierMixin, _BaseQNN):
    """A quantum neural network for any number of classes, trained on cross-entropy.

    Parameters
    ----------
    ansatz : "reuploading", "plain", LayeredAnsatz, QuantumModel or feature map, default="reuploading"
        The built-in circuits take one qubit per column. A QuantumModel brings your own circuit and observables.
        A feature map has its weights trained; with `StateMap(circuit)`, the rows are quantum states.
    optimizer : str or optimiser, default="adam"
        "adam", "spsa" or "natural"; "gcans", "icans" or "sgd-ds", which choose their shots; a method of
        `ScipyOptimizer`, such as "l-bfgs-b" or "cobyla"; or an object with settings of its own.
    observables : str or list, optional
        What is measured after a feature map, as in `QuantumFeatures`. By default, Z on each qubit.
    loss : callable, optional
        `loss(y, probabilities)` returns each row's loss, in place of the cross-entropy. y holds positions in
        `classes_`. It needs no derivative.
    initial_weights : array of shape (n_weights,), optional
        Where the circuit's weights start. By default they are drawn, or are the feature map's own.
    warm_start : bool, default=False
        Continue from the last fit's weights, readout and scaler. The optimiser and the history start afresh.
    alpha : float, default=0.3
        The penalty on the squared coefficients of the observables, against the loss summed over rows.
    batch_size : int or "auto", default="auto"
        The rows in each step. "auto" is from 32 to 256.
    max_epochs : int, default=200
        The most passes over the rows.
    max_shots : int, optional
        Training stops before it would pass this.
    early_stopping : bool or EarlyStopping, default=True
        True stops once the training loss has settled.
    standardize : bool or "auto", default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for the built-in circuits.
    verbose : bool, default=False
        Show progress on standard error.
    backend : Backend, optional
        Where the circuits run. By default, on the ansatz's own backend or the exact simulator.
    random_state : int, RandomState or None, default=0
        Draws the start, the batches, and any shots that the optimiser chooses.

    Attributes
    ----------
    model_ : QuantumModel or feature map
        The circuit. A feature map holds its trained weights.
    weights_ : array of shape (n_weights,)
        The circuit's trained weights.
    coefficients_, intercept_ : arrays
        Turn the circuit's expectation values into a score for each class.
    offsets_ : array of shape (n_classes,)
        Added to the scores before they become probabilities. They are 0, unless `ketlearn.compare` weighted the
        classes: then they restore the classes' true proportions.
    history_ : dict of lists
        "loss", "validation_loss" and "shots" after each epoch.
    stopped_by_ : str
        "early_stopping", "max_epochs", "max_shots" or "callback"; from SciPy, also "converged" or "optimizer".
    plan_ : Plan or None
        On a device whose shots are "auto", the weights are trained on the simulator and the readout is fitted again on
        the device, unless `max_shots` or an optimiser's own shots ask for training there. This holds the shots chosen.
    shots_ : int
        The shots that training took.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> QNNClassifier().fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    classes_: NDArray[Any]

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, *, callback: Callback | None = None
    ) -> Self:
        """Train the circuit's weights and the linear readout on the rows `X` and the class labels `y`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : array of shape (n_rows,)
            Each row's class.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.
        callback : callable, optional
            Gets an `Epoch` after each one. A true result stops the training.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            rows, labels = validate_rows(self, X, y, dtype=np.float64, reset=not self._is_warm_start())
            check_classification_targets(labels)
            rows, labels, weights = drop_zero_weight_rows(rows, labels, check_sample_weight(sample_weight, len(rows)))
            classes, codes = np.unique(labels, return_inverse=True)
            if len(classes) < 2:
                raise ValueError(f"A classifier needs at least two classes, but y holds one class: {classes[0]!r}.")
            if self._is_warm_start() and not np.array_equal(classes, self.classes_):
                raise ValueError(f"warm_start needs the classes of the last fit, {self.classes_}, not {classes}.")
            user_loss = self._validate_user_loss()
            loss = (
                CrossEntropy(len(classes)) if user_loss is None else wrap_classification_loss(user_loss, len(classes))
            )
            self._fit_examples(TrainingData(rows, codes, weights), loss, callback)
            self.classes_, self.offsets_ = classes, np.zeros(len(classes))
        return self

    def decision_function(self, X: ArrayLike) -> Floats:
        """Return the log-odds of `classes_[1]` for two classes, and otherwise each class's score.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_classes)
            Larger is likelier.
        """
        scores = self._compute_outputs(X)
        return scores[:, 1] - scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: ArrayLike) -> NDArray[Any]:
        """Predict each row's class.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            Entries of `classes_`.
        """
        class_indices = self._compute_outputs(X).argmax(axis=1)
        return self.classes_[class_indices]

    def predict_proba(self, X: ArrayLike) -> Floats:
        """Predict each class's probability.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return softmax(self._compute_outputs(X) + self.offsets_, axis=1)


class QNNRegressor(RegressorMixin, _BaseQNN):
    """A quantum neural network trained on squared error.

    The target is standardised for training, so losses count its variance as 1.

    Parameters
    ----------
    ansatz : "reuploading", "plain", LayeredAnsatz, QuantumModel or feature map, default="reuploading"
        The built-in circuits take one qubit per column. A QuantumModel brings your own circuit and observables.
        A feature map has its weights trained; with `StateMap(circuit)`, the rows are quantum states.
    optimizer : str or optimiser, default="adam"
        "adam", "spsa" or "natural"; "gcans", "icans" or "sgd-ds", which choose their shots; a method of
        `ScipyOptimizer`, such as "l-bfgs-b" or "cobyla"; or an object with settings of its own.
    observables : str or list, optional
        What is measured after a feature map, as in `QuantumFeatures`. By default, Z on each qubit.
    loss : callable, optional
        `loss(y, predictions)` returns each row's loss, in place of the squared error. It gets the target's own units,
        and needs no derivative.
    initial_weights : array of shape (n_weights,), optional
        Where the circuit's weights start. By default they are drawn, or are the feature map's own.
    warm_start : bool, default=False
        Continue from the last fit's weights, readout and scaler. The optimiser and the history start afresh.
    alpha : float, default=0.3
        The penalty on the squared coefficients of the observables, against the loss summed over rows.
    batch_size : int or "auto", default="auto"
        The rows in each step. "auto" is from 32 to 256.
    max_epochs : int, default=200
        The most passes over the rows.
    max_shots : int, optional
        Training stops before it would pass this.
    early_stopping : bool or EarlyStopping, default=True
        True stops once the training loss has settled.
    standardize : bool or "auto", default="auto"
        Put the columns through `BoundedScaler`. "auto" does so only for the built-in circuits.
    verbose : bool, default=False
        Show progress on standard error.
    backend : Backend, optional
        Where the circuits run. By default, on the ansatz's own backend or the exact simulator.
    random_state : int, RandomState or None, default=0
        Draws the start, the batches, and any shots that the optimiser chooses.

    Attributes
    ----------
    model_ : QuantumModel or feature map
        The circuit. A feature map holds its trained weights.
    weights_ : array of shape (n_weights,)
        The circuit's trained weights.
    coefficients_, intercept_ : arrays
        Turn the circuit's expectation values into the prediction.
    history_ : dict of lists
        "loss", "validation_loss" and "shots" after each epoch.
    stopped_by_ : str
        "early_stopping", "max_epochs", "max_shots" or "callback"; from SciPy, also "converged" or "optimizer".
    shots_ : int
        The shots that training took.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 80)[:, None]
    >>> QNNRegressor().fit(X[::2], 1000 * np.sin(X[::2, 0])).score(X[1::2], 1000 * np.sin(X[1::2, 0])) > 0.9
    True
    """

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, *, callback: Callback | None = None
    ) -> Self:
        """Train the circuit's weights and the linear readout on the rows `X` and the targets `y`.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The training rows.
        y : array of shape (n_rows,)
            Each row's target.
        sample_weight : array of shape (n_rows,), optional
            How much each row counts.
        callback : callable, optional
            Gets an `Epoch` after each one. A true result stops the training.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            rows, target = validate_rows(self, X, y, dtype=np.float64, y_numeric=True, reset=not self._is_warm_start())
            rows, target, weights = drop_zero_weight_rows(
                rows, target.astype(float), check_sample_weight(sample_weight, len(rows))
            )
            centre, std = compute_mean_and_std(target, weights)
            target, user_loss = (target - centre) / (std or 1.0), self._validate_user_loss()
            loss = SquaredError() if user_loss is None else wrap_regression_loss(user_loss, target, centre, std or 1.0)
            self._fit_examples(TrainingData(rows, target, weights), loss, callback, centre, std)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        """Predict each row's target.

        Parameters
        ----------
        X : array of shape (n_rows, n_columns)
            The new rows.

        Returns
        -------
        array of shape (n_rows,)
            The predictions.
        """
        return self._compute_outputs(X)[:, 0]
