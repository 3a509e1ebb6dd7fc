"""Benchmark tasks: multiple choice, minimal pairs, last-word prediction and generated answers."""

from minigpt.evaluate.tasks.files import EvalTask, read_tasks
from minigpt.evaluate.tasks.metrics import Prediction, TaskScore, summarize_predictions
from minigpt.evaluate.tasks.runner import TaskOptions, TaskRunner

__all__ = [
    "EvalTask",
    "Prediction",
    "TaskOptions",
    "TaskRunner",
    "TaskScore",
    "read_tasks",
    "summarize_predictions",
]
