"""Metrics, trackers, diagnosis and the checks before training."""
