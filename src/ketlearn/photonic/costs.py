"""How far a circuit is from a target: the probability that a detector clicks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.photonic.fock import compute_fock_fidelity
from ketlearn.photonic.gates import Gate, OpticalCircuitBatch, as_gates, count_modes
from ketlearn.photonic.gaussian import compute_gaussian_fidelities, is_gaussian
from ketlearn.photonic.probes import Probe, make_probe
from ketlearn.runtime.distributions import as_generator
from ketlearn.validation import check_count, check_shots

_BLOCK_ELEMENT_COUNT = 2**15


class UnitaryCost(NamedTuple):
    """The cost (one minus the fidelity) of an optical circuit against a target, with the probability that the
    simulation lost above its photon-number cutoff.

    Attributes
    ----------
    value : float
        The cost, from 0 for a perfect imitation to 1.
    leakage : float
        The fraction of the probe state's weight beyond the cutoff. It is 0 for Gaussian circuits.
    cutoff : int or None
        The Fock levels kept in each mode, or None for Gaussian circuits, which need no cutoff.
    """

    value: float
    leakage: float
    cutoff: int | None


def compute_fidelities(target: Sequence[Gate], batch: OpticalCircuitBatch, probe: Probe, cutoff: int | None) -> Floats:
    """Return the fidelity with `target`, which is one minus the cost, of each circuit of `batch` on the input states
    `probe`.
    """
    rows = range(len(batch.values))
    if not is_gaussian(target, batch.gates):
        return np.array([compute_fock_fidelity(target, batch.get_circuit(row), probe, cutoff).value for row in rows])
    block_size = 1 + _BLOCK_ELEMENT_COUNT // (2 * probe.n_modes) ** 2
    blocks = (
        OpticalCircuitBatch(batch.gates, batch.values[start : start + block_size]) for start in rows[::block_size]
    )
    return np.concatenate([compute_gaussian_fidelities(target, block, probe) for block in blocks])


def compute_exact_cost(
    target: Sequence[Gate], circuit: Sequence[Gate], probe: Probe, cutoff: int | None
) -> UnitaryCost:
    """Return 1 - fidelity of `circuit` with `target` on the input states `probe`, without shot noise.

    Gaussian circuits have a closed form. Others are simulated with `cutoff` Fock levels for each mode, and the result
    also holds the cutoff and the probability that leaked beyond it.
    """
    if is_gaussian(target, circuit):
        return UnitaryCost(
            max(1 - float(compute_gaussian_fidelities(target, OpticalCircuitBatch.from_gates(circuit), probe)[0]), 0.0),
            0.0,
            None,
        )
    fidelity, leakage, cutoff = compute_fock_fidelity(target, circuit, probe, cutoff)
    return UnitaryCost(max(1 - fidelity, 0.0), leakage, cutoff)


def add_shot_noise(costs: Any, shots: int, rng: np.random.Generator) -> Any:
    """Return a binomial estimate, from `shots` shots, of each of the exact `costs`, which are probabilities.

    Each shot picks its input state at random, so the count of detections is binomial in the mean probability.
    """
    return rng.binomial(shots, np.clip(costs, 0, 1)) / shots


def check_shots_and_cutoff(shots: Any, cutoff: Any) -> None:
    """Validate `shots` and `cutoff`, either of which may be None."""
    if shots is not None:
        check_shots("shots", shots)
    if cutoff is not None:
        check_count("cutoff", cutoff, 2)


def unitary_cost(
    target: Any,
    circuit: Any = (),
    cost: str = "tmss",
    shots: int | None = None,
    random_state: Any = None,
    *,
    squeezing: float = 0.5,
    energy: float = 1.0,
    states: Any = None,
    cutoff: int | None = None,
) -> UnitaryCost:
    """Return the cost, one minus the fidelity, of the optical `circuit` against `target` on the input states that
    `cost` selects (Volkoff et al., 2021).

    Parameters
    ----------
    target : Gate, list of Gate, or matrix
        The unitary to imitate. A unitary matrix is an interferometer; another real one is symplectic.
    circuit : Gate, list of Gate, or matrix, default=()
        The imitation. By default it is the identity.
    cost : {"tmss", "local", "coherent"}, default="tmss"
        The global or the local cost on two-mode squeezed states, or the mean over coherent states.
    shots : int, optional
        Measurements for each evaluation of the cost. By default it is exact.
    random_state : int, Generator or RandomState, optional
        Seeds the coherent states and the shots.
    squeezing : float, default=0.5
        The squeezing of the probe state, for the "tmss" and "local" costs.
    energy : float, default=1.0
        The largest mean photon number of the random coherent states.
    states : array-like of shape (n_states, n_modes), optional
        Coherent amplitudes to use in place of random ones.
    cutoff : int, optional
        Fock levels in each mode, for non-Gaussian circuits. By default, enough to leak less than 1e-10.

    Returns
    -------
    UnitaryCost
        The cost, the leakage and the cutoff.

    Examples
    --------
    >>> from ketlearn.photonic import phase
    >>> round(unitary_cost(phase(0.3)).value, 5)
    0.02992
    """
    check_shots_and_cutoff(shots, cutoff)
    if cost == "coherent" and squeezing != 0.5:
        raise ValueError('squeezing does not apply to cost="coherent"; set energy instead.')
    target, circuit = as_gates(target), as_gates(circuit)
    rng = as_generator(random_state)
    result = compute_exact_cost(
        target, circuit, make_probe(cost, count_modes(target, circuit), squeezing, energy, states, rng), cutoff
    )
    return result if shots is None else result._replace(value=float(add_shot_noise(result.value, shots, rng)))
