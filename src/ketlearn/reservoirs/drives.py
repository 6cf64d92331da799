"""Functions that run a reservoir, in open loop or with feedback from its features."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import block_diag, csr_array, eye_array

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.capabilities import supports_method
from ketlearn.circuits.steps import Step
from ketlearn.engine.density.feedback import Feedback, add_feedback


class Drive(Protocol):
    """A function that runs a reservoir on a batch of input sequences."""

    def __call__(self, inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
        """Run `inputs` of shape (sequences, steps, inputs) from `state`, or from the initial state if it is None.

        Return the features, of shape (sequences, steps, features), and the final state. With `read=False` only the
        state is required, so a device runs no circuits.
        """


class Member(NamedTuple):
    """One independent quantum reservoir, with its time step compiled to the form that a backend runs."""

    step: Step
    mixing: csr_array | None
    """The matrix that combines Pauli strings into observables, or None if each observable is one string."""

    @property
    def n_features(self) -> int:
        """The number of output columns per time step."""
        return self.step.n_outputs if self.mixing is None else self.step.n_reads * int(self.mixing.shape[1])


class BackendDrive:
    """A function (`Drive`) that runs several quantum reservoirs on one backend and concatenates their features."""

    def __init__(self, backend: Backend | None, members: list[Member]) -> None:
        self._backend = as_backend(backend, "trajectories")
        self._steps = [member.step for member in members]
        self._mixing = None
        if any(member.mixing is not None for member in members):
            blocks = [
                eye_array(len(step.paulis)) if mixing is None else mixing
                for step, mixing in members
                for _ in range(step.n_reads)
            ]
            self._mixing = block_diag(blocks, format="csr")

    def _combine_strings(self, expectation_values: Floats, state: Any) -> tuple[Floats, Any]:
        """Return the reservoir features, which are weighted sums of Pauli strings' `expectation_values`, and `state`.

        `expectation_values` has shape (sequences, steps, Pauli strings). `state` is passed through unchanged.
        """
        if self._mixing is None:
            return expectation_values, state
        return (expectation_values.reshape(-1, expectation_values.shape[2]) @ self._mixing).reshape(
            *expectation_values.shape[:2], -1
        ), state

    def __call__(self, inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
        return self._combine_strings(*self._backend.trajectories(self._steps, inputs, state, read))

    def run_closed_loop(self, inputs: Floats, state: Any, feedback: Feedback) -> tuple[Floats, Any] | None:
        """Run the reservoirs from `state` on all the time steps of `inputs` in one backend call, with feedback.

        From the second step on, `feedback` adds a linear function of the previous step's features to the inputs.
        Return the features and the final state, or None if the backend must be called once per time step.
        """
        backend: Any = self._backend
        if not supports_method(backend, "closed_loop"):
            return None
        if self._mixing is not None:
            feedback = feedback._replace(gains=np.ascontiguousarray((self._mixing @ feedback.gains.T).T))
        result = backend.closed_loop(self._steps, inputs, state, feedback)
        return None if result is None else self._combine_strings(*result)


def run_with_feedback(
    drive: Drive, feedback: Feedback, inputs: Floats, features: Floats, state: Any
) -> tuple[Floats, Any]:
    """Run the reservoir function `drive` from `state`, feeding each step's features into the next step's inputs.

    `inputs` has shape (sequences, steps, inputs), and `feedback` maps features to the values added to the inputs.
    `features`, of shape (sequences, features), supplies the first step's feedback. Return the features of every
    step and the final state.
    """
    feedback = Feedback(*(np.array(array, float, order="C") for array in feedback))
    inputs = np.array(inputs, float, order="C")
    outputs = np.empty((*inputs.shape[:2], features.shape[1]))
    for step in range(inputs.shape[1]):
        add_feedback(feedback, np.array(features, float, order="C"), inputs, step)
        if step == 0 and isinstance(drive, BackendDrive):
            result = drive.run_closed_loop(inputs, state, feedback)
            if result is not None:
                return result
        outputs[:, step : step + 1], state = drive(inputs[:, step : step + 1].copy(), state)
        features = outputs[:, step]
    return outputs, state
