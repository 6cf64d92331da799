"""The local simulator, and the methods that it chooses among."""

from ketlearn.backends.simulator.simulator import Simulator

__all__ = ["Simulator"]
