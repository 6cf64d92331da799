"""Quantum kernels, the estimators built on them, and ways to judge them before training."""

from ketlearn.kernels.alignment import AlignedKernel, centered_alignment
from ketlearn.kernels.analysis.bounds import GeneralizationBound, generalization_bound
from ketlearn.kernels.analysis.concentration import (
    Concentration,
    ConcentrationScan,
    Moments,
    alternating_fidelity_bound,
    alternating_fisher_bound,
    concentration,
    concentration_scan,
    fisher_term_moments,
    haar_fidelity,
    haar_fisher_term,
)
from ketlearn.kernels.analysis.fourier import FourierSpectrum, fourier_spectrum
from ketlearn.kernels.analysis.geometry import geometric_difference, model_complexity, relabel
from ketlearn.kernels.analysis.paulis import pauli_coefficients
from ketlearn.kernels.analysis.separability import MinimumAccuracy, Split, minimum_accuracy
from ketlearn.kernels.base import (
    ConstantKernel,
    ExponentialKernel,
    Kernel,
    PowerKernel,
    ProductKernel,
    ScaledKernel,
    SumKernel,
)
from ketlearn.kernels.calibration import Calibration, calibrate
from ketlearn.kernels.classical import PrecomputedKernel, RBFKernel
from ketlearn.kernels.features import QuantumFeatures
from ketlearn.kernels.gaussian_process import QGPC, QGPR
from ketlearn.kernels.one_class import QOneClassSVM
from ketlearn.kernels.quantum import FidelityKernel, FisherKernel, ProjectedKernel, TruncatedFidelityKernel
from ketlearn.kernels.ridge import QKRR
from ketlearn.kernels.scaling import BoundedScaler
from ketlearn.kernels.search.candidates import KernelSearch
from ketlearn.kernels.svm.estimators import QSVC, QSVR, DualQSVC
from ketlearn.kernels.svm.pegasos import PegasosQSVC
from ketlearn.kernels.svm.training_complexity import TrainingCost, plan_training
from ketlearn.kernels.transformer import KernelTransformer

__all__ = [
    "QGPC",
    "QGPR",
    "QKRR",
    "QSVC",
    "QSVR",
    "AlignedKernel",
    "BoundedScaler",
    "Calibration",
    "Concentration",
    "ConcentrationScan",
    "ConstantKernel",
    "DualQSVC",
    "ExponentialKernel",
    "FidelityKernel",
    "FisherKernel",
    "FourierSpectrum",
    "GeneralizationBound",
    "Kernel",
    "KernelSearch",
    "KernelTransformer",
    "MinimumAccuracy",
    "Moments",
    "PegasosQSVC",
    "PowerKernel",
    "PrecomputedKernel",
    "ProductKernel",
    "ProjectedKernel",
    "QOneClassSVM",
    "QuantumFeatures",
    "RBFKernel",
    "ScaledKernel",
    "Split",
    "SumKernel",
    "TrainingCost",
    "TruncatedFidelityKernel",
    "alternating_fidelity_bound",
    "alternating_fisher_bound",
    "calibrate",
    "centered_alignment",
    "concentration",
    "concentration_scan",
    "fisher_term_moments",
    "fourier_spectrum",
    "generalization_bound",
    "geometric_difference",
    "haar_fidelity",
    "haar_fisher_term",
    "minimum_accuracy",
    "model_complexity",
    "pauli_coefficients",
    "plan_training",
    "relabel",
]
