"""The classical models that a graph kernel must beat. Each is tuned on training graphs alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple, Self

import networkx as nx
import numpy as np
from numpy.typing import NDArray
from sklearn.compose import TransformedTargetRegressor
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.validation import has_fit_parameter

from ketlearn.arrays import Floats, Indices
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.graphs.packing import GraphSet
from ketlearn.kernels import QSVC, QSVR, KernelSearch, PrecomputedKernel
from ketlearn.model_selection.grid_search import GridSelection, search_grid
from ketlearn.studies.graphs import kernels
from ketlearn.studies.verdict import Fold, Metric, Predictions, predict_with_scores

Graphs = Sequence[nx.Graph]
_BANDWIDTH_SEARCH = (0, -1, 1), range(-5, 6)
# The maximum number of Gram matrices of one kernel in memory. The degree kernel has two for each bandwidth, and two
# distance matrices.
MAX_GRAM_COUNT = 2 * len(_BANDWIDTH_SEARCH[1]) + 2


@dataclass(frozen=True)
class GraphTask:
    """Graphs with their targets, and how every model is to be tuned on them."""

    graphs: Graphs
    y: NDArray[Any]
    metric: Metric
    seed: int = 0
    groups: NDArray[Any] | None = None

    @property
    def classes(self) -> NDArray[Any] | None:
        """The sorted labels, or None for regression."""
        return np.unique(self.y) if self.metric.task == CLASSIFICATION else None

    def fit_model(self, model: Any, X: Any, rows: Indices) -> Any:
        """Fit `model` on the inputs `X` and the targets at the indices `rows`, and return the fitted model.

        If the `fit` of `model` has a `groups` parameter, it receives the groups of `rows`.
        """
        if self.groups is not None and has_fit_parameter(getattr(model, "regressor", model), "groups"):
            return model.fit(X, self.y[rows], groups=self.groups[rows])
        return model.fit(X, self.y[rows])

    def make_svm(self, kernel: Any = "rbf") -> Any:
        """Return an unfitted SVM on `kernel` that tunes C for the task's metric."""
        params: dict[str, Any] = {"C": "auto", "scoring": self.metric.name, "random_state": self.seed}
        if self.classes is not None:
            return QSVC(kernel, **params)
        return TransformedTargetRegressor(QSVR(kernel, **params), transformer=StandardScaler())

    def make_exhaustive_svm(self) -> Any:
        """Return an unfitted RBF SVM with an exhaustive search of its hyperparameters."""
        return self.make_svm(KernelSearch(["rbf"], thorough=True))

    def make_forest(self) -> Any:
        """Return an unfitted extra-trees model."""
        if self.classes is None:
            return ExtraTreesRegressor(200, max_features=0.3, random_state=self.seed)
        weights = None if self.metric.name == "accuracy" else "balanced"
        return ExtraTreesClassifier(200, class_weight=weights, random_state=self.seed)

    def make_trivial_model(self) -> Any:
        """Return an unfitted model that predicts the mean or the majority class."""
        return DummyRegressor() if self.classes is None else DummyClassifier()


class FeatureBaseline(NamedTuple):
    """An estimator on a fixed number of features of each graph."""

    label: str
    features: Callable[[Graphs], Floats]
    estimator: Callable[[GraphTask], Any]

    def cross_predict(self, task: GraphTask, folds: Sequence[Fold]) -> list[Predictions]:
        """Fit on the training graphs of each of `folds`, and return the predictions for its test graphs."""
        X = self.features(task.graphs)
        models = (task.fit_model(self.estimator(task), X[train], train) for train, _ in folds)
        return [
            predict_with_scores(model, X[test], task.classes) for model, (_, test) in zip(models, folds, strict=True)
        ]

    def fit(self, task: GraphTask) -> Any:
        """Fit on all graphs of `task`, and return a pipeline that takes graphs."""
        model = task.fit_model(self.estimator(task), self.features(task.graphs), np.arange(len(task.y)))
        return make_pipeline(FunctionTransformer(self.features), model)


@dataclass(frozen=True, eq=False)
class _GramCandidate:
    """A precomputed Gram matrix with its indices in the hyperparameter grid, which `clone` preserves."""

    grid_index: int
    matrix_index: int
    gram: Floats

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Floats:
        return np.array(self.gram, dtype, copy=copy)

    def __sklearn_clone__(self) -> Self:
        return self


def _get_precomputed_kernel(svm: Any) -> Any:
    """Return the kernel that the fitted `svm` selected, unwrapping a `TransformedTargetRegressor`."""
    return getattr(svm, "regressor_", svm).kernel_


