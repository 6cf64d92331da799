"""Optical gates. A circuit is a list of them, earliest first."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Complexes, Floats
from ketlearn.runtime.distributions import INPUT_TOLERANCE, as_array
from ketlearn.validation import check_count, check_list, check_number


@dataclass(frozen=True, eq=False)
class Gate:
    """An optical gate. Make one with `phase`, `squeeze`, `beamsplitter` and the like.

    Attributes
    ----------
    name : str
        The name of the function that made it.
    modes : tuple of int
        The modes that it acts on.
    values : tuple of float
        Its parameters. In an ansatz, these are trained.
    matrix : ndarray or None
        The matrix of a gate that was made from one. It is never trained.
    """

    name: str
    modes: tuple[int, ...]
    values: tuple[float, ...] = ()
    matrix: NDArray[Any] | None = None

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{value:.6g}' for value in self.values)}) on {list(self.modes)}"


class OpticalCircuitBatch(NamedTuple):
    """Circuits that share their `gates` and differ in their `values`, of shape (n_circuits, n_gates, 2)."""

    gates: Sequence[Gate]
    values: Floats

    @classmethod
    def from_gates(cls, gates: Sequence[Gate]) -> OpticalCircuitBatch:
        """Return a batch of the one circuit `gates`, with each gate's values padded to two."""
        return cls(gates, np.array([(*gate.values, 0.0, 0.0)[:2] for gate in gates]).reshape(1, -1, 2))

    def get_circuit(self, row: int) -> list[Gate]:
        """Return the gate list of the circuit at index `row` of this batch, with that circuit's parameter values."""
        pairs = zip(self.gates, self.values[row].tolist(), strict=True)
        return [Gate(gate.name, gate.modes, tuple(values[: len(gate.values)]), gate.matrix) for gate, values in pairs]


def _validate_modes(modes: Any, count: int) -> tuple[int, ...]:
    """Return `modes` as a tuple of `count` distinct mode indices. None means the first `count` modes."""
    requested = range(count) if modes is None else check_list("modes", modes)
    indices = tuple(check_count("A mode", mode, 0) for mode in requested)
    if len(indices) != count or len(set(indices)) != count:
        raise ValueError(f"modes must name {count} different modes, not {modes!r}.")
    return indices


def phase(angle: float, mode: int = 0) -> Gate:
    """Make the phase shift exp(i angle n), where n counts photons.

    Parameters
    ----------
    angle : float
        The rotation of phase space, in radians.
    mode : int, default=0
        The mode that the gate acts on.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> phase(0.3, mode=1)
    phase(0.3) on [1]
    """
    return Gate("phase", _validate_modes([mode], 1), (check_number("angle", angle),))


def squeeze(r: float, mode: int = 0) -> Gate:
    """Make the squeezer exp(r (a^2 - a+^2) / 2).

    Parameters
    ----------
    r : float
        The squeezing, from -10 to 10. The gate scales x by exp(-r) and p by exp(r).
    mode : int, default=0
        The mode that the gate acts on.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> squeeze(0.5)
    squeeze(0.5) on [0]
    """
    return Gate("squeeze", _validate_modes([mode], 1), (check_number("r", r, -10, 10),))


def displace(alpha: complex, mode: int = 0) -> Gate:
    """Make the displacement exp(alpha a+ - conj(alpha) a).

    Parameters
    ----------
    alpha : complex
        The amplitude to add. Its real and imaginary parts are the gate's two values.
    mode : int, default=0
        The mode that the gate acts on.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> displace(1 + 2j)
    displace(1, 2) on [0]
    """
    number = as_array("alpha", alpha, complex).item()
    return Gate("displace", _validate_modes([mode], 1), (number.real, number.imag))


def beamsplitter(theta: float, phi: float = 0.0, modes: Sequence[int] = (0, 1)) -> Gate:
    """Make the beamsplitter exp(theta (exp(i phi) a b+ - exp(-i phi) a+ b)).

    Parameters
    ----------
    theta : float
        The mixing angle. The transmissivity is cos(theta)^2.
    phi : float, default=0.0
        The phase of the reflected light.
    modes : pair of int, default=(0, 1)
        The modes a and b.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> beamsplitter(0.4, modes=(2, 3))
    beamsplitter(0.4, 0) on [2, 3]
    """
    return Gate("beamsplitter", _validate_modes(modes, 2), (check_number("theta", theta), check_number("phi", phi)))


def kerr(chi: float, mode: int = 0) -> Gate:
    """Make the Kerr gate exp(i chi n^2), which is not Gaussian.

    Parameters
    ----------
    chi : float
        The strength of the interaction.
    mode : int, default=0
        The mode that the gate acts on.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> kerr(0.1)
    kerr(0.1) on [0]
    """
    return Gate("kerr", _validate_modes([mode], 1), (check_number("chi", chi),))


