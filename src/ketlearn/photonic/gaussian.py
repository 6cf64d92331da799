"""Fidelities of Gaussian circuits, with no cutoff. The vacuum's covariance is I / 2.

The overlap of two Gaussian states, one of them pure, is exp(-d' G^-1 d / 2) / sqrt(det G), with G the summed
covariances and d the difference of means. The idle half of each squeezed pair is eliminated in closed form.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.photonic.gates import Gate, OpticalCircuitBatch, as_gates, build_symplectic_form, count_modes
from ketlearn.photonic.optics import GAUSSIAN_GATE_NAMES, apply_gates, compute_vjp
from ketlearn.photonic.probes import Probe
from ketlearn.runtime.interruptible_linalg import call_blas_interruptibly
from ketlearn.validation import check_count

_OPCODES = {name: code for code, name in enumerate(GAUSSIAN_GATE_NAMES)}


def is_gaussian(*circuits: Sequence[Gate]) -> bool:
    """Return whether every gate of `circuits` is Gaussian."""
    return not any(gate.name in ("kerr", "fock_gate") for gates in circuits for gate in gates)


def _encode_gates(gates: Sequence[Gate]) -> Integers:
    """Return a row (opcode, first mode, last mode) for each of the elementary `gates`."""
    return np.array([(_OPCODES[gate.name], gate.modes[0], gate.modes[-1]) for gate in gates], np.int64)


def _compute_affine_maps(batch: OpticalCircuitBatch, n_modes: int) -> Floats:
    """Return each circuit's affine phase-space map, as its symplectic matrix S with the displacement d as a last
    column.
    """
    maps = np.empty((len(batch.values), 2 * n_modes, 2 * n_modes + 1))
    maps[:] = np.eye(2 * n_modes, 2 * n_modes + 1)
    offset = 0
    for is_elementary, gate_group in itertools.groupby(batch.gates, lambda gate: gate.matrix is None):
        gates = list(gate_group)
        if is_elementary:
            apply_gates(_encode_gates(gates), np.ascontiguousarray(batch.values[:, offset : offset + len(gates)]), maps)
        else:
            for gate in gates:
                _apply_matrix(gate, maps)
        offset += len(gates)
    return maps


def _apply_matrix(gate: Gate, maps: Floats) -> None:
    """Compose each of the affine phase-space `maps` with an interferometer or symplectic `gate`, in place."""
    x, matrix = np.array(gate.modes), np.asarray(gate.matrix)
    p = x + maps.shape[1] // 2
    if gate.name == "interferometer":
        amplitudes = matrix @ (maps[:, x] + 1j * maps[:, p])
        maps[:, x], maps[:, p] = amplitudes.real, amplitudes.imag
    else:
        rows = np.concatenate([x, p])
        maps[:, rows] = matrix @ maps[:, rows]


def phase_space_map(circuit: Any, n_modes: int | None = None) -> tuple[Floats, Floats]:
    """Find the affine map of phase space that a Gaussian circuit applies.

    Compare circuits by this map, since their parameters are not unique.

    Parameters
    ----------
    circuit : Gate, list of Gate, or matrix
        The Gaussian circuit.
    n_modes : int, optional
        The number of modes m. By default, as many as the circuit reaches.

    Returns
    -------
    S : ndarray of shape (2 m, 2 m)
        The symplectic matrix. The circuit takes the means (x_1 ... x_m, p_1 ... p_m) to S @ means + d.
    d : ndarray of shape (2 m,)
        The displacement.

    Examples
    --------
    >>> from ketlearn.photonic import squeeze
    >>> phase_space_map(squeeze(np.log(2)))[0]
    array([[0.5, 0. ],
           [0. , 2. ]])
    """
    gates = as_gates(circuit)
    if not is_gaussian(gates):
        raise ValueError("The circuit is not Gaussian, so it has no phase-space map.")
    min_modes = count_modes(gates)
    (affine_map,) = _compute_affine_maps(
        OpticalCircuitBatch.from_gates(gates),
        min_modes if n_modes is None else check_count("n_modes", n_modes, min_modes),
    )
    return affine_map[:, :-1], affine_map[:, -1]


class _GaussianOverlap:
    """The state after the target and the inverted circuit, as summed covariances G and differences of means d."""

    def __init__(self, target_map: Floats, circuit_maps: Floats, probe: Probe) -> None:
        m, self.probe, self.target_map, self.circuit_maps = probe.n_modes, probe, target_map, circuit_maps
        self.form, identity = build_symplectic_form(m), np.eye(2 * m)
        self.inverse_circuit_matrices = self.form @ circuit_maps[:, :, :-1].mT @ self.form.T
        if probe.cost == "coherent":
            self.linear = linear = self.inverse_circuit_matrices @ target_map[:, :-1]
            self.means = math.sqrt(2) * np.concatenate([probe.amplitudes.real.T, probe.amplitudes.imag.T])
            self.shifts = (
                linear @ self.means
                - self.means
                + self.inverse_circuit_matrices @ (target_map[:, -1:] - circuit_maps[:, :, -1:])
            )
            self.covariance = (identity + linear @ linear.mT) / 2
            return
        self.linear = linear = target_map[:, :-1] @ self.inverse_circuit_matrices
        self.gain, self.excess = math.sqrt(math.cosh(2 * probe.squeezing)), math.sinh(2 * probe.squeezing) ** 2
        self.shifts = self.gain * (target_map[:, -1:] - linear @ circuit_maps[:, :, -1:])
        if probe.cost == "tmss":
            gap = identity - linear
            self.covariance = (identity + linear @ linear.mT) / 2 + self.excess / 4 * (gap @ gap.mT)
            return
        self.pairs = pairs = np.arange(2 * m).reshape(2, m).T
        rows, diagonal_blocks, identity = linear[:, pairs], linear[:, pairs[:, :, None], pairs[:, None]], np.eye(2)
        row_gram, gap = rows @ rows.mT, identity - diagonal_blocks
        self.covariance = (identity + row_gram) / 2 + self.excess * (
            gap @ gap.mT / 4 + (row_gram - diagonal_blocks @ diagonal_blocks.mT) / 2
        )
        self.shifts = self.shifts[:, pairs]

    def compute_log_overlaps(self) -> Floats:
        """Return the logarithm of each circuit's state overlap with the target: one for each coherent input state, one
        for each two-mode squeezed pair (local cost), or one in all (global cost).
        """
        self.solved = np.linalg.solve(self.covariance, self.shifts) if self.shifts.any() else self.shifts
        return -0.5 * ((self.shifts * self.solved).sum(axis=-2) + np.linalg.slogdet(self.covariance)[1][..., None])

    def compute_loss_and_gradient(self) -> tuple[float, Floats]:
        """Return the negative log fidelity of the first circuit, and its gradient with respect to that circuit's affine
        phase-space map [S | d] (symplectic matrix and displacement).
        """
        logs = self.compute_log_overlaps()[0]
        overlap_weights = np.exp(logs - logs.max())[..., None, :]
        loss = -logs.max() - math.log(overlap_weights.mean())
        overlap_weights /= overlap_weights.sum()
        linear, target_map, shift = self.linear[0], self.target_map, self.circuit_maps[0, :, -1:]
        shifts_gradient = overlap_weights * self.solved[0]
        covariance_gradient = (
            overlap_weights.sum(axis=-1, keepdims=True) * np.linalg.inv(self.covariance[0])
            - shifts_gradient @ self.solved[0].mT
        )
        if self.probe.cost == "coherent":
            total = shifts_gradient.sum(axis=1, keepdims=True)
            linear_gradient = covariance_gradient @ linear / 2 + shifts_gradient @ self.means.T
            inverse_gradient = linear_gradient @ target_map[:, :-1].T + total * (target_map[:, -1:] - shift).T
            displacement_gradient = -self.inverse_circuit_matrices[0].T @ total
        else:
            if self.probe.cost == "tmss":
                linear_gradient = covariance_gradient @ (linear / 2 + self.excess / 4 * (linear - np.eye(len(linear))))
            else:
                block_indices = self.pairs[:, :, None], self.pairs[:, None]
                linear_gradient = np.empty_like(linear)
                linear_gradient[self.pairs] = (1 + self.excess) / 2 * covariance_gradient @ linear[self.pairs]
                linear_gradient[block_indices] -= (
                    self.excess / 4 * covariance_gradient @ (linear[block_indices] + np.eye(2))
                )
                shifts_gradient = shifts_gradient.reshape(-1, 2).T.reshape(-1, 1)
            inverse_gradient = target_map[:, :-1].T @ (linear_gradient - self.gain * shifts_gradient * shift.T)
            displacement_gradient = -self.gain * linear.T @ shifts_gradient
        return float(loss), np.hstack([self.form.T @ inverse_gradient.T @ self.form, displacement_gradient])


def compute_gaussian_fidelities(target: Sequence[Gate], batch: OpticalCircuitBatch, probe: Probe) -> Floats:
    """Return the fidelity with `target` (one minus the cost) of each Gaussian circuit of `batch` on the input states
    `probe`.
    """
    target_map, circuit_maps = (
        _compute_affine_maps(OpticalCircuitBatch.from_gates(target), probe.n_modes)[0],
        _compute_affine_maps(batch, probe.n_modes),
    )
    logs = call_blas_interruptibly(
        lambda: _GaussianOverlap(target_map, circuit_maps, probe).compute_log_overlaps(),
        n_multiplications=circuit_maps.size * len(target_map),
    )
    return np.exp(logs).reshape(len(logs), -1).mean(axis=1)


class GaussianLoss:
    """Maps the values of elementary `gates` to the negative log fidelity and its gradient, by one backward pass."""

    def __init__(self, target: Sequence[Gate], gates: Sequence[Gate], probe: Probe) -> None:
        self._target_map = _compute_affine_maps(OpticalCircuitBatch.from_gates(target), probe.n_modes)[0]
        self._codes = _encode_gates(gates)
        self._probe = probe

    def __call__(self, values: Floats) -> tuple[float, Floats]:
        circuit_maps = np.eye(*self._target_map.shape)[None]
        apply_gates(self._codes, values[None], circuit_maps)
        loss, cotangent = _GaussianOverlap(self._target_map, circuit_maps, self._probe).compute_loss_and_gradient()
        return loss, compute_vjp(self._codes, values, circuit_maps[0], np.ascontiguousarray(cotangent))
