"""A projected kernel's lead on labels made for it, up to 30 qubits (Huang et al., 2021)."""

from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier

from ketlearn.arrays import Floats, Mask
from ketlearn.feature_maps import HeisenbergMap
from ketlearn.kernels import QSVC, KernelSearch, geometric_difference
from ketlearn.kernels.analysis.geometry import relabel
from ketlearn.kernels.search.candidates import build_kernel_at_decay
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_STEPS, _TIME = 4, 1.0
_REGULARIZATION = 0.01
_RBF_DECAYS = (0.05, 0.2, 0.8, 3.0, 12.0)
_LABEL_NOISE = 0.1
_TRAINING_FRACTION = 0.75
_MODELS = ("projected kernel", "RBF SVM", "random forest")


def _engineer_labels(quantum: Floats, classical: Floats, random: np.random.RandomState) -> Mask:
    """Return the labels that most favour the Gram matrix `quantum` over `classical`, with some replaced at random."""
    labels = relabel(classical, quantum, _REGULARIZATION) > 0
    is_noise = random.uniform(size=len(labels)) < _LABEL_NOISE
    return np.where(is_noise, random.uniform(size=len(labels)) < 0.5, labels)


def _run_trial(n_qubits: int, n_rows: int, seed: int, is_quick: bool) -> list[dict[str, Any]]:
    """Return each model's test accuracy on `n_rows` digits at `n_qubits`: one row for engineered labels,
    one for real.
    """
    random, digits = np.random.RandomState(seed), load_digits()
    sample_indices = random.permutation(len(digits.target))[:n_rows]
    X = PCA(n_qubits - 1, whiten=True, svd_solver="full").fit_transform(digits.data)[sample_indices]
    kernel = build_kernel_at_decay("projected", HeisenbergMap(_STEPS, _TIME, random_state=seed), X)
    gram, classical = kernel(X), [build_kernel_at_decay("rbf", None, X, decay)(X) for decay in _RBF_DECAYS]
    differences = [geometric_difference(classical_gram, gram, _REGULARIZATION) for classical_gram in classical]
    labels = {
        "engineered": _engineer_labels(gram, classical[int(np.argmin(differences))], random),
        "odd or even digit": digits.target[sample_indices] % 2 == 1,
    }
    models = (
        QSVC(kernel, C="auto", probability=False, random_state=seed),
        QSVC(KernelSearch(["rbf"], thorough=not is_quick), probability=False, random_state=seed),
        RandomForestClassifier(30 if is_quick else 300, random_state=seed),
    )
    n_train = round(_TRAINING_FRACTION * n_rows)
    return [
        {"qubits": n_qubits, "labels": name, "g": min(differences)}
        | {
            label: model.fit(X[:n_train], y[:n_train]).score(X[n_train:], y[n_train:])
            for label, model in zip(_MODELS, models, strict=True)
        }
        for name, y in labels.items()
    ]


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings that compare a projected quantum kernel with classical models at several qubit counts.

    Each model is scored on the real labels, and on labels engineered to favour the quantum kernel.
    """
    widths, n_rows, n_trials = ([30], 400, 1) if request.quick else ([5, 10, 20, 30], 800, 3)
    seeds = np.random.RandomState(request.seed).randint(2**31, size=n_trials).tolist()
    trials = request.progress(list(product(widths, seeds)), "Trials")
    results = pd.DataFrame([row for width, seed in trials for row in _run_trial(width, n_rows, seed, request.quick)])
    table = results.groupby(["labels", "qubits"], sort=False, as_index=False).mean().round(3)
    verdict = [
        f"At {widths[-1]} qubits, on the {row['labels']} labels, the projected kernel's test accuracy is "
        f"{row[_MODELS[0]]:.2f} and the better classical model's is {max(row[model] for model in _MODELS[1:]):.2f}."
        for row in table[table["qubits"] == widths[-1]].to_dict("records")
    ]
    verdict.append(
        "Huang et al. (2021) report such a lead on engineered labels. They are made to favour the quantum kernel, and "
        "every state here was simulated exactly, so the lead shows no advantage for a quantum computer."
    )
    method = (
        f"{n_rows} of scikit-learn's digits stand in for the paper's Fashion-MNIST, with one principal component for "
        f"each bond of a Heisenberg chain, which evolves for {_STEPS} Trotter steps. g is the geometric difference "
        f"from the nearest RBF kernel. A quarter of the rows are held out, and each figure is the mean of {n_trials}."
    )

    def draw_figure(figure: Figure) -> None:
        scores = table.melt(["labels", "qubits"], list(_MODELS), "model", "test accuracy")
        for axes, (name, group) in zip(figure.subplots(1, 2, sharey=True), scores.groupby("labels"), strict=True):
            plot_grouped_lines(axes, group, "qubits", "test accuracy", ["model"], title=name)

    section = Section("Test accuracy", [method], table, draw_figure, (8, 3.4))
    return Findings("Projected kernels on engineered labels", verdict, [section], {"rows": table.to_dict("records")})
