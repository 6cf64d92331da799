import json
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize

from ketlearn.datasets import Market, read_frontier, read_market
from ketlearn.generative import Portfolio, minimize
from ketlearn.generative.solve import BASELINES
from ketlearn.studies.portfolio import PortfolioConstraints, compute_risk_lower_bound, run_portfolio_study
from ketlearn.studies.reproductions import ReproductionRequest, reproduce_study
from ketlearn.studies.reproductions.generative_optimization import build_standard_problem, make_factor_market


@pytest.fixture(scope="module")
def twenty_assets():
    i = np.arange(1, 21)
    factors = 0.1 * (1 + np.sin(i[:, None] * np.arange(1, 4) ** 2))
    covariance = factors @ factors.T + 0.01 * np.diag(1 + i % 3)
    return Portfolio(0.05 + 0.04 * np.cos(i**2), covariance, 10, 0.06, bounds=None, exact_return=True)


@pytest.mark.parametrize("screen", [True, False])
def test_known_optimum_is_found_in_nine_runs_of_ten(twenty_assets, screen):
    runs = [
        minimize(twenty_assets, 20, 10, budget=300 if screen else 1000, random_state=seed, screen=screen)
        for seed in range(10)
    ]
    optimal_runs = [run for run in runs if run.fun == pytest.approx(0.07596136, abs=1e-8)]
    assert len(optimal_runs) >= 9
    assert (optimal_runs[0].x.nonzero()[0] + 1).tolist() == [3, 4, 6, 8, 9, 11, 12, 17, 18, 19]


def test_unbounded_risk_has_a_closed_form(twenty_assets, rng):
    selected = rng.permutation(20) < 10
    rows, constraint_values = np.vstack([np.ones(10), twenty_assets.returns[selected]]), np.array([1, 0.06])
    variance = constraint_values @ np.linalg.solve(
        rows @ np.linalg.solve(twenty_assets.covariance[selected][:, selected], rows.T), constraint_values
    )
    assert twenty_assets(selected) == pytest.approx(variance**0.5, rel=1e-9)


@given(seed=st.integers(0, 999), periods=st.sampled_from([3, 6, 50]), scale=st.sampled_from([1e-5, 1.0]))
def test_bounded_risk_agrees_with_scipy_even_if_singular(seed, periods, scale):
    history = np.random.default_rng(seed).normal(size=(periods, 8))
    history[:, 0] *= seed % 2  # Cash.
    returns, covariance = history.mean(axis=0), np.cov(history.T)
    target = np.quantile(returns, 0.6)
    problem = Portfolio(scale * returns, scale**2 * covariance, 8, scale * target, (0.02, 0.4))
    kwargs = {"bounds": [(0.02, 0.4)] * 8, "method": "SLSQP", "tol": 1e-14}
    constraints = [optimize.LinearConstraint(np.ones(8), 1, 1), optimize.LinearConstraint(returns, target)]
    expected = optimize.minimize(lambda w: w @ covariance @ w, np.full(8, 1 / 8), constraints=constraints, **kwargs)
    weights = problem.weights(np.ones(8))
    assert (problem(np.ones(8)) / scale) ** 2 == pytest.approx(expected.fun, abs=1e-7)
    assert weights.sum() == pytest.approx(1)
    assert weights @ returns > target - 1e-7


@pytest.mark.parametrize("bounds", [(0.01, 1), (0.1, 0.1), (0, 0.1)])
def test_singular_covariance_is_not_reported_as_infeasible(bounds, rng):
    history = rng.normal(size=(8, 60)) + rng.normal(size=(8, 1))
    problem = Portfolio(history.mean(axis=0), np.cov(history.T), 10, history.mean(), bounds)
    for selected in (rng.permutation(60) < 10 for _ in range(200)):
        assert (problem(selected) < problem.ceiling) == (problem.reach(problem.returns[selected])[1] > history.mean())


def test_infeasible_selection_cost_grows_with_shortfall():
    problem = Portfolio([0.1, 0.2, 0.3, 0.5], np.eye(4), 2, 0.4)
    assert problem([1, 0, 0, 1]) < problem.ceiling < problem([1, 0, 1, 0]) < problem([1, 1, 0, 0])
    with pytest.raises(ValueError, match=r"cannot return 0\.4"):
        problem.weights([1, 1, 0, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cardinality": 3}, "out of 2"),
        ({"bounds": (0.6, 1)}, "cannot sum to 1"),
        ({"target_return": 5}, "run from 0.1 to 0.2"),
        ({"covariance": [[1, 2], [2, 1]]}, "negative eigenvalue"),
        ({"covariance": np.eye(3)}, "do not match"),
    ],
)
def test_infeasible_problem_raises_descriptive_error(changes, message):
    with pytest.raises(ValueError, match=message):
        Portfolio(**{"returns": [0.1, 0.2], "covariance": np.eye(2), "cardinality": 2, **changes})


