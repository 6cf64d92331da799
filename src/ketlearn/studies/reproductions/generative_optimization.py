"""Portfolios from a tensor-network generator, alone and as a booster (Alcazar and Perdomo-Ortiz, QTML 2021).

`--data` takes an OR-Library file or a table of prices. Without it, the study generates a market with six factors.
"""

import math
import time
from collections.abc import Iterable

import numpy as np
import pandas as pd

from ketlearn.datasets.io.markets import Market, read_market
from ketlearn.generative import Portfolio, Result
from ketlearn.plotting.searches import plot_progress
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.portfolio import GENERATORS, LABELS, TIE_TOLERANCE, PortfolioConstraints, search_portfolio
from ketlearn.studies.reproductions import ReproductionRequest

RESTARTED = "annealing, restarted"
_UNLIMITED_BUDGET = 10**9


def make_factor_market(n_assets: int, seed: int) -> Market:
    """Return a random market of `n_assets` whose covariance has six factors."""
    random = np.random.default_rng(seed)
    loadings = np.column_stack([random.normal(0.02, 0.006, n_assets), random.normal(0, 0.008, (n_assets, 5))])
    returns, idiosyncratic_std = random.normal(0.002, 0.002, n_assets), random.uniform(0.015, 0.04, n_assets)
    return Market(
        [f"asset {k + 1}" for k in range(n_assets)], returns, loadings @ loadings.T + np.diag(idiosyncratic_std**2), []
    )


def build_standard_problem(market: Market) -> Portfolio:
    """Return the benchmark problem of selecting a minimum-risk portfolio of 10 assets of `market`.

    A market of under 20 assets selects half of them. Each weight is at least 1%. The target return is a quarter
    of the way from the return of the long-only minimum-risk portfolio to the highest asset return.
    """
    n_assets = len(market.names)
    min_risk_return = (
        PortfolioConstraints(n_assets, None, (0, 1)).build_problem(market).weights(np.ones(n_assets)) @ market.returns
    )
    target = float(min_risk_return + (market.returns.max() - min_risk_return) / 4)
    return PortfolioConstraints(max(1, min(10, n_assets // 2)), target, (0.01, 1)).build_problem(market)


def get_feasible_risk(problem: Portfolio, result: Result) -> float:
    """Return the risk of `result`, or infinity if no selection reached the target return of `problem`."""
    return result.fun if result.fun < problem.ceiling else math.inf


def compute_enhancements(
    problem: Portfolio, annealing_budget: int, generator_budget: int, seed: int
) -> dict[str, float]:
    """Return the generator's percentage decrease in risk relative to each other search, at equal time.

    All start from `annealing_budget` evaluations of annealing. The generator makes `generator_budget` more, and each
    other search runs for as long as that took.
    """
    annealed = search_portfolio(problem, "annealing", annealing_budget, seed)
    start_time = time.perf_counter()
    boosted_risk = search_portfolio(problem, "generative", generator_budget, seed + 1, initial=annealed).fun
    limits = {"max_seconds": time.perf_counter() - start_time, "batch_size": 10}
    methods = [method for method in LABELS if method != "generative"]
    baseline_risks = {
        method: search_portfolio(problem, method, _UNLIMITED_BUDGET, seed + 1, initial=annealed, **limits).fun
        for method in methods
    }
    baseline_risks[RESTARTED] = min(
        annealed.fun, search_portfolio(problem, "annealing", _UNLIMITED_BUDGET, seed + 1, **limits).fun
    )
    return {
        method: 100 * (1 - boosted_risk / baseline_risk) if baseline_risk else 0.0
        for method, baseline_risk in baseline_risks.items()
    }


def format_win_record(gains: Iterable[float]) -> str:
    """Format the counts of positive, tied and negative relative `gains` as "wins-ties-losses"."""
    values = np.array(list(gains))
    return (
        f"{(values > TIE_TOLERANCE).sum()}-{(np.abs(values) <= TIE_TOLERANCE).sum()}-{(values < -TIE_TOLERANCE).sum()}"
    )


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings that compare portfolio search by a tensor-network generative model with the other searches.

    The generative model runs over several seeds, both alone and after simulated annealing.
    """
    n_assets, budget, n_seeds = (24, 40, 2) if request.quick else (85, 500, 10)
    market = make_factor_market(n_assets, request.seed) if request.data is None else read_market(request.data)
    problem, results, gains = build_standard_problem(market), [], []
    for seed in request.progress([(request.seed + k) % 2**31 for k in range(n_seeds)], "Racing the searches"):
        results.append({method: search_portfolio(problem, method, budget, seed) for method in LABELS})
        gains.append(compute_enhancements(problem, budget, budget, seed))
    risks = pd.DataFrame(
        [
            {method: get_feasible_risk(problem, result) for method, result in seed_results.items()}
            for seed_results in results
        ]
    )
    medians, boosts = risks.median(), pd.DataFrame(gains)
    standalone_table = pd.DataFrame(
        {
            "search": list(LABELS.values()),
            "median risk": [value if value < math.inf else "none feasible" for value in medians],
            "generator's wins-ties-losses": [
                "",
                *(format_win_record(risks[m] / risks["generative"] - 1) for m in risks.columns[1:]),
            ],
        }
    )
    booster_table = pd.DataFrame(
        {
            "against": [LABELS.get(method, method) for method in boosts],
            "mean enhancement, %": boosts.mean().to_numpy(),
            "wins-ties-losses": [format_win_record(boosts[method] / 100) for method in boosts],
        }
    )
    best_baseline = min(boosts.columns.difference(GENERATORS), key=lambda method: boosts[method].mean())
    source = "a generated market" if request.data is None else request.data.name
    verdict = [
        f"The task is to hold {problem.cardinality} of the {problem.n_assets} assets of {source}, for a return of at "
        f"least {problem.target_return:.4g}. Alcazar and Perdomo-Ortiz (2021) report, on S&P 500 data, that "
        "the generator beats random search and a Bayesian optimiser in few evaluations, and improves on "
        "annealing at equal time.",
        f"At {budget} evaluations, the lowest median risk over {n_seeds} seeds came from: {LABELS[medians.idxmin()]}. "
        f"As a booster at equal time, the generator's enhancement was {boosts[best_baseline].mean():+.2f}% against its "
        f"strongest classical rival, {LABELS.get(best_baseline, best_baseline)}. That depends on this computer and its "
        "load.",
    ]
    curves = {LABELS[m]: np.where(r.costs < problem.ceiling, r.costs, np.inf) for m, r in results[0].items()}
    return Findings(
        title="Generator-enhanced optimisation",
        verdict=verdict,
        sections=[
            Section(
                "Stand-alone",
                [
                    "By default a classical Gaussian process screens the generator's proposals. The published method "
                    "has no screening. The picture shows the first seed."
                ],
                standalone_table,
                lambda f: plot_progress(f.subplots(), curves, "risk"),
            ),
            Section("Booster", ["Positive values favour the generator."], booster_table),
        ],
        summary={
            "metric": "risk",
            "score": medians["generative"],
            "baselines": medians.drop("generative").to_dict(),
            "enhancement": boosts.mean().to_dict(),
            "seed": request.seed,
        },
        tables={"risks.csv": risks, "enhancements.csv": boosts},
    )
