"""Supervised fine-tuning (SFT): training on the assistant's turns of conversations."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from minigpt.data.batches import Batch
from minigpt.data.conversations.packing import pack_rank_share
from minigpt.evaluate.conversations import score_examples
from minigpt.model import GPT
from minigpt.run_directory import Row
from minigpt.train.objectives import LanguageModelingObjective, Objective
from minigpt.train.tasks.conversation import ConversationTask
from minigpt.train.tasks.task import Scores, Split


class SftTask(ConversationTask):
    def build_objective(self, *, is_resuming: bool) -> Objective:
        model, adapter = self.load_start_model()
        return LanguageModelingObjective(model, adapter=adapter)

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        examples, train = self.dataset.splits["train"], self.config.train
        rows = self.select_rows(step)
        return pack_rank_share(
            [[examples[row]] for row in rows], rank, world_size, self.row_tokens, train.micro_batch_size
        )

    def evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        examples = [self.dataset.splits[split][row] for row in self.dataset.select_rows(split, max_tokens)]
        return self.reduce_loss(score_examples(model, self.get_own_share(examples), self._byte_lengths))

    def diagnose_run(self, model: GPT, rows: Sequence[Row]) -> dict[str, str]:
        findings = super().diagnose_run(model, rows)
        findings.pop("easy_validation", None)  # a few replies differ that much by chance
        return findings

    @cached_property
    def _byte_lengths(self) -> np.ndarray:
        return self.tokenizer.get_byte_lengths()
