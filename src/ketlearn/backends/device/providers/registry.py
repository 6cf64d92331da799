"""Select the adapter for a Qiskit backend."""

from typing import Any

from ketlearn.backends.device.providers.base import ProviderAdapter
from ketlearn.backends.device.providers.braket import BraketAdapter
from ketlearn.backends.device.providers.ibm import IBMAdapter
from ketlearn.backends.device.providers.ionq import IonQAdapter
from ketlearn.backends.device.providers.local import LocalAdapter, ProviderSimulatorAdapter

# The keys are class names, so that the lookup imports no provider.
_ADAPTER_CLASSES: dict[str, type[ProviderAdapter]] = {
    "AerBackend": LocalAdapter,
    "BasicSimulator": LocalAdapter,
    "FakeBackendV2": LocalAdapter,
    "GenericBackendV2": LocalAdapter,
    "BraketLocalBackend": ProviderSimulatorAdapter,
    "OfflineSimulatorResource": ProviderSimulatorAdapter,
    "BraketAwsBackend": BraketAdapter,
    "IonQBackend": IonQAdapter,
}


def create_adapter(backend: Any) -> ProviderAdapter:
    """Return the adapter for `backend`. A backend of an unknown class counts as remote and billed."""
    if callable(getattr(getattr(backend, "service", None), "jobs", None)):
        return IBMAdapter(backend)
    for cls in type(backend).__mro__:
        if cls.__name__ in _ADAPTER_CLASSES:
            return _ADAPTER_CLASSES[cls.__name__](backend)
    return ProviderAdapter(backend)
