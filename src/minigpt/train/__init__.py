"""Training: from shards and a config to a run directory with a model in it."""
