"""Calibration, and accuracy against rows, shots and noise (Wang et al., 2021)."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import make_classification

from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import QSVC, BoundedScaler, FidelityKernel, calibrate
from ketlearn.kernels.calibration import CALIBRATION_METHODS
from ketlearn.noise import GlobalDepolarizing
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_MAP = AlternatingMap(scale=0.5)
_DEFAULTS: dict[str, Any] = {"rows": 100, "shots": 50, "noise": 0.05}
_SWEEPS: dict[str, list[Any]] = {
    "rows": [25, 50, 100, 200, 400],
    "shots": [5, 20, 100, 1000, 10_000],
    "noise": [0.0, 0.2, 0.5, 0.8, 0.9],
}
_TEST_ROW_COUNT = 200


def run_calibration_trial(
    backend: Any, row_count: int, seed: int, methods: tuple[str | None, ...]
) -> list[tuple[str, float, float]]:
    """Train on `row_count` generated rows with the exact kernel, and on `backend` with each calibration in `methods`.

    Return (calibration, test accuracy, Frobenius error of the training matrix) for each, with the exact kernel first.
    """
    X, y = make_classification(row_count + _TEST_ROW_COUNT, 4, n_informative=4, n_redundant=0, random_state=seed)
    X = BoundedScaler().fit(X[:row_count]).transform(X)
    exact, noisy = FidelityKernel(_MAP), FidelityKernel(_MAP, backend)

    def score_kernel(kernel: FidelityKernel, method: str | None) -> float:
        model = QSVC(kernel, C=10, calibration=method, probability=False)
        return float(model.fit(X[:row_count], y[:row_count]).score(X[row_count:], y[row_count:]))

    exact_gram, noisy_gram = exact(X[:row_count]), noisy(X[:row_count])
    results = [("exact kernel", score_kernel(exact, None), 0.0)]
    for method in methods:
        repaired = noisy_gram if method is None else calibrate(noisy_gram, method).gram
        results.append((method or "none", score_kernel(noisy, method), float(np.linalg.norm(repaired - exact_gram))))
    return results


def _average_trials(
    request: ReproductionRequest, methods: tuple[str | None, ...], rows: int, shots: int, noise: float
) -> pd.DataFrame:
    """Return the mean accuracy and Frobenius error of each of `methods`, at `rows`, `shots` and
    depolarizing `noise`.
    """
    trials = []
    for seed in np.random.RandomState(request.seed).randint(2**31, size=1 if request.quick else 10).tolist():
        trials += run_calibration_trial(Simulator(shots, GlobalDepolarizing(noise), seed), rows, seed, methods)
    table = pd.DataFrame(trials, columns=["calibration", "test accuracy", "Frobenius error"])
    return table.groupby("calibration", sort=False, as_index=False).mean().round(3)


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Compare the calibration methods, and sweep the row count, the shots and the noise rate one at a time."""
    comparison = _average_trials(request, (None, *CALIBRATION_METHODS), **_DEFAULTS)
    points = [(name, value) for name, values in _SWEEPS.items() for value in values[: 2 if request.quick else None]]
    sweeps = pd.concat(
        _average_trials(request, (None, "clip", "denoise"), **{**_DEFAULTS, name: value}).assign(
            varied=name, value=value
        )
        for name, value in request.progress(points, "Rows, shots and noise")
    )[["varied", "value", "calibration", "test accuracy"]]
    scores, errors = (comparison.set_index("calibration")[name] for name in ("test accuracy", "Frobenius error"))
    gains = ", ".join(f"{method} {100 * (scores[method] - scores['none']):+.1f}" for method in CALIBRATION_METHODS)

    def draw_figure(figure: Figure) -> None:
        for axes, name in zip(figure.subplots(1, 3, sharey=True), _SWEEPS, strict=True):
            part = sweeps[sweeps["varied"] == name].rename(columns={"value": name})
            plot_grouped_lines(
                axes, part, name, "test accuracy", ["calibration"], xscale="linear" if name == "noise" else "log"
            )

    return Findings(
        "Learning from noisy kernels",
        [
            f"Against no calibration, accuracy changes by these points: {gains}. Wang et al. (2021) report up to 14% "
            "over the nearest matrix, on data that it does not publish.",
            f"By its Lemma 1 no method adds error. Here it is {errors['none']:.2f} raw, {errors['clip']:.2f} "
            f"clipped, {errors['flip']:.2f} flipped and {errors['shift']:.2f} shifted.",
        ],
        [
            Section(
                "Calibration",
                [
                    "Generated data: {rows} rows of 4 columns, {shots} shots, depolarising {noise}; C = 10.".format(
                        **_DEFAULTS
                    )
                ],
                comparison,
            ),
            Section("Rows, shots and noise", ["One setting moves at a time."], sweeps, draw_figure, (8, 3.2)),
        ],
        {"calibration": comparison.to_dict("records"), "sweeps": sweeps.to_dict("records")},
    )
