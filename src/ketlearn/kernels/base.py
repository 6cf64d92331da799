"""The kernel base class, and the kernels that combine other kernels."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, gen_batches

from ketlearn.arrays import Floats, Indices
from ketlearn.backends import Cost, budgeted
from ketlearn.backends.replacement import clone_on_same_backends
from ketlearn.feature_maps.state_rows import pack_states
from ketlearn.kernels.bias_correction import KernelEstimate, PowerSeriesEstimate, SumEstimate
from ketlearn.kernels.input_validation import takes_states
from ketlearn.seeds import use_seed_scope
from ketlearn.validation import check_count, check_number, check_positive

ColumnFunction = Callable[[Indices, int], Floats]
ColumnEstimator = Callable[[Indices, int], KernelEstimate]
_DIAGONAL_BATCH_SIZE = 128


def check_kernel_inputs(kernel: Kernel, X: ArrayLike, Y: ArrayLike | None) -> tuple[Floats, Floats | None]:
    """Return `X` and `Y` as float matrices, with None for `Y` if `Y` is None or is the same object as `X`.

    If `kernel` takes quantum states, each state is packed into a row of real numbers. Raise ValueError if the
    column counts differ, or if a value is not finite.
    """
    if takes_states(kernel):
        X, Y = pack_states(X), None if Y is None or Y is X else pack_states(Y)
    left = check_array(X, dtype=np.float64, input_name="X")
    if Y is None or Y is X:
        return left, None
    right = check_array(Y, dtype=np.float64, input_name="Y")
    if left.shape[1] != right.shape[1]:
        raise ValueError(f"X has {left.shape[1]} columns, but Y has {right.shape[1]}.")
    return left, right


class Kernel(BaseEstimator, ABC):
    """A similarity function of two sets of rows. A kernel stores no data and does not scale its inputs.

    `k1 + k2`, `k1 * k2`, `2 * k`, `k + 1`, `k ** 2` and `k.exp()` are kernels too.
    """

    @budgeted
    def __call__(self, X: ArrayLike, Y: ArrayLike | None = None) -> Floats:
        """Compute the kernel between two sets of rows.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_columns)
            The rows, which are not scaled.
        Y : array-like of shape (n_others, n_columns), optional
            Other rows. If it is left out or is the same object as X, the result is a symmetric Gram matrix.

        Returns
        -------
        ndarray of shape (n_rows, n_others)
            The kernel values.
        """
        return self.compute(*check_kernel_inputs(self, X, Y))

    @abstractmethod
    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        """Compute the kernel on rows that are already checked. A subclass defines this.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            Finite floats.
        Y : ndarray of shape (n_others, n_columns), or None
            Other rows, or None for the Gram matrix.

        Returns
        -------
        ndarray of shape (n_rows, n_others)
            A new matrix, which the caller may overwrite.
        """

    def _compute_diagonal(self, X: Floats) -> Floats:
        """Return k(x, x) for each row x of `X`."""
        return np.concatenate(
            [np.diag(self.compute(X[row_slice], None)) for row_slice in gen_batches(len(X), _DIAGONAL_BATCH_SIZE)]
        )

    def _get_operands(self) -> dict[str, Kernel]:
        """Return the constructor parameters of this kernel that are themselves kernels, by parameter name."""
        return {name: value for name, value in self.get_params(deep=False).items() if isinstance(value, Kernel)}

    def resolve(self, X: Floats, y: ArrayLike | None = None) -> Kernel:
        """Return a copy in which every random or data-dependent parameter has a fixed value.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            The training rows.
        y : array-like of shape (n_rows,), optional
            Their targets, for a kernel that learns from them.

        Returns
        -------
        Kernel
            The copy.
        """
        resolved = clone_on_same_backends(self)
        for name, operand in self._get_operands().items():
            setattr(resolved, name, operand.resolve(X, y))
        return resolved

    @property
    def is_exact(self) -> bool:
        """Whether the values carry no shot noise and no device noise."""
        return all(operand.is_exact for operand in self._get_operands().values())

    @property
    def needs_labels(self) -> bool:
        """Whether `resolve` learns from y, so that validation must resolve it again in each fold."""
        return any(operand.needs_labels for operand in self._get_operands().values())

    def usage(self, X: Floats, n_entries: int) -> Cost:
        """Return the circuits, shots and seconds that `n_entries` kernel values among the rows `X` would take.

        On a simulator, no circuits are packed side by side, and exact values take no shots.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            The rows that are compared.
        n_entries : int
            How many kernel values among them are needed.

        Returns
        -------
        Cost
            The circuits, shots and seconds.
        """
        return sum((operand.usage(X, n_entries) for operand in self._get_operands().values()), Cost())

    def on_demand(self, X: Floats) -> ColumnFunction:
        """Return a function that computes part of one column of the Gram matrix of `X`, without the full matrix.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            The training rows.

        Returns
        -------
        callable
            A function of `(row_indices, column_index)` that returns those entries of the Gram matrix.
        """
        return lambda row_indices, column_index: self.compute(X[row_indices], X[column_index : column_index + 1])[:, 0]

    @property
    def _has_shot_model(self) -> bool:
        """Whether `_compute_estimate` models the shot noise, so that functions of the values can be bias-corrected."""
        return any(operand._has_shot_model for operand in self._get_operands().values())

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return `compute(X, Y)` as a `KernelEstimate`, which also estimates powers and exponentials of the values.

        This base class applies no correction. Kernels that model their shot noise override the method to remove the
        bias that the noise causes in those functions.
        """
        return KernelEstimate(self.compute(X, Y))

    def _make_column_estimator(self, X: Floats) -> ColumnEstimator:
        """Return a function from `(row_indices, column_index)` to those entries of the Gram matrix of `X`.

        The function returns a `KernelEstimate`: the measured values, with estimators of their powers and exponentials.
        """
        return lambda row_indices, column_index: self._compute_estimate(
            X[row_indices], X[column_index : column_index + 1]
        )

    def exp(self, gamma: float = 1.0) -> ExponentialKernel:
        """Return the kernel exp(gamma * (k - 1)), where k is this kernel. A diagonal of 1 stays 1.

        Parameters
        ----------
        gamma : float, default=1.0
            The larger it is, the faster similarity falls.

        Returns
        -------
        ExponentialKernel
            The new kernel.
        """
        return ExponentialKernel(self, gamma)

    def __add__(self, other: Kernel | float) -> SumKernel:
        return SumKernel(self, _as_operand(other))

    def __radd__(self, other: float) -> Kernel:
        return self if other == 0 else SumKernel(_as_operand(other), self)  # `sum` starts from 0.

    def __mul__(self, other: Kernel | float) -> Kernel:
        if isinstance(other, Kernel):
            return ProductKernel(self, other)
        return ScaledKernel(self, check_number("A kernel's factor", other, low=0))

    __rmul__ = __mul__

    def __pow__(self, exponent: int) -> PowerKernel:
        return PowerKernel(self, check_count("exponent", exponent))


