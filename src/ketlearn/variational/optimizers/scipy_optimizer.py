"""Train a network by one of SciPy's minimisers, on all its rows at once."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from scipy.optimize import minimize
from sklearn.base import BaseEstimator

from ketlearn.arrays import Floats
from ketlearn.backends.gradients import Gradients
from ketlearn.errors import ResourceError
from ketlearn.validation import check_choice, check_instance
lazy from ketlearn.variational.training import Callback, Training

_GRADIENT_METHODS = ("l-bfgs-b", "bfgs", "cg", "slsqp", "tnc")
METHODS = (*_GRADIENT_METHODS, "cobyla", "cobyqa", "nelder-mead", "powell")


class _StopMinimization(Exception):
    """Raised from the objective or the callback to end `scipy.optimize.minimize` early."""


class ScipyOptimizer(BaseEstimator):
    """One of SciPy's minimisers, as the `optimizer` of a network. Each of its iterations counts as an epoch.

    SciPy moves the circuit's weights alone. At each point the best linear readout is solved for, which takes no more
    circuits. These methods expect exact values: with shots, prefer `SPSA` or `Adam`.

    Parameters
    ----------
    method : str, default="L-BFGS-B"
        "L-BFGS-B", "BFGS", "CG", "SLSQP" or "TNC", which get gradients; or "COBYLA", "COBYQA", "Nelder-Mead" or
        "Powell", which get only values.
    options : dict, optional
        Passed to `scipy.optimize.minimize`.

    Examples
    --------
    >>> from ketlearn.variational import QNNRegressor
    >>> X = np.linspace(-3, 3, 30)[:, None]
    >>> network = QNNRegressor(optimizer=ScipyOptimizer("BFGS", {"maxiter": 20}))
    >>> network.fit(X, np.sin(X[:, 0])).score(X, np.sin(X[:, 0])) > 0.95
    True
    """

    _is_full_batch: ClassVar[Literal[True]] = True
    _requires_gates = False

    def __init__(self, method: str = "L-BFGS-B", options: Mapping[str, Any] | None = None) -> None:
        self.method = method
        self.options = options

    @property
    def chooses_shots(self) -> bool:
        """False, since every evaluation takes the backend's shots."""
        return False

    def _minimize_loss(
        self,
        training: Training,
        gradients: Gradients,
        parameters: Floats,
        max_epochs: int,
        max_shots: float,
        callback: Callback | None,
    ) -> None:
        """Minimise the loss of `training` from `parameters`, leaving the result in `training.best_parameters`."""
        name = self.method
        method = check_choice("method", name.lower() if isinstance(name, str) else name, METHODS)
        options = check_instance("options", self.options, Mapping | None, "a dict or None")
        rows, n_weights = training.examples.rows, gradients.program.n_weights
        has_gradient = method in _GRADIENT_METHODS
        evaluation_shots = (gradients.count_gradient_shots if has_gradient else gradients.count_value_shots)(
            len(rows)
        ) + training.count_validation_shots(gradients)
        if evaluation_shots > max_shots:
            raise ResourceError(
                f"One evaluation takes {evaluation_shots:,} shots, but max_shots is {max_shots:,.0f}. Raise it."
            )
        best_parameters, lowest_loss = parameters, np.inf
        n_calls, is_recorded = 0, True

        def evaluate_objective(weights: Floats) -> Any:
            nonlocal n_calls
            if gradients.shots_spent + evaluation_shots > max_shots:
                training.stopped_by = "max_shots"
                raise _StopMinimization
            loss, n_calls = np.inf, n_calls + 1

            def compute_cotangents(values: Floats) -> Floats:
                nonlocal loss, best_parameters, lowest_loss, is_recorded
                readout, loss, value_gradient = training.fit_readout(values, best_parameters[n_weights:])
                if loss < lowest_loss:
                    best_parameters = np.concatenate([weights, readout])
                    lowest_loss, is_recorded = loss, False
                return value_gradient  # The readout is optimal, so its own change adds nothing to the gradient.

            if has_gradient:
                gradient = gradients.vjp(rows, weights, compute_cotangents, n_calls)
                return loss, gradient
            compute_cotangents(gradients.values(rows, weights, n_calls))
            return loss

        def finish_iteration(_: Floats) -> None:
            nonlocal is_recorded
            is_recorded = True
            # Without a gradient, an iteration explores one direction, so it counts as 1 / n_weights of a step.
            n_steps = 1 if has_gradient else 1 / n_weights
            if (
                training.record_epoch(gradients, best_parameters, lowest_loss, n_steps, callback)
                or len(training.history["loss"]) >= max_epochs
            ):
                raise _StopMinimization

        try:
            start = parameters[:n_weights]
            result = minimize(
                evaluate_objective,
                start,
                method=method,
                jac=has_gradient or None,
                callback=finish_iteration,
                options=options,
            )
            training.stopped_by = "converged" if result.success else "optimizer"
        except _StopMinimization:
            pass
        if not is_recorded:
            training.record_epoch(gradients, best_parameters, lowest_loss, 0, None)
