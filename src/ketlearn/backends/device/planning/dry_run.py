"""A backend that records what a device would be sent, and returns placeholder values."""

import copy
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np

from ketlearn.arrays import Floats, Mask
from ketlearn.backends.capabilities import exact_simulator
from ketlearn.backends.device.cost import Cost
from ketlearn.backends.device.experiments.experiment import Experiment
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.measurement_backend import CostAccumulator, MeasurementBackend
from ketlearn.backends.device.nominal import NominalDevice
from ketlearn.backends.protocols import FisherForm
from ketlearn.backends.replacement import iter_parts, replace_backends
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.steps import Step
from ketlearn.errors import ResourceError
from ketlearn.validation import check_flag


class RecordedRequest(NamedTuple):
    """The experiments of one `measure` call, and the device, with its shot count, that would have run them."""

    device: MeasurementBackend
    experiments: Sequence[Experiment]


class _ResultsUnavailableError(Exception):
    """The experiments were recorded, and no journal holds their results."""


class _RecordingCompleteError(Exception):
    """`record_requests` has recorded `max_count` requests."""


def _make_placeholder_kernel(left: Batch, right: Batch | None) -> Floats:
    """Return the kernel matrix of mutually orthogonal states, for which every row is a support vector."""
    return np.eye(len(left.rows)) if right is None else np.zeros((len(left.rows), len(right.rows)))


