"""Labelled sequences, in the two formats of the UCR and UEA archives."""

import os
import re
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ketlearn.arrays import Floats
from ketlearn.datasets.io.cell_parsing import MISSING_MARKERS, as_numbers, as_numeric_table, normalize_name
from ketlearn.datasets.io.raw_tables import MAX_FILE_BYTES
from ketlearn.datasets.io.tables import read_table
from ketlearn.datasets.targets import CLASSIFICATION, infer_task, read_target_values
from ketlearn.files import check_file_size, read_text


class Sequences(NamedTuple):
    """Sequences with their class labels, if the file has them."""

    X: list[Floats]
    """Each of shape (steps, inputs)."""
    y: NDArray[Any] | None
    n_filled: int
    """The number of missing values inside sequences, which were interpolated."""


def read_sequences(path: str | os.PathLike[str]) -> Sequences:
    """Read a `.ts` file, or a `.tsv` file with no header and a label and then a sequence on each line.

    Missing values at the end of a sequence are padding, and are dropped.

    Parameters
    ----------
    path : str or path
        The file, in the format of the UCR or UEA archive.

    Returns
    -------
    Sequences
        A named tuple of three: an (n_steps, n_dimensions) array for each sequence, the labels or None, and the number
        of missing values inside sequences, which are interpolated.
    """
    path = Path(path)
    check_file_size(path, MAX_FILE_BYTES, "sequences")
    values_by_line, labels = _read_ts(path) if path.suffix.lower() == ".ts" else _read_tsv(path)
    if not values_by_line:
        raise ValueError(f"{path} holds no sequences.")
    sequences, n_filled = [], 0
    for line, values in values_by_line.items():
        if values.shape[1] != (width := next(iter(values_by_line.values())).shape[1]):
            raise ValueError(f"Line {line} of {path} has {values.shape[1]} dimensions, but the first has {width}.")
        if np.isfinite(values).all():
            sequences.append(np.array(values, order="C"))
            continue
        is_observed = ~np.isnan(values)
        if np.isinf(values).any() or not is_observed.any(axis=0).all():
            raise ValueError(f"Line {line} of {path} has an infinite value, or a dimension with no values.")
        end = np.flatnonzero(is_observed.any(axis=1))[-1] + 1
        n_filled += int((~is_observed[:end]).sum())
        columns = [
            np.interp(np.arange(end), np.flatnonzero(observed), dimension[observed])
            for dimension, observed in zip(values.T, is_observed.T, strict=True)
        ]
        sequences.append(np.column_stack(columns))
    if labels is None:
        return Sequences(sequences, None, n_filled)
    if labels.isna().any():
        raise ValueError(f"Line {labels.index[labels.isna()][0]} of {path} has no class label.")
    return Sequences(sequences, read_target_values(labels, CLASSIFICATION).to_numpy(), n_filled)


def _parse_sequence_values(texts: dict[int, str], path: Path) -> dict[int, Floats]:
    """Parse `texts` (by line number) into arrays of shape (steps, dimensions). Colons separate dimensions, commas
    steps.
    """
    dimensions = pc.split_pattern(pa.array(texts.values(), pa.string()), ":")
    steps = pc.split_pattern(dimensions.values, ",")
    dimension_offsets, value_offsets = dimensions.offsets.to_numpy(), steps.offsets.to_numpy()
    lines, widths, lengths = np.array(list(texts)), np.diff(dimension_offsets), np.diff(value_offsets)
    try:
        values = np.asarray(pc.if_else(pc.equal(steps.values, "?"), "nan", steps.values).cast(pa.float64()))
    except pa.ArrowInvalid:
        values = np.empty(value_offsets[-1])
        for k, cell in enumerate(steps.values.to_pylist()):
            try:
                values[k] = np.nan if cell.strip().lower() in MISSING_MARKERS else float(cell)
            except ValueError as error:
                line = lines[value_offsets[dimension_offsets].searchsorted(k, "right") - 1]
                raise ValueError(f"Line {line} of {path} holds something that is not a number ({error}).") from None
    if len(ragged_lines := lines.repeat(widths)[lengths != lengths[dimension_offsets[:-1]].repeat(widths)]):
        raise ValueError(f"Line {ragged_lines[0]} of {path} has dimensions of different lengths.")
    spans = zip(texts, pairwise(value_offsets[dimension_offsets].tolist()), widths.tolist(), strict=True)
    return {line: values[start:end].reshape(width, -1).T for line, (start, end), width in spans}


def _read_ts(path: Path) -> tuple[dict[int, Floats], pd.Series | None]:
    """Read a `.ts` file. Return each sequence by line number, and the class labels or None."""
    tags: dict[str, list[str]] = {}
    texts, labels = {}, {}
    for line, text in enumerate(map(str.strip, read_text(path).splitlines()), 1):
        if not text or text[0] in "#%":
            continue
        if text[0] == "@":
            name, *values = text.lower().split()
            tags[name] = values
            if name in ("@timestamps", "@targetlabel") and values[:1] == ["true"]:
                raise ValueError(f"{path} has {text!r}. Only evenly spaced sequences with class labels are supported.")
            continue
        if "@data" not in tags:
            raise ValueError(f"Line {line} of {path} comes before @data, and is neither a tag nor a comment.")
        texts[line] = text
    has_labels, *declared = tags.get("@classlabel") or ["false"]
    is_declared = cache(lambda label: not declared or normalize_name(label.lower()) in map(normalize_name, declared))
    for line, text in texts.items() if has_labels == "true" else ():
        texts[line], colon, label = text.rpartition(":")
        labels[line] = label.strip()
        if not (colon and is_declared(labels[line])):
            raise ValueError(f"Line {line} of {path} does not end in a colon and one of the labels in @classLabel.")
    label_series = pd.Series(labels, dtype=object)
    are_numbers = all(re.fullmatch(r"[-+]?\d{1,15}(\.0*)?", label) for label in set(labels.values()))
    sequences = _parse_sequence_values(texts, path)
    if not labels:
        return sequences, None
    return sequences, pd.to_numeric(label_series) if are_numbers else label_series


def _read_tsv(path: Path) -> tuple[dict[int, Floats], pd.Series | None]:
    """Read a UCR `.tsv` file. Return each sequence by line number, and the class labels."""
    table = read_table(path)
    values = table.iloc[:, 1:]
    has_header = list(table.columns) != [str(k) for k in range(table.shape[1])]
    is_numeric = values.shape[1] > 1 and np.mean(list(map(pd.api.types.is_numeric_dtype, values.dtypes))) > 0.75
    labels = table.iloc[:, 0]
    # Integers that never repeat may each be a class, as in a file to predict on.
    has_classes = infer_task(labels) == CLASSIFICATION or not (as_numbers(labels).dropna() % 1).any()
    if has_header or not is_numeric or not has_classes:
        raise ValueError(
            f"{path} is not a UCR file, which has no header, and a class label and then numbers on each line. "
            "For an ordinary table, give --target with the column to predict."
        )
    return dict(zip(table.index, as_numeric_table(values).to_numpy()[..., None], strict=True)), labels
