"""The sentences and parts of a report that only tables have."""

import numpy as np
import pandas as pd

from ketlearn.datasets import TableEncoder
from ketlearn.plotting.models import plot_importance
from ketlearn.studies.findings import Section
from ketlearn.studies.number_formatting import format_column_option, format_count, format_list, format_number
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.leakage_detection import describe_resemblance
from ketlearn.studies.verdict import QUANTUM, Comparison, Metric, Verdict
from ketlearn.studies.verdict.metrics import has_rare_class

_MAX_PLOTTED_COLUMNS = 10
_STRUCTURE_BY_OPTION = {"--group": "repeated subjects", "--time": "a time order", "--categorical": "category codes"}


def describe_headline_caveat(data: TableData, comparison: Comparison) -> list[str]:
    """Return zero or one sentences: on the first leakage warning of `data`, or else on its columns of codes."""
    if data.leakage_warnings and comparison.outcome != "no_signal":
        columns, option, _ = data.leakage_warnings[0]
    elif data.code_columns:
        columns, option = data.code_columns, "--categorical"
    else:
        return []
    resemblance = describe_resemblance(columns, _STRUCTURE_BY_OPTION[option])
    return [f"But {resemblance}, so check with {format_column_option(option, columns)} first."]


def describe_prediction_errors(verdict: Verdict, data: TableData) -> list[str]:
    """Return a list of at most one sentence on the quantum model's errors on held-out rows.

    For regression, it gives the mean absolute error beside the best baseline's. If a class is rare, it gives that
    class's true and false positives. Otherwise the list is empty.
    """
    comparison = verdict.comparison
    if comparison.classes is None:
        errors = [
            format_number(comparison.scores[name]["mae"], 3) for name in (QUANTUM, comparison.select_best_model())
        ]
        return [f"It misses {data.target!r} by {errors[0]} on average, and the best classical model by {errors[1]}."]
    if not has_rare_class(data.y):
        return []
    present, counts = np.unique(comparison.truth, return_counts=True)
    rare_index = present[counts.argmin()]
    is_predicted_rare = comparison.predictions[QUANTUM].values == rare_index
    true_positive_count = int((is_predicted_rare & (comparison.truth == rare_index)).sum())
    return [
        f"The class {comparison.classes.tolist()[rare_index]!r} is rare: the quantum model finds "
        f"{true_positive_count:,} of its {format_count(int(counts.min()), 'row')}, with "
        f"{format_count(int(is_predicted_rare.sum()) - true_positive_count, 'false alarm')}."
    ]


def build_importance_section(importances: pd.Series, model_label: str, metric: Metric) -> Section:
    """Return the report section that plots the largest permutation `importances` of the model called `model_label`."""
    plotted = importances.head(_MAX_PLOTTED_COLUMNS).clip(lower=0)
    leading = [repr(name) for name in plotted.index[plotted > 0.2 * plotted.max()][:3]]
    text = f"The {model_label} leans most on {format_list(leading)}. " if leading else ""
    text += (
        f"Each bar is what its held-out {metric.label} loses when that column is shuffled. Columns that can stand "
        "in for one another share the credit."
    )
    size = 7.0, 0.8 + 0.28 * len(plotted)
    return Section(
        "Columns that matter", [text], draw=lambda f: plot_importance(f.subplots(), plotted, metric), size=size
    )


def build_code_section(code: str, model_label: str) -> Section:
    """Return the report section that lists the `code` for the classical model called `model_label`."""
    return Section(
        "Build the classical model", [f"This fits the {model_label}, with the settings that were tested."], listing=code
    )


def build_columns_section(data: TableData, encoder: TableEncoder) -> Section:
    """Return the report section on how `encoder` treats each column of `data`, with its count of missing cells."""
    text = "A missing number becomes the training median. A missing or unseen category becomes the training mean."
    return Section(
        "Columns", [text], encoder.describe().assign(**{"missing cells": data.features.isna().sum().to_numpy()})
    )
