"""The quantum kernels: fidelity, projected and Fisher."""

from ketlearn.kernels.quantum.fidelity import FidelityKernel, TruncatedFidelityKernel
from ketlearn.kernels.quantum.fisher import FisherKernel
from ketlearn.kernels.quantum.projected import ProjectedKernel

__all__ = ["FidelityKernel", "FisherKernel", "ProjectedKernel", "TruncatedFidelityKernel"]
