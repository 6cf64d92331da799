"""The classical kernels that quantum ones are compared with."""

import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.engine.gram import compute_gaussian_kernel
from ketlearn.kernels.base import Kernel
from ketlearn.validation import check_positive


class RBFKernel(Kernel):
    """The Gaussian kernel exp(-gamma |x - y|^2). It is classical, and combines with quantum kernels like any other.

    Parameters
    ----------
    gamma : float, default=1.0
        The larger it is, the faster similarity falls with distance.

    Examples
    --------
    >>> RBFKernel(gamma=0.5)([[0.0, 0.0]], [[1.0, 1.0]]).round(4)
    array([[0.3679]])
    """

    def __init__(self, gamma: float = 1.0) -> None:
        self.gamma = gamma

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        gamma = check_positive("gamma", self.gamma)
        centre = (X if Y is None else Y).mean(axis=0)
        with Simulator().running() as context:
            return compute_gaussian_kernel(
                X - centre, None if Y is None else Y - centre, gamma, context.workers, context.memory_limit_bytes
            )


class PrecomputedKernel(Kernel):
    """A kernel that reads its values from the matrix `gram`. Each row of X holds one index into that matrix.

    Parameters
    ----------
    gram : array of shape (n, n)
        The kernel values between all rows, for training and for testing.

    Examples
    --------
    >>> PrecomputedKernel([[1.0, 0.2], [0.2, 1.0]])([[1]], [[0], [1]])
    array([[0.2, 1. ]])
    """

    def __init__(self, gram: ArrayLike) -> None:
        self.gram = gram

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Kernel:
        return PrecomputedKernel(self.gram)  # The matrix is only read, and may be large.

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        gram = np.asarray(self.gram, dtype=float)
        if gram.ndim != 2 or len(gram) != gram.shape[1]:
            raise ValueError(f"gram must be a square matrix, not of the shape {gram.shape}.")
        operands = [X, X if Y is None else Y]
        if not all(operand.shape[1] == 1 and np.isin(operand, np.arange(len(gram))).all() for operand in operands):
            raise ValueError(f"PrecomputedKernel takes one column of whole numbers from 0 to {len(gram) - 1}.")
        return gram[np.ix_(*(operand[:, 0].astype(int) for operand in operands))]
