"""Measure the total spin of several spins, each an eigenstate along its own axis.

A state of spin J is stored as two rows, of real and imaginary parts. Entry k + 1 is the projection k - J, and zero
padding at both ends removes the loops' edge cases. Only the window [low, high) of nonzero entries is processed.
"""

import math

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.sampling import draw_uniform

_NEGLIGIBLE_PROBABILITY = 1e-24
"""A squared amplitude just above the rounding of a long rotation, which would otherwise fill the window."""
_ROTATION_STEP = 256.0
"""Angle times spin in one step of a rotation, which widens the window by about as many entries."""


@jit_internal
def _solve_null_vector(size: int, workspace: Floats) -> None:
    """Overwrite workspace[0] with the unit null vector of the tridiagonal matrix of order `size` whose diagonal is
    workspace[0] and whose off-diagonal is workspace[1].

    Twisted factorisation: each end is eliminated towards the largest entry, the stable direction.
    """
    diagonal, off_diagonal, down, up = workspace[0], workspace[1], workspace[2], workspace[3]
    top, bottom = diagonal[0], diagonal[size - 1]
    for k in range(size):
        back = size - 1 - k
        down[k], up[back] = top if top else 1e-100, bottom if bottom else 1e-100
        if back:
            top = diagonal[k + 1] - off_diagonal[k] ** 2 / down[k]
            bottom = diagonal[back - 1] - off_diagonal[back - 1] ** 2 / up[back]
    twist, min_defect = 0, np.inf
    for k in range(size):
        defect = abs(down[k] + up[k] - diagonal[k]) + 1e-15 * (abs(down[k]) + abs(up[k]))
        if defect < min_defect:
            twist, min_defect = k, defect
    diagonal[twist] = norm = 1.0
    for k in range(twist - 1, -1, -1):
        diagonal[k] = -off_diagonal[k] / down[k] * diagonal[k + 1] if abs(diagonal[k + 1]) > 1e-250 else 0.0
        norm += diagonal[k] ** 2
    for k in range(twist + 1, size):
        diagonal[k] = -off_diagonal[k - 1] / up[k] * diagonal[k - 1] if abs(diagonal[k - 1]) > 1e-250 else 0.0
        norm += diagonal[k] ** 2
    for k in range(size):
        diagonal[k] /= math.sqrt(norm)


@jit_internal
def _sample_coupled_spin(a: float, n: float, b: float, m: float, uniform_value: float, workspace: Floats) -> float:
    """Sample the total spin of |a n>|b m>, by inverting its distribution at `uniform_value`.

    Its amplitudes are the eigenvector of a_z in the coupled basis.
    """
    projection = n + m
    min_spin = max(abs(a - b), abs(projection))
    size = round(a + b - min_spin) + 1
    for k in range(size):
        spin, above = min_spin + k, min_spin + k + 1
        square = spin * above
        workspace[0, k] = (projection * (square + a * (a + 1) - b * (b + 1)) / (2 * square) if spin else 0.0) - n
        product = (above**2 - projection**2) * (above**2 - (a - b) ** 2) * ((a + b + 1) ** 2 - above**2)
        workspace[1, k] = math.sqrt(product / (4 * above**2 - 1)) / (2 * above)
    _solve_null_vector(size, workspace)
    for k in range(size):
        uniform_value -= workspace[0, k] ** 2
        if uniform_value < 0:
            return min_spin + k
    return a + b


@jit_internal
def _project_onto_total_spin(
    state: Floats, low: int, high: int, a: float, b: float, m: float, total: float, workspace: Floats, out: Floats
) -> None:
    """Write to `out` the projection on total spin `total` of the product of `state`, of spin `a`, and |b m>.

    Only the entries [low, high) of `state` are nonzero. The amplitude of projection n + m in `out` is that of n in
    `state` times the Clebsch-Gordan coefficient <a n; b m|total n + m>, up to a common factor.
    """
    first = max(-a, -total - m)
    size = round(min(a, total - m) - first) + 1
    for k in range(size):  # By symmetry, the coefficients couple a and total to spin b.
        n = first + k
        workspace[0, k] = a * (a + 1) + total * (total + 1) - b * (b + 1) - 2 * n * (m + n)
        workspace[1, k] = -math.sqrt((a - n) * (a + n + 1) * (total - m - n) * (total + m + n + 1))
    _solve_null_vector(size, workspace)
    source, target = round(first + a) + 1, round(first + m + total) + 1
    for part in range(2):
        for k in range(round(2 * total) + 3):
            out[part, k] = 0.0
        for k in range(max(0, low - source), min(size, high - source)):
            out[part, target + k] = state[part, source + k] * workspace[0, k]


