"""Simulate a pulse sequence on every subgraph, and measure it."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.errors import ResourceError
from ketlearn.graphs.dynamics import hamiltonians, single_state
from ketlearn.graphs.packing import GraphSet
from ketlearn.graphs.rydberg import Rydberg
from ketlearn.graphs.subgraph_extraction import Subgraphs
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.runtime.simd import LANES, allocate_aligned
from ketlearn.runtime.threads import Workers, call_interruptibly

MAX_BIN_COUNT = 20_000
_AMPLITUDES_PER_TASK = 1 << 18
_INTERRUPTIBLE_UPDATE_COUNT = 1 << 24
# Energy times duration. Past the first, phases lose digits; a Chebyshev series has a term for each radian.
_MAX_PHASE, _MAX_SERIES_PHASE = 1e6, 2e4


class PulseProtocol(NamedTuple):
    """A validated pulse sequence: Hamiltonian, pulse angles, times, on-site energies and detection errors."""

    hamiltonian: str | Rydberg
    pulses: Floats
    times: Floats
    fields: Floats
    """On each node."""
    detection_errors: tuple[float, float]
    n_jobs: int | str | None


def check_bin_count(graphs: GraphSet, graph_index: int, bin_count: float) -> None:
    """Raise ResourceError if the histogram of the graph at `graph_index` has a `bin_count` above `MAX_BIN_COUNT`."""
    if not bin_count <= MAX_BIN_COUNT:
        raise ResourceError(
            f"{graphs.describe_graph(graph_index)} spans {bin_count:,.0f} bins, "
            f"and the limit is {MAX_BIN_COUNT:,}. Raise bin_width to about one typical edge weight."
        )


def _check_phases(graphs: GraphSet, subgraphs: Subgraphs, energies: Floats, protocol: PulseProtocol) -> None:
    """Raise ResourceError if energy times duration, for the longest step of `protocol`, is too large to simulate.

    `energies` holds each subgraph's couplings, with its on-site energies on the diagonal. The limit is 1e6 radians
    for the Ising Hamiltonian, where precision is lost, and otherwise 2e4, where the Chebyshev series grows too
    long.
    """
    duration = np.abs(protocol.times).max(initial=0.0)
    if isinstance(protocol.hamiltonian, Rydberg):
        duration = max(duration, 2 * np.abs(protocol.pulses).max() / protocol.hamiltonian.omega)
    phases = np.abs(energies).sum(axis=(1, 2)) * duration / 2
    limit = _MAX_PHASE if protocol.hamiltonian == "ising" else _MAX_SERIES_PHASE
    if phases.max() > limit:
        graph_name = graphs.describe_graph(subgraphs.get_first_graph_index(int(phases.argmax())))
        raise ResourceError(
            f"{graph_name} accumulates a phase of up to {phases.max():.3g} "
            f"radians in one step, and the limit is {limit:g}. Shorten the times, or weaken the couplings and fields."
        )


def _evolve_off_diagonal(
    state: Floats, scratch: tuple[Floats, Floats], n_qubits: int, energy_form: Floats, protocol: PulseProtocol
) -> None:
    """Overwrite `state` with the result of the pulse sequence `protocol` on |0...0>, for the XY or Rydberg Hamiltonian.

    `energy_form` is the matrix of couplings between the `n_qubits` qubits, with on-site energies on its diagonal.
    `scratch` is two work buffers of the size of `state`.
    """
    pulses, times, zero = protocol.pulses, protocol.times, np.zeros(1)
    if isinstance(protocol.hamiltonian, Rydberg):
        # A phase of i on each excitation turns the drive Y into the real X, and does not affect any measurement.
        drive = protocol.hamiltonian.omega / 2
        hamiltonian_by_sign = {
            sign: hamiltonians.build_driven_hamiltonian(n_qubits, energy_form, sign * drive)
            for sign in set(np.sign(pulses))
        }
        single_state.prepare_rotated_state(state, n_qubits, 0.0)
        for layer, angle in enumerate(pulses):
            if layer:
                single_state.apply_ising_layers(state, n_qubits, energy_form, times[layer - 1 : layer], zero)
            hamiltonian_by_sign[np.sign(angle)].evolve_state(state, abs(angle) / drive, scratch)
        return
    xy_hamiltonian = hamiltonians.build_xy_hamiltonian(n_qubits, energy_form)
    single_state.prepare_rotated_state(state, n_qubits, pulses[0])
    for layer, time in enumerate(times, 1):
        xy_hamiltonian.evolve_state(state, time, scratch)
        single_state.apply_ising_layers(state, n_qubits, energy_form, zero, pulses[layer : layer + 1])


def simulate_distributions(
    graphs: GraphSet, subgraphs: Subgraphs, couplings: Floats, observables: Floats, protocol: PulseProtocol
) -> tuple[Floats, Indices]:
    """Simulate the pulse sequence `protocol` on each of `subgraphs`, and return the distribution of an observable.

    `couplings` holds each subgraph's interaction strengths, and `observables` the matrix of a quadratic form in
    its measured bits. Both have the shape of `subgraphs.weights`. Return the probabilities in bins of width 1, of
    shape (n_subgraphs, n_bins), and the value of each subgraph's first bin. Raise ResourceError if the phases, the
    bin count or the memory exceed their limits.
    """
    if not len(couplings):
        return np.ones((0, 2)), np.zeros(0, np.int64)
    qubit_counts, diagonal = subgraphs.qubit_counts, np.arange(couplings.shape[1])
    energies = couplings.copy()
    energies[:, diagonal, diagonal] = np.append(protocol.fields, 0.0)[subgraphs.members]
    _check_phases(graphs, subgraphs, energies, protocol)
    terms = observables[:, *np.tril_indices(len(diagonal))]
    min_values = np.floor(np.minimum(terms, 0).sum(axis=1))
    bin_counts = np.ceil(np.maximum(terms, 0).sum(axis=1)) - min_values + 1
    check_bin_count(graphs, subgraphs.get_first_graph_index(int(bin_counts.argmax())), bin_counts.max())
    first_bins, out = min_values.astype(np.int64), np.zeros((len(qubit_counts), int(bin_counts.max())))

    is_ising = protocol.hamiltonian == "ising"
    bytes_per_thread = (16 if is_ising else 80) << int(qubit_counts.max())
    name = graphs.describe_graph(subgraphs.get_first_graph_index(int(qubit_counts.argmax())))
    require_memory(
        bytes_per_thread, resolve_memory_limit(), f"{name}, on {qubit_counts.max()} qubits,", 'Use feature="local".'
    )

    def simulate_chunk(rows: slice) -> None:
        n_vectors = (1 << int(qubit_counts[rows].max())) // LANES
        state = allocate_aligned(n_vectors)
        if is_ising:
            systems = qubit_counts[rows], energies[rows], observables[rows], first_bins[rows]
            sequence = protocol.pulses, protocol.times, protocol.detection_errors
            is_long = LANES * n_vectors * len(protocol.pulses) > _INTERRUPTIBLE_UPDATE_COUNT
            call_interruptibly(
                single_state.simulate_ising_histograms, state, *systems, *sequence, out[rows], is_long=is_long
            )
            return
        scratch = allocate_aligned(n_vectors), allocate_aligned(n_vectors)
        for k in range(rows.start, rows.stop):
            _evolve_off_diagonal(state, scratch, qubit_counts[k], energies[k], protocol)
            single_state.measure_form_distribution(
                state, qubit_counts[k], observables[k], first_bins[k], protocol.detection_errors, out[k]
            )

    chunk_stops = np.flatnonzero(np.diff(np.cumsum(1 << qubit_counts) // _AMPLITUDES_PER_TASK, append=-1)) + 1
    n_threads = min(Workers(protocol.n_jobs).count, resolve_memory_limit() // bytes_per_thread)
    with Workers(n_threads) as workers:
        workers.map(simulate_chunk, map(slice, [0, *chunk_stops[:-1]], chunk_stops, strict=True))
    return out, first_bins
