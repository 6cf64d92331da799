"""Variational models: gradients, networks, shot-frugal optimisers and trainability."""

from ketlearn.variational.alignment import KernelAligner
from ketlearn.variational.ansatz import LayeredAnsatz
from ketlearn.variational.energy import EnergyResult, energy_ansatz, minimize_energy
from ketlearn.variational.energy_cost import hardware_cost
from ketlearn.variational.model import QuantumModel
from ketlearn.variational.optimizers.adam import Adam
from ketlearn.variational.optimizers.adaptive_shots import GCANS, ICANS, SGDDS
from ketlearn.variational.optimizers.base import Optimizer
from ketlearn.variational.optimizers.natural_gradient import NaturalGradient
from ketlearn.variational.optimizers.scipy_optimizer import ScipyOptimizer
from ketlearn.variational.optimizers.spsa import SPSA
from ketlearn.variational.perceptrons import dissipative_network, perceptron, reuploading_model
from ketlearn.variational.qnn import QNNClassifier, QNNRegressor
from ketlearn.variational.teacher_student_comparison import Lessons, relative_entropy, teacher_student
from ketlearn.variational.trainability.effective_dimension import effective_dimension
from ketlearn.variational.trainability.ising import ising_ansatz, ising_generators
from ketlearn.variational.trainability.lie import LieAlgebra, OperatorSpace, lie_algebra
from ketlearn.variational.trainability.plateaus import Diagnosis, diagnose
from ketlearn.variational.trainability.subspaces import Restriction, controllable_variance
from ketlearn.variational.training import EarlyStopping, Epoch

__all__ = [
    "GCANS",
    "ICANS",
    "SGDDS",
    "SPSA",
    "Adam",
    "Diagnosis",
    "EarlyStopping",
    "EnergyResult",
    "Epoch",
    "KernelAligner",
    "LayeredAnsatz",
    "Lessons",
    "LieAlgebra",
    "NaturalGradient",
    "OperatorSpace",
    "Optimizer",
    "QNNClassifier",
    "QNNRegressor",
    "QuantumModel",
    "Restriction",
    "ScipyOptimizer",
    "controllable_variance",
    "diagnose",
    "dissipative_network",
    "effective_dimension",
    "energy_ansatz",
    "hardware_cost",
    "ising_ansatz",
    "ising_generators",
    "lie_algebra",
    "minimize_energy",
    "perceptron",
    "relative_entropy",
    "reuploading_model",
    "teacher_student",
]
