"""Simulate one state of many spins at a time, for workloads in which no two rows share a circuit.

The lanes hold the three lowest qubits, so amplitude x is lane x % 8 of vector x // 8. A quadratic form
is a symmetric matrix: its value on bits x is sum(form[i, j] x_i x_j for i <= j).
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.statevector.phases import PHASE_SCRATCH, apply_phases
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    Vector,
    broadcast_scalar,
    get_imag,
    get_real,
    load_complex,
    load_real,
    make_complex,
    popcount,
    store_vector,
)
from ketlearn.runtime.trig import compute_half_angle_phasor

LANE_QUBITS = 3
# Pulses rotate three vector qubits at once. Smaller systems are padded with idle spins, which are not measured.
MIN_QUBITS = LANE_QUBITS + 3
_BLOCK_QUBITS = 9
_LANE_BITS = np.array([[lane >> bit & 1 for lane in range(LANES)] for bit in range(LANE_QUBITS)], float)
_LANE_SIGNS = 2 * _LANE_BITS - 1


@intrinsic
def flip_lanes(typing: Any, value: Any, mask: Any) -> Any:
    """Return the complex vector whose lane l is lane `l ^ mask` of `value`. `mask` must be a compile-time constant."""
    if not isinstance(mask, types.IntegerLiteral):
        return None
    order = ir.Constant(ir.VectorType(ir.IntType(32), LANES), [lane ^ mask.literal_value for lane in range(LANES)])

    def emit_shuffle(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flipped = args[0]
        for index in range(2):
            part = builder.extract_value(args[0], index)
            flipped = builder.insert_value(flipped, builder.shuffle_vector(part, part, order), index)
        return flipped

    return value(value, mask), emit_shuffle


@jit_entry_point
def prepare_rotated_state(state: Floats, n_qubits: int, angle: float) -> None:
    """Set `state` to exp(-i angle sum Y) |0...0> on `n_qubits` qubits."""
    cosine, sine = math.cos(angle), math.sin(angle)
    lanes = broadcast_scalar(1.0)
    for bit in range(LANE_QUBITS):
        lanes = lanes * (load_real(_LANE_BITS, bit) * sine + (1.0 - load_real(_LANE_BITS, bit)) * cosine)
    n_high = n_qubits - LANE_QUBITS
    factors = np.empty(n_high + 1)
    for ones in range(n_high + 1):
        factors[ones] = sine**ones * cosine ** (n_high - ones)
    for i in range(1 << n_high):
        store_vector(state, i, make_complex(lanes * factors[popcount(i)], broadcast_scalar(0.0)))


@jit_internal
def _rotate_unscaled(zero: Vector, one: Vector, tangent: float) -> tuple[Vector, Vector]:
    """Return the amplitudes `(zero, one)` after a Y rotation, divided by its cosine to halve the multiplications."""
    return zero - one * tangent, one + zero * tangent


@jit_internal
def _rotate_three_qubits(
    state: Floats, vector_count: int, lowest_qubit: int, n_skipped: int, cosine: float, tangent: float
) -> None:
    """Apply a Y rotation to the three vector qubits from `lowest_qubit`, except the first `n_skipped`, in place."""
    first_tangent, second_tangent = (tangent if n_skipped < 1 else 0.0), (tangent if n_skipped < 2 else 0.0)
    scale = cosine ** (3 - n_skipped)
    step = 1 << lowest_qubit
    for k in range(vector_count >> 3):
        i = k + 7 * (k & -step)
        a, b = _rotate_unscaled(load_complex(state, i), load_complex(state, i + step), first_tangent)
        c, d = _rotate_unscaled(load_complex(state, i + 2 * step), load_complex(state, i + 3 * step), first_tangent)
        e, f = _rotate_unscaled(load_complex(state, i + 4 * step), load_complex(state, i + 5 * step), first_tangent)
        g, h = _rotate_unscaled(load_complex(state, i + 6 * step), load_complex(state, i + 7 * step), first_tangent)
        (a, c), (b, d) = _rotate_unscaled(a, c, second_tangent), _rotate_unscaled(b, d, second_tangent)
        (e, g), (f, h) = _rotate_unscaled(e, g, second_tangent), _rotate_unscaled(f, h, second_tangent)
        (a, e), (b, f) = _rotate_unscaled(a, e, tangent), _rotate_unscaled(b, f, tangent)
        (c, g), (d, h) = _rotate_unscaled(c, g, tangent), _rotate_unscaled(d, h, tangent)
        store_vector(state, i, a * scale)
        store_vector(state, i + step, b * scale)
        store_vector(state, i + 2 * step, c * scale)
        store_vector(state, i + 3 * step, d * scale)
        store_vector(state, i + 4 * step, e * scale)
        store_vector(state, i + 5 * step, f * scale)
        store_vector(state, i + 6 * step, g * scale)
        store_vector(state, i + 7 * step, h * scale)


@jit_internal
def _rotate_qubit_range(state: Floats, start: int, stop: int, cosine: float, tangent: float) -> None:
    """Apply a Y rotation to the vector qubits in `range(start, stop)` of the first 2**stop vectors of `state`."""
    for qubit in range(start, stop, 3):
        lowest_qubit = min(qubit, stop - 3)
        _rotate_three_qubits(state, 1 << stop, lowest_qubit, qubit - lowest_qubit, cosine, tangent)


@jit_internal
def _rotate_lane_qubits(state: Floats, vector_count: int, cosine: float, tangent: float) -> None:
    """Apply a Y rotation to the three lane qubits of the first `vector_count` vectors of `state`, in place."""
    first, second = load_real(_LANE_SIGNS, 0) * tangent, load_real(_LANE_SIGNS, 1) * tangent
    third, scale = load_real(_LANE_SIGNS, 2) * tangent, cosine**3
    for i in range(vector_count):
        value = load_complex(state, i)
        value += flip_lanes(value, 1) * first
        value += flip_lanes(value, 2) * second
        store_vector(state, i, (value + flip_lanes(value, 4) * third) * scale)


@jit_internal
def _compute_qubit_increment(form: Floats, qubit: int) -> Vector:
    """Return the increase of the quadratic `form` when the bit `qubit` is set, for each SIMD lane.

    The lanes index the three lowest qubits. Only the diagonal entry of `qubit` and its couplings to lower lane
    qubits are counted.
    """
    total = broadcast_scalar(form[qubit, qubit])
    for bit in range(min(qubit, LANE_QUBITS)):
        total += load_real(_LANE_BITS, bit) * form[qubit, bit]
    return total


@jit_internal
def _evaluate_form_on_lanes(form: Floats) -> Vector:
    """Return the quadratic `form` on the 8 states of the three lowest qubits (one per SIMD lane), with the rest 0."""
    total = broadcast_scalar(0.0)
    for bit in range(LANE_QUBITS):
        total += load_real(_LANE_BITS, bit) * _compute_qubit_increment(form, bit)
    return total


@jit_internal
def _decompose_form(form: Floats, n_high: int, terms: Integers, rates: Floats) -> int:
    """Decompose the quadratic `form` into Z and ZZ rotations, write them to `terms` and `rates`, and count them.

    The rotations act on the `n_high` qubits above the three that index SIMD lanes. Each row of `terms` receives two
    qubits (-1 for none) and an index into `rates`, which receives an angle for each lane.
    """
    constant = _evaluate_form_on_lanes(form) * 2.0
    count = 0
    for qubit in range(n_high):
        field = _compute_qubit_increment(form, qubit + LANE_QUBITS)
        constant += field
        for other in range(n_high):
            coupling = form[qubit + LANE_QUBITS, other + LANE_QUBITS]
            if other != qubit and coupling:
                field += 0.5 * coupling
                if other < qubit:
                    terms[count, 0], terms[count, 1] = qubit, other
                    store_vector(rates, count, broadcast_scalar(0.5 * coupling))
                    count += 1
        terms[count, 0], terms[count, 1] = qubit, -1
        store_vector(rates, count, field * -1.0)
        count += 1
    terms[count, 0], terms[count, 1] = -1, -1
    store_vector(rates, count, constant)
    for k in range(count + 1):
        terms[k, 2] = k
    return count + 1


@jit_entry_point
def apply_ising_layers(state: Floats, n_qubits: int, form: Floats, times: Floats, angles: Floats) -> None:
    """For each of `times` and `angles`, apply exp(-i time form) (up to a global phase), then exp(-i angle sum Y)."""
    n_high = n_qubits - LANE_QUBITS
    max_term_count = n_high * (n_high + 1) // 2 + 1
    terms = np.empty((max_term_count, 3), np.int64)
    rates, phasors, scratch = (
        np.empty(LANES * max_term_count),
        np.empty(2 * LANES * max_term_count),
        np.empty(2 * LANES * PHASE_SCRATCH),
    )
    count = _decompose_form(form, n_high, terms, rates)
    flat_terms = terms.ravel()[: 3 * count]
    n_local = min(n_high, _BLOCK_QUBITS)
    for layer in range(len(times)):
        for k in range(count):
            store_vector(phasors, k, compute_half_angle_phasor(load_real(rates, k) * times[layer]))
        cosine, tangent = math.cos(angles[layer]), math.tan(angles[layer])
        for high in range(0, 1 << n_high, 1 << n_local):
            block = state[2 * LANES * high :]
            if times[layer]:
                apply_phases(block, 1 << n_local, high, flat_terms, phasors, np.int64(0), scratch)
            _rotate_lane_qubits(block, 1 << n_local, cosine, tangent)
            _rotate_qubit_range(block, np.int64(0), n_local, cosine, tangent)
        _rotate_qubit_range(state, n_local, n_high, cosine, tangent)


@jit_entry_point
def tabulate_form(values: Floats, n_qubits: int, form: Floats) -> None:
    """Write the value of the quadratic `form` on each of the 2**n_qubits basis states to `values`."""
    store_vector(values, 0, _evaluate_form_on_lanes(form))
    for qubit in range(n_qubits - LANE_QUBITS):
        start, row = 1 << qubit, form[qubit + LANE_QUBITS]
        store_vector(values, start, _compute_qubit_increment(form, qubit + LANE_QUBITS))
        for other in range(qubit):
            for i in range(start, start + (1 << other)):
                store_vector(values, i + (1 << other), load_real(values, i) + row[other + LANE_QUBITS])
        for i in range(start):
            store_vector(values, start + i, load_real(values, start + i) + load_real(values, i))


@jit_internal
def _convert_to_probabilities(state: Floats, n_qubits: int, detection_errors: tuple[float, float]) -> None:
    """Overwrite the start of `state` with the probability of observing each basis state, under `detection_errors`."""
    for i in range(1 << n_qubits - LANE_QUBITS):
        real, imag = get_real(load_complex(state, i)), get_imag(load_complex(state, i))
        store_vector(state, i, real * real + imag * imag)
    if detection_errors[0] or detection_errors[1]:
        for qubit in range(n_qubits):
            for k in range(1 << n_qubits - 1):
                zero = k + (k & -(1 << qubit))
                moved = detection_errors[0] * state[zero] - detection_errors[1] * state[zero + (1 << qubit)]
                state[zero] -= moved
                state[zero + (1 << qubit)] += moved


@jit_entry_point
def measure_form_distribution(
    state: Floats, n_qubits: int, form: Floats, first_bin: int, detection_errors: tuple[float, float], out: Floats
) -> None:
    """Fill `out` with the distribution of the quadratic `form`, in unit bins from `first_bin`. `state` is overwritten.

    A value between two bins is split between them. `detection_errors` are the probabilities of reading 0 as 1 and 1 as
    0.
    """
    _convert_to_probabilities(state, n_qubits, detection_errors)
    values = state[1 << n_qubits :]
    tabulate_form(values, n_qubits, form)
    is_integer = True
    for i in range(n_qubits):
        for j in range(i + 1):
            is_integer &= form[i, j] == math.floor(form[i, j])
    # One copy for each lane, so that consecutive additions do not depend on each other.
    bins = np.zeros((len(out) + 1, LANES))
    for start in range(0, 1 << n_qubits, LANES):
        if is_integer:
            for lane in range(LANES):
                x = np.uint64(start + lane)
                bins[np.uint64(np.int64(values[x]) - first_bin), lane] += state[x]
        else:
            for lane in range(LANES):
                position = max(values[start + lane] - first_bin, 0.0)
                below = int(position)
                bins[below, lane] += state[start + lane] * (below + 1 - position)
                bins[below + 1, lane] += state[start + lane] * (position - below)
    for k in range(len(out)):
        out[k] = 0.0
        for lane in range(LANES):
            out[k] += bins[k, lane]


@jit_entry_point
def simulate_ising_histograms(
    state: Floats,
    qubit_counts: Integers,
    energy_forms: Floats,
    observables: Floats,
    first_bins: Integers,
    pulses: Floats,
    times: Floats,
    detection_errors: tuple[float, float],
    out: Floats,
) -> None:
    """Evolve each system k under `energy_forms[k]`, and write the distribution of `observables[k]` to `out[k]`.

    All systems use the same `pulses` and `times`. `state` is a workspace for the largest of them.
    """
    for k in range(len(qubit_counts)):
        prepare_rotated_state(state, qubit_counts[k], pulses[0])
        apply_ising_layers(state, qubit_counts[k], energy_forms[k], times, pulses[1:])
        measure_form_distribution(state, qubit_counts[k], observables[k], first_bins[k], detection_errors, out[k])
