"""Simulation by tensor networks: exact, or within a tolerance."""
