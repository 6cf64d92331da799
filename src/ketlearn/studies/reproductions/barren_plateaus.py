"""Gradient variance of the TFIM and LTFIM ansätze, beside their Lie algebras' predictions."""

from typing import Any

import numpy as np
import pandas as pd

from ketlearn.plotting.style import Figure
from ketlearn.plotting.variational import plot_log_curves
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.variational import diagnose, ising_ansatz, ising_generators

_FAMILIES = {
    "TFIM open": (False, False),
    "TFIM closed": (False, True),
    "LTFIM open": (True, False),
    "LTFIM closed": (True, True),
}
_LAYERS_PER_QUBIT = 6
_MAX_DIM = 500


def _measure_gradient_variance(name: str, n_qubits: int, request: ReproductionRequest) -> dict[str, Any]:
    """Return a table row with the sampled and predicted gradient variance of the ansatz `name` on `n_qubits`."""
    generators = ising_generators(n_qubits, *_FAMILIES[name])
    circuit = ising_ansatz(n_qubits, _LAYERS_PER_QUBIT * n_qubits, *_FAMILIES[name])
    sample_count = 64 if request.quick else 256 if n_qubits > 10 else 1024
    kwargs: dict[str, Any] = {"n_samples": sample_count, "max_dim": _MAX_DIM, "random_state": request.seed}
    diagnosis = diagnose(circuit, generators[0] / n_qubits, "+" * n_qubits, **kwargs)
    middle_variances = np.array_split(diagnosis.sampled_gradient_variances[:: len(generators)], 3)[1]
    return {
        "ansatz": name,
        "qubits": n_qubits,
        "algebra dimension": f"{'' if diagnosis.algebra_complete else 'over '}{diagnosis.algebra_dim}",
        "sampled variance": float(middle_variances.mean()),
        "predicted": diagnosis.predicted_gradient_variance,
        "plateau": "yes" if diagnosis.plateau else "when larger" if diagnosis.plateau_when_larger else "no",
    }


def _fit_decay_laws(rows: pd.DataFrame) -> dict[str, Any]:
    """Fit the gradient variance in `rows` against the qubit count n, as a power of n and as an exponential.

    Return a table row of the power, the factor for each added qubit, and the ratio of the first variance to the last.
    """
    qubits, log_variances = rows["qubits"].to_numpy(float), np.log(rows["sampled variance"].to_numpy())
    power, rate = (float(np.polyfit(x, log_variances, 1)[0]) for x in (np.log(qubits), qubits))
    return {
        "power of n": power,
        "factor for each qubit": float(np.exp(rate)),
        "first over last": float(np.exp(log_variances[0] - log_variances[-1])),
    }


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on each ansatz's sampled gradient variance at several qubit counts, with its fitted decay."""
    sizes = (4, 8) if request.quick else (4, 6, 8, 10, 12)
    cases = [(name, n_qubits) for name in _FAMILIES for n_qubits in sizes]
    table = pd.DataFrame(
        [_measure_gradient_variance(*case, request) for case in request.progress(cases, "Sampling gradients")]
    )
    groups = dict(list(table.groupby("ansatz", sort=False)))
    laws = {name: _fit_decay_laws(rows) for name, rows in groups.items()}

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "qubits", "ylabel": "variance of the derivative"})
        plot_log_curves(axes, {name: [(r["qubits"], r["sampled variance"])] for name, r in groups.items()}, "o-")
        axes.plot(table["qubits"], table["predicted"].astype(float), "k+", markersize=10, label="predicted")
        axes.legend()

    method = (
        f"The cost is the sum of ZZ over n, from |+> on every qubit, after {_LAYERS_PER_QUBIT}n layers with uniform "
        "angles. The variance is the mean over the ZZ angles in the middle third of the layers."
    )
    decrease_text = "; ".join(f"{name}, {law['first over last']:.3g}" for name, law in laws.items())
    verdict = [
        "Larocca et al. (2021) report that the variance falls polynomially for TFIM, and exponentially for LTFIM. "
        "They print no values.",
        f"From {sizes[0]} to {sizes[-1]} qubits it falls here by these factors: {decrease_text}.",
    ]
    fits = pd.DataFrame(laws).T.rename_axis("ansatz").reset_index()
    sections = [Section("Gradient variance", [method], table, draw_figure), Section("Fitted laws", table=fits)]
    summary = {"laws": laws, "rows": table.to_dict("records")}
    return Findings("Barren plateaus and the Lie algebra", verdict, sections, summary, tables={"variances.csv": table})
