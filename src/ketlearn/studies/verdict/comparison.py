"""Score models on the same held-out data, estimate the uncertainty, and decide the outcome."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.stats import t as student

from ketlearn.arrays import Floats, Indices
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.studies.verdict.metrics import METRICS, NRMSE, Metric, Predictions, pool_predictions, select_metric
from ketlearn.studies.verdict.splits import Split

QUANTUM = "quantum"
CONFIDENCE = 0.95
_BLOCK_COUNT = 20
_TIME_BLOCK_COUNT = 8
_MIN_TEST_COUNT = 30
_MIN_LOSS_FRACTION = 0.01
# Fractions of `Comparison.headroom`.
_MIN_WIN_FRACTION = 0.01
_MAX_TIE_MARGIN = 0.25
_MAX_NO_SIGNAL_GAIN = 0.3


class ScoreEstimate(NamedTuple):
    """A score or a score difference, with its 95% margin of error."""

    value: float
    margin: float
    """Half the width of the interval, or infinity if the data cannot estimate it."""


def _compute_jackknife_variance(replicates: Floats) -> float:
    """Return the jackknife variance of leave-one-out `replicates`, or infinity unless there are two, all finite."""
    is_usable = len(replicates) > 1 and np.isfinite(replicates).all()
    return float((len(replicates) - 1) * replicates.var()) if is_usable else np.inf


@dataclass(frozen=True)
class Comparison:
    """Every model's predictions for the same held-out data. Build one with `from_folds` or `from_forecasts`."""

    metric: Metric
    truth: NDArray[Any]
    predictions: Mapping[str, Predictions]
    """Keyed by model name: `QUANTUM`, and each baseline's."""
    trivial_baseline: str
    """The name of the baseline that ignores the features."""
    blocks: Indices
    """Each prediction's block index. Errors in different blocks are independent, given the models."""
    folds: Indices
    """The index of the fold that made each prediction."""
    test_train_ratio: float
    classes: NDArray[Any] | None = None
    controls: Collection[str] = ()
    """Baselines that the quantum model must also beat, but that are never recommended."""

    @classmethod
    def from_folds(
        cls,
        task: str,
        y: NDArray[Any],
        split: Split,
        fold_predictions: Sequence[Mapping[str, Predictions | NDArray[Any]]],
        trivial_baseline: str,
        metric: Metric | None = None,
        controls: Collection[str] = (),
    ) -> Comparison:
        """Pool the predictions of all folds of `split` into a comparison against the targets `y`.

        `fold_predictions` has, for each fold, a mapping from model name to its predictions for the test rows.
        """
        classes, truth = np.unique(y, return_inverse=True) if task == CLASSIFICATION else (None, y.astype(float))
        test_indices = split.test_indices
        # Assign blocks round-robin within each class, so that a rare class is distributed evenly.
        if split.clusters is None:
            order = (
                np.arange(len(test_indices))
                if classes is None
                else np.argsort(pd.factorize(y[test_indices])[0], kind="stable")
            )
            blocks = np.argsort(order)
        else:
            blocks = pd.factorize(split.clusters[test_indices])[0]
        return cls(
            metric or select_metric("auto", task, y),
            truth[test_indices],
            {
                name: pool_predictions([fold[name] for fold in fold_predictions], classes)
                for name in fold_predictions[0]
            },
            trivial_baseline,
            blocks % _BLOCK_COUNT,
            np.repeat(np.arange(len(split.folds)), [len(test) for _, test in split.folds]),
            len(test_indices) / float(np.mean([len(train) for train, _ in split.folds])),
            classes,
            controls,
        )

    @classmethod
    def from_forecasts(
        cls, losses: Mapping[str, Floats], counts: NDArray[Any], trivial_baseline: str, overlap: int, n_train: int
    ) -> Comparison:
        """Build an NRMSE comparison of forecasts, with the forecast origins along axis 0 of each array.

        `losses` holds each model's sums of scaled squared errors, and `counts` the number of values in each sum.
        Origins fewer than `overlap` apart forecast the same values, so they are grouped into a few long time blocks.
        """
        n_origins = len(counts)
        blocks = np.arange(n_origins) * min(_TIME_BLOCK_COUNT, n_origins // max(overlap, 1)) // n_origins
        predictions = {name: Predictions(loss) for name, loss in losses.items()}
        return cls(
            NRMSE, counts, predictions, trivial_baseline, blocks, np.zeros_like(blocks), min(n_origins / n_train, 1)
        )

    @property
    def baselines(self) -> list[str]:
        """The names of all compared models except the quantum model."""
        return [name for name in self.predictions if name != QUANTUM]

    @cached_property
    def values(self) -> dict[str, float]:
        """Each model's score on `metric`."""
        return {name: self.metric(self.truth, predicted) for name, predicted in self.predictions.items()}

    def _compute_leave_one_out_scores(self, group_indices: Indices) -> dict[str, Floats]:
        """Return each model's scores with each distinct value of `group_indices` omitted in turn."""
        masks = [group_indices != group for group in np.unique(group_indices)]
        return {
            name: np.array([self.metric(self.truth[mask], predicted.take_rows(mask)) for mask in masks])
            for name, predicted in self.predictions.items()
        }

    @cached_property
    def _jackknife_replicates(self) -> tuple[dict[str, Floats], dict[str, Floats]]:
        """Two maps from model name to scores: with each block of test rows omitted in turn, and with each fold.

        With a single fold, the second equals the first.
        """
        by_block = self._compute_leave_one_out_scores(self.blocks)
        return by_block, self._compute_leave_one_out_scores(self.folds) if self.folds.any() else by_block

    def _compute_margin(self, name: str, baseline: str | None = None, confidence: float = CONFIDENCE) -> float:
        """Return the margin at `confidence` of the score of model `name`, or of its difference from that of `baseline`.

        The jackknife over blocks estimates the variance due to the test rows. The correction of Nadeau and Bengio
        (2003)
        adds the variance due to the training rows.
        """
        test_variance, training_variance = (
            _compute_jackknife_variance(scores[name] - (scores[baseline] if baseline else 0))
            for scores in self._jackknife_replicates
        )
        if np.isinf(test_variance):
            return np.inf
        training_variance = test_variance if np.isinf(training_variance) else training_variance
        variance = max(test_variance, training_variance) + self.test_train_ratio * training_variance
        # Add the variance of two misclassifications, so that a perfect score has a margin.
        if self.classes is not None:
            counts = np.unique(self.truth, return_counts=True)[1]
            variance += 2 / (len(self.truth) if self.metric.name == "accuracy" else len(counts) * counts.min()) ** 2
        return float(student.ppf((1 + confidence) / 2, len(np.unique(self.blocks)) - 1) * np.sqrt(variance))

    def estimate_score(self, name: str) -> ScoreEstimate:
        """Return the score of model `name`, with its 95% margin of error."""
        return ScoreEstimate(self.values[name], self._compute_margin(name))

    def compute_score_interval(self, name: str) -> tuple[float, float]:
        """Return the 95% interval of the score of model `name`, clipped to the metric's range."""
        value, margin = self.estimate_score(name)
        low, high = sorted([self.metric.worst, self.metric.perfect])
        return max(value - margin, low), min(value + margin, high)

    def estimate_improvement(self, baseline: str, name: str = QUANTUM, confidence: float = CONFIDENCE) -> ScoreEstimate:
        """Return the paired score difference between model `name` and `baseline`, positive if `name` is better."""
        return ScoreEstimate(
            self.metric.sign * (self.values[name] - self.values[baseline]),
            self._compute_margin(name, baseline, confidence),
        )

    def compare_to_baseline(self, baseline: str, name: str = QUANTUM) -> str:
        """Return "better", "worse" or "tie" for model `name` relative to `baseline`, at 95% confidence."""
        value, margin = self.estimate_improvement(baseline, name)
        # Highly correlated models can have a significant but negligible difference, so the margin has a minimum.
        margin = max(margin, _MIN_LOSS_FRACTION * abs(self.metric.perfect - self.values[baseline]))
        return "better" if value > margin else "worse" if value < -margin else "tie"

    def select_best_model(self, names: Sequence[str] | None = None) -> str:
        """Return the best-scoring of `names`, by default the baselines that are not controls. Ties go to the first."""
        names = names or [name for name in self.baselines if name not in self.controls]
        return max(names, key=lambda name: np.nan_to_num(self.metric.sign * self.values[name], nan=-np.inf))

    @property
    def headroom(self) -> float:
        """The distance from the score of the trivial baseline, such as the mean or the majority class, to a perfect
        score.
        """
        return abs(self.metric.perfect - self.values[self.trivial_baseline])

    @cached_property
    def reference_baseline(self) -> str:
        """The name of the baseline that decides `outcome`.

        It is the best-scoring baseline that the quantum model does not beat at 95% confidence, preferring baselines
        that are not in `controls`. If the quantum model beats every baseline, it is the best one that is not a
        control.
        """
        unbeaten = [name for name in self.baselines if self.compare_to_baseline(name) != "better"]
        return self.select_best_model([name for name in unbeaten if name not in self.controls] or unbeaten)

    @property
    def best_nontrivial_model(self) -> str:
        """The name of the best-scoring model other than the trivial baseline."""
        return self.select_best_model([name for name in self.predictions if name != self.trivial_baseline])

    def has_signal(self, name: str = QUANTUM) -> bool:
        """Return whether model `name` beats the trivial baseline, such as the mean or the majority class.

        It must be better at 95% confidence or, if `outcome` is "tie" or "undecided", by any positive amount.
        """
        if self.compare_to_baseline(self.trivial_baseline, name) == "better":
            return True
        return self.outcome in ("tie", "undecided") and self.estimate_improvement(self.trivial_baseline, name).value > 0

    @cached_property
    def outcome(self) -> str:
        """One of "quantum", "classical", "tie", "undecided" (too little data) and "no_signal"."""
        if all(self.compare_to_baseline(self.trivial_baseline, name) != "better" for name in self.predictions):
            gain = self.estimate_improvement(self.trivial_baseline, self.select_best_model(list(self.predictions)))
            is_small = len(self.truth) < _MIN_TEST_COUNT and self.metric is not NRMSE
            is_undecided = is_small or np.isinf(gain.margin) or not gain.value <= _MAX_NO_SIGNAL_GAIN * self.headroom
            return "undecided" if is_undecided else "no_signal"
        relation, improvement = (
            self.compare_to_baseline(self.reference_baseline),
            self.estimate_improvement(self.reference_baseline),
        )
        if relation == "better":
            # The trivial forecast's error can be far larger than the others', so `headroom` is no scale for NRMSE.
            scale = 2 * self.values[self.reference_baseline] if self.metric is NRMSE else self.headroom
            return "quantum" if improvement.value >= _MIN_WIN_FRACTION * scale else "tie"
        if relation == "worse":
            return "classical"
        return "tie" if improvement.margin <= _MAX_TIE_MARGIN * self.headroom else "undecided"

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        """Each model's score on every metric of the task, keyed by model name and then by metric name."""
        metrics = {self.metric.name: self.metric} | {k: m for k, m in METRICS.items() if m.task == self.metric.task}
        return {
            name: {key: metric(self.truth, predicted) for key, metric in metrics.items()}
            for name, predicted in self.predictions.items()
        }

    def to_summary(self) -> dict[str, Any]:
        """Return the outcome, scores and margins as entries of summary.json."""
        return {
            "task": self.metric.task,
            "outcome": self.outcome,
            "metric": self.metric.name,
            "score": self.values[QUANTUM],
            "score_margin": self.estimate_score(QUANTUM).margin,
            "score_interval": list(self.compute_score_interval(QUANTUM)),
            "n_held_out": len(self.truth),
            "best_baseline": self.select_best_model(),
            "baselines": {name: self.values[name] for name in self.baselines},
            "leads": {name: self.estimate_improvement(name)._asdict() for name in self.baselines},
            "scores": self.scores,
        }
