"""Base classes of classical and quantum reservoirs."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import check_array
from sklearn.utils.validation import check_is_fitted, validate_data

from ketlearn.arrays import Floats, Integers
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.capabilities import supports_method
from ketlearn.reservoirs.drives import BackendDrive, Drive, Member
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_positive

_MAX_CHECKPOINT_COUNT = 50


def as_columns(series: Any) -> Any:
    """Return a one-dimensional `series` as a single column, and any other input unchanged."""
    if hasattr(series, "to_frame"):
        return series.to_frame()
    series = series if hasattr(series, "ndim") else np.asarray(series)
    return series.reshape(-1, 1) if series.ndim == 1 and isinstance(series, np.ndarray) else series


class EchoState(NamedTuple):
    """The result of the echo-state check: whether a reservoir's state becomes independent of its initial state.

    Attributes
    ----------
    holds : bool
        Whether the last distance is below the tolerance.
    steps : ndarray of int
        The steps after which the distance was taken, from 0.
    distances : ndarray
        The distance between two runs from different starts, after each of `steps`.
    """

    holds: bool
    steps: Integers
    distances: Floats


class Reservoir(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator, ABC):
    """A driven dynamical system with fading memory. It is not trained: `fit` only records the input count."""

    @abstractmethod
    def drive(self, n_inputs: int) -> Drive:
        """Validate the parameters once, and return a function that runs the reservoir.

        Parameters
        ----------
        n_inputs : int
            The number of inputs at each step.

        Returns
        -------
        callable
            It takes an array of shape (n_sequences, n_steps, n_inputs) and a state or None, and returns the features
            and the state after. It does not check its inputs.
        """

    def bounds(self) -> tuple[float, float]:
        """Return the range of inputs that the reservoir accepts.

        Returns
        -------
        low, high : float
            The ends, which may be infinite.
        """
        return -np.inf, np.inf

    def run(self, u: ArrayLike, state: Any = None) -> tuple[Floats, Any]:
        """Run the reservoir on the inputs `u`, and return its features and a state from which a later run can continue.

        Parameters
        ----------
        u : array-like of shape (n_steps,), (n_steps, n_inputs) or (n_sequences, n_steps, n_inputs)
            The inputs.
        state : object, optional
            What an earlier run returned, to continue from there. It is not changed.

        Returns
        -------
        features : ndarray of shape (n_steps, n_features) or (n_sequences, n_steps, n_features)
            Row t follows input t.
        state : object
            The state after the last step.
        """
        inputs = check_array(as_columns(u), dtype=np.float64, order="C", allow_nd=True, input_name="u")
        if inputs.ndim > 3 or not inputs.size:
            raise ValueError(f"u must be (steps, inputs) or (sequences, steps, inputs), not of shape {inputs.shape}.")
        low, high = self.bounds()
        if inputs.min() < low or inputs.max() > high:
            raise ValueError(
                f"This reservoir takes inputs in [{low:g}, {high:g}], but they span "
                f"[{inputs.min():g}, {inputs.max():g}]. Scale them first."
            )
        features, state = self.drive(inputs.shape[-1])(inputs if inputs.ndim == 3 else inputs[None], state)
        return features if inputs.ndim == 3 else features[0], state

    def _count_features(self, n_inputs: int) -> int:
        """Return the number of output columns for `n_inputs` input columns."""
        one_step = np.zeros((1, 1, n_inputs)).clip(*self.bounds())
        return int(self.drive(n_inputs)(one_step, None)[0].shape[-1])

    @property
    def _n_features_out(self) -> int:
        """The number of features per time step, for the `n_features_in_` input columns seen in `fit`."""
        return self._count_features(self.n_features_in_)

    def _validate_inputs(self, X: Any, reset: bool) -> Floats:
        """Validate the input series `X`, and return it with a last axis of input columns.

        If `reset` is true, record the number of columns in `n_features_in_`. Otherwise raise ValueError if that
        number differs from the recorded one.
        """
        X = as_columns(X)
        if X.ndim != 3:
            return validate_data(self, X, reset=reset)
        validate_data(self, X[0], reset=reset)
        return X

    def fit(self, X: ArrayLike, y: Any = None) -> Self:
        """Validate the parameters, and record the number of input columns.

        Parameters
        ----------
        X : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs.
        y : None
            Ignored.

        Returns
        -------
        self
            The reservoir.
        """
        self.drive(self._validate_inputs(X, reset=True).shape[-1])
        return self

    def transform(self, X: ArrayLike) -> Floats:
        """Run the reservoir on the input series `X` from its initial state, and return each time step's features.

        Parameters
        ----------
        X : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs.

        Returns
        -------
        ndarray of shape (n_steps, n_features)
            Row t follows input t.
        """
        check_is_fitted(self)
        return self.run(self._validate_inputs(X, reset=False))[0]


class QuantumReservoir(Reservoir):
    """A reservoir whose time step is a quantum circuit, which runs on `backend`."""

    backend: Backend | None

    @abstractmethod
    def lowered(self, n_inputs: int) -> list[Member]:
        """Compile each independent reservoir's time step to a gate list and Pauli strings that a backend runs.

        Parameters
        ----------
        n_inputs : int
            The number of inputs at each step.

        Returns
        -------
        list of Member
            The circuit of one step, for each independent reservoir that makes up this one.
        """

    def drive(self, n_inputs: int) -> Drive:
        return BackendDrive(self.backend, self.lowered(n_inputs))

    def _count_features(self, n_inputs: int) -> int:
        """Return the number of features per time step for `n_inputs` input columns, without running a circuit."""
        return sum(member.n_features for member in self.lowered(n_inputs))

    def echo_state(self, u: ArrayLike, tolerance: float = 1e-6, random_state: Any = 0) -> EchoState:
        """Check on a simulator whether the inputs `u` make the reservoir's state independent of its initial state.

        One run starts as usual and one in a random product state. The distance is the Frobenius norm of the
        difference of their density matrices, on the connected group of qubits where it is largest.

        Parameters
        ----------
        u : array-like of shape (n_steps,) or (n_steps, n_inputs)
            The inputs.
        tolerance : float, default=1e-6
            The distance below which the start counts as forgotten.
        random_state : int, RandomState, Generator or None, default=0
            Draws the second start.

        Returns
        -------
        EchoState
            The answer, and the distances along the way.
        """
        tolerance = check_positive("tolerance", tolerance)
        inputs = check_array(as_columns(u), dtype=np.float64, input_name="u")
        backend = as_backend(self.backend)
        if not supports_method(backend, "state_distances"):
            raise ValueError("The echo-state check compares density matrices, so its backend must be a Simulator.")
        chunks = np.array_split(inputs, min(len(inputs), _MAX_CHECKPOINT_COUNT))
        steps = [member.step for member in self.lowered(inputs.shape[1])]
        distances = backend.state_distances(steps, chunks, check_random_state(random_state))
        return EchoState(bool(distances[-1] < tolerance), np.cumsum([0, *map(len, chunks)]), distances)
