"""Noise models for `Simulator(noise=...)` and for reservoirs. Each is immutable; pass one, or a list."""

from ketlearn.noise.as_written import AsWritten
from ketlearn.noise.base import Noise
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.noise.channels import (
    AmplitudeDamping,
    BitFlip,
    Depolarizing,
    KrausChannel,
    PhaseDamping,
    PhaseFlip,
    ThermalRelaxation,
)
from ketlearn.noise.coherent import CnotBias, Entangler, OverRotation
from ketlearn.noise.hardware import BuiltDamping
from ketlearn.noise.placement import GateNoise, OnQubits
from ketlearn.noise.register import GlobalDepolarizing, ReadoutError

__all__ = [
    "AmplitudeDamping",
    "AsWritten",
    "BitFlip",
    "BuiltDamping",
    "CnotBias",
    "Depolarizing",
    "DeviceNoise",
    "Entangler",
    "GateNoise",
    "GlobalDepolarizing",
    "KrausChannel",
    "Noise",
    "OnQubits",
    "OverRotation",
    "PhaseDamping",
    "PhaseFlip",
    "ReadoutError",
    "ThermalRelaxation",
]
