"""Selection of a kernel and its hyperparameters by cross-validation."""
