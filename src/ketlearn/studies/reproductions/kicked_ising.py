"""IBM's 127-qubit kicked Ising experiment, on one core (Kim et al., 2023)."""

import math
from typing import Any

import numpy as np
import pandas as pd
from qiskit.circuit import Parameter, QuantumCircuit

from ketlearn.backends import Simulator
from ketlearn.backends.model_api import get_max_error, record_simulations
from ketlearn.circuits.program import Pauli
from ketlearn.errors import ResourceError
from ketlearn.feature_maps import as_feature_map
from ketlearn.plotting.style import CLASSICAL, QUANTUM, Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

N_QUBITS = 127
_MIDDLE_QUBIT = 62
_TOLERANCE = 0.01
# From Begušić, Gray and Chan (arXiv:2308.05077), by the kick in units of pi / 16. The first set is exact.
_FIVE_STEPS: dict[float, float] = {1: 0.97983565, 2: 0.90484271, 4: 0.45280387, 6: 0.03726278}
_TWENTY_STEPS = {1: 0.9788, 2: 0.8494, 4: 0.2686}


def list_eagle_edges() -> list[tuple[int, int]]:
    """Return the coupled qubit pairs of IBM's 127-qubit Eagle heavy-hex lattice, in IBM's qubit numbering."""
    columns = [range(14), *[range(15)] * 5, range(1, 15)]
    sites: list[tuple[int, int]] = []
    for row, row_columns in enumerate(columns):
        sites += [(2 * row, column) for column in row_columns]
        sites += [(2 * row + 1, column) for column in range(2 * (row % 2), 15, 4) if row < 6]
    qubit_index = {site: qubit for qubit, site in enumerate(sites)}
    return [
        (qubit_index[r, c], qubit_index[other])
        for r, c in sites
        for other in ((r, c + 1), (r + 1, c))
        if other in qubit_index
    ]


def _build_circuit(n_steps: int) -> QuantumCircuit:
    """Return `n_steps` Trotter steps of the kicked Ising model, with the kick angle as its only parameter."""
    circuit, kick, edges = QuantumCircuit(N_QUBITS), Parameter("h"), list_eagle_edges()
    for _ in range(n_steps):
        circuit.rx(kick, circuit.qubits)
        for edge in edges:
            circuit.rzz(-math.pi / 2, *edge)
    return circuit


def _compute_magnetization(circuit: QuantumCircuit, kicks: list[float], qubits: Any, tolerance: float | None) -> Any:
    """Return, for each of `kicks` in units of pi / 16, the mean <Z> over `qubits`, simulated within `tolerance`."""
    batch = as_feature_map(circuit).encode(math.pi / 16 * np.array(kicks, float)[:, None])
    return Simulator(tolerance=tolerance).expectations(batch, [Pauli((qubit,), "Z") for qubit in qubits]).mean(axis=1)


def _simulate_twenty_steps(circuit: QuantumCircuit, kick: int) -> dict[str, Any]:
    """Return a table row with <Z> of the middle qubit of `circuit` at `kick`, or with the reason that it is too costly.

    Each kick is a separate call, since a tolerance applies to all values of a call and the kicks differ in cost.
    """
    row: dict[str, Any] = {"kick / pi": kick / 16, "ours": None, "published": _TWENTY_STEPS[kick]}
    try:
        with record_simulations() as records:
            (value,) = _compute_magnetization(circuit, [kick], [_MIDDLE_QUBIT], _TOLERANCE)
    except ResourceError as error:
        reason = next(line for line in str(error).splitlines() if "truncated" in line)
        return row | {"estimated error": None, "how": f"refused: the {reason[2:].replace(':', '', 1)}"}
    return row | {"ours": float(value), "estimated error": get_max_error(records), "how": records[0].detail}


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on IBM's 127-qubit kicked Ising experiment, beside the published values.

    The circuit is simulated exactly for 5 Trotter steps, and approximately for 20.
    """
    kicks: list[float] = list(_FIVE_STEPS) if request.quick else np.linspace(0, 8, 17).tolist()
    five_steps = pd.DataFrame({"kick / pi": np.array(kicks) / 16})
    five_steps["ours"] = _compute_magnetization(_build_circuit(5), kicks, range(N_QUBITS), None)
    five_steps["published"] = [_FIVE_STEPS.get(kick, math.nan) for kick in kicks]
    circuit, late_kicks = _build_circuit(20), list(_TWENTY_STEPS)[: 1 if request.quick else None]
    rows = [_simulate_twenty_steps(circuit, kick) for kick in request.progress(late_kicks, "Twenty steps")]
    twenty_steps, compared = pd.DataFrame(rows), five_steps.dropna()
    simulated = twenty_steps.dropna()
    verdict = [
        "After 5 steps, the exact mean magnetization of all 127 qubits differs from the published values by at most "
        f"{(compared['ours'] - compared['published']).abs().max():.1g}."
    ]
    if len(simulated):
        verdict.append(
            f"After 20 steps, with tolerance={_TOLERANCE}, <Z> of qubit {_MIDDLE_QUBIT} is within "
            f"{(simulated['ours'] - simulated['published']).abs().max():.1g} of the published values for kicks up to "
            f"{simulated['kick / pi'].max():g} pi."
        )
    verdict += [f"At a kick of {row['kick / pi']:g} pi it is {row['how']}" for row in rows if row["ours"] is None]
    verdict.append(
        "A step is RX(kick) on every qubit, then RZZ(-pi / 2) on all 144 couplers. The published values are the "
        "classical ones of Begušić, Gray and Chan (arXiv:2308.05077); those for 20 steps are approximate too."
    )

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "kick / pi", "ylabel": "mean <Z> after 5 steps"})
        axes.plot(five_steps["kick / pi"], five_steps["ours"], color=QUANTUM, label="ours")
        axes.scatter(compared["kick / pi"], compared["published"], color=CLASSICAL, zorder=3, label="published")
        axes.legend(frameon=False)

    return Findings(
        "The kicked Ising model on 127 qubits",
        verdict,
        [Section("Five steps, exact", table=compared, draw=draw_figure), Section("Twenty steps", table=twenty_steps)],
        {"five_steps": compared.to_dict("records"), "twenty_steps": rows},
    )
