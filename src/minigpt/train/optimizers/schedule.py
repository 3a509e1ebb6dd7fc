"""The learning-rate schedule: linear warmup, then cosine decay or warmup-stable-decay (wsd)."""

import math

from minigpt.config import ResolvedTrainConfig


def get_learning_rate(step: int, total_steps: int, config: ResolvedTrainConfig) -> float:
    """The learning rate of the update that follows `step` completed ones."""
    if step < config.warmup_steps:
        return config.lr * (step + 1) / config.warmup_steps
    remaining_steps = max(0, total_steps - step)
    decay_steps: float = max(1, total_steps - config.warmup_steps)
    if config.schedule == "cosine":
        factor = (1 - math.cos(math.pi * remaining_steps / decay_steps)) / 2
    else:
        factor = min(1, remaining_steps / min(decay_steps, config.decay_fraction * total_steps))
    return config.min_lr + factor * (config.lr - config.min_lr)
