"""Variational compiling of continuous-variable unitaries (Volkoff, Holmes and Sornborger, 2021)."""

from ketlearn.photonic.ansatz import standard_ansatz
from ketlearn.photonic.compilation import Compilation, compile_unitary
from ketlearn.photonic.costs import UnitaryCost, unitary_cost
from ketlearn.photonic.gates import (
    Gate,
    beamsplitter,
    displace,
    fock_gate,
    interferometer,
    kerr,
    phase,
    squeeze,
    symplectic,
)
from ketlearn.photonic.gaussian import phase_space_map
from ketlearn.photonic.risks import Risk, entangled_risk, linear_optics_risk

__all__ = [
    "Compilation",
    "Gate",
    "Risk",
    "UnitaryCost",
    "beamsplitter",
    "compile_unitary",
    "displace",
    "entangled_risk",
    "fock_gate",
    "interferometer",
    "kerr",
    "linear_optics_risk",
    "phase",
    "phase_space_map",
    "squeeze",
    "standard_ansatz",
    "symplectic",
    "unitary_cost",
]
