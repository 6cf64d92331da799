"""Minimum accuracy, colour maps and kernel sums (Suzuki, 2024, Tables 4.2-4.4, Figs. 4.6-4.10)."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.model_selection import StratifiedKFold, cross_validate

from ketlearn import datasets
from ketlearn.datasets.synthetic.shapes import LabelledData
from ketlearn.feature_maps import IQPMap
from ketlearn.feature_maps.interacting import ENCODINGS
from ketlearn.kernels import QSVC, AlignedKernel, FidelityKernel, Kernel, minimum_accuracy, pauli_coefficients
from ketlearn.plotting.kernels import plot_coefficient_maps, square_grid
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

# By data set, then in the order of Eqs. 4.9 to 4.13: training, test and minimum accuracy.
_PRINTED = {
    "circle": [(1.00, 0.97, 0.99), (1.00, 0.96, 0.99), (1.00, 1.00, 0.99), (1.00, 1.00, 0.99), (1.00, 1.00, 0.99)],
    "exp": [(0.91, 0.83, 0.77), (0.93, 0.89, 0.76), (0.97, 0.92, 0.86), (0.98, 0.88, 0.88), (0.94, 0.92, 0.81)],
    "moon": [(0.85, 0.85, 0.83), (0.96, 0.87, 0.80), (0.91, 0.86, 0.89), (1.00, 0.92, 0.89), (0.98, 0.87, 0.85)],
    "xor": [(1.00, 0.99, 0.99), (0.97, 0.96, 0.91), (0.93, 0.91, 0.85), (0.95, 0.89, 0.84), (0.93, 0.88, 0.78)],
}
# Eq. 4.9 plus each of the others: training and test accuracy.
_PRINTED_SUMS = {
    "moon": [(1.00, 0.95), (0.94, 0.90), (1.00, 0.98), (1.00, 0.96)],
    "exp": [(0.96, 0.92), (0.93, 0.90), (0.95, 0.88), (0.95, 0.92)],
}
# Suzuki (2024) has 1e10, at which libsvm does not finish on data that is not separable.
_HARD_MARGIN_C = 1e4


def _cross_validate_kernel(kernel: Kernel, data: LabelledData, seed: int) -> tuple[float, float]:
    """Return the mean training and test accuracy of a hard-margin SVM on `kernel`, over 5 folds of `data`."""
    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    model = QSVC(kernel, _HARD_MARGIN_C, probability=False)
    scores = cross_validate(model, *data, cv=folds, return_train_score=True, error_score="raise")
    return scores["train_score"].mean().round(2), scores["test_score"].mean().round(2)


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings with the SVM accuracy of each `IQPMap` encoding's kernel, beside the published values.

    Each encoding's kernel is scored on each synthetic data set, alone and summed with the product encoding's
    kernel.
    """
    names = ["moon"] if request.quick else list(_PRINTED)
    kernels = {name: FidelityKernel(IQPMap(name)) for name in ENCODINGS}
    single_rows, sum_rows = [], []
    for name in request.progress(names, "Data sets"):
        data = getattr(datasets, f"make_{name}")(100, request.seed)
        for (encoding, kernel), printed in zip(kernels.items(), _PRINTED[name], strict=True):
            computed = (
                *_cross_validate_kernel(kernel, data, request.seed),
                minimum_accuracy(kernel.feature_map, *data).accuracy,
            )
            single_rows.append((name, encoding, *np.column_stack([computed, printed]).ravel()))
        for encoding, pair in zip(list(kernels)[1:], _PRINTED_SUMS.get(name, []), strict=False):
            kernel_sum = kernels["product"] + kernels[encoding]
            equal, learned = (
                _cross_validate_kernel(kernel, data, request.seed) for kernel in (kernel_sum, AlignedKernel(kernel_sum))
            )
            sum_rows.append((name, f"product + {encoding}", *np.column_stack([equal, pair]).ravel(), learned[1]))

    columns = ["data", "encoding", "training", "printed training", "test", "printed test"]
    table = pd.DataFrame(single_rows, columns=[*columns, "minimum", "printed minimum"])
    sum_table = pd.DataFrame(sum_rows, columns=[*columns, "test, learned weights"])
    n_bounded = int((table["minimum"] <= table["training"] + 0.005).sum())
    correlation = float(spearmanr(table["minimum"], table["training"])[0]) if table["training"].nunique() > 1 else None
    product_scores = table[table["encoding"] == "product"].set_index("data")["test"]
    n_better = int((sum_table["test"].to_numpy() >= product_scores[sum_table["data"]].to_numpy()).sum())
    figure_sections = [
        Section(
            f"Fig. 4.{number}: {name}",
            ["Labels are Qiskit's: the right letter is the qubit of the first column, which runs across."],
            draw=partial(plot_coefficient_maps, coefficients=pauli_coefficients(IQPMap(name), square_grid())),
            size=(6, 5.5),
        )
        for number, name in enumerate(list(kernels)[: 1 if request.quick else None], 6)
    ]
    return Findings(
        "Analysis and synthesis of feature maps",
        [
            "Suzuki (2024) does not publish the points, so these are generated sets of the same shapes, with "
            "exact kernels and C = 10,000. Compare trends, not digits.",
            f"Minimum accuracy is at most the training accuracy in {n_bounded} of {len(table)} cases. A sum tests at "
            f"least as well as the product encoding alone in {n_better} of {len(sum_table)}.",
        ],
        [Section("Tables 4.2 and 4.3", table=table), Section("Table 4.4", table=sum_table), *figure_sections],
        {"singles": table.to_dict("records"), "sums": sum_table.to_dict("records"), "rank_correlation": correlation},
    )
