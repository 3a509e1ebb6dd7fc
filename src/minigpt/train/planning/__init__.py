"""Resolving a config: model size, batch, step count, memory and cost."""
