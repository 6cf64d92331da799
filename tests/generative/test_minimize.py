import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import norm, rankdata
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF

import ketlearn
from ketlearn.generative import Optimizer, minimize
from ketlearn.generative.bitstring_space import BitstringSpace
from ketlearn.generative.solve import METHODS
from ketlearn.generative.surrogate import select_by_lower_confidence_bound

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEADER = "# ketlearn evaluations, version 1\nbits,cost\n"
PRICES = np.random.default_rng(0).normal(size=60)


class RecordingCost:
    """A linear cost that records its calls, and can fail at one."""

    def __init__(self, fail_at=None, error=None):
        self.calls, self.fail_at, self.error = [], fail_at, error

    def __call__(self, bits):
        if len(self.calls) == self.fail_at:
            raise self.error
        self.calls.append(tuple(bits))
        return bits @ PRICES[: len(bits)]


@given(method=st.sampled_from(METHODS), n=st.integers(1, 6), ones=st.none() | st.integers(0, 6))
def test_a_small_space_is_exhausted_with_no_repeat(method, n, ones):
    ones, cost = ones if ones is None else min(ones, n), RecordingCost()
    result = minimize(cost, n, ones, budget=5000, random_state=0, method=method, batch_size=10)
    assert sorted(cost.calls) == sorted(map(tuple, BitstringSpace(n, ones)))
    assert result.fun == pytest.approx(
        PRICES[:n].clip(max=0).sum() if ones is None else np.sort(PRICES[:n])[:ones].sum()
    )


@pytest.mark.parametrize("method", METHODS)
def test_search_respects_budget_seed_and_cardinality(method):
    cost = RecordingCost()
    result = minimize(cost, 30, 14, 37, 0, method=method)
    assert result.nfev == 37
    assert len(cost.calls) == len(set(cost.calls)) == len(result.costs) <= 37
    assert {sum(bits) for bits in cost.calls} == {14}
    assert result.fun == result.x @ PRICES[:30] == result.costs.min()
    assert (minimize(RecordingCost(), 30, 14, 37, 0, method=method).strings == result.strings).all()


@pytest.mark.parametrize("method", ["generative", "annealing"])
def test_sixty_free_bits_are_solved(method):
    assert minimize(RecordingCost(), 60, random_state=0, method=method).fun == pytest.approx(
        PRICES.clip(max=0).sum(), abs=0.02
    )


@pytest.mark.parametrize("method", ["generative", "annealing", "bayesian", "bayesian_global"])
def test_methods_beat_random_search(method):
    method_cost, random_cost = (
        minimize(RecordingCost(), 30, 8, 100, 0, method=name).fun for name in (method, "random")
    )
    assert method_cost < random_cost


def test_the_scale_of_the_cost_does_not_matter():
    unscaled, scaled = (minimize(lambda bits, k=k: k * (bits @ PRICES), 60, 5, 100, 0) for k in (1, 2.0**-70))
    assert (unscaled.strings == scaled.strings).all()


def test_every_parameter_changes_the_search():
    variants = [{}, {"bond_dimension": 2}, {"bond_dimension": 16}, {"batch_size": 15}, {"screen": False}]
    assert len({minimize(RecordingCost(), 30, None, 60, 0, **kwargs).strings.tobytes() for kwargs in variants}) == 5


def test_screening_saves_evaluations():
    screened, unscreened = (minimize(RecordingCost(), 60, 10, 150, 0, screen=screen).fun for screen in (True, False))
    assert screened < unscreened


def test_screening_agrees_with_scikit_learn(rng):
    optimizer, (evaluated, candidates) = Optimizer(40), BitstringSpace(40).draw_strings(120, rng).reshape(2, 60, 40)
    costs = (evaluated @ PRICES[:40]).round()
    optimizer.tell(evaluated, costs)
    kernel = RBF(math.sqrt(2 * pdist(evaluated, "cityblock").mean() * 59 / 60))
    scores = norm.ppf(rankdata(costs) / 61)
    process = GaussianProcessRegressor(kernel, alpha=0.01, optimizer=None).fit(evaluated, scores)
    means, stds = process.predict(candidates, return_std=True)
    expected = np.argsort(means - 2 * math.sqrt(scores @ process.alpha_ / 60) * stds)[:20]
    assert (select_by_lower_confidence_bound(optimizer.evaluations, candidates, 20) == candidates[expected]).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [math.inf, 1.0])
def test_flat_and_infeasible_costs_spend_the_budget(method, value):
    result = minimize(lambda bits: value, 12, budget=25, random_state=0, method=method)
    assert (result.fun, result.nfev) == (value, 25)


def test_a_cost_may_overwrite_its_argument():
    assert minimize(lambda bits: bits.fill(1) or 0.0, 12, 3, 30).strings.sum() == 90


