"""Sines and cosines of SIMD vectors, which the C library computes one lane at a time."""

import math

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.runtime.jit import jit_entry_point, jit_inline, jit_internal
from ketlearn.runtime.simd import Vector, broadcast_like, count_lane_bits, get_imag, get_real, make_complex, rint

_MAX_ANGLE = 1e6

# Pi in two parts; the first is short enough that its multiples are exact.
_PI_HEAD = math.floor(math.pi * 2**30) / 2**30
_PI_TAIL = (math.pi - _PI_HEAD) + math.sin(math.pi)
# Taylor coefficients, highest first; the next ones are below rounding on [-pi/2, pi/2].
_SINE_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(11)))
_COSINE_COEFFICIENTS = tuple((-1) ** k / math.factorial(2 * k) for k in reversed(range(11)))
# Single precision needs only the last seven.
_TERMS_SKIPPED_IN_SINGLE = 4


@jit_inline
def _compute_small_angle_phasor(angle: Vector) -> Vector:
    """Return exp(i * angle) by Taylor series, for `angle` in [-pi/2, pi/2]."""
    first_term = _TERMS_SKIPPED_IN_SINGLE * (count_lane_bits(angle) - 3)
    square = angle * angle
    sine, cosine = (
        broadcast_like(_SINE_COEFFICIENTS[first_term], angle),
        broadcast_like(_COSINE_COEFFICIENTS[first_term], angle),
    )
    for k in range(first_term + 1, len(_SINE_COEFFICIENTS)):
        sine = sine * square + _SINE_COEFFICIENTS[k]
        cosine = cosine * square + _COSINE_COEFFICIENTS[k]
    return make_complex(cosine, sine * angle)


@jit_internal
def compute_half_angle_phasor(angle: Vector) -> Vector:
    """Return exp(i * angle / 2), for a float64 vector `angle` that has passed through `reduce_angles`."""
    half_angle = 0.5 * angle
    pi_multiples = rint(half_angle * (1 / math.pi))
    odd = pi_multiples - 2.0 * rint(0.5 * pi_multiples)
    return _compute_small_angle_phasor(half_angle - pi_multiples * _PI_HEAD - pi_multiples * _PI_TAIL) * (
        1.0 - 2.0 * odd * odd
    )


@jit_inline
def compute_cycle_phasor(cycles: Vector) -> Vector:
    """Return exp(2 pi i * cycles), for a real vector `cycles` in either precision."""
    root = _compute_small_angle_phasor((cycles - rint(cycles)) * math.pi)
    cosine, sine = get_real(root), get_imag(root)
    return make_complex(cosine * cosine - sine * sine, (cosine + cosine) * sine)


@jit_entry_point
def _count_out_of_range(angles: Floats, limit: float) -> int:
    """Count the `angles` that are NaN or exceed `limit` in magnitude. On few angles, NumPy's reductions are slower."""
    count = 0
    for k in range(len(angles)):
        count += not abs(angles[k]) <= limit
    return count


def reduce_angles(angles: Floats) -> Floats:
    """Return `angles`, reduced modulo 4 pi if any exceeds `_MAX_ANGLE`. Raise ValueError if any is not finite."""
    if not _count_out_of_range(angles.ravel(), _MAX_ANGLE):
        return angles
    if not np.isfinite(angles).all():
        raise ValueError(
            "A gate angle is not a finite real number for this input. "
            "Scale the data into the domain of the circuit's angle expressions."
        )
    return 2 * np.arctan2(np.sin(angles / 2), np.cos(angles / 2))
