"""The quantum perceptron, the re-uploading model and deep networks, learning from each other."""

from typing import Any

import pandas as pd

from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.variational import Lessons, dissipative_network, perceptron, reuploading_model, teacher_student

_MODELS = {
    "QP": perceptron,
    "RU": reuploading_model,
    "QP as drawn": lambda: perceptron(variant="figure"),
    "RU as drawn": lambda: reuploading_model(variant="figure"),
    "deep, one copy": dissipative_network,
    "deep, two copies": lambda: dissipative_network(copies=2),
}
# (teacher, student, starts)
_CASES = [
    ("RU", "QP", 1),
    ("RU", "RU", 1),
    ("QP", "RU", 1),
    ("QP", "QP", 1),
    ("RU", "QP", 12),
    ("QP", "RU", 12),
    ("RU as drawn", "QP as drawn", 12),
    ("QP as drawn", "RU as drawn", 12),
    ("RU", "deep, one copy", 1),
    ("RU", "deep, two copies", 1),
]


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Train each student model on labels from its teacher, and tabulate the mean scores."""
    sizes: dict[str, Any] = {"n_teachers": 5, "n_points": 100, "epochs": 8} if request.quick else {"n_teachers": 20}
    rows, results = [], list[Lessons]()
    for teacher, student, starts in request.progress(_CASES, "Teaching"):
        models = _MODELS[teacher](), _MODELS[student]()
        continuous_result, binary_result = (
            teacher_student(*models, labels=labels, n_starts=starts, random_state=request.seed, **sizes)
            for labels in ("continuous", "binary")
        )
        scores = {
            "relative entropy": continuous_result.relative_entropy,
            "loss": continuous_result.loss,
            "accuracy": binary_result.accuracy,
        }
        means = {name: float(values.mean()) for name, values in scores.items()}
        rows.append({"teacher": teacher, "student": student, "starts": starts, **means})
        results.append(continuous_result)

    def format_pair(first: int, second: int, key: str = "relative entropy") -> str:
        return f"{rows[first][key]:.3f} and {rows[second][key]:.3f}"

    verdict = [
        "Under a re-uploading teacher (RU), the perceptron (QP) and RU reach relative entropies of "
        f"{format_pair(0, 1)}; Gratsea and Huembeli (2021) report 0.247 and 0.001. "
        f"Accuracies are {format_pair(0, 1, 'accuracy')}, against about 0.8 and 0.9.",
        f"With the best of 12 starts, QP learning RU and RU learning QP reach {format_pair(4, 5)}. The circuits as the "
        f"paper draws them, which differ from the authors' code, reach {format_pair(6, 7)}.",
        f"Deep networks with one and with two copies of the data learn RU to {format_pair(8, 9)}.",
    ]
    method = (
        f"Means over {sizes['n_teachers']} teachers. Relative entropy and loss come from continuous labels, and "
        "accuracy from binary ones, on new points."
    )
    sections = [
        Section("Students", [method], pd.DataFrame(rows)),
        Section("The perceptron learns the re-uploading model", draw=results[4].plot, size=(7, 2.8)),
        Section("The re-uploading model learns the perceptron", draw=results[5].plot, size=(7, 2.8)),
    ]
    return Findings("Teachers and students", verdict, sections, {"pairs": rows})
