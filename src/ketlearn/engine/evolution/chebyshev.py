"""Evolve states under an operator that flips spins, by a Chebyshev series that is exact to rounding.

The lanes hold the three lowest qubits, so amplitude x is lane x % 8 of complex vector x // 8.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.errors import ResourceError
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    Vector,
    flip_lanes,
    get_imag,
    get_real,
    load_complex,
    load_real,
    make_complex,
    popcount,
    store_vector,
)
from ketlearn.runtime.threads import StopFlag, call_interruptibly, call_with_stop_flag

LANE_QUBITS = LANES.bit_length() - 1
# Four vectors are summed at once, so that no sum waits for the one before it.
MIN_QUBITS = LANE_QUBITS + 2
LANE_PARITY = np.bitwise_count(np.arange(LANES)[:, None] & np.arange(LANES)).astype(np.int64) & 1
# Measured seconds to apply one of the operator's terms to one amplitude.
TERM_SECONDS = 8e-11

_NEGLIGIBLE = 1e-14
# A series with more vector updates than this runs on a thread, so that Ctrl-C can interrupt it.
_LONG_CALL_UPDATES = 1 << 26
# Under damping, the terms of one series grow to e to this power before they cancel.
_MAX_GROWTH_EXPONENT = 6.0
MAX_PHASE = 1e7


class FlipOperator(NamedTuple):
    """An operator as a real diagonal and terms that flip qubits."""

    diagonal: Floats
    masks: Integers
    """The qubits that each term flips."""
    signs: Integers
    """The mask of the qubits whose parity selects each term's amplitude, with the lanes' qubits shifted out."""
    amplitudes: Floats
    """(terms, that parity, lanes)."""
    n_within_lanes: int
    n_real: int
    """Order: `n_within_lanes` real ones that flip no lane qubit, real ones up to `n_real`, imaginary ones."""


class SpectralBounds(NamedTuple):
    """Bounds on an operator: a Hermitian part with its spectrum in center +- radius, plus one of norm at most
    `damping`.
    """

    center: float
    radius: float
    damping: float = 0.0

    @classmethod
    def from_diagonal(cls, diagonal: Floats, norm: float, damping: float = 0.0) -> SpectralBounds:
        """Return the bounds of an operator with this `diagonal`, whose off-diagonal Hermitian part has at most this
        `norm`.
        """
        low, high = float(diagonal.min()), float(diagonal.max())
        return cls((high + low) / 2, (high - low) / 2 + norm, damping)


class ChebyshevSeries(NamedTuple):
    """exp(-i time H) is the sum over k of factors[k] T_k((H - center) / radius), applied `repeats` times."""

    factors: Complexes
    center: float
    radius: float
    repeats: int

    @property
    def length(self) -> int:
        """The number of Chebyshev terms to compute: those of one series, times `repeats`."""
        return self.repeats * len(self.factors)


def check_phase(phase: float) -> None:
    """Raise ResourceError unless `phase`, an evolution's time multiplied by its largest energy, is below MAX_PHASE."""
    if not phase < MAX_PHASE:
        raise ResourceError(
            f"An evolution's time multiplied by its largest energy is {phase:.3g}, and the limit is "
            f"{MAX_PHASE:g}. Scale the inputs or the operator down."
        )


def build_chebyshev_series(bounds: SpectralBounds, time: float) -> ChebyshevSeries:
    """Return the Chebyshev series of exp(-i time H), for an operator H whose spectrum is within `bounds`.

    Raise ResourceError if `time` multiplied by the largest energy is not below MAX_PHASE.
    """
    check_phase((bounds.radius + bounds.damping) * abs(time))
    result: ChebyshevSeries = call_interruptibly(
        expand_propagator, SpectralBounds(*map(float, bounds)), float(time), is_long=False
    )
    return result


@jit_entry_point
def _compute_bessel_values(x: float, count: int) -> Floats:
    """Return the Bessel functions J_0(x) to J_(count - 1)(x), computed by Miller's backward recurrence.

    `count` must be so large that the last value is negligible.
    """
    values, ratio = np.empty(count), 0.0
    for k in range(count - 1, 0, -1):
        values[k] = ratio = x / ((2 * k - x * ratio) or 1e-30)
    values[0] = total = 1.0
    for k in range(1, count):
        values[k] *= values[k - 1]
        total += 0.0 if k & 1 else 2 * values[k]
    for k in range(count):
        values[k] /= total
    return values


@jit_entry_point
def expand_propagator(bounds: SpectralBounds, time: float) -> ChebyshevSeries:
    """Return the Chebyshev series of exp(-i time H), for an operator H whose spectrum is within `bounds`.

    The caller must first limit the series' length with `check_phase`.
    """
    radius = bounds.radius + bounds.damping or 1.0
    # Off the real axis, T_k grows as this number to the power k.
    corner = complex(1, bounds.damping / radius)
    growth = abs(corner + cmath.sqrt(corner * corner - 1))
    repeats = max(1, math.ceil(abs(radius * time) * (growth - 1 / growth) / 2 / _MAX_GROWTH_EXPONENT))
    phase_per_repeat = radius * time / repeats
    count = int(abs(phase_per_repeat) * growth + 12 * abs(phase_per_repeat) ** (1 / 3) + 12 * growth)
    bessels = _compute_bessel_values(phase_per_repeat, count)
    while count > 1 and abs(bessels[count - 1]) < _NEGLIGIBLE * growth ** (1.0 - count):
        count -= 1
    factors, phase = np.empty(count, np.complex128), cmath.exp(-1j * bounds.center * time / repeats)
    for k in range(count):
        factors[k] = (2 if k else 1) * bessels[k] * phase
        phase *= -1j
    return ChebyshevSeries(factors, bounds.center, radius, repeats)


