from typing import Annotated

import typer

from ketlearn.cli.options import DataPath, Decimal, Ignore, OutputDirectory, Seed, Sheet
from ketlearn.cli.terminal import progress, run_study_and_write_report
lazy from ketlearn.datasets.io.markets import read_market
lazy from ketlearn.studies.portfolio import PortfolioConstraints, run_portfolio_study
lazy from ketlearn.studies.portfolio.holdout import count_held_out_returns, describe_missing_holdout
lazy from ketlearn.validation import check_positive


def run_portfolio_command(
    data: DataPath,
    out: OutputDirectory,
    assets: Annotated[
        int | None, typer.Option(min=1, metavar="K", help="How many to hold. By default 10, or half of a short list.")
    ] = None,
    target_return: Annotated[
        float | None,
        typer.Option(metavar="R", help="The least mean return in a period: 0.002 is 0.2%. By default, any."),
    ] = None,
    min_weight: Annotated[float, typer.Option(metavar="W", help="Of each asset held.")] = 0.01,
    max_weight: Annotated[float, typer.Option(metavar="W", help="Of each asset held.")] = 1.0,
    budget: Annotated[int, typer.Option(min=1, metavar="N", help="Selections that each search may try.")] = 2000,
    periods_per_year: Annotated[
        float | None, typer.Option(metavar="N", help="Rows of prices in a year. By default, the dates tell.")
    ] = None,
    ignore: Ignore = None,
    decimal: Decimal = None,
    sheet: Sheet = None,
    seed: Seed = 0,
) -> None:
    """Choose a few assets of least risk with a tensor-network generator, beside classical searches.

    DATA is a table of prices, with a row for each date and a column for each asset, or an OR-Library portfolio
    file. The last fifth of the prices tests the choice against equal weights. Writes holdings.csv, frontier.csv,
    report.html and summary.json.
    """
    market = read_market(data, ignore or (), decimal, sheet)
    if periods_per_year is not None:
        if not count_held_out_returns(market):
            raise ValueError(
                f"--periods-per-year annualises the held-out figures, but {describe_missing_holdout(market, data.name)}"
            )
        market = market._replace(periods_per_year=check_positive("--periods-per-year", periods_per_year))
    constraints = PortfolioConstraints(
        assets or max(1, min(10, len(market.names) // 2)), target_return, (min_weight, max_weight)
    )
    run_study_and_write_report(
        lambda: run_portfolio_study(market, data.name, constraints, budget, seed, progress),
        out,
        inputs=[data],
        output_names=["holdings.csv", "frontier.csv"],
    )
