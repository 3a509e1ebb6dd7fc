"""Training with the user's own code: `model_factory` and `optimizer_factory`."""
