"""NARMA by echo state networks of 2 to 50 nodes (Suzuki, 2024, Table 5.2)."""

import numpy as np
import pandas as pd

from ketlearn.arrays import Floats
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._reservoirs import compute_sine_nmse, make_sine_task

_NODE_COUNTS = (2, 5, 10, 20, 50)
# For each size: the global average and the global minimum of the NMSE.
_PRINTED = {
    2: ((1.3e-5, 8.9e-6), (3.5e-6, 1.4e-6), (7.6e-7, 1.5e-7), (1.7e-7, 2.4e-8), (1.9e-7, 2.1e-9)),
    5: ((1.8e-3, 1.5e-3), (4.9e-4, 2.1e-4), (1.1e-4, 2.7e-5), (1.9e-5, 4.3e-6), (1.2e-5, 2.4e-6)),
    10: ((1.3e-3, 1.2e-3), (7.7e-4, 5.7e-4), (4.2e-4, 2.6e-4), (2.6e-4, 1.8e-4), (1.0e-4, 4.9e-5)),
}


def _compute_states(u: Floats, n_nodes: int, radii: Floats, random: np.random.Generator) -> Floats:
    """Return the states of a random echo state network on the inputs `u`, of shape (radii, steps, `n_nodes`).

    The network is that of Suzuki (2024, Eq. 5.14), scaled to each spectral radius in `radii`.
    """
    recurrent, input_weights = random.normal(size=(n_nodes, n_nodes)), random.uniform(-1, 1, n_nodes)
    recurrent /= np.abs(np.linalg.eigvals(recurrent)).max()
    states = [np.zeros((len(radii), n_nodes))]
    for value in u:
        states.append(np.tanh(radii[:, None] * states[-1] @ recurrent + input_weights * value))
    return np.stack(states[1:], axis=1)


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings with the NMSE of random echo state networks on NARMA tasks, beside the published values.

    Each network size is evaluated over a grid of spectral radii.
    """
    n_trials, n_radii = (3, 5) if request.quick else (100, 100)
    radii, random = np.linspace(0, 1, n_radii + 1)[1:], np.random.default_rng(request.seed)
    u, rows = make_sine_task(2)[0], []
    targets = [make_sine_task(order)[1] for order in _PRINTED]
    for size_index, n_nodes in enumerate(request.progress(_NODE_COUNTS, "Network sizes")):
        trials = [
            compute_sine_nmse(_compute_states(u, n_nodes, radii, random), np.column_stack(targets))
            for _ in range(n_trials)
        ]
        for order, errors in zip(_PRINTED, np.moveaxis(np.array(trials), 2, 0), strict=True):
            by_radius, (average, minimum) = errors.mean(axis=0), _PRINTED[order][size_index]
            rows.append(
                (
                    order,
                    n_nodes,
                    average,
                    float(errors.mean()),
                    minimum,
                    float(by_radius.min()),
                    radii[by_radius.argmin()],
                )
            )
    columns = ["NARMA", "nodes", "printed average", "average", "printed minimum", "minimum", "at radius"]
    table = pd.DataFrame(sorted(rows), columns=columns)
    ratio = float(np.median(table["minimum"] / table["printed minimum"]))
    verdict = (
        f"NMSE over {n_trials} networks and {n_radii} spectral radii. The minimum is the best radius's mean, chosen on "
        f"the test steps as in Suzuki (2024); ours is typically {ratio:.2g} times the printed one. Suzuki (2024) "
        "does not give the weights' distributions: here they are Gaussian inside, "
        "and uniform in [-1, 1] from the input."
    )
    return Findings(
        "NARMA by echo state networks",
        [verdict],
        [Section("Table 5.2", table=table)],
        {"rows": table.to_dict("records")},
    )
