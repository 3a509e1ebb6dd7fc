"""Training on pairs of a chosen and a rejected reply: DPO, and reward models."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from minigpt.data.batches import IGNORE_INDEX, Batch
from minigpt.data.conversations.packing import Example, pack_rank_share, shuffle_indices
from minigpt.evaluate.conversations import compute_token_values
from minigpt.evaluate.reward_model import build_scored_example, score_sequences
from minigpt.model import GPT
from minigpt.model.score_head import attach_score_head
from minigpt.run_directory import Row
from minigpt.train.monitoring.diagnose_policy import diagnose_preferences
from minigpt.train.objectives import Objective
from minigpt.train.objectives.dpo import DpoObjective, compute_pair_loss
from minigpt.train.objectives.reward import RewardObjective
from minigpt.train.tasks.conversation import ConversationTask
from minigpt.train.tasks.task import Scores, Split


class PreferenceTask(ConversationTask):
    evaluates_train_split = False

    @abstractmethod
    def list_examples(self, split: Split, rows: Sequence[int]) -> list[Example]:
        """The chosen and the rejected example of each row."""

    @abstractmethod
    def compute_rewards(self, model: GPT, split: Split, rows: Sequence[int]) -> np.ndarray:
        """A reward for each of those examples."""

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        pairs = [self.list_examples("train", [row]) for row in self.select_rows(step)]
        return pack_rank_share(pairs, rank, world_size, self.row_tokens, self.config.train.micro_batch_size)

    def evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        rows = self.get_own_share(self.dataset.select_rows(split, max_tokens))
        rewards = torch.from_numpy(self.compute_rewards(model, split, rows))
        loss, metrics = compute_pair_loss(rewards[0::2] - rewards[1::2])
        return self.compute_means(
            {name: float(total) for name, total in {"loss": loss, **metrics}.items()}, len(rows)
        )

    def diagnose_run(self, model: GPT, rows: Sequence[Row]) -> dict[str, str]:
        return diagnose_preferences(rows)


def mask_common_labels(chosen: Example, rejected: Example) -> list[Example]:
    """The replies' common prefix cancels in DPO's margin. Without its labels, packing computes it once."""
    length = min(len(chosen.labels), len(rejected.labels)) - 1  # each keeps a label
    is_equal = np.all([a[:length] == b[:length] for a, b in zip(chosen, rejected, strict=True)], axis=0)
    common_count = int(np.cumprod(is_equal).sum())
    return [
        each._replace(labels=np.where(np.arange(len(each.labels)) < common_count, IGNORE_INDEX, each.labels))
        for each in (chosen, rejected)
    ]


class DpoTask(PreferenceTask):
    def build_objective(self, *, is_resuming: bool) -> Objective:
        model, adapter = self.load_start_model()
        self.create_reference(model)
        self._beta = float(self.config.settings.finetune.beta)
        self._is_untrained = not is_resuming
        self._reference_sums: dict[tuple[Split, tuple[int, ...]], np.ndarray] = {}
        self._first_epoch = shuffle_indices(self.dataset.count_rows("train"), self.config.seed, 0)
        self._first_epoch_ranks = np.argsort(self._first_epoch)
        return DpoObjective(model, adapter, self._beta)

    def list_examples(self, split: Split, rows: Sequence[int]) -> list[Example]:
        examples = self.dataset.splits[split]
        return [each for row in rows for each in mask_common_labels(examples[2 * row], examples[2 * row + 1])]

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        self._is_untrained = False
        sums = [self._get_train_reference(row) for row in self.select_rows(step)[rank::world_size]]
        return replace(
            super().get_batch(step, rank, world_size), extras={"reference_log_probs": np.concatenate(sums)}
        )

    def compute_rewards(self, model: GPT, split: Split, rows: Sequence[int]) -> np.ndarray:
        if self._is_untrained:  # the model is the reference
            return np.zeros(2 * len(rows))
        sums = compute_token_values(model, self.list_examples(split, rows)).sum(1)
        return self._beta * (sums - self._get_reference_sums(split, rows))

    def _get_train_reference(self, row: int) -> np.ndarray:
        """Packing changes rounding. So that resuming is exact, a row is scored with its batch of epoch 0."""
        size, world_size = self.config.train.batch_size, self.context.world_size
        batch_index, offset = divmod(int(self._first_epoch_ranks[row]), size)
        rows = self._first_epoch[batch_index * size :][:size][offset % world_size :: world_size]
        return self._get_reference_sums("train", rows.tolist()).reshape(-1, 2)[offset // world_size]

    def _get_reference_sums(self, split: Split, rows: Sequence[int]) -> np.ndarray:
        if (key := (split, tuple(rows))) not in self._reference_sums:
            with self.context.autocast():
                self._reference_sums[key] = compute_token_values(
                    self.reference, self.list_examples(split, rows)
                ).sum(1)
        return self._reference_sums[key]


class RewardTask(PreferenceTask):
    stores_score_head = True

    def build_objective(self, *, is_resuming: bool) -> Objective:
        model, adapter = self.load_start_model()
        attach_score_head(model)
        if not model.config.tie_weights:  # it gets no gradient, which DDP does not allow
            model.head.requires_grad_(False)
        return RewardObjective(model, adapter)

    def list_examples(self, split: Split, rows: Sequence[int]) -> list[Example]:
        sequences = (
            self.dataset.splits[split].get_conversation(2 * row + side) for row in rows for side in (0, 1)
        )
        return [build_scored_example(ids) for ids, _ in sequences]

    def compute_rewards(self, model: GPT, split: Split, rows: Sequence[int]) -> np.ndarray:
        return score_sequences(model, self.list_examples(split, rows))

    def generate_samples(self, model: GPT, step: int) -> Row:
        return {}
