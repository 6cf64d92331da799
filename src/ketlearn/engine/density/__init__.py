"""Mixed states as real vectors in the Pauli basis."""
