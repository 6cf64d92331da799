"""Choose a portfolio of a fixed number of assets, test the choice on the last prices, and trace its frontier."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ketlearn.arrays import Integers
from ketlearn.datasets.io.markets import Market
from ketlearn.generative import Portfolio, Result, minimize
from ketlearn.plotting.portfolios import plot_frontier
from ketlearn.plotting.searches import plot_progress
from ketlearn.studies.findings import Findings, Progress, Section, hide_progress
from ketlearn.studies.portfolio.holdout import HoldoutTest, count_held_out_returns, describe_missing_holdout

LABELS = {
    "generative": "tensor-network generator",
    "unscreened": "generator without screening",
    "annealing": "simulated annealing",
    "bayesian": "Bayesian search with local candidates",
    "bayesian_global": "Bayesian search with random candidates",
    "random": "random search at fixed cardinality",
    "uniform": "uniform random search",
}
GENERATORS = ("generative", "unscreened")
_METHODS = ("generative", "annealing", "bayesian", "random")
_FRONTIER_POINT_COUNT = 9
# Each point starts from the portfolios found for the others, and so needs fewer evaluations.
_FRONTIER_BUDGET_DIVISOR = 4
# Risks that differ by less than this fraction are a tie.
TIE_TOLERANCE = 1e-6


class PortfolioConstraints(NamedTuple):
    """The number of assets to hold, the minimum mean return (or None), and the bounds on each weight."""

    cardinality: int
    target_return: float | None
    bounds: tuple[float, float]

    def build_problem(self, market: Market) -> Portfolio:
        """Return the risk-minimization problem of `market` under these constraints."""
        return Portfolio(market.returns, market.covariance, *self)


def search_portfolio(problem: Portfolio, method: str, budget: int, seed: int, **kwargs: Any) -> Result:
    """Minimize the risk of `problem` in `budget` evaluations, by the `method` that is a key of `LABELS`."""
    kwargs |= {"screen": False} if method == "unscreened" else {"method": method}
    return minimize(problem, problem.n_assets, problem.cardinality, budget, seed, **kwargs)


def _search_from(problem: Portfolio, starts: list[Integers], method: str, budget: int, seed: int) -> Result:
    """Run `search_portfolio` with the asset selections `starts`, each a bit vector, as its initial evaluations."""
    return search_portfolio(problem, method, budget, seed, initial=(starts, [problem(bits) for bits in starts]))


def _select_highest_returns(market: Market, cardinality: int) -> Integers:
    """Return the bit vector that selects the `cardinality` assets of highest mean return.

    If any selection reaches a target return, this one does.
    """
    return (np.argsort(np.argsort(-market.returns)) < cardinality).astype(np.int64)


def compute_risk_lower_bound(market: Market, target_return: float | None, bounds: tuple[float, float]) -> float:
    """Return a lower bound on the risk of any portfolio of `market` that reaches `target_return`.

    The bound is the minimum risk without the limit on the asset count, with the lower of the weight `bounds`
    relaxed to at most 0.
    """
    n_assets = len(market.names)
    return PortfolioConstraints(n_assets, target_return, (min(bounds[0], 0.0), bounds[1])).build_problem(market)(
        np.ones(n_assets)
    )


def _trace_frontier(
    market: Market,
    constraints: PortfolioConstraints,
    best_selection: Integers,
    budget: int,
    seed: int,
    progress: Progress,
) -> pd.DataFrame:
    """Return a table of the minimum risk found, its lower bound and its assets, for a range of target returns.

    The bit vector `best_selection` is among the starting points of each search.
    """
    unconstrained = constraints._replace(target_return=None).build_problem(market)
    starts = [_select_highest_returns(market, constraints.cardinality), best_selection]
    budget = max(budget // _FRONTIER_BUDGET_DIVISOR, 1)
    starts.append(_search_from(unconstrained, starts, "generative", budget, seed).x)
    lowest, highest = unconstrained.weights(starts[-1]) @ market.returns, unconstrained.reach(market.returns)[1]
    rows = []
    # In descending order, each portfolio meets every later target, so the risks cannot increase.
    targets = np.unique(lowest + np.linspace(0, 1 - TIE_TOLERANCE, _FRONTIER_POINT_COUNT) * (highest - lowest))[::-1]
    for target in progress(targets.tolist(), "Tracing the frontier"):
        problem = constraints._replace(target_return=target).build_problem(market)
        result = _search_from(problem, starts, "generative", budget, seed)
        starts.append(result.x)
        asset_names = "; ".join(market.names[asset] for asset in np.flatnonzero(result.x))
        rows.append((target, result.fun, compute_risk_lower_bound(market, target, constraints.bounds), asset_names))
    return pd.DataFrame(rows[::-1], columns=["return", "risk", "risk with any number of assets", "assets"])


def _describe_searches(results: dict[str, Result], best_method: str, budget: int) -> str:
    """Return a paragraph that compares the generator with the best classical search in `results`."""
    generative_risk = results["generative"].fun
    best_baseline = min((name for name in results if name != "generative"), key=lambda name: results[name].fun)
    gap = generative_risk / results[best_baseline].fun - 1 if results[best_baseline].fun else 0.0
    outcome = (
        "tied with" if abs(gap) <= TIE_TOLERANCE else f"found {abs(gap):.2%} {'more' if gap > 0 else 'less'} risk than"
    )
    source = "" if best_method == "generative" else f" The holdings are those of {LABELS[best_method]}."
    return (
        f"In up to {budget:,} evaluations each, the {LABELS['generative']} {outcome} {LABELS[best_baseline]}, the best "
        f"classical search.{source} The generator is quantum-inspired: it runs on an ordinary computer, and a "
        "classical Gaussian process screens its proposals."
    )


def _run_searches(
    market: Market, constraints: PortfolioConstraints, budget: int, seed: int, methods: Iterable[str]
) -> tuple[dict[str, Result], str]:
    """Search with each of `methods`. Return the results by method, and the first method that found the minimum risk."""
    problem, starts = constraints.build_problem(market), [_select_highest_returns(market, constraints.cardinality)]
    results = {method: _search_from(problem, starts, method, budget, seed) for method in methods}
    min_risk = min(result.fun for result in results.values())
    return results, next(method for method, result in results.items() if result.fun <= min_risk * (1 + TIE_TOLERANCE))


def _run_holdout_test(
    market: Market, constraints: PortfolioConstraints, budget: int, seed: int, progress: Progress
) -> tuple[HoldoutTest, str]:
    """Repeat the searches without the last returns of `market`, to test the selected weights on those.

    Return the test, and a note that is empty unless the target return had to be lowered.
    """
    assert market.history is not None
    training_market, note = Market.from_history(market.names, market.history[: -count_held_out_returns(market)]), ""
    lowest, highest = (
        constraints._replace(target_return=None).build_problem(training_market).reach(training_market.returns)
    )
    if constraints.target_return is not None and constraints.target_return > highest:
        constraints = constraints._replace(target_return=highest - TIE_TOLERANCE * (highest - lowest))
        note = f" The earlier returns could not reach the target, so the test aimed at their highest, {highest:.3%}."
    results, best_method = _run_searches(
        training_market, constraints, budget, seed, progress(_METHODS, "Searching without the last prices")
    )
    return HoldoutTest(
        market, constraints.build_problem(training_market).weights(results[best_method].x), results[best_method].fun
    ), note


def _format_percentages(table: pd.DataFrame, digits: int = 3) -> pd.DataFrame:
    """Return `table` with each float formatted as a percentage with `digits` decimals."""
    return table.map(lambda cell: f"{cell:.{digits}%}" if isinstance(cell, float) else cell)


def run_portfolio_study(
    market: Market,
    name: str,
    constraints: PortfolioConstraints,
    budget: int = 2000,
    seed: int = 0,
    progress: Progress = hide_progress,
) -> Findings:
    """Select a minimum-risk portfolio of `market`, test it on held-out returns, and return the findings.

    `name` labels the data in the report, and `budget` limits each search's evaluations.
    """
    problem = constraints.build_problem(market)
    results, best_method = _run_searches(market, constraints, budget, seed, progress(_METHODS, "Searching"))
    bits, risk = results[best_method].x, results[best_method].fun
    weights = problem.weights(bits)
    selected_assets = np.flatnonzero(bits)
    mean_return = float(weights @ market.returns)
    risk_bound = compute_risk_lower_bound(market, constraints.target_return, constraints.bounds)
    holdings = pd.DataFrame(
        {
            "asset": market.names,
            "weight": weights,
            "mean return": market.returns,
            "own risk": np.sqrt(market.covariance.diagonal()),
        }
    ).iloc[selected_assets[np.argsort(-weights[selected_assets], kind="stable")]]
    frontier = _trace_frontier(market, constraints, bits, budget, seed, progress)

    holdout, note = (
        _run_holdout_test(market, constraints, budget, seed, progress) if count_held_out_returns(market) else (None, "")
    )
    headline = holdout.headline if holdout else f"These holdings are untested: {describe_missing_holdout(market, name)}"
    holdings_text = (
        f"The holdings listed were chosen on all the data: {constraints.cardinality} of the {len(market.names):,} "
        f"assets in {name}. There they have a mean return of {mean_return:.3%} and a risk (standard deviation) of "
        f"{risk:.3%} in a period. With any number of assets, the risk could not be below {risk_bound:.3%}. Figures for "
        "the data that holdings were fitted to flatter them."
    )
    verdict = [" ".join([holdings_text, *market.notes]), _describe_searches(results, best_method, budget)]
    verdict = [holdout.method + note, *verdict] if holdout else verdict
    costs = {LABELS[method]: result.costs for method, result in results.items()}
    risks = pd.DataFrame({"search": list(costs), "least risk": [result.fun for result in results.values()]})
    return Findings(
        title=f"A portfolio from {name}",
        headline=headline,
        verdict=verdict,
        sections=[
            Section("Holdings", ["Returns and risks are for one period."], _format_percentages(holdings)),
            *([holdout.build_section()] if holdout else []),
            Section(
                "Frontier",
                ["The least risk that the generator found for at least each return."],
                _format_percentages(frontier.drop(columns="assets")),
                lambda figure: plot_frontier(figure.subplots(), frontier, constraints.cardinality, (risk, mean_return)),
            ),
        ],
        appendix=[
            Section(
                "Searches",
                ["Each search began with the assets of highest return."],
                _format_percentages(risks, 4),
                lambda figure: plot_progress(figure.subplots(), costs, "risk"),
            ),
        ],
        summary={
            "task": "portfolio",
            "metric": "risk",
            "score": results["generative"].fun,
            "baselines": {method: result.fun for method, result in results.items() if method != "generative"},
            "n_assets": len(market.names),
            **constraints._asdict(),
            "risk": risk,
            "return": mean_return,
            "risk_lower_bound": risk_bound,
            "holdings": dict(zip(holdings["asset"], holdings["weight"], strict=True)),
            "found_by": best_method,
            "seed": seed,
            "held_out": holdout.to_summary() if holdout else None,
            "headline": headline,
            "verdict": " ".join([headline, *verdict]),
        },
        tables={"holdings.csv": holdings, "frontier.csv": frontier},
    )
