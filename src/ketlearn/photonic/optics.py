"""Gaussian gates as affine maps of phase space, ordered (x_1 ... x_m, p_1 ... p_m)."""

import math

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.runtime.jit import jit_entry_point, jit_internal

GAUSSIAN_GATE_NAMES = ("phase", "squeeze", "displace", "beamsplitter")
_PHASE, _SQUEEZE, _DISPLACE = range(3)


@jit_internal
def _apply_gate(code: Integers, first_value: float, second_value: float, affine: Floats) -> None:
    """Compose the phase-space map `affine`, [S | d] (symplectic matrix and displacement), with one gate in place.
    `code` is (opcode, mode, mode).
    """
    m = len(affine) // 2
    x, p, y, q = affine[code[1]], affine[m + code[1]], affine[code[2]], affine[m + code[2]]
    if code[0] == _PHASE:
        cosine, sine = math.cos(first_value), math.sin(first_value)
        for k in range(len(x)):
            x[k], p[k] = cosine * x[k] - sine * p[k], sine * x[k] + cosine * p[k]
    elif code[0] == _SQUEEZE:
        gain = math.exp(first_value)
        for k in range(len(x)):
            x[k], p[k] = x[k] / gain, p[k] * gain
    elif code[0] == _DISPLACE:
        x[2 * m] += math.sqrt(2) * first_value
        p[2 * m] += math.sqrt(2) * second_value
    else:
        transmission, reflection = (
            math.cos(first_value),
            math.sin(first_value) * complex(math.cos(second_value), math.sin(second_value)),
        )
        for k in range(len(x)):
            a, b = complex(x[k], p[k]), complex(y[k], q[k])
            a, b = transmission * a - reflection.conjugate() * b, reflection * a + transmission * b
            x[k], p[k], y[k], q[k] = a.real, a.imag, b.real, b.imag


@jit_entry_point
def apply_gates(codes: Integers, values: Floats, maps: Floats) -> None:
    """Compose each of the phase-space `maps`, [S | d] (symplectic matrix and displacement), with the gates in place,
    using its row of `values`, of shape (n_maps, n_gates, 2).

    Each row of `codes` is (index in `GAUSSIAN_GATE_NAMES`, mode, mode).
    """
    for row in range(len(maps)):
        for gate in range(len(codes)):
            _apply_gate(codes[gate], values[row, gate, 0], values[row, gate, 1], maps[row])


@jit_internal
def _compute_mode_inner_product(cotangent: Floats, left: int, affine: Floats, right: int) -> complex:
    """Return the complex inner product of mode `left` of `cotangent` with mode `right` of `affine`.

    A mode's vector is its x row plus 1j times its p row. That of `cotangent` is conjugated.
    """
    m, total = len(affine) // 2, 0j
    for k in range(2 * m + 1):
        total += complex(cotangent[left, k], -cotangent[m + left, k]) * complex(affine[right, k], affine[m + right, k])
    return total


@jit_entry_point
def compute_vjp(codes: Integers, values: Floats, affine: Floats, cotangent: Floats) -> Floats:
    """Turn `cotangent`, a function's gradient with respect to the final phase-space map `affine`, into its gradient
    with respect to the gates' parameter `values`.

    Both arrays are overwritten.
    """
    m, gradient = len(affine) // 2, np.zeros(values.shape)
    for gate in range(len(codes) - 1, -1, -1):
        code, first_value, second_value = codes[gate], values[gate, 0], values[gate, 1]
        opcode, a, b = code[0], code[1], code[2]
        if opcode == _DISPLACE:
            gradient[gate, 0], gradient[gate, 1] = (
                math.sqrt(2) * cotangent[a, 2 * m],
                math.sqrt(2) * cotangent[m + a, 2 * m],
            )
            _apply_gate(code, -first_value, -second_value, affine)
            continue
        if opcode == _PHASE:
            gradient[gate, 0] = -_compute_mode_inner_product(cotangent, a, affine, a).imag
        elif opcode == _SQUEEZE:
            for k in range(2 * m + 1):
                gradient[gate, 0] += cotangent[m + a, k] * affine[m + a, k] - cotangent[a, k] * affine[a, k]
        else:
            phasor = complex(math.cos(second_value), math.sin(second_value))
            gradient[gate, 0] = (
                phasor * _compute_mode_inner_product(cotangent, b, affine, a)
                - _compute_mode_inner_product(cotangent, a, affine, b) / phasor
            ).real
            gradient[gate, 1] = -_compute_mode_inner_product(cotangent, b, affine, b).imag
        _apply_gate(code, -first_value, second_value, affine)
        _apply_gate(code, first_value if opcode == _SQUEEZE else -first_value, second_value, cotangent)
        if a != b:  # A beamsplitter's phase is a phase gate after it, and the inverse before it.
            gradient[gate, 1] += _compute_mode_inner_product(cotangent, b, affine, b).imag
    return gradient