class KernelBaseline(NamedTuple):
    """An SVM on the best Gram matrix of a grid. The search begins at the indices `start`, and extends
    within `limits`.
    """

    label: str
    build_grid: Callable[[GraphSet, int], kernels.GramGrid]
    start: Sequence[int]
    limits: range

    def _tune_svm(self, task: GraphTask, grams: kernels.GramGrid, rows: Indices) -> Any:
        """Tune and fit an SVM on the graphs at `rows`, and return the `GridSelection` of the SVM and its grid index.

        `grams` maps a grid index to candidate Gram matrices of all graphs. The search begins at the indices `start`,
        and extends within `limits`.
        """

        def select_gram(grid_indices: Sequence[int]) -> GridSelection[Any]:
            candidates = [
                PrecomputedKernel(_GramCandidate(grid_index, *pair))
                for grid_index in grid_indices
                for pair in enumerate(grams(grid_index))
            ]
            svm = task.fit_model(task.make_svm(candidates), rows[:, None], rows)
            return GridSelection(svm, _get_precomputed_kernel(svm).gram.grid_index)

        return search_grid(select_gram, self.start, self.limits)

    def cross_predict(self, task: GraphTask, folds: Sequence[Fold]) -> list[Predictions]:
        """Tune and fit on the training graphs of each of `folds`, and return the predictions for its test graphs."""
        grams = cache(self.build_grid(GraphSet.pack(task.graphs), len(task.y)))
        return [
            predict_with_scores(self._tune_svm(task, grams, train), test[:, None], task.classes)
            for train, test in folds
        ]

    def fit(self, task: GraphTask) -> Any:
        """Tune and fit the SVM on all graphs of `task`, and return a pipeline that predicts from new graphs.

        For each prediction, the pipeline recomputes the selected Gram matrix over the training graphs and the new
        graphs.
        """
        training_graphs = list(task.graphs)
        grams = cache(self.build_grid(GraphSet.pack(training_graphs), len(training_graphs)))
        svm = self._tune_svm(task, grams, np.arange(len(training_graphs)))
        grid_index, matrix_index = (
            _get_precomputed_kernel(svm).gram.grid_index,
            _get_precomputed_kernel(svm).gram.matrix_index,
        )

        def extend_gram(graphs: Graphs) -> Indices:
            joint = GraphSet.pack([*training_graphs, *graphs])
            _get_precomputed_kernel(svm).gram = self.build_grid(joint, len(training_graphs))(grid_index)[matrix_index]
            return np.arange(len(training_graphs), len(joint))[:, None]

        return make_pipeline(FunctionTransformer(extend_gram), svm)


Baseline = FeatureBaseline | KernelBaseline


def _make_zero_features(graphs: Graphs) -> Floats:
    """Return one column of zeros with a row for each of `graphs`, for a model that ignores its input."""
    return np.zeros((len(graphs), 1))


def make_trivial_baseline(task: GraphTask) -> dict[str, Baseline]:
    """Return a mapping from one name to the baseline that predicts the mean or the majority class of `task`."""
    name, label = ("mean", "training mean") if task.classes is None else ("majority", "majority class")
    return {name: FeatureBaseline(label, _make_zero_features, GraphTask.make_trivial_model)}


_ROUND_SEARCH = (3, 1, 2), range(len(kernels.REFINEMENT_ROUNDS))
BASELINES: dict[str, Baseline] = {
    "size": KernelBaseline("SVM on graph size alone", kernels.build_size_grid, *_BANDWIDTH_SEARCH),
    "degrees": KernelBaseline("degree-histogram SVM", kernels.build_degree_grid, *_BANDWIDTH_SEARCH),
    "random_walk": KernelBaseline(
        "random-walk kernel", kernels.build_walk_grid, (2, 1, 3), range(len(kernels.WALK_DECAYS))
    ),
    "weisfeiler_lehman": KernelBaseline("Weisfeiler-Lehman kernel", kernels.build_subtree_grid, *_ROUND_SEARCH),
}
# These run only when the quantum model has beaten the others.
EXTENDED_BASELINES: dict[str, Baseline] = {
    "optimal_assignment": KernelBaseline(
        "optimal assignment kernel", kernels.build_assignment_grid, (1, 0, 2), _ROUND_SEARCH[1]
    ),
    "structure_svm": FeatureBaseline(
        "SVM on graph statistics", kernels.compute_structure_features, GraphTask.make_exhaustive_svm
    ),
    "structure_forest": FeatureBaseline(
        "forest on graph statistics", kernels.compute_structure_features, GraphTask.make_forest
    ),
}
