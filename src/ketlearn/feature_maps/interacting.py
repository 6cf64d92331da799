"""Maps in which the data sets the strength of two-qubit interactions."""

import math
from collections.abc import Callable, Sequence
from itertools import combinations
from numbers import Real
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, ParameterExpression, QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.feature_maps.template import CircuitTemplate, TemplateMap, check_gate_count
from ketlearn.validation import check_choice, check_count, check_number

Pairs = tuple[tuple[int, int], ...]
Entanglement = str | Sequence[Sequence[int]]

ENCODINGS: dict[str, Callable[[Any, Any], Any]] = {
    "product": lambda a, b: math.pi * a * b,
    "shifted": lambda a, b: math.pi / 2 * (1 - a) * (1 - b),
    "exponential": lambda a, b: np.exp((a - b) ** 2 * (math.log(math.pi) / 8)),
    "secant": lambda a, b: math.pi / (3 * np.cos(a) * np.cos(b)),
    "cosine": lambda a, b: math.pi * np.cos(a) * np.cos(b),
}
_ARGUMENTS = (Parameter("a"), Parameter("b"))


def _list_entangled_pairs(entanglement: Entanglement, n_qubits: int) -> Pairs:
    """Return the qubit pairs for `entanglement`: a Qiskit pattern name, such as "linear", or a list of pairs.

    Raise ValueError for an unknown name, or for a pair that is not two different qubits below `n_qubits`.
    """
    if isinstance(entanglement, str) or not np.iterable(entanglement):
        # Diagonal gates commute, so Qiskit's patterns that differ only in order are one circuit here.
        patterns = ("full", "linear", "reverse_linear", "pairwise", "circular", "sca")
        if check_choice("entanglement", entanglement, patterns) == "full":
            check_gate_count(math.comb(n_qubits, 2))
            return tuple(combinations(range(n_qubits), 2))
        closing_pair = [(n_qubits - 1, 0)] if entanglement in ("circular", "sca") and n_qubits > 2 else []
        return (*closing_pair, *((k, k + 1) for k in range(n_qubits - 1)))
    for pair in entanglement:
        if np.shape(pair) != (2,) or pair[0] == pair[1] or not set(pair) <= set(range(n_qubits)):
            raise ValueError(f"entanglement must list pairs of different qubits below {n_qubits}, not {pair!r}.")
    return tuple((int(i), int(j)) for i, j in entanglement)


def _check_pairs_and_reps(entanglement: Entanglement, reps: int, n_qubits: int) -> tuple[Pairs, int]:
    """Return the qubit pairs that `entanglement` specifies on `n_qubits`, and the validated repetition count `reps`.

    Raise ResourceError if the circuit would have more than `MAX_GATE_COUNT` gates.
    """
    pairs, reps = _list_entangled_pairs(entanglement, n_qubits), check_count("reps", reps)
    check_gate_count(reps * (2 * n_qubits + len(pairs)))
    return pairs, reps


def _build_diagonal_layers(rz_angles: list[Any], rzz_angles: list[Any], pairs: Pairs, reps: int) -> QuantumCircuit:
    """Return `reps` layers of H on every qubit, RZ by `rz_angles`, and RZZ by `rzz_angles` on `pairs`."""
    circuit = QuantumCircuit(len(rz_angles))
    for _ in range(reps):
        circuit.h(circuit.qubits)
        for qubit, angle in enumerate(rz_angles):
            circuit.rz(angle, qubit)
        for pair, angle in zip(pairs, rzz_angles, strict=True):
            circuit.rzz(angle, *pair)
    return circuit


def _build_zz_circuit(inputs: list[Any], weights: list[Any], pairs: Pairs, reps: int) -> QuantumCircuit:
    """Return `reps` layers of Qiskit's ZZ feature map: H, RZ(2 x_i), and RZZ(2 (pi - x_i) (pi - x_j)) on `pairs`.

    x is the list of circuit parameters `inputs`. `weights` is unused.
    """
    couplings = [2 * (math.pi - inputs[i]) * (math.pi - inputs[j]) for i, j in pairs]
    return _build_diagonal_layers([2 * x for x in inputs], couplings, pairs, reps)


