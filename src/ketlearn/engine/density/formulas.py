"""Evaluate angle expressions inside compiled code, where each step's inputs are known only after the step before."""

import math

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_internal

OPERATIONS = (
    *("add", "subtract", "multiply", "divide", "negative", "absolute", "sign", "conjugate"),
    *("power", "sin", "cos", "tan", "arcsin", "arccos", "arctan", "exp", "log"),
)
"""NumPy's names, in the order of their opcodes."""
POWER, SIN, COS, TAN, ARCSIN, ARCCOS, ARCTAN, EXP = range(8, 16)


@jit_internal
def _apply_operation(opcode: int, a: float, b: float) -> float:
    """Return `OPERATIONS[opcode]` applied to `a` and `b`. Unary operations ignore `b`."""
    if opcode < POWER:
        return (a + b, a - b, a * b, a / b, -a, abs(a), float(np.sign(a)), a)[opcode]
    if opcode == POWER:
        return a**b
    if opcode == SIN:
        return math.sin(a)
    if opcode == COS:
        return math.cos(a)
    if opcode == TAN:
        return math.tan(a)
    if opcode == ARCSIN:
        return math.asin(a)
    if opcode == ARCCOS:
        return math.acos(a)
    if opcode == ARCTAN:
        return math.atan(a)
    return math.exp(a) if opcode == EXP else math.log(a)


@jit_internal
def evaluate_formulas(instructions: Integers, values: Floats) -> None:
    """Run `instructions` on `values`, in place. A row is (opcode, result index, first operand index, second operand
    index).
    """
    for line in range(len(instructions)):
        a, b = values[instructions[line, 2]], values[instructions[line, 3]]
        values[instructions[line, 1]] = _apply_operation(instructions[line, 0], a, b)
