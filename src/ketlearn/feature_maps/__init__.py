"""Feature maps, which encode each row of numbers as a quantum state."""

from ketlearn.feature_maps.base import CircuitMap, FeatureMap, as_feature_map
from ketlearn.feature_maps.elementary import AmplitudeMap, BasisMap, ProductMap, QRACMap
from ketlearn.feature_maps.hard_tasks import DiscreteLogMap, ForrelationMap
from ketlearn.feature_maps.interacting import HeisenbergMap, IQPMap, ZZMap
from ketlearn.feature_maps.lattice import LatticeMap
from ketlearn.feature_maps.layered import AlternatingMap, HardwareEfficientMap, LayeredMap, TensorProductMap
from ketlearn.feature_maps.states import StateMap

__all__ = [
    "AlternatingMap",
    "AmplitudeMap",
    "BasisMap",
    "CircuitMap",
    "DiscreteLogMap",
    "FeatureMap",
    "ForrelationMap",
    "HardwareEfficientMap",
    "HeisenbergMap",
    "IQPMap",
    "LatticeMap",
    "LayeredMap",
    "ProductMap",
    "QRACMap",
    "StateMap",
    "TensorProductMap",
    "ZZMap",
    "as_feature_map",
]
