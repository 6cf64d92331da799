"""Closed-loop forecasting: a readout predicts the next value, which is fed back as the reservoir's input."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.engine.density.feedback import Feedback
from ketlearn.reservoirs.drives import run_with_feedback
from ketlearn.reservoirs.forecasting.base_forecasts import get_future_values
from ketlearn.reservoirs.input_scaling import CHUNK_STEPS, ScaledDrive, ScaledReservoir, advance_state
from ketlearn.reservoirs.readout import GuardedReadout, RidgePath, build_clipped_readout
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import is_auto

# In a chaotic series an error doubles every few steps, so each digit of readout precision extends the horizon. These
# fractions of the variance therefore go below 1e-14, the limit of running sums.
_RELATIVE_PENALTIES = np.logspace(-2, -24, 23)
_BASE_PENALTY_INDEX = 2
_MAX_TRAINING_STEPS = 8000
_VALIDATION_FRACTION = 0.2
# A correction may be this many times its maximum in training, because the loop constantly visits new states.
_CLIP_LIMIT_FACTOR = 100
_N_LANES = 16
_ORIGINS_PER_LANE = 8
_WARMUP_STEPS = 1000
_DRIFT_SEGMENT_COUNT = 3
_RANGE_MARGIN = 0.1

RangeFunction = Callable[[Any], tuple[Floats, Floats]]
"""A function from lead times to the lowest and highest allowed forecasts."""


def estimate_drift_rates(series: Floats) -> Floats:
    """Return the (2, series) rates per step at which the minimum and maximum of `series` may move.

    Each is twice the largest rate between consecutive thirds of the series.
    """
    segments = np.array_split(series, _DRIFT_SEGMENT_COUNT)
    extremes = np.array([[segment.min(axis=0), segment.max(axis=0)] for segment in segments])
    return 2 * np.abs(np.diff(extremes, axis=0)).max(axis=0) / len(segments[0])


def make_range_function(series: Floats, drift_rates: Floats) -> RangeFunction:
    """Return a function from a lead time to the allowed range: that of `series`, widened at `drift_rates`."""
    margin = _RANGE_MARGIN * np.ptp(series, axis=0)
    low, high = series.min(axis=0) - margin, series.max(axis=0) + margin
    return lambda lead: (low - lead * drift_rates[0], high + lead * drift_rates[1])


class _QRRidgePath(RidgePath):
    """A ridge path from a QR factorisation of the data, which retains twice the digits of the normal equations."""

    def __init__(self, features: Floats, targets: Floats) -> None:
        self._origins, n_features = (features.mean(axis=0), targets.mean(axis=0)), features.shape[1]
        self.x_mean, self.y_mean = np.zeros(n_features), np.zeros(targets.shape[1])
        centred = np.hstack([features - self._origins[0], targets - self._origins[1]])
        factor = np.linalg.qr(centred, mode="r") / np.sqrt(len(features))
        left, singular, right = np.linalg.svd(factor[:, :n_features], full_matrices=False)
        self.vectors, self._eigenvalues = right.T, singular[:, None] ** 2
        self._cross = singular[:, None] * (left.T @ factor[:, n_features:])
        self.variance = max(float(self._eigenvalues.sum()), 1e-10)


def forecast_closed_loop(
    drive: ScaledDrive, readout: GuardedReadout, features: Floats, state: Any, steps: int, get_range: RangeFunction
) -> Floats:
    """Return (sequences, steps, series) forecasts, feeding each output of `readout` back into `drive`.

    Each sequence starts from its last `features` and its `state`. Forecasts are clipped to `get_range(lead)`.
    """
    n_sequences, n_features = features.shape
    slope = drive.slope
    gains = (readout.coef * slope[:, None]).reshape(-1, n_features)
    offsets = (readout.intercept * slope).ravel()
    limits = (np.where(slope > 0, readout.limits, 0) * slope).ravel()
    chunk_length = max(1, CHUNK_STEPS // n_sequences)
    forecasts = [readout(features)[:, None]]
    for start in range(1, steps, chunk_length):
        leads = np.arange(start, min(start + chunk_length, steps))[:, None]
        feedback = Feedback(gains, offsets, limits, *map(drive.scale_inputs, get_range(leads)))
        shifts = np.tile(drive.shift, (n_sequences, len(leads), 1))
        step_features, state = run_with_feedback(drive.unscaled_drive, feedback, shifts, features, state)
        forecasts.append(readout(step_features.reshape(-1, n_features)).reshape(shifts.shape))
        features = step_features[:, -1]
    return np.concatenate(forecasts, axis=1).clip(*get_range(np.arange(1, steps + 1)[:, None]))


def forecast_closed_loop_from_origins(
    reservoir: ScaledReservoir,
    backend: Any,
    readout: GuardedReadout,
    series: Floats,
    origins: Indices,
    steps: int,
    get_range: RangeFunction,
) -> Floats:
    """Return the (origins, steps, series) forecasts after each of the step indices `origins` in `series`.

    Each output of `readout` is clipped to `get_range(lead)` and fed back as the next input of `reservoir`. The
    series is split into up to `_N_LANES` segments that run as one batch, since a batched step costs about as much
    as a single one.
    """
    drive, lane_length = reservoir.drive(backend), -(-(origins[-1] - origins[0] + 1) // _N_LANES)
    lanes, offsets = np.divmod(origins - origins[0], lane_length)
    starts, lanes = np.unique(lanes, return_inverse=True)
    padded = np.vstack([np.tile(reservoir.mean, (_WARMUP_STEPS, 1)), series, np.tile(reservoir.mean, (lane_length, 1))])
    inputs = padded[(origins[0] + lane_length * starts)[:, None] + np.arange(_WARMUP_STEPS + lane_length)]
    forecasts = np.empty((len(origins), steps, series.shape[1]))
    state, next_step = None, 0
    for offset in np.unique(offsets):
        step, origin_mask = _WARMUP_STEPS + offset, offsets == offset
        state = advance_state(drive, inputs[:, next_step:step], state)
        features, state = drive(inputs[:, step : step + 1], state)
        forecasts[origin_mask] = forecast_closed_loop(drive, readout, features[:, 0], state, steps, get_range)[
            lanes[origin_mask]
        ]
        next_step = step + 1
    return forecasts


class ClosedLoopFit(NamedTuple):
    """A validated closed-loop readout. `refit` fits it to all the steps."""

    refit: Callable[[], GuardedReadout]
    origins: Indices
    errors: Floats
    """The (origins, leads, series) validation errors, from a readout fitted only to earlier steps."""


def fit_closed_loop(
    reservoir: ScaledReservoir, backend: Any, series: Floats, start: int, horizon: int, alpha: Any
) -> ClosedLoopFit:
    """Fit a next-value readout to the steps of `series` from `start`, and validate the loop on the last fifth.

    Validation forecasts reach `horizon` steps ahead. `alpha` is the ridge penalty, or "auto" to select one.
    """
    start, chunks = max(start, len(series) - _MAX_TRAINING_STEPS), []
    for _, chunk in reservoir.stream(backend, series[:-1], start):
        required_bytes = 32 * (len(series) - start) * chunk.shape[1]
        require_memory(
            required_bytes, resolve_memory_limit(), "A closed loop's readout", "Use fewer observables or members."
        )
        chunks.append(chunk)
    features, targets = np.vstack(chunks), series[start + 1 :]
    split = int((1 - _VALIDATION_FRACTION) * (len(features) - horizon))
    training_path = _QRRidgePath(features[:split], targets[:split])
    alphas = _RELATIVE_PENALTIES * training_path.variance if is_auto(alpha) else np.array([alpha / len(features)])
    validation_errors = [
        ((training_path.build_readout(penalty)(features[split:]) - targets[split:]) ** 2).mean(axis=0)
        for penalty in alphas
    ]
    selected_alphas = alphas[np.argmin(validation_errors, axis=0)]
    base_alpha = alphas[_BASE_PENALTY_INDEX] if is_auto(alpha) else 0.0

    def build_loop_readout(path: RidgePath, rows: Floats) -> GuardedReadout:
        clipped = build_clipped_readout(path, selected_alphas, base_alpha, rows)
        return clipped._replace(limits=_CLIP_LIMIT_FACTOR * clipped.limits)

    # Origins at the same offset in each lane are forecast in one batch.
    first_origin, span = start + split, len(series) - horizon - start - split
    lane_length = max(1, span // _N_LANES)
    offsets = np.unique(np.linspace(0, lane_length - 1, _ORIGINS_PER_LANE).astype(int))
    origins = first_origin + (lane_length * np.arange(min(_N_LANES, span))[:, None] + offsets).ravel()
    get_range = make_range_function(series[: first_origin + 1], estimate_drift_rates(series[: first_origin + 1]))
    forecasts = forecast_closed_loop_from_origins(
        reservoir, backend, build_loop_readout(training_path, features[:split]), series, origins, horizon, get_range
    )
    errors = get_future_values(series, origins, horizon) - forecasts
    return ClosedLoopFit(lambda: build_loop_readout(_QRRidgePath(features, targets), features), origins, errors)
