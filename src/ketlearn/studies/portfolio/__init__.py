"""The portfolio study: select assets of minimum risk, and test the selection on held-out prices."""

from ketlearn.studies.portfolio.study import (
    GENERATORS,
    LABELS,
    TIE_TOLERANCE,
    PortfolioConstraints,
    compute_risk_lower_bound,
    run_portfolio_study,
    search_portfolio,
)

__all__ = [
    "GENERATORS",
    "LABELS",
    "TIE_TOLERANCE",
    "PortfolioConstraints",
    "compute_risk_lower_bound",
    "run_portfolio_study",
    "search_portfolio",
]
