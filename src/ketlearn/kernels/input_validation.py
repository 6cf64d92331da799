"""Validate the input of a model that may take quantum states, which scikit-learn's validation rejects."""

from typing import Any

from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from ketlearn.arrays import Floats
from ketlearn.backends.replacement import iter_parts
from ketlearn.circuits.batches import Batch
from ketlearn.feature_maps import FeatureMap, StateMap
from ketlearn.feature_maps.state_rows import pack_states


def takes_states(model: BaseEstimator) -> bool:
    """Return whether `model` takes quantum states as input: whether a parameter, at any depth, is a `StateMap`."""
    param_values = [value for name, value in vars(model).items() if not name.endswith("_")]
    return any(isinstance(part, StateMap) for part in iter_parts(param_values))


def encode_rows(feature_map: FeatureMap, rows: Floats, from_amplitudes: bool) -> Batch:
    """Encode `rows` with `feature_map`, and return the batch of quantum states that a backend runs.

    With `from_amplitudes`, a `StateMap` passes each state's amplitudes to the simulator as the initial state,
    instead of preparing the state with gates.
    """
    if from_amplitudes and type(feature_map) is StateMap:
        return feature_map._encode_states(rows, as_gates=False)
    return feature_map.encode(rows)


def pack_model_input(model: BaseEstimator, X: ArrayLike) -> ArrayLike:
    """Return `X` packed into real rows if `model` takes quantum states, and otherwise unchanged."""
    return pack_states(X) if takes_states(model) else X


def validate_rows(model: BaseEstimator, X: ArrayLike, *y: Any, **options: Any) -> Any:
    """Pack any quantum states in `X` into real rows, and return the result of scikit-learn's `validate_data`."""
    return validate_data(model, pack_model_input(model, X), *y, **options)


def requires_unscaled_rows(model: BaseEstimator, standardize: Any) -> bool:
    """Return whether `model` takes quantum states as input, which must not be scaled.

    Raise ValueError if `model` takes states and `standardize` is neither False nor "auto".
    """
    has_states = takes_states(model)
    if has_states and standardize not in (False, "auto"):
        raise ValueError(f"Quantum states cannot be scaled, so leave out standardize={standardize!r}.")
    return has_states