@jit_internal
def _normalize_and_trim(state: Floats, low: int, high: int) -> tuple[int, int]:
    """Normalise `state` over the window [low, high), zero its negligible entries, and return the narrowed window."""
    norm = 0.0
    for k in range(low, high):
        norm += state[0, k] ** 2 + state[1, k] ** 2
    first, last, scale = high, low, 1 / math.sqrt(norm)
    for k in range(low, high):
        is_significant = state[0, k] ** 2 + state[1, k] ** 2 > _NEGLIGIBLE_PROBABILITY * norm
        state[0, k], state[1, k] = state[0, k] * scale * is_significant, state[1, k] * scale * is_significant
        if is_significant:
            first, last = min(first, k), k + 1
    return first, last


@jit_internal
def _compute_bessel_values(argument: float, out: Floats) -> int:
    """Write J_0(argument), J_1(argument), ... to `out` by Miller's backward recurrence; return how many are
    significant.
    """
    count = int(argument + 12 * argument ** (1 / 3)) + 8
    out[count + 1], out[count], norm = 0.0, 1e-100, 0.0
    for k in range(count, 0, -1):
        out[k - 1] = 2 * k / argument * out[k] - out[k + 1]
        norm += 2 * out[k] * (k % 2 == 0)
    norm += out[0]
    for k in range(count):
        out[k] /= norm
    return count


@jit_internal
def _add_chebyshev_term(older: Floats, newer: Floats, ladder: Floats, total: Floats, weight: float) -> None:
    """Advance the Chebyshev recurrence in place, `older` += generator @ `newer`, and add `weight * older` to `total`.

    `ladder` holds the off-diagonal of the antisymmetric tridiagonal generator.
    """
    for k in range(len(older)):
        older[k] += ladder[k + 1] * newer[k + 2] - ladder[k] * newer[k]
        total[k] += weight * older[k]


@jit_internal
def _rotate_about_y(
    state: Floats, low: int, high: int, spin: float, angle: float, workspace: Floats
) -> tuple[int, int]:
    """Rotate `state`, of spin `spin`, by `angle` about y in place, and return its new window [low, high).

    It uses the Chebyshev expansion of the real exponential.
    """
    ladder, bessel, end = workspace[2], workspace[3], round(2 * spin) + 2
    for k in range(end):
        ladder[k] = math.sqrt(k * (2 * spin + 1 - k)) / spin
    n_steps = math.ceil(angle * spin / _ROTATION_STEP)
    n_terms = _compute_bessel_values(angle * spin / n_steps, bessel)
    for _ in range(n_steps):
        left, right = max(1, low - n_terms), min(end, high + n_terms)
        for part in range(2):
            total, older, newer = state[part], workspace[0], workspace[1]
            for k in range(left - 1, right + 1):
                older[k], newer[k] = 0.0, total[k]
                total[k] *= bessel[0]
            for term in range(1, n_terms):
                a, b = max(1, low - term), min(end, high + term)
                _add_chebyshev_term(
                    older[a:b], newer[a - 1 :], ladder[a - 1 :], total[a:b], bessel[term] * min(term, 2)
                )
                if term == 1:
                    for k in range(a, b):
                        older[k] /= 2
                older, newer = newer, older
        low, high = _normalize_and_trim(state, left, right)
    return low, high


@jit_entry_point
def sample_total_spin(key: np.uint64, spins: Floats, projections: Floats, z_angles: Floats, y_angles: Floats) -> float:
    """Sample the total spin of the states |spins[i], projections[i]>, by coupling them one at a time.

    Rotating by z_angles[i] about z, then by y_angles[i] about y, enters the frame of spin i.
    """
    capacity = round(2 * spins.sum()) + 3
    state, next_state, workspace = (
        np.zeros((2, capacity)),
        np.zeros((2, capacity)),
        np.empty((4, capacity + 2 * int(_ROTATION_STEP))),
    )
    spin, low, high = 0.0, 1, 2
    state[0, 1] = 1.0
    for i in range(len(spins)):
        for k in range(low, high):
            rotated = complex(state[0, k], state[1, k]) * complex(math.cos(z_angles[i] * k), math.sin(z_angles[i] * k))
            state[0, k], state[1, k] = rotated.real, rotated.imag
        if y_angles[i] * spin > 1e-14:
            low, high = _rotate_about_y(state, low, high, spin, y_angles[i], workspace)
        uniform_value = draw_uniform(key, 2 * i)
        for sampled_index in range(low, high):
            uniform_value -= state[0, sampled_index] ** 2 + state[1, sampled_index] ** 2
            if uniform_value < 0:
                break
        total = _sample_coupled_spin(
            spin, sampled_index - 1 - spin, spins[i], projections[i], draw_uniform(key, 2 * i + 1), workspace
        )
        _project_onto_total_spin(state, low, high, spin, spins[i], projections[i], total, workspace, next_state)
        state, next_state, spin = next_state, state, total
        low, high = _normalize_and_trim(state, 1, round(2 * spin) + 2)
    return spin
