"""Simulation by density matrices, for noise and for reservoirs."""
