"""Where circuits run."""

from ketlearn.backends.capabilities import as_backend, exact_simulator
from ketlearn.backends.device.cost import Cost
from ketlearn.backends.device.device import Device
from ketlearn.backends.device.jobs.operations import ReplayWarning
from ketlearn.backends.device.measurement_backend import DeviceState
from ketlearn.backends.device.nominal import NominalDevice
from ketlearn.backends.device.planning.candidate_selection import Plan, Trial
from ketlearn.backends.device.planning.cost_estimation import estimate_cost
from ketlearn.backends.device.planning.dry_run import DryRun
from ketlearn.backends.device.planning.preflight import budgeted
from ketlearn.backends.device.twin import Twin
from ketlearn.backends.export import to_qiskit
from ketlearn.backends.protocols import (
    Backend,
    FisherForm,
    SupportsExpectations,
    SupportsFisher,
    SupportsGradients,
    SupportsOverlaps,
    SupportsSamples,
    SupportsStates,
    SupportsTrajectories,
)
from ketlearn.backends.replacement import replace_backends
from ketlearn.backends.simulator import Simulator
from ketlearn.backends.simulator.methods.density.trajectories import SimulatedState
from ketlearn.backends.simulator.methods.tensor_network.trajectories import NetworkState

__all__ = [
    "Backend",
    "Cost",
    "Device",
    "DeviceState",
    "DryRun",
    "FisherForm",
    "NetworkState",
    "NominalDevice",
    "Plan",
    "ReplayWarning",
    "SimulatedState",
    "Simulator",
    "SupportsExpectations",
    "SupportsFisher",
    "SupportsGradients",
    "SupportsOverlaps",
    "SupportsSamples",
    "SupportsStates",
    "SupportsTrajectories",
    "Trial",
    "Twin",
    "as_backend",
    "budgeted",
    "estimate_cost",
    "exact_simulator",
    "replace_backends",
    "to_qiskit",
]
