"""Apply a saved model to a table."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline

from ketlearn.datasets.encoder import select_columns
from ketlearn.datasets.io.cell_parsing import as_numbers
from ketlearn.datasets.io.raw_tables import list_row_lines
from ketlearn.datasets.io.tables import find_column, normalize_column_name, read_table, read_table_with_start
from ketlearn.datasets.targets import CLASSIFICATION, REGRESSION
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.data import parse_targets
from ketlearn.studies.verdict import METRICS, Predictions


def build_prediction_table(model: Any, inputs: Any) -> pd.DataFrame:
    """Return a table of the predictions of `model` for `inputs`, with each class's probability if it provides them."""
    if not hasattr(model, "predict_proba"):
        return pd.DataFrame({"prediction": model.predict(inputs)})
    probabilities = model.predict_proba(inputs)
    columns = {f"probability_{label}": p for label, p in zip(model.classes_, probabilities.T.round(6), strict=True)}
    return pd.DataFrame({"prediction": model.classes_[probabilities.argmax(axis=1)], **columns})


def describe_scores(labels: pd.Series, predictions: pd.DataFrame, classes: Any = None) -> str:
    """Return a sentence that scores `predictions`, from `build_prediction_table`, against the rows' `labels`.

    `classes` is the model's `classes_`, or None for regression.
    """
    task = REGRESSION if classes is None else CLASSIFICATION
    try:
        y = parse_targets(labels.reset_index(drop=True), task, None if classes is None else list(classes.tolist()))
    except ValueError as error:  # The predictions are still valid.
        return f"The predictions were not scored. {error}"
    if len(y) < 2:
        return "The predictions were not scored: there are too few labels."
    rows, truth = predictions.iloc[y.index], y.to_numpy()
    metric_names = ["r2", "mae", "rmse"]
    predicted = Predictions(rows["prediction"].to_numpy())
    if classes is not None:
        metric_names, all_classes = ["accuracy", "balanced_accuracy"], np.union1d(classes, truth)
        truth, scores = np.searchsorted(all_classes, truth), np.zeros((len(y), len(all_classes)))
        if rows.shape[1] > 1:
            scores[:, np.searchsorted(all_classes, classes)] = rows.iloc[:, 1:]
            metric_names.append("roc_auc")
        predicted = Predictions(np.searchsorted(all_classes, predicted.values), scores)
    values = {METRICS[name]: METRICS[name](truth, predicted) for name in metric_names}
    score_texts = [
        f"{metric.label} {metric.format_score(value)}" for metric, value in values.items() if np.isfinite(value)
    ]
    return (
        f"On the {format_count(len(y), 'labelled row')}: {', '.join(score_texts)}. Rows that it trained on would "
        "flatter it."
    )


def _align_with_file(predictions: pd.DataFrame, path: Path, start_line: int) -> pd.DataFrame:
    """Index `predictions`, which are indexed by line number, by their row's position from `start_line` of the file.

    A row without data gets missing values, and the position of a blank line is absent from the index. The two differ
    because some CSV readers skip blank lines, and they must skip the same ones in the input and in the output.
    """
    lines = range(start_line, predictions.index[-1] + 1)
    if len(lines) == len(predictions):
        return predictions.reset_index(drop=True)
    is_blank = pd.Series(list_row_lines(path, lines))
    # Without a nullable dtype, missing values would turn integer labels into floats.
    nullable_dtypes = dict.fromkeys(predictions.select_dtypes("integer"), "Int64")
    aligned = predictions.astype(nullable_dtypes).reindex(is_blank.index).reset_index(drop=True)
    return aligned[~is_blank.to_numpy()]


def predict_table(
    model: Any,
    path: Path,
    decimal: str | None = None,
    sheet: str | None = None,
    log_message: Callable[[str], Any] = str,
    id_columns: Sequence[str] = (),
) -> pd.DataFrame:
    """Predict each row of the file at `path`, indexed as by `_align_with_file`.

    If the table has the column that `model` predicts, call `log_message` with the scores. The `id_columns` follow
    the predictions, exactly as the file has them.
    """
    if not hasattr(model, "predict") or not hasattr(model, "n_features_in_"):
        raise ValueError(f"The file holds a {type(model).__name__}, which is not a fitted model of a table.")
    names = list(getattr(model, "feature_names_in_", []))
    has_encoder = isinstance(model, Pipeline) and hasattr(model[0], "text_columns")
    target, classes = getattr(model, "target_name_", None), getattr(model, "classes_", None)
    text_columns = model[0].text_columns() if has_encoder else []
    if target is not None and classes is not None and isinstance(classes[0], str):
        text_columns.append(target)
    table, start_line = read_table_with_start(path, names, decimal, sheet, text_columns)
    id_names = list(dict.fromkeys(find_column(table, name) for name in id_columns))
    # A second read keeps the IDs as text, even if the model reads one of them as numbers.
    ids = read_table(path, names, decimal, sheet, id_names)[id_names] if id_names else table[[]]
    if has_encoder:
        predictions = build_prediction_table(model, table)
        # A table with no header and no more columns than the model takes has no labels, whatever its numbers say.
        if target is not None and table.shape[1] > len(names):
            for name in [name for name in table if normalize_column_name(name) == normalize_column_name(target)][:1]:
                log_message(describe_scores(table[name], predictions, classes))
    else:
        numbers = (select_columns(table, names) if names else table.drop(columns=id_names)).apply(as_numbers)
        predictions = build_prediction_table(model, numbers if names else np.asarray(numbers))
    output = predictions.set_axis(table.index).join(ids, suffixes=("", "_input"))
    return _align_with_file(output, path, start_line)
