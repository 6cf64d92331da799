"""Estimate the cost of a model without sending any job."""

from collections.abc import Callable
from typing import Any

from sklearn.base import clone

from ketlearn.backends.capabilities import get_shot_count
from ketlearn.backends.device.cost import Cost
from ketlearn.backends.device.experiments.experiment import Experiment
from ketlearn.backends.device.measurement_backend import CostAccumulator, MeasurementBackend
from ketlearn.backends.device.nominal import NominalDevice
from ketlearn.backends.device.planning.dry_run import copy_for_dry_run, record_requests
from ketlearn.backends.replacement import find_backend_users, iter_devices, replace_backends
from ketlearn.errors import suppress_diagnostic_warnings
from ketlearn.validation import check_flag


def estimate_cost(
    model: Any,
    X: Any,
    y: Any = None,
    X_new: Any = None,
    *,
    backend: MeasurementBackend | None = None,
    simulate: bool = False,
) -> Cost:
    """Estimate what fitting a model would send to its device, and then predicting. Nothing is sent or changed.

    The device's circuits are not simulated, so where work depends on results the cost is a bound: every row is a
    support vector, and training runs to its last epoch. Work that a journal would answer is free.

    Parameters
    ----------
    model : estimator, kernel or reservoir
        For a kernel the cost is that of its Gram matrix, and for a reservoir, of a run.
    X, y : array-like
        As for `fit`.
    X_new : array-like, optional
        As for `predict`.
    backend : Device, Twin or NominalDevice, optional
        By default the model's own device, or `NominalDevice()` if it has none.
    simulate : bool, default=False
        Let the exact simulator's results stand in, for a closer figure than the bound.

    Returns
    -------
    Cost
        The circuits, shots, jobs and seconds of device time.

    Examples
    --------
    >>> import numpy as np
    >>> from ketlearn.feature_maps import ZZMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> estimate_cost(FidelityKernel(ZZMap()), np.eye(20, 3), backend=NominalDevice(shots=1000)).shots
    210000
    """
    if not isinstance(backend, MeasurementBackend | None):
        raise ValueError(f"backend must be a Device, a Twin or a NominalDevice, not a {type(backend).__name__}.")
    model, accumulator = clone(model), CostAccumulator()
    if backend is not None or not any(iter_devices(model)):
        if not find_backend_users(model):
            raise ValueError(f"{type(model).__name__} takes no backend, so it runs nothing on a device.")
        device = backend or NominalDevice()
        model = replace_backends(model, lambda _: device)
    if not check_flag("simulate", simulate):  # Placeholders would trigger early stopping at once.
        model.set_params(**{name: False for name in model.get_params() if name.endswith("early_stopping")})
    model = copy_for_dry_run(model, accumulator, simulate)
    with suppress_diagnostic_warnings():
        if not hasattr(model, "fit"):
            model(X)
        else:
            (model.fit if hasattr(model, "predict") else model.fit_transform)(X, y)
        if X_new is not None and not hasattr(model, "fit"):
            model(X_new, X)
        elif X_new is not None:
            (model.predict if hasattr(model, "predict") else model.transform)(X_new)
    return accumulator.cost


def count_request_cost(
    backend: Any, make_requests: Callable[[Any], Any], n_rows: int | None = None, n_pairs: int | None = None
) -> Cost:
    """Return the cost of the measurements that the function `make_requests` asks of `backend`, without running them.

    Results in a journal are ignored.

    With `n_rows` or `n_pairs`, each experiment is costed on that many rows or pairs of rows. On a simulator, no
    circuits are packed.
    """
    if not isinstance(backend, MeasurementBackend):
        backend = NominalDevice(get_shot_count(backend), n_qubits=None)
        backend.fisher_protocol, backend.shadows = "pairwise", False  # These are the shots that a simulator draws.

    def resize_experiment(experiment: Experiment) -> Experiment:
        row_count = n_pairs if experiment.is_pairwise else n_rows
        return experiment if row_count is None else experiment._replace(n_rows=row_count)

    cost = Cost()
    for device, experiments in record_requests(backend, make_requests):
        cost += device.quote([resize_experiment(experiment) for experiment in experiments])
    return cost
