"""An operation is the outermost method that runs on a device, such as a `fit`. It is retried as a whole."""

import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ketlearn.backends.device.jobs.journal import open_journal
from ketlearn.backends.device.jobs.measurement_registry import MeasurementKey, MeasurementRegistry
from ketlearn.seeds import check_random_state


class ReplayWarning(UserWarning):
    """Results came from jobs that a journal held, and were not measured afresh. The message gives their date.

    Examples
    --------
    A program that is meant to be rerun can silence it.

    >>> import warnings
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("ignore", ReplayWarning)
    """


class Allocation(NamedTuple):
    """A measurement key that an operation holds, with the registry that it came from and that registry's lock."""

    key: MeasurementKey
    registry: MeasurementRegistry
    lock: threading.RLock
    claimed_in: Path | None
    """The journal in which an unseeded call is claimed until its results are returned."""


@dataclass
class Operation:
    """The `Device.measure` calls of one outermost method, such as a `fit`, which is retried as a whole after an
    interruption.
    """

    name: str
    allocations: list[Allocation] = field(default_factory=list)
    replay_dates: dict[tuple[str, Path | None], list[str]] = field(default_factory=lambda: defaultdict(list))
    """For each device name and journal path, the dates of the jobs that were not sent again."""
    is_cost_checked: bool = False
    """Whether its whole cost was checked against the budgets, so that the calls inside it need no check."""

    def release_keys(self, has_returned: bool) -> None:
        """Release this operation's measurement keys in each registry and job journal. Unless `has_returned`, the
        operation was interrupted, and a retry may reuse its device jobs.
        """
        keys_by_registry, calls_by_journal = defaultdict(list), defaultdict(list)
        for allocation in self.allocations:
            keys_by_registry[allocation.registry, allocation.lock].append(allocation.key)
            if allocation.claimed_in is not None:
                calls_by_journal[allocation.claimed_in].append(allocation.key.call)
        for (registry, lock), keys in keys_by_registry.items():
            with lock:
                registry.release_keys(keys, has_returned)
        for path, calls in calls_by_journal.items():
            with open_journal(path) as journal:
                journal.release_calls(calls, has_returned)

    def warn_about_replays(self) -> None:
        """Emit one ReplayWarning for each device and job journal whose stored results were reused instead of measured
        again, attributed to the user's line.
        """
        for (device_name, path), dates in self.replay_dates.items():
            date_range = " to ".join(sorted({min(dates), max(dates)}))
            jobs = "1 job that was" if len(dates) == 1 else f"{len(dates):,} jobs that were"
            message = (
                f"These results replay {jobs} sent to {device_name} on {date_range} UTC, from the journal {path}. "
                "To measure afresh, give the Device another random_state, or None."
            )
            caller: Any = sys._getframe()
            while caller.f_back and caller.f_globals.get("__name__", "").startswith(("ketlearn", "contextlib")):
                caller = caller.f_back
            # With no registry, Python does not drop the warning for having shown it before.
            warnings.warn_explicit(message, ReplayWarning, caller.f_code.co_filename, caller.f_lineno)


# It cannot be an argument: scikit-learn's pipelines and users' backends lie between a `fit` and its device calls.
_current_operation: ContextVar[Operation | None] = ContextVar("current_operation", default=None)


def get_current_operation() -> Operation | None:
    """Return the Operation of the outermost running method that uses a device, such as a `fit`, or None if there is
    none.
    """
    return _current_operation.get()


def get_operation_name() -> str:
    """Return the name of the outermost running method that uses a device, such as "QSVC.fit", or "measure" if there is
    none.
    """
    operation = _current_operation.get()
    return "measure" if operation is None else operation.name


@contextmanager
def track_operation(name: str, random_states: Iterable[Any]) -> Iterator[Operation]:
    """Group the device jobs of the `with` block into an Operation called `name`, or yield the one already running.

    If the outermost block raises after a measurement, the generators among `random_states` are restored, so that a
    retry
    requests the same device jobs. If it succeeds, a ReplayWarning reports any results reused from a job journal.
    """
    if (operation := _current_operation.get()) is not None:
        yield operation
        return
    generator_types = np.random.Generator | np.random.RandomState
    generators = [check_random_state(value) for value in random_states if isinstance(value, generator_types)]
    states = [generator.get_state(legacy=False) for generator in generators]
    operation = Operation(name)
    token = _current_operation.set(operation)
    try:
        yield operation
    except BaseException:
        if operation.allocations:
            for generator, state in zip(generators, states, strict=True):
                generator.set_state(state)
        operation.release_keys(has_returned=False)
        raise
    finally:
        _current_operation.reset(token)
    operation.release_keys(has_returned=True)
    operation.warn_about_replays()
