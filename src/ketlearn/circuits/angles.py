"""Angle expressions, evaluated on all input rows at once.

Qiskit binds one value at a time. The text that it prints for an angle is therefore parsed once, into an `Angle`, and
angles with the same template are evaluated together.
"""

import ast
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.trig import reduce_angles

Formula = Callable[[Sequence[Any]], Any]

_LEAF_PATTERN = re.compile(r"(v\d+|\d+\.?\d*(?:e[-+]?\d+)?)")
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
# A larger derivative is a singularity that only a tiny offset in a denominator has kept finite.
_MAX_DERIVATIVE = 1e50
_FUNCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    "sin": (np.sin, np.cos),
    "cos": (np.cos, lambda z: -np.sin(z)),
    "tan": (np.tan, lambda z: np.cos(z) ** -2),
    "asin": (np.arcsin, lambda z: ((1 - z) * (1 + z)) ** -0.5),
    "acos": (np.arccos, lambda z: -(((1 - z) * (1 + z)) ** -0.5)),
    "atan": (np.arctan, lambda z: 1 / (1 + z**2)),
    "exp": (np.exp, np.exp),
    "log": (np.log, np.reciprocal),
    "abs": (np.abs, np.sign),
    "sign": (np.sign, np.zeros_like),
    "conj": (np.conj, np.ones_like),
}
"""The supported functions by name, each as (function, derivative)."""


def _apply_chain_rule(outer: Any, inner: Any) -> Any:
    """Return `outer * inner`, or 0 where `inner` is 0, even if `outer` is infinite or NaN."""
    return np.where(inner == 0, 0.0, outer * inner)


@dataclass(frozen=True)
class _Dual:
    """A value with its derivative, for forward-mode differentiation."""

    value: Any
    derivative: Any

    def __neg__(self) -> _Dual:
        return _Dual(-self.value, -self.derivative)

    def __add__(self, other: _Dual) -> _Dual:
        return _Dual(self.value + other.value, self.derivative + other.derivative)

    def __sub__(self, other: _Dual) -> _Dual:
        return self + -other

    def __mul__(self, other: _Dual) -> _Dual:
        return _Dual(self.value * other.value, self.derivative * other.value + self.value * other.derivative)

    def __truediv__(self, other: _Dual) -> _Dual:
        ratio = self.value / other.value
        return _Dual(ratio, (self.derivative - _apply_chain_rule(ratio, other.derivative)) / other.value)

    def __pow__(self, other: _Dual) -> _Dual:
        power = self.value**other.value
        base_derivative = _apply_chain_rule(self.value ** (other.value - 1), other.value)
        exponent_derivative = _apply_chain_rule(np.log(self.value), power)
        return _Dual(
            power,
            _apply_chain_rule(base_derivative, self.derivative)
            + _apply_chain_rule(exponent_derivative, other.derivative),
        )


def _apply_function(name: str, argument: Any) -> Any:
    """Apply the function called `name` to `argument`, which is a number, an array or a `_Dual`."""
    function, derivative = _FUNCTIONS[name]
    if isinstance(argument, _Dual):
        return _Dual(function(argument.value), _apply_chain_rule(derivative(argument.value), argument.derivative))
    return function(argument)


