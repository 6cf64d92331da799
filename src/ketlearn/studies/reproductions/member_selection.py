"""Members chosen by their capacity profile against a random choice (an open problem of Suzuki, 2024)."""

import numpy as np
import pandas as pd

from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.reservoirs import ReservoirEnsemble, ReservoirRegressor, diverse_ensemble, nrmse, select_members
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings that compare reservoir ensembles chosen by `select_members` with random ensembles.

    The score is the test NRMSE on NARMA2, NARMA5 and NARMA10.
    """
    n_train, n_pool, sizes, n_draws = (1500, 30, [3], 4) if request.quick else (5000, 200, [3, 10, 25], 40)
    pool = diverse_ensemble(n_pool, random_state=request.seed)
    random, rows = np.random.default_rng(request.seed), []
    for order in request.progress([2, 5, 10], "Tasks"):
        u, y = narma(2 * n_train, order, random_state=request.seed)
        ranked = select_members(pool, u[:n_train], y[:n_train], max(sizes)).members
        for size in sizes:
            draws = [[pool.members[k] for k in random.permutation(n_pool)[:size]] for _ in range(n_draws)]
            models = (ReservoirRegressor(ReservoirEnsemble(m), scale_inputs=False) for m in [ranked[:size], *draws])
            fitted = (model.fit(u[:n_train], y[:n_train]) for model in models)
            selected_error, *random_errors = (
                nrmse(y[n_train:], model.predict(u[n_train:], u[:n_train])) for model in fitted
            )
            rows.append(
                (
                    f"NARMA{order}",
                    size,
                    selected_error,
                    float(np.median(random_errors)),
                    min(random_errors),
                    sum(selected_error < error for error in random_errors),
                )
            )
    table = pd.DataFrame(rows, columns=["task", "members", "chosen", "random median", "random best", "draws beaten"])
    verdict = (
        f"Members were chosen from {n_pool} on {n_train:,} steps, and scored by NRMSE on the next {n_train:,}. "
        f"They beat {table['draws beaten'].sum()} of {n_draws * len(table)} random choices of as many members. "
        "Suzuki (2024) poses the problem and prints no values."
    )
    return Findings(
        "Choosing members by capacity",
        [verdict],
        [Section("Test errors", table=table)],
        {"rows": table.to_dict("records")},
    )
