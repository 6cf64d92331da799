"""The capabilities that a model may query on its backend. A model never checks the backend's class."""

from collections.abc import Iterable
from typing import Any, TypeGuard

from qiskit.providers import BackendV2

from ketlearn.backends.device.cost import DEFAULT_SHOTS
from ketlearn.backends.simulator import Simulator
from ketlearn.backends.simulator.request_tracing import share_recorder
from ketlearn.backends.simulator.resources import Resources
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import MAX_EXPANDED_PROJECTORS, has_projectors
from ketlearn.errors import ResourceError
from ketlearn.validation import is_auto

_MAIN_METHODS = ("overlaps", "expectations", "fisher", "trajectories", "samples")


def supports_method(backend: Any, method_name: str) -> bool:
    """Return whether `backend` has a method named `method_name`."""
    return callable(getattr(backend, method_name, None))


def as_backend(backend: Any, needs: str | None = None) -> Any:
    """Return `backend`, or a new exact Simulator for None. Raise ValueError if it is not a ketlearn backend or lacks
    the method `needs`.

    Parameters
    ----------
    backend : backend or None
        A ketlearn backend, or your own. None stands for the exact simulator.
    needs : str, optional
        The name of a method that the backend must have, such as "overlaps".

    Returns
    -------
    backend
        The one given, or a new `Simulator` for None.
    """
    if backend is None:
        return Simulator()
    if isinstance(backend, BackendV2):
        raise ValueError(f"Wrap the Qiskit backend {backend.name}: backend=Device(...), or Twin(...) to simulate it.")
    if isinstance(backend, type) or not any(supports_method(backend, method) for method in _MAIN_METHODS):
        raise ValueError(f"backend must be a ketlearn backend such as Simulator(), or None, not {backend!r}.")
    if needs and not supports_method(backend, needs):
        raise ValueError(f"This needs a backend with the method {needs}(), which {type(backend).__name__} lacks.")
    return backend


def get_shot_count(backend: Any) -> int:
    """Return the shots that `backend` takes for each circuit, or 0 if its values have no shot noise."""
    shots = getattr(backend, "shots", None)
    return DEFAULT_SHOTS if is_auto(shots) else shots or 0


def returns_placeholders(backend: Any) -> bool:
    """Return whether `backend` returns placeholders instead of measured values, as a dry run that only counts cost
    does.
    """
    return getattr(backend, "_returns_placeholders", False)


def is_exact(backend: Any) -> bool:
    """Return whether `backend` declares that its values have neither shot noise nor gate noise."""
    return getattr(as_backend(backend), "is_exact", False)


def supports_adjoint(backend: Any) -> TypeGuard[Simulator]:
    """Return whether `backend` declares that it is a simulator that can compute exact gradients by the
    adjoint method.
    """
    return getattr(backend, "supports_adjoint", False)


def supports_gradients(backend: Any) -> bool:
    """Return whether `backend` has an `expectation_gradient` method that is valid under its current parameters."""
    return supports_method(backend, "expectation_gradient") and getattr(backend, "supports_gradients", True)


def shares_shots(backend: Any) -> bool:
    """Return whether `backend` declares that it estimates qubit-wise commuting Pauli strings from the same shots."""
    return getattr(as_backend(backend), "shares_shots", False)


def takes_amplitudes(backend: Any) -> bool:
    """Return whether `backend` declares that it can start a circuit from supplied amplitudes."""
    return getattr(as_backend(backend), "takes_amplitudes", False)


def check_projector_support(backend: Any, paulis: Iterable[Pauli]) -> None:
    """Raise ResourceError if any of `paulis` has a projector factor, such as |0><0|, and `backend` does not declare
    `supports_projectors`.
    """
    if not getattr(backend, "supports_projectors", False) and has_projectors(paulis):
        raise ResourceError(
            f"{type(backend).__name__} takes only Pauli strings, and a term with more than {MAX_EXPANDED_PROJECTORS} "
            "projectors is a sum of too many. Use a Simulator, a Twin or a Device."
        )


def exact_simulator(backend: Any) -> Simulator:
    """Return a simulator with no shots and no noise, and with the resource parameters of `backend`.

    Parameters
    ----------
    backend : backend or None
        Its threads, memory budget, tolerance and precision are kept, where it has them.

    Returns
    -------
    Simulator
        A new simulator.
    """
    resources = Resources.from_backend(as_backend(backend))
    return share_recorder(backend, Simulator(**resources._asdict()))


def get_exact_backend(backend: Any) -> Any:
    """Return `backend` if it has neither shot noise nor gate noise, and otherwise a noiseless Simulator with its
    resource limits.
    """
    return as_backend(backend) if is_exact(backend) else exact_simulator(backend)
