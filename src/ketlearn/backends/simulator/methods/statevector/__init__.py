"""Simulation by state vectors, each on no more qubits than its light cone."""
