"""Copies that the identity test needs, from observed error rates, beside sqrt(N) d / epsilon^2."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.certification import copies_needed, sample_statistic
from ketlearn.certification.moments import compute_min_mean_statistic
from ketlearn.plotting.power_laws import fit_power_law_exponent, plot_power_laws
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_ERROR_RATE = 0.1
_BASE = {"N": 4, "d": 2, "epsilon": 0.25}
_SWEEPS = {"N": (4, 16, 64, 256), "d": (2, 4, 8, 16, 32), "epsilon": (0.4, 0.2, 0.1, 0.05)}
_PROVED = {"N": 0.5, "d": 1.0, "epsilon": -2.0}
_ERRORS = ("false alarms", "misses")


def _find_required_copies(error_rate: Callable[[float], float], copies: float) -> float:
    """Return the number of state copies at which the function `error_rate(copies)` reaches `_ERROR_RATE`.

    The search divides `copies` by 1.5 until the rate is above `_ERROR_RATE`, and then interpolates.
    """
    rate, step = 0.0, 1.5
    while (next_rate := error_rate(copies / step)) <= _ERROR_RATE:
        copies, rate = copies / step, next_rate
    return copies / step ** ((_ERROR_RATE - rate) / (next_rate - rate))


def _measure_required_copies(N: int, d: int, epsilon: float, test_count: int, rng: Any) -> dict[str, Any]:
    """Return a table row of the state copies that the test of whether `N` quantum states are identical needs.

    The states have dimension `d`, and distinct states are at distance `epsilon` from the maximally mixed state.
    The row has the copy counts at which the false-alarm and miss rates reach `_ERROR_RATE`, each rate estimated
    from `test_count` simulated tests.
    """
    threshold, planned = compute_min_mean_statistic(d, epsilon) / 2, copies_needed(N, d, epsilon, _ERROR_RATE)
    # The hardest collection: exactly epsilon from the maximally mixed state, with the least possible mean.
    distinct_states = [np.diag(1 + 2 * epsilon * (-1.0) ** (np.arange(d) + k)) / d for k in range(N)]
    method = "exact" if d == 2 else "moments"

    def compute_rejection_rate(states: Any, copies: float, method: str) -> float:
        return float(
            np.mean(
                sample_statistic(states, copies=copies, draws=test_count, method=method, random_state=rng) > threshold
            )
        )

    false_alarm_copies = _find_required_copies(
        lambda copies: compute_rejection_rate([np.eye(d) / d] * N, copies, "exact"), planned / 3
    )
    miss_copies = _find_required_copies(
        lambda copies: 1 - compute_rejection_rate(distinct_states, copies, method), planned / 3
    )
    law = math.sqrt(N) * d / epsilon**2
    measured = {
        "false alarms": false_alarm_copies,
        "misses": miss_copies,
        "misses by": method,
        "over the law": max(false_alarm_copies, miss_copies) / law,
    }
    return {"N": N, "d": d, "epsilon": epsilon} | measured | {"planned": planned}


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on the state copies that the quantum identity test needs, with fitted scaling exponents.

    The exponents are in the number of states N, their dimension d and their distance epsilon.
    """
    rng, test_count = np.random.default_rng(request.seed), 100 if request.quick else 2000
    steps = [(name, value) for name, values in _SWEEPS.items() for value in values[: 2 if request.quick else None]]
    rows = []
    for name, value in request.progress(steps, "Counting errors"):
        params: dict[str, Any] = _BASE | {name: value}
        rows.append({"varied": name} | _measure_required_copies(**params, test_count=test_count, rng=rng))
    table = pd.DataFrame(rows)
    curves = {
        str(name): {e: (part[name], part[e]) for e in _ERRORS} for name, part in table.groupby("varied", sort=False)
    }
    slopes = {
        name: {error: fit_power_law_exponent(*curve) for error, curve in pair.items()} for name, pair in curves.items()
    }
    fits = pd.DataFrame([{"power of": name, "proved": _PROVED[name]} | exponents for name, exponents in slopes.items()])

    def draw_figure(figure: Figure) -> None:
        for axes, (name, pair) in zip(figure.subplots(1, 3), curves.items(), strict=True):
            plot_power_laws(axes, pair, name, "copies")

    ratios = table["over the law"]
    verdict = [
        f"Both errors fall to {_ERROR_RATE} at {ratios.min():.2f} to {ratios.max():.2f} times sqrt(N) d / epsilon^2 "
        "copies.",
        "False alarms are always sampled exactly, and misses for qubits. For d above 2, misses come from the normal "
        "approximation with the exact mean and variance.",
    ]
    method = (
        f"The copies at which each error rate crosses {_ERROR_RATE}, from {test_count:,} tests at each size. Identical "
        "states are maximally mixed; the others alternate between (I + 2 epsilon Z) / d and (I - 2 epsilon Z) / d."
    )
    sections = [
        Section("Fitted powers", table=fits, draw=draw_figure, size=(9, 3.2)),
        Section("Copies needed", [method], table),
    ]
    summary = {"slopes": slopes, "copies_over_law": [ratios.min(), ratios.max()]}
    return Findings("Identity of a collection of states", verdict, sections, summary, tables={"copies.csv": table})
