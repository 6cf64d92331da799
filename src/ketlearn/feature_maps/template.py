"""The base class of the built-in maps, whose circuit depends on the number of columns."""

from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from sklearn.base import clone

from ketlearn.arrays import Floats
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.program import Program
from ketlearn.errors import ResourceError
from ketlearn.feature_maps.base import CircuitMap, FeatureMap, check_rows, get_parameter_names
from ketlearn.runtime.distributions import as_array
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count, check_number

MAX_GATE_COUNT = 100_000


def check_gate_count(count: int) -> None:
    """Raise ResourceError if `count` exceeds `MAX_GATE_COUNT`, since such a circuit takes minutes to build."""
    if count > MAX_GATE_COUNT:
        raise ResourceError(
            f"This circuit would have about {count:,} gates, and the limit is {MAX_GATE_COUNT:,}. "
            "Use fewer columns, layers or entangled pairs."
        )


class CircuitTemplate(NamedTuple):
    """A hashable description of a feature map's circuit: the function that builds it, and that function's arguments.

    Equal templates share one compiled gate list, for any scale and weights.
    """

    build: Callable[..., QuantumCircuit]
    """Called as `build(inputs, weights, *arguments)`."""
    arguments: tuple[Hashable, ...] = ()
    n_weights: int = 0


def _make_parameters(n_features: int, template: CircuitTemplate) -> tuple[ParameterVector, ParameterVector]:
    """Return the Qiskit parameter vectors x, with `n_features` inputs, and w, with `template.n_weights` weights."""
    return ParameterVector("x", n_features), ParameterVector("w", template.n_weights)


@lru_cache(maxsize=16)
def _lower_template(n_features: int, template: CircuitTemplate) -> Program:
    """Build the circuit of `template` for `n_features` columns, and compile it to the gate list that backends run."""
    inputs, weights = _make_parameters(n_features, template)
    circuit = template.build(list(inputs), list(weights), *template.arguments)
    return lower_circuit(circuit, get_parameter_names(inputs), get_parameter_names(weights))


class TemplateMap(FeatureMap):
    """Base class of feature maps that build a parameterised circuit for the number of columns in the data.

    A subclass defines `_make_template`. A subclass with trainable weights has `weights` and `random_state`
    parameters.
    """

    scale: float = 1.0
    weights: Sequence[float] | Floats | None = None
    random_state: Any = None

    @abstractmethod
    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Validate the map's parameters, and return the circuit builder and its arguments for `n_features` columns."""

    def _draw_weights(self, rng: np.random.RandomState, count: int) -> Floats:
        """Return `count` random weights, uniform in [-pi, pi)."""
        return rng.uniform(-np.pi, np.pi, count)

    def _resolve_weights(self, count: int) -> Floats:
        """Return `self.weights` as a vector, or `count` weights drawn from `random_state` if `self.weights` is None.

        Raise ValueError if `self.weights` does not hold `count` values.
        """
        if not count and self.weights is None:
            return np.empty(0)
        if self.weights is None:
            return self._draw_weights(check_random_state(self.random_state), count)
        # An integer is not validated here, since seeding takes longer than a small prediction.
        if not isinstance(self.random_state, int | None):
            check_random_state(self.random_state)
        values = as_array("weights", self.weights).ravel()
        if len(values) != count:
            raise ValueError(f"{type(self).__name__} needs {count} finite weights for this data, not {values}.")
        return values

    def encode(self, X: Floats) -> CircuitBatch:
        X = check_rows(X)
        template = self._make_template(X.shape[1])
        rows = check_number("scale", self.scale) * X
        return CircuitBatch(_lower_template(X.shape[1], template), rows, self._resolve_weights(template.n_weights))

    def resolve(self, n_features: int) -> Self:
        resolved = clone(self)
        if count := self._make_template(n_features).n_weights:
            resolved.weights = self._resolve_weights(count).copy()
        return resolved

    def circuit(self, n_features: int) -> CircuitMap:
        """Return a `CircuitMap` that holds this map's Qiskit circuit for `n_features` columns, with `scale` included.

        Parameters
        ----------
        n_features : int
            The number of columns.

        Returns
        -------
        CircuitMap
            Its `circuit` is the Qiskit circuit, whose parameters its `inputs` and `weights` name.
        """
        template = self._make_template(check_count("n_features", n_features))
        inputs, weights = _make_parameters(n_features, template)
        scale = check_number("scale", self.scale)
        circuit = template.build([x if scale == 1 else scale * x for x in inputs], list(weights), *template.arguments)
        values = self._resolve_weights(template.n_weights).tolist()
        return CircuitMap(circuit, list(inputs), dict(zip(weights, values, strict=True)) or None)
