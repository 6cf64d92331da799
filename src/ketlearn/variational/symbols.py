"""Symbolic numbers for tracing a user's function. They allow arithmetic, and raise on any test of their value."""

import operator
from collections.abc import Callable
from numbers import Number
from typing import Any, NoReturn

from qiskit.circuit import ParameterExpression


class SymbolicBranchError(TypeError):
    """A traced function compared a Symbol, or took its truth value or its hash."""


def _wrap_binary(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """Return the forward and reflected operator methods, such as __add__ and __radd__, that apply `function`."""

    def apply_operator(left: Any, right: Any) -> Any:
        if not isinstance(left, Symbol | Number) or not isinstance(right, Symbol | Number):
            return NotImplemented  # An array then applies the operator to each element.
        return Symbol(function(unwrap_symbol(left), unwrap_symbol(right)))

    return apply_operator, lambda right, left: apply_operator(left, right)


def _wrap_unary(name: str) -> Any:
    """Return a method that applies the expression's method `name` to a Symbol."""
    return lambda symbol: Symbol(getattr(symbol.expression, name)())


class Symbol:
    """A wrapper of a Qiskit parameter expression that supports arithmetic, but raises on any test of its value.

    A bare Qiskit expression is always true and equals no number, so a traced branch on it would go unnoticed.
    """

    def __init__(self, expression: ParameterExpression) -> None:
        self.expression = expression

    def __repr__(self) -> str:
        return str(self.expression)

    def _raise_branch_error(self, *_: object) -> NoReturn:
        """Raise SymbolicBranchError. It replaces every operator that would need the symbol's value."""
        raise SymbolicBranchError(f"it branches on the value of {self.expression}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _raise_branch_error
    __bool__ = __hash__ = __int__ = __index__ = _raise_branch_error
    __add__, __radd__ = _wrap_binary(operator.add)
    __sub__, __rsub__ = _wrap_binary(operator.sub)
    __mul__, __rmul__ = _wrap_binary(operator.mul)
    __truediv__, __rtruediv__ = _wrap_binary(operator.truediv)
    __pow__, __rpow__ = _wrap_binary(operator.pow)
    __neg__, __pos__, __abs__ = map(_wrap_unary, ("__neg__", "__pos__", "__abs__"))
    # NumPy's functions call the methods of the same names.
    sin, cos, tan, exp, log, conjugate = map(_wrap_unary, ("sin", "cos", "tan", "exp", "log", "conjugate"))
    arcsin, arccos, arctan = map(_wrap_unary, ("arcsin", "arccos", "arctan"))


def unwrap_symbol(value: Any) -> Any:
    """Return the expression of a Symbol, or any other value unchanged."""
    return value.expression if isinstance(value, Symbol) else value
