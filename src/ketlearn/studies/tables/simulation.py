"""The cost of simulating the user's circuit: select the affordable kernel families, and describe it in the report."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import entr

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Simulator
from ketlearn.errors import ResourceError
from ketlearn.feature_maps import FeatureMap
from ketlearn.kernels import Kernel, KernelSearch, ProjectedKernel
from ketlearn.kernels.search.candidates import KernelFamily
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.studies.explain import explain
from ketlearn.studies.explanation import Explanation, format_time_estimate
from ketlearn.studies.findings import Section
from ketlearn.studies.hardware import ReportPart
from ketlearn.studies.number_formatting import describe_simulation_error, format_count
from ketlearn.studies.tables.circuits import get_feature_map

# A fit computes hundreds of matrices. A kernel family is excluded if one matrix takes over `_SLOW_SECONDS`, and over
# `_SLOW_RATIO` times as long as for the fastest family.
_SLOW_SECONDS, _SLOW_RATIO = 0.5, 5.0
# Above this time for one matrix, a fit would take hours.
_MAX_MATRIX_SECONDS = 30.0
_SUGGESTED_TOLERANCE = 0.03
_PLAN_ROW_COUNT = 1500
_ENTROPY_ROW_COUNT = 32


def _suggest_speedup(feature_map: FeatureMap, rows: Floats) -> str:
    """Return an error message's hint on how to simulate `feature_map` on `rows` within the time limit."""
    if explain(feature_map, rows, backend=Simulator(tolerance=_SUGGESTED_TOLERANCE)).seconds <= _MAX_MATRIX_SECONDS:
        return f"allow an error with --tolerance {_SUGGESTED_TOLERANCE}"
    return "use fewer layers or rows, or give compare a kernel as its circuit, which needs no search"


def list_affordable_families(feature_map: FeatureMap, X: Floats, simulator: Backend | None) -> list[str]:
    """Return the names of the kernel families on `feature_map` that are fast enough to search on the scaled rows `X`.

    Raise ResourceError if even the fastest cannot be simulated, or exceeds `_MAX_MATRIX_SECONDS` for one matrix.
    """
    rows = X[sample_rows(len(X), _PLAN_ROW_COUNT, 0)]
    families = KernelSearch(feature_map=feature_map).checked_families(rows)
    plans = {
        name: explain(KernelFamily(name, family_map, rows).make_prototype_kernel(), rows, backend=simulator)
        for name, family_map in families
    }
    fastest = min(plans.values(), key=lambda plan: plan.seconds)
    if fastest.refusal:
        raise ResourceError(fastest.refusal)
    if fastest.seconds > _MAX_MATRIX_SECONDS:
        raise ResourceError(
            f"One kernel matrix of this circuit takes {format_time_estimate(fastest.seconds)}, and a fit computes "
            f"hundreds, so the limit is {_MAX_MATRIX_SECONDS:g} seconds. To go on, "
            f"{_suggest_speedup(feature_map, rows)}."
        )
    return [name for name, plan in plans.items() if plan.seconds <= max(_SLOW_SECONDS, _SLOW_RATIO * fastest.seconds)]


def _compute_qubit_entropy(kernel: Kernel, rows: Floats, simulator: Backend | None) -> float | None:
    """Return the mean single-qubit entanglement entropy in bits, on a sample of `rows`, or None if too costly."""
    sample = rows[sample_rows(len(rows), _ENTROPY_ROW_COUNT, 0)]
    try:
        bloch_vectors = ProjectedKernel(get_feature_map(kernel), backend=simulator).readings(sample)
    except ResourceError:
        return None
    larger_eigenvalues = (1 + np.linalg.norm(bloch_vectors.reshape(len(sample), -1, 3), axis=2).clip(max=1)) / 2
    return float(np.mean(entr(larger_eigenvalues) + entr(1 - larger_eigenvalues)) / np.log(2))


def _describe_simulation_cost(plan: Explanation, error: float | None, n_rows: int) -> str:
    """Return a sentence on the time, method and `error` of simulating the Gram matrix of `n_rows` rows.

    `plan` is the result of `explain` for that matrix.
    """
    difficulty = "easy" if plan.seconds < 10 else "costly but possible"
    return (
        f"This circuit is {difficulty} to simulate, so it needs no quantum computer: one core computes the kernel of "
        f"{format_count(n_rows, 'row')} {describe_simulation_error(error)} in {format_time_estimate(plan.seconds)}, by "
        f"{plan.method} ({plan.detail})."
    )


def describe_kernel_simulation(
    kernel: Kernel, rows: Floats, error: float | None, simulator: Backend | None
) -> ReportPart:
    """Return the report text on simulating `kernel` on `rows` without shots or noise, or empty text if it is too large.

    `error` is the largest estimated error of any fit.
    """
    rows = rows[sample_rows(len(rows), _PLAN_ROW_COUNT, 0)]
    plan = explain(kernel, rows)
    if plan.refusal:
        return ReportPart("", [], {})
    entropy, sentence = (
        _compute_qubit_entropy(kernel, rows, simulator),
        _describe_simulation_cost(plan, error, len(rows)),
    )
    if entropy is not None:
        sentence += f" A qubit's entanglement with the rest averages {entropy:.2f} bits, of at most 1."
    method_rows = [
        (plan.method, f"chosen: {format_time_estimate(plan.seconds)} ({plan.detail})"),
        *plan.alternatives.items(),
    ]
    summary: dict[str, Any] = {name: getattr(plan, name) for name in ("method", "detail", "seconds", "memory")}
    summary |= {"exact": error is None, "error": error, "entanglement_bits": entropy}
    section = Section("Simulation", [sentence], pd.DataFrame(method_rows, columns=["method", "its answer"]))
    return ReportPart(sentence, [section], {"simulation": summary})
