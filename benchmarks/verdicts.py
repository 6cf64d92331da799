"""The error rates of verdicts, and the cost of a complete fit."""

import os
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import pdist, squareform
from sklearn.datasets import make_friedman1
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ketlearn
from benchmarks.harness import BenchmarkSkippedError, get_data_directory, run_command, time_single_run
from ketlearn.datasets import TableEncoder, make_discrete_log, read_table
from ketlearn.feature_maps import DiscreteLogMap, ZZMap
from ketlearn.kernels import FidelityKernel, relabel

FAMILIES = ("smooth", "sharp", "sparse", "rare", "grouped", "noise")
N_TABLES = 200


def generate_classical_table(seed):
    """Return a table with no quantum structure, its family, and the arguments for `compare`. About half are
    classification tasks.
    """
    rng, family = np.random.default_rng(seed), FAMILIES[seed % len(FAMILIES)]
    n_rows = int(rng.integers(80, 161)) * (2 if family == "rare" else 1)
    X = rng.normal(size=(n_rows, {"sparse": 10, "sharp": 2}.get(family, int(rng.integers(2, 6)))))
    direction, compare_params = rng.normal(size=X.shape[1]) / np.sqrt(X.shape[1]), {}
    signal = np.sin(1.5 * X @ direction) + 0.5 * X[:, 0] * X[:, 1]
    if family == "sharp":
        signal = np.sin(rng.uniform(3, 6) * X[:, 0]) + np.sign(X[:, 1] - rng.normal(0, 0.5)) * rng.random()
    elif family == "sparse":
        signal = X[:, 0] * X[:, 1] + np.abs(X[:, 2])
    elif family == "noise":
        signal = rng.normal(size=n_rows)
    elif family == "grouped":
        subjects, compare_params = np.arange(n_rows) // 4, {"group": "subject"}
        X = X[4 * subjects] + 0.2 * X
        signal = X @ direction + rng.normal(size=n_rows)[subjects]
    y = signal + rng.uniform(0.05, 0.4) * signal.std() * rng.normal(size=n_rows)
    if family == "rare" or rng.random() < 0.5:
        y = (y > np.quantile(y, 0.92 if family == "rare" else 0.5)).astype(int)
    table = pd.DataFrame(X).add_prefix("x").assign(y=y, **({"subject": subjects} if compare_params else {}))
    return table, family, compare_params


def bench_false_wins():
    """The target is a quantum win on at most 2% of the tables."""
    outcomes = {family: Counter() for family in (*FAMILIES, "all")}
    for seed in range(N_TABLES):
        table, family, compare_params = generate_classical_table(seed)
        summary = ketlearn.compare(table, "y", random_state=seed, **compare_params).summary
        for group in (family, "all"):
            outcomes[group].update(
                ["tables", summary["outcome"], *["searched harder"] * ("quadratic" in summary["scores"])]
            )
    names = ("tables", "quantum", "classical", "tie", "undecided", "no_signal", "searched harder")
    for family, counts in outcomes.items():
        yield {"kind": family, **{name: counts[name] for name in names}}


def generate_geometric_task(seed, n_rows=300):
    """Return rows, labels that maximise a quantum kernel's advantage over RBF (Huang et al., 2021, appendix G), and the
    kernel.
    """
    X = np.random.default_rng(seed).uniform(0, 2 * np.pi, (n_rows, 3))
    kernel = FidelityKernel(ZZMap())
    distances = squareform(pdist(X, "sqeuclidean"))
    classical = np.exp(-3 * distances / distances.mean()) + 0.1 * np.eye(n_rows)
    return X, relabel(classical, kernel(X), regularization=0), kernel


def bench_true_wins():
    """The target is that each win is found, given the task's own kernel."""
    for seed in range(3):
        tasks = {
            "discrete logarithm": (*make_discrete_log(300, random_state=seed), FidelityKernel(DiscreteLogMap())),
            "geometric difference": generate_geometric_task(seed),
        }
        for name, (X, y, kernel) in tasks.items():
            table = pd.DataFrame(X).add_prefix("x").assign(y=y)
            summary = ketlearn.compare(table, "y", circuit=kernel, random_state=seed).summary
            yield {
                "task": name,
                "seed": seed,
                "outcome": summary["outcome"],
                "quantum": summary["score"],
                "best classical": max(summary["baselines"].values()),
            }


def _load_large_tables():
    X, y = make_friedman1(60_000, 10, noise=1.0, random_state=0)
    yield "generated", pd.DataFrame(X).add_prefix("x").assign(y=y), "y"
    yield "diamonds", read_table(get_data_directory() / "tabular" / "diamonds.csv"), "price"


def bench_large():
    """Time the complete command. The targets are 15 Nystrom ridge fits of 1,000 landmarks, and 2 GiB."""
    for name, table, target in _load_large_tables():
        X = TableEncoder().fit_transform(table.drop(columns=target))
        ridge = make_pipeline(StandardScaler(), Nystroem(n_components=1000, random_state=0), Ridge())
        ridge_seconds = time_single_run(lambda: ridge.fit(X, table[target])).seconds
        with tempfile.TemporaryDirectory() as directory:
            table.to_csv(path := Path(directory, "table.csv"), index=False)
            seconds, peak = run_command("fit", path, "--target", target, "--out", directory)
        yield {
            "table": name,
            "fit s": seconds,
            "Nystrom ridge s": ridge_seconds,
            "ratio": seconds / ridge_seconds,
            "peak MiB": peak,
        }


def bench_demo():
    """The target is 1.5 times version 0.1, whose `src` directory is in KETLEARN_01."""
    if not (old_source_directory := os.environ.get("KETLEARN_01")):
        raise BenchmarkSkippedError("set KETLEARN_01 to the src directory of version 0.1")
    with tempfile.TemporaryDirectory() as directory:
        seconds, old_seconds = (
            min(run_command("demo", "--out", directory, **environment).seconds for _ in range(3))
            for environment in ({}, {"PYTHONPATH": old_source_directory})
        )
    yield {"demo s": seconds, "0.1 s": old_seconds, "ratio": seconds / old_seconds}
