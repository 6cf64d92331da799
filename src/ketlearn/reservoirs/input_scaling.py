"""A reservoir with the affine input scaling that was fitted to one data set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import as_backend
from ketlearn.backends.model_api import apply_plan
from ketlearn.backends.replacement import clone_on_same_backends
from ketlearn.reservoirs.base import QuantumReservoir, Reservoir
from ketlearn.reservoirs.drives import Drive
from ketlearn.reservoirs.ensemble import UNIFORM_STD, diverse_ensemble
from ketlearn.seeds import check_seed
from ketlearn.validation import is_auto

_STEADY_STATE_STEPS = 200
CHUNK_STEPS = 2048


class ScaledDrive(NamedTuple):
    """A function that scales inputs, clips them to a reservoir's input range, and runs the reservoir."""

    unscaled_drive: Drive
    slope: Floats
    shift: Floats
    bounds: tuple[float, float]

    def scale_inputs(self, inputs: Floats) -> Floats:
        """Return `slope * inputs + shift`, clipped to `bounds`."""
        return np.clip(self.slope * inputs + self.shift, *self.bounds)

    def __call__(self, inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
        return self.unscaled_drive(self.scale_inputs(inputs), state, read)


@dataclass(frozen=True, eq=False)
class ScaledReservoir:
    """A fitted model's reservoir and input scaling: the reservoir receives `slope * u + shift`.

    Attributes
    ----------
    reservoir : Reservoir
        The reservoir itself.
    slope : ndarray of shape (n_inputs,)
        The factor on each input.
    shift : ndarray of shape (n_inputs,)
        What is then added to each.
    mean : ndarray of shape (n_inputs,)
        The mean of the training inputs.
    """

    reservoir: Reservoir
    slope: Floats
    shift: Floats
    mean: Floats

    def drive(self, backend: Any) -> ScaledDrive:
        """Return a function that scales and clips its inputs, and then runs the reservoir on `backend`.

        Parameters
        ----------
        backend : Backend or None
            Where it runs. With None, on the reservoir's own backend.

        Returns
        -------
        callable
            As for `Reservoir.drive`.
        """
        reservoir = self.reservoir
        if backend is not None:
            if not isinstance(reservoir, QuantumReservoir):
                raise ValueError(f"{type(reservoir).__name__} runs no circuits, so it takes no backend.")
            reservoir = type(reservoir)(**{**reservoir.get_params(deep=False), "backend": backend})
        return ScaledDrive(reservoir.drive(len(self.mean)), self.slope, self.shift, reservoir.bounds())

    def settled(self, drive: Drive) -> Any:
        """Return the steady state of the reservoir under the mean training input.

        Parameters
        ----------
        drive : callable
            What `drive` returned.

        Returns
        -------
        object
            A state to run from.
        """
        return drive(np.tile(self.mean, (1, _STEADY_STATE_STEPS, 1)), None, read=False)[1]

    def stream(self, backend: Any, inputs: Floats, start: int = 0) -> Iterator[tuple[int, Floats]]:
        """Run the reservoir from its steady state and yield its features in chunks, which bounds the memory use.

        Parameters
        ----------
        backend : Backend or None
            Where it runs. With None, on the reservoir's own backend.
        inputs : ndarray of shape (n_steps, n_inputs)
            The unscaled inputs.
        start : int, default=0
            The first step whose features are wanted.

        Returns
        -------
        iterator of (int, ndarray)
            Each piece's first step, and its features.
        """
        drive = self.drive(backend)
        state = advance_state(drive, inputs[None, :start], self.settled(drive))
        for chunk_start in range(start, len(inputs), CHUNK_STEPS):
            features, state = drive(inputs[None, chunk_start : chunk_start + CHUNK_STEPS], state)
            yield chunk_start, features[0]


def get_current_backend(model: Any) -> Any:
    """Return the backend that the current parameters of `model` select, which may differ from the one at fit time."""
    if model.backend is None and isinstance(model.reservoir, QuantumReservoir):
        return as_backend(model.reservoir.backend)
    return model.backend


def get_planned_backend(model: Any) -> Any:
    """Return the current backend of `model`, with its "auto" settings replaced by the values selected in `fit`.

    `model.plan_` holds those values: the shots per circuit, and the window (the number of past steps replayed in
    each circuit).
    """
    return apply_plan(get_current_backend(model), model.plan_)


def advance_state(drive: Drive, inputs: Floats, state: Any) -> Any:
    """Run the reservoir function `drive` from `state` on `inputs`, and return only the final state.

    `inputs` has shape (sequences, steps, inputs). No features are read, so a quantum device runs no circuits.
    """
    chunk_length = max(1, CHUNK_STEPS // len(inputs))
    for start in range(0, inputs.shape[1], chunk_length):
        state = drive(inputs[:, start : start + chunk_length], state, read=False)[1]
    return state


def build_scaled_reservoir(reservoir: Any, inputs: Floats, gain: float | None, random_state: Any) -> ScaledReservoir:
    """Return a copy of `reservoir`, or the default ensemble for "auto", with an input scaling fitted to `inputs`.

    Each scaled column is centred on 0.5 and has a range of `gain`. For "auto", its standard deviation is instead
    `gain` times that of a uniform distribution on [0, 1], and `random_state` seeds the ensemble. If `gain` is
    None, nothing is scaled, and ValueError is raised if `inputs` exceed the reservoir's bounds.
    """
    check_seed(random_state)
    mean = inputs.mean(axis=0)
    if is_auto(reservoir):
        reservoir = diverse_ensemble(n_inputs=inputs.shape[1], random_state=random_state)
        centre, width = mean, inputs.std(axis=0) / UNIFORM_STD
    elif isinstance(reservoir, Reservoir):
        reservoir = clone_on_same_backends(reservoir)
        centre, width = (inputs.min(axis=0) + inputs.max(axis=0)) / 2, np.ptp(inputs, axis=0)
    else:
        raise ValueError(f'reservoir must be "auto" or a reservoir such as NoiseInducedReservoir(), not {reservoir!r}.')
    if gain is None:
        low, high = reservoir.bounds()
        if inputs.min() < low or inputs.max() > high:
            raise ValueError(
                f"{type(reservoir).__name__} takes inputs in [{low:g}, {high:g}], but the training inputs span "
                f"[{inputs.min():g}, {inputs.max():g}]. Scale them first, or set scale_inputs=True."
            )
        return ScaledReservoir(reservoir, np.ones_like(mean), np.zeros_like(mean), mean)
    slope = np.divide(gain, width, out=np.zeros_like(width), where=width > 1e-13 * np.abs(centre))
    return ScaledReservoir(reservoir, slope, 0.5 - slope * centre, mean)
