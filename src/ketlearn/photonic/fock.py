"""Fidelities in Fock space, for circuits with non-Gaussian gates. Modes that no gate joins are simulated apart."""

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln, nbdtrc, pdtrc, xlogy

from ketlearn.arrays import Complexes, Floats
from ketlearn.errors import ResourceError
from ketlearn.photonic.fock_gates import apply_gate, decompose_gate, invert_gate
from ketlearn.photonic.gates import Gate
from ketlearn.photonic.probes import Probe

_MAX_LEAKAGE = 1e-10
_MAX_AMPLITUDES = 2**25
_MAX_DENSE_LEVELS = (2048, 200)
"""The largest cutoff for non-diagonal gates on one mode, and on several joined modes."""
_MAX_LEVELS = 2**20


class Fidelity(NamedTuple):
    """A fidelity computed in Fock space, with the photon-number cutoff used and the leakage, the probability lost above
    it.
    """

    value: float
    leakage: float
    """The probe's weight that lies, or is sent, past the cutoff."""
    cutoff: int


def is_diagonal(*circuits: Sequence[Gate]) -> bool:
    """Return whether every gate of `circuits` is diagonal in the Fock basis."""
    return all(gate.name in ("phase", "kerr") for gates in circuits for gate in gates)


def _find_connected_modes(gates: Sequence[Gate], n_modes: int) -> list[list[int]]:
    """Partition the `n_modes` modes into the groups that `gates` connect."""
    labels = list(range(n_modes))
    for gate in gates:
        joined = {labels[mode] for mode in gate.modes}
        labels = [min(joined) if label in joined else label for label in labels]
    return [[mode for mode in range(n_modes) if labels[mode] == label] for label in sorted(set(labels))]


@lru_cache(maxsize=64)
def _estimate_cutoff(n_modes: int, ratio: float | None, energy: float) -> int:
    """Return a photon-number cutoff above which the input light has less than a tenth of the probability that may be
    lost.

    The probe is thermal light on `n_modes` modes with the Boltzmann `ratio`, or if that is None, coherent light of mean
    photon number `energy`.
    """
    levels = 2
    while levels <= _MAX_LEVELS:
        if (pdtrc(levels - 1, energy) if ratio is None else nbdtrc(levels - 1, n_modes, 1 - ratio)) < _MAX_LEAKAGE / 10:
            break
        levels += 1 + levels // 32
    return levels


