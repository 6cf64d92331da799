"""Evolution under Hamiltonians and Lindbladians."""
