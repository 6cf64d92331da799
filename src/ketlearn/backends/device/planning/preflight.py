"""Refuse work that exceeds a device's budget before its first job is sent.

A fit runs inside `track_fit`, in three steps: it selects the model, calls `check_cost` on its measurements, then
measures and solves. Work with nothing to select, such as a prediction, is decorated with `budgeted`.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, cast

from ketlearn.backends.device.jobs.operations import get_current_operation, track_operation
from ketlearn.backends.device.measurement_backend import CostAccumulator
from ketlearn.backends.device.planning.dry_run import copy_for_dry_run
from ketlearn.backends.replacement import iter_devices, iter_parts
from ketlearn.backends.simulator.dispatch import get_max_error, record_simulations
from ketlearn.errors import suppress_diagnostic_warnings


@contextmanager
def track_device_call(name: str, model: Any, random_state: Any = None) -> Iterator[None]:
    """Group the jobs that the `with` block sends to the devices in `model` into one operation called `name`.

    If the block is interrupted, `random_state` and the generators in `model` are restored, so that a retry reuses all
    of those jobs. Without a device in `model`, this does nothing.
    """
    if not any(iter_devices(model)):
        yield
        return
    random_states = [random_state, *(getattr(part, "random_state", None) for part in iter_parts(model))]
    with track_operation(name, random_states) as operation:
        was_cost_checked = operation.is_cost_checked
        try:
            yield
        finally:
            operation.is_cost_checked = was_cost_checked


@contextmanager
def track_fit(model: Any) -> Iterator[None]:
    """Wrap a fit of `model`: group its device jobs for reuse by a retry, and then set `model.simulation_error_`.

    If the `with` block raises, the attributes of `model` are restored.
    """
    previous_attributes = dict(vars(model))
    try:
        with track_device_call(f"{type(model).__name__}.fit", model), record_simulations() as simulations:
            yield
    except BaseException:
        vars(model).clear()
        vars(model).update(previous_attributes)
        raise
    model.simulation_error_ = get_max_error(simulations)


def check_cost(measure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """Raise ResourceError if `measure(*args, **kwargs)` would exceed a device's budget. No job is sent.

    `measure` is called on copies of its arguments, and of `self` if it is a method, in which each device is a
    `DryRun`. Nothing is called if no device has a budget, or if the enclosing `track_device_call` was already checked.
    """
    operation = get_current_operation()
    if operation is None or operation.is_cost_checked:
        return
    if inspect.ismethod(measure):
        args = (measure.__self__, *args)
        measure = measure.__func__
    if not any(device.has_budget for device in iter_devices([*args, *kwargs.values()])):
        return
    dry_args, dry_kwargs = copy_for_dry_run((args, kwargs), CostAccumulator(enforces_budget=True))
    with suppress_diagnostic_warnings():
        measure(*dry_args, **dry_kwargs)
    operation.is_cost_checked = True


def budgeted[Work: Callable[..., Any]](work: Work) -> Work:
    """Decorate a function that may send jobs, so that its total cost is checked before the first job is sent.

    On a device with a budget, the function first runs as a dry run, without its keyword-only `callback`, and raises
    ResourceError if it would exceed the budget. After an interruption, a retry reuses all its jobs, the finished ones
    too. With no device in its first argument or in `backend=`, the function is only called.

    Parameters
    ----------
    work : callable
        A function, or a method of a model.

    Returns
    -------
    callable
        The same, with those checks around it.
    """

    @wraps(work)
    def call_within_budget(*args: Any, **kwargs: Any) -> Any:
        model = [*args[:1], kwargs.get("backend")]
        if not any(iter_devices(model)):
            return work(*args, **kwargs)
        with track_device_call(work.__qualname__, model, kwargs.get("random_state")):
            check_cost(work, *args, **{name: value for name, value in kwargs.items() if name != "callback"})
            return work(*args, **kwargs)

    return cast(Work, call_within_budget)
