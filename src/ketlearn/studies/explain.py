"""`ketlearn.explain`: record the simulator's choice of method for each request of a model, without running it."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Simulator, Twin, as_backend, exact_simulator, replace_backends
from ketlearn.backends.model_api import RequestRecorder, share_recorder
from ketlearn.backends.replacement import find_backend_users, iter_parts
from ketlearn.errors import ResourceError, suppress_diagnostic_warnings
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels import FisherKernel, Kernel, KernelSearch, KernelTransformer, ProjectedKernel
from ketlearn.kernels.input_validation import pack_model_input
from ketlearn.kernels.kernel_model import AUTO_LANDMARK_COUNT, MAX_FULL_GRAM_ROW_COUNT, KernelModel
from ketlearn.kernels.quantum.base import copy_with_backend, list_quantum_kernels
from ketlearn.kernels.search.candidates import KernelFamily
from ketlearn.reservoirs.base import Reservoir
from ketlearn.studies.explanation import Explanation, build_explanation
from ketlearn.studies.number_formatting import format_count
from ketlearn.validation import is_auto
from ketlearn.variational import KernelAligner, QNNClassifier, QNNRegressor, QuantumModel
from ketlearn.variational.optimizers import as_optimizer


class _Workload(NamedTuple):
    """A computation to explain: its display name, and a function that issues its backend requests."""

    name: str
    issue_requests: Callable[[], Any]


def explain(model_or_kernel: Any, X: Any, y: ArrayLike | None = None, *, backend: Backend | None = None) -> Explanation:
    """Report how a workload would be simulated, how long it would take and why, without running it.

    For a workload that would raise `ResourceError`, the result holds that message. With a tolerance, a few sample rows
    do run, to estimate the error. Nothing is sent to a device, and the model is not changed.

    Parameters
    ----------
    model_or_kernel : circuit, feature map, kernel, QuantumModel, reservoir, estimator or pipeline
        For a circuit or a map, the work is every qubit's state in each row, which is what `ProjectedKernel` needs.
        For a kernel it is the Gram matrix, and for a `QuantumModel`, values and gradients. For an estimator it is
        training, or one matrix or step of it; once the estimator is fitted, it is prediction.
    X : array-like
        The rows, or a reservoir's inputs.
    y : array-like, optional
        The targets. Only a pipeline whose first steps learn from them needs them.
    backend : Backend, optional
        Plan on this backend instead of the model's. For a `Device`, the result describes simulating its circuits.

    Returns
    -------
    Explanation
        The method, its time, memory and error, and why each other method was not selected.

    Examples
    --------
    >>> from qiskit.circuit.library import real_amplitudes
    >>> explanation = explain(real_amplitudes(40, reps=2), np.ones((200, 120)))
    >>> explanation.method, explanation.exact
    ('tensor network', True)
    """
    model = model_or_kernel
    user_backend = None if backend is None else as_backend(backend)
    is_map = isinstance(model, QuantumCircuit | FeatureMap)
    if not is_map and not (isinstance(model, BaseEstimator) and find_backend_users(model)):
        raise ValueError(f"explain takes a circuit, a feature map, or a model that runs circuits, not {model!r}.")
    recorder = RequestRecorder()
    model = _copy_with_recorder(ProjectedKernel(model) if is_map else model, user_backend, recorder)
    with suppress_diagnostic_warnings():
        X = pack_model_input(model, X)
        workload = _make_state_workload(model, X) if is_map else _make_model_workload(model, X, y)
        error_message = None
        try:
            workload.issue_requests()
        except ResourceError as error:
            error_message = str(error)
    if not recorder.selections and error_message is None:
        raise ValueError(f"{model_or_kernel!r} runs no circuits, so there is nothing to explain.")
    return build_explanation(workload.name, recorder.selections, error_message)


def _copy_with_recorder(model: Any, backend: Backend | None, recorder: RequestRecorder) -> Any:
    """Return a copy of `model` whose backends record each simulation request in `recorder` and run nothing.

    If `backend` is not None, a recording copy of `backend` replaces the model's own backends.
    """

    def make_recording_backend(original: Any) -> Any:
        # A copy, so that the user's backend keeps its sequence of seeds.
        copied = copy.deepcopy(original) if type(original) in (Simulator, Twin) else exact_simulator(original)
        copied._request_recorder = recorder
        return copied

    def replace_backend(original: Any) -> Any:
        return None if backend is None and original is None else make_recording_backend(backend or original)

    model = replace_backends(model, replace_backend)
    users = find_backend_users(model)
    for user in users:
        # With backend=None, a model defers to the backend of its kernel, reservoir or ansatz, if that has one.
        parameter_ids = {id(part) for part in iter_parts(list(user.get_params(deep=False).values()))}
        if user.backend is None and not any(id(other) in parameter_ids for other in users):
            user.backend = make_recording_backend(None)
    return model


def _check_rows(X: Any) -> Floats:
    """Validate `X`, and return it as a 2-D float array, which may have no columns."""
    return check_array(X, dtype=np.float64, ensure_min_features=0, input_name="X")


def _make_state_workload(kernel: ProjectedKernel, X: Any) -> _Workload:
    """Return the workload that computes the state of every qubit of `kernel`'s feature map, for each row of `X`."""
    rows = _check_rows(X)
    return _Workload(f"Every qubit's state in {format_count(len(rows), 'row')}", lambda: kernel.readings(rows))


