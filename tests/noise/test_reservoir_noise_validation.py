"""A reservoir raises ValueError for noise that it would ignore, set on the reservoir or on its simulator."""

import pytest

from ketlearn import noise
from ketlearn.backends import Simulator
from ketlearn.reservoirs import NoiseInducedReservoir

TWO_QUBIT_NOISE = noise.Depolarizing(0.2, 2)


@pytest.mark.parametrize(
    "noise_model",
    [
        noise.GateNoise({"cz": TWO_QUBIT_NOISE}),
        noise.GateNoise({"CX": TWO_QUBIT_NOISE}),
        noise.GateNoise({("cx", (1, 2)): TWO_QUBIT_NOISE}),
        noise.OnQubits(noise.BitFlip(0.1), 17),
        noise.OnQubits(noise.CnotBias(0.1), 0),
        noise.OverRotation(0.1, "Y"),
        noise.Depolarizing(0.1, 3),
    ],
    ids=str,
)
def test_noise_that_matches_no_gate_raises(noise_model):
    for reservoir in (
        NoiseInducedReservoir(noise=noise_model),
        NoiseInducedReservoir(backend=Simulator(noise=noise_model)),
    ):
        with pytest.raises(ValueError, match=r"would be ignored|does not fit"):
            reservoir.fit_transform([0.1, 0.5])
