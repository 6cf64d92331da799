"""Learn how much each column matters: automatic relevance determination (MacKay 1994; Neal 1996)."""

from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import minimize

from ketlearn.arrays import Floats

_START_DECAYS = (0.3, 1.5, 8.0, 40.0)
_START_NOISE = 0.1
_MIN_NOISE = 1e-3
# The standard deviation of the prior on each log scale, about their mean.
_PRIOR_STD = 1.0
_MAX_EVALUATION_COUNT = 20
# Scales that raise the log posterior by less than this are rejected as overfitting.
_MIN_LOG_POSTERIOR_GAIN = 5.0


def _compute_negative_log_posterior(point: Floats, X: Floats, targets: Floats, with_gradient: bool = True) -> Any:
    """Return the negative log posterior of a Gaussian process on `X` and `targets`, and optionally its gradient.

    `point` holds the log scale of each column, followed by the log noise variance. The amplitude is set to its optimum.
    """
    scaled, noise = X * np.exp(point[:-1]), np.exp(point[-1])
    squared_norms = np.einsum("ij,ij->i", scaled, scaled)
    gram = 2 * scaled @ scaled.T
    gram -= squared_norms
    gram -= squared_norms[:, None]
    np.exp(gram.clip(-50, 0, out=gram), out=gram)
    noisy_gram = gram.copy()
    noisy_gram.flat[:: len(X) + 1] += noise
    cholesky_factor = lapack.dpotrf(noisy_gram.T, overwrite_a=True)[0]
    solved = lapack.dpotrs(cholesky_factor, targets)[0]
    data_fit, prior_deviations = np.vdot(targets, solved), (point[:-1] - point[:-1].mean()) / _PRIOR_STD
    value = (
        np.log(np.diag(cholesky_factor)).sum() + (len(X) * np.log(data_fit) + prior_deviations @ prior_deviations) / 2
    )
    if not with_gradient:
        return value
    inverse_triangle = lapack.dpotri(cholesky_factor, overwrite_c=True)[0]
    inverse_triangle.flat[:: len(X) + 1] /= 2
    gram_gradient = solved * (-len(X) / data_fit) @ solved.T
    gram_gradient += inverse_triangle
    gram_gradient += inverse_triangle.T
    noise_gradient = noise * np.trace(gram_gradient) / 2
    gram_gradient *= gram
    scale_gradient = 2 * ((gram_gradient @ scaled - gram_gradient.sum(axis=1, keepdims=True) * scaled) * scaled).sum(
        axis=0
    )
    return value, np.append(scale_gradient + prior_deviations / _PRIOR_STD, noise_gradient)


def learn_column_scales(X: Floats, targets: Floats) -> Floats | None:
    """Return a factor of at most 1 for each column of the standardised `X`, or None if equal factors fit as well.

    `targets` are centred, with shape (n_rows, n_targets).
    """
    mean_squared_distance = 2 * X.var(axis=0).sum()
    if X.shape[1] < 2 or not mean_squared_distance or not targets.any():
        return None
    targets = targets / np.abs(targets).max()
    compute_loss = partial(_compute_negative_log_posterior, X=X, targets=targets, with_gradient=False)
    starts = [np.log([*[(decay / mean_squared_distance) ** 0.5] * X.shape[1], _START_NOISE]) for decay in _START_DECAYS]
    start = min(starts, key=compute_loss)
    bounds = [*[(start[0] - 8, start[0] + 4)] * X.shape[1], (np.log(_MIN_NOISE), 5)]
    options = {"maxfun": _MAX_EVALUATION_COUNT, "ftol": 1e-4}
    result = minimize(_compute_negative_log_posterior, start, (X, targets), jac=True, bounds=bounds, options=options)
    isotropic_point = np.append(np.full(X.shape[1], np.log(np.mean(np.exp(2 * result.x[:-1]))) / 2), result.x[-1])
    if min(compute_loss(start), compute_loss(isotropic_point)) - result.fun < _MIN_LOG_POSTERIOR_GAIN:
        return None
    return np.exp(result.x[:-1] - result.x[:-1].max())
