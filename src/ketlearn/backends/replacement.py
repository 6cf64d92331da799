"""Find the backends inside a model, and copy the model onto others."""

import copy
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, Protocol, runtime_checkable

from sklearn.base import BaseEstimator, clone

from ketlearn.backends.device.measurement_backend import MeasurementBackend


@runtime_checkable
class BackendHost(Protocol):
    """An estimator that runs other estimators on its backend, so that their value `backend` is unused."""

    def _get_hosted_models(self) -> Any:
        """Return the estimator, or list of estimators, that this estimator runs on its own backend."""


def iter_parts(model: Any, types: Any = BaseEstimator | list | tuple) -> Iterator[Any]:
    """Yield `model` and its nested attributes and items, depth first, visiting only instances of `types`, each once. A
    MeasurementBackend is not descended into.
    """
    stack, visited_ids = [model], set()
    while stack:
        if isinstance(part := stack.pop(), types) and id(part) not in visited_ids:
            visited_ids.add(id(part))
            yield part
            if isinstance(part, list | tuple):
                stack += reversed(part)
            elif not isinstance(part, MeasurementBackend | type | ModuleType):
                stack += reversed((part if isinstance(part, dict) else getattr(part, "__dict__", {})).values())


def iter_devices(model: Any) -> Iterator[MeasurementBackend]:
    """Yield each MeasurementBackend, such as a Device, Twin or DryRun, nested in the estimators, lists and tuples of
    `model`.
    """
    return (part for part in iter_parts(model) if isinstance(part, MeasurementBackend))


def find_backend_users(model: Any) -> list[Any]:
    """Return the estimators nested in `model` that have a `backend` parameter, except those that an enclosing estimator
    (a `BackendHost`) runs on its own backend.
    """
    estimators = [part for part in iter_parts(model, object) if isinstance(part, BaseEstimator)]
    users = [part for part in estimators if "backend" in vars(part) and not isinstance(part, MeasurementBackend)]
    hosts = [user for user in users if isinstance(user, BackendHost)]
    members = {id(member) for host in hosts for member in iter_parts(host._get_hosted_models())}
    return [user for user in users if id(user) not in members]


def replace_backends[Model](model: Model, replacement: Callable[[Any], Any]) -> Model:
    """Return a deep copy of `model`, fitted or not, in which each backend is replaced by `replacement(backend)`.

    `model` itself is not changed.

    Parameters
    ----------
    model : estimator, kernel, reservoir, or a list or pipeline of them
        What to copy.
    replacement : callable
        It takes each backend, or None for the default one, and returns the backend that the copy uses there.

    Returns
    -------
    object
        A deep copy. Parts that shared a backend share its replacement.

    Examples
    --------
    >>> from ketlearn.backends import Simulator
    >>> from ketlearn.kernels import QSVC
    >>> replace_backends(QSVC(), lambda old: Simulator(shots=100))
    QSVC(backend=Simulator(shots=100))
    """
    users = find_backend_users(model)
    devices = [part for part in iter_parts(model, object) if isinstance(part, MeasurementBackend)]
    backends = {
        id(backend): backend for backend in [*devices, *(user.backend for user in users)] if backend is not None
    }
    copies = {backend_id: replacement(backend) for backend_id, backend in backends.items()}
    copied = copy.deepcopy(model, copies)
    for user in users:
        if user.backend is None and id(user) in copies:
            copies[id(user)].backend = replacement(None)
    return copied


def clone_on_same_backends(model: Any) -> Any:
    """Return scikit-learn's `clone` of `model`, except that every `backend` parameter is shared and not copied.

    A copy of a backend would repeat its seeds, and a user's backend would not receive the calls.
    """
    if isinstance(model, list | tuple) and any(isinstance(part, BaseEstimator) for part in model):
        return type(model)(map(clone_on_same_backends, model))
    if not isinstance(model, BaseEstimator):
        return clone(model, safe=False)
    params = model.get_params(deep=False).items()
    return type(model)(
        **{name: value if name == "backend" else clone_on_same_backends(value) for name, value in params}
    )