@pytest.mark.parametrize("number", [1, 2, 4, 5])
def test_published_frontier_is_matched_and_never_exceeded(number, data_directory):
    market = read_market(data_directory / f"portfolio/port{number}.txt")
    returns, risks = read_frontier(data_directory / f"portfolio/portef{number}.txt")
    for point in 100, 1000, 1900:
        assert compute_risk_lower_bound(market, returns[point], (0, 1)) == pytest.approx(risks[point], rel=1e-5)
    problem = build_standard_problem(market)
    result = minimize(problem, problem.n_assets, 10, 200, 0)
    assert np.interp(problem.target_return, returns, risks) < result.fun < problem.ceiling


def test_command_finds_the_best_holdings(command, prices, tmp_path):
    prices.to_csv(tmp_path / "prices.csv")
    outcome = command("portfolio", tmp_path / "prices.csv", "--max-weight", 0.5, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    problem = Portfolio(prices.pct_change().mean(), prices.pct_change().cov(), 3, bounds=(0.01, 0.5))
    best = min(problem(np.isin(range(7), selected)) for selected in combinations(range(7), 3))
    assert json.loads((tmp_path / "summary.json").read_text())["risk"] == pytest.approx(best)
    assert pd.read_csv(tmp_path / "holdings.csv")["weight"].sum() == pytest.approx(1)
    frontier = pd.read_csv(tmp_path / "frontier.csv")
    assert frontier["risk"].is_monotonic_increasing
    assert (frontier["risk"] >= frontier["risk with any number of assets"] - 1e-12).all()
    assert not frontier["assets"].str.startswith("=").any()

    held_out, changes = json.loads((tmp_path / "summary.json").read_text())["held_out"], prices.pct_change()[1:]
    earlier = Portfolio(changes[:-7].mean(), changes[:-7].cov(), 3, bounds=(0.01, 0.5))
    weights = earlier.weights(min((np.isin(range(7), selected) for selected in combinations(range(7), 3)), key=earlier))
    for name, returns in ("portfolio", changes[-7:] @ weights), ("equal_weights", changes[-7:].mean(axis=1)):
        expected = {"risk": returns.std() * 365.25**0.5, "return": (1 + returns).prod() ** (365.25 / 7) - 1}
        assert held_out[name] == pytest.approx(expected, rel=1e-5)


def test_held_out_period_detects_end_of_low_volatility(rng):
    history = rng.normal(0, 0.02, (300, 4))
    history[:240, 0] *= 0.1
    history[240:, 0] += 0.02
    market = Market.from_history(list("ABCD"), history)
    findings = run_portfolio_study(market, "prices", PortfolioConstraints(1, None, (0, 1)), budget=4)
    assert findings.headline.startswith("Equal weights were safer")
    assert (findings.summary["held_out"]["holdings"], findings.summary["held_out"]["annualised"]) == ({"A": 1}, False)
    greedy = run_portfolio_study(market, "prices", PortfolioConstraints(1, 0.003, (0, 1)), budget=4)
    assert "could not reach the target" in greedy.verdict[0]


@pytest.mark.parametrize(("history", "reason"), [(None, "no history"), (np.zeros((14, 4)), "too little history")])
def test_holdings_without_history_are_reported_untested(history, reason):
    findings = run_portfolio_study(
        make_factor_market(4, 0)._replace(history=history), "port", PortfolioConstraints(2, None, (0, 1)), 4
    )
    assert reason in findings.headline
    assert findings.summary["held_out"] is None


def test_command_rejects_unattainable_target_return(command, prices, tmp_path):
    prices.to_csv(tmp_path / "prices.csv")
    outcome = command("portfolio", tmp_path / "prices.csv", "--target-return", 8, "--out", tmp_path / "out")
    assert (outcome.code, "can reach" in outcome.err, (tmp_path / "out").exists()) == (1, True, False)


def test_reproduction_compares_every_baseline():
    summary = reproduce_study("generative-optimization", ReproductionRequest(quick=True)).summary
    assert set(summary["baselines"]) == {"unscreened", *BASELINES}
    assert summary["score"] < summary["baselines"]["uniform"]
    assert len(summary["enhancement"]) == 7


def test_short_history_gives_a_covariance_nearer_the_truth_with_no_riskless_portfolio(rng):
    loadings = rng.normal(0.02, 0.005, 40)
    true_covariance = np.outer(loadings, loadings) + 0.03**2 * np.eye(40)
    history = rng.multivariate_normal(np.zeros(40), true_covariance, 15)
    covariance, sample_covariance = (
        Market.from_history(list(map(str, range(40))), history).covariance,
        np.cov(history.T),
    )
    np.testing.assert_allclose(covariance.diagonal(), sample_covariance.diagonal())
    assert np.linalg.norm(covariance - true_covariance) < np.linalg.norm(sample_covariance - true_covariance)
    assert np.linalg.eigvalsh(covariance).min() > 0.1 * 0.03**2


@pytest.mark.parametrize("varying_count", [0, 1, 2, 3])
def test_short_history_with_constant_prices_gives_a_valid_covariance(varying_count, rng):
    history = rng.normal(size=(3, 4)) * (np.arange(4) < varying_count)
    covariance = Market.from_history(list("ABCD"), history).covariance
    assert np.linalg.eigvalsh(covariance).min() > -1e-12
    assert not covariance[varying_count:].any()
