"""The cardinality-constrained mean-variance problem, as a cost on bit strings."""

import math

import daqp
import numpy as np
from numpy.typing import ArrayLike

from ketlearn.arrays import Floats, Indices
from ketlearn.generative.bitstring_space import BitstringSpace
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array
from ketlearn.validation import check_count, check_flag, check_number

_UNBOUNDED = 1e30
_EQUALITY = 5  # DAQP's code.
# Added to each variance, as a fraction of the largest. Only a singular covariance matrix needs more than the first.
_JITTERS = (1e-11, 1e-8, 1e-5)
_TOLERANCE = 1e-10


class Portfolio:
    """The cost of a selection of assets: the least risk, sqrt(w' covariance w), of weights that sum to 1.

    Call it on a string with a 1 for each asset held, or give it to `minimize`. A selection that cannot reach the
    target costs `ceiling` plus a penalty that grows with its shortfall, which leads a search towards those that can.

    Parameters
    ----------
    returns : array-like of shape (n_assets,)
        The expected return of each asset.
    covariance : array-like of shape (n_assets, n_assets)
        The covariance matrix of the returns.
    cardinality : int
        The number of assets to hold.
    target_return : float, optional
        The least expected return of the portfolio.
    bounds : (float, float) or None, default=(0.0, 1.0)
        The least and greatest weight of each asset that is held. None allows any weight, short sales included.
    exact_return : bool, default=False
        Meet the target exactly, even where a higher return has less risk.

    Attributes
    ----------
    n_assets : int
        The number of assets to choose from.
    ceiling : float
        A cost above the risk of every selection that reaches the target.

    Examples
    --------
    >>> problem = Portfolio([0.1, 0.2, 0.1], np.diag([0.04, 0.04, 0.09]), cardinality=2, target_return=0.18)
    >>> problem.weights([1, 1, 0]).round(3), round(problem([1, 1, 0]), 4)
    (array([0.2, 0.8, 0. ]), 0.1649)
    """

    def __init__(
        self,
        returns: ArrayLike,
        covariance: ArrayLike,
        cardinality: int,
        target_return: float | None = None,
        bounds: tuple[float, float] | None = (0.0, 1.0),
        exact_return: bool = False,
    ) -> None:
        self.returns, self.covariance = _validate_market(returns, covariance)
        self.n_assets, self.cardinality = len(self.returns), check_count("cardinality", cardinality)
        if cardinality > self.n_assets:
            raise ValueError(f"cardinality={cardinality} cannot be selected out of {self.n_assets} assets.")
        self.bounds = None if bounds is None else _validate_bounds(bounds, cardinality)
        self.target_return = None if target_return is None else check_number("target_return", target_return)
        # The solver's tolerances are absolute, so variances and returns are brought to a size of 1.
        variance = self.covariance.diagonal().max() or 1.0
        self._hessian = self.covariance / variance
        self._return_scale = float(np.abs(self.returns).max()) or 1.0
        self._constraint_matrix = np.vstack([np.ones(self.n_assets), self.returns / self._return_scale])
        low, high = self.bounds or (-_UNBOUNDED, _UNBOUNDED)
        min_return = -_UNBOUNDED if target_return is None else target_return / self._return_scale
        is_exact = check_flag("exact_return", exact_return) and target_return is not None
        self._lower = np.array([low] * cardinality + [1, min_return], float)
        self._upper = np.array([high] * cardinality + [1, min_return if is_exact else _UNBOUNDED], float)
        self._sense = np.where(self._lower == self._upper, _EQUALITY, 0).astype(np.intc)
        self._sense[:cardinality] = 0
        leverage = 1e6 if self.bounds is None else 1 + 2 * cardinality * max(0.0, -low)
        self.ceiling = 2 * leverage * math.sqrt(variance)
        if self.bounds is not None:
            # The weights that maximise the return, for assets in descending order of return.
            self._extreme_weights = low + np.clip(
                1 - cardinality * low - np.arange(cardinality) * (high - low), 0, high - low
            )
        if self._compute_shortfall(self.returns) > _TOLERANCE / 100:
            low, high = self.reach(self.returns)
            raise ValueError(
                f"No {cardinality} assets can return {target_return:g} within these bounds. "
                f"The returns that they can reach run from {low:.6g} to {high:.6g}."
            )

    def reach(self, returns: Floats) -> tuple[float, float]:
        """Return the lowest and highest portfolio return that `cardinality` assets with the mean `returns` can give,
        with each asset's weight within `bounds`.

        Parameters
        ----------
        returns : ndarray of shape (n_candidates,)
            The expected returns of the assets to choose from.

        Returns
        -------
        low, high : float
            The least and the greatest expected return.
        """
        if self.bounds is None:
            is_fixed = self.cardinality == 1 or returns.min() == returns.max()
            return (returns.min(), returns.max()) if is_fixed else (-math.inf, math.inf)
        ordered = np.sort(returns)
        min_return = float(ordered[: self.cardinality] @ self._extreme_weights)
        max_return = float(ordered[::-1][: self.cardinality] @ self._extreme_weights)
        return min_return, max_return

    def _compute_shortfall(self, returns: Floats) -> float:
        """Return how far the target return lies outside the range that assets with these mean `returns` can reach.

        The distance is in units of `_return_scale`, and is 0 if the target is reachable.
        """
        low, high = self.reach(returns)
        return max(self._lower[-1] - high / self._return_scale, low / self._return_scale - self._upper[-1], 0.0)

    def _solve_weights(self, bits: ArrayLike) -> tuple[Indices, Floats | None]:
        """Return the asset indices selected by `bits`, and their minimum-risk weights, or None if infeasible."""
        selection = np.asarray(bits)
        (selected,) = np.nonzero(selection.ravel() == 1)
        if selection.shape != (self.n_assets,) or not len(selected) == np.count_nonzero(selection) == self.cardinality:
            BitstringSpace(self.n_assets, self.cardinality).validate_strings(selection[None])
        hessian, rows = self._hessian.take(selected, 0).take(selected, 1), self._constraint_matrix.take(selected, 1)
        for jitter in _JITTERS:
            hessian.flat[:: len(selected) + 1] += jitter
            limits = self._upper, self._lower, self._sense.copy()
            weights, _, exit_code, _ = daqp.solve(
                hessian, np.zeros(len(selected)), rows, *limits, primal_tol=_TOLERANCE
            )
            if exit_code > 0:
                return selected, weights
            if self._compute_shortfall(self.returns[selected]) > 0:
                return selected, None
        raise ValueError(
            f"The weights of assets {selected.tolist()} could not be solved for (DAQP's code {exit_code}). "
            "Check for duplicate assets, or widen the bounds."
        )

    def weights(self, bits: ArrayLike) -> Floats:
        """Return the minimum-risk weight of every asset, which is 0 for an asset that `bits` does not select. Raise
        ValueError if the selected assets cannot reach the target return.

        Parameters
        ----------
        bits : array-like of shape (n_assets,)
            A 1 for each asset that is held.

        Returns
        -------
        ndarray of shape (n_assets,)
            The weight of every asset, with 0 for those not selected.
        """
        selected, weights = self._solve_weights(bits)
        if weights is None:
            raise ValueError(f"These assets cannot return {self.target_return:g} within the bounds on their weights.")
        out = np.zeros(self.n_assets)
        out[selected] = weights if self.bounds is None else weights.clip(*self.bounds)
        return out

    def __call__(self, bits: ArrayLike) -> float:
        """Compute the cost of a selection of assets.

        Parameters
        ----------
        bits : array-like of shape (n_assets,)
            1 for each asset that is held.

        Returns
        -------
        float
            The least risk of that selection, or more than `ceiling` if it cannot earn the target return.
        """
        selected, weights = self._solve_weights(bits)
        if weights is None:
            return self.ceiling * (1 + self._compute_shortfall(self.returns[selected]))
        return math.sqrt(max(float(self.covariance.take(selected, 0).take(selected, 1).dot(weights).dot(weights)), 0.0))