class DryRun(MeasurementBackend):
    """A backend that counts the circuits, shots, jobs and time that a device would use, without running anything. A
    model fitted on it is not valid for predictions.

    Work in the device's journal is free, and is answered from it. No circuit is simulated, since one that is meant for
    a device may exceed any simulator. Placeholders are returned, in which no two rows are alike. So where work depends
    on results, every row counts as a support vector.

    Parameters
    ----------
    device : Device, Twin or NominalDevice, optional
        By default, `NominalDevice()`.
    simulate : bool, default=False
        Answer kernels and expectation values from the exact simulator, where it can.

    Attributes
    ----------
    cost : Cost
        What has been counted so far.

    Examples
    --------
    >>> from ketlearn.feature_maps import ZZMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> dry = DryRun()
    >>> gram = FidelityKernel(ZZMap(), dry)(np.eye(4))
    >>> dry.cost.circuits, dry.cost.shots
    (10, 40960)
    """

    _returns_placeholders = True

    def __init__(self, device: MeasurementBackend | None = None, simulate: bool = False) -> None:
        self.device = device
        self.simulate = simulate
        self.accumulator = CostAccumulator()
        self._on_request: Callable[[RecordedRequest], None] | None = None

    def _copy_for_device(self, device: MeasurementBackend) -> DryRun:
        """Return a DryRun of another `device` that records into the same accumulator."""
        copied = DryRun(device, self.simulate)
        copied.accumulator, copied._on_request = self.accumulator, self._on_request
        return copied

    @property
    def cost(self) -> Cost:
        """The cost of the requests that have been counted so far."""
        return self.accumulator.cost

    @property
    def costed(self) -> MeasurementBackend:
        """The device whose costs are counted: `device`, or a NominalDevice if that is None."""
        if not isinstance(self.device, MeasurementBackend | None):
            raise ValueError(f"device must be a Device, a Twin or a NominalDevice, not a {type(self.device).__name__}.")
        check_flag("simulate", self.simulate)
        return self.device or NominalDevice()

    @property
    def shots(self) -> Any:
        """The `shots` parameter of the device whose costs are counted."""
        return self.costed.shots

    @property
    def window(self) -> Any:
        """The `window` parameter of the device whose costs are counted."""
        return self.costed.window

    @property
    def mitigation(self) -> Mitigation:
        """The error mitigation settings of the device whose costs are counted."""
        return self.costed.mitigation

    @property
    def fisher_protocol(self) -> Any:
        """The `fisher_protocol` parameter of the device whose costs are counted."""
        return self.costed.fisher_protocol

    @property
    def shadows(self) -> Any:
        """The `shadows` parameter of the device whose costs are counted."""
        return self.costed.shadows

    def width(self) -> int:
        return self.costed.width()

    def __sklearn_clone__(self) -> Self:
        return self

    def __getstate__(self) -> NoReturn:
        raise ValueError("A DryRun counts in one process, so it cannot be saved or pickled. Use n_jobs=1.")

    def quote(self, experiments: Sequence[Experiment]) -> Cost:
        return self.costed.quote(experiments)

    def count(self, experiments: Sequence[Experiment]) -> list[Floats] | None:
        """Add the device cost of `experiments` to `cost`, without running them.

        Parameters
        ----------
        experiments : sequence of Experiment
            Measurement circuits, with the rows of data that they run on.

        Returns
        -------
        list of ndarray, or None
            Their results, if the journal already holds them.
        """
        return self.costed.rehearse(experiments, self.accumulator)

    def measure(self, experiments: Sequence[Experiment]) -> list[Floats]:
        if self._on_request is not None:
            self._on_request(RecordedRequest(self.costed, experiments))
            raise _ResultsUnavailableError
        results = self.count(experiments)
        if results is None:
            raise _ResultsUnavailableError
        return results

    def _is_below(self, measured_values: Floats, threshold: float) -> Mask:
        """Return an all-True mask in place of `measured_values < threshold`, which selects rows to measure again.

        A dry run's values are placeholders, so it counts the upper bound on those further measurements.
        """
        return np.ones(measured_values.shape, bool)

    def _record_request(self, method_name: str, make_placeholder: Callable[[], Floats], *arguments: Any) -> Floats:
        """Record the request `method_name(*arguments)`, and return its result from the journal if it is there.

        Otherwise return the exact simulator's result if `simulate` is set and it is feasible, or else
        `make_placeholder()`.
        """
        with suppress(_ResultsUnavailableError):
            return getattr(super(), method_name)(*arguments)
        with suppress(ResourceError):
            if self.simulate:
                return getattr(exact_simulator(self.costed), method_name)(*arguments)
        return make_placeholder()

    def overlaps(self, left: Batch, right: Batch | None = None, protocol: str = "inversion") -> Floats:
        return self._record_request("overlaps", partial(_make_placeholder_kernel, left, right), left, right, protocol)

    def expectations(self, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
        return self._record_request(
            "expectations", partial(self._make_placeholder_expectations, len(batch.rows), len(paulis)), batch, paulis
        )

    def _make_placeholder_expectations(self, n_rows: int, n_paulis: int) -> Floats:
        """Return (n_rows, n_paulis) random stand-ins for expectation values. Equal values would give a zero-width
        kernel or a constant loss.
        """
        return np.random.default_rng(self.cost.circuits).uniform(-0.5, 0.5, (n_rows, n_paulis))

    def fisher(self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> Floats:
        return self._record_request("fisher", partial(_make_placeholder_kernel, left, right), left, right, form)

    def fisher_with_variance(
        self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
    ) -> tuple[Floats, Floats]:
        values = self.fisher(left, right, form)
        return values, np.zeros_like(values)

    def trajectories(
        self, steps: Sequence[Step], inputs: Floats, state: Any = None, read: bool = True
    ) -> tuple[Floats, Any]:
        with suppress(_ResultsUnavailableError):
            return super().trajectories(steps, inputs, state, read)
        placeholder = np.zeros((*inputs.shape[:2], sum(step.n_outputs for step in steps)))
        return placeholder, super().trajectories(steps, inputs, state, read=False)[1]


def record_requests(
    device: MeasurementBackend, make_requests: Callable[[Any], Any], max_count: int | None = None
) -> list[RecordedRequest]:
    """Call `make_requests` with a DryRun of `device`, and return the (device, experiments) of each measurement.

    Nothing is run, and the journal is ignored. `make_requests` is stopped after `max_count` measurements.
    """
    requests: list[RecordedRequest] = []

    def append_request(request: RecordedRequest) -> None:
        requests.append(request)
        if len(requests) == max_count:
            raise _RecordingCompleteError

    dry_run = DryRun(device)
    dry_run._on_request = append_request
    with suppress(_RecordingCompleteError):
        make_requests(dry_run)
    return requests


def copy_for_dry_run[Value](value: Value, accumulator: CostAccumulator, simulate: bool = False) -> Value:
    """Return a deep copy of `value` in which every device is a DryRun that adds to `accumulator`."""
    devices: list[Any] = []

    def make_dry_run(backend: Any) -> Any:
        if not isinstance(backend, MeasurementBackend):  # A user's backend may hold a device.
            return replace_backends(backend, make_dry_run)
        devices.append(copy.copy(backend.device if isinstance(backend, DryRun) else backend))
        dry_run = DryRun(devices[-1], simulate)
        dry_run.accumulator = accumulator
        return dry_run

    # The real run must find each generator as it was. One that the model and a device share is copied once for both.
    generators = {
        id(part.random_state): part.random_state for part in iter_parts(value) if hasattr(part, "random_state")
    }
    copied_value, copied_generators = replace_backends((value, generators), make_dry_run)
    for device in devices:
        if hasattr(device, "random_state"):
            device.random_state = copied_generators.get(id(device.random_state)) or copy.deepcopy(device.random_state)
    return copied_value
