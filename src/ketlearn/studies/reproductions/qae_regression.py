"""Regression and Newton's method by amplitude estimation: certificates, and error against calls."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_breast_cancer, load_diabetes
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.preprocessing import minmax_scale

from ketlearn.amplitude import QAELinearRegression, QAELogisticRegression, estimate_amplitude
from ketlearn.datasets.io.tables import read_table
from ketlearn.plotting.power_laws import fit_power_law_exponent, plot_power_laws
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_EPSILONS = (1e-1, 1e-2, 1e-3, 1e-4, 1e-5)


def _load_cases(request: ReproductionRequest) -> dict[str, tuple[Any, Any, Any, Any]]:
    """Return (estimator class, X, y, classical coefficients) by table name, scaled as the estimator scales them."""
    tables = {"diabetes": load_diabetes(return_X_y=True)}
    if request.data is not None:
        table = read_table(request.data)
        if text_columns := [name for name in table if not pd.api.types.is_numeric_dtype(table[name])]:
            raise ValueError(
                f"This study takes a table of numbers with the target last; {text_columns} hold other things."
            )
        numbers = table.dropna().to_numpy(float)
        tables[request.data.stem] = numbers[:, :-1], numbers[:, -1]
    cases: dict[str, tuple[Any, Any, Any, Any]] = {}
    for name, (X, y) in tables.items():
        X, y = minmax_scale(X), minmax_scale(y)
        exact = LinearRegression().fit(X, y)
        cases[name] = QAELinearRegression, X, y, np.append(exact.coef_, exact.intercept_)
    X, y = load_breast_cancer(return_X_y=True)
    X, alpha = minmax_scale(X, (-1, 1)), QAELogisticRegression().alpha * len(X)
    exact = LogisticRegression(alpha=alpha, fit_intercept=False, solver="newton-cholesky", tol=1e-13)
    cases["breast cancer, logistic"] = QAELogisticRegression, X, y, exact.fit(np.c_[X, np.ones(len(X))], y).coef_[0]
    return cases


def _evaluate_fits(
    name: str, case: tuple[Any, Any, Any, Any], epsilon: float, fit_count: int, rng: Any
) -> dict[str, Any]:
    """Fit `case` `fit_count` times at the tolerance `epsilon`, and return a table row for the data set `name`.

    `case` is (estimator class, X, y, exact coefficients). The row counts the fits whose error is within their
    `error_bound_`, and has the median error and oracle calls.
    """
    estimator_class, X, y, exact_coefficients = case
    models = [estimator_class(epsilon, rng).fit(X, y) for _ in range(fit_count)]
    errors = [np.linalg.norm(np.append(model.coef_, model.intercept_) - exact_coefficients) for model in models]
    return {
        "table": name,
        "epsilon": epsilon,
        "certificates met": sum(error <= model.error_bound_ for error, model in zip(errors, models, strict=True)),
        "median error": np.median(errors),
        "oracle calls": np.median([float(model.oracle_calls_) for model in models]),
        "classical products": models[0].classical_calls_,
        "break-even rows": np.median([float(model.break_even_rows_) for model in models]),
    }


def _evaluate_estimator(method: str, amplitude_count: int, rng: Any) -> dict[str, Any]:
    """Estimate `amplitude_count` random amplitudes by `method`, and return a table row of coverage and oracle calls."""
    amplitudes = rng.random(amplitude_count)
    result = estimate_amplitude(amplitudes, 1e-3, 0.05, method, rng)
    return {
        "method": method,
        "coverage": np.mean((result.low <= amplitudes) & (amplitudes <= result.high)),
        "within epsilon": np.mean(np.abs(result.estimate - amplitudes) <= 1e-3),
        "median calls": int(np.median(result.oracle_calls)),
        "classical samples": result.classical_calls,
    }


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on regression by quantum amplitude estimation: error bound coverage, and error by
    oracle calls.
    """
    rng, cases, fit_count = np.random.default_rng(request.seed), _load_cases(request), 2 if request.quick else 100
    steps = [(name, epsilon) for name in cases for epsilon in _EPSILONS]
    table = pd.DataFrame(
        [_evaluate_fits(n, cases[n], e, fit_count, rng) for n, e in request.progress(steps, "Fitting")]
    )
    curves = {
        str(name): (rows["oracle calls"], rows["median error"]) for name, rows in table.groupby("table", sort=False)
    }
    slopes = {name: fit_power_law_exponent(*curve) for name, curve in curves.items()}
    estimators = pd.DataFrame(
        [_evaluate_estimator(method, 200 * fit_count, rng) for method in ("canonical", "likelihood", "iterative")]
    )
    met_count, total_count = int(table["certificates met"].sum()), fit_count * len(table)

    def draw_figure(figure: Figure) -> None:
        plot_power_laws(figure.subplots(), curves, "oracle calls", "error of the coefficients")

    verdict = [
        f"The certificate held in {met_count} of {total_count} fits. Kaneko et al. (2021) prove an error in proportion "
        f"to 1/calls; the measured slopes are {'; '.join(f'{name}, {slope:.2f}' for name, slope in slopes.items())}.",
        f"Amplitude estimation would take fewer calls than direct summation from {table['break-even rows'].min():.2g} "
        "rows at best.",
    ]
    method = (
        f"{fit_count} fits each. The error is the Euclidean distance from scikit-learn's coefficients on the scaled "
        "table."
    )
    sections = [
        Section("Certified fits", [method], table, draw_figure),
        Section(
            "The three estimators", [f"{200 * fit_count:,} uniform amplitudes, epsilon 0.001, delta 0.05."], estimators
        ),
    ]
    summary = {
        "certificates_met": met_count,
        "fits": total_count,
        "slopes": slopes,
        "estimators": estimators.to_dict("records"),
    }
    return Findings("Regression by amplitude estimation", verdict, sections, summary, tables={"fits.csv": table})
