"""Accuracy on real tables, with default settings, and the time of whole commands."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.stats import spearmanr
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.model_selection import KFold, StratifiedKFold, cross_val_score

from benchmarks.harness import get_data_directory, run_command
from ketlearn.datasets import TableEncoder, read_table
from ketlearn.kernels import QSVC, QSVR, BoundedScaler
from ketlearn.studies.tables.data import prepare_table
from ketlearn.studies.tables.fit import fit_table
from ketlearn.studies.tables.kernel_learner import KernelLearner
from ketlearn.studies.tables.screening import screen_maps


def load_real_tables():
    yield prepare_table(load_breast_cancer(as_frame=True).frame, "breast cancer", "target")
    yield prepare_table(load_wine(as_frame=True).frame, "wine", "target")
    for name, target in [
        ("penguins", "species"),
        ("ionosphere", "last"),
        ("banknote_authentication", "last"),
        ("winequality-red", "quality"),
    ]:
        yield prepare_table(read_table(get_data_directory() / "tabular" / f"{name}.csv"), name, target)


def bench_accuracy():
    """Report the scores of `ketlearn fit`, averaged over seeds 0, 1 and 2."""
    for data in load_real_tables():
        summaries = [fit_table(data, KernelLearner(), seed).summary for seed in range(3)]
        scores = pd.DataFrame([{"quantum": s["score"], **s["baselines"]} for s in summaries])
        model_names = ["quantum", "unentangled", "rbf_svm", "linear", "forest", "gradient_boosting"]
        differences = scores["quantum"] - scores["rbf_svm"]
        yield {
            "table": data.name,
            "qubits": summaries[0]["n_qubits"],
            **scores[model_names].mean(),
            "worst gap to RBF": differences.min(),
        }


def bench_ranking():
    """Screen 200 rows, then cross-validate each map's kernel on up to 500 others, or all of a small table."""
    for data in load_real_tables():
        X = BoundedScaler().fit_transform(TableEncoder().fit_transform(data.features))
        order = np.random.default_rng(0).permutation(len(X))
        ranked = screen_maps(X[order[:200]], data.y[order[:200]]).ranked
        is_classification = data.task == "classification"
        model, folds = (QSVC(C=3, probability=False), StratifiedKFold(5)) if is_classification else (QSVR(), KFold(5))
        validation_indices = order[200:700] if len(X) >= 500 else order
        with warnings.catch_warnings(action="ignore"):
            scores = [
                cross_val_score(
                    model.set_params(kernel=entry.kernel), X[validation_indices], data.y[validation_indices], cv=folds
                ).mean()
                for entry in ranked
            ]
        yield {
            "table": data.name,
            "Spearman: minimum accuracy": spearmanr([entry.minimum_accuracy for entry in ranked], scores)[0],
            "above shuffled": spearmanr([entry.excess for entry in ranked], scores)[0],
            "alignment": spearmanr([entry.alignment for entry in ranked], scores)[0],
            "overall rank": spearmanr(-np.arange(len(ranked)), scores)[0],
            "first choice": scores[0],
            "best": max(scores),
            "median": np.median(scores),
        }


def bench_commands():
    """Time complete processes on the breast cancer table. Screening should take no longer than fitting."""
    with tempfile.TemporaryDirectory() as directory:
        load_breast_cancer(as_frame=True).frame.to_csv(table := Path(directory, "table.csv"), index=False)
        for name in ("screen", "fit"):
            runs = (run_command(name, table, "--target", "target", "--out", directory) for _ in range(2))
            yield {"command": name, "s": min(runs).seconds}
