"""Training data, the training loop and model promotion."""
