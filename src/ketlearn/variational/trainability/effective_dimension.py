"""The effective dimension of Abbas et al. (2021): how many of a model's weights its outputs really use."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from ketlearn.arrays import Floats
from ketlearn.backends import budgeted
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.projectors import count_projectors
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array
from ketlearn.validation import check_count, check_instance
from ketlearn.variational.model import QuantumModel
from ketlearn.variational.optimizers.optimization_loop import make_rng

# Below this many rows, n / (2 pi log n) is under 1, and the formula's divisor changes sign.
_MIN_DATA_SIZE = 19
_ROUNDING_ERROR = 1e-12


def _compute_classical_fisher(observables: Observables, values: Floats, jacobian: Floats) -> Floats:
    """Return the (weights, weights) Fisher information of the outcomes of `observables`, averaged over the rows.

    `values` has shape (rows, observables), and `jacobian` (rows, observables, weights).
    """
    is_complete = np.allclose(observables.coefficients.sum(axis=1), 0) and np.isclose(observables.offsets.sum(), 1)
    if is_complete and values.min() > -1e-9:
        variances = values
    else:  # Each observable is its own trial, whose two outcomes are the ends of its range.
        # A product of projectors ranges from 0 to 1, and any string with a Pauli letter from -1 to 1.
        centers = np.array([0.5 * (count_projectors(pauli.axes) == len(pauli.axes)) for pauli in observables.paulis])
        radii = (1 - centers) @ np.abs(observables.coefficients)
        variances = radii**2 - (values - observables.combine_expectations(centers)) ** 2
    scores = jacobian / np.sqrt(np.where(variances > _ROUNDING_ERROR, variances, np.inf))[:, :, None]
    scores = scores.reshape(-1, scores.shape[2])
    return scores.T @ scores / len(values)


def _resolve_weight_samples(weights: int | ArrayLike, n_weights: int, rng: np.random.Generator) -> Floats:
    """Return (samples, `n_weights`) weights: uniform draws if `weights` is a count, or else `weights`, validated."""
    if isinstance(weights, Integral):
        return rng.uniform(-np.pi, np.pi, (check_count("weights", weights), n_weights))
    samples = np.atleast_2d(as_array("weights", weights))
    if samples.shape[1:] != (n_weights,) or not len(samples):
        raise ValueError(f"weights must be a count, or rows of {n_weights} numbers, not of the shape {samples.shape}.")
    return samples


@budgeted
def effective_dimension(
    model: QuantumModel,
    X: ArrayLike | None,
    n_data: int | ArrayLike,
    weights: int | ArrayLike = 10,
    random_state: Any = 0,
) -> float | Floats:
    """Measure a model's capacity by the Fisher information of its outcomes (Abbas et al., 2021).

    With F the Fisher information, scaled to a mean trace of the number of weights, and k = n / (2 pi log n), it is
    2 log(mean over weight samples of sqrt(det(1 + k F))) / log k. As n grows, it tends to the largest rank of F.

    Parameters
    ----------
    model : QuantumModel
        It runs on its own backend. Observables that are positive and sum to the identity are the probabilities of
        one measurement's outcomes. Otherwise each is a measurement of its own with two outcomes, as a Pauli is.
    X : array of shape (n_rows, n_inputs)
        The inputs over which the information is averaged. None, for a circuit without inputs.
    n_data : int or array of int
        The size n of the data set, at least 19. It sets the resolution at which weights are told apart.
    weights : int or array of shape (n_samples, n_weights) or (n_weights,), default=10
        A count draws that many samples uniformly from -pi to pi. Give trained weights for the local dimension.
    random_state : int, RandomState or None, default=0
        Draws the weights.

    Returns
    -------
    float or array
        One value for each of `n_data`. Divide by `model.n_weights` to compare models of different sizes.

    Examples
    --------
    Two weights that only ever act through their sum count as about one.

    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("x") + Parameter("a") + Parameter("b"), 0)
    >>> round(effective_dimension(QuantumModel(circuit, ["x"], ["a", "b"], ["Z"]), [[0.1], [0.7]], 10**9), 1)
    1.0
    """
    observables = check_instance("model", model, QuantumModel, "a QuantumModel").lowered().observables
    if not model.n_weights:
        raise ValueError("The model has no weights, so it has no effective dimension.")
    sizes = as_array("n_data", n_data)
    if sizes.ndim > 1 or not sizes.size or sizes.min() < _MIN_DATA_SIZE:
        raise ValueError(f"n_data must be one or more numbers of at least {_MIN_DATA_SIZE}, not {n_data!r}.")
    samples = _resolve_weight_samples(weights, model.n_weights, make_rng(random_state))
    informations = (_compute_classical_fisher(observables, *model.value_and_jacobian(X, theta)) for theta in samples)
    spectra = np.array([interruptible_linalg.eigvalsh(information) for information in informations])
    spectra[spectra < _ROUNDING_ERROR * max(spectra.max(), _ROUNDING_ERROR)] = 0
    spectra /= spectra.mean() or 1.0
    resolution = sizes / (2 * np.pi * np.log(sizes))
    log_volumes = np.log1p(np.multiply.outer(resolution, spectra)).sum(axis=-1) / 2
    dimensions = 2 * logsumexp(log_volumes, axis=-1, b=1 / len(samples)) / np.log(resolution)
    return dimensions if sizes.ndim else float(dimensions)
