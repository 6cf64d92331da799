"""The reservoir of Suzuki (2024) on simulated twins of the devices that it ran on."""

from ketlearn.backends import Twin
from ketlearn.backends.model_api import get_chip, load_fake_backend
from ketlearn.noise import DeviceNoise
from ketlearn.reservoirs import NoiseInducedReservoir

SHOTS = 8192
SIMULATION_NOTE = (
    "These are simulations, and no real device was used. Each twin has one stored calibration, from another day than "
    "the experiments, and no crosstalk, leakage, coherent error or drift. Suzuki (2024) shows the qubits only in "
    "figures, so working pairs are taken here in order of number."
)


def load_device_noise(name: str) -> DeviceNoise:
    """Return the noise model in the stored calibration of the fake backend `name`."""
    return DeviceNoise.from_backend(load_fake_backend(name))


def select_coupled_pairs(noise: DeviceNoise) -> list[tuple[int, int]]:
    """Return disjoint pairs of qubits with a working coupler in `noise`, matched greedily in order of index."""
    pairs: list[tuple[int, int]] = []
    for qubit, neighbours in get_chip(noise).neighbours.items():
        used_qubits = {member for pair in pairs for member in pair}
        free_neighbours = neighbours.keys() - used_qubits
        if qubit not in used_qubits and free_neighbours:
            pairs.append((qubit, min(free_neighbours)))
    return pairs


def build_twin_reservoir(
    noise: DeviceNoise, pairs: list[tuple[int, int]], shots: int | None, seed: int, protocol: str = "restart"
) -> NoiseInducedReservoir:
    """Return a `NoiseInducedReservoir` on the qubit `pairs` of a simulated device with the noise model `noise`.

    The circuit is that of Suzuki (2024, Eqs. 5.6 and 5.7, a = 2), with no added noise channel.
    """
    twin = Twin(noise, shots, [qubit for pair in pairs for qubit in pair], random_state=seed)
    return NoiseInducedReservoir(2 * len(pairs), 2.0, backend=twin, protocol=protocol)
