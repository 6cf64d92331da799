"""Reject noise that would have no effect on a circuit, so that a noiseless result is never reported as noisy."""

import textwrap
from collections.abc import Iterable, Sequence
from typing import Any

from qiskit.circuit.library import get_standard_gate_name_mapping

from ketlearn.circuits.program import Program
from ketlearn.noise.as_written import AsWritten
from ketlearn.noise.base import Noise
from ketlearn.noise.insertion import iter_noise_sites
from ketlearn.noise.placement import GateNoise, OnQubits
from ketlearn.noise.register import ReadoutError

GateSite = tuple[str, tuple[int, ...], int]
"""A gate's name, its qubits, and the width of its circuit."""


def check_noise(noises: Sequence[Noise], programs: Iterable[Program], n_ancillas: int = 0) -> None:
    """Raise ValueError unless each of `noises` acts somewhere in the compiled circuits `programs`.

    `n_ancillas` further qubits are measured but have no gates, so only readout errors can act on them.
    """
    if not noises or AsWritten() in noises:
        return
    distinct_programs = dict.fromkeys(programs)
    n_qubits = max(program.n_qubits for program in distinct_programs)
    sites = list(
        dict.fromkeys(
            (source.name, source.qubits, program.n_qubits)
            for program in distinct_programs
            for source, is_gate in iter_noise_sites(program.sources, noises)
            if is_gate
        )
    )
    for noise in noises:
        if mismatch := _describe_mismatch(noise, sites, n_qubits, n_ancillas):
            gate_labels = dict.fromkeys(f"{name!r} (on {len(qubits)})" for name, qubits, _ in sites)
            raise ValueError(
                f"{mismatch}, so it would be ignored. The circuit has qubits 0 to {n_qubits - 1}, and these gates, "
                f"each with its number of qubits: {', '.join(gate_labels) or 'none'}. Change or remove that noise."
            )


def _format_noise(noise: Noise) -> str:
    """Return the `repr` of `noise`, truncated to 160 characters."""
    return textwrap.shorten(repr(noise), 160, placeholder=" ...")


def _describe_mismatch(noise: Noise, sites: Sequence[GateSite], n_qubits: int, n_ancillas: int) -> str | None:
    """Return why `noise` would be ignored on the gates `sites`, as a clause for an error message, or None."""
    unwrapped = noise
    while isinstance(unwrapped, OnQubits):
        unwrapped = unwrapped.noise
    valid_qubit_count = n_qubits + n_ancillas if isinstance(unwrapped, ReadoutError) else n_qubits
    if invalid_qubits := sorted(qubit for qubit in noise.named_qubits if qubit >= valid_qubit_count):
        return f"{_format_noise(noise)} names the qubits {invalid_qubits}, which are not there"
    if isinstance(unwrapped, GateNoise):
        for key, entries in unwrapped.table:
            if mismatch := _describe_entry_mismatch(unwrapped, key, entries, sites):
                return mismatch
    if noise.follows_gates and not any(noise.acts_on(*site) for site in sites):
        return f"{_format_noise(noise)} matches no gate"
    return None


def _describe_entry_mismatch(
    table: GateNoise, key: Any, entries: Sequence[Noise], sites: Sequence[GateSite]
) -> str | None:
    """Return why the noise models `entries`, under `key` in the `GateNoise` model `table`, would be ignored on the
    gates `sites`, or None.
    """
    name, qubits = (key, None) if isinstance(key, str) else key
    if matching_sites := [site for site in sites if site[0] == name and qubits in (None, site[1])]:
        unused_entries = (entry for entry in entries if not any(entry.acts_on(*site) for site in matching_sites))
        return next(
            (f"GateNoise's {_format_noise(entry)} does not fit the gate {key!r}" for entry in unused_entries), None
        )
    # A table may be used for several circuits, so an entry may be unused if every gate of its width has an entry.
    standard_gate = get_standard_gate_name_mapping().get(name)
    width = standard_gate.num_qubits if standard_gate else None
    is_standard_entry = width is not None and len(qubits or range(width)) == width
    if is_standard_entry and all(table.has_entry(*site[:2]) for site in sites if len(site[1]) == width):
        return None
    return f"GateNoise's entry {key!r} matches no gate"
