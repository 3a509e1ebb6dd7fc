"""Reinforcement learning: each step samples completions, scores them, and trains on them by GRPO or PPO."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from minigpt.config import Config
from minigpt.config.factories import Factories
from minigpt.data.batches import IGNORE_INDEX, Batch
from minigpt.data.conversations.packing import Example, pack_groups, stack_token_values
from minigpt.device import get_dtype_name
from minigpt.evaluate.conversations import compute_token_values
from minigpt.model import GPT
from minigpt.model.score_head import attach_score_head
from minigpt.run_directory import Row, RunDirectory
from minigpt.sample import LanguageModel, SamplingParams
from minigpt.sample.engine import Engine
from minigpt.sample.sequence import SequenceState
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.monitoring.diagnose_policy import diagnose_policy
from minigpt.train.objectives import Objective
from minigpt.train.objectives.grpo import GrpoObjective, compute_group_advantages
from minigpt.train.objectives.ppo import PpoObjective, compute_gae
from minigpt.train.planning.conversations import count_validation_samples
from minigpt.train.tasks.conversation import ConversationTask
from minigpt.train.tasks.rewards import RewardFunction, compute_rewards, load_reward
from minigpt.train.tasks.task import Scores, Split


@dataclass
class Rollout:
    examples: list[Example]
    """Each completion after its prompt, with labels through its end token."""
    rewards: np.ndarray
    """(prompts, completions of each)"""
    log_probs: np.ndarray
    """(examples, positions): as sampled, and zero where there is no label."""
    has_label: np.ndarray
    truncated_count: int


class PolicyTask(ConversationTask):
    evaluates_train_split = False

    def __init__(
        self,
        settings: Config,
        directory: RunDirectory,
        fingerprint: str,
        context: DistributedContext,
        factories: Factories,
        reward: str | RewardFunction | None,
    ) -> None:
        self.reward_function = load_reward(settings.finetune.reward, reward, str(context.device))
        super().__init__(settings, directory, fingerprint, context, factories)
        self.settings = self.config.settings.finetune
        self.beta, self.update_count = float(self.settings.beta), int(self.settings.update_epochs)
        self._engine: Engine | None = None

    @abstractmethod
    def build_extras(self, model: GPT, rollout: Rollout) -> dict[str, np.ndarray]:
        """`advantages`, and whatever else the objective reads, each (examples, positions)."""

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        """It depends on the current weights too, which a checkpoint restores."""
        model, train = self.get_current_model(), self.config.train
        rows = self.select_rows(step)
        seeds = [[self.config.seed, step + 1, index] for index in range(len(rows))][rank::world_size]
        rollout = self._sample_rollout(
            model, "train", rows[rank::world_size], seeds, self.settings.group_size
        )
        with self.context.autocast():
            extras = {"old_log_probs": rollout.log_probs} | self.build_extras(model, rollout)
        # Without a KL term, a completion whose advantage is zero has no gradient, and is left out.
        kept = np.flatnonzero(extras["advantages"].any(1) | bool(self.beta) | ("returns" in extras))
        groups = [[rollout.examples[index]] for index in kept]
        limits = self.row_tokens, train.micro_batch_size * self.settings.group_size
        row_count = self.context.all_reduce_max(
            len(pack_groups(groups, *limits, min_rows=1).micro_batch_ends)
        )
        extras = {name: values[kept].astype(np.float32) for name, values in extras.items()}
        metrics = self._summarize_rollout(rollout) | {
            "tied_fraction": np.mean(np.ptp(rollout.rewards, axis=1) == 0)
        }
        if "reference_log_probs" in extras:
            metrics["kl"] = (rollout.log_probs - extras["reference_log_probs"]).sum(1).mean()
        extras["token_count"] = np.array([rollout.has_label.sum()])
        return replace(pack_groups(groups, *limits, min_rows=row_count), extras=extras, metrics=metrics)

    def evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        """Every evaluation samples with the same random numbers. The `loss` is minus the mean reward."""
        all_rows = self.dataset.select_rows(split, max_tokens)
        rows, sample_count = self.get_own_share(all_rows), count_validation_samples(len(all_rows))
        totals = dict.fromkeys(("reward", "reply_length", "truncated_fraction", "entropy", "kl"), 0.0)
        if rows:
            rollout = self._sample_rollout(
                model, split, rows, [[self.config.seed, 0, row] for row in rows], sample_count
            )
            log_ratios = rollout.log_probs - compute_token_values(self.reference, rollout.examples)
            means = self._summarize_rollout(rollout) | {"kl": log_ratios.sum(1).mean()}
            totals = {name: float(means[name]) * len(rows) for name in totals}
        scores = self.compute_means(totals, len(rows))
        return {"loss": -scores["reward"]} | scores

    def diagnose_run(self, model: GPT, rows: Sequence[Row]) -> dict[str, str]:
        return diagnose_policy(rows, self.settings.group_size)

    def _sample_rollout(
        self, model: GPT, split: Split, rows: Sequence[int], seeds: list[list[int]], group_size: int
    ) -> Rollout:
        if self._engine is None:  # packing fp16 weights at every step would cost more than it saves
            precision = get_dtype_name(self.context.dtype).replace("fp16", "fp32")
            precision = "fp32" if self.config.factories.model_factory else precision
            self._engine = LanguageModel(model, self.tokenizer, precision=precision).create_engine()
        self._engine.update_weights(model)
        groups = []
        for row, seed in zip(rows, seeds, strict=True):
            ids = self.dataset.splits[split].get_conversation(row)[0].tolist()
            max_tokens = min(int(self.settings.max_new_tokens), model.config.block_size - len(ids))
            params = SamplingParams(temperature=1, max_tokens=max_tokens)
            rngs = np.random.default_rng(seed).spawn(group_size)
            groups.append([SequenceState("", ids, params, rng, alternative_count=0) for rng in rngs])
        sequences = [sequence for group in groups for sequence in group]
        for _ in self._engine.generate_tokens(sequences):
            pass
        rewards = []
        for row, group in zip(rows, groups, strict=True):
            location, columns = self.dataset.metadata.reward_rows[split][row]
            texts, id_lists = [each.sample.text for each in group], [each.sample.ids for each in group]
            rewards.append(compute_rewards(self.reward_function, columns, texts, id_lists, location))
        examples = list(map(_build_example, sequences))
        log_probs = stack_token_values(
            examples, [[entry.log_prob for entry in each.log_probs] for each in sequences]
        )
        has_label = stack_token_values(examples, [[1] * len(each.log_probs) for each in sequences]) > 0
        truncated_count = sum(each.sample.finish == "length" for each in sequences)
        return Rollout(examples, np.array(rewards), log_probs, has_label, truncated_count)

    def _summarize_rollout(self, rollout: Rollout) -> dict[str, float]:
        return {
            "reward": rollout.rewards.mean(),
            "reply_length": rollout.has_label.sum(1).mean(),
            "truncated_fraction": rollout.truncated_count / len(rollout.examples),
            "entropy": -rollout.log_probs[rollout.has_label].mean(),  # estimated from the sampled tokens
        }


def _build_example(sequence: SequenceState) -> Example:
    targets = [entry.id for entry in sequence.log_probs]
    labels = [IGNORE_INDEX] * (sequence.prompt_length - 1) + targets
    return Example(np.array(sequence.ids[: len(labels)]), np.array(labels))


class GrpoTask(PolicyTask):
    def build_objective(self, *, is_resuming: bool) -> Objective:
        model, adapter = self.load_start_model()
        self.create_reference(model)
        return GrpoObjective(model, adapter, self.beta, self.update_count)

    def build_extras(self, model: GPT, rollout: Rollout) -> dict[str, np.ndarray]:
        extras = {"advantages": compute_group_advantages(rollout.rewards).reshape(-1, 1) * rollout.has_label}
        if self.beta:
            extras["reference_log_probs"] = compute_token_values(self.reference, rollout.examples)
        return extras


class PpoTask(PolicyTask):
    def build_objective(self, *, is_resuming: bool) -> Objective:
        model, adapter = self.load_start_model()
        self.create_reference(model)
        attach_score_head(model)
        return PpoObjective(model, adapter, self.beta, self.update_count)

    def build_extras(self, model: GPT, rollout: Rollout) -> dict[str, np.ndarray]:
        """Scores are standardized over the step, so beta and the value head do not depend on their scale."""
        reference = compute_token_values(self.reference, rollout.examples)
        values, has_label = compute_token_values(model, rollout.examples, scores=True), rollout.has_label
        rewards = -self.beta * (rollout.log_probs - reference)
        ends = [len(example.labels) - 1 for example in rollout.examples]
        rewards[np.arange(len(ends)), ends] += self._standardize_values(rollout.rewards.ravel())
        advantages = compute_gae(rewards, values) * has_label
        extras = {"reference_log_probs": reference, "old_values": values, "returns": advantages + values}
        mean = self.compute_means({"mean": advantages.sum()}, has_label.sum())["mean"]
        return extras | {"advantages": (advantages - mean) * has_label}

    def _standardize_values(self, values: np.ndarray) -> np.ndarray:
        centered = values - self.compute_means({"mean": values.sum()}, len(values))["mean"]
        return centered / (
            self.compute_means({"variance": centered @ centered}, len(values))["variance"] ** 0.5 + 1e-4
        )
