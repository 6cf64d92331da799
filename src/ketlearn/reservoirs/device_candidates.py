"""The members, window and shots with which a reservoir runs on a device."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ketlearn.arrays import Floats
from ketlearn.backends import Plan
from ketlearn.backends.capabilities import exact_simulator, get_shot_count, supports_method
from ketlearn.backends.model_api import (
    DEFAULT_WINDOW,
    Candidate,
    LossTarget,
    MeasurementBackend,
    TieTolerance,
    count_request_cost,
    has_auto_shots,
    make_surrogate_backend,
    resolve_auto_settings,
    select_candidate,
)
from ketlearn.errors import ResourceError
from ketlearn.reservoirs.ensemble import ReservoirEnsemble
from ketlearn.reservoirs.input_scaling import ScaledReservoir, get_current_backend
from ketlearn.validation import is_auto

SCORED_STEPS = 1500
# A member of the default ensemble is two qubits and their ancillas.
_MEMBER_QUBITS = 4
_MIN_MEMBER_COUNT = 8
_MIN_SHOTS = 64
_GAINS = (1.0, 2.0, 4.0)
_TYPICAL_MEMBER_COUNT = 32
_TYPICAL_SHOTS = 512
_WINDOWS = (12, 16, 24, 32, 48, 64, 96, 128)
_PROBED_STEPS = 16
# A window may change the features by this fraction of their standard deviation.
_MAX_WINDOW_ERROR = 0.02

type ReservoirFunction = Callable[[ScaledReservoir, Any], Any]
"""A function of a reservoir and the backend that runs it."""


def _take_members(scaled: ScaledReservoir, count: int) -> ScaledReservoir:
    """Return a copy of `scaled` whose ensemble has only its first `count` member reservoirs.

    The members are drawn independently, so the first `count` are a random sample.
    """
    ensemble: Any = scaled.reservoir
    return replace(scaled, reservoir=ReservoirEnsemble(ensemble.members[:count]))


def _count_members(scaled: ScaledReservoir) -> int:
    """Return the number of members of the reservoir in `scaled`, or 1 if it is not an ensemble."""
    return len(getattr(scaled.reservoir, "members", [None]))


def _count_members_per_circuit(scaled: ScaledReservoir, device: MeasurementBackend) -> int:
    """Return about how many member reservoirs of the ensemble `scaled` fit side by side in one `device` circuit.

    The result is at least `_MIN_MEMBER_COUNT`.
    """
    device = resolve_auto_settings(device, _MIN_SHOTS)

    def count_circuits(member_count: int) -> int:
        drive = _take_members(scaled, member_count).drive
        return count_request_cost(device, lambda backend: drive(backend)(scaled.mean[None, None], None)).circuits

    member_count = min(_count_members(scaled), device.width() // _MEMBER_QUBITS)
    single_member_circuits = count_circuits(1)
    while member_count > _MIN_MEMBER_COUNT and count_circuits(member_count) > single_member_circuits:
        member_count -= 1 + member_count // 8
    return max(member_count, _MIN_MEMBER_COUNT)


def _select_input_gain(
    scaled: ScaledReservoir, compute_loss: ReservoirFunction, device: MeasurementBackend
) -> ScaledReservoir:
    """Return a copy of the reservoir `scaled` with its input scaling multiplied by the best factor in `_GAINS`.

    The best factor has the lowest `compute_loss(reservoir, backend)`. The loss is simulated with the shot noise
    of `device` but not its calibrated gate noise, so a rerun gives the same result.
    """
    options = [replace(scaled, slope=gain * scaled.slope, shift=0.5 + gain * (scaled.shift - 0.5)) for gain in _GAINS]
    shots = _TYPICAL_SHOTS if has_auto_shots(device) else get_shot_count(device)
    sampler = make_surrogate_backend(device, shots, with_gate_noise=False)
    return min(options, key=lambda option: compute_loss(_take_members(option, _TYPICAL_MEMBER_COUNT), sampler))


def _find_shortest_window(scaled: ScaledReservoir, inputs: Floats, simulator: Any) -> int | None:
    """Return the fewest past input steps, among `_WINDOWS`, that determine the features of the reservoir `scaled`.

    Each window length is run on `simulator` with samples of `inputs`, and compared with a run of `DEFAULT_WINDOW`
    steps. Return None if every length changes the features by more than `_MAX_WINDOW_ERROR` standard deviations.
    """
    drive = scaled.drive(simulator)
    probe_inputs = np.resize(inputs, (DEFAULT_WINDOW + _PROBED_STEPS, inputs.shape[1]))

    def compute_final_features(window: int) -> Floats:
        sequences = np.moveaxis(sliding_window_view(probe_inputs, window, axis=0), 2, 1)[-_PROBED_STEPS:]
        return drive(sequences.copy(), None)[0][:, -1]

    reference = compute_final_features(DEFAULT_WINDOW)
    max_squared_error = _MAX_WINDOW_ERROR**2 * reference.var(axis=0).mean()
    for window in _WINDOWS:
        if np.mean((compute_final_features(window) - reference) ** 2) <= max_squared_error:
            return window
    return None


def request_series(inputs: Floats, start: int, scaled: ScaledReservoir, backend: Any) -> None:
    """Run the reservoir `scaled` on `backend`, reading `inputs` from step `start` on, and discard the features.

    It requests the same circuits as a fit, so that their cost can be counted.
    """
    deque(scaled.stream(backend, inputs, start), 0)


def has_open_settings(model: Any, backend: Any) -> bool:
    """Return whether the shot count or the reservoir of `model` is still to be selected for `backend`.

    That is so if `backend` is a quantum device with shots, and either its shots or `model.reservoir` is "auto".
    """
    is_sampling_device = supports_method(backend, "quote") and bool(get_shot_count(backend))
    return is_sampling_device and (is_auto(model.reservoir) or has_auto_shots(backend))


def select_reservoir(
    model: Any,
    scaled: ScaledReservoir,
    inputs: Floats,
    make_requests: ReservoirFunction,
    compute_loss: ReservoirFunction,
    tolerance: TieTolerance,
) -> tuple[ScaledReservoir, Plan | None]:
    """Resolve the "auto" reservoir and shots of `model` for its device. Return the reservoir and a `Plan`.

    `scaled` is the initial reservoir, with its scaling fitted to the training `inputs`. The `Plan` holds the
    selected shots and window (the past steps replayed in each circuit). Return `(scaled, None)` if the backend is
    not a device with shots, or if neither its shots nor the reservoir is "auto". `make_requests(reservoir,
    backend)` requests the circuits of a fit, and `compute_loss(reservoir, backend)` returns the validation loss.
    `tolerance` decides which losses count as equal. No device job is submitted.
    """
    device, is_default = get_current_backend(model), is_auto(model.reservoir)
    if not has_open_settings(model, device):
        return scaled, None

    def make_candidate(reservoir: ScaledReservoir, window: int | None = None) -> Candidate:
        name = f"{_count_members(reservoir)} members" if is_default else type(reservoir.reservoir).__name__
        request = partial(make_requests, reservoir)
        count_cost = partial(count_request_cost, make_requests=request)
        return Candidate(name, reservoir, request, count_cost, partial(compute_loss, reservoir), _MIN_SHOTS, window)

    def list_candidates() -> list[Candidate]:
        reservoirs = [scaled]
        if is_default:
            scales_inputs = getattr(model, "scale_inputs", True)
            amplified = _select_input_gain(scaled, compute_loss, device) if scales_inputs else scaled
            per_circuit = _count_members_per_circuit(scaled, device)
            member_counts = {min(circuits * per_circuit, _count_members(scaled)) for circuits in (1, 2)}
            reservoirs = [_take_members(amplified, count) for count in sorted(member_counts)]
        # The default ensemble has its own damping, and another reservoir may rely on the device's noise.
        simulator = make_surrogate_backend(device, None, with_gate_noise=not is_default)
        candidates = []
        for reservoir in reservoirs:
            window = _find_shortest_window(reservoir, inputs, simulator) if is_auto(device.window) else None
            candidates.append(make_candidate(reservoir, window))
        # A journal may hold a run of the unchanged reservoir, from a device whose shots were given.
        return [*candidates, make_candidate(scaled)._replace(min_shots=None)]

    try:
        target = LossTarget(compute_loss(scaled, exact_simulator(device)), tolerance)
        candidates = list_candidates()
    except ResourceError:  # The reservoir is too large to simulate.
        target, candidates = None, [make_candidate(scaled)._replace(compute_loss=None)]
    selected, plan = select_candidate(device, candidates, target, len(inputs))
    return selected.model, plan