def _as_operand(other: Any) -> Kernel:
    """Return `other` as a kernel, converting a non-negative number to a `ConstantKernel`."""
    return ConstantKernel(check_number("A constant", other, low=0)) if isinstance(other, Real) else as_kernel(other)


def as_kernel(kernel: Any) -> Kernel:
    """Return `kernel`, or raise ValueError if it is not a `Kernel`."""
    if not isinstance(kernel, Kernel):
        raise ValueError(f"Expected a ketlearn kernel, such as FidelityKernel(ZZMap()), not {kernel!r}.")
    return kernel


class ConstantKernel(Kernel):
    """A kernel with the same value for every pair of rows.

    Parameters
    ----------
    value : float, default=1.0
        That value, at least 0.
    """

    def __init__(self, value: float = 1.0) -> None:
        self.value = value

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        return np.full((len(X), len(X if Y is None else Y)), check_number("value", self.value, low=0))


def _evaluate_operands(k1: Kernel, k2: Kernel, evaluate: Callable[[Kernel], Any]) -> tuple[Any, Any]:
    """Return `(evaluate(k1), evaluate(k2))`, with independent shot noise.

    A clone of k * k has two copies of one backend, whose equal random draws would otherwise bias the product.
    """
    with use_seed_scope("k1"):
        first = evaluate(as_kernel(k1))
    with use_seed_scope("k2"):
        return first, evaluate(as_kernel(k2))


