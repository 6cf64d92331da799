"""gCANS, iCANS, SGD-DS and Adam to chemical accuracy, on H2 or on the Hamiltonian in --data."""

from typing import Any

import numpy as np
import pandas as pd
from qiskit.quantum_info import SparsePauliOp
from scipy.sparse.linalg import eigsh

from ketlearn.backends import Cost
from ketlearn.datasets.io.hamiltonians import hydrogen, read_hamiltonian
from ketlearn.errors import ResourceError
from ketlearn.plotting.style import Figure
from ketlearn.plotting.variational import plot_log_curves
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.variational import GCANS, ICANS, SGDDS, Adam, EnergyResult, energy_ansatz, hardware_cost, minimize_energy

CHEMICAL_ACCURACY = 1.6e-3
_MAX_QUBIT_COUNT = 14
_MAX_LAYER_COUNT = 10
# Amplitude updates for all the runs of one optimiser: about ten seconds.
_MAX_AMPLITUDE_UPDATES = 4e10
_PUBLISHED = {"gCANS": (353, 1.4e7), "iCANS": (3015, 4.6e7), "SGD-DS": (853, 3.5e7), "Adam": (1450, 8.7e7)}


def _compute_ground_energy(hamiltonian: SparsePauliOp) -> float:
    """Return the lowest eigenvalue of `hamiltonian`. Raise ResourceError above `_MAX_QUBIT_COUNT` qubits."""
    if hamiltonian.num_qubits > _MAX_QUBIT_COUNT:
        raise ResourceError(
            f"The Hamiltonian has {hamiltonian.num_qubits} qubits, and this study takes at most {_MAX_QUBIT_COUNT}. "
            "Call minimize_energy from Python."
        )
    if hamiltonian.num_qubits < 8:
        return float(np.linalg.eigvalsh(hamiltonian.to_matrix())[0])
    return float(eigsh(hamiltonian.to_matrix(sparse=True), 1, which="SA", return_eigenvectors=False)[0])


def _compute_dollars_and_hours(cost: Cost) -> tuple[float, float]:
    """Return the price of `cost` in dollars at the rates of the paper's Table I, and its device time in hours."""
    return cost.price(per_circuit=0.3, per_shot=0.00035), cost.seconds / 3600


def _summarize_runs(name: str, runs: list[EnergyResult], ground_energy: float, term_count: int) -> dict[str, Any]:
    """Return a table row of the median costs, and error from `ground_energy`, over the `runs` of optimizer `name`.

    Costs follow the paper's formula for a Hamiltonian of `term_count` non-identity terms.
    """
    run_rows = []
    for run in runs:
        dollars, hours = _compute_dollars_and_hours(hardware_cost(term_count, run.n_iterations, run.shots))
        run_rows.append((run.n_iterations, run.shots, dollars, hours, run.energy - ground_energy))
    medians = np.median(run_rows, axis=0).tolist()
    converged_count = sum(run.stopped_by == "target" for run in runs)
    names = ("iterations", "shots", "dollars", "hours", "error")
    return {"optimiser": name, "reached": f"{converged_count} of {len(runs)}", **dict(zip(names, medians, strict=True))}


def _build_published_section() -> Section:
    """Return the report section with the paper's iterations and shots, and their costs."""
    rows = [
        (name, *counts, *_compute_dollars_and_hours(hardware_cost(123, *counts))) for name, counts in _PUBLISHED.items()
    ]
    text = "Table I's means for He2+, with the costs that its formulas give for 123 terms. It does not name the ansatz."
    return Section(
        "Published", [text], pd.DataFrame(rows, columns=["optimiser", "iterations", "shots", "dollars", "hours"])
    )