def _as_square_matrix(matrix: Any, dtype: type) -> NDArray[Any]:
    """Convert `matrix` to an array of `dtype`, raising ValueError unless it is square."""
    array = as_array("The matrix", matrix, dtype)
    if array.ndim != 2 or array.shape[0] != array.shape[1]:
        raise ValueError(f"The matrix must be square, not of shape {array.shape}.")
    return array


def _compute_unitarity_error(matrix: NDArray[Any]) -> float:
    """Return the largest absolute entry of matrix @ matrix^dagger minus the identity."""
    return float(np.abs(matrix @ matrix.conj().T - np.eye(len(matrix))).max())


def _as_unitary(matrix: Any) -> Complexes:
    """Return `matrix` with its rounding error removed, raising ValueError unless it is unitary within tolerance."""
    array = _as_square_matrix(matrix, complex)
    if (defect := _compute_unitarity_error(array)) > INPUT_TOLERANCE:
        raise ValueError(f"The matrix is not unitary: U U^dagger differs from the identity by {defect:.3g}.")
    return array @ (3 * np.eye(len(array)) - array.conj().T @ array) / 2  # One Newton step takes out rounding.


def interferometer(unitary: Any, modes: Sequence[int] | None = None) -> Gate:
    """Make the linear-optical network that takes coherent amplitudes alpha to unitary @ alpha.

    Parameters
    ----------
    unitary : array-like of shape (m, m)
        The unitary matrix on the modes.
    modes : list of int, optional
        The m modes that the gate acts on. By default, the first m.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> interferometer([[0, 1], [1, 0]])
    interferometer() on [0, 1]
    """
    matrix = _as_unitary(unitary)
    return Gate("interferometer", _validate_modes(modes, len(matrix)), matrix=matrix)


def fock_gate(unitary: Any, mode: int = 0) -> Gate:
    """Make a one-mode gate from `unitary`, its matrix in the Fock basis of the lowest photon numbers.

    Parameters
    ----------
    unitary : array-like of shape (cutoff, cutoff)
        The unitary matrix in the Fock basis. Its size becomes the cutoff of the simulation.
    mode : int, default=0
        The mode that the gate acts on.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> fock_gate(np.diag([1, 1, -1]))
    fock_gate() on [0]
    """
    return Gate("fock_gate", _validate_modes([mode], 1), matrix=_as_unitary(unitary))


def build_symplectic_form(n_modes: int) -> Floats:
    """Return the symplectic form on `n_modes` modes, in the order (x_1 ... x_m, p_1 ... p_m)."""
    return np.eye(2 * n_modes, k=n_modes) - np.eye(2 * n_modes, k=-n_modes)


def _is_symplectic(matrix: NDArray[Any]) -> bool:
    """Return whether the square `matrix` is real and preserves the symplectic form, within tolerance."""
    if len(matrix) % 2 or matrix.imag.any():
        return False
    form = build_symplectic_form(len(matrix) // 2)
    return bool(np.abs(matrix @ form @ matrix.T - form).max() <= INPUT_TOLERANCE * np.abs(matrix).max() ** 2)


def symplectic(matrix: Any, modes: Sequence[int] | None = None) -> Gate:
    """Make the Gaussian unitary that multiplies the quadratures by a matrix.

    Parameters
    ----------
    matrix : array-like of shape (2 m, 2 m)
        A real symplectic matrix, in the order (x_1 ... x_m, p_1 ... p_m).
    modes : list of int, optional
        The m modes that the gate acts on. By default, the first m.

    Returns
    -------
    Gate
        The gate. A circuit is a list of gates, earliest first.

    Examples
    --------
    >>> symplectic([[1, 0], [2, 1]])
    symplectic() on [0]
    """
    array = _as_square_matrix(matrix, float)
    if not _is_symplectic(array):
        raise ValueError("The matrix is not symplectic in the order (x_1 ... x_m, p_1 ... p_m).")
    return Gate("symplectic", _validate_modes(modes, len(array) // 2), matrix=array)


def as_gates(circuit: Any, fock: bool = False) -> list[Gate]:
    """Convert `circuit`, a gate, gate list or matrix, to a gate list. If `fock`, a matrix is in the Fock basis.

    Otherwise a matrix is an interferometer, or a symplectic map if it is not unitary.
    """
    if isinstance(circuit, Gate):
        return [circuit]
    if isinstance(circuit, list | tuple) and all(isinstance(gate, Gate) for gate in circuit):
        return list(circuit)
    matrix = _as_square_matrix(as_array("A circuit that is not a list of optical gates", circuit, complex), complex)
    if fock:
        return [fock_gate(matrix)]
    if _compute_unitarity_error(matrix) > INPUT_TOLERANCE and _is_symplectic(matrix):
        return [symplectic(matrix.real)]
    return [interferometer(matrix)]


def count_modes(*circuits: Sequence[Gate]) -> int:
    """Return one more than the highest mode index that `circuits` use, and at least 1."""
    return 1 + max((max(gate.modes) for gates in circuits for gate in gates), default=0)
