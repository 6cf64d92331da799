"""Plans for the Clifford-frame engine: gates become steps on frame qubits, and then sweeps and passes."""
