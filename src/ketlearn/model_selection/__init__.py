"""Internal building blocks of hyperparameter searches, shared by the model families."""
