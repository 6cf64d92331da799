"""Attach a backend to a loaded model. An archive never stores a device's handle."""

from typing import Any

from qiskit.providers import BackendV2

from ketlearn.backends import Device, as_backend
from ketlearn.backends.replacement import find_backend_users, iter_devices, replace_backends


def attach_backend(model: Any, backend: Any) -> Any:
    """Return a copy of `model` that runs on `backend`.

    A Qiskit backend is put into each of the model's Devices, which keep their settings. A ketlearn backend replaces
    the model's backends.
    """
    if not isinstance(backend, BackendV2):
        backend = as_backend(backend)
        if not find_backend_users(model):
            raise ValueError(f"A {type(model).__name__} takes no backend.")
        return replace_backends(model, lambda old_backend: backend)
    saved_devices = [device for device in iter_devices(model) if isinstance(device, Device)]
    if not saved_devices:
        raise ValueError(f"This model was not fitted on a Device. To run it on {backend.name}, give Device(backend).")

    def reconnect_device(old_backend: Any) -> Any:
        if not isinstance(old_backend, Device):
            return old_backend
        device = old_backend.detached(backend)
        device.account = saved_devices[0].account  # All devices of a model share one budget.
        return device

    return replace_backends(model, reconnect_device)
