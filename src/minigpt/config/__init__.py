"""The config schema: each setting and its default are defined here only."""

from minigpt.config.data import DataConfig, TokenizerConfig
from minigpt.config.model import GPTConfig, ModelConfig
from minigpt.config.resolved import ResolvedConfig, ResolvedTrainConfig
from minigpt.config.schema import Config
from minigpt.config.train import TrainConfig

__all__ = [
    "Config",
    "DataConfig",
    "GPTConfig",
    "ModelConfig",
    "ResolvedConfig",
    "ResolvedTrainConfig",
    "TokenizerConfig",
    "TrainConfig",
]
