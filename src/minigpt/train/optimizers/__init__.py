"""The optimizers, their parameter groups, the learning-rate schedule and the EMA of the weights."""
