"""Regression of a target series on an input series, with a reservoir."""

from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, budgeted
from ketlearn.backends.model_api import TieTolerance, check_cost, track_fit
from ketlearn.reservoirs.base import Reservoir, as_columns
from ketlearn.reservoirs.device_candidates import SCORED_STEPS, request_series, select_reservoir
from ketlearn.reservoirs.input_scaling import ScaledReservoir, build_scaled_reservoir, get_planned_backend
from ketlearn.reservoirs.readout import RidgeValidation, TimeOrderedRidge
from ketlearn.validation import check_count, check_flag, is_auto

_VALIDATION_FRACTION = 0.4


def resolve_washout(washout: Any, n_steps: int) -> int:
    """Return the number of initial steps of a series of `n_steps` to discard as the reservoir's transient.

    That is `washout`, or for "auto" a tenth of `n_steps`, up to 100. Raise ValueError if no step would remain.
    """
    if is_auto(washout):
        return min(100, n_steps // 10)
    if check_count('washout ("auto" or a count)', washout, 0) >= n_steps:
        raise ValueError(f"washout={washout} leaves none of the {n_steps} usable steps to train on.")
    return int(washout)


class ReservoirRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Predicts y_t from the inputs up to u_t, by a linear readout of a reservoir. Rows are steps, in time order.

    Parameters
    ----------
    reservoir : "auto" or Reservoir, default="auto"
        "auto" is `diverse_ensemble()`. On a device, it keeps as many members as its twin shows to be worth their cost.
    washout : "auto" or int, default="auto"
        Steps left out at the start. "auto" is a tenth of them, up to 100.
    alpha : "auto" or float, default="auto"
        The penalty, as in scikit-learn's Ridge. "auto" chooses one for each target, by predicting each of the
        last two fifths of the steps from all that came before, and guards the readout (`GuardedReadout`).
    scale_inputs : bool, default=True
        Map the training range to [0, 1]; for "auto", match that interval's mean and standard deviation instead.
    backend : Backend, optional
        Overrides the reservoir's backend.
    random_state : int, RandomState or None, default=0
        Draws the "auto" reservoir.

    Attributes
    ----------
    plan_ : Plan or None
        The members, window and shots that were chosen for a device, with the loss and cost of all that was tried.
    reservoir_ : ScaledReservoir
        The reservoir, with the scaling of its inputs.
    readout_ : callable
        The trained readout, from features to predictions.
    alpha_ : float or ndarray of shape (n_targets,)
        The penalty that was used.
    history_ : ndarray of shape (n_washout_steps, n_inputs)
        The last training inputs, from which `predict` continues by default.
    simulation_error_ : float or None
        The largest estimated error of any simulation in `fit`, or None if all were exact.

    Examples
    --------
    >>> u = np.random.default_rng(0).uniform(size=1000)
    >>> model = ReservoirRegressor().fit(u[1:800], u[:799])  # Recall the input before.
    >>> round(model.score(u[800:], u[799:-1]), 1)
    1.0
    """

    def __init__(
        self,
        reservoir: Reservoir | str = "auto",
        washout: int | str = "auto",
        alpha: float | str = "auto",
        scale_inputs: bool = True,
        backend: Backend | None = None,
        random_state: Any = 0,
    ) -> None:
        self.reservoir = reservoir
        self.washout = washout
        self.alpha = alpha
        self.scale_inputs = scale_inputs
        self.backend = backend
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Run the reservoir on the input series `X`, and fit a linear readout to the targets `y` by ridge regression.

        Parameters
        ----------
        X : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs, in time order.
        y : array-like of shape (n_steps,) or (n_steps, n_targets)
            The target at each step.

        Returns
        -------
        self
            The fitted model.
        """
        with track_fit(self):
            inputs, targets = validate_data(self, as_columns(X), y, dtype=np.float64, multi_output=True, y_numeric=True)
            target_columns = np.asarray(targets, float).reshape(len(targets), -1)
            start = resolve_washout(self.washout, len(inputs))
            gain = 1.0 if check_flag("scale_inputs", self.scale_inputs) else None

            def fit_readout(reservoir: ScaledReservoir, backend: Any, stop: int = len(inputs)) -> RidgeValidation:
                ridge = TimeOrderedRidge(start, stop)
                for first_step, features in reservoir.stream(backend, inputs[:stop], start):
                    ridge.add_rows(first_step, features, target_columns[first_step : first_step + len(features)])
                return ridge.select_penalties(self.alpha)

            def compute_loss(reservoir: ScaledReservoir, backend: Any) -> float:
                return float(
                    np.mean(
                        fit_readout(reservoir, backend, scored_step_count).errors
                        / target_columns.var(axis=0).clip(1e-300)
                    )
                )

            reservoir = build_scaled_reservoir(self.reservoir, inputs, gain, self.random_state)
            scored_step_count = min(len(inputs), start + SCORED_STEPS)
            tolerance = TieTolerance(_VALIDATION_FRACTION * (scored_step_count - start), trivial_loss=1.0)
            make_requests = partial(request_series, inputs, start)
            self.reservoir_, self.plan_ = select_reservoir(
                self, reservoir, inputs, make_requests, compute_loss, tolerance
            )
            backend = get_planned_backend(self)
            check_cost(make_requests, self.reservoir_, backend)
            validation = fit_readout(self.reservoir_, backend)
            self.readout_ = validation.refit()
            self.alpha_ = validation.alphas if targets.ndim == 2 else validation.alphas[0]
            self.history_ = inputs[len(inputs) - start :].copy()
        return self

    @budgeted
    def predict(self, X: ArrayLike, history: ArrayLike | None = None) -> Floats:
        """Predict the target at each step. The model keeps no state between calls.

        Parameters
        ----------
        X : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs, in time order.
        history : array-like of shape (n_earlier,) or (n_earlier, n_inputs), optional
            The inputs that came just before `X`. By default, the end of the training series. With an empty list, the
            reservoir starts where the mean training input settles.

        Returns
        -------
        ndarray of shape (n_steps,) or (n_steps, n_targets)
            The predictions.
        """
        check_is_fitted(self)
        inputs, earlier_inputs = self._validate_inputs(X), self._validate_history(history)
        backend = get_planned_backend(self)
        chunks = self.reservoir_.stream(backend, np.vstack([earlier_inputs, inputs]), len(earlier_inputs))
        predictions = np.concatenate([self.readout_(features) for _, features in chunks])
        return predictions if np.ndim(self.alpha_) else predictions[:, 0]

    def _validate_inputs(self, X: ArrayLike) -> Floats:
        """Return `X` as a float array of shape (n_steps, n_inputs), checked against the training columns."""
        return validate_data(self, as_columns(X), dtype=np.float64, reset=False)

    def _validate_history(self, history: ArrayLike | None) -> Floats:
        """Return the inputs that precede a prediction: `history`, or the end of the training series if it is None."""
        if history is not None and np.size(history):
            return self._validate_inputs(history)
        uses_training_end = history is None and self.history_ is not None
        return self.history_ if uses_training_end else np.empty((0, self.n_features_in_))

    def score(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, history: ArrayLike | None = None
    ) -> float:
        """Return the R² of the predictions for `X` against `y`, excluding the washout steps if `history` is None.

        Parameters
        ----------
        X : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs, in time order.
        y : array-like of shape (n_steps,) or (n_steps, n_targets)
            The target at each step.
        sample_weight : array-like of shape (n_steps,), optional
            The weight of each step.
        history : array-like of shape (n_earlier,) or (n_earlier, n_inputs), optional
            The inputs that came just before `X`; every step is then scored. Without them, `X` need not follow the
            training series, so its first `washout` steps are omitted, up to half of all.

        Returns
        -------
        float
            The coefficient of determination.
        """
        predicted = self.predict(X, history)
        check_consistent_length(predicted, y, sample_weight)
        start = 0
        if history is None:
            washout = resolve_washout("auto", len(predicted)) if is_auto(self.washout) else int(self.washout)
            start = min(washout, len(predicted) // 2)
        weights = None if sample_weight is None else np.asarray(sample_weight)[start:]
        return float(r2_score(np.asarray(y)[start:], predicted[start:], sample_weight=weights))
