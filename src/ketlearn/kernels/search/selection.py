"""Select a kernel and C by cross-validation: score some starting points, then run a beam search from the best."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import joblib
import numpy as np
from sklearn.metrics import euclidean_distances

from ketlearn.arrays import Floats
from ketlearn.backends import Backend
from ketlearn.backends.capabilities import get_exact_backend
from ketlearn.errors import ResourceError
from ketlearn.kernels.analysis.concentration_check import select_simulated_kernel
from ketlearn.kernels.base import EntrywiseKernel, Kernel
from ketlearn.kernels.calibration import calibrate
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.kernels.search.candidates import DEFAULT_DECAY, KernelFamily, KernelSearch
from ketlearn.kernels.search.column_scales import learn_column_scales
from ketlearn.kernels.search.cross_validation import CrossValidation, Grams
from ketlearn.runtime.cluster import has_cluster, map_on_cluster
from ketlearn.runtime.threads import Workers

SEARCH_ROW_COUNT = 1500
THOROUGH_SEARCH_ROW_COUNT = 2500
_C_GRID = (0.003, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, 1e4)
# Decays and input scales are base-2 logarithms. The likeliest come first, since ties go to the earliest.
_START_DECAYS = (-2, 0, 2, 5, 8, 11)
_THOROUGH_DECAYS = (-2, 0, 2, -4, 4, -6, 6, 8, 10, 12)
_MAX_NEIGHBOUR_DECAY = 3
_DECAY_LIMIT = 16
_SCALE_LIMIT = 5
# Steps in (decay, scale, C). A smoother kernel needs a larger C, so the last follows that ridge.
_MOVES = ((0, 0, 1), (0, 0, -1), (-1, 0, 0), (1, 0, 0), (0, 1, 0), (0, -1, 0), (-1, 0, 1))
# A round that improves the loss by less than this many standard errors ends the search.
_MIN_GAIN = 0.1
_CACHED_GRAM_COUNT = 3


class FixedKernelFamily:
    """Gives one user-supplied kernel the interface of a kernel family, on the sampled rows `X`."""

    has_decay = has_scale = False

    def __init__(self, kernel: Kernel, X: Floats, validation: CrossValidation, gram_cache: dict[Any, Floats]) -> None:
        self.kernel, self.X, self.validation, self.gram_cache = kernel, X, validation, gram_cache

    def build_kernel_and_gram(self, decay: float, factor: float) -> tuple[Kernel, Grams]:
        """Return the kernel and its Gram matrix on `X`. `decay` and `factor` are ignored."""
        kernel, X = self.kernel, self.X
        if kernel.needs_labels:
            return kernel, self.validation.compute_fold_grams(kernel, X)
        if not isinstance(kernel, EntrywiseKernel) or not kernel.is_exact:
            return kernel, kernel.resolve(X).compute(X, None)
        key = joblib.hash(kernel.kernel)
        if key not in self.gram_cache:  # Consecutive functions of one kernel reuse its Gram matrix.
            self.gram_cache.clear()
            self.gram_cache[key] = kernel.kernel.resolve(X).compute(X, None)
        return kernel, kernel.apply(self.gram_cache[key].copy())


class SearchCandidate(NamedTuple):
    """A family of kernels to search, and how its results are compared with those of other families."""

    family: KernelFamily | FixedKernelFamily
    decays: Sequence[int] = (0,)
    """The base-2 logarithms of the decays from which the search starts."""
    selection_penalty: int = 0
    """The number of standard errors that are added to its loss."""
    is_simulated: bool = True
    column_scales: Floats | None = None
    user_kernel: Kernel | None = None
    """The kernel as the user gave it, on its own backend."""
    kernel_and_gram: tuple[Kernel, Grams] | None = None
    """For a fixed kernel, that kernel and its Gram matrix, if they are already computed."""


class SearchPoint(NamedTuple):
    """A point of the search space. `decay` and `scale` are base-2 logarithms of factors on the defaults."""

    candidate_index: int
    decay: int
    scale: int
    C: float

    @property
    def gram_key(self) -> tuple[int, int, int]:
        """The fields that determine the Gram matrix, which are all but C."""
        return self.candidate_index, self.decay, self.scale


class PenaltyGrid(NamedTuple):
    """The initial values of C. With `is_extensible`, the search also tries their neighbours in `_C_GRID`."""

    values: Sequence[float]
    is_extensible: bool = False


class SearchResult(NamedTuple):
    """The kernel, C and column scales of a point that was scored."""

    kernel: Kernel
    C: float
    column_scales: Floats | None
    outputs: Floats | None
    """The outputs on the held-out rows."""


def _filter_decays(decays: Sequence[int], X: Floats) -> list[int]:
    """Return the `decays` at which a typical row of `X` is still similar to its nearest neighbour.

    A value d stands for the bandwidth at which two typical rows have a kernel value of exp(-DEFAULT_DECAY * 2**d).
    """
    distances = euclidean_distances(np.unique(X, axis=0), squared=True)
    mean_distance = distances.mean()
    np.fill_diagonal(distances, np.inf)
    nearest_distance = np.median(distances.min(axis=1))
    return [
        decay
        for decay in decays
        if decay <= 2 or DEFAULT_DECAY * 2**decay * nearest_distance <= _MAX_NEIGHBOUR_DECAY * mean_distance
    ]


def _iter_search_candidates(
    kernel_search: KernelSearch,
    X: Floats,
    validation: CrossValidation,
    backend: Backend | None,
    can_scale_columns: bool,
    is_large_table: bool,
) -> Iterator[SearchCandidate]:
    """Yield a candidate for each family of `kernel_search` on the sampled rows `X`.

    With `can_scale_columns`, also yield one with learned column scales. With `is_large_table`, a default search uses
    only its first family.
    """
    families = kernel_search.checked_families(X, backend)
    simulator = None if backend is None else get_exact_backend(backend)
    if kernel_search.feature_map is not None:
        prototypes = [
            (name, KernelFamily(name, feature_map, X, backend).make_prototype_kernel())
            for name, feature_map in families
        ]
        is_simulated = {name: select_simulated_kernel(kernel, X) is not kernel for name, kernel in prototypes}
        # Each Gram matrix costs device time, so only the decay and C, which reuse one matrix, are searched.
        if not is_simulated[families[0][0]]:
            yield SearchCandidate(
                KernelFamily(*families[0], X, backend, can_rescale=False),
                _filter_decays(_START_DECAYS, X),
                is_simulated=False,
            )
            return
        families = [family for family in families if is_simulated[family[0]]]
    decays = _THOROUGH_DECAYS if kernel_search.thorough else _START_DECAYS
    start_decays = _filter_decays(decays, X)
    searches_all_families = kernel_search.thorough or kernel_search.feature_map is not None
    # On a large table, the default map's other kernels cost several times as much, and hardly ever win.
    for index, family in enumerate(families[:1] if is_large_table and not searches_all_families else families):
        family_decays = start_decays if searches_all_families or index == 0 else [0]
        yield SearchCandidate(KernelFamily(*family, X, simulator), family_decays, selection_penalty=int(index > 0))
    if kernel_search.column_scales and can_scale_columns:
        # Sharp structure shows only among many rows, but on a small table they would double the time of a fit.
        max_row_count = 1000 if kernel_search.thorough else 650 if len(X) > 500 else 250
        sample_indices, targets = validation.sample_targets(max_row_count)
        if (scales := learn_column_scales(X[sample_indices], targets)) is not None:
            yield SearchCandidate(
                KernelFamily(*families[0], X * scales, simulator),
                _filter_decays(decays, X * scales),
                1,
                column_scales=scales,
            )


def can_simulate(kernel: Kernel | KernelSearch, X: Floats, backend: Backend | None) -> bool:
    """Return whether the simulator can run `kernel` (for a search, its first family) on the rows `X`.

    If False, the kernel must be validated on its backend, which `backend` replaces unless it is None.
    """
    if isinstance(kernel, KernelSearch):
        if kernel.feature_map is None:
            return True
        kernel = KernelFamily(*kernel.checked_families(X, backend)[0], X, backend).make_prototype_kernel()
    kernel = copy_with_backend(kernel, backend)
    return select_simulated_kernel(kernel, X) is not kernel


def make_candidates(
    kernels: Sequence[Kernel | KernelSearch],
    X: Floats,
    validation: CrossValidation,
    backend: Backend | None,
    can_scale_columns: bool,
    is_large_table: bool,
) -> Iterator[SearchCandidate]:
    """Yield the candidates of `kernels` on the sampled rows `X`.

    Each is simulated exactly, unless only its backend can run its circuit. `can_scale_columns` allows learned column
    scales, and `is_large_table` limits a default search to its first family.
    """
    gram_cache: dict[Any, Floats] = {}
    for kernel in kernels:
        if isinstance(kernel, KernelSearch):
            yield from _iter_search_candidates(kernel, X, validation, backend, can_scale_columns, is_large_table)
        else:
            user_kernel = kernel if backend is None else copy_with_backend(kernel, backend)
            validated_kernel = user_kernel if user_kernel.is_exact else select_simulated_kernel(user_kernel, X)
            yield SearchCandidate(
                FixedKernelFamily(validated_kernel, X, validation, gram_cache),
                is_simulated=validated_kernel.is_exact,
                user_kernel=user_kernel,
            )


class _GramTrial(NamedTuple):
    """The points that share one Gram matrix, and so differ only in C."""

    family: KernelFamily | FixedKernelFamily
    points: list[SearchPoint]
    kernel_and_gram: tuple[Kernel, Grams] | None


def _run_trial(
    validation: CrossValidation, n_jobs: int | str, returns_gram: bool, trial: _GramTrial
) -> tuple[Kernel, Any, list[Floats]] | None:
    """Cross-validate `trial`. Return its kernel, its Gram matrix (if `returns_gram`) and the held-out outputs.

    Return None if the search has raised the input scale beyond what the simulator can compute within its tolerance.
    """
    point = trial.points[0]
    with Workers(n_jobs) as workers:
        try:
            kernel, gram = trial.kernel_and_gram or trial.family.build_kernel_and_gram(
                DEFAULT_DECAY * 2.0**point.decay, 2.0**point.scale
            )
        except ResourceError:
            if point.scale <= 0:
                raise
            return None
        if not trial.kernel_and_gram and not kernel.is_exact and not isinstance(gram, list):
            gram = calibrate(gram).gram
        outputs = validation.predict_held_out(gram, [trial_point.C for trial_point in trial.points], workers)
        return kernel, gram if returns_gram else None, outputs


def _compute_selection_penalty(point: SearchPoint) -> float:
    """Return the standard errors to add to the loss of `point`, for its distance from the default decay and scale.

    This keeps the search from fitting noise. Halving the input scale has the largest penalty, since it takes four times
    the shots on a device.
    """
    return 0.12 * abs(point.decay - _START_DECAYS[0]) + max(0.2 * point.scale, -0.5 * point.scale)


def _iter_neighbours(
    point: SearchPoint, family: KernelFamily | FixedKernelFamily, penalties: PenaltyGrid
) -> Iterator[SearchPoint]:
    """Yield the points one step from `point` in the parameters that `family` and `penalties` allow to vary."""
    if not penalties.is_extensible:
        yield from (point._replace(C=C) for C in penalties.values)
    for decay, scale, C_step in _MOVES:
        if (
            (decay and not family.has_decay)
            or (scale and not family.has_scale)
            or (C_step and not penalties.is_extensible)
        ):
            continue
        grid_index = _C_GRID.index(point.C) + C_step if C_step else 0
        neighbour = SearchPoint(point.candidate_index, point.decay + decay, point.scale + scale, point.C)
        if (
            abs(neighbour.decay) <= _DECAY_LIMIT
            and abs(neighbour.scale) <= _SCALE_LIMIT
            and 0 <= grid_index < len(_C_GRID)
        ):
            yield neighbour._replace(C=_C_GRID[grid_index]) if C_step else neighbour


def search_kernels(
    candidates: Sequence[SearchCandidate],
    penalties: PenaltyGrid,
    validation: CrossValidation,
    beam_width: int,
    n_jobs: int | str,
) -> SearchResult:
    """Return the best point of a beam search over `candidates`, which extends the `beam_width` best points each round.

    On a cluster, the Gram matrices of a round are computed in parallel. Without folds, the first candidate is returned.
    """
    if not validation.folds:
        first_candidate = candidates[0]
        return SearchResult(
            first_candidate.user_kernel or first_candidate.family.build_kernel_and_gram(DEFAULT_DECAY, 1)[0],
            penalties.values[0],
            None,
            None,
        )
    held_out = validation.held_out
    losses: dict[SearchPoint, float] = {}
    results: dict[SearchPoint, SearchResult] = {}
    gram_cache: dict[tuple[int, ...], tuple[Kernel, Grams]] = {}
    is_local = not has_cluster() or not all(candidate.is_simulated for candidate in candidates)
    run_trial = partial(_run_trial, validation, n_jobs, is_local)

    def get_best_points(count: int) -> list[SearchPoint]:
        return sorted(losses, key=losses.__getitem__)[:count]

    def evaluate_points(points: Sequence[SearchPoint]) -> None:
        """Score `points`, and record them in `losses`, `results` and `gram_cache`."""
        points_by_gram = defaultdict(list)
        for point in dict.fromkeys(points):
            points_by_gram[point.gram_key].append(point)
        trials = [
            _GramTrial(
                candidates[key[0]].family, gram_points, gram_cache.get(key) or candidates[key[0]].kernel_and_gram
            )
            for key, gram_points in points_by_gram.items()
        ]
        for trial, trial_result in zip(trials, (map if is_local else map_on_cluster)(run_trial, trials), strict=True):
            if trial_result is None:
                losses.update(dict.fromkeys(trial.points, np.inf))
                continue
            kernel, gram, outputs = trial_result
            candidate = candidates[trial.points[0].candidate_index]
            for point, point_outputs in zip(trial.points, outputs, strict=True):
                loss = held_out.compute_loss(point_outputs)
                penalty = candidate.selection_penalty + _compute_selection_penalty(point)
                losses[point] = loss + penalty * held_out.estimate_standard_error(loss)
                results[point] = SearchResult(
                    candidate.user_kernel or kernel, point.C, candidate.column_scales, point_outputs
                )
            if is_local:
                gram_cache[trial.points[0].gram_key] = kernel, gram
                best_points = get_best_points(max(beam_width, _CACHED_GRAM_COUNT))
                for key in gram_cache.keys() - {point.gram_key for point in best_points}:
                    del gram_cache[key]

    initial_Cs = penalties.values if penalties.is_extensible else penalties.values[:1]
    points = [
        SearchPoint(index, decay, 0, C)
        for index, candidate in enumerate(candidates)
        for decay, C in product(candidate.decays if candidate.family.has_decay else [0], initial_Cs)
    ]
    best_loss = np.inf
    while points:
        evaluate_points(points)
        previous_loss, best_loss = best_loss, losses[get_best_points(1)[0]]
        if previous_loss - best_loss <= _MIN_GAIN / beam_width * held_out.estimate_standard_error(best_loss):
            break
        neighbour_groups = (
            _iter_neighbours(beam_point, candidates[beam_point.candidate_index].family, penalties)
            for beam_point in get_best_points(beam_width)
        )
        points = [point for neighbours in neighbour_groups for point in neighbours if point not in losses]
    return results[get_best_points(1)[0]]


def select_penalty(
    kernel: Kernel, gram: Grams, penalties: PenaltyGrid, validation: CrossValidation, n_jobs: int | str
) -> SearchResult:
    """Return the result of a search over C alone, on the already measured Gram matrix `gram` of `kernel`."""
    family = FixedKernelFamily(kernel, np.empty(0), validation, {})
    return search_kernels(
        [SearchCandidate(family, is_simulated=False, kernel_and_gram=(kernel, gram))], penalties, validation, 1, n_jobs
    )