def test_warm_start_improves_without_reevaluating():
    seed, cost = minimize(RecordingCost(), 60, 20, 100, 0, method="annealing"), RecordingCost()
    boosted = minimize(cost, 60, 20, 200, 0, initial=(seed.strings, seed.costs))
    assert boosted.fun < seed.fun
    assert (boosted.nfev, len(boosted.costs)) == (200, 300)
    assert not set(cost.calls) & set(map(tuple, seed.strings))


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_failure_keeps_the_evaluations(error, tmp_path):
    first, second = RecordingCost(23, error()), RecordingCost()
    with pytest.raises(error) as caught:
        minimize(first, 20, 5, 50, 0)
    ketlearn.save(caught.value.partial_result, tmp_path / "search.ketlearn")
    result = minimize(second, 20, 5, 27, 0, initial=ketlearn.load(tmp_path / "search.ketlearn"))
    assert list(map(tuple, result.strings)) == first.calls + second.calls
    assert len(set(first.calls + second.calls)) == 50


def test_journal_resumes_after_truncated_line(tmp_path):
    path, first, second = tmp_path / "journal.csv", RecordingCost(23, SystemExit()), RecordingCost()
    with pytest.raises(SystemExit):
        minimize(first, 20, 5, 50, 0, journal=path)
    path.write_bytes(path.read_bytes()[:-5])
    result = minimize(second, 20, 5, 50, 0, journal=path)
    assert (result.nfev, len(result.costs)) == (28, 50)
    assert not set(first.calls[:22]) & set(second.calls)
    resumed = minimize(RecordingCost(0, AssertionError()), 20, 5, 50, journal=path)
    assert (resumed.costs == result.costs).all()


def test_a_journal_of_version_1_always_opens(tmp_path):
    path = shutil.copy(FIXTURES / "evaluations-v1.csv", tmp_path)
    result = minimize(lambda bits: 7.0, 4, 2, budget=5, journal=path)
    assert result.strings[:4].tolist() == [[0, 0, 1, 1], [1, 1, 0, 0], [0, 1, 0, 1], [1, 0, 0, 1]]
    assert (result.costs.tolist(), result.nfev) == ([math.inf, -2.5e-07, 0.1 + 0.2, 1e22, 7.0], 1)
    assert (minimize(RecordingCost(), 4, 2, budget=5, journal=path).costs == result.costs).all()


def test_journal_truncated_at_any_byte_keeps_complete_lines(tmp_path):
    path, content = tmp_path / "journal.csv", (FIXTURES / "evaluations-v1.csv").read_bytes()
    for end in range(len(content) + 1):
        path.write_bytes(content[:end])
        result = minimize(lambda bits: 7.0, 4, 2, budget=4, method="random", journal=path)
        assert result.nfev == 4 - max(0, content[:end].count(b"\n") - 2)
        assert path.read_text().startswith(HEADER)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("my thesis", "not a journal"),
        ("bits,cost\n010,1.0\n", "not a journal"),
        (HEADER.replace("1", "2"), "version 2.*Upgrade"),
        (HEADER + "0100,1.0\n01", "Line 3 .* another problem"),
        (HEADER + "010,1.0\n011,1.0\n", "Line 4 .* 2 ones"),
        (HEADER + "010,nan\n", "Line 3 .* not bits and a cost"),
    ],
)
def test_invalid_journal_raises_and_is_not_modified(content, message, tmp_path):
    (tmp_path / "file").write_text(content)
    with pytest.raises(ValueError, match=message):
        minimize(RecordingCost(), 3, 1, journal=tmp_path / "file")
    assert (tmp_path / "file").read_text() == content


def test_a_deadline_stops_the_search():
    assert minimize(RecordingCost(), 60, budget=10**9, max_seconds=0.01, random_state=0).nfev < 10**6


@pytest.mark.parametrize("value", [math.nan, None, "1", [1, 2], 1j])
def test_non_numeric_cost_raises_value_error(value):
    with pytest.raises(ValueError, match="one real number"):
        minimize(lambda bits: value, 5)


def test_ask_never_repeats_while_costs_are_pending():
    optimizer = Optimizer(6, 3, random_state=0)
    first, second = optimizer.ask(8), optimizer.ask(8)
    optimizer.tell(second, range(8))
    rest = optimizer.ask(8)
    assert len({tuple(bits) for bits in [*first, *second, *rest]}) == 20 == 16 + len(rest)
    assert optimizer.ask().shape == (0, 6)
    optimizer.tell(second[5], -1)
    assert (optimizer.evaluations.find_best(1)[0] == second[5]).all()


def test_invalid_tell_records_nothing():
    optimizer = Optimizer(3, 1)
    for strings, costs in ([[1, 0, 0], [1, 1, 0]], [1, 2]), ([[1, 0, 0]], [1, 2]), (np.eye(3), [1, 2, math.nan]):
        with pytest.raises(ValueError, match=r"ones|cost"):
            optimizer.tell(strings, costs)
    assert optimizer.result().nfev == 0
