"""The findings of `ketlearn screen`."""

import math
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.backends import NominalDevice
from ketlearn.datasets import TableEncoder
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.kernels import QSVC, QSVR, BoundedScaler
from ketlearn.kernels.quantum.base import copy_with_backend
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.plotting.kernels import plot_screening
from ketlearn.studies.findings import Findings, Progress, Section, hide_progress
from ketlearn.studies.number_formatting import format_count, format_number
from ketlearn.studies.tables.code_generation import CodeGenerator, wrap_code_line
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.kernel_sections import unwrap_exponential
from ketlearn.studies.tables.screening import SCREEN_ROW_COUNT, ScreenedMap, ScreeningResult, screen_maps

_TOP_MAP_COUNT = 8
# Shuffled labels themselves vary by about this much on 200 rows.
_MIN_EXCESS_ACCURACY = 0.05

_METHOD_TEXT = (
    "Maps are ranked by the sum of two ranks: minimum accuracy above shuffled labels, and centred alignment with the "
    "labels. Concentrated kernels come last. Each map is shown with its best aligned kernel.",
    "Minimum accuracy tries Pauli strings on one or two qubits, neighbours only in a wide map. Shots are for each "
    "circuit, so that shot noise is a tenth of the entries' spread. g is the geometric difference from the closest "
    "of six classical kernels; s is the model complexity, where lower is better.",
)


def _generate_model_code(kernel: Any, task: str) -> str:
    """Return Python source that constructs an SVM on `kernel` for `task`."""
    generator = CodeGenerator()
    model = generator.format_value((QSVC if task == CLASSIFICATION else QSVR)(kernel, standardize=True))
    return "\n".join([*generator.list_import_lines(), "", wrap_code_line(f"model = {model}")])


def _make_table_row(rank: int, entry: ScreenedMap) -> dict[str, Any]:
    """Return the row of maps.csv for the screened map `entry`, at position `rank` from 1."""
    return {
        "rank": rank,
        "map": entry.design,
        "scale": entry.feature_map.scale,
        "kernel": type(unwrap_exponential(entry.kernel)).__name__.removesuffix("Kernel"),
        "minimum accuracy": round(entry.minimum_accuracy, 3),
        "above shuffled": round(entry.excess, 3),
        "alignment": round(entry.alignment, 3),
        "variance": float(f"{entry.variance:.2g}"),
        "concentrated": "yes" if entry.is_concentrated else "no",
        "shots": int(entry.shots) if entry.shots < 1e9 else entry.shots,
        "g": round(entry.geometric_difference, 1),
        "s": round(entry.model_complexity),
    }


def _is_advantage_plausible(entry: ScreenedMap, screening: ScreeningResult, n_rows: int) -> bool:
    """Return whether `entry`, screened on `n_rows` rows, is not concentrated and passes both tests of Huang et al.

    It needs a large geometric difference from every classical kernel, and a lower model complexity on the labels.
    """
    is_different = entry.geometric_difference > math.sqrt(n_rows) / 4
    is_simpler = 2 * entry.model_complexity < min(screening.classical_complexity, n_rows)
    return is_different and is_simpler and not entry.is_concentrated


def screen_table(data: TableData, seed: int = 0, progress: Progress = hide_progress) -> Findings:
    """Rank the candidate feature maps on a sample of `data`, without training, and return the findings."""
    X = BoundedScaler().fit_transform(
        TableEncoder(task=data.task, random_state=seed).fit_transform(data.features, data.y)
    )
    y = pd.factorize(data.y)[0] if data.task == CLASSIFICATION else data.y
    distinct = np.unique(data.originals)
    classes = y[distinct] if data.task == CLASSIFICATION else None
    rows = distinct[sample_rows(len(distinct), SCREEN_ROW_COUNT, seed, classes=classes)]
    if np.ptp(y[rows]) == 0:
        raise ValueError(f"{data.target!r} is the same in all {len(rows)} sampled rows. Try --task classification.")
    screening = screen_maps(X[rows], y[rows], seed, progress)

    best = screening.ranked[0]
    table = pd.DataFrame([_make_table_row(rank, entry) for rank, entry in enumerate(screening.ranked, 1)])
    device = NominalDevice()
    usage = copy_with_backend(best.kernel, device).usage(X, len(X) * (len(X) + 1) // 2)
    ranking_text = (
        f"It ranks first of {len(table)} maps, screened on {len(rows)} rows at {format_count(X.shape[1], 'qubit')}. "
        f"Thresholds on single Pauli strings already classify {best.minimum_accuracy:.1%} of those rows (its minimum "
        f"accuracy), {100 * best.excess:+.1f} points against shuffled labels. Its kernel's alignment with the labels "
        f"is {best.alignment:.2f}, and the best classical kernel's is {screening.classical_alignment:.2f}."
    )
    if best.excess < _MIN_EXCESS_ACCURACY:
        ranking_text += " That is within what shuffled labels give, so this ranking may be noise."
    cost_text = (
        f"On {device.name} it would need about {format_number(best.shots)} shots for each circuit, and "
        f"{usage.circuits:,} circuits to train on all {len(X):,} rows: {format_number(best.shots * usage.circuits)} "
        "shots in all."
    )
    promising = [entry for entry in screening.ranked if _is_advantage_plausible(entry, screening, len(rows))]
    advantage_text = (
        "No quantum advantage is plausible here: no map is both geometrically far from the classical kernels "
        "and clearly better suited to these labels."
    )
    if promising:
        advantage_text = (
            f"{len(promising)} of the maps came out far from the classical kernels and better suited to these labels, "
            "so a gain in accuracy is plausible. It would be no quantum advantage, since they were all simulated "
            "cheaply."
        )
    points = [(screened.alignment, screened.excess, screened.is_concentrated) for screened in screening.ranked]
    top_maps = table.head(_TOP_MAP_COUNT)[["map", "scale", "kernel", "above shuffled", "alignment", "shots"]]
    usage_note = (
        "Give it the columns that TableEncoder makes. Screening trains nothing, so test the choice on other rows."
    )
    return Findings(
        title=f"Feature maps for {data.target} in {data.name}",
        headline=f"Try the {table['kernel'][0]} kernel on this map first: {best.design}, scale {table['scale'][0]:g}.",
        verdict=[ranking_text, advantage_text, data.describe_data(), cost_text],
        sections=[
            Section(
                "The best maps",
                ["Each point is a map. Higher and further right is better."],
                table=top_maps,
                draw=lambda f: plot_screening(f.subplots(), points, screening.classical_alignment),
            ),
            Section(
                "In Python",
                [usage_note],
                listing=_generate_model_code(best.kernel, data.task),
            ),
            Section("Every map", _METHOD_TEXT, table.drop(columns=["rank", "variance"])),
        ],
        summary={
            "task": data.task,
            "n_rows": len(X),
            "n_features": data.features.shape[1],
            "n_qubits": X.shape[1],
            "n_screened_rows": len(rows),
            "metric": "alignment",
            "score": best.alignment,
            "baselines": {"classical_kernel": screening.classical_alignment},
            "best": CodeGenerator().format_value(best.kernel),
            "shots": best.shots,
            "circuits": usage.circuits,
            "advantage_plausible": bool(promising),
            "maps": table.to_dict("records"),
            "seed": seed,
        },
        tables={"maps.csv": table},
    )
