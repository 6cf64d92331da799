"""Kernel concentration (Suzuki, 2024, section 4.2): on data, against width and depth, and in closed form."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.feature_maps import as_feature_map
from ketlearn.kernels.analysis.concentration_check import (
    SAMPLE_ROW_COUNT,
    compute_similarity_statistics,
    find_better_scale,
)
from ketlearn.kernels.base import Kernel, as_kernel
from ketlearn.kernels.input_validation import pack_model_input
from ketlearn.kernels.quantum import FidelityKernel, FisherKernel
from ketlearn.kernels.quantum.base import copy_with_backend, copy_with_exact_simulator, get_max_tolerance
from ketlearn.model_selection.row_sampling import select_strided_rows
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_list, check_positive

_SHOT_NOISE_ROW_COUNT = 24
_SHOT_NOISE_SHOTS = 10**6


class Moments(NamedTuple):
    """The mean and variance of a kernel's entries.

    Attributes
    ----------
    mean : float
        The mean.
    variance : float
        The variance.
    """

    mean: float
    variance: float


def haar_fidelity(n_qubits: int) -> Moments:
    """Compute the moments of the fidelity between random states of a 2-design (Suzuki, 2024, Eqs. 4.29 and 4.30).

    Parameters
    ----------
    n_qubits : int
        The width of the circuit.

    Returns
    -------
    Moments
        The mean and the variance.

    Examples
    --------
    >>> haar_fidelity(2)
    Moments(mean=0.25, variance=0.0375)
    """
    size = 2 ** check_count("n_qubits", n_qubits)
    return Moments(1 / size, (size - 1) / (size**2 * (size + 1)))


def haar_fisher_term(n_qubits: int) -> Moments:
    """Compute the moments of one Fisher kernel term under a 2-design (Suzuki, 2024, Eqs. 4.40 and 4.41).

    Parameters
    ----------
    n_qubits : int
        The width of the circuit.

    Returns
    -------
    Moments
        The mean and the variance.
    """
    size = 2 ** check_count("n_qubits", n_qubits)
    return Moments(0.0, size / (2 * (size**2 - 1)) * (1 + (size - 2) / (size * (size + 1))))


def alternating_fidelity_bound(n_qubits: int, block: int = 2) -> Moments:
    """Bound the fidelity's variance for alternating layers of random blocks (Suzuki, 2024, Eqs. 4.31 and 4.32).

    Parameters
    ----------
    n_qubits : int
        The width of the circuit.
    block : int, default=2
        The qubits in each random block.

    Returns
    -------
    Moments
        The mean, and an upper bound on the variance.
    """
    n_blocks = check_count("n_qubits", n_qubits) / check_count("block", block)
    return Moments(0.5**n_qubits, (2 / (4**block - 1)) ** n_blocks - 0.25**n_qubits)


def alternating_fisher_bound(layer: int, block: int = 2) -> Moments:
    """Bound a Fisher term's variance for alternating layers on any qubit count (Suzuki, 2024, Eqs. 4.42 and 4.43).

    Parameters
    ----------
    layer : int
        The layer of the term's weight, counted from 1.
    block : int, default=2
        The qubits in each random block.

    Returns
    -------
    Moments
        The mean, and a lower bound on the variance.
    """
    light_cone_dimension = 2 ** (check_count("block", block) * check_count("layer", layer))
    denominator = 2 * (4**block - 1) ** 2 * (2**block + 1) ** (4 * (layer - 1))
    return Moments(0.0, light_cone_dimension**2 * (light_cone_dimension - 1) / denominator)


def _get_upper_triangle(gram: Floats) -> Floats:
    """Return the entries of `gram` above the diagonal, as a vector."""
    return gram[np.triu_indices(len(gram), 1)]


class Concentration(NamedTuple):
    """The result of `concentration`.

    Attributes
    ----------
    mean : float
        The mean similarity of two different rows.
    variance : float
        The variance of those similarities.
    shots : float
        The shots for each circuit with which shot noise is `resolution` times smaller than the entries' spread.
    is_concentrated : bool
        Whether the rows look all unrelated, or all alike, to the kernel.
    better_scale : float or None
        What to multiply the inputs by, if the kernel is concentrated and a scale helps.
    """

    mean: float
    variance: float
    shots: float
    is_concentrated: bool
    better_scale: float | None


def estimate_shots_for_resolution(kernel: Kernel, X: Floats, gram: Floats, resolution: float, seed: int) -> float:
    """Return the shots per circuit at which the std of the entries of `gram` is `resolution` times the shot noise.

    `gram` is the exact Gram matrix of `kernel` on `X`. `seed` seeds the simulation that estimates the shot noise.
    """
    entries = _get_upper_triangle(gram)
    if type(kernel) is FidelityKernel and kernel.protocol == "inversion":
        shot_variance = float(np.mean(entries * (1 - entries)))  # Sampling could not see entries of 1e-12.
    else:
        sampler = Simulator(_SHOT_NOISE_SHOTS, random_state=seed, tolerance=get_max_tolerance(kernel))
        sampled = copy_with_backend(kernel, sampler).compute(X[:_SHOT_NOISE_ROW_COUNT], None)
        shot_variance = _SHOT_NOISE_SHOTS * float(
            np.mean(_get_upper_triangle(sampled - gram[:_SHOT_NOISE_ROW_COUNT, :_SHOT_NOISE_ROW_COUNT]) ** 2)
        )
    return max(1.0, float(np.ceil(resolution**2 * shot_variance / entries.var()))) if entries.var() else math.inf


def concentration(kernel: Kernel, X: ArrayLike, resolution: float = 10.0, random_state: Any = 0) -> Concentration:
    """Measure how much the exact values of `kernel` vary between pairs of different rows of `X`.

    Parameters
    ----------
    kernel : Kernel
        The kernel to study.
    X : array-like of shape (n_samples, n_features)
        The rows, of which up to 200 are used.
    resolution : float, default=10.0
        The required ratio of the values' standard deviation to the shot noise.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the estimate of shot noise.

    Returns
    -------
    Concentration
        The mean and variance, the shots that resolve them, and a better scale if one helps.

    Examples
    --------
    >>> from ketlearn.feature_maps import ZZMap
    >>> X = np.random.default_rng(0).normal(size=(50, 10))
    >>> result = concentration(FidelityKernel(ZZMap()), X)
    >>> result.is_concentrated, result.better_scale < 0.1
    (True, True)
    """
    rows = check_array(pack_model_input(as_kernel(kernel), X), dtype=np.float64)
    rows = rows[select_strided_rows(rows, SAMPLE_ROW_COUNT, distinct=True)]
    if len(rows) < 3:
        raise ValueError(f"Concentration needs at least 3 different rows, not {len(rows)}.")
    exact = copy_with_exact_simulator(as_kernel(kernel)).resolve(rows)
    gram = exact.compute(rows, None)
    entries, is_concentrated = _get_upper_triangle(gram), compute_similarity_statistics(gram).is_concentrated
    seed = check_random_state(random_state).randint(2**31)
    shots = estimate_shots_for_resolution(exact, rows, gram, check_positive("resolution", resolution), seed)
    scale = find_better_scale(exact, rows) if is_concentrated else None
    return Concentration(float(entries.mean()), float(entries.var()), shots, is_concentrated, scale)


def fisher_term_moments(feature_map: Any, X: ArrayLike, terms: Sequence[int] | None = None) -> list[Moments]:
    """Measure the mean and variance of each weight's term of the Fisher kernel, between different rows.

    Parameters
    ----------
    feature_map : FeatureMap or QuantumCircuit
        The map that turns rows into states.
    X : array-like of shape (n_samples, n_features)
        The rows.
    terms : list of int, optional
        The indices of the weights. By default, all of them.

    Returns
    -------
    list of Moments
        The mean and variance of each term.
    """
    rows = check_array(X, dtype=np.float64, ensure_min_samples=2)
    resolved = as_feature_map(feature_map).resolve(rows.shape[1])
    n_weights = FisherKernel(resolved).count_terms(rows)
    moments = []
    for term in range(n_weights) if terms is None else check_list("terms", terms):
        if check_count("A term's number", term, 0) >= n_weights:
            raise ValueError(f"The map has {n_weights} weights, so there is no term {term}.")
        entries = _get_upper_triangle(FisherKernel(resolved, term_weights=np.arange(n_weights) == term)(rows))
        moments.append(Moments(float(entries.mean()), float(entries.var())))
    return moments


class ConcentrationScan(NamedTuple):
    """The result of `concentration_scan`.

    Attributes
    ----------
    table : DataFrame
        A row for each depth and width: the mean and variance, beside what a 2-design would give.
    decay : dict
        For each depth, c in the fit variance = a / c**qubits. Near 1, the kernel does not vanish.
    """

    table: pd.DataFrame
    decay: dict[int | None, float]


def concentration_scan(
    kernel: Kernel,
    qubits: Sequence[int] = (2, 4, 6, 8, 10, 12),
    layers: Sequence[int] | None = None,
    n_rows: int = 100,
    repeats: int = 5,
    random_state: Any = 0,
) -> ConcentrationScan:
    """Measure how a kernel's variance falls with the qubit count, on uniform rows in [-pi, pi) and random weights.

    Parameters
    ----------
    kernel : Kernel
        The kernel to study, on a built-in feature map.
    qubits : list of int, default=(2, 4, 6, 8, 10, 12)
        The widths to try, at least two.
    layers : list of int, optional
        The depths to try: the map's layers, reps or steps. By default the depth is left as it is.
    n_rows : int, default=100
        The rows in each trial.
    repeats : int, default=5
        The trials at each width and depth.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the rows and the weights.

    Returns
    -------
    ConcentrationScan
        A table of means and variances, and the rate of decay at each depth.

    Examples
    --------
    >>> from ketlearn.feature_maps import AlternatingMap
    >>> scans = [concentration_scan(k(AlternatingMap(3)), [4, 8, 12]) for k in (FidelityKernel, FisherKernel)]
    >>> [scan.decay[None] > 2 for scan in scans]
    [True, False]
    """
    random = check_random_state(random_state)
    params = as_kernel(kernel).get_params()
    depth_names = [name for name in params if name.endswith(("map__layers", "map__reps", "map__steps"))]
    seed_names = [name for name in params if name.endswith("map__random_state")]
    if layers is not None and not depth_names:
        raise ValueError("layers needs a feature map with layers, reps or steps.")
    qubits = check_list("qubits", qubits)
    if len(set(qubits)) < 2:
        raise ValueError(f"A decay needs at least two widths, not {qubits}.")
    compute_haar_moments = haar_fidelity if isinstance(kernel, FidelityKernel) else haar_fisher_term
    records, decay = [], {}
    for depth in [None] if layers is None else [check_count("layers", n) for n in check_list("layers", layers)]:
        for width in qubits:
            entries = []
            for _ in range(check_count("repeats", repeats)):
                X = random.uniform(-np.pi, np.pi, (check_count("n_rows", n_rows, 3), check_count("qubits", width)))
                overrides = dict.fromkeys(seed_names, random.randint(2**31)) | dict.fromkeys(
                    depth_names if depth else (), depth
                )
                entries.append(_get_upper_triangle(clone(kernel).set_params(**overrides).resolve(X)(X)))
            record = {
                "layers": depth,
                "qubits": width,
                "mean": np.mean(entries),
                "variance": np.var(entries, axis=1).mean(),
            }
            if isinstance(kernel, FidelityKernel | FisherKernel):
                record |= {
                    "haar_mean": compute_haar_moments(width).mean,
                    "haar_variance": compute_haar_moments(width).variance,
                }
            records.append(record)
        variances = np.array([record["variance"] for record in records[-len(qubits) :]])
        decay[depth] = float(np.exp(-np.polyfit(qubits, np.log(variances.clip(np.finfo(float).tiny)), 1)[0]))
    return ConcentrationScan(pd.DataFrame(records), decay)