def _make_model_workload(model: Any, X: Any, y: Any) -> _Workload:
    """Return the workload that represents `model` on `X`, as `explain` documents for each type of model.

    A pipeline's classical steps do run, with `y`, to transform `X` for its first quantum step.
    """
    if isinstance(model, Pipeline):
        for _, step in model.steps:
            if find_backend_users(step):
                return _make_model_workload(step, X, y)
            if step not in (None, "passthrough"):
                X = step.transform(X) if _is_fitted(step) else step.fit_transform(X, y)
    if isinstance(model, Kernel):
        rows = _check_rows(X)
        return _Workload(
            f"The Gram matrix of {format_count(len(rows), 'row')}", partial(_request_kernel_values, [model], rows)
        )
    if isinstance(model, QuantumModel):
        rows = np.empty((1, 0)) if X is None else _check_rows(X)
        return _Workload(
            f"Values and gradients on {format_count(len(rows), 'row')}", partial(_request_gradients, model, rows)
        )
    if isinstance(model, Reservoir):
        return _Workload("A run of this reservoir", partial(model.run, X))
    rows_text = format_count(len(X), "row")
    if _is_fitted(model):
        return _make_prediction_workload(model, X, rows_text)
    if isinstance(model, KernelModel | KernelTransformer):
        return _make_kernel_training_workload(model, _check_rows(X))
    targets = np.arange(len(X)) % 2 if y is None else y
    if isinstance(model, QNNClassifier | QNNRegressor):
        return _make_training_step_workload(model, _check_rows(X))
    if isinstance(model, KernelAligner):
        return _Workload("Each step of alignment", partial(model.set_params(n_steps=1, verbose=False).fit, X, targets))
    fit = model.fit if hasattr(model, "predict") else model.fit_transform
    return _Workload(f"Fitting {rows_text}", partial(fit, X, targets))


def _is_fitted(model: Any) -> bool:
    """Return whether `model` has a public attribute that ends in an underscore."""
    return any(name.endswith("_") and not name.startswith("_") for name in vars(model))


def _make_prediction_workload(model: Any, X: Any, rows_text: str) -> _Workload:
    """Return the workload that applies the fitted `model` to `X`. `rows_text` is its row count, such as "20 rows"."""
    if hasattr(model, "horizon_"):
        return _Workload("A forecast", partial(model.predict, model.horizon_, history=X))
    if hasattr(model, "predict"):
        return _Workload(f"Predicting {rows_text}", partial(model.predict, X))
    return _Workload(f"Transforming {rows_text}", partial(model.transform, X))


def _request_kernel_values(kernels: list[Kernel], X: Floats, basis: Floats | None = None) -> None:
    """Evaluate the quantum kernels nested in `kernels`, so that their recording backends log the requests.

    The kernel values are between the rows of `X` and the rows of `basis` (by default `X`). Classical kernels are
    skipped, because they would really be computed. A Fisher kernel's named `information` is set to None in place.
    """
    for part in (part for kernel in kernels for part in list_quantum_kernels(kernel)):
        if isinstance(part, FisherKernel) and isinstance(part.information, str):
            part.information = None
        if isinstance(part, ProjectedKernel):
            part.readings(X)
        else:
            part.resolve(X).compute(X, basis)


def _make_kernel_training_workload(model: Any, X: Floats) -> _Workload:
    """Return the workload that computes one training kernel matrix on `X` for each candidate kernel of `model`."""
    kernels, is_search = [model.kernel], False
    if isinstance(model, KernelModel):
        kernels, is_search = [], bool(model._list_searches())
        X = X if (scaler := model._make_scaler()) is None else scaler.fit(X)._transform_array(X)
        for candidate in model._list_kernels():
            families = candidate.checked_families(X, model.backend) if isinstance(candidate, KernelSearch) else None
            kernels.append(candidate if families is None else KernelFamily(*families[0], X).make_prototype_kernel())
    if is_auto(n_landmarks := getattr(model, "n_landmarks", None)):
        n_landmarks = AUTO_LANDMARK_COUNT if len(X) > MAX_FULL_GRAM_ROW_COUNT else None
    name = f"{'Each' if is_search else 'The'} Gram matrix of {format_count(len(X), 'row')}"
    if n_landmarks is not None:
        name = (
            f"The kernel between {format_count(len(X), 'row')} and {format_count(min(len(X), n_landmarks), 'landmark')}"
        )
    attached_kernels = [copy_with_backend(kernel, model.backend) for kernel in kernels]
    for part in (part for kernel in attached_kernels for part in list_quantum_kernels(kernel) if part.backend is None):
        # A search's kernel listed beside user-supplied kernels has no backend: use the default simulator with their
        # recorder.
        part.backend = share_recorder(
            next(user.backend for user in find_backend_users(model) if user.backend), Simulator()
        )
    basis = None if n_landmarks is None else X[:n_landmarks]
    if is_search:
        name += " in the search"
    return _Workload(name, partial(_request_kernel_values, attached_kernels, X, basis))


def _request_gradients(model: QuantumModel, X: Floats) -> None:
    """Request the gradient of `model` on `X` at random weights, or only its values if it has no weights."""
    weights = np.random.default_rng(0).normal(0, 0.3, model.n_weights)
    if len(weights):
        model.gradient(X, weights, np.ones((len(X), len(model.lowered().observables.offsets))))
    else:
        model(X, weights)


def _make_training_step_workload(network: QNNClassifier | QNNRegressor, X: Floats) -> _Workload:
    """Return the workload of one optimizer step of `network` on a batch of `X`. This changes `network`'s parameters."""
    n_steps = -(-len(X) // network._resolve_batch_size(len(X), as_optimizer(network.optimizer)))
    batch = X[: max(2, -(-len(X) // n_steps))]
    network.set_params(max_epochs=1, batch_size=len(batch), max_shots=None, early_stopping=False, verbose=False)
    name = f"Each training step, on {format_count(len(batch), 'row')} ({n_steps:,} to an epoch)"
    return _Workload(name, partial(network.fit, batch, np.arange(len(batch)) % 2))
