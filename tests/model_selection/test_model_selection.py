"""Folds, row samples, grid searches and thresholds."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import balanced_accuracy_score, f1_score
from sklearn.model_selection import TimeSeriesSplit

from ketlearn.model_selection.folds import make_random_folds, make_time_folds
from ketlearn.model_selection.grid_search import GridSelection, minimize_grid_loss, search_grid
from ketlearn.model_selection.row_sampling import sample_rows, select_strided_rows
from ketlearn.model_selection.thresholds import score_thresholds, select_threshold


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6), st.integers(0, 9)), min_size=1, max_size=40))
def test_folds_respect_groups_and_time(rows):
    y, groups, times = np.array(rows).T
    random = np.random.RandomState(0)
    time_folds = make_time_folds(times, 3, 4)
    assert bool(time_folds) == (times.min() < times.max())
    assert all(times[train].max() < times[test].min() for train, test in time_folds)
    grouped_splits = [
        make_random_folds(len(y), 3, random, groups=groups, test_singletons=False),
        make_random_folds(len(y), 3, random, class_codes=y, groups=groups, test_singletons=False),
        make_time_folds(times, 3, 4, groups),
    ]
    for folds in grouped_splits:
        tested_rows = [row for _, test in folds for row in test]
        assert len(tested_rows) == len(set(tested_rows))
        for train, test in folds:
            assert min(len(train), len(test)) > 0
            assert set(groups[train]).isdisjoint(groups[test])


@pytest.mark.parametrize("test_singletons", [True, False])
def test_folds_are_stratified_and_test_a_singleton_class_on_request(test_singletons):
    y = np.repeat([0, 1, 2], [20, 5, 1])
    folds = make_random_folds(len(y), 5, np.random.RandomState(0), class_codes=y, test_singletons=test_singletons)
    class_counts = np.array([np.bincount(y[test], minlength=3) for _, test in folds])
    assert_array_equal(class_counts[:, :2], [[4, 1]] * 5)
    assert class_counts[:, 2].sum() == test_singletons


def test_groups_that_hold_a_rare_class_go_to_different_folds():
    groups = np.repeat(np.arange(30), 4)
    y = np.isin(np.arange(120), [0, 41, 82]).astype(int)
    folds = make_random_folds(len(y), 3, np.random.RandomState(0), class_codes=y, groups=groups)
    assert [y[test].sum() for _, test in folds] == [1, 1, 1]


def test_time_folds_of_distinct_times_equal_those_of_scikit_learn():
    times = np.arange(60)
    for fold, expected in zip(make_time_folds(times, 5, 6), TimeSeriesSplit(5).split(times), strict=True):
        assert_array_equal(fold[0], expected[0])
        assert_array_equal(fold[1], expected[1])


@given(st.lists(st.sampled_from("aaaaaabbc"), min_size=1, max_size=60), st.integers(1, 70))
def test_sample_is_sorted_and_has_two_rows_of_each_class(labels, max_row_count):
    classes = np.array(labels)
    rows = sample_rows(len(classes), max_row_count, 0, classes=classes)
    required_counts = {label: min(2, labels.count(label)) for label in set(labels)}
    assert (np.diff(rows) > 0).all()
    assert len(rows) == max(min(len(classes), max_row_count), sum(required_counts.values()))
    assert all(np.sum(classes[rows] == label) >= count for label, count in required_counts.items())


@pytest.mark.parametrize(
    ("values", "max_row_count", "distinct", "expected"),
    [
        ([5], 3, False, [0]),
        (range(7), 3, False, [0, 3, 6]),
        ([2, 2, 1, 1, 0], 5, False, [0, 1, 2, 3, 4]),
        ([2, 2, 1, 1, 0], 5, True, [0, 2, 4]),
        ([1] * 100, 2, True, [0]),
        (range(100), 2, True, [0, 60]),
    ],
)
def test_strided_sample_selects_evenly_spaced_rows(values, max_row_count, distinct, expected):
    X = np.array(values, float)[:, None]
    assert_array_equal(select_strided_rows(X, max_row_count, distinct=distinct), expected)


@given(st.integers(-9, 9))
def test_search_extends_to_the_best_index_within_the_grid(best_index):
    def select_best(indices):
        index = min(indices, key=lambda index: abs(index - best_index))
        return GridSelection(index, index)

    assert search_grid(select_best, (0, -1, 1), range(-5, 6)) == np.clip(best_index, -5, 5)


@pytest.mark.parametrize("best_index", range(9))
def test_loss_search_finds_the_minimum_and_evaluates_no_index_twice(best_index):
    evaluated = []

    def compute_loss(index):
        evaluated.append(index)
        return 1 + abs(index - best_index)

    assert minimize_grid_loss(compute_loss, range(3, 6), range(9)) == best_index
    assert len(evaluated) == len(set(evaluated))


@pytest.mark.parametrize(("slope", "expected"), [(0, 4), (0.001, 5)])
def test_loss_search_stops_on_a_plateau(slope, expected):
    assert minimize_grid_loss(lambda index: 1 - slope * index, range(3, 6), range(9)) == expected


@pytest.mark.parametrize(("metric", "reference"), [("f1", f1_score), ("balanced_accuracy", balanced_accuracy_score)])
def test_threshold_scores_equal_those_of_scikit_learn(metric, reference, rng):
    is_positive, weights = rng.random(50) < 0.3, rng.random(50)
    scores = (is_positive + rng.normal(size=50)).round(1)
    thresholds, values = score_thresholds(is_positive, scores, metric, weights)
    expected = [reference(is_positive, scores > threshold, sample_weight=weights) for threshold in thresholds]
    assert_allclose(values, expected)


def test_threshold_of_separable_scores_is_the_middle_of_the_gap():
    assert select_threshold(np.array([False, False, True]), np.array([0.1, 0.2, 0.8]), "f1") == pytest.approx(0.5)
