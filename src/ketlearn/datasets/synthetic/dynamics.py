"""Benchmark series, generated from their equations."""

from typing import Any

import numpy as np
from scipy.integrate import odeint

from ketlearn.arrays import Floats
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_positive


def narma(n_steps: int, order: int = 2, inputs: str = "uniform", random_state: Any = 0) -> tuple[Floats, Floats]:
    """Generate a NARMA task, whose target is a nonlinear function of its own past and of the inputs.

    Parameters
    ----------
    n_steps : int
        The length of the series.
    order : int, default=2
        The number of past steps that the recurrence reads. High orders can diverge, and are then refused.
    inputs : {"uniform", "sine"}, default="uniform"
        "uniform" inputs lie in [0, 1]. They enter the recurrence times 0.3 for order 2 and times 0.2 for higher
        orders, which keeps it bounded. "sine" is a product of three slow sines (Suzuki, 2024, Eq. 5.12).
    random_state : int, Generator, RandomState or None, default=0
        Seeds the uniform inputs.

    Returns
    -------
    u : ndarray of shape (n_steps,)
        The inputs.
    y : ndarray of shape (n_steps,)
        The target. y[t] is the value that u[t] produces.

    Examples
    --------
    >>> narma(2, inputs="sine")[1].round(4)
    array([0.1006, 0.1409])
    """
    check_count("n_steps", n_steps)
    check_count("order", order, 2)
    random = check_random_state(random_state)
    if check_choice("inputs", inputs, ("uniform", "sine")) == "sine":
        u = drive = 0.1 * (np.sin(np.outer(np.arange(n_steps), [2.11, 3.73, 4.11]) * np.pi / 50).prod(axis=1) + 1)
    else:
        u = random.uniform(size=n_steps)
        drive = u * (0.3 if order == 2 else 0.2)
    y, v = [0.0] * order, [0.0] * (order - 1) + drive.tolist()
    for old, new in zip(v, v[order - 1 :], strict=False):
        if order == 2:
            y.append(0.4 * y[-1] + 0.4 * y[-1] * y[-2] + 0.6 * new**3 + 0.1)
        else:
            y.append(0.3 * y[-1] + 0.05 * y[-1] * sum(y[-order:]) + 1.5 * old * new + 0.1)
    if not abs(y[-1]) < 10:
        raise ValueError(f"The NARMA recurrence of order {order} diverges on these inputs. Use a lower order.")
    return u, np.array(y[order:])


def mackey_glass(n_steps: int, delay: int = 17, random_state: Any = 0) -> Floats:
    """Generate the Mackey-Glass series, dx/dt = 0.2 x(t - delay) / (1 + x(t - delay)^10) - 0.1 x.

    Parameters
    ----------
    n_steps : int
        The length of the series.
    delay : int, default=17
        The delay of the feedback. The series is chaotic from a delay of 17.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the starting value.

    Returns
    -------
    ndarray of shape (n_steps,)
        The values at unit times, after a transient of 500.

    Examples
    --------
    >>> mackey_glass(100).shape
    (100,)
    """
    substeps, transient = 10, 500
    lag = check_count("delay", delay) * substeps
    x = [float(check_random_state(random_state).uniform(0.9, 1.3))] * (lag + 1)
    for _ in range((check_count("n_steps", n_steps) + transient) * substeps):  # The trapezoidal rule.
        feedback = sum(0.1 * past / (1 + past**10) for past in (x[-lag - 1], x[-lag]))
        x.append((x[-1] * (substeps - 0.05) + feedback) / (substeps + 0.05))
    return np.array(x[::substeps][-n_steps:])


def lorenz(n_steps: int, dt: float = 0.02, random_state: Any = 0) -> Floats:
    """Generate a trajectory of Lorenz's system, with sigma = 10, rho = 28 and beta = 8/3.

    Parameters
    ----------
    n_steps : int
        The length of the series.
    dt : float, default=0.02
        The time between two steps.
    random_state : int, Generator, RandomState or None, default=0
        Seeds the starting point.

    Returns
    -------
    ndarray of shape (n_steps, 3)
        The coordinates x, y and z, from a time when the trajectory has reached the attractor.

    Examples
    --------
    >>> lorenz(100).shape
    (100, 3)
    """

    def compute_derivative(state: Floats, time: float) -> tuple[float, float, float]:
        x, y, z = state
        return 10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z

    times = 20 + check_positive("dt", dt) * np.arange(check_count("n_steps", n_steps))
    start = 1 + check_random_state(random_state).uniform(size=3)
    return odeint(compute_derivative, start, [0, *times], mxstep=10**6)[1:]