class _TracedFunction:
    """An encoding function stored as a Qiskit expression. It is compared by text, as Qiskit's == has a tolerance."""

    def __init__(self, expression: ParameterExpression | float) -> None:
        self.expression = expression

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _TracedFunction) and str(self.expression) == str(other.expression)

    def __hash__(self) -> int:
        return hash(str(self.expression))

    def __call__(self, *columns: Any) -> Any:
        if not isinstance(self.expression, ParameterExpression):
            return self.expression
        by_name = dict(zip("ab", columns, strict=False))
        return self.expression.subs({argument: by_name[argument.name] for argument in self.expression.parameters})


def _trace_function(name: str, function: Any, n_arguments: int) -> ParameterExpression | float:
    """Call `function` on `n_arguments` symbolic Qiskit Parameters, a and b, and return the expression or number.

    A `function` that is already an expression or a number is only validated. Raise ValueError, naming the argument
    `name`, if the call fails or its result is not a number or an expression in those Parameters.
    """
    arguments = _ARGUMENTS[:n_arguments]
    try:
        traced = function(*arguments) if callable(function) else function
    except (TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(
            f"{name} could not be traced on Qiskit Parameters ({error}). It must take {n_arguments} value(s) and "
            "use only arithmetic, abs and NumPy's sin, cos, tan, arcsin, arccos, arctan, exp and log."
        ) from error
    if isinstance(traced, Real):
        return float(traced)
    names = [argument.name for argument in arguments]
    if not isinstance(traced, ParameterExpression) or any(p.name not in names for p in traced.parameters):
        raise ValueError(f"{name} must give a number or an expression in {' and '.join(names)}, not {traced!r}.")
    return traced


def _build_iqp_circuit(
    inputs: list[Any], weights: list[Any], single: _TracedFunction, coupling: _TracedFunction, pairs: Pairs, reps: int
) -> QuantumCircuit:
    """Return `reps` layers of H, RZ(single(x_i)) on each qubit and RZZ(coupling(x_i, x_j)) on `pairs`.

    x is the list of circuit parameters `inputs`. `weights` is unused.
    """
    return _build_diagonal_layers(
        [single(x) for x in inputs], [coupling(inputs[i], inputs[j]) for i, j in pairs], pairs, reps
    )


def _build_heisenberg_circuit(inputs: list[Any], weights: list[Any], steps: int, time: float) -> QuantumCircuit:
    """Return a circuit that evolves a Heisenberg chain for `time` in `steps` Trotter steps.

    `inputs[j]` is the coupling of qubits j and j + 1. `weights` holds the RY and RZ angles of each qubit's initial
    state, interleaved.
    """
    circuit = QuantumCircuit(len(inputs) + 1)
    for qubit in range(circuit.num_qubits):
        circuit.ry(weights[2 * qubit], qubit)
        circuit.rz(weights[2 * qubit + 1], qubit)
    for _ in range(steps):
        for qubit, x in enumerate(inputs):
            for rotate in (circuit.rxx, circuit.ryy, circuit.rzz):
                rotate(2 * time / steps * x, qubit, qubit + 1)
    return circuit


class ZZMap(TemplateMap):
    """Qiskit's `zz_feature_map`, with one qubit for each column.

    Parameters
    ----------
    reps : int, default=2
        The number of repetitions of the circuit.
    entanglement : {"full", "linear", "circular"} or list of (int, int), default="full"
        The pairs of qubits that get a ZZ rotation.
    scale : float, default=1.0
        Multiplies the columns before they enter the circuit.

    Examples
    --------
    >>> ZZMap(reps=1).circuit(4).circuit.count_ops()["rzz"]
    6
    """

    def __init__(self, reps: int = 2, entanglement: Entanglement = "full", scale: float = 1.0) -> None:
        self.reps = reps
        self.entanglement = entanglement
        self.scale = scale

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Validate `entanglement` and `reps`, and return the ZZ circuit's template on `n_features` qubits."""
        return CircuitTemplate(_build_zz_circuit, _check_pairs_and_reps(self.entanglement, self.reps, n_features))


class IQPMap(TemplateMap):
    """Repeats of H on every qubit, then exp(-(i/2)(sum single(x_i) Z_i + sum encoding(x_i, x_j) Z_i Z_j)).

    This is Eq. 4.7 of Suzuki (2024), with the sign and the half under which its Table 4.1 holds.

    Parameters
    ----------
    encoding : str or function of two columns, default="product"
        "product", "shifted", "exponential", "secant" or "cosine" (Eqs. 4.9 to 4.13, in that order), or
        a function. A function is traced on Qiskit Parameters, so it is saved as an expression, without pickle.
    single : function of one column, optional
        By default, the column itself.
    reps : int, default=2
        The number of repetitions of the circuit.
    entanglement : {"full", "linear", "circular"} or list of (int, int), default="linear"
        The pairs of qubits that get a ZZ rotation.
    scale : float, default=1.0
        Multiplies the columns before they enter the circuit.

    Examples
    --------
    >>> mapped = IQPMap(lambda a, b: np.sin(a * b), reps=1).circuit(2)
    >>> print(mapped.circuit.data[-1].params[0])
    sin(x[0]*x[1])
    """

    def __init__(
        self,
        encoding: str | Callable[[Any, Any], Any] = "product",
        single: Callable[[Any], Any] | None = None,
        reps: int = 2,
        entanglement: Entanglement = "linear",
        scale: float = 1.0,
    ) -> None:
        self.encoding = encoding
        self.single = single
        self.reps = reps
        self.entanglement = entanglement
        self.scale = scale

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Return the description of the IQP circuit on `n_features` qubits, from which the circuit is built and cached.

        The functions `single` and `encoding` are converted to symbolic Qiskit expressions.
        """
        encoding = self.encoding
        if isinstance(encoding, str):
            encoding = ENCODINGS[check_choice("encoding", encoding, ENCODINGS)]
        single = _trace_function("single", _ARGUMENTS[0] if self.single is None else self.single, 1)
        functions = _TracedFunction(single), _TracedFunction(_trace_function("encoding", encoding, 2))
        return CircuitTemplate(
            _build_iqp_circuit, (*functions, *_check_pairs_and_reps(self.entanglement, self.reps, n_features))
        )

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        for name, n_arguments in (("single", 1), ("encoding", 2)):
            if callable(state[name]):
                state[name] = _trace_function(name, state[name], n_arguments)
        return state


class HeisenbergMap(TemplateMap):
    """Encodes a row as Trotterised evolution of a Heisenberg spin chain (Suzuki, 2024, Eq. 3.9).

    The coupling of qubits j and j + 1 is scale * x_j.

    It uses one qubit more than there are columns, and starts from a product of Haar-random qubits.

    Parameters
    ----------
    steps : int, default=2
        Trotter steps.
    time : float, default=1.0
        The total evolution time of all steps.
    scale : float, default=1.0
        Multiplies the columns before they enter the circuit.
    weights : array, optional
        The polar and azimuthal angles of each qubit's initial state, interleaved. By default they are random.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the weights if `weights` is None.

    Examples
    --------
    >>> HeisenbergMap().circuit(3).circuit.num_qubits
    4
    """

    def __init__(
        self,
        steps: int = 2,
        time: float = 1.0,
        scale: float = 1.0,
        weights: Sequence[float] | Floats | None = None,
        random_state: Any = 0,
    ) -> None:
        self.steps = steps
        self.time = time
        self.scale = scale
        self.weights = weights
        self.random_state = random_state

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Return the template of `steps` Trotter steps on `n_features + 1` qubits, with two weights per qubit."""
        steps = check_count("steps", self.steps)
        time = check_number("time", self.time)
        check_gate_count(3 * steps * n_features)
        return CircuitTemplate(_build_heisenberg_circuit, (steps, time), 2 * (n_features + 1))

    def _draw_weights(self, rng: np.random.RandomState, count: int) -> Floats:
        """Return `count` interleaved polar and azimuthal angles, uniformly distributed on the Bloch sphere."""
        angles = super()._draw_weights(rng, count)
        angles[::2] = np.arccos(angles[::2] / np.pi)
        return angles
