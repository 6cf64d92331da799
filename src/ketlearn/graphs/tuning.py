"""Choose pulses, times and the strength of the fields by Bayesian optimisation, on training graphs alone."""

import math
import warnings
from collections.abc import Hashable
from numbers import Real

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel

from ketlearn.arrays import Floats
from ketlearn.graphs.divergence import compute_jensen_shannon
from ketlearn.graphs.features import Features
from ketlearn.graphs.kernel import EvolutionKernel, resolve_hamiltonian
from ketlearn.graphs.packing import Fields, GraphSet
from ketlearn.graphs.rydberg import Rydberg
from ketlearn.model_selection.acquisition import select_by_upper_confidence_bound
from ketlearn.runtime.threads import Workers

_RIDGE = 0.5
_MAX_BIN_COUNT = 2000
_CANDIDATE_COUNT = 2000
# The Gaussian process refits its length scale and noise this often; between those trials it only takes new points.
_REFIT_INTERVAL = 8


def compute_mean_divergence(divergences: Floats) -> float:
    """Return the mean of `divergences`, or 1 if all are 0 to within rounding."""
    mean = float(divergences.mean())
    return mean if mean > 1e-11 else 1.0


def compute_leave_one_out_error(divergences: Floats, targets: Floats) -> float:
    """Return the leave-one-out squared error of kernel ridge regression on `targets`, relative to predicting the mean.

    The kernel is exp(-d / mean(d)), where d is the matrix `divergences` between the graphs' histograms. This error
    is a proxy for the SVM's cross-validated error: it takes one factorisation, and is smooth in the pulse angles.
    """
    gram = np.exp(divergences / -compute_mean_divergence(divergences))
    gram.flat[:: len(gram) + 1] += _RIDGE
    inverse_factor = dtrtri(dpotrf(gram.T, lower=True, overwrite_a=True)[0], lower=True, overwrite_c=True)[0]
    centred = targets - targets.mean(axis=0)
    residuals = (
        inverse_factor.T @ (inverse_factor @ centred) / np.einsum("ij,ij->j", inverse_factor, inverse_factor)[:, None]
    )
    return float((residuals**2).sum() / ((centred**2).sum() or 1.0))


class PulseSpace:
    """The search space of an evolution kernel: maps the unit cube to pulse angles, times and on-site energies.

    Times and energies are scaled to the typical coupling strength of the training `graphs`.
    """

    def __init__(self, kernel: EvolutionKernel, graphs: GraphSet) -> None:
        self.kernel, self.depth = kernel, len(kernel.times)
        weights = np.abs(graphs.adjacency.weights)
        self.coupling_unit = float(np.median(weights)) if len(weights) else 1.0
        self.is_closed_form = kernel.feature == "closed_form"
        max_total_weight = np.bincount(graphs.owners, abs(graphs.matrix).sum(axis=1)).max(initial=0) / 2
        self.bin_width = (
            max(self.coupling_unit, float(max_total_weight) / _MAX_BIN_COUNT)
            if kernel.feature in ("energy", "closed_form")
            else None
        )
        hamiltonian = resolve_hamiltonian(kernel.hamiltonian)
        if isinstance(hamiltonian, Rydberg):
            self.coupling_unit = hamiltonian.c6 / hamiltonian.spacing**6
        # Unit Ising couplings have a period of 2 pi, half of which mirrors the other. XY evolution costs by its time.
        self.max_time = (math.pi / 2 if hamiltonian == "xy" else math.pi) / self.coupling_unit
        self.unit_fields = self._compute_unit_fields(graphs)

    @staticmethod
    def _compute_unit_fields(graphs: GraphSet) -> dict[Hashable, float] | float:
        """Return the node labels' on-site energies at strength 1, in the form of the kernel's `fields` parameter.

        If the labels are numbers and some are not integers, return the factor 1 / (their standard deviation).
        Otherwise return a dict from each label to the square root of its frequency rank, without the commonest label
        (rank 0).
        """
        present_labels = [label for label in graphs.labels if label is not None]
        if all(isinstance(label, Real) for label in present_labels):
            values = np.array(present_labels, float)
            if (values % 1).any():
                return 1 / (float(values.std()) or 1.0)
        ranks = np.argsort(np.argsort(-np.bincount(graphs.codes), kind="stable"))
        return {label: math.sqrt(rank) for label, rank in zip(graphs.labels, ranks, strict=True) if rank}

    @property
    def n_dimensions(self) -> int:
        """The number of searched parameters: pulse angles, times and, if used, the on-site energies' strength."""
        return (1 if self.is_closed_form else 2 * self.depth + 1) + bool(self.unit_fields)

    @property
    def initial_point(self) -> Floats:
        """The search's first point in the unit cube: a first pulse of pi / 4, then small pulses and short times."""
        return np.array([0.5, *[0.6, 0.3 / self.depth**0.5] * self.depth, 0.5])[: self.n_dimensions]

    def __call__(self, point: Floats) -> EvolutionKernel:
        """Return a copy of `kernel` with the pulses, times and fields at `point` in the unit cube."""
        first_pulse = float(0.1 + point[0] * (math.pi / 2 - 0.2))
        rounds = point[1 : 1 + 2 * self.depth]
        pulses, times = [first_pulse, -first_pulse], [1.0]
        if not self.is_closed_form:
            pulses = [first_pulse, *((rounds[::2] - 0.5) * math.pi).tolist()]
            times = ((0.02 + 0.98 * rounds[1::2]) * self.max_time).tolist()
        strength = float(2 * point[-1] * self.coupling_unit) if self.unit_fields else 0.0
        fields: Fields
        if isinstance(self.unit_fields, dict):
            fields = {label: strength * unit_field for label, unit_field in self.unit_fields.items()}
        else:
            fields = strength * self.unit_fields
        params = {"pulses": tuple(pulses), "times": tuple(times), "fields": fields, "bin_width": self.bin_width}
        return clone(self.kernel).set_params(**params)


def tune_pulses(
    space: PulseSpace, prepared: Features, targets: Floats, n_trials: int, random: np.random.RandomState
) -> tuple[EvolutionKernel, Floats]:
    """Search `space` for the pulse sequence that best predicts `targets`, by `n_trials` of Bayesian optimisation.

    Each trial simulates the `prepared` graphs, and is scored by the leave-one-out error of kernel ridge
    regression. Return the kernel with the lowest error, and the error of every trial.
    """
    prior = Matern(0.5, (0.05, 5), nu=2.5) + WhiteKernel(0.1, (1e-4, 1))
    process = GaussianProcessRegressor(prior, alpha=1e-6, normalize_y=True)
    n_random = max(3, n_trials // 3)
    points: list[Floats] = []
    kernels: list[EvolutionKernel] = []
    errors: list[float] = []
    with Workers(), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for trial in range(n_trials):
            if trial < n_random:
                point = random.uniform(size=space.n_dimensions) if trial else space.initial_point
            else:
                process.optimizer = None if (trial - n_random) % _REFIT_INTERVAL else "fmin_l_bfgs_b"
                process.fit(points, np.negative(errors))
                process.kernel = process.kernel_
                candidates = random.uniform(size=(space.n_dimensions, _CANDIDATE_COUNT)).T
                point = select_by_upper_confidence_bound(process, candidates)
            points.append(point)
            kernels.append(space(point))
            errors.append(
                compute_leave_one_out_error(compute_jensen_shannon(kernels[-1].measure(prepared).values), targets)
            )
    return kernels[int(np.argmin(errors))], np.array(errors)
