"""Copies of a device whose "auto" settings have values.

The values belong to a model and not to the device, which other models may share and loading may replace. So a model
passes a copy to its measurements. The copy draws its shots and spends its budget as the original would.
"""

import copy
from typing import Any

from ketlearn.backends.device.measurement_backend import MeasurementBackend
from ketlearn.backends.device.planning.dry_run import DryRun
from ketlearn.seeds import Seeded
from ketlearn.validation import is_auto


def has_auto_shots(backend: Any) -> bool:
    """Return whether `backend` is a MeasurementBackend, such as a Device or Twin, with `shots="auto"`, so that the
    model selects the shot count.
    """
    return isinstance(backend, MeasurementBackend) and is_auto(backend.shots)


def _copy_with_attributes(device: MeasurementBackend, attributes: dict[str, Any]) -> MeasurementBackend:
    """Return a copy of `device` with other `attributes`, which shares its usage ledger and its sequence of seeds."""
    if isinstance(device, DryRun):
        return device._copy_for_device(_copy_with_attributes(device.costed, attributes))
    copied = copy.copy(device)
    copied.__dict__.update(device.__dict__ | attributes)
    if isinstance(device, Seeded):
        copied.__dict__["next_seed"] = device.next_seed
    return copied


def _resolve_parameters(backend: Any, values: dict[str, Any]) -> Any:
    """Return `backend`, or a copy whose devices have `values` for the parameters that are "auto". None is ignored."""
    if isinstance(backend, MeasurementBackend):
        resolved = {
            name: value for name, value in values.items() if value is not None and is_auto(getattr(backend, name))
        }
        return _copy_with_attributes(backend, resolved) if resolved else backend
    devices = {
        name: resolved_device
        for name, device in getattr(backend, "__dict__", {}).items()
        if isinstance(device, MeasurementBackend)
        and (resolved_device := _resolve_parameters(device, values)) is not device
    }
    return _override_attributes(backend, devices) if devices else backend


def _override_attributes(wrapper: Any, attributes: dict[str, Any]) -> Any:
    """Return a proxy of `wrapper`, a user's backend that holds devices, in which `attributes` are overridden. All other
    attributes are shared with `wrapper`.
    """
    properties = {name: property(lambda _, value=value: value) for name, value in attributes.items()}  # type: ignore[misc]
    view: Any = object.__new__(type(type(wrapper).__name__, (type(wrapper),), properties))
    object.__setattr__(view, "__dict__", wrapper.__dict__)
    return view


def resolve_auto_settings(backend: Any, shots: int | None, window: int | None = None) -> Any:
    """Return a copy of `backend` in which `shots` and `window` replace the parameters that are "auto".

    `backend` is a device, or holds devices as attributes. An argument of None replaces nothing. Return `backend` itself
    if nothing is replaced.
    """
    return _resolve_parameters(backend, {"shots": shots, "window": window})


def resolve_fisher_protocol(backend: Any, protocol: str | None) -> Any:
    """Return `backend`, or a copy in which `protocol` replaces a device's `fisher_protocol` that is "auto"."""
    return _resolve_parameters(backend, {"fisher_protocol": protocol})


def apply_plan(backend: Any, plan: Any) -> Any:
    """Return `backend` with its "auto" shots and window set from `plan`, a fitted model's `plan_`, if there is one."""
    return backend if plan is None else resolve_auto_settings(backend, plan.shots, plan.window)


def limit_budget_fraction(backend: Any, fraction: float) -> Any:
    """Return a copy of the device `backend` on which a model selects its settings within `fraction` of the remaining
    budget. Return any other backend unchanged.
    """
    return (
        _copy_with_attributes(backend, {"budget_fraction": fraction})
        if isinstance(backend, MeasurementBackend)
        else backend
    )
