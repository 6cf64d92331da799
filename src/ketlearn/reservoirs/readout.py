"""Ridge regression from running sums, so that memory does not grow with the number of steps."""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dtrmm

from ketlearn.arrays import Floats
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_positive, is_auto

# Candidate penalties, as fractions of the features' total variance. The sums have no precision below the smallest.
_RELATIVE_PENALTIES = np.logspace(1, -14, 31)
# The first block only trains. Each later one validates a fit to all that came before it.
_BLOCK_BOUNDARIES = (0, 0.6, 0.8, 1)
# The first stage of a clipped readout uses the candidate with this index, a thousandth of the variance.
_BASE_PENALTY_INDEX = 8
_STAGE_PENALTY_RATIO = 100
_CLIP_STD_COUNT = 5


class RidgeStatistics:
    """The sufficient statistics of ridge regression (X'X, X'y and y'y) for each of `n_blocks` blocks of rows.

    All rows are shifted by the means of the first batch, which limits cancellation error.
    """

    def __init__(self, n_blocks: int) -> None:
        self._n_blocks = n_blocks
        self._origins: tuple[Floats, Floats] | None = None

    def add_rows(self, block_index: int, features: Floats, targets: Floats) -> None:
        """Accumulate `features` (rows, features) and `targets` (rows, targets) into the sums of block `block_index`."""
        if not len(features):
            return
        if self._origins is None:
            size, n_targets = features.shape[1] + 1, targets.shape[1]
            required_bytes = 8 * size * (self._n_blocks + 5) * (size + n_targets)
            operation_name = f"A readout from {size - 1:,} features to {n_targets:,} targets"
            require_memory(
                required_bytes, resolve_memory_limit(), operation_name, "Use fewer observables, members or targets."
            )
            self._origins = features.mean(axis=0), targets.mean(axis=0)
            self._xx, self._xy = np.zeros((self._n_blocks, size, size)), np.zeros((self._n_blocks, size, n_targets))
            self._yy = np.zeros((self._n_blocks, n_targets))
        x, y = self._build_design_matrix(features), targets - self._origins[1]
        self._xx[block_index] += x.T @ x
        self._xy[block_index] += x.T @ y
        self._yy[block_index] += np.einsum("ij,ij->j", y, y)

    def _build_design_matrix(self, features: Floats) -> Floats:
        """Return `features` minus the first batch's column means, with a final column of ones for the intercept."""
        assert self._origins
        shifted = np.empty((len(features), features.shape[1] + 1))
        np.subtract(features, self._origins[0], out=shifted[:, :-1])
        shifted[:, -1] = 1
        return shifted

    def count_rows(self, first_block: int = 0) -> float:
        """Return the number of rows accumulated in the blocks from index `first_block` on."""
        return float(self._xx[first_block:, -1, -1].sum())

    def build_path(self, block_indices: Iterable[int]) -> RidgePath:
        """Return the ridge regularisation path fitted to the rows of the blocks `block_indices`."""
        assert self._origins
        indices = list(block_indices)
        return RidgePath(self._xx[indices].sum(axis=0), self._xy[indices].sum(axis=0), *self._origins)

    def list_candidate_penalties(self) -> Floats:
        """Return the candidate ridge penalties, largest first, as multiples of the features' total variance.

        The penalties are relative to the mean squared error, not to the sum of squared errors.
        """
        total = self._xx.sum(axis=0)
        variance = np.trace(total[:-1, :-1]) / total[-1, -1] - np.sum((total[-1, :-1] / total[-1, -1]) ** 2)
        return _RELATIVE_PENALTIES * max(variance, 1e-10)  # A smaller variance is rounding error.

    def compute_squared_errors(self, block_index: int, path: RidgePath, alphas: Floats) -> Floats:
        """Return the sums of squared errors on the rows of block `block_index`, of shape (len(alphas), n_targets).

        Row k is for the ridge fit of `path` with the penalty `alphas[k]`.
        """
        basis = np.vstack([path.vectors, -path.x_mean @ path.vectors])
        xx, xy, y_mean = self._xx[block_index], self._xy[block_index], path.y_mean
        gram, cross = basis.T @ xx @ basis, basis.T @ (xy - np.outer(xx[-1], y_mean))
        baseline = self._yy[block_index] - 2 * y_mean * xy[-1] + xx[-1, -1] * y_mean**2
        # A quadratic form needs only one triangle of its matrix, which halves the work.
        triangle = np.asfortranarray(np.triu(gram) + np.triu(gram, 1))
        return baseline + np.array(
            [
                np.einsum("ij,ij->j", w, dtrmm(1.0, triangle, w.T, side=1).T - 2 * cross)
                for w in map(path.solve_in_eigenbasis, alphas)
            ]
        )


