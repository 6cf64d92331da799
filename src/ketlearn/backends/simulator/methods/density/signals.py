"""Angles as linear forms over a few signals, so that compiled code can evaluate them at each time step.

The signals are the inputs, followed by each angle expression that is not linear in them.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ketlearn.arrays import Floats, Integers
from ketlearn.circuits.angles import Angle, AngleTable
from ketlearn.circuits.program import Program
from ketlearn.engine.density.formulas import OPERATIONS

_CONSTANT = -1
# Beyond this magnitude, an angle has no significant digits left.
_MAX_ANGLE = 1e12
INVALID_ANGLE_MESSAGE = (
    f"A gate angle is not a real number below {_MAX_ANGLE:g} for this input. "
    "Scale the data into the domain of the circuit's angle expressions."
)


class _LinearForm(dict[int, float]):
    """The coefficient of each variable and of _CONSTANT. Arithmetic that is not linear raises TypeError."""

    def __neg__(self) -> _LinearForm:
        return _LinearForm({key: -value for key, value in self.items()})

    def __add__(self, other: _LinearForm) -> _LinearForm:
        return _LinearForm({key: self.get(key, 0.0) + other.get(key, 0.0) for key in self | other})

    def __sub__(self, other: _LinearForm) -> _LinearForm:
        return self + -other

    def __mul__(self, other: _LinearForm) -> _LinearForm:
        form, factor = (other, self) if self.keys() == {_CONSTANT} else (self, other)
        if factor.keys() != {_CONSTANT}:
            raise TypeError
        return _LinearForm({key: value * factor[_CONSTANT] for key, value in form.items()})

    def __truediv__(self, other: _LinearForm) -> _LinearForm:
        if other.keys() != {_CONSTANT} or not other[_CONSTANT]:
            raise TypeError
        return _LinearForm({key: value / other[_CONSTANT] for key, value in self.items()})


def _to_linear_form(angle: Angle, n_inputs: int, weights: Sequence[float]) -> _LinearForm:
    """Return `angle` as a linear form in the `n_inputs` inputs, with `weights` bound. Raise TypeError if nonlinear."""

    def convert_leaf(leaf: int | str) -> _LinearForm:
        if isinstance(leaf, str):
            return _LinearForm({_CONSTANT: float(leaf)})
        return _LinearForm({leaf: 1.0} if leaf < n_inputs else {_CONSTANT: weights[leaf - n_inputs]})

    result: _LinearForm = angle.evaluate([convert_leaf(leaf) for leaf in angle.leaves])
    return result


class _Trace(NamedTuple):
    """The `instructions` recorded while evaluating angle expressions, and the initial `values` that they act on."""

    instructions: list[tuple[int, int, int, int]]
    values: list[float]

    def add_value(self, constant: float = 0.0) -> _TracedValue:
        """Append a value that is initially `constant`, and return a handle that records arithmetic on it."""
        self.values.append(constant)
        return _TracedValue(self, len(self.values) - 1)


class _TracedValue(NDArrayOperatorsMixin):
    """A handle to the value at `index` in a trace, whose arithmetic is recorded as instructions."""

    def __init__(self, trace: _Trace, index: int) -> None:
        self._trace, self.index = trace, index

    def __array_ufunc__(self, ufunc: np.ufunc, _: str, *operands: Any, **__: Any) -> _TracedValue:
        result = self._trace.add_value()
        instruction = OPERATIONS.index(ufunc.__name__), result.index, operands[0].index, operands[-1].index
        self._trace.instructions.append(instruction)
        return result


class LinearTerms(NamedTuple):
    """A linear angle: `offset` plus the sum of `coefficients[k]` times the input or nonlinear expression at index
    `signals[k]`.
    """

    offset: float
    signals: tuple[int, ...]
    coefficients: tuple[float, ...]


def extract_linear_terms(angle: Angle) -> LinearTerms:
    """Return the offset, signals and coefficients of `angle`, which comes from `Signals.register_angles` or is its
    negative.
    """
    sign = (-1.0) ** angle.shape.count("-")
    offset, *coefficients = [sign * float(leaf) for leaf in angle.leaves if isinstance(leaf, str)]
    return LinearTerms(offset, tuple(map(int, angle.leaves[2::2])), tuple(coefficients))


class Signals:
    """Collects the signals of programs on the same inputs: the inputs, then each angle expression that is not linear in
    them.
    """

    def __init__(self, n_inputs: int) -> None:
        self._n_inputs = n_inputs
        self._nonlinear: dict[Angle, int] = {}
        self._evaluator: AngleTable | None = None
        self._max_form_norm = 1.0

    def __len__(self) -> int:
        return self._n_inputs + len(self._nonlinear)

    def register_angles(self, program: Program, weights: Sequence[float]) -> list[Angle]:
        """Return each angle of `program`, with `weights` bound, as a linear expression in the signals, which are the
        inputs followed by the nonlinear angle expressions.

        Each nonlinear expression is registered as a new signal. Equal forms give equal angles.
        """
        return [self._register_angle(angle, program.n_inputs, weights) for angle in program.expressions]

    def _register_angle(self, angle: Angle, n_inputs: int, weights: Sequence[float]) -> Angle:
        """Return `angle`, with `weights` bound, as a linear expression in the inputs and the registered nonlinear
        expressions.

        If `angle` is not linear in the `n_inputs` inputs, it is first registered as such an expression.
        """
        try:
            form = _to_linear_form(angle, n_inputs, weights)
        except TypeError:
            bound, self._evaluator = angle.bind(n_inputs, weights), None
            form = _LinearForm({self._nonlinear.setdefault(bound, len(self)): 1.0})
        self._max_form_norm = max(self._max_form_norm, sum(map(abs, form.values())))
        leaves: list[int | str] = [repr(float(form.pop(_CONSTANT, 0.0)) + 0.0)]  # Adding 0.0 makes -0.0 the same.
        for signal, coefficient in sorted(form.items()):
            leaves += (repr(float(coefficient)), signal) if coefficient else ()
        return Angle("{}" + " + {}*{}" * (len(leaves) // 2), tuple(leaves))

    def compute_signals(self, inputs: Floats) -> Floats:
        """Return the (sequences, steps, inputs) `inputs` with each nonlinear angle expression appended as a column.

        The result's columns are the signals, in which every angle is linear. Raise ValueError if any is not finite or
        is too large.
        """
        signals = np.empty((*inputs.shape[:2], len(self)))
        signals[..., : self._n_inputs] = inputs
        if self._nonlinear:
            evaluator = self._evaluator = self._evaluator or AngleTable(list(self._nonlinear), self._n_inputs)
            flat = signals.reshape(-1, len(self))
            varying, fixed = evaluator.evaluate(flat[:, : self._n_inputs], np.empty(0))
            nonlinear = flat[:, self._n_inputs :]
            nonlinear[:, evaluator.sources >= 0], nonlinear[:, evaluator.sources < 0] = varying.T, fixed
        if not np.abs(signals).max(initial=1.0) < self.max_signal:
            raise ValueError(INVALID_ANGLE_MESSAGE)
        return signals

    @property
    def max_signal(self) -> float:
        """The magnitude beyond which an input or nonlinear angle expression may make an angle exceed `_MAX_ANGLE`."""
        return _MAX_ANGLE / self._max_form_norm

    @cached_property
    def formulas(self) -> tuple[Integers, Floats, Integers]:
        """The (instructions, initial values, output indices) with which compiled code evaluates the nonlinear angle
        expressions.

        The output indices locate each input, and then each expression, among the values. The result is cached, so read
        it only after all the angles are registered.
        """
        trace = _Trace([], [0.0] * self._n_inputs)
        signal_indices = list(range(self._n_inputs))
        for angle in self._nonlinear:
            leaves = [
                trace.add_value(float(leaf)) if isinstance(leaf, str) else _TracedValue(trace, leaf)
                for leaf in angle.leaves
            ]
            signal_indices.append(angle.evaluate(leaves).index)
        return (
            np.array(trace.instructions, np.int64).reshape(-1, 4),
            np.array(trace.values),
            np.array(signal_indices, np.int64),
        )