@lru_cache(maxsize=1024)
def _compile_template(template: str) -> Formula:
    """Compile `template`, an angle expression with placeholders for its variables and constants, to a function of their
    values. Only arithmetic and `_FUNCTIONS` are accepted.
    """
    n_leaves = 0

    def compile_node(node: ast.expr) -> Formula:
        nonlocal n_leaves
        match node:
            case ast.Dict(keys=[]):  # Python reads a leaf's "{}" as an empty dictionary.
                n_leaves += 1
                return operator.itemgetter(n_leaves - 1)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                negated = compile_node(operand)
                return lambda leaves: -negated(leaves)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                combine = _OPERATORS[type(op)]
                left_formula, right_formula = compile_node(left), compile_node(right)
                return lambda leaves: combine(left_formula(leaves), right_formula(leaves))
            case ast.Call(func=ast.Name(id=name), args=[argument_node], keywords=[]) if name in _FUNCTIONS:
                argument = compile_node(argument_node)
                return lambda leaves: _apply_function(name, argument(leaves))
        raise SyntaxError(ast.unparse(node))

    try:
        return compile_node(ast.parse(template, mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ValueError(
            f"The angle expression of the form {template.replace('{}', '_')[:200]!r} is not supported. Use real "
            f"numbers, + - * / ** and {', '.join(_FUNCTIONS)}, nested at most a few hundred deep."
        ) from error


class Angle(NamedTuple):
    """A gate angle as an expression over indexed variables: a compiled circuit's inputs, followed by its weights.

    Its text, in which variable k is `vk`, is hashed into the keys of stored journals and so must never change.
    """

    shape: str
    """The template: the expression's text, with {} substituted for each leaf."""
    leaves: tuple[int | str, ...]
    """Each leaf is a variable's index, or a constant's decimal text."""

    @staticmethod
    @lru_cache(maxsize=1 << 14)
    def parse(text: str) -> Angle:
        """Parse `text`, in which variable k is written `vk`."""
        parts = _LEAF_PATTERN.split(text)
        return Angle("{}".join(parts[::2]), tuple([int(leaf[1:]) if leaf[0] == "v" else leaf for leaf in parts[1::2]]))

    @staticmethod
    def from_constant(value: float) -> Angle:
        """Return the constant angle `value`."""
        return Angle("{}", (repr(float(value)),))

    @staticmethod
    def from_variable(index: int) -> Angle:
        """Return the angle that equals the variable at `index`."""
        return Angle("{}", (index,))

    @property
    def is_constant(self) -> bool:
        """Whether the expression contains no variable."""
        return int not in map(type, self.leaves)

    def __str__(self) -> str:
        return _format_angle(self)

    def __float__(self) -> float:
        if self.shape == "{}" and isinstance(digits := self.leaves[0], str):
            return float(digits)
        return float(self.evaluate([float(leaf) for leaf in self.leaves if isinstance(leaf, str)]))

    def __neg__(self) -> Angle:
        return Angle.from_constant(-float(self)) if self.is_constant else Angle(f"-({self.shape})", self.leaves)

    def multiply_by(self, factor: float) -> Angle:
        """Return this angle multiplied by `factor`."""
        return Angle(f"{{}}*({self.shape})", (repr(float(factor)), *self.leaves))

    def substitute(self, replacement: Callable[[int], Angle]) -> Angle:
        """Return this angle with `replacement(k)` substituted for each variable k."""
        templates: list[str] = []
        leaves: list[int | str] = []
        for leaf in self.leaves:
            template, new_leaves = replacement(leaf) if isinstance(leaf, int) else ("{}", (leaf,))
            is_atomic = isinstance(leaf, str) or (template == "{}" and isinstance(new_leaves[0], int))
            templates.append(template if is_atomic else f"({template})")
            leaves += new_leaves
        return Angle(self.shape.format(*templates), tuple(leaves))

    def bind(self, n_inputs: int, weights: Sequence[float], shift: int = 0) -> Angle:
        """Return this angle with the numbers `weights` substituted for its weights, and input k renumbered k + `shift`.

        The variables below `n_inputs` are inputs, and the others are weights.
        """
        return self.substitute(
            lambda k: Angle.from_variable(k + shift) if k < n_inputs else Angle.from_constant(weights[k - n_inputs])
        )

    def evaluate(self, leaves: Sequence[Any]) -> Any:
        """Evaluate the expression on `leaves`: a value for each variable or constant in it, of any arithmetic type."""
        return _compile_template(self.shape)(leaves)


@lru_cache(maxsize=1 << 14)
def _format_angle(angle: Angle) -> str:
    """Return the text of `angle`, with variable k written `vk`."""
    return angle.shape.format(*[f"v{leaf}" if isinstance(leaf, int) else leaf for leaf in angle.leaves])


class AngleValues(NamedTuple):
    """The values of an angle table. An angle with source index s is `varying[s]` if s >= 0, else `fixed[~s]`."""

    varying: Floats
    """The angles that depend on the inputs, with shape (n_varying, n_rows)."""
    fixed: Floats
    """The other angles, with shape (n_fixed,)."""


class _AngleGroup(NamedTuple):
    """Angle expressions that differ only in which inputs, weights and constants they use, so that one vectorised call
    evaluates them all.
    """

    formula: Formula
    slots: Integers
    value_indices: Integers
    """Each angle's index in `AngleValues.varying` if `is_varying`, else in `AngleValues.fixed`."""
    leaves: list[tuple[str, NDArray[Any]]]
    """For each leaf, its category and one index or constant for each angle."""
    is_varying: bool


class AngleTable:
    """A table of angles whose first `n_inputs` variables are inputs. An angle's index in the table is its slot."""

    def __init__(self, angles: Sequence[Angle], n_inputs: int) -> None:
        rows_by_template: dict[tuple[str, tuple[str, ...]], list[tuple[int, list[float]]]] = defaultdict(list)
        self.weights_by_slot: list[tuple[int, ...]] = []
        """For each slot, the sorted indices of the weights that its angle depends on."""
        self.is_varying: list[bool] = []
        """For each slot, whether its angle depends on the inputs."""
        for slot, angle in enumerate(angles):
            leaves = [_classify_leaf(leaf, n_inputs) for leaf in angle.leaves]
            categories = tuple(category for category, _ in leaves)
            rows_by_template[angle.shape, categories].append((slot, [value for _, value in leaves]))
            self.weights_by_slot.append(
                tuple(sorted({int(value) for category, value in leaves if category == "weight"}))
            )
            self.is_varying.append("input" in categories)

        varying = np.array(self.is_varying, dtype=bool)
        self.sources = np.where(varying, np.cumsum(varying) - 1, -np.cumsum(~varying)).astype(np.int64)
        """For each slot, its source index in `AngleValues`."""
        self.n_varying = int(varying.sum())

        self._groups = []
        for (template, categories), rows in rows_by_template.items():
            table = np.array([values for _, values in rows]).T
            columns = [
                (category, column if category == "number" else column.astype(int))
                for category, column in zip(categories, table, strict=True)
            ]
            slots = np.array([slot for slot, _ in rows])
            value_indices = np.maximum(self.sources[slots], ~self.sources[slots])
            self._groups.append(
                _AngleGroup(_compile_template(template), slots, value_indices, columns, "input" in categories)
            )

    def evaluate(self, inputs: Floats, weights: Floats) -> AngleValues:
        """Return every angle's value on every row of `inputs`, which has shape (n_rows, n_inputs)."""
        return self._evaluate_groups(
            inputs, lambda group, columns: group.formula(_get_leaf_values(group, columns, weights))
        )

    def evaluate_reduced(self, inputs: Floats, weights: Floats) -> AngleValues:
        """Return the values of `evaluate`, with huge angles reduced by full periods. Raise ValueError if one is not
        finite.
        """
        return AngleValues(*map(reduce_angles, self.evaluate(inputs, weights)))

    def compute_derivatives(self, inputs: Floats, weights: Floats, rank: int = 0) -> AngleValues:
        """Return each angle's derivative with respect to its `rank`-th weight, for each row of `inputs`.

        That weight is `weights_by_slot[k][rank]` for angle k, and the derivative is 0 if the angle has fewer weights.
        Raise ValueError if a derivative is not finite.
        """
        weight_indices = np.array(
            [slot_weights[rank] if rank < len(slot_weights) else -1 for slot_weights in self.weights_by_slot]
        )

        def differentiate_group(group: _AngleGroup, columns: Floats) -> Any:
            if all(category != "weight" for category, _ in group.leaves):
                return 0.0
            leaves = [
                _Dual(value, 1.0 * (indices == weight_indices[group.slots])[:, None] if category == "weight" else 0.0)
                for value, (category, indices) in zip(
                    _get_leaf_values(group, columns, weights), group.leaves, strict=True
                )
            ]
            return group.formula(leaves).derivative

        derivatives = self._evaluate_groups(inputs, differentiate_group)
        if not all((np.abs(part) < _MAX_DERIVATIVE).all() for part in derivatives):
            raise ValueError(
                "The derivative of a gate angle with respect to a weight is not finite at these values, as for w**0.5 "
                "at w=0, or for raw_feature_vector where a pair of amplitudes is 0. "
                "Keep the weights and inputs inside the domain of the circuit's angle expressions."
            )
        return derivatives

    def gather_values(self, values: AngleValues, slots: ArrayLike | None = None) -> Floats:
        """Return the `values` of the angles at the table indices `slots` (default: all), as (n_slots, n_rows)."""
        sources = self.sources if slots is None else self.sources[np.asarray(slots, np.intp)]
        out = np.empty((len(sources), values.varying.shape[1]))
        is_varying = sources >= 0
        out[is_varying] = values.varying[sources[is_varying]]
        out[~is_varying] = values.fixed[~sources[~is_varying], None]
        return out

    def _evaluate_groups(self, inputs: Floats, compute: Callable[[_AngleGroup, Floats], Any]) -> AngleValues:
        """Return the results of `compute(group, inputs.T)` for every group of angle expressions that have the same
        form, arranged as `AngleValues`.
        """
        columns = np.ascontiguousarray(inputs.T)
        varying = np.empty((self.n_varying, len(inputs)))
        fixed = np.empty((len(self.sources) - self.n_varying, 1))
        with np.errstate(all="ignore"):  # The callers raise for values that are not finite.
            for group in self._groups:
                destination = varying if group.is_varying else fixed
                destination[group.value_indices] = compute(group, columns)
        return AngleValues(varying, fixed[:, 0])


def _classify_leaf(leaf: int | str, n_inputs: int) -> tuple[str, float]:
    """Return ("number", value), ("input", input index) or ("weight", weight index) for `leaf`, a constant or variable
    of an angle expression.
    """
    if isinstance(leaf, str):
        return "number", float(leaf)
    return ("input", leaf) if leaf < n_inputs else ("weight", leaf - n_inputs)


def _get_leaf_values(group: _AngleGroup, columns: Floats, weights: Floats) -> list[Any]:
    """Return an array for each variable or constant in the angle expressions of `group`, that broadcasts to (n_angles,
    n_rows). `columns` is `inputs.T`.
    """
    return [
        columns.take(values, axis=0)
        if category == "input"
        else (weights[values] if category == "weight" else values)[:, None]
        for category, values in group.leaves
    ]
