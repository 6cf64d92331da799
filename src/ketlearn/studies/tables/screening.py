"""Rank feature maps on a table without training anything."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from ketlearn import feature_maps as maps
from ketlearn.arrays import Floats
from ketlearn.circuits.program import Pauli
from ketlearn.kernels import FidelityKernel, Kernel, centered_alignment, minimum_accuracy
from ketlearn.kernels.analysis.concentration import estimate_shots_for_resolution
from ketlearn.kernels.analysis.concentration_check import compute_similarity_statistics
from ketlearn.kernels.analysis.geometry import ScaledGram
from ketlearn.kernels.analysis.paulis import iter_local_paulis
from ketlearn.kernels.search.candidates import build_kernel_at_decay
from ketlearn.runtime.cluster import map_on_cluster
from ketlearn.runtime.threads import Workers
from ketlearn.studies.findings import Progress, hide_progress

SCREEN_ROW_COUNT = 200
REGULARIZATION = 0.01
_SHUFFLE_COUNT = 20
_RBF_DECAYS = (0.05, 0.2, 0.8, 3.0, 12.0)
_SCALES = (0.1, 0.25, 0.6, 1.5)
# Up to this width, maps whose light cones span every qubit are affordable too.
_MAX_NARROW_WIDTH = 8


class ScreenedMap(NamedTuple):
    """The statistics that rank one quantum feature map on labelled rows, without training a model."""

    design: str
    feature_map: maps.FeatureMap
    kernel: Kernel
    """The kernel on this map that is best aligned with the labels."""
    minimum_accuracy: float
    excess: float
    pauli: str
    alignment: float
    variance: float
    is_concentrated: bool
    shots: float
    geometric_difference: float
    model_complexity: float


class ScreeningResult(NamedTuple):
    """The feature maps from best to worst, with the classical kernels' best target alignment and model complexity."""

    ranked: list[ScreenedMap]
    classical_alignment: float
    classical_complexity: float


def iter_candidate_maps(n_columns: int) -> Iterator[tuple[str, maps.FeatureMap]]:
    """Yield (design name, feature map) for each design that suits `n_columns` columns, at each of `_SCALES`.

    Some designs divide the scale by a constant, so that all have similar rotation angles.
    """
    for scale in _SCALES:
        yield "alternating, 2 layers", maps.AlternatingMap(scale=scale)
        yield "alternating, 3 layers", maps.AlternatingMap(3, scale=scale)
        yield "hardware-efficient, 2 layers", maps.HardwareEfficientMap(scale=scale)
        yield "tensor product, 2 layers", maps.TensorProductMap(scale=scale)
        yield "product", maps.ProductMap(scale=scale)
        yield "ZZ, linear", maps.ZZMap(entanglement="linear", scale=scale / 5)
        yield "IQP, product", maps.IQPMap("product", scale=scale)
        yield "IQP, shifted", maps.IQPMap("shifted", scale=scale / 2)
        yield "IQP, cosine", maps.IQPMap("cosine", scale=scale)
        if n_columns <= _MAX_NARROW_WIDTH:
            yield "ZZ, full", maps.ZZMap(scale=scale / 10)
            yield "Heisenberg", maps.HeisenbergMap(scale=scale / 2)


def _iter_kernels(feature_map: maps.FeatureMap, X: Floats) -> Iterator[Kernel]:
    """Yield each type of kernel that `feature_map` supports, with its bandwidth tuned on `X`."""
    yield FidelityKernel(feature_map)
    yield build_kernel_at_decay("projected", feature_map, X)
    if isinstance(feature_map, maps.LayeredMap):
        yield build_kernel_at_decay("fisher", feature_map, X)


def _list_pauli_strings(n_qubits: int) -> list[Pauli]:
    """Return the Pauli strings of weight 1 and 2 on `n_qubits` qubits.

    Above `_MAX_NARROW_WIDTH` + 1 qubits, the Pauli strings of weight 2 act only on adjacent qubits.
    """
    pauli_strings = list(iter_local_paulis(n_qubits, 2 if n_qubits <= _MAX_NARROW_WIDTH + 1 else 1))
    if n_qubits > _MAX_NARROW_WIDTH + 1:
        pauli_strings += [Pauli((k, k + 1), a + b) for k in range(n_qubits - 1) for a in "XYZ" for b in "XYZ"]
    return pauli_strings


def screen_maps(X: Floats, y: NDArray[Any], seed: int = 0, progress: Progress = hide_progress) -> ScreeningResult:
    """Rank the candidate feature maps on the scaled rows `X` by minimum accuracy and by alignment with `y`.

    A float `y` is a continuous target, which is binarized at its median for the minimum accuracy.
    """
    labels = y > min(np.median(y), np.nextafter(y.max(), -np.inf)) if y.dtype.kind == "f" else y
    classical_grams = [X @ X.T + 1, *(build_kernel_at_decay("rbf", None, X, decay)(X) for decay in _RBF_DECAYS)]
    results: list[ScreenedMap] = []
    with Workers() as workers:
        classical_spectra = [ScaledGram(gram) for gram in classical_grams]

        def evaluate_map(candidate: tuple[str, maps.FeatureMap]) -> ScreenedMap:
            design, feature_map = candidate
            pauli_strings = _list_pauli_strings(feature_map.encode(X[:1]).n_qubits)
            threshold_result = minimum_accuracy(
                feature_map, X, labels, paulis=pauli_strings, n_shuffles=_SHUFFLE_COUNT, random_state=seed
            )
            trials = []
            for kernel in _iter_kernels(feature_map, X):
                gram = kernel.compute(X, None)
                trials.append(
                    (compute_similarity_statistics(gram).is_concentrated, centered_alignment(gram, y), kernel, gram)
                )
            is_concentrated, alignment, kernel, gram = min(trials, key=lambda trial: (trial[0], -trial[1]))
            spectrum = ScaledGram(gram)
            return ScreenedMap(
                design,
                feature_map,
                kernel,
                threshold_result.accuracy,
                threshold_result.excess,
                threshold_result.pauli,
                alignment,
                float(gram[np.triu_indices(len(X), 1)].var()),
                is_concentrated,
                estimate_shots_for_resolution(kernel, X, gram, 10.0, seed),
                min(spectrum.compute_geometric_difference(other, REGULARIZATION) for other in classical_spectra),
                spectrum.compute_model_complexity(y, REGULARIZATION),
            )

        candidates = list(iter_candidate_maps(X.shape[1]))
        batch_size = len(candidates) // len(_SCALES)
        for start in progress(range(0, len(candidates), batch_size), "Screening each scale"):
            results += map_on_cluster(evaluate_map, candidates[start : start + batch_size], workers)

    ranks = pd.DataFrame([(r.excess, r.alignment) for r in results]).rank(ascending=False).sum(axis=1)
    order = sorted(range(len(results)), key=lambda k: (results[k].is_concentrated, ranks[k], -results[k].alignment))
    return ScreeningResult(
        [results[k] for k in order],
        max(centered_alignment(gram, y) for gram in classical_grams),
        min(spectrum.compute_model_complexity(y, REGULARIZATION) for spectrum in classical_spectra[1:]),
    )
