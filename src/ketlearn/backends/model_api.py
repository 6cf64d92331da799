"""The parts of the device and simulator packages that models and studies use. They are not public.

An import contract forbids every other import of those two packages from outside `backends`.
"""
# ruff: noqa: F401

from ketlearn.backends.device.backend_lookup import load_fake_backend, open_backend, parse_rates
from ketlearn.backends.device.cost import DEFAULT_SHOTS, JOB_SECONDS
from ketlearn.backends.device.experiments.layout import get_chip
from ketlearn.backends.device.measurement_backend import DEFAULT_WINDOW, MeasurementBackend
from ketlearn.backends.device.nominal import SHOT_SECONDS
from ketlearn.backends.device.planning.auto_settings import (
    apply_plan,
    has_auto_shots,
    limit_budget_fraction,
    resolve_auto_settings,
    resolve_fisher_protocol,
)
from ketlearn.backends.device.planning.candidate_selection import (
    Candidate,
    estimate_required_shots,
    make_surrogate_backend,
    select_candidate,
)
from ketlearn.backends.device.planning.cost_estimation import count_request_cost
from ketlearn.backends.device.planning.preflight import check_cost, track_device_call, track_fit
from ketlearn.backends.device.planning.tie_tolerance import LossTarget, TieTolerance, search_cheapest_tie
from ketlearn.backends.device.providers.registry import create_adapter
from ketlearn.backends.simulator import requests
from ketlearn.backends.simulator.dispatch import amplify_errors, get_max_error, record_simulations
from ketlearn.backends.simulator.request_tracing import RecordedSelection, RequestRecorder, share_recorder
from ketlearn.backends.simulator.sampling.shared_shots import MAX_JOINT_QUBITS
from ketlearn.backends.statevector import compute_statevector
