"""The graph study for a column of SMILES, beside the fingerprints and descriptors that a chemist would try."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.pipeline import Pipeline
lazy from rdkit.Chem import Descriptors, rdFingerprintGenerator

from ketlearn.arrays import Floats
from ketlearn.datasets.molecules import MoleculeGraphs, parse_molecules
from ketlearn.graphs.packing import GraphSet
from ketlearn.studies.findings import Findings, Progress, hide_progress
from ketlearn.studies.graphs import kernels
from ketlearn.studies.graphs.baselines import (
    BASELINES,
    EXTENDED_BASELINES,
    Baseline,
    FeatureBaseline,
    Graphs,
    GraphTask,
    KernelBaseline,
)
from ketlearn.studies.graphs.study import GraphStudy
from ketlearn.studies.hardware import SIMULATED, Hardware
from ketlearn.studies.tables.folds import TargetScale
from ketlearn.studies.verdict import Split

_DESCRIPTOR_NAMES = (
    "MolLogP",
    "MolMR",
    "MolWt",
    "TPSA",
    "HeavyAtomCount",
    "NumHAcceptors",
    "NumHDonors",
    "NumHeteroatoms",
    "NumRotatableBonds",
    "NumAromaticRings",
    "RingCount",
    "FractionCSP3",
)
_FOLDED_LENGTH = 1024


def _to_molecules(graphs: Graphs) -> list[Any]:
    """Return the RDKit molecule of each of `graphs`, parsed from the SMILES in its name."""
    return parse_molecules(pd.Series([graph.name for graph in graphs], name="canonical SMILES"))


def _make_morgan_generator(radius: int) -> Any:
    """Return a generator of chirality-aware Morgan fingerprints of `radius`."""
    return rdFingerprintGenerator.GetMorganGenerator(radius, includeChirality=True, fpSize=_FOLDED_LENGTH)


def build_fingerprint_grid(graphs: GraphSet, n_train: int) -> kernels.GramGrid:
    """Return a function from a radius to two Gram matrices on the Morgan count fingerprints of `graphs`.

    The first is the Tanimoto similarity. The second is the number of shared atom environments, divided by the
    mean number of environments in the first `n_train` molecules.
    """
    molecules = _to_molecules(graphs.graphs)

    def compute_grams(radius: int) -> list[Floats]:
        fingerprints = map(_make_morgan_generator(radius).GetSparseCountFingerprint, molecules)
        entries = [
            (row, *entry)
            for row, fingerprint in enumerate(fingerprints)
            for entry in fingerprint.GetNonzeroElements().items()
        ]
        graph_indices, environments, counts = np.array(entries, np.uint64).T.astype(np.int64)
        shared = kernels.compute_histogram_intersection(
            graph_indices.repeat(counts), environments.repeat(counts), len(molecules)
        )
        totals = np.diag(shared)
        return [shared / (np.add.outer(totals, totals) - shared), shared / totals[:n_train].mean()]

    return compute_grams


def compute_descriptors(graphs: Graphs) -> Floats:
    """Return the RDKit descriptors in `_DESCRIPTOR_NAMES`, with a row for each molecule of `graphs`."""
    return np.array(
        [[getattr(Descriptors, name)(molecule) for name in _DESCRIPTOR_NAMES] for molecule in _to_molecules(graphs)]
    )


def _compute_descriptors_and_counts(graphs: Graphs) -> Floats:
    """Return each molecule's descriptors followed by its folded Morgan counts of radius 2."""
    return np.hstack(
        [
            compute_descriptors(graphs),
            list(map(_make_morgan_generator(2).GetCountFingerprintAsNumPy, _to_molecules(graphs))),
        ]
    )


_BASELINES: dict[str, Baseline] = {
    "size": BASELINES["size"],
    "weisfeiler_lehman": BASELINES["weisfeiler_lehman"],
    "fingerprint": KernelBaseline("Morgan fingerprint SVM", build_fingerprint_grid, (2, 1), range(6)),
    "descriptors": FeatureBaseline("SVM on molecular descriptors", compute_descriptors, GraphTask.make_svm),
}
_EXTENDED_BASELINES: dict[str, Baseline] = {
    **EXTENDED_BASELINES,
    "descriptors_thorough": FeatureBaseline(
        "retuned SVM on descriptors", compute_descriptors, GraphTask.make_exhaustive_svm
    ),
    "fingerprint_forest": FeatureBaseline(
        "forest on fingerprints and descriptors", _compute_descriptors_and_counts, GraphTask.make_forest
    ),
}


def fit_molecules(
    smiles: pd.Series,
    y: NDArray[Any],
    task: str,
    split: Split,
    metric: str,
    *,
    name: str,
    target: str,
    description: str = "",
    left_out: dict[str, str] | None = None,
    n_train: int | None = None,
    groups: NDArray[Any] | None = None,
    seed: int = 0,
    progress: Progress = hide_progress,
    hardware: Hardware = SIMULATED,
) -> Findings:
    """Run the graph study on the molecules `smiles` with targets `y`, and return findings whose models take SMILES.

    The final models are fitted to the first `n_train` molecules, or to all if it is None. `name`, `target`,
    `description` and `left_out` (the excluded columns) describe the table in the report.
    """
    reader = MoleculeGraphs(str(smiles.name))
    graphs = reader.fit_transform(smiles)
    if n_train is not None:
        reader.fit(smiles.iloc[:n_train])
    sizes = list(map(len, graphs))
    molecule_text = (
        f"The molecules have {min(sizes):,} to {max(sizes):,} atoms besides hydrogen. The quantum model sees elements "
        "and bond orders, but not charges or stereochemistry."
    )
    # Only the training targets choose the metric, unless the log scale would be undefined for a test target.
    scale = TargetScale.from_metric_name(metric, task, y[:n_train])
    if scale.offset is not None and y.min() + scale.offset <= 0:
        scale = TargetScale.from_metric_name(metric, task, y)
    graph_task = GraphTask(graphs, scale.transform_targets(y), scale.tuning_metric, seed, groups)
    # Local features take a molecule of any size, however small those in training were.
    study = GraphStudy(graph_task, split, _BASELINES, _EXTENDED_BASELINES, "molecule", "local", n_train, scale)
    findings = study.run_comparison(
        f"Predicting {target} from the molecules of {name}", target, [description, molecule_text], progress, hardware
    )

    def make_smiles_pipeline(model: Any) -> Pipeline:
        pipeline = Pipeline([("molecules", reader), ("model", model)])
        pipeline.target_name_ = target  # With it, `predict` finds the labels and scores itself.
        return pipeline

    return replace(
        findings,
        summary=findings.summary | {"target": target, "smiles": reader.column, "left_out": left_out or {}},
        model=make_smiles_pipeline(findings.model),
        baselines=lambda: {key: make_smiles_pipeline(model) for key, model in findings.baselines().items()},
    )
