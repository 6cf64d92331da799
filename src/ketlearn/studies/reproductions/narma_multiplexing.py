"""NARMA2 by 25 and 130 multiplexed reservoirs, and by ketlearn's default (Suzuki, 2024, section 5.2.4)."""

import pandas as pd

from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.reservoirs import EchoStateNetwork, Reservoir, ReservoirRegressor, nrmse
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._reservoirs import MEMBER_SELECTION_NOTE, sample_damped_ensemble


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Compute the test NRMSE of each reservoir on NARMA2, beside the published values."""
    washout, n_train = (200, 1500) if request.quick else (9998, 20_000)
    u, y = narma(washout + 2 * n_train, random_state=request.seed)
    systems: list[tuple[str, float | None, Reservoir | str]] = [
        ("25 noise combinations", 0.21, sample_damped_ensemble(25, request.seed)),
        ("130 noise combinations", 0.11, sample_damped_ensemble(130, request.seed)),
        ("default ensemble, 130 pairs", None, "auto"),
        ("echo state network, 390 nodes, untuned", None, EchoStateNetwork(390, 0.6, 0.3, random_state=request.seed)),
    ]
    rows, test_start = [], washout + n_train
    for name, printed, reservoir in request.progress(systems, "Systems"):
        model = ReservoirRegressor(reservoir, washout, random_state=request.seed).fit(u[:test_start], y[:test_start])
        rows.append((name, printed, nrmse(y[test_start:], model.predict(u[test_start:], history=u[:test_start]))))
    table = pd.DataFrame(rows, columns=["reservoir", "printed NRMSE", "NRMSE"])
    verdict = (
        f"After {washout:,} steps of washout and {n_train:,} of training, the lowest error on the next {n_train:,} "
        f"is that of the {table.reservoir[table.NRMSE.idxmin()]}. {MEMBER_SELECTION_NOTE} The muscle data is not "
        "published."
    )
    return Findings(
        "NARMA2 by spatial multiplexing",
        [verdict],
        [Section("Section 5.2.4", table=table)],
        {"rows": table.to_dict("records")},
    )
