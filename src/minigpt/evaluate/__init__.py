"""Measuring a model: loss, perplexity and bits per byte on text, and accuracy on tasks."""

from minigpt.evaluate.byte_counts import calibrate_byte_lengths
from minigpt.evaluate.run import Evaluation, evaluate_model
from minigpt.evaluate.tasks import TaskScore
from minigpt.evaluate.text import LossTotals, score_stream

__all__ = [
    "Evaluation",
    "LossTotals",
    "TaskScore",
    "calibrate_byte_lengths",
    "evaluate_model",
    "score_stream",
]
