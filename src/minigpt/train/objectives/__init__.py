"""Training objectives: each owns the trainable modules and returns a summed loss."""

from minigpt.train.objectives.language_modeling import LanguageModelingObjective
from minigpt.train.objectives.objective import Metrics, Objective

__all__ = ["LanguageModelingObjective", "Metrics", "Objective"]
