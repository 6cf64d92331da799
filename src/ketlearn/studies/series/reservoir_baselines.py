"""Classical models of sequences. Each is tuned on its training data, and gets the quantum model's own readout."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer

from ketlearn.arrays import Floats
from ketlearn.reservoirs import DelayLine, EchoStateNetwork, Reservoir, ReservoirClassifier, ReservoirForecaster
from ketlearn.runtime.threads import Workers

# (spectral radius, input scale, leak rate); the first is the default.
_NETWORK_PARAMS = (
    (0.9, 1.0, 1.0),
    (0.9, 0.2, 1.0),
    (0.95, 1.0, 0.3),
    (0.95, 0.2, 0.3),
    (0.5, 1.0, 1.0),
    (0.9, 4.0, 0.5),
    (0.95, 0.02, 0.7),
)
LARGER_NETWORK_FACTOR = 2
_LAG_ORDERS = (1, 2, 4, 8, 16, 32, 64)
_MAX_LAG_FEATURE_COUNT = 1000


def _make_networks(n_nodes: int, seed: int) -> list[EchoStateNetwork]:
    """Return an echo state network of `n_nodes` nodes for each entry of `_NETWORK_PARAMS`."""
    return [EchoStateNetwork(n_nodes, *params, random_state=seed) for params in _NETWORK_PARAMS]


def _select_forecaster(
    template: ReservoirForecaster, reservoirs: Sequence[Reservoir], difference: Any
) -> ReservoirForecaster:
    """Refit `template` with each of `reservoirs`, and return the forecaster with the lowest validation error.

    `difference` is the `ReservoirForecaster` parameter that selects the base forecast, which the readout corrects.
    """
    with Workers() as workers:
        models = workers.map(lambda reservoir: template.refitted(reservoir, difference), reservoirs)
    return min(models, key=lambda model: model.validation_error_)


def _tune_forecaster(
    template: ReservoirForecaster, default_reservoir: Reservoir, other_reservoirs: Sequence[Reservoir]
) -> ReservoirForecaster:
    """Refit `template` with `default_reservoir` and `other_reservoirs`; return the fit of lowest validation error.

    The default reservoir is fitted with `difference="auto"`. The others are fitted with the `difference_` that it
    selects, and with that of `template`.
    """
    models = [_select_forecaster(template, [default_reservoir], "auto")]
    models += [
        _select_forecaster(template, other_reservoirs, difference)
        for difference in dict.fromkeys([models[0].difference_, template.difference_])
    ]
    return min(models, key=lambda model: model.validation_error_)


def fit_autoregression(template: ReservoirForecaster) -> ReservoirForecaster:
    """Return an autoregressive baseline: the fitted forecaster `template`, refitted on lagged values.

    A `DelayLine` replaces the reservoir, and its number of lags is selected by validation error.
    """
    max_order = max(1, min(len(template.series_) // 4, _MAX_LAG_FEATURE_COUNT // template.n_features_in_))
    seasonal = [multiple * template.season + 1 for multiple in (1, 2, 7)] if template.season else []
    delay_lines = [DelayLine(order) for order in sorted({min(order, max_order) for order in (*_LAG_ORDERS, *seasonal)})]
    return _tune_forecaster(template, delay_lines[len(delay_lines) // 2], delay_lines)


def fit_echo_state_forecaster(template: ReservoirForecaster, seed: int, size_factor: int = 1) -> ReservoirForecaster:
    """Return the forecaster `template`, refitted with a tuned echo state network in place of its reservoir.

    The network's node count is `size_factor` times the number of features of `template`'s readout.
    """
    default_reservoir, *other_reservoirs = _make_networks(size_factor * template.readout_.coef.shape[2], seed)
    return _tune_forecaster(template, default_reservoir, other_reservoirs)


def _resample_sequences(sequences: Sequence[Floats], length: int) -> Floats:
    """Interpolate each of `sequences` linearly to `length` steps. Return shape (sequences, inputs, length)."""
    grid = np.linspace(0, 1, length)
    rows = [
        [np.interp(grid, np.linspace(0, 1, len(sequence)), column) for column in sequence.T] for sequence in sequences
    ]
    return np.array(rows)


def _flatten_sequences(sequences: Sequence[Floats], length: int, input_std: Floats) -> Floats:
    """Resample `sequences` to `length` steps, divide each input by `input_std`, and return one row for each."""
    return (_resample_sequences(sequences, length) / input_std[:, None]).reshape(len(sequences), -1)


def _make_resampling_pipeline(X: Sequence[Floats], model: Any) -> Pipeline:
    """Return a pipeline that resamples sequences to the median length of `X` for the tabular estimator `model`."""
    length, input_std = int(np.median([len(sequence) for sequence in X])), np.vstack(X).std(axis=0)
    params = {"length": length, "input_std": np.where(input_std > 0, input_std, 1)}
    return make_pipeline(FunctionTransformer(_flatten_sequences, kw_args=params), model)


def _fit_best_network(X: Sequence[Floats], y: NDArray[Any], n_nodes: int, seed: int) -> ReservoirClassifier:
    """Fit a classifier on each echo state network of `n_nodes` nodes, and return the best in validation."""
    with Workers() as workers:
        networks = workers.map(
            lambda n: ReservoirClassifier(n, random_state=seed).fit(X, y), _make_networks(n_nodes, seed)
        )
    return max(networks, key=lambda model: model.validation_score_)


def fit_sequence_baselines(X: Sequence[Floats], y: NDArray[Any], n_nodes: int, seed: int) -> dict[str, Any]:
    """Return the default classifiers by name, fitted to the sequences `X`. The network has `n_nodes` nodes."""
    return {
        "majority": DummyClassifier().fit(X, y),
        "linear": ReservoirClassifier(DelayLine(1), "steps", random_state=seed).fit(X, y),
        "nearest_neighbour": _make_resampling_pipeline(X, KNeighborsClassifier(1)).fit(X, y),
        "echo_state_network": _fit_best_network(X, y, n_nodes, seed),
    }


def fit_extended_sequence_baselines(X: Sequence[Floats], y: NDArray[Any], n_nodes: int, seed: int) -> dict[str, Any]:
    """Return the further classifiers, by name, that the quantum model must beat before it is declared better.

    Each is fitted to the sequences `X` and the labels `y`.
    """
    return {
        "forest": _make_resampling_pipeline(X, ExtraTreesClassifier(300, random_state=seed)).fit(X, y),
        "larger_network": _fit_best_network(X, y, LARGER_NETWORK_FACTOR * n_nodes, seed),
    }
