"""The families of kernels that a search explores, and `KernelSearch`, which configures it."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from qiskit.circuit import QuantumCircuit
from sklearn.base import BaseEstimator, clone

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.capabilities import supports_method
from ketlearn.circuits.batches import PurifiedBatch, has_initial_state
from ketlearn.feature_maps import AlternatingMap, FeatureMap, TensorProductMap, as_feature_map
from ketlearn.feature_maps.states import MAX_PREPARED_QUBITS
from ketlearn.kernels.base import Kernel
from ketlearn.kernels.classical import RBFKernel
from ketlearn.kernels.input_validation import encode_rows
from ketlearn.kernels.quantum import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.model_selection.row_sampling import select_strided_rows
from ketlearn.validation import check_choice, check_flag

QUANTUM_FAMILIES = ("projected", "fisher", "fidelity")
_BACKEND_METHOD_BY_FAMILY = {"projected": "expectations", "fisher": "fisher", "fidelity": "overlaps"}
DEFAULT_DECAY = 1.5
"""Bandwidths are set so that two typical rows have a kernel value of exp(-decay), whatever the number of columns."""
_DEFAULT_SCALE = 0.25
# Each qubit's (RY, RZ) angles in the two layers. They entangle neighbours, yet leave the one-qubit states about equally
# sensitive to every column at every value. With random angles, some values would have no effect.
_PROJECTED_MAP_WEIGHTS = np.pi / 4 * np.array([[[1, -1]], [[-1, 0]]])
_MAX_FIDELITY_SCALE = 1.0
_SAMPLE_ROW_COUNT = 100
_TINY = 1e-12


class KernelSearch(BaseEstimator):
    """Asks an estimator to tune a kernel by cross-validation. Give it as the estimator's `kernel`.

    The search starts from a few bandwidths, then moves the bandwidth, the map's input scale and C for as long as
    that helps, so it does not stop at the edge of a grid.

    Parameters
    ----------
    families : sequence of "projected", "fisher", "fidelity" and "rbf", default=("projected", "fisher", "fidelity")
        In order of preference: a later one must win by a standard error. "rbf" is classical.
    feature_map : feature map or QuantumCircuit, optional
        By default a two-layer `AlternatingMap`, with one qubit per column. A map without weights has no Fisher kernel.
    column_scales : bool, default=True
        Also learn a scale for each column, and keep those scales if they win by a standard error. They need
        standardised columns.
    thorough : bool, default=False
        Start from a wide grid, on more rows, and extend several of the best points. It takes about ten times as long.
    entangled : bool, default=True
        With False, the default map loses its CZ gates, which shows what entanglement adds.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from ketlearn.kernels import QSVC
    >>> QSVC(KernelSearch(["rbf"], thorough=True)).fit(*make_moons(60, random_state=0)).kernel_
    RBFKernel(gamma=...)
    """

    def __init__(
        self,
        families: Sequence[str] = QUANTUM_FAMILIES,
        feature_map: FeatureMap | QuantumCircuit | None = None,
        column_scales: bool = True,
        thorough: bool = False,
        entangled: bool = True,
    ) -> None:
        self.families = families
        self.feature_map = feature_map
        self.column_scales = column_scales
        self.thorough = thorough
        self.entangled = entangled

    def checked_families(self, X: Floats, backend: Backend | None = None) -> list[tuple[str, FeatureMap]]:
        """Return the (name, feature map) of each kernel family that is usable on the rows `X` and `backend`.

        Parameters
        ----------
        X : ndarray of shape (n_rows, n_columns)
            The training rows.
        backend : Backend, optional
            Where the chosen kernel will run. By default, the exact simulator.

        Returns
        -------
        list of (str, FeatureMap)
            The name and the map of each family.
        """
        for flag in ("column_scales", "thorough", "entangled"):
            check_flag(flag, getattr(self, flag))
        if not isinstance(self.families, list | tuple) or not self.families:
            raise ValueError(f'families must be a list such as ["projected", "rbf"], not {self.families!r}.')
        names = [check_choice("Each of the families", name, (*QUANTUM_FAMILIES, "rbf")) for name in self.families]
        names = [
            name
            for name in names
            if name == "rbf" or supports_method(as_backend(backend), _BACKEND_METHOD_BY_FAMILY[name])
        ] or names
        if self.feature_map is None:
            map_class = AlternatingMap if self.entangled else TensorProductMap
            projected_weights = _PROJECTED_MAP_WEIGHTS.repeat(X.shape[1], axis=1).ravel()
            return [
                (name, map_class(scale=_DEFAULT_SCALE, weights=projected_weights if name == "projected" else None))
                for name in names
            ]
        if not self.entangled:
            raise ValueError(
                "entangled=False applies to the default map. Leave out feature_map, or give a product map."
            )
        feature_map = as_feature_map(self.feature_map).resolve(X.shape[1])
        batch = encode_rows(feature_map, X[:1], True)
        unsupported = {"fidelity", "fisher"} if isinstance(batch, PurifiedBatch) else set()
        if not len(getattr(batch, "weights", ())) or (
            has_initial_state(batch) and batch.n_qubits > MAX_PREPARED_QUBITS
        ):
            unsupported.add("fisher")
        return [(name, feature_map) for name in [name for name in names if name not in unsupported] or names]


def _compute_mean_distance(distances: Floats) -> float:
    """Return the mean of `distances` over pairs of different rows, or 1 if all are about 0."""
    return float(distances.sum() / max(1, len(distances) * (len(distances) - 1))) if distances.max() > _TINY else 1.0


def _negate_log_in_place(gram: Floats) -> Floats:
    """Replace each entry of `gram` by minus its logarithm, and return the array."""
    return np.negative(np.log(gram.clip(_TINY, out=gram), out=gram), out=gram)


def _rescale_feature_map(feature_map: Any, factor: float) -> FeatureMap:
    """Return `feature_map` with its `scale` multiplied by `factor`, as a copy unless `factor` is 1."""
    return feature_map if factor == 1 else clone(feature_map).set_params(scale=float(feature_map.scale * factor))


def _compute_distances(
    name: str, feature_map: FeatureMap, X: Floats, backend: Backend | None, factor: float
) -> tuple[Floats, float, Callable[[float], Kernel]]:
    """Return family `name`'s distances D on `X`, their mean, and a function from gamma to the kernel exp(-gamma D).

    The input scale of `feature_map` is first multiplied by `factor`.
    """
    feature_map = _rescale_feature_map(feature_map, factor)
    if name == "fisher":
        fisher = FisherKernel(feature_map, backend)
        distances = 1 - fisher.compute(X, None)
        # The diagonal is 0 only if every weight is the angle of a single Pauli rotation.
        return distances, _compute_mean_distance(distances - np.diag(distances).mean()), fisher.exp

    def make_kernel(gamma: float) -> Kernel:
        return RBFKernel(gamma) if name == "rbf" else ProjectedKernel(feature_map, gamma, backend)

    small_gamma = 1 / (max(float(np.square(np.ptp(X, axis=0)).sum()), _TINY) if name == "rbf" else X.shape[1])
    distances = _negate_log_in_place(make_kernel(small_gamma).compute(X, None))
    distances /= small_gamma
    return distances, _compute_mean_distance(distances), make_kernel


class KernelFamily:
    """The kernels of one type on `feature_map`, parameterised by decay and input scale, with Gram matrices on `X`."""

    def __init__(
        self, name: str, feature_map: FeatureMap, X: Floats, backend: Backend | None = None, can_rescale: bool = True
    ) -> None:
        self.name, self.feature_map, self.X, self.backend = name, feature_map, X, backend
        can_rescale = can_rescale and "scale" in feature_map.get_params()
        # A fidelity kernel has no bandwidth of its own, so its decay is set through the scale.
        self.has_decay = name != "fidelity" or can_rescale
        self.has_scale = name in ("projected", "fisher") and can_rescale
        # A cache of a bound method would be a reference cycle, and keep its matrices long after the search.
        self._get_distances = lru_cache(2)(partial(_compute_distances, name, feature_map, X, backend))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached matrices. Recomputing one on a cluster worker costs less than transferring it."""
        return KernelFamily, (self.name, self.feature_map, self.X, self.backend)

    def make_prototype_kernel(self) -> Kernel:
        """Return a kernel that runs the same circuits as all others in the family, without computing anything."""
        kernel_class = {"projected": ProjectedKernel, "fisher": FisherKernel, "fidelity": FidelityKernel}.get(self.name)
        return kernel_class(self.feature_map, backend=self.backend) if kernel_class else RBFKernel()

    def _build_fidelity_kernel(self, decay: float) -> Kernel:
        """Return the fidelity kernel whose input scale gives two typical rows a value of about exp(-decay)."""
        if not self.has_decay:
            return FidelityKernel(self.feature_map, self.backend)
        map_scale = abs(self.feature_map.get_params()["scale"]) or 1.0
        small_factor = 0.1 / np.sqrt(self.X.shape[1]) / map_scale  # Here the decay grows as the square of the scale.
        sample = self.X[select_strided_rows(self.X, _SAMPLE_ROW_COUNT, distinct=True)]
        small_kernel = FidelityKernel(_rescale_feature_map(self.feature_map, small_factor), self.backend)
        small_decay = _compute_mean_distance(_negate_log_in_place(small_kernel.compute(sample, None)))
        factor = min(small_factor * np.sqrt(decay / small_decay), max(1, _MAX_FIDELITY_SCALE / map_scale))
        return FidelityKernel(_rescale_feature_map(self.feature_map, factor), self.backend)

    def build_kernel_and_gram(self, decay: float, factor: float) -> tuple[Kernel, Floats]:
        """Return the kernel under which two typical rows have a value of exp(-decay), and its Gram matrix on `X`.

        `factor` multiplies the input scale of the feature map, except in the fidelity family.
        """
        if self.name == "fidelity":
            kernel = self._build_fidelity_kernel(decay)
            return kernel, kernel.compute(self.X, None)
        distances, mean_distance, make_kernel = self._get_distances(factor)
        gram = distances * (-decay / mean_distance)
        return make_kernel(decay / mean_distance), np.exp(gram.clip(-60, 60, out=gram), out=gram)


def build_kernel_at_decay(
    family: str, feature_map: FeatureMap | None, X: Floats, decay: float = DEFAULT_DECAY
) -> Kernel:
    """Return the kernel of `family` under which two typical rows of `X` have a value of exp(-decay)."""
    sample = X[select_strided_rows(X, _SAMPLE_ROW_COUNT, distinct=True)]
    return KernelFamily(family, feature_map or AlternatingMap(), sample).build_kernel_and_gram(decay, 1)[0]
