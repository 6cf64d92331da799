"""Compare holdings that were selected on earlier prices with equal weights, over the last periods."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import t as student

from ketlearn.arrays import Floats
from ketlearn.datasets.io.markets import Market
from ketlearn.plotting.portfolios import plot_growth
from ketlearn.studies.findings import Section

MIN_RETURN_COUNT = 15
_MIN_HELD_OUT_COUNT = 5
_LABELS = {"portfolio": "optimised holdings", "equal_weights": "equal weights in all assets"}


def count_held_out_returns(market: Market) -> int:
    """Return how many of the last returns of `market` to hold out: a fifth, or 0 if the history is too short."""
    n_returns = 0 if market.history is None else len(market.history)
    return max(n_returns // 5, _MIN_HELD_OUT_COUNT) if n_returns >= MIN_RETURN_COUNT else 0


def describe_missing_holdout(market: Market, name: str) -> str:
    """Return why no returns of `market`, read from the file `name`, were held out."""
    if market.history is None:
        return f"{name} holds means and covariances but no history, so there is no last period to hold out."
    return (
        f"{name} has too little history to hold out: {len(market.history)} returns, and a test takes "
        f"{MIN_RETURN_COUNT}."
    )


@dataclass(frozen=True)
class HoldoutTest:
    """A market's last returns, and the portfolio weights that were selected on its earlier ones."""

    market: Market
    weights: Floats
    expected_risk: float
    """The standard deviation for one period, on the earlier returns."""

    @property
    def _held_out_returns(self) -> dict[str, Floats]:
        """The held-out returns of the portfolio and of equal weights, one for each period."""
        assert self.market.history is not None
        last = self.market.history[-count_held_out_returns(self.market) :]
        return {"portfolio": last @ self.weights, "equal_weights": last.mean(axis=1)}

    @property
    def _annualization_factor(self) -> float:
        """The periods in a year, or 1 if unknown."""
        return self.market.periods_per_year or 1.0

    @property
    def _unit(self) -> str:
        """The time unit of `statistics`, as a phrase."""
        return "a year" if self.market.periods_per_year else "a period"

    @property
    def statistics(self) -> dict[str, dict[str, float]]:
        """Each strategy's standard deviation and compound return, annualized if the period length is known."""
        with np.errstate(divide="ignore", over="ignore"):
            return {
                name: {
                    "risk": float(returns.std(ddof=1) * np.sqrt(self._annualization_factor)),
                    "return": float(np.expm1(np.log1p(returns.clip(-1)).mean() * self._annualization_factor)),
                }
                for name, returns in self._held_out_returns.items()
            }

    @property
    def risk_relation(self) -> str:
        """Whether the portfolio's held-out variance is "lower" than, "higher" than or "level" with equal weights'.

        The test is a two-sided paired t-test at 95% confidence on the squared deviations of the returns.
        """
        portfolio, equal = ((returns - returns.mean()) ** 2 for returns in self._held_out_returns.values())
        differences = portfolio - equal
        margin = (
            student.ppf(0.975, len(differences) - 1) * differences.std(ddof=1) / np.sqrt(len(differences))
            + 1e-9 * equal.mean()
        )
        return "lower" if differences.mean() < -margin else "higher" if differences.mean() > margin else "level"

    def _format_comparison(self, statistic: str) -> str:
        """Format the `statistic`, "risk" or "return", of the portfolio beside that of equal weights."""
        portfolio, equal = (values[statistic] for values in self.statistics.values())
        digits = 1 if self.market.periods_per_year else 2
        return f"{portfolio:.{digits}%} against {equal:.{digits}%} {self._unit}"

    @property
    def headline(self) -> str:
        """The conclusion of the test, in one sentence."""
        opening = {
            "lower": "Optimising lowered the risk: on held-out prices it was clearly below that of equal weights",
            "higher": "Equal weights were safer: on held-out prices the optimised holdings had clearly more risk",
            "level": "Equal weights may do as well: on held-out prices the optimised risk was not clearly different",
        }[self.risk_relation]
        return f"{opening} (risk {self._format_comparison('risk')}; return {self._format_comparison('return')})."

    @property
    def method(self) -> str:
        """A paragraph that describes how the test was run."""
        held_out_count, dates = count_held_out_returns(self.market), self.market.dates
        date_range = f", from {dates[-held_out_count]} to {dates[-1]}," if dates else ""
        text = (
            f"The last {held_out_count:,} returns{date_range} were held out, and the whole search was run on the "
            "earlier ones. On those, its holdings had a risk of "
            f"{self.expected_risk * np.sqrt(self._annualization_factor):.2%} {self._unit}. Weights are restored each "
            "period, at no cost. A return over one stretch is mostly luck."
        )
        if self.market.periods_per_year:
            return f"{text} Figures are annualised at {self._annualization_factor:,.4g} periods a year."
        return f"{text} The file does not show how long a period is, so to annualise give --periods-per-year."

    def build_section(self) -> Section:
        """Return the report section with the table of risk and return, and the plot of growth."""
        rows = [
            (_LABELS[name], f"{values['risk']:.2%}", f"{values['return']:.2%}")
            for name, values in self.statistics.items()
        ]
        growth = {_LABELS[name]: np.cumprod([1, *(1 + returns)]) for name, returns in self._held_out_returns.items()}
        return Section(
            "The held-out period",
            ["Risk is the standard deviation of returns, and the return is compounded."],
            pd.DataFrame(rows, columns=["held out", f"risk {self._unit}", f"return {self._unit}"]),
            lambda figure: plot_growth(figure.subplots(), growth),
        )

    def to_summary(self) -> dict[str, Any]:
        """Return the test's results as entries of summary.json."""
        return {
            "n_periods": count_held_out_returns(self.market),
            "periods_per_year": self.market.periods_per_year,
            "annualised": self.market.periods_per_year is not None,
            **self.statistics,
            "risk_relation": self.risk_relation,
            "holdings": {name: weight for name, weight in zip(self.market.names, self.weights, strict=True) if weight},
        }