class _Component:
    """The gates of U V^dagger or V^dagger U on one connected group of `modes`, where U and V are the two optical
    circuits being compared.
    """

    def __init__(self, gates: Sequence[Gate], modes: list[int], probe: Probe) -> None:
        self.gates, self.modes, self.probe = [gate for gate in gates if gate.modes[0] in modes], modes, probe
        self.ratio = math.tanh(probe.squeezing) ** 2
        if probe.cost == "coherent":
            self.levels = _estimate_cutoff(1, None, float((np.abs(probe.amplitudes[:, modes]) ** 2).sum(axis=1).max()))
        else:
            self.levels = _estimate_cutoff(len(modes), self.ratio, 0)

    def _check_size_limits(self, n_states: int, cutoff: int) -> None:
        """Raise ResourceError if `n_states` states with `cutoff` levels in each mode exceed the simulation's limits."""
        max_cutoff = _MAX_LEVELS if is_diagonal(self.gates) else _MAX_DENSE_LEVELS[len(self.modes) > 1]
        if cutoff > max_cutoff or n_states * cutoff ** len(self.modes) > _MAX_AMPLITUDES:
            raise ResourceError(
                f"Fock space on {len(self.modes)} joined mode(s) needs {n_states:,} states with a cutoff of "
                f"{cutoff:,}; "
                f"the limits are {_MAX_AMPLITUDES:,} amplitudes and a cutoff of {max_cutoff:,}. "
                "Lower squeezing or energy, "
                'use cost="coherent", or give a cutoff and read the leakage.'
            )

    def _evolve_states(self, states: Complexes) -> tuple[Complexes, Floats]:
        """Apply the gates to `states`, which may be overwritten. Return the results and their squared norms."""
        for gate in self.gates:
            states = apply_gate(gate, states, [1 + self.modes.index(mode) for mode in gate.modes])
        flat = states.reshape(len(states), -1)
        return states, np.vecdot(flat, flat).real

    def compute_fidelities(self, cutoff: int) -> tuple[Floats, float]:
        """Return the fidelities with `cutoff` Fock levels for each mode, and the probability lost beyond the cutoff.

        There is one fidelity for each coherent input state, one for each two-mode squeezed pair (local cost), or one in
        all (global cost).
        """
        n = np.arange(cutoff)
        if self.probe.cost == "coherent":
            self._check_size_limits(len(self.probe.amplitudes), cutoff)
            alphas = self.probe.amplitudes.T[self.modes, :, None]
            sizes = np.exp(xlogy(n, np.abs(alphas)) - np.abs(alphas) ** 2 / 2 - gammaln(n + 1) / 2)
            factors = sizes * np.exp(1j * np.angle(alphas) * n)
            return self._compute_return_probabilities(reduce(lambda a, b: np.einsum("s...,sn->s...n", a, b), factors))
        thermal = (1 - self.ratio) * self.ratio**n
        if is_diagonal(self.gates):  # Then one vector with the thermal weights has the same overlap.
            self._check_size_limits(1, cutoff)
            return self._compute_return_probabilities(np.sqrt(thermal)[None].astype(complex))
        return self._compute_entangled_fidelities(thermal)

    def _compute_return_probabilities(self, states: Complexes) -> tuple[Floats, float]:
        """Return |<psi|gates|psi>|^2 for each psi in `states`, normalised, and the mean probability beyond
        the cutoff.
        """
        after, norms = self._evolve_states(states.copy())
        before, after = states.reshape(len(states), -1), after.reshape(len(states), -1)
        return np.abs(np.vecdot(before, after) / np.vecdot(before, before)) ** 2, 1 - norms.mean()

    def _compute_entangled_fidelities(self, thermal: Floats) -> tuple[Floats, float]:
        """Return the fidelities on two-mode squeezed pairs with the photon number distribution `thermal`, and the
        probability lost above the photon-number cutoff.
        """
        cutoff, m = len(thermal), len(self.modes)
        levels = min(self.levels, cutoff)
        self._check_size_limits(math.comb(levels - 1 + m, m), cutoff)
        numbers = np.argwhere(np.indices((levels,) * m).sum(axis=0) < levels)
        columns, weights = np.arange(len(numbers)), thermal[numbers].prod(axis=1)
        states = np.zeros((len(numbers), *[cutoff] * m), complex)
        states[columns, *numbers.T] = 1
        states, norms = self._evolve_states(states)
        leakage = float(1 - weights @ norms)
        if self.probe.cost == "tmss" or m == 1:
            return np.abs([weights @ states[columns, *numbers.T] / weights.sum()]) ** 2, leakage
        pairs = []
        for j, photon_counts in enumerate(numbers.T):
            others, group = np.unique(np.delete(numbers, j, axis=1), axis=0, return_inverse=True)
            trace = (group.ravel() == np.arange(len(others))[:, None]) * thermal[photon_counts]
            kraus = trace @ np.moveaxis(states, 1 + j, 1)[columns, photon_counts].reshape(len(photon_counts), -1)
            other_weights = thermal[others].prod(axis=1)
            pairs.append(other_weights @ np.vecdot(kraus, kraus).real / (other_weights @ trace.sum(axis=1) ** 2))
        return np.array(pairs), leakage


def compute_fock_fidelity(
    target: Sequence[Gate], circuit: Sequence[Gate], probe: Probe, cutoff: int | None
) -> Fidelity:
    """Return the fidelity (one minus the cost) of `circuit` with `target` on the input states `probe`, simulated in
    Fock space.

    If `cutoff` is None, it grows until the leakage is negligible.
    """
    forward = [part for gate in target for part in decompose_gate(gate)]
    backward = [invert_gate(part) for gate in circuit for part in decompose_gate(gate)][::-1]
    gates = forward + backward if probe.cost == "coherent" else backward + forward
    if sizes := [len(gate.matrix) for gate in gates if gate.matrix is not None]:
        cutoff = min(cutoff or sizes[0], *sizes)
    component_fidelities, leakage, max_cutoff = [], 0.0, 0
    for modes in _find_connected_modes(gates, probe.n_modes):
        component = _Component(gates, modes, probe)
        component_cutoff = cutoff or component.levels
        fidelities, component_leakage = component.compute_fidelities(component_cutoff)
        while component_leakage > _MAX_LEAKAGE and cutoff is None:
            component_cutoff += 2 + component_cutoff // 3
            fidelities, component_leakage = component.compute_fidelities(component_cutoff)
        component_fidelities.append(fidelities)
        leakage += max(component_leakage, 0)
        max_cutoff = max(max_cutoff, component_cutoff)
    value = (
        np.concatenate(component_fidelities).mean()
        if probe.cost == "local"
        else np.prod(component_fidelities, axis=0).mean()
    )
    return Fidelity(float(value), min(float(leakage), 1.0), max_cutoff)