class SumKernel(Kernel):
    """The sum of two kernels, as `k1 + k2` gives it.

    Parameters
    ----------
    k1 : Kernel
        The first kernel.
    k2 : Kernel
        The second kernel.
    """

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1 = k1
        self.k2 = k2

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        first, second = _evaluate_operands(self.k1, self.k2, lambda kernel: kernel.compute(X, Y))
        return np.add(first, second, out=first)

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return the sum of `k1` and `k2` between `X` and `Y`, measured independently, as a `SumEstimate`.

        The result estimates powers and exponentials of the sum from those of each term, which adds no shot-noise bias.
        """
        return SumEstimate.from_terms(
            *_evaluate_operands(self.k1, self.k2, lambda kernel: kernel._compute_estimate(X, Y))
        )


class ProductKernel(Kernel):
    """The product of two kernels, entry by entry, as `k1 * k2` gives it.

    With shots, each factor is measured independently, so the product is unbiased.

    Parameters
    ----------
    k1 : Kernel
        The first kernel.
    k2 : Kernel
        The second kernel.
    """

    def __init__(self, k1: Kernel, k2: Kernel) -> None:
        self.k1 = k1
        self.k2 = k2

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        first, second = _evaluate_operands(self.k1, self.k2, lambda kernel: kernel.compute(X, Y))
        return np.multiply(first, second, out=first)

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return the product of `k1` and `k2` between `X` and `Y`, measured independently, as a `KernelEstimate`.

        The result estimates each power of the product as the product of the two factors' estimated powers, which adds
        no shot-noise bias.
        """
        first, second = _evaluate_operands(self.k1, self.k2, lambda kernel: kernel._compute_estimate(X, Y))
        return PowerSeriesEstimate.from_powers(
            lambda exponent: first.estimate_power(exponent) * second.estimate_power(exponent)
        )


class EntrywiseKernel(Kernel):
    """Base class of kernels that apply a scalar function to each value of a wrapped `kernel`.

    A hyperparameter search over the function's parameters computes the wrapped kernel only once.
    """

    kernel: Kernel

    @abstractmethod
    def apply(self, values: Floats) -> Floats:
        """Apply this kernel's function to each of `values`, which come from the wrapped kernel and may be overwritten.

        Parameters
        ----------
        values : ndarray
            Its values, which may be overwritten.

        Returns
        -------
        ndarray of the same shape
            This kernel's values.
        """

    @abstractmethod
    def _apply_to_estimate(self, estimate: KernelEstimate) -> KernelEstimate:
        """Apply this kernel's scalar function to `estimate`, the wrapped kernel's measured values and noise model.

        The returned estimate is corrected for the bias that shot noise causes in a nonlinear function.
        """

    def _compute_estimate(self, X: Floats, Y: Floats | None) -> KernelEstimate:
        """Return this kernel's values between `X` and `Y` as a `KernelEstimate`.

        If the wrapped kernel models its shot noise, the bias that the noise causes in this kernel's function is
        removed.
        """
        if not self._has_shot_model:
            return super()._compute_estimate(X, Y)
        return self._apply_to_estimate(self.kernel._compute_estimate(X, Y))

    def _make_column_estimator(self, X: Floats) -> ColumnEstimator:
        """Return a function from `(row_indices, column_index)` to those entries of this kernel's Gram matrix of `X`.

        The function measures the wrapped kernel, and returns a `KernelEstimate` corrected for shot-noise bias.
        """
        estimate_column = self.kernel._make_column_estimator(X)
        return lambda row_indices, column_index: self._apply_to_estimate(estimate_column(row_indices, column_index))

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        wrapped_kernel = as_kernel(self.kernel)
        return (
            self._compute_estimate(X, Y).values
            if wrapped_kernel._has_shot_model
            else self.apply(wrapped_kernel.compute(X, Y))
        )

    def on_demand(self, X: Floats) -> ColumnFunction:
        if as_kernel(self.kernel)._has_shot_model:
            estimate_column = self._make_column_estimator(X)
            return lambda row_indices, column_index: estimate_column(row_indices, column_index).values.ravel()
        compute_column = self.kernel.on_demand(X)
        return lambda row_indices, column_index: self.apply(compute_column(row_indices, column_index))


