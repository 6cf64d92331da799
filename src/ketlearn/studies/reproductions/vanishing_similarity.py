"""Kernel variance against width and depth, on to 100 qubits (Suzuki, 2024, Figs. 4.13 and 4.14)."""

from itertools import product

import numpy as np
import pandas as pd

from ketlearn import kernels
from ketlearn.feature_maps import AlternatingMap, HardwareEfficientMap, TensorProductMap
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_LAYOUTS = {
    "tensor product": TensorProductMap,
    "alternating": AlternatingMap,
    "hardware-efficient": HardwareEfficientMap,
}
_KERNELS = {"fidelity": kernels.FidelityKernel, "Fisher": kernels.FisherKernel}
_LAYERS = 3


def _compute_term_variances(
    request: ReproductionRequest, widths: list[int], n_layers: int, repeats: int
) -> pd.DataFrame:
    """Return a table of the variance of one term of the quantum Fisher kernel, beside its analytic values.

    There is a row for each feature map, qubit count in `widths` and layer up to `n_layers`. The term is that of
    the RZ weight on the middle qubit, and its variance is averaged over `repeats` random feature maps.
    """
    random, records = np.random.RandomState(request.seed), []
    for (name, layout), width in request.progress(list(product(_LAYOUTS.items(), widths)), "Fisher terms"):
        terms = [2 * (layer * width + (width - 1) // 2) + 1 for layer in range(n_layers)]
        draws = [
            (layout(n_layers, random_state=random), random.uniform(-np.pi, np.pi, (100, width))) for _ in range(repeats)
        ]
        variances = np.mean([kernels.fisher_term_moments(*draw, terms) for draw in draws], axis=0)[:, 1]
        for layer, variance in enumerate(variances, 1):
            bound = kernels.alternating_fisher_bound(layer).variance
            records.append((name, width, f"layer {layer}", variance, bound, kernels.haar_fisher_term(width).variance))
    return pd.DataFrame(records, columns=["map", "qubits", "term", "variance", "Eq. 4.43", "Eq. 4.41"])


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on how the variance of fidelity and Fisher kernel values decays with the qubit count."""
    widths = [2, 4, 8] if request.quick else [2, 4, 6, 8, 10, 12, 14, 20, 50, 100]
    repeats = 1 if request.quick else 5
    tables, decays = [], []
    for (name, layout), (kernel_name, kernel) in request.progress(
        list(product(_LAYOUTS.items(), _KERNELS.items())), "Kernels"
    ):
        scan = kernels.concentration_scan(kernel(layout(_LAYERS)), widths, repeats=repeats, random_state=request.seed)
        tables.append(scan.table.drop(columns="layers").assign(kernel=kernel_name, map=name))
        decays.append((kernel_name, name, *scan.table["variance"].iloc[[0, -1]], scan.decay[None]))
    table = pd.concat(tables)[["kernel", "map", "qubits", "mean", "variance", "haar_mean", "haar_variance"]]
    bounds = [kernels.alternating_fidelity_bound(n).variance for n in table["qubits"]]
    table["Eq. 4.32"] = np.where(table["kernel"] == "fidelity", bounds, np.nan)
    columns = ["kernel", "map", "variance at 2 qubits", f"at {widths[-1]}", "decay per qubit"]
    summary = pd.DataFrame(decays, columns=columns)
    terms = _compute_term_variances(request, widths[:7], 2 if request.quick else 5, min(repeats, 3))
    ranges = summary.groupby("kernel")["decay per qubit"].agg(["min", "max"])

    def draw_widths(figure: Figure) -> None:
        for axes, part in zip(figure.subplots(1, 2), (table[table["qubits"] <= 14], table), strict=True):
            plot_grouped_lines(axes, part, "qubits", "variance", ["kernel", "map"], yscale="log")

    def draw_terms(figure: Figure) -> None:
        for axes, name in zip(figure.subplots(1, 3, sharey=True), _LAYOUTS, strict=True):
            plot_grouped_lines(
                axes, terms[terms["map"] == name], "qubits", "variance", ["term"], yscale="log", title=name
            )

    return Findings(
        "Vanishing similarity",
        [
            "Each qubit divides the variance by {:.2f} to {:.2f} for the fidelity kernel, and by {:.2f} to {:.2f} for "
            "the Fisher kernel.".format(*ranges.loc["fidelity"], *ranges.loc["Fisher"]),
            f"These are ketlearn's layered maps with {_LAYERS} layers, on 100 uniform rows. Suzuki (2024) prints no "
            "values for these figures; it reports an exponential decay for fidelity and none for Fisher. Its formulas "
            "assume 2-designs, which these circuits are not. In a wide fidelity kernel, a few pairs set the variance.",
        ],
        [
            Section("Fitted decay", table=summary),
            Section(
                "Fig. 4.13",
                ["The Haar columns are Eqs. 4.29 and 4.30, or 4.40 and 4.41."],
                table,
                draw_widths,
                (8, 3.6),
            ),
            Section("Fig. 4.14", ["The term of the RZ weight on the middle qubit."], terms, draw_terms, (8, 3.2)),
        ],
        {"decay": summary.to_dict("records"), "kernels": table.to_dict("records"), "terms": terms.to_dict("records")},
    )
