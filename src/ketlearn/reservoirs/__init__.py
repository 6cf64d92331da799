"""Quantum reservoirs, the models that read them out, and their capacity."""

from ketlearn.reservoirs.analysis.capacities import Capacity, Term, capacity
from ketlearn.reservoirs.analysis.selection import select_members
from ketlearn.reservoirs.base import EchoState, Reservoir
from ketlearn.reservoirs.circuit import CircuitReservoir, IsingReservoir, NoiseInducedReservoir
from ketlearn.reservoirs.classical import DelayLine, EchoStateNetwork
from ketlearn.reservoirs.classifier import ReservoirClassifier
from ketlearn.reservoirs.ensemble import ReservoirEnsemble, diverse_ensemble, noise_combinations, thesis_noises
from ketlearn.reservoirs.feedback import FeedbackReservoir, FeedbackState
from ketlearn.reservoirs.forecaster import ReservoirForecaster
from ketlearn.reservoirs.forecasting.adjustment import Adjustment
from ketlearn.reservoirs.forecasting.base_forecasts import Smoothing
from ketlearn.reservoirs.forecasting.intervals import IntervalScale
from ketlearn.reservoirs.forecasting.panel import Panel
from ketlearn.reservoirs.hamiltonian import HamiltonianReservoir
from ketlearn.reservoirs.input_scaling import ScaledReservoir
from ketlearn.reservoirs.measurement import WeakMeasurement
from ketlearn.reservoirs.metrics import nmse, nrmse
from ketlearn.reservoirs.readout import GuardedReadout
from ketlearn.reservoirs.regressor import ReservoirRegressor

__all__ = [
    "Adjustment",
    "Capacity",
    "CircuitReservoir",
    "DelayLine",
    "EchoState",
    "EchoStateNetwork",
    "FeedbackReservoir",
    "FeedbackState",
    "GuardedReadout",
    "HamiltonianReservoir",
    "IntervalScale",
    "IsingReservoir",
    "NoiseInducedReservoir",
    "Panel",
    "Reservoir",
    "ReservoirClassifier",
    "ReservoirEnsemble",
    "ReservoirForecaster",
    "ReservoirRegressor",
    "ScaledReservoir",
    "Smoothing",
    "Term",
    "WeakMeasurement",
    "capacity",
    "diverse_ensemble",
    "nmse",
    "noise_combinations",
    "nrmse",
    "select_members",
    "thesis_noises",
]
