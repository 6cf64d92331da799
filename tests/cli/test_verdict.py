"""The statistical comparison, on predictions of known accuracy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from ketlearn.backends import Cost
from ketlearn.studies.hardware.description import SIMULATED, CurvePoint, Recommendation, make_tie_tolerance
from ketlearn.studies.number_formatting import format_count, format_duration, format_number
from ketlearn.studies.verdict import METRICS, QUANTUM, Comparison, Predictions, Verdict, make_split, predict_with_scores

LABELS = {QUANTUM: "quantum model", "linear": "linear model", "majority": "majority class"}


def make_comparison(n_rows, quantum_accuracy, linear_accuracy, seed=0, groups=None):
    """Compare two models that are correct with the given probabilities, independently for each row or each group."""
    random = np.random.default_rng(seed)
    y, units = np.arange(n_rows) % 2, np.arange(n_rows) if groups is None else groups
    split = make_split(y, "classification", seed, groups=groups)
    predictions = {
        name: np.where(random.random(n_rows)[units] < accuracy, y, 1 - y)
        for name, accuracy in {QUANTUM: quantum_accuracy, "linear": linear_accuracy}.items()
    } | {"majority": 0 * y}
    folds = [{name: values[test] for name, values in predictions.items()} for _, test in split.folds]
    return Comparison.from_folds("classification", y, split, folds, "majority")


@pytest.mark.parametrize(
    ("n_rows", "quantum", "linear", "expected_outcome", "expected_headline"),
    [
        (600, 0.95, 0.7, "quantum", "worth pursuing"),
        (600, 0.7, 0.95, "classical", "Use a classical model"),
        (600, 0.9, 0.9, "tie", "Stay classical"),
        (16, 0.9, 0.8, "undecided", "Collect more data"),
        (600, 0.5, 0.5, "no_signal", "Do not rely"),
    ],
)
def test_outcome_and_headline_follow_model_accuracies(n_rows, quantum, linear, expected_outcome, expected_headline):
    summary = Verdict(make_comparison(n_rows, quantum, linear), LABELS).to_summary()
    assert summary["outcome"] == expected_outcome
    assert expected_headline in summary["headline"]
    assert {"accuracy", "balanced_accuracy", "roc_auc"} <= summary["scores"]["linear"].keys()


def test_no_signal_headline_names_the_model_whose_score_it_quotes():
    comparison = make_comparison(600, 0.47, 0.52)
    headline = Verdict(comparison, LABELS).headline
    assert comparison.outcome == "no_signal"
    assert "the linear model" in headline
    assert f"{comparison.values['linear']:.1%} against 50.0%" in headline


def test_undecided_verdict_declares_no_winner():
    comparisons = [make_comparison(28, 0.7, 0.2, seed) for seed in range(10)]
    undecided = [item for item in comparisons if item.outcome == "undecided"]
    assert any(item.compare_to_baseline("linear") == "better" for item in undecided)
    for comparison in undecided:
        evidence = Verdict(comparison, LABELS).describe_evidence(
            Verdict(comparison, LABELS).describe_difference("linear")
        )
        assert "It beats" not in evidence
        assert "too little data to tell whether" in evidence


@pytest.mark.parametrize(
    ("quantum", "linear", "expected"), [(0.9, 0.9, True), (0.7, 0.95, True), (0.5, 0.95, False), (0.5, 0.5, False)]
)
def test_quantum_model_has_signal_only_above_the_trivial_baseline(quantum, linear, expected):
    assert make_comparison(600, quantum, linear).has_signal() is expected


@pytest.mark.parametrize(("exact_has_signal", "cheap_has_signal"), [(True, True), (True, False), (False, True)])
def test_model_without_signal_is_not_quoted(exact_has_signal, cheap_has_signal):
    point = CurvePoint(64, Cost(), 0.5)
    recommendation = Recommendation("QSVR()", point, "R2", str, 0.9, False, [point], has_signal=cheap_has_signal)
    part = SIMULATED.describe_costs({"training": Cost()}, None, "", recommendation, has_signal=exact_has_signal)
    is_quoted = exact_has_signal and cheap_has_signal
    assert ("device time" in part.sentence) == is_quoted
    assert (part.summary["hardware"]["recommended"] is not None) == is_quoted


def test_reported_hardware_tie_is_bounded_on_few_rows():
    tolerance = make_tie_tolerance(METRICS["r2"], 120, 1.0)
    assert not tolerance.is_tie(1 - 0.586, 1 - 0.643)
    assert tolerance.is_tie(1 - 0.63, 1 - 0.643)


def test_intervals_cover_true_accuracy_and_equal_models_do_not_win():
    trials = [make_comparison(200, 0.8, 0.8, seed) for seed in range(60)]
    assert (
        np.mean([low < 0.8 < high for low, high in (trial.compute_score_interval(QUANTUM) for trial in trials)]) >= 0.95
    )
    assert not any(trial.outcome == "quantum" for trial in trials)


def test_perfect_score_has_nonzero_margin_within_metric_range():
    low, high = make_comparison(40, 1, 1).compute_score_interval(QUANTUM)
    assert 0.8 < low < 0.97
    assert high == 1


def test_significant_but_negligible_difference_is_a_tie():
    noise = np.random.default_rng(0).exponential(size=(400, 1))
    losses = {QUANTUM: 1.001 * noise, "linear": noise, "last_value": 9 * noise}
    assert Comparison.from_forecasts(losses, np.ones((400, 1)), "last_value", 1, 900).outcome == "tie"


def test_grouped_rows_widen_the_margin():
    grouped = make_comparison(600, 0.8, 0.8, groups=np.arange(600) // 30)
    assert grouped.estimate_score(QUANTUM).margin > 3 * make_comparison(600, 0.8, 0.8).estimate_score(QUANTUM).margin


def test_forecast_outcome_needs_several_independent_time_blocks():
    def compute_outcome(n_origins):
        noise = np.random.default_rng(0).exponential(size=(2, n_origins, 12))
        losses = {QUANTUM: 0.01 * noise[0], "last_value": noise[1]}
        return Comparison.from_forecasts(losses, np.ones((n_origins, 12)), "last_value", 12, 300).outcome

    assert (compute_outcome(20), compute_outcome(100)) == ("undecided", "quantum")


@pytest.mark.parametrize("n_classes", [2, 4])
def test_metrics_agree_with_scikit_learn(n_classes):
    random = np.random.default_rng(0)
    truth = np.minimum(random.geometric(0.7, 300) - 1, n_classes - 1)
    scores = random.dirichlet(np.ones(n_classes), 300)
    predicted = Predictions(scores.argmax(axis=1), scores)
    expected = {
        "accuracy": metrics.accuracy_score(truth, predicted.values),
        "balanced_accuracy": metrics.balanced_accuracy_score(truth, predicted.values),
        "roc_auc": metrics.roc_auc_score(truth, scores if n_classes > 2 else scores[:, 1], multi_class="ovr"),
        "f1": metrics.f1_score(truth, predicted.values, average="macro" if n_classes > 2 else "binary"),
    }
    assert {name: METRICS[name](truth, predicted) for name in expected} == pytest.approx(expected)


def test_multiclass_roc_auc_ranks_normalised_scores():
    X = np.linspace(-3, 3, 90)[:, None]
    y = np.digitize(X[:, 0], [-1, 1])
    predicted = predict_with_scores(LogisticRegression(alpha=0.01).fit(X, y), X, np.arange(3))
    assert METRICS["roc_auc"](y, predicted) > 0.99


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 1000), st.booleans(), st.booleans())
def test_splits_separate_groups_and_train_on_earlier_times(seed, by_group, by_time):
    y, groups, times = np.random.default_rng(seed).integers(0, [[2], [15], [40]], (3, 90))
    split = make_split(y, "classification", seed, groups=groups if by_group else None, times=times if by_time else None)
    assert len(set(split.test_indices)) == len(split.test_indices)
    for train, test in split.folds:
        assert not set(train) & set(test)
        assert not by_group or not set(groups[train]) & set(groups[test])
        assert not by_time or times[train].max() < times[test].min()


def test_counts_numbers_and_durations_format_as_expected():
    assert format_count(1, "column") == "1 column"
    assert format_count(1200, "class") == "1,200 classes"
    assert format_count(2, "category") == "2 categories"
    assert [format_number(value) for value in (103_624, 0.01234, 9.96, 0)] == ["100,000", "0.012", "10", "0"]
    assert [format_duration(seconds) for seconds in (1.01, 151, 4.7e6)] == ["1 second", "2.5 minutes", "54 days"]