def _validate_market(returns: ArrayLike, covariance: ArrayLike) -> tuple[Floats, Floats]:
    """Return `returns` and `covariance` as arrays, after checking shapes, symmetry and positive semidefiniteness."""
    means, matrix = as_array("returns", returns), as_array("covariance", covariance)
    if means.ndim != 1 or matrix.shape != (len(means),) * 2:
        raise ValueError(f"returns of shape {means.shape} do not match covariance of shape {matrix.shape}.")
    tolerance = 1e-10 * np.abs(matrix).max()
    if np.abs(matrix - matrix.T).max() > tolerance:
        raise ValueError("The covariance matrix is not symmetric.")
    if (min_eigenvalue := interruptible_linalg.eigvalsh(matrix)[0]) < -tolerance:
        raise ValueError(f"The covariance matrix has the negative eigenvalue {min_eigenvalue:.3g}, so it is not valid.")
    return means, matrix


def _validate_bounds(bounds: tuple[float, float], cardinality: int) -> tuple[float, float]:
    """Return the weight `bounds` as (low, high), after checking that `cardinality` such weights can sum to 1."""
    if np.shape(bounds) != (2,):
        raise ValueError(f"bounds must be (minimum weight, maximum weight), or None, not {bounds!r}.")
    low, high = (check_number("A bound on the weights", bound) for bound in bounds)
    if not cardinality * low - 1e-12 <= 1 <= cardinality * high + 1e-12:
        raise ValueError(f"{cardinality} weights between {low:g} and {high:g} cannot sum to 1.")
    return low, high
