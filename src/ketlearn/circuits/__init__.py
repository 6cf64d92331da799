"""Lower a Qiskit circuit to an immutable Program, and compute its rewrites, light cones and derivatives."""
