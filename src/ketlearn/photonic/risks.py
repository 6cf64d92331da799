"""The two no-free-lunch theorems, each beside a Monte Carlo check with a learner that fits its data exactly."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import ortho_group, unitary_group

from ketlearn.arrays import Floats
from ketlearn.errors import ResourceError
from ketlearn.runtime.distributions import as_generator
from ketlearn.runtime.interruptible_linalg import call_blas_interruptibly
from ketlearn.validation import check_choice, check_count

_BLOCK_ELEMENT_COUNT = 2**18
_MAX_OPERATION_COUNT = 10**11


class Risk(NamedTuple):
    """The risk (generalisation error) of learning a unitary, averaged over random targets and training sets.

    Attributes
    ----------
    bound : float
        The no-free-lunch bound, in closed form.
    simulated : float
        The Monte Carlo mean for a learner that fits its training data exactly.
    standard_error : float
        The standard error of `simulated`.
    """

    bound: float
    simulated: float
    standard_error: float


def _sample_overlap_traces(
    group: Any, size: int, learned_dimension: int, draws: int, random_state: Any
) -> NDArray[Any]:
    """Return `draws` samples of Tr(U^dagger V), for Haar-random targets U of order `size` from the SciPy `group`.

    V equals U on a random subspace of `learned_dimension`, and is Haar-random on its complement.
    """
    if check_count("draws", draws, 2) * size**3 > _MAX_OPERATION_COUNT:
        raise ResourceError(
            f"{draws:,} draws of matrices of size {size:,} exceed the limit of {_MAX_OPERATION_COUNT:.0e} for draws "
            "times the "
            "size cubed. Use fewer draws, or a smaller system."
        )
    rng, block_size = as_generator(random_state), 1 + _BLOCK_ELEMENT_COUNT // size**2

    def draw_traces(count: int) -> NDArray[Any]:
        targets, frames = (group.rvs(size, count, rng).reshape(count, size, size) for _ in range(2))
        hypotheses = frames.copy()
        if (free_dimension := size - learned_dimension) > 0:
            hypotheses[:, :, learned_dimension:] @= group.rvs(free_dimension, count, rng).reshape(
                count, free_dimension, free_dimension
            )
        return (targets.conj() * (targets @ hypotheses @ frames.conj().mT)).sum(axis=(1, 2))

    counts = [min(block_size, draws - start) for start in range(0, draws, block_size)]
    return np.concatenate(
        [call_blas_interruptibly(draw_traces, count, n_multiplications=count * size**3) for count in counts]
    )


def _summarize_risks(bound: float, risks: Floats) -> Risk:
    """Return `bound`, clipped at 0, with the mean and standard error of the sampled `risks`."""
    return Risk(max(bound, 0.0), float(risks.mean()), float(risks.std(ddof=1) / len(risks) ** 0.5))


def entangled_risk(dimension: int, rank: int, n_states: int, draws: int = 2000, random_state: Any = None) -> Risk:
    """Compute the mean infidelity of a unitary that is learned from entangled training states.

    The states' supports must be independent, as they are after a random rotation of each.

    Parameters
    ----------
    dimension : int
        The dimension of the space on which the unitary acts.
    rank : int
        The Schmidt rank of each training state. 1 means no entanglement.
    n_states : int
        The number of training states.
    draws : int, default=2000
        Random targets in the Monte Carlo check.
    random_state : int, Generator or RandomState, optional
        Seeds the Monte Carlo check.

    Returns
    -------
    Risk
        The closed form, beside the simulated value.

    Examples
    --------
    >>> round(entangled_risk(dimension=8, rank=2, n_states=2).bound, 3)
    0.653
    """
    d = check_count("dimension", dimension, 2)
    learned_dimension = check_count("rank", rank) * check_count("n_states", n_states, 0)
    if rank > d:
        raise ValueError(f"rank must be at most the dimension, {d}, not {rank}.")
    traces = _sample_overlap_traces(unitary_group, d, learned_dimension, draws, random_state)
    return _summarize_risks(
        1 - (learned_dimension**2 + d + 1) / (d * (d + 1)), 1 - (d + np.abs(traces) ** 2) / (d * (d + 1))
    )


def linear_optics_risk(
    n_modes: int, n_states: int, ensemble: str = "orthogonal", draws: int = 2000, random_state: Any = None
) -> Risk:
    """Compute the risk of learning a linear-optical map from coherent states (Volkoff et al., 2021).

    For a phase-space map O that is learned as T, the risk is |T - O|^2 / (8 n_modes).

    Parameters
    ----------
    n_modes : int
        The number of modes.
    n_states : int
        The number of coherent training states.
    ensemble : {"orthogonal", "unitary"}, default="orthogonal"
        The targets: all orthogonal maps, as published, or physical interferometers, which take half as many states.
    draws : int, default=2000
        Random targets in the Monte Carlo check.
    random_state : int, Generator or RandomState, optional
        Seeds the Monte Carlo check.

    Returns
    -------
    Risk
        The closed form, beside the simulated value.

    Examples
    --------
    >>> linear_optics_risk(n_modes=4, n_states=2).bound
    0.375
    """
    m, learned_dimension = check_count("n_modes", n_modes), check_count("n_states", n_states, 0)
    physical = check_choice("ensemble", ensemble, ("orthogonal", "unitary")) == "unitary"
    group, size = (unitary_group, m) if physical else (ortho_group, 2 * m)
    return _summarize_risks(
        (1 - learned_dimension / size) / 2,
        (1 - _sample_overlap_traces(group, size, learned_dimension, draws, random_state).real / size) / 2,
    )
