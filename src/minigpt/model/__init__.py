"""The GPT itself."""

from minigpt.model.cache import KVCache
from minigpt.model.gpt import GPT

__all__ = ["GPT", "KVCache"]
