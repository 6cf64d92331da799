"""Build the error for a request that no method can run. Each hint in it is first checked by method selection."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.method_registry import MethodSelection, select_method
from ketlearn.backends.simulator.methods.tensor_network.bond_search import SAMPLE_ROW_COUNT
from ketlearn.backends.simulator.requests import (
    Expectations,
    FisherKernelValues,
    OverlapGradient,
    Overlaps,
    Trajectories,
)
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.program import Pauli
from ketlearn.errors import ResourceError
from ketlearn.noise.insertion import has_only_global_noise
from ketlearn.runtime.memory import resolve_memory_limit

_SUGGESTED_TOLERANCE = 0.01
# A larger error would be comparable to the expectation values themselves.
_MAX_SUGGESTED_TOLERANCE = 0.2
# The error must be raised promptly, so the trials behind its hints are short.
_TRIAL_SECONDS = 0.3
_FRACTION_NAMES = {2: "half", 4: "quarter", 8: "eighth", 16: "sixteenth"}
_MAX_SUGGESTED_SECONDS = 600


def _round_up_tolerance(error: float) -> float:
    """Return the tolerance to suggest for an estimated `error`: 1.5 * `error`, rounded up to one significant digit.

    The margin covers rows with larger errors than the sampled rows have.
    """
    unit = 10.0 ** math.floor(math.log10(1.5 * error))
    return math.ceil(1.5 * error / unit) * unit


def _find_feasible_tolerance(request: Any, context: SimulationContext, selection: MethodSelection) -> float | None:
    """Return a truncation error tolerance under which some simulation method can run `request`, or None.

    `selection` holds each method's reason for declining `request` under `context`.
    """
    if context.tolerance is None:
        selection = select_method(
            request, context._replace(tolerance=_SUGGESTED_TOLERANCE, max_trial_seconds=_TRIAL_SECONDS)
        )
        if selection.method:
            return _SUGGESTED_TOLERANCE
    min_error = min((reason.min_error for reason in selection.declined.values() if reason.min_error), default=math.inf)
    return _round_up_tolerance(min_error) if min_error < _MAX_SUGGESTED_TOLERANCE else None


def _describe_tolerance_scope(request: Any) -> str:
    """Return the remark for an error message that a suggested tolerance was checked on only part of `request`.

    Return "" if every row was checked.
    """
    if isinstance(request, Trajectories):
        return " (enough for the steps simulated so far; later steps can need a larger one)"
    if len(request.batch.rows) > SAMPLE_ROW_COUNT:
        return " (enough for the rows simulated so far; other rows can need a larger one)"
    return ""


def _estimate_exact_seconds(request: Any, context: SimulationContext) -> float | None:
    """Return the time of the fastest exact method for `request`, or None if no exact method can run it."""
    return min(
        (estimate.seconds for estimate in select_method(request, context._replace(tolerance=None)).estimates.values()),
        default=None,
    )


def _generate_memory_hints(request: Any, context: SimulationContext, selection: MethodSelection) -> Iterator[str]:
    """Yield phrases for a ResourceError that suggest a larger `max_memory` or fewer rows, where either would help.

    Nothing is yielded unless a simulation method in `selection` declined `request` for lack of memory.
    """
    required_bytes = min((reason.memory for reason in selection.declined.values() if reason.memory), default=math.inf)
    if required_bytes < 1.8 * resolve_memory_limit():
        mebibytes = math.ceil(required_bytes / 2**20)
        seconds = _estimate_exact_seconds(request, context._replace(memory_limit_bytes=mebibytes * 2**20)) or 0
        duration_hint = f" and wait about {seconds / 60:,.0f} minutes" if seconds > 120 else ""
        yield f'set max_memory="{mebibytes} MiB"{duration_hint}'
    if math.isfinite(required_bytes) and hasattr(request, "batch") and len(request.batch.rows) > 1:
        one_row_request = request._replace(batch=request.batch._replace(rows=request.batch.rows[:1]))
        if type(request) is not Overlaps and _estimate_exact_seconds(one_row_request, context) is not None:
            yield "use fewer rows at a time"


def _generate_projected_kernel_hints(request: Any, context: SimulationContext) -> Iterator[str]:
    """Yield a hint to use ProjectedKernel, if the one-qubit expectation values of `request.batch` can be simulated."""
    paulis = tuple(Pauli((qubit,), axis) for qubit in range(request.batch.n_qubits) for axis in "XYZ")
    projected_request = Expectations(request.batch, paulis)
    if _estimate_exact_seconds(projected_request, context) is not None:
        yield "use ProjectedKernel, which is exact on this map"
    elif tolerance := _find_feasible_tolerance(
        projected_request, context._replace(tolerance=None), MethodSelection({}, {})
    ):
        yield f"use ProjectedKernel with tolerance={tolerance:.1g} on the backend"


def _build_depth_hint(request: Any, context: SimulationContext) -> str:
    """Return the phrase for a ResourceError that suggests fewer circuit layers.

    If a leading fraction of the gates of `request` can be simulated exactly and quickly, the phrase names that
    fraction.
    """
    batch = getattr(request, "batch", None)
    # A Fisher kernel has a plan for each weight, which is too slow to build for a hint.
    if (
        isinstance(batch, CircuitBatch)
        and has_only_global_noise(context.noise)
        and not isinstance(request, FisherKernelValues)
    ):
        for divisor, fraction_name in _FRACTION_NAMES.items():
            gates = batch.program.gates[: len(batch.program.gates) // divisor]
            prefix_batch = batch._replace(program=replace(batch.program, gates=gates, sources=()))
            if (
                _estimate_exact_seconds(request._replace(batch=prefix_batch), context) or math.inf
            ) < _MAX_SUGGESTED_SECONDS:
                return f"use fewer layers (the first {fraction_name} of its gates can be simulated exactly)"
    return "use fewer layers or fewer connections between qubits"


def _list_hints(request: Any, context: SimulationContext, selection: MethodSelection) -> list[str]:
    """Return phrases for a ResourceError, each suggesting a change that could let `request` be simulated.

    `selection` holds each simulation method's reason for declining `request`.
    """
    hints = list(_generate_memory_hints(request, context, selection))
    if tolerance := _find_feasible_tolerance(request, context, selection):
        hints.append(
            f"allow an error with tolerance={tolerance:.1g} on the backend{_describe_tolerance_scope(request)}"
        )
    if isinstance(request, Overlaps | FisherKernelValues | OverlapGradient):
        hints += _generate_projected_kernel_hints(request, context)
    if hints and not hints[-1].endswith("minutes") and (tolerance or 0) <= _SUGGESTED_TOLERANCE:
        return hints
    return [*hints, _build_depth_hint(request, context), "run it on a Device"]


def build_resource_error(request: Any, context: SimulationContext, selection: MethodSelection) -> ResourceError:
    """Return the ResourceError for `request`, with each method's reason from `selection`, and hints."""
    n_qubits = (
        request.batch.n_qubits if hasattr(request, "batch") else sum(step.program.n_qubits for step in request.steps)
    )
    accuracy = "exactly" if context.tolerance is None else f"within tolerance={context.tolerance:g}"
    reasons = "".join(f"\n- {name}: {reason}." for name, reason in selection.declined.items())
    hints = ", or ".join(_list_hints(request, context, selection))
    return ResourceError(
        f"This circuit on {n_qubits} qubits cannot be simulated {accuracy}.{reasons}\nTo go on, {hints}."
    )
