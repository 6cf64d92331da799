"""Classical reservoirs, which are the baselines for quantum ones."""

from functools import lru_cache
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.reservoirs.base import Reservoir
from ketlearn.reservoirs.drives import Drive
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_count, check_number


@lru_cache(maxsize=4)
def _draw_network_weights(n_nodes: int, n_inputs: int, seed: int) -> tuple[Floats, Floats, Floats]:
    """Draw the recurrent matrix (spectral radius 1), input matrix and bias vector of an echo state network."""
    rng = np.random.RandomState(seed)
    recurrent = rng.normal(size=(n_nodes, n_nodes))
    recurrent /= np.abs(interruptible_linalg.eigvals(recurrent)).max()
    return recurrent, rng.uniform(-1, 1, (n_inputs, n_nodes)) / n_inputs**0.5, rng.uniform(-1, 1, n_nodes)


def _resolve_state(state: Any, shape: tuple[int, ...]) -> Floats:
    """Return the reservoir state `state`, or zeros of `shape` for None. Raise ValueError for any other shape."""
    if state is not None and np.shape(state) != shape:
        raise ValueError("state must come from an earlier run of this reservoir, on as many sequences.")
    return np.zeros(shape) if state is None else state


class DelayLine(Reservoir):
    """A classical reservoir whose features are the last `length` inputs, newest first.

    With a linear readout, the model is a linear autoregression.

    Parameters
    ----------
    length : int, default=10
        How many inputs it holds.

    Examples
    --------
    >>> DelayLine(2).fit_transform([1, 2, 3])
    array([[1., 0.],
           [2., 1.],
           [3., 2.]])
    """

    def __init__(self, length: int = 10) -> None:
        self.length = length

    def drive(self, n_inputs: int) -> Drive:
        length = check_count("length", self.length, limit=100_000)

        def run_delay_line(inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
            n_steps = inputs.shape[1]
            line = np.concatenate([_resolve_state(state, (len(inputs), length - 1, n_inputs)), inputs], axis=1)
            delayed = [line[:, start : start + n_steps] for start in reversed(range(length))]
            return np.concatenate(delayed, axis=2), line[:, n_steps:].copy()

        return run_delay_line


class EchoStateNetwork(Reservoir):
    """A classical reservoir: x <- (1 - leak) x + leak tanh(W x + W_in (2u - 1) + b).

    Parameters
    ----------
    n_nodes : int, default=100
        The size of the state x.
    spectral_radius : float, default=0.9
        That of the Gaussian random matrix W. A larger one remembers longer.
    input_scale : float, default=1.0
        The entries of W_in are uniform, up to this size.
    leak : float, default=1.0
        The fraction of the state that each step replaces.
    bias : float, default=0.5
        The entries of b are uniform, up to this size.
    random_state : int, default=0
        Draws W, W_in and b.

    Examples
    --------
    >>> EchoStateNetwork(n_nodes=20).fit_transform([0.1, 0.5]).shape
    (2, 20)
    """

    def __init__(
        self,
        n_nodes: int = 100,
        spectral_radius: float = 0.9,
        input_scale: float = 1.0,
        leak: float = 1.0,
        bias: float = 0.5,
        random_state: int = 0,
    ) -> None:
        self.n_nodes = n_nodes
        self.spectral_radius = spectral_radius
        self.input_scale = input_scale
        self.leak = leak
        self.bias = bias
        self.random_state = random_state

    def drive(self, n_inputs: int) -> Drive:
        n_nodes, leak = check_count("n_nodes", self.n_nodes, limit=5000), check_number("leak", self.leak, 0, 1)
        recurrent_weights, input_weights, bias = _draw_network_weights(
            n_nodes, n_inputs, check_count("random_state", self.random_state, 0)
        )
        recurrent_weights = recurrent_weights * check_number("spectral_radius", self.spectral_radius, 0)
        input_weights = input_weights * check_number("input_scale", self.input_scale, 0)
        bias = bias * check_number("bias", self.bias, 0)

        def run_network(inputs: Floats, state: Any, read: bool = True) -> tuple[Floats, Any]:
            nodes = _resolve_state(state, (len(inputs), n_nodes))
            features = (2 * inputs - 1) @ input_weights + bias
            for step in range(inputs.shape[1]):
                nodes = (1 - leak) * nodes + leak * np.tanh(nodes @ recurrent_weights + features[:, step])
                features[:, step] = nodes
            return features, nodes

        return run_network