def _describe_best_optimizers(rows: list[dict[str, Any]], runs: dict[str, list[EnergyResult]]) -> str:
    """Return a sentence on the cheapest optimizers in `rows`, among those that converged in most of their `runs`."""
    converged_rows = [
        row for row in rows if 2 * sum(r.stopped_by == "target" for r in runs[row["optimiser"]]) > len(runs["gCANS"])
    ]
    if not converged_rows:
        return "No optimiser reached chemical accuracy in most of its starts."
    best = {
        key: min(converged_rows, key=lambda row: row[key])["optimiser"] for key in ("iterations", "shots", "dollars")
    }
    return (
        f"Of the optimisers that reached it in most starts, {best['iterations']} took the fewest iterations, "
        f"{best['shots']} the fewest shots, and {best['dollars']} would cost least. In the paper, gCANS wins all three."
    )


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Minimize the energy with each optimizer from the same random starts, and compare their costs."""
    if request.data is not None and request.data.is_dir():
        raise ValueError(f"--data must be one Hamiltonian file, but {request.data} is a directory.")
    hamiltonian = hydrogen() if request.data is None else read_hamiltonian(request.data)
    ground_energy, layers = _compute_ground_energy(hamiltonian), min(2 * hamiltonian.num_qubits, _MAX_LAYER_COUNT)
    ansatz = energy_ansatz(hamiltonian, layers)
    coefficients = [value for pauli_string, value in hamiltonian.simplify(0).to_list() if pauli_string.strip("I")]
    coefficient_norm = sum(map(abs, coefficients)) or 1.0
    optimizers = {  # As published: a shot reads one Pauli string.
        "gCANS": GCANS(bias=1e-6, sampling="terms", averaging=False),
        "iCANS": ICANS(sampling="terms"),
        "SGD-DS": SGDDS(sampling="terms"),
        "Adam": Adam(0.1 / coefficient_norm, shots=500, sampling="terms"),
    }
    affordable_iterations = int(
        _MAX_AMPLITUDE_UPDATES / (2 * ansatz.num_parameters * (len(hamiltonian) + ansatz.size()) << ansatz.num_qubits)
    )
    n_starts = 2 if request.quick else max(1, min(10, affordable_iterations // 4000))
    max_iterations = (
        max(1, min(150, affordable_iterations // 20)) if request.quick else max(5, min(4000, affordable_iterations))
    )

    runs: dict[str, list[EnergyResult]] = {name: [] for name in optimizers}
    seeds = np.random.default_rng(request.seed).integers(2**31, size=n_starts).tolist()
    kwargs: dict[str, Any] = {"target": ground_energy + CHEMICAL_ACCURACY, "tol": 0, "max_iterations": max_iterations}
    for seed, name in request.progress([(seed, name) for seed in seeds for name in optimizers], "Minimising"):
        runs[name].append(minimize_energy(hamiltonian, ansatz, optimizers[name], random_state=seed, **kwargs))
    rows = [_summarize_runs(name, results, ground_energy, len(coefficients)) for name, results in runs.items()]

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "shots", "ylabel": "error in the energy", "xscale": "log"})
        curves = {
            name: [(r.history["shots"][1:], (r.history["energy"][1:] - ground_energy).clip(1e-12)) for r in results]
            for name, results in runs.items()
        }
        plot_log_curves(axes, curves)
        axes.axhline(CHEMICAL_ACCURACY, color="black", linestyle=":", linewidth=1)

    method = (
        f"Medians over {n_starts} random starts, the same for each optimiser, of at most {max_iterations:,} "
        f"iterations, on {layers} layers of rotations between CX chains. A run that missed counts with what it had "
        "spent."
    )
    molecule = "H2" if request.data is None else request.data.name
    goal = (
        f"The goal is an exact energy within 1.6 millihartree of {ground_energy:.8f}, the lowest eigenvalue in any "
        "sector."
    )
    return Findings(
        f"Shot-frugal optimisers on {molecule}",
        [goal, _describe_best_optimizers(rows, runs)],
        [Section("Iterations and shots", [method], pd.DataFrame(rows), draw_figure), _build_published_section()],
        {"ground_energy": ground_energy, "optimizers": rows},
    )
