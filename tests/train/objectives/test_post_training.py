"""Each objective beside TRL or a naive version, on the same weights and batch."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch

import minigpt
from minigpt.data.conversations.packing import Example, pack_groups, stack_token_values
from minigpt.evaluate.conversations import compute_token_values
from minigpt.evaluate.reward_model import build_scored_example
from minigpt.model.hf import llama
from minigpt.model.score_head import SCORE_WEIGHT, attach_score_head, compute_scores
from minigpt.model.store import load_model
from minigpt.train.objectives.dpo import DpoObjective
from minigpt.train.objectives.grpo import GrpoObjective, compute_group_advantages
from minigpt.train.objectives.ppo import PpoObjective, compute_gae
from minigpt.train.objectives.reward import RewardObjective
from tests.chat_models import build_messages, save_chat_model

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")

OPTIONS = {"use_cpu": True, "bf16": False, "activation_checkpointing": False, "report_to": []}
PAIRS = [
    [build_messages(f"The {'name ' * n}is", reply) for reply in ("a value " * n + "set", "not")]
    for n in range(3)
]
ROWS = [{"prompt": chosen[:1], "chosen": chosen[1:], "rejected": rejected[1:]} for chosen, rejected in PAIRS]
PROMPT, COMPLETIONS = [5, 6, 7], [[8, 9, 10, 11], [8, 12], [13], [14, 15, 16]]
ROLLOUT = [Example(np.array(PROMPT + ids[:-1]), np.array([-100, -100, *ids])) for ids in COMPLETIONS]


@pytest.fixture
def stored(tmp_path):
    minigpt.export_model(save_chat_model(tmp_path / "base", "bos"), to="hf", out=tmp_path / "hf")
    return load_model(tmp_path / "base")


def compute_mean_loss(objective, groups, **extras):
    """In several micro-batches. The gradients are accumulated."""
    extras = {name: np.asarray(values, np.float32) for name, values in extras.items()}
    batch, total = replace(pack_groups(groups, 512, 2, min_rows=4), extras=extras), 0
    for micro_batch in batch.map_arrays(torch.from_numpy).split_micro_batches(1):
        loss = objective(micro_batch)[0] / objective.count_targets(batch)
        loss.backward()
        total += loss.item()
    return total


def assert_same_result(loss, model, expected_loss, expected_model):
    expected_loss.backward()
    assert loss == pytest.approx(expected_loss.item(), abs=1e-4)
    gradients = {name: weight.grad for name, weight in model.named_parameters() if name != SCORE_WEIGHT}
    expected = {
        name: weight.grad for name, weight in expected_model.named_parameters() if name != "score.weight"
    }
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
    torch.testing.assert_close(llama.export_weights(gradients, model.config), expected, atol=1e-4, rtol=1e-3)


def test_dpo_matches_trl(tmp_path, stored):
    config = trl.DPOConfig(tmp_path / "trl", **OPTIONS)
    trainer = trl.DPOTrainer(
        str(tmp_path / "hf"), args=config, train_dataset=datasets.Dataset.from_list(ROWS)
    )
    reference = copy.deepcopy(stored.model)
    stored.model.final_norm.weight.data *= 1.2
    trainer.model.model.norm.weight.data *= 1.2
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    examples = []
    for messages in (messages for pair in PAIRS for messages in pair):
        ids, is_target = map(np.array, stored.tokenizer.encode_chat_for_training(messages))
        examples.append(Example(ids[:-1], np.where(is_target, ids, -100)[1:]))
    groups, sums = (
        list(zip(examples[::2], examples[1::2], strict=True)),
        compute_token_values(reference, examples).sum(1),
    )
    loss = compute_mean_loss(DpoObjective(stored.model, None, 0.1), groups, reference_log_probs=sums)
    assert_same_result(loss, stored.model, expected, trainer.model)


def test_the_reward_loss_matches_trl(tmp_path, stored):
    config = trl.RewardConfig(tmp_path / "trl", **OPTIONS)
    trainer = trl.RewardTrainer(str(tmp_path / "hf"), config, train_dataset=datasets.Dataset.from_list(ROWS))
    trainer.model.config.pad_token_id = trainer.data_collator.pad_token_id = 0
    expected = trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))
    attach_score_head(stored.model, trainer.model.score.weight.data[0] * stored.model.config.n_embd**0.25)
    groups = [
        [build_scored_example(np.array(stored.tokenizer.encode_chat_for_training(each)[0])) for each in pair]
        for pair in PAIRS
    ]
    assert_same_result(
        compute_mean_loss(RewardObjective(stored.model), groups), stored.model, expected, trainer.model
    )


@pytest.mark.parametrize("beta", [0, 0.1])
def test_grpo_matches_trl(tmp_path, stored, beta):
    config = trl.GRPOConfig(
        tmp_path / "trl", beta=beta, num_generations=4, per_device_train_batch_size=4, **OPTIONS
    )
    dataset = datasets.Dataset.from_list(ROWS)
    trainer = trl.GRPOTrainer(str(tmp_path / "hf"), lambda **_: [], config, train_dataset=dataset)
    rewards, rng = torch.tensor([1.0, 0.0, 0.5, 0.0]), np.random.default_rng(0)
    has_label = stack_token_values(ROLLOUT, [[1] * len(ids) for ids in COMPLETIONS])
    old, reference = (
        compute_token_values(stored.model, ROLLOUT) + rng.normal(0, 0.3, has_label.shape) for _ in range(2)
    )
    inputs = {
        "prompt_ids": torch.tensor([PROMPT] * 4),
        "prompt_mask": torch.ones(4, 3, dtype=torch.long),
        "completion_ids": torch.tensor([(ids + [0] * 4)[:4] for ids in COMPLETIONS]),
        "completion_mask": torch.tensor(has_label[:, 2:]).long(),
        "advantages": (rewards - rewards.mean()) / (rewards.std() + 1e-4),
        "old_per_token_logps": torch.tensor(old[:, 2:]).float(),
        "ref_per_token_logps": torch.tensor(reference[:, 2:]).float(),
        "num_items_in_batch": torch.tensor(10),
    }
    trainer.current_gradient_accumulation_steps = 1
    expected = trainer.compute_loss(trainer.model.train(), inputs)
    advantages = compute_group_advantages(rewards.numpy()[None]).reshape(-1, 1) * has_label
    extras = {
        "advantages": advantages,
        "old_log_probs": old,
        "reference_log_probs": reference,
        "token_count": [10],
    }
    loss = compute_mean_loss(
        GrpoObjective(stored.model, None, beta, 1), [[each] for each in ROLLOUT], **extras
    )
    assert_same_result(loss, stored.model, expected, trainer.model)


def test_a_tied_group_has_zero_advantage():
    assert compute_group_advantages(np.array([[0.1] * 3, [0, 0, 0]])).tolist() == [[0] * 3] * 2


def test_gae_is_the_discounted_sum_of_temporal_differences():
    rewards, values = np.random.default_rng(0).normal(size=(2, 1, 6))
    errors = [rewards[0, t] + (values[0, t + 1] if t < 5 else 0) - values[0, t] for t in range(6)]
    expected = [sum(0.95**lag * error for lag, error in enumerate(errors[t:])) for t in range(6)]
    padded = (np.pad(array, ((0, 0), (2, 3))) for array in (rewards, values))
    assert compute_gae(*padded)[0, 2:8] == pytest.approx(expected)


def test_the_ppo_loss_matches_a_loop_over_tokens(stored):
    model, rng = stored.model, np.random.default_rng(0)
    attach_score_head(model, torch.linspace(-0.2, 0.2, model.config.n_embd))
    advantages, old_values, returns, noise = rng.normal(0, 0.5, (4, 4, 6))
    old, expected = compute_token_values(model, ROLLOUT) + noise, 0
    for index, (ids, labels) in enumerate(ROLLOUT):
        states = model.compute_hidden_states(torch.tensor(ids)[None])[0]
        for position in np.flatnonzero(labels >= 0):
            at, value = (index, position), compute_scores(model, states[position])
            ratio = (model.head(states[position]).log_softmax(0)[labels[position]] - old[at]).exp()
            clipped_value = old_values[at] + (value - old_values[at]).clamp(-0.2, 0.2)
            expected -= min(ratio * advantages[at], ratio.clamp(0.8, 1.2) * advantages[at]) / 10
            expected += 0.1 * max((value - returns[at]) ** 2, (clipped_value - returns[at]) ** 2) / 2 / 10
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    extras = {"advantages": advantages, "old_log_probs": old, "old_values": old_values, "returns": returns}
    loss = compute_mean_loss(
        PpoObjective(model, None, 0.05, 1), [[each] for each in ROLLOUT], token_count=[10], **extras
    )
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    torch.testing.assert_close(
        [weight.grad for weight in model.parameters()], list(gradients), atol=1e-4, rtol=1e-3
    )
