"""Models on Qiskit backends: circuits are composed, laid out on the chip, transpiled, packed, costed and journalled."""
