"""NARMA by linear regression on the input (Suzuki, 2024, Table 5.1)."""

import numpy as np
import pandas as pd

from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._reservoirs import compute_sine_nmse, make_sine_task

_PRINTED = {2: 1.8e-5, 5: 2.6e-3, 10: 9.7e-4}


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Compute the NMSE of a linear regression on each NARMA task's input, beside the published values."""
    rows = []
    for order, printed in _PRINTED.items():
        u, *targets = make_sine_task(order)
        rows.append((f"NARMA{order}", printed, *compute_sine_nmse(u[:, None], np.column_stack(targets)).tolist()))
    table = pd.DataFrame(rows, columns=["task", "printed", "y(t) on u(t)", "y(t+1) on u(t)"])
    verdict = (
        "The text describes regressing y(t+1) on u(t), but does not say where t and y start; here both start at 0. "
        "Both alignments are shown, as NMSE (Eq. 5.13) on steps 81 to 100."
    )
    return Findings(
        "NARMA by linear regression", [verdict], [Section("Table 5.1", table=table)], {"rows": table.to_dict("records")}
    )