class ScaledKernel(EntrywiseKernel):
    """A multiple of a kernel, as `factor * kernel` gives it.

    Parameters
    ----------
    kernel : Kernel
        The wrapped kernel.
    factor : float, default=1.0
        The multiple, at least 0.
    """

    def __init__(self, kernel: Kernel, factor: float = 1.0) -> None:
        self.kernel = kernel
        self.factor = factor

    def apply(self, values: Floats) -> Floats:
        return np.multiply(values, check_number("factor", self.factor, low=0), out=values)

    def compute(self, X: Floats, Y: Floats | None) -> Floats:
        return self.apply(as_kernel(self.kernel).compute(X, Y))  # A multiple has no shot bias to remove.

    def _apply_to_estimate(self, estimate: KernelEstimate) -> KernelEstimate:
        """Return `estimate` multiplied by `factor`."""
        return estimate.multiply_by(check_number("factor", self.factor, low=0))


class PowerKernel(EntrywiseKernel):
    """An integer power of a kernel, as `kernel ** exponent` gives it.

    With shots, the bias of raising an estimate to a power is removed.

    Parameters
    ----------
    kernel : Kernel
        The wrapped kernel.
    exponent : int, default=2
        The power, at least 1.
    """

    def __init__(self, kernel: Kernel, exponent: int = 2) -> None:
        self.kernel = kernel
        self.exponent = exponent

    def apply(self, values: Floats) -> Floats:
        return np.power(values, check_count("exponent", self.exponent), out=values)

    def _apply_to_estimate(self, estimate: KernelEstimate) -> KernelEstimate:
        """Return the estimate of the wrapped kernel's `estimate` raised to `exponent`, corrected for shot bias."""
        inner_exponent = check_count("exponent", self.exponent)
        return PowerSeriesEstimate.from_powers(lambda exponent: estimate.estimate_power(exponent * inner_exponent))


class ExponentialKernel(EntrywiseKernel):
    """The kernel exp(gamma * (k - 1)), as `kernel.exp(gamma)` gives it.

    This is a multiple of exp(gamma * k), chosen so that a diagonal of 1 stays 1. On a sampled kernel, the
    shot bias is removed if the shots are well above gamma.

    Parameters
    ----------
    kernel : Kernel
        The wrapped kernel.
    gamma : float, default=1.0
        The larger it is, the faster similarity falls.
    """

    def __init__(self, kernel: Kernel, gamma: float = 1.0) -> None:
        self.kernel = kernel
        self.gamma = gamma

    def apply(self, values: Floats) -> Floats:
        gamma = self._check_gamma(values)
        values -= 1
        values *= gamma
        return np.exp(values, out=values)

    def _apply_to_estimate(self, estimate: KernelEstimate) -> KernelEstimate:
        """Return the estimate of exp(gamma * (k - 1)) from the `estimate` of k, corrected for shot bias."""
        gamma = self._check_gamma(estimate.values)
        return PowerSeriesEstimate.from_powers(lambda exponent: estimate.estimate_exponential(exponent * gamma, 1.0))

    def _check_gamma(self, values: Floats) -> float:
        """Return `gamma`, or raise ValueError if it is not positive or exp(gamma * (values - 1)) would overflow."""
        gamma = check_positive("gamma", self.gamma)
        if gamma * (values.max() - 1) > np.log(np.finfo(float).max):
            raise ValueError(f"exp(gamma * (k - 1)) overflows with gamma={self.gamma}. Use a smaller gamma.")
        return gamma
