"""Scoring replies with a reward model."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from minigpt.config.factories import ModelFactory
from minigpt.data.batches import IGNORE_INDEX
from minigpt.data.conversations.packing import Example
from minigpt.device import create_autocast, select_device, select_dtype
from minigpt.errors import UserError
from minigpt.evaluate.conversations import compute_token_values
from minigpt.model import GPT
from minigpt.model.score_head import attach_score_head
from minigpt.model.store import load_model
from minigpt.tokenizer import Messages


def build_scored_example(ids: np.ndarray) -> Example:
    """Only the last token has a label, which marks where the score is read."""
    return Example(ids, np.where(np.arange(len(ids)) == len(ids) - 1, 0, IGNORE_INDEX))


def score_sequences(model: GPT, examples: Sequence[Example]) -> np.ndarray:
    return compute_token_values(model, examples, scores=True).sum(1)


class RewardModel:
    """A MODEL that `finetune --method reward` trained. Only differences between its scores have meaning."""

    def __init__(
        self, model: str | Path, *, device: str = "auto", model_factory: ModelFactory | None = None
    ) -> None:
        self.device = select_device(device)
        stored = load_model(model, allows_reward_model=True, model_factory=model_factory)
        if stored.score_weight is None:
            raise UserError(
                f"{model} is not a reward model. Train one with: minigpt finetune --method reward"
            )
        attach_score_head(stored.model, stored.score_weight)
        self.model, self.tokenizer = stored.model.to(self.device), stored.tokenizer

    def score_conversations(self, conversations: Sequence[Messages]) -> list[float]:
        """Each must end in the assistant's reply, and fit the context."""
        examples = []
        for number, messages in enumerate(conversations, 1):
            ids, is_target = self.tokenizer.encode_chat_for_training(messages)
            length = len(np.trim_zeros(is_target, "b"))
            if messages[-1]["role"] != "assistant" or length > self.model.config.block_size:
                raise UserError(
                    f"Conversation {number} must end in an assistant message, within the reward model's "
                    f"context of {self.model.config.block_size:,} tokens. It has {len(ids):,}."
                )
            examples.append(build_scored_example(np.array(ids[:length])))
        with torch.no_grad(), create_autocast(self.device, select_dtype(self.device)):
            scores: list[float] = score_sequences(self.model, examples).tolist()
        return scores

    def score_replies(self, prompt: str | Messages, replies: Sequence[str]) -> list[float]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        replies = [replies] if isinstance(replies, str) else replies
        return self.score_conversations(
            [[*messages, {"role": "assistant", "content": reply}] for reply in replies]
        )
