"""How the shots of the dual problem and of Pegasos grow with rows and accuracy (Thomsen et al., 2021)."""

from itertools import product

import numpy as np
import pandas as pd

from ketlearn.backends import Simulator
from ketlearn.datasets import make_xor
from ketlearn.feature_maps import IQPMap
from ketlearn.kernels import DualQSVC, FidelityKernel, PegasosQSVC
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_MAP = IQPMap()
_PRINTED = {"dual": ("4.67", "2"), "Pegasos": ("2, or 0", "6, or 10")}


def _make_model(method: str, n_rows: int, backend: Simulator | None, n_steps: int, seed: int) -> DualQSVC | PegasosQSVC:
    """Return an unfitted SVM of `method`, "dual" or "Pegasos", on `backend`. Only Pegasos uses `n_rows` and
    `n_steps`.
    """
    if method == "dual":
        return DualQSVC(FidelityKernel(_MAP, backend), probability=False, calibration="clip")
    # Lambda stays at 0.1, as the bound assumes.
    return PegasosQSVC(FidelityKernel(_MAP, backend), 10 / n_rows, n_steps, random_state=seed)


def _measure_errors(method: str, n_rows: int, shot_counts: list[int], seed: int) -> list[tuple[float, int]]:
    """Return (largest error of the decision function, total shots) of `method` on `n_rows`, for each of `shot_counts`.

    Pegasos also takes that many steps.
    """
    X, y = make_xor(n_rows, seed)
    exact_decisions = _make_model(method, n_rows, None, 10 * shot_counts[-1], seed).fit(X, y).decision_function(X)
    results = []
    for shot_count in shot_counts:
        model = _make_model(method, n_rows, Simulator(shot_count, random_state=seed), shot_count, seed + 1).fit(X, y)
        shots = model.n_shots_
        model.kernel_.set_params(backend=None)  # Only training is sampled.
        results.append((float(np.abs(model.decision_function(X) - exact_decisions).max()), shots))
    return results


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Fit the exponents of the training shots in the row count and in 1 / epsilon, for both solvers."""
    sizes, shot_counts = ([8, 16], [100, 1000]) if request.quick else ([16, 32, 64, 128, 256], [100, 1000, 10_000])
    seeds = np.random.RandomState(request.seed).randint(2**30, size=5).tolist()
    records = []
    for method, n_rows in request.progress(list(product(_PRINTED, sizes)), "Sizes"):
        medians = np.median([_measure_errors(method, n_rows, shot_counts, seed) for seed in seeds], axis=0)
        records += [(method, n_rows, error, shots) for error, shots in medians]
    table = pd.DataFrame(records, columns=["method", "rows", "epsilon", "shots"])

    fits = []
    for method, part in table.groupby("method", sort=False):
        # The error is the random variable, so it is the response of the regression.
        design = np.column_stack([np.ones(len(part)), np.log(part["rows"]), np.log(part["shots"])])
        _, by_rows, by_shots = np.linalg.lstsq(design, np.log(part["epsilon"]))[0]
        fits.append(
            (method, round(-by_rows / by_shots, 2), _PRINTED[method][0], round(-1 / by_shots, 2), _PRINTED[method][1])
        )
    exponents = pd.DataFrame(fits, columns=["method", "power of rows", "its bound", "power of 1/epsilon", "bound"])

    def draw_figure(figure: Figure) -> None:
        plot_grouped_lines(figure.subplots(), table, "epsilon", "shots", ["method", "rows"], xscale="log", yscale="log")

    return Findings(
        "The cost of training with shots",
        [
            " ".join(f"Shots for {method} grow as rows^{a:g} / epsilon^{b:g}." for method, a, _, b, _ in fits),
            "The powers of Thomsen et al. (2021) are worst-case bounds, with epsilon squared for Pegasos's delta. "
            "Epsilon is the largest error of the decision function on the training rows of the Xor task. Pegasos is "
            "compared with a long exact run, and measures each pair once however often it is used.",
        ],
        [Section("Fitted powers", table=exponents), Section("Medians", table=table, draw=draw_figure, size=(7, 4.5))],
        {"exponents": exponents.to_dict("records"), "runs": table.to_dict("records")},
    )
