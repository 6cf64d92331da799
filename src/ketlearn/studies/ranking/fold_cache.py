"""Store the predictions of finished folds as NumPy arrays. Reading an entry unpickles nothing."""

from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np

from ketlearn.files import open_atomic_writer
from ketlearn.studies.verdict import Predictions


class FoldResult(NamedTuple):
    """One model's result on one fold. Predicted labels are class indices."""

    predictions: Predictions | None
    """None if the model failed."""
    fit_seconds: float = np.nan
    error_message: str | None = None


def write_fold_result(path: Path, predictions: Predictions, fit_seconds: float) -> None:
    """Write `predictions` and `fit_seconds` to `path` atomically, so that a killed process leaves no partial entry."""
    arrays = {name: array for name, array in predictions._asdict().items() if array is not None}
    with open_atomic_writer(path) as file:
        np.savez(file, allow_pickle=False, fit_seconds=fit_seconds, **arrays)


def read_fold_result(path: Path, test_row_count: int) -> FoldResult | None:
    """Return the result at `path`, or None if the file is missing, corrupt, or not for `test_row_count` rows."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            predictions = Predictions(arrays["values"], arrays.get("scores"))
            fit_seconds = float(arrays["fit_seconds"])
    except FileNotFoundError, BadZipFile, EOFError, KeyError, ValueError:
        return None
    return FoldResult(predictions, fit_seconds) if predictions.values.shape == (test_row_count,) else None