@jit_internal
def _apply_flip_term(operator: FlipOperator, term: int, source: Floats, i: int, flips_lanes: bool) -> Vector:
    """Return SIMD vector `i` of the state `source` multiplied by the bit-flip term with index `term` of `operator`.

    Any factor of 1j in the term is omitted. `flips_lanes` must be True if the term flips a qubit whose index bit
    selects a SIMD lane.
    """
    value = load_complex(source, i ^ operator.masks[term] >> LANE_QUBITS)
    if flips_lanes:
        value = flip_lanes(value, operator.masks[term])
    return value * load_real(operator.amplitudes, 2 * term + (popcount(i & operator.signs[term]) & 1))


@jit_internal
def _add_chebyshev_term(
    operator: FlipOperator, expansion_terms: ChebyshevSeries, k: int, source: Floats, target: Floats, total: Floats
) -> None:
    """Advance the Chebyshev recurrence of `operator` to order `k`, and add term `k` of the series to `total`.

    `source` and `target` hold the states for T_(k-1) and T_(k-2), and `target` is overwritten by the state for T_k.
    `expansion_terms` has the series' coefficients and scaling.
    """
    scale, previous_weight = (2.0 if k > 1 else 1.0) / expansion_terms.radius, 1.0 if k > 1 else 0.0
    for i in range(0, len(operator.diagonal) // LANES, 4):
        a = b = c = d = load_complex(source, i) * 0.0
        for term in range(operator.n_real, len(operator.masks)):
            a, b = (
                a + _apply_flip_term(operator, term, source, i, True),
                b + _apply_flip_term(operator, term, source, i + 1, True),
            )
            c, d = (
                c + _apply_flip_term(operator, term, source, i + 2, True),
                d + _apply_flip_term(operator, term, source, i + 3, True),
            )
        a, b = make_complex(get_imag(a) * -1.0, get_real(a)), make_complex(get_imag(b) * -1.0, get_real(b))
        c, d = make_complex(get_imag(c) * -1.0, get_real(c)), make_complex(get_imag(d) * -1.0, get_real(d))
        for term in range(operator.n_within_lanes):
            a, b = (
                a + _apply_flip_term(operator, term, source, i, False),
                b + _apply_flip_term(operator, term, source, i + 1, False),
            )
            c, d = (
                c + _apply_flip_term(operator, term, source, i + 2, False),
                d + _apply_flip_term(operator, term, source, i + 3, False),
            )
        for term in range(operator.n_within_lanes, operator.n_real):
            a, b = (
                a + _apply_flip_term(operator, term, source, i, True),
                b + _apply_flip_term(operator, term, source, i + 1, True),
            )
            c, d = (
                c + _apply_flip_term(operator, term, source, i + 2, True),
                d + _apply_flip_term(operator, term, source, i + 3, True),
            )
        for j in range(i, i + 4):
            value = (a + load_complex(source, j) * (load_real(operator.diagonal, j) - expansion_terms.center)) * scale
            value -= load_complex(target, j) * previous_weight
            store_vector(target, j, value)
            store_vector(total, j, load_complex(total, j) + value * expansion_terms.factors[k])
            a, b, c = b, c, d


@jit_entry_point
def apply_series(
    operator: FlipOperator, expansion_terms: ChebyshevSeries, states: Floats, even: Floats, odd: Floats, stop: StopFlag
) -> None:
    """Evolve each row of `states` in place by `expansion_terms`, the Chebyshev series of exp(-i time `operator`).

    `even` and `odd` are scratch states for the recurrence, and `stop` is the cancellation flag.
    """
    for row in range(len(states)):
        state = states[row]
        for _ in range(expansion_terms.repeats):
            for i in range(len(operator.diagonal) // LANES):
                store_vector(even, i, load_complex(state, i))
                store_vector(odd, i, load_complex(state, i))
                store_vector(state, i, load_complex(state, i) * expansion_terms.factors[0])
            for k in range(1, len(expansion_terms.factors)):
                if stop[0]:
                    return
                source, target = (even, odd) if k & 1 else (odd, even)
                _add_chebyshev_term(operator, expansion_terms, k, source, target, state)


def evolve_states(
    states: Floats, operator: FlipOperator, expansion_terms: ChebyshevSeries, scratch: tuple[Floats, Floats]
) -> None:
    """Evolve each row of `states` in place and interruptibly by `expansion_terms`, a Chebyshev series of `operator`.

    Each array in `scratch` is as long as one state.
    """
    n_updates = len(states) * expansion_terms.length * len(operator.diagonal) // LANES * (len(operator.masks) + 1)
    call_with_stop_flag(
        apply_series, operator, expansion_terms, states, *scratch, is_long=n_updates > _LONG_CALL_UPDATES
    )
