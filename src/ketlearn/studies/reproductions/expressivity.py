"""Fourier spectra, and the sine task on to 100 qubits (Suzuki, 2024, Figs. 4.15 and 4.16)."""

import warnings
from itertools import product

import numpy as np
import pandas as pd

from ketlearn.datasets import make_sine
from ketlearn.errors import ConcentrationWarning
from ketlearn.feature_maps import AlternatingMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel, fourier_spectrum
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import ACCENT, QUANTUM, Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_KERNELS = {"fidelity": FidelityKernel, "Fisher": FisherKernel}


def _build_spectra_section(seed: int, sizes: list[tuple[int, int]]) -> Section:
    """Return the report section on the Fourier spectra of the fidelity and Fisher kernels.

    `sizes` lists the (qubit count, layer count) of each feature map.
    """
    amplitudes = {
        (n, layers): [
            np.abs(fourier_spectrum(kernel(AlternatingMap(layers, n, random_state=seed))).coefficients).ravel()
            for kernel in _KERNELS.values()
        ]
        for n, layers in sizes
    }
    counts = [(*size, *(int((a > 1e-10).sum()) for a in pair)) for size, pair in amplitudes.items()]

    def draw_figure(figure: Figure) -> None:
        panels = figure.subplots(-(-len(sizes) // 3), min(3, len(sizes)), squeeze=False, sharex=True, sharey=True)
        for axes, ((n, layers), pair) in zip(panels.ravel(), amplitudes.items(), strict=True):
            for values, name, colour in zip(pair, _KERNELS, (QUANTUM, ACCENT), strict=True):
                axes.plot(
                    np.where(values > 1e-10, values, np.nan),
                    ".",
                    markersize=2,
                    color=colour,
                    label=name,
                    rasterized=True,
                )
            axes.set(title=f"{n} qubits, {layers} layers", yscale="log")
        panels[0, 0].legend(frameon=False, markerscale=4)

    table = pd.DataFrame(counts, columns=["qubits", "layers", *_KERNELS])
    return Section(
        "Fig. 4.15", ["Non-zero coefficients among the 625 with frequencies up to 12."], table, draw_figure, (8, 6)
    )


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on the fidelity and Fisher kernels: sine task scores by qubit count, and Fourier spectra."""
    widths = [2, 8] if request.quick else [2, 4, 6, 8, 10, 12, 14, 20, 30, 50, 100]
    seeds = range(request.seed, request.seed + (1 if request.quick else 3))
    records = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConcentrationWarning)  # Concentration is what is being shown.
        for width, (name, kernel) in request.progress(list(product(widths, _KERNELS.items())), "Widths"):
            scores = []
            for seed in seeds:
                X, y = make_sine(200, random_state=seed % 2**32)
                model = QSVC(kernel(AlternatingMap(4, width, random_state=seed % 2**32)), probability=False)
                scores.append(model.fit(X[:100], y[:100]).score(X[100:], y[100:]))
            records.append((name, width, round(float(np.mean(scores)), 3)))
    table = pd.DataFrame(records, columns=["kernel", "qubits", "test accuracy"])
    accuracies = table.pivot(index="qubits", columns="kernel", values="test accuracy").reset_index()
    spectra = _build_spectra_section(
        request.seed, [(1, 2), (2, 2)] if request.quick else list(product((1, 2, 3), (2, 3, 4)))
    )
    assert spectra.table is not None

    def draw_figure(figure: Figure) -> None:
        plot_grouped_lines(figure.subplots(), table, "qubits", "test accuracy", ["kernel"], xscale="log")

    return Findings(
        "Expressivity and the sine task",
        [
            f"At {widths[-1]} qubits the Fisher kernel scores {accuracies['Fisher'].iloc[-1]:.2f} and the fidelity "
            f"kernel {accuracies['fidelity'].iloc[-1]:.2f}. Suzuki (2024) prints no values, but shows Fisher steady "
            "and fidelity failing by 14 qubits, on circuits that are not published.",
        ],
        [
            Section(
                "Fig. 4.16",
                ["Four alternating layers; 100 training and 100 test points; C = 1."],
                accuracies,
                draw_figure,
            ),
            spectra,
        ],
        {"accuracy": accuracies.to_dict("records"), "non_zero_coefficients": spectra.table.to_dict("records")},
    )
