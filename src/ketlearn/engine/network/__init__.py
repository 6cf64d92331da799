"""Record and run tensor-network simulations of quantum states."""