class LinearReadout(NamedTuple):
    """An affine map from features to targets."""

    coef: Floats
    """The coefficients, with shape (targets, features)."""
    intercept: Floats

    def __call__(self, features: Floats) -> Floats:
        return features @ self.coef.T + self.intercept


class RidgePath:
    """The ridge solution for any penalty, from one eigendecomposition of the feature covariance."""

    def __init__(self, xx: Floats, xy: Floats, x_origin: Floats, y_origin: Floats) -> None:
        row_count = xx[-1, -1]
        self.x_mean, self.y_mean = xx[-1, :-1] / row_count, xy[-1] / row_count
        self._origins = x_origin, y_origin
        eigenvalues, vectors = interruptible_linalg.eigh(xx[:-1, :-1] / row_count - np.outer(self.x_mean, self.x_mean))
        retained = slice(-round(row_count), None)  # With fewer rows than features, the other eigenvalues are zero.
        self.vectors, self._eigenvalues = (
            np.ascontiguousarray(vectors[:, retained]),
            eigenvalues[retained, None].clip(0),
        )
        self._cross = self.vectors.T @ (xy[:-1] / row_count - np.outer(self.x_mean, self.y_mean))

    def solve_in_eigenbasis(self, alpha: Any) -> Floats:
        """Return the (eigenvectors, targets) ridge coefficients for `alpha`, in the covariance eigenbasis."""
        return self._cross / (self._eigenvalues + alpha)

    def compute_difference_std(self, alpha: Any, other_alpha: Any) -> Floats:
        """Return each target's standard deviation, on the training rows, of the difference between two fits' outputs.

        The fits use the penalties `alpha` and `other_alpha`.
        """
        return np.sqrt(
            (self._eigenvalues * (self.solve_in_eigenbasis(alpha) - self.solve_in_eigenbasis(other_alpha)) ** 2).sum(
                axis=0
            )
        )

    def build_readout(self, alpha: Any) -> LinearReadout:
        """Return the ridge readout for `alpha`, which is one penalty or one per target."""
        weights = self.vectors @ self.solve_in_eigenbasis(alpha)
        return LinearReadout(weights.T, self._origins[1] + self.y_mean - (self._origins[0] + self.x_mean) @ weights)


def list_penalties(alpha: Any, statistics: RidgeStatistics) -> Floats:
    """Return the ridge penalties to validate, relative to the mean squared error.

    If `alpha` is "auto", they are the candidates of `statistics`. Otherwise the only penalty is `alpha` divided
    by the number of rows in `statistics`.
    """
    return (
        statistics.list_candidate_penalties()
        if is_auto(alpha)
        else np.array([check_positive('alpha ("auto" or a number)', alpha) / statistics.count_rows()])
    )


class GuardedReadout(NamedTuple):
    """A ridge solution, written as a strongly regularised one plus clipped corrections for decreasing penalties.

    A small penalty gives large weights, and so extreme outputs for features outside the training distribution. Each
    correction is therefore clipped to about its size in training. Within that distribution, the sum almost always
    equals ordinary ridge regression.

    Attributes
    ----------
    coef : ndarray of shape (n_stages, n_targets, n_features)
        The coefficients of each stage.
    intercept : ndarray of shape (n_stages, n_targets)
        The intercepts of each stage.
    limits : ndarray of shape (n_stages, n_targets)
        The size to which each stage's output is clipped.
    """

    coef: Floats
    intercept: Floats
    limits: Floats

    def __call__(self, features: Floats) -> Floats:
        """Return the predicted targets for the rows of `features`, as the sum of each stage's clipped linear output.

        Parameters
        ----------
        features : ndarray of shape (n_steps, n_features)
            The reservoir's features.

        Returns
        -------
        ndarray of shape (n_steps, n_targets)
            The sum of the stages.
        """
        total = np.zeros((len(features), self.coef.shape[1]))
        for coef, intercept, limit in zip(*self, strict=True):
            total += (features @ coef.T + intercept).clip(-limit, limit)
        return total


