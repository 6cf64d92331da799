"""Qiskit's V2 primitives on ketlearn's backends."""

from ketlearn.primitives.estimator import Estimator
from ketlearn.primitives.sampler import Sampler

__all__ = ["Estimator", "Sampler"]
