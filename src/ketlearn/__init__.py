"""Quantum-enhanced machine learning, beside an honest classical baseline."""

lazy from importlib import metadata

from ketlearn.errors import ConcentrationWarning, ResourceError, TruncationWarning

# Lazy, so that `ketlearn --help` does not import NumPy and Qiskit.
lazy from ketlearn.persistence import load, save
lazy from ketlearn.runtime.cluster import on_cluster
lazy from ketlearn.studies.compare import compare
lazy from ketlearn.studies.explain import explain
lazy from ketlearn.studies.explanation import Explanation
lazy from ketlearn.studies.ranking.result import ModelComparison
lazy from ketlearn.studies.ranking.study import compare_models
lazy from ketlearn.studies.result import Result
lazy from ketlearn.studies.series.forecasting import forecast

__all__ = [
    "ConcentrationWarning",
    "Explanation",
    "ModelComparison",
    "ResourceError",
    "Result",
    "TruncationWarning",
    "compare",
    "compare_models",
    "explain",
    "forecast",
    "load",
    "on_cluster",
    "save",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return metadata.version("ketlearn")
    raise AttributeError(f"module 'ketlearn' has no attribute {name!r}")
