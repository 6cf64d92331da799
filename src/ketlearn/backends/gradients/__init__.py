"""Gradients on any backend: the adjoint method on an exact simulator, a backend's own, or parameter shifts.

The models import these names. They are not public.
"""
# ruff: noqa: F401

from ketlearn.backends.gradients.adjoint import SmallAdjoint
from ketlearn.backends.gradients.base import Cotangents, Gradients
from ketlearn.backends.gradients.grouped_sampling import SAMPLINGS, open_gradient_sampler
from ketlearn.backends.gradients.parameter_shift import ParameterShift
from ketlearn.backends.gradients.probabilities import open_probability_gradient_method
from ketlearn.backends.gradients.selection import compute_overlap_gradient, open_gradient_method
from ketlearn.backends.gradients.weighted_sampling import WeightedSampling
