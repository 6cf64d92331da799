"""Spatial multiplexing: many reservoirs on the same inputs, with their features side by side."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ketlearn import noise
from ketlearn.backends import Backend
from ketlearn.noise.base import as_noise_tuple
from ketlearn.reservoirs.base import QuantumReservoir
from ketlearn.reservoirs.circuit import NoiseInducedReservoir
from ketlearn.reservoirs.drives import Member
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_count

UNIFORM_STD = 12**-0.5
_MAX_NOISE_COUNT = 14
# These were tuned on training splits only, across the NARMA, laser, sunspot and classification tasks.
_DAMPING_RANGE = (0.05, 0.9)
_SCALE_RANGE = (0.1, 1.0)
_OFFSET_STD = 1.3


class ReservoirEnsemble(QuantumReservoir):
    """Quantum reservoirs that run on the same inputs and backend, with their features concatenated in order.

    Parameters
    ----------
    members : list of quantum reservoirs
        They all get the same inputs, and have no backend of their own.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.

    Examples
    --------
    >>> members = [NoiseInducedReservoir(2, scale) for scale in (1.0, 2.0, 3.0)]
    >>> ReservoirEnsemble(members).fit_transform([0.1, 0.5]).shape
    (2, 6)
    """

    def __init__(self, members: Sequence[QuantumReservoir], backend: Backend | None = None) -> None:
        self.members = members
        self.backend = backend

    def _get_hosted_models(self) -> Sequence[QuantumReservoir]:
        """Return the member reservoirs, which run on this ensemble's backend."""
        return self.members

    def _validate_members(self) -> Sequence[QuantumReservoir]:
        """Return `members`. Raise ValueError unless it is a non-empty list of quantum reservoirs without backends."""
        members = self.members
        if (
            not isinstance(members, list | tuple)
            or not members
            or not all(isinstance(m, QuantumReservoir) for m in members)
        ):
            raise ValueError(f"members must be a list of one or more quantum reservoirs, not {members!r}.")
        if any(member.backend is not None for member in members):
            raise ValueError("The members run together: give the backend to the ReservoirEnsemble, not to a member.")
        return members

    def bounds(self) -> tuple[float, float]:
        lows, highs = zip(*(member.bounds() for member in self._validate_members()), strict=True)
        return max(lows), min(highs)

    def lowered(self, n_inputs: int) -> list[Member]:
        return [lowered_member for member in self._validate_members() for lowered_member in member.lowered(n_inputs)]


def diverse_ensemble(n_members: int = 130, n_inputs: int = 1, random_state: Any = 0) -> ReservoirEnsemble:
    """Build the default reservoir: pairs of qubits, each with its own damping, input scale and offset.

    Each gives three features from one measurement basis: Z, Z and ZZ. It suits inputs with the mean and spread of a
    uniform draw from [0, 1].

    Parameters
    ----------
    n_members : int, default=130
        The number of pairs.
    n_inputs : int, default=1
        The number of inputs at each step.
    random_state : int, RandomState, Generator or None, default=0
        Draws each pair's settings.

    Returns
    -------
    ReservoirEnsemble
        It has three features for each member.

    Examples
    --------
    >>> diverse_ensemble(10).fit_transform([0.1, 0.5]).shape
    (2, 30)
    """
    n_inputs, rng = check_count("n_inputs", n_inputs), check_random_state(random_state)
    members = []
    for _ in range(check_count("n_members", n_members)):
        direction = rng.normal(size=n_inputs)
        if n_inputs > 1:  # Some members follow one input, and others a mixture.
            direction[rng.permutation(n_inputs)[rng.randint(1, n_inputs + 1) :]] = 0
        scale = direction / np.linalg.norm(direction) * math.exp(rng.uniform(*np.log(_SCALE_RANGE)))
        offset = rng.normal(0, _OFFSET_STD) - scale.sum() / 2
        rates = rng.uniform(*_DAMPING_RANGE, size=2)
        damping = [noise.OnQubits(noise.BuiltDamping(rate), qubit) for qubit, rate in enumerate(rates.tolist())]
        members.append(NoiseInducedReservoir(2, scale.tolist(), damping, float(offset), ("Z", "ZZ")))
    return ReservoirEnsemble(members)


def thesis_noises(rate: float = 0.1) -> dict[str, noise.Noise]:
    """Return the ten noise channels that Suzuki (2024, section 5.2.3) studies in a reservoir, keyed by name.

    Parameters
    ----------
    rate : float, default=0.1
        The strength of each.

    Returns
    -------
    dict of str to Noise
        Each kind by name, unitary ones first.
    """
    return {
        "X over-rotation": noise.OverRotation(rate, "X", random_state=0),
        "Z over-rotation": noise.OverRotation(rate, "Z", random_state=1),
        "CNOT bias": noise.CnotBias(rate),
        "one-hop entangler": noise.Entangler(rate, 1),
        "two-hop entangler": noise.Entangler(rate, 2),
        "bit flip": noise.BitFlip(rate),
        "phase flip": noise.PhaseFlip(rate),
        "depolarising": noise.Depolarizing(4 * rate / 3),
        "phase damping": noise.PhaseDamping(rate),
        "amplitude damping": noise.AmplitudeDamping(rate),
    }


def noise_combinations(noises: Any = None, n_qubits: int = 4, scale: float = math.pi) -> ReservoirEnsemble:
    """Build an ensemble with one `NoiseInducedReservoir` for each subset of the noise channels `noises`.

    Parameters
    ----------
    noises : list of Noise, optional
        By default the ten of `thesis_noises`, at a rate of 0.1, which give 1,024 members.
    n_qubits : int, default=4
        The qubits of each member.
    scale : float, default=pi
        Multiplies the inputs.

    Returns
    -------
    ReservoirEnsemble
        Member m has noise k if bit k of m is set.

    Examples
    --------
    >>> len(noise_combinations().members)
    1024
    """
    channels = as_noise_tuple(list(thesis_noises().values()) if noises is None else noises)
    if len(channels) > _MAX_NOISE_COUNT:
        raise ValueError(f"{len(channels)} noises have too many combinations; the limit is {_MAX_NOISE_COUNT}.")
    subsets = (
        [channel for k, channel in enumerate(channels) if subset >> k & 1] for subset in range(2 ** len(channels))
    )
    return ReservoirEnsemble([NoiseInducedReservoir(n_qubits, scale, subset) for subset in subsets])
