"""A reservoir that is driven by its own measurements as well as by its inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from ketlearn.arrays import Floats
from ketlearn.backends import Backend
from ketlearn.engine.density.feedback import Feedback
from ketlearn.reservoirs.base import QuantumReservoir
from ketlearn.reservoirs.drives import BackendDrive, Drive, Member, run_with_feedback


@dataclass(frozen=True, eq=False)
class FeedbackState:
    """The immutable state of a `FeedbackReservoir` between two runs.

    Attributes
    ----------
    inner : object
        The backend's state of the reservoir inside.
    features : ndarray of shape (n_sequences, n_features)
        The last step's features, which the next step receives.
    """

    inner: Any
    features: Floats


class FeedbackReservoir(QuantumReservoir):
    """Feed each step's measured features into the next step's inputs (Kobayashi, Fujii and Yamamoto, 2024).

    At step t, the reservoir inside receives u[t] + gains @ features[t - 1], clipped to the inputs that it accepts.
    The features start at zero. With shots, the measured values are fed back. A simulator or twin runs the whole
    loop in compiled code, and a device runs a job for each step.

    Parameters
    ----------
    reservoir : CircuitReservoir, HamiltonianReservoir or another quantum reservoir
        It must have no backend of its own.
    gains : array-like of shape (n_reservoir_inputs, n_features)
        It may have more rows than the data has columns. The further inputs then carry feedback alone.
    backend : Backend, optional
        Where it runs. By default, the exact simulator.

    Examples
    --------
    >>> from ketlearn.reservoirs import HamiltonianReservoir
    >>> FeedbackReservoir(HamiltonianReservoir("I", ["X"]), gains=[[0.5]]).fit_transform([0.0, 0.0]).round(3)
    array([[1.  ],
           [0.54]])
    """

    def __init__(self, reservoir: QuantumReservoir, gains: ArrayLike, backend: Backend | None = None) -> None:
        self.reservoir = reservoir
        self.gains = gains
        self.backend = backend

    def _get_hosted_models(self) -> QuantumReservoir:
        """Return the wrapped reservoir, which runs on this reservoir's backend."""
        return self.reservoir

    def _validate_reservoir(self) -> QuantumReservoir:
        """Return `reservoir`. Raise ValueError unless it is a quantum reservoir without a backend."""
        if not isinstance(self.reservoir, QuantumReservoir):
            raise ValueError(f"reservoir must be a quantum reservoir, not {self.reservoir!r}.")
        if self.reservoir.backend is not None:
            raise ValueError("Give the backend to the FeedbackReservoir, not to the reservoir inside it.")
        return self.reservoir

    def bounds(self) -> tuple[float, float]:
        return self._validate_reservoir().bounds()

    def lowered(self, n_inputs: int) -> list[Member]:
        raise ValueError(
            "A FeedbackReservoir has no fixed step, so it has no echo-state check and cannot be part of another "
            "reservoir. For an ensemble, put the ensemble inside it."
        )

    def _count_features(self, n_inputs: int) -> int:
        """Return the number of features per time step, which is the number of columns of the feedback `gains`."""
        return int(np.shape(self.gains)[1])

    def drive(self, n_inputs: int) -> Drive:
        gains = check_array(self.gains, dtype=np.float64, input_name="gains")
        members, bounds = self._validate_reservoir().lowered(max(n_inputs, len(gains))), self.bounds()
        n_features = sum(member.n_features for member in members)
        if len(gains) < n_inputs or gains.shape[1] != n_features:
            raise ValueError(
                f"gains needs a row for each of the reservoir's inputs ({n_inputs} or more) and a column for each of "
                f"its {n_features} features, but its shape is {gains.shape}."
            )
        open_loop_drive = BackendDrive(self.backend, members)
        offsets, limits = np.zeros(len(gains)), np.full(len(gains), np.inf)

        def run_feedback_loop(inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
            if state is None:
                state = FeedbackState(None, np.zeros((len(inputs), n_features)))
            if not isinstance(state, FeedbackState) or state.features.shape != (len(inputs), n_features):
                raise ValueError("state must come from an earlier run of this reservoir, on as many sequences.")
            low, high = (np.full((inputs.shape[1], len(gains)), bound) for bound in bounds)
            feedback = Feedback(gains, offsets, limits, low, high)
            padded_inputs = np.pad(inputs, ((0, 0), (0, 0), (0, len(gains) - n_inputs)))
            features, inner_state = run_with_feedback(
                open_loop_drive, feedback, padded_inputs, state.features, state.inner
            )
            return features, FeedbackState(inner_state, features[:, -1].copy()) if features.size else state

        return run_feedback_loop