def build_clipped_readout(path: RidgePath, alphas: Floats, base_alpha: float, extreme_rows: Floats) -> GuardedReadout:
    """Return the ridge readout of `path` for the per-target penalties `alphas`, as a sum of clipped stages.

    The first stage is the unclipped fit with a penalty of at least `base_alpha`, and each later stage is the
    change from lowering the penalty. Each change is clipped to `_CLIP_STD_COUNT` training standard deviations, or
    to its largest output on the feature rows `extreme_rows` if that is larger, so that rare training states are
    not clipped.
    """
    stage_alphas = [alphas]
    while (stage_alphas[0] < base_alpha).any():
        stage_alphas.insert(
            0, np.maximum(stage_alphas[0], np.minimum(_STAGE_PENALTY_RATIO * stage_alphas[0], base_alpha))
        )
    readouts = map(path.build_readout, stage_alphas)
    coef, intercept = (np.diff(stages, axis=0, prepend=0) for stages in zip(*readouts, strict=True))
    stage_stds = np.array([path.compute_difference_std(*pair) for pair in pairwise(stage_alphas)]).reshape(
        -1, len(alphas)
    )
    max_outputs = np.abs(coef[1:] @ extreme_rows.T + intercept[1:, :, None]).max(axis=2)
    limits = np.maximum(_CLIP_STD_COUNT * stage_stds, max_outputs)
    return GuardedReadout(coef, intercept, np.vstack([np.full(len(alphas), np.inf), limits]))


def _select_extreme_rows(features: Floats) -> Floats:
    """Return the rows of `features` in which at least one column has its minimum or maximum."""
    return features[np.union1d(features.argmin(axis=0), features.argmax(axis=0))]


class RidgeValidation(NamedTuple):
    """The result of selecting ridge penalties by forward validation."""

    refit: Callable[[], GuardedReadout]
    """Fits all the steps. It is deferred, because a model search needs it only for the selected model."""
    alphas: Floats
    """Each target's penalty, as scikit-learn's Ridge means it."""
    errors: Floats
    """Each target's mean squared error in validation."""
    block_readouts: list[GuardedReadout]
    """For each validation block, the fit to the steps before it."""


class TimeOrderedRidge:
    """Ridge regression on the time steps from `start` to `stop`, validated only on steps later than those it fits."""

    def __init__(self, start: int, stop: int) -> None:
        boundaries = [start + int(np.ceil(fraction * (stop - start))) for fraction in _BLOCK_BOUNDARIES]
        self.blocks = [range(*pair) for pair in pairwise(boundaries) if pair[0] < pair[1]]
        self._statistics = RidgeStatistics(len(self.blocks))
        self._extreme_rows: dict[int, Floats] = {}
        self._n_targets = 0

    def add_rows(self, first_step: int, features: Floats, targets: Floats) -> None:
        """Accumulate consecutive rows of `features` and `targets`, of which row 0 is time step `first_step`."""
        self._n_targets = targets.shape[1]
        for block_index, block in enumerate(self.blocks):
            rows = slice(max(block.start - first_step, 0), max(block.stop - first_step, 0))
            block_features = features[rows]
            if len(block_features):
                self._statistics.add_rows(block_index, block_features, targets[rows])
                previous_rows = self._extreme_rows.get(block_index, block_features[:0])
                self._extreme_rows[block_index] = _select_extreme_rows(np.vstack([previous_rows, block_features]))

    def select_penalties(self, alpha: Any) -> RidgeValidation:
        """Select each target's ridge penalty by validating on later blocks of time steps.

        The candidates are a fixed grid if `alpha` is "auto", and otherwise `alpha` alone. Return the penalties, their
        validation errors, the readout tested on each block, and a function that refits on all the steps.
        """
        statistics, validation_blocks = self._statistics, range(1, len(self.blocks))
        alphas = list_penalties(alpha, statistics)
        paths, errors = (
            [statistics.build_path(range(block)) for block in validation_blocks],
            np.zeros((len(alphas), self._n_targets)),
        )
        for block, path in zip(validation_blocks, paths, strict=True):
            errors += statistics.compute_squared_errors(block, path, alphas) / statistics.count_rows(1)
        selected_alphas = alphas[errors.argmin(axis=0)]
        # A numeric alpha gives unclipped ridge regression.
        base_alpha = alphas[_BASE_PENALTY_INDEX] if len(alphas) > 1 else 0.0

        def fit_blocks(path: RidgePath, n_blocks: int) -> GuardedReadout:
            return build_clipped_readout(
                path, selected_alphas, base_alpha, np.vstack([self._extreme_rows[block] for block in range(n_blocks)])
            )

        def fit_all_blocks() -> GuardedReadout:
            return fit_blocks(statistics.build_path(range(len(self.blocks))), len(self.blocks))

        return RidgeValidation(
            fit_all_blocks,
            selected_alphas * statistics.count_rows(),
            errors.min(axis=0),
            list(map(fit_blocks, paths, validation_blocks, strict=True)),
        )
