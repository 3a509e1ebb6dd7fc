"""Resolving the config of the methods that train on conversations, from the model, data and machine."""

import math
import time
from dataclasses import replace

import numpy as np

from minigpt.config import Config, ResolvedConfig
from minigpt.config.finetune import PREFERENCE_METHODS, RL_METHODS
from minigpt.config.resolved import build_model_config, finalize_config
from minigpt.config.unused import warn_unused_training_settings
from minigpt.console import log_info
from minigpt.data.conversations.dataset import ConversationDataset
from minigpt.data.conversations.packing import Example, pack_groups
from minigpt.device import get_total_memory
from minigpt.errors import UserError
from minigpt.evaluate.conversations import get_packed_row_tokens
from minigpt.model.lora import LoRAAdapter
from minigpt.model.store import build_empty_model
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.objectives import LanguageModelingObjective
from minigpt.train.planning.budget import TimeBudget, Timings, get_recalibration_step, plan_time_budget
from minigpt.train.planning.cost import count_parameters, estimate_training_bytes
from minigpt.train.planning.init_from import SMALL_MODEL_PARAMETERS, WARMUP_STEPS, can_grow_context
from minigpt.train.planning.machine import choose_machine_settings
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer

# Beyond these epochs the validation loss rises, so further minutes are left unused. A small model that was
# pretrained for minutes has more to learn from the same rows.
MAX_EPOCHS, SMALL_MODEL_MAX_EPOCHS = {"sft": 2, "dpo": 1, "reward": 1}, 12
MIN_STEPS = 60  # a few dozen rows get more epochs, up to SMALL_MODEL_MAX_EPOCHS
MAX_RL_STEPS, SMALL_MODEL_MAX_RL_STEPS = 200, 2000
_EVALUATION_COUNT = 4
_MAX_DEFAULT_BATCH_SIZE = 8
_MIN_VALIDATION_SAMPLES = 32
_DEFAULT_BETAS = {"dpo": 0.1, "ppo": 0.05, "grpo": 0.0}


def count_validation_samples(prompt_count: int) -> int:
    """The completions of each held-out prompt in an evaluation."""
    return -(-_MIN_VALIDATION_SAMPLES // prompt_count)


def _count_sampled_tokens(dataset: ConversationDataset, new_tokens: int) -> int:
    """In one evaluation, at most."""
    prompt_count = dataset.count_rows("val")
    return prompt_count * count_validation_samples(prompt_count) * new_tokens


def resolve_conversation_config(
    config: Config, context: DistributedContext, dataset: ConversationDataset
) -> tuple[ResolvedConfig, TimeBudget | None]:
    """Also returns the time budget, if the step count was derived from `train.minutes` by this call."""
    method, val, vocab_size = config.finetune.method, dataset.splits["val"], dataset.tokenizer.vocab_size
    _require_supported(config)
    is_small = sum(count_parameters(build_model_config(config, vocab_size)).values()) < SMALL_MODEL_PARAMETERS
    config = _choose_batch_settings(_choose_method_settings(config, context), context, dataset, is_small)
    new_tokens = int(config.finetune.max_new_tokens) if method in RL_METHODS else 0
    max_length = max(split.max_length for split in dataset.splits.values()) + (method != "sft") + new_tokens
    if max_length > config.model.block_size and can_grow_context(config):
        config = config.override_values({"model.block_size": 2 ** math.ceil(math.log2(max_length))})
    config = choose_machine_settings(config, build_model_config(config, vocab_size), context)
    config = _fit_to_memory(
        config, context, vocab_size, max_length * (2 if method in PREFERENCE_METHODS else 1)
    )
    epoch_steps = dataset.count_rows("train") / config.train.batch_size
    tokens_per_step = len(dataset.splits["train"].ids) / epoch_steps
    tokens_per_step = round(
        tokens_per_step + config.train.batch_size * config.finetune.group_size * new_tokens
    )

    def finalize_length(step_count: int) -> ResolvedConfig:
        sized = config.fill_unset({"train.max_steps": step_count})
        interval = min(max(5, math.ceil((sized.train.max_steps or 0) / _EVALUATION_COUNT)), 500)
        checkpoint_interval = interval
        if new_tokens:  # an evaluation samples too, and should take at most a fifth of the time
            interval = max(
                interval, 2 * (len(val.ids) + _count_sampled_tokens(dataset, new_tokens)) // tokens_per_step
            )
        eval_tokens = max(4096 if method == "dpo" else 2048, int(0.15 * interval * tokens_per_step))
        choices = {
            "train.warmup_steps": min(
                WARMUP_STEPS, (sized.train.max_steps or 0) // (20 if new_tokens else 6)
            ),
            "train.eval_interval": interval,
            "train.checkpoint_interval": checkpoint_interval,
            "train.eval_tokens": len(val.ids) if len(val.ids) <= 2 * eval_tokens else eval_tokens,
        }
        return replace(
            finalize_config(sized.fill_unset(choices), vocab_size), tokens_per_step=tokens_per_step
        )

    if config.train.epochs:
        step_count = math.ceil(config.train.epochs * epoch_steps)
    elif method in RL_METHODS:
        step_count = SMALL_MODEL_MAX_RL_STEPS if is_small else MAX_RL_STEPS
    else:
        epochs = SMALL_MODEL_MAX_EPOCHS if is_small else max(MAX_EPOCHS[method], MIN_STEPS / epoch_steps)
        step_count = math.ceil(min(epochs, SMALL_MODEL_MAX_EPOCHS) * epoch_steps)
    budget = None
    if (minutes := config.train.minutes) and config.is_unset("train.max_steps") and not config.train.epochs:
        timings = _measure_timings(finalize_length(step_count), context, dataset)
        affordable = finalize_length(min(step_count, math.ceil(60 * minutes / timings.step_seconds))).train
        # The whole validation split is scored before training and after it, unless every evaluation has it.
        val_tokens = len(val.ids) * (2 if affordable.eval_tokens < len(val.ids) else 1)
        budget = plan_time_budget(minutes, affordable, timings, val_tokens, step_count)
        # Recalibration counts the real time of the first evaluation, so only the last is left to reserve.
        step_count, last_seconds = budget.step_count, len(val.ids) * timings.eval_token_seconds
        budget = replace(budget, seconds=max(budget.seconds, 60 * minutes - last_seconds))
        # These steps are long and uneven, so even a few of them are a better estimate than the timings.
        step = get_recalibration_step(finalize_length(step_count).train, step_count, min_step=3)
        budget = replace(budget, recalibration_step=step)
    resolved = finalize_length(step_count)
    log_info(f"The run covers {resolved.train.max_steps / epoch_steps:.3g} epochs; train.epochs sets that.")
    warn_unused_training_settings(resolved.settings, vocab_size, context.world_size)
    return resolved, budget


def _require_supported(config: Config) -> None:
    method, train = config.finetune.method, config.train
    unsupported: dict[str, object] = {
        "train.compile": train.compile is True,
        "train.shortlist": train.shortlist,
    }
    if method not in ("sft", "reward"):  # they compare log-probabilities, which dropout would randomize
        unsupported |= {
            "model.dropout": config.model.dropout,
            "model.embedding_dropout": config.model.embedding_dropout,
        }
    if method in RL_METHODS:
        unsupported["train.average_steps"] = train.average_steps
    if keys := [key for key, value in unsupported.items() if value]:
        raise UserError(f"{method} does not support {', '.join(keys)}. Leave that unset.")
    if method == "grpo" and config.finetune.group_size < 2:
        raise UserError("grpo compares the completions of a prompt. Set finetune.group_size to 2 or more.")
    if method == "dpo" and config.finetune.beta == 0:
        raise UserError("dpo has no gradient with finetune.beta=0. Use a positive value, such as 0.1.")


def _choose_method_settings(config: Config, context: DistributedContext) -> Config:
    method = config.finetune.method
    choices: dict[str, object] = {"train.schedule": "wsd", "train.weight_decay": 0.0, "train.compile": False}
    choices["train.decay_fraction"] = 0.3 if method in RL_METHODS else 0.6
    if method in _DEFAULT_BETAS:
        choices["finetune.beta"] = _DEFAULT_BETAS[method]
    if method in RL_METHODS:
        choices["finetune.max_new_tokens"] = 32 if context.device.type == "cpu" else 256
        choices["finetune.update_epochs"] = 2 if method == "ppo" else 1
    return config.fill_unset(choices)


def _choose_batch_settings(
    config: Config, context: DistributedContext, dataset: ConversationDataset, is_small: bool
) -> Config:
    """On a CPU one packed row is efficient already, and more steps learn more in equal time."""
    rank_size, method = _MAX_DEFAULT_BATCH_SIZE, config.finetune.method
    if context.device.type == "cpu" and method in RL_METHODS:
        rank_size = max(1, (_MAX_DEFAULT_BATCH_SIZE if is_small else 2) // context.world_size)
    elif context.device.type == "cpu":
        train = dataset.splits["train"]
        fitting_count = get_packed_row_tokens(context.device) * len(train) // len(train.ids)
        rank_size = max(1, min(fitting_count, _MAX_DEFAULT_BATCH_SIZE // context.world_size))
    config = config.fill_unset(
        {
            "train.batch_size": rank_size * context.world_size,
            "finetune.max_length": dataset.metadata.max_length,
        }
    )
    return config.fill_unset({"train.micro_batch_size": -(-config.train.batch_size // context.world_size)})


def _fit_to_memory(config: Config, context: DistributedContext, vocab_size: int, max_length: int) -> Config:
    """Turn activation checkpointing on if memory needs it. If that is not enough, say what would fit."""
    total_bytes, row_tokens = get_total_memory(context.device), get_packed_row_tokens(context.device)

    def estimate_bytes(is_checkpointed: bool, lora_rank: int, length: int) -> int:
        model = build_model_config(config, vocab_size).model_copy(
            update={"block_size": max(length, row_tokens)}
        )
        train = config.train.model_copy(
            update={"micro_batch_size": 1, "activation_checkpointing": is_checkpointed}
        )
        on_cpu, item_size = context.device.type == "cpu", context.dtype.itemsize
        has_reference_copy = not lora_rank and config.finetune.method in _DEFAULT_BETAS
        return has_reference_copy * 4 * sum(count_parameters(model).values()) + estimate_training_bytes(
            model, train, context.world_size, on_cpu=on_cpu, item_size=item_size, lora_rank=lora_rank
        )

    rank = config.finetune.get_lora_rank()
    needs_checkpointing = estimate_bytes(False, rank, max_length) > 0.7 * total_bytes
    config = config.fill_unset({"train.activation_checkpointing": needs_checkpointing})
    if (
        required_bytes := estimate_bytes(config.train.activation_checkpointing, rank, max_length)
    ) <= total_bytes:
        return config
    alternatives = {
        "-s train.activation_checkpointing=true": (rank, max_length),
        "--lora-rank 16": (rank or 16, max_length),
        **{
            f"--lora-rank 16 -s finetune.max_length={length}": (16, length)
            for length in (1024, 512)
            if length < max_length
        },
    }
    fitting = [
        flags for flags, options in alternatives.items() if estimate_bytes(True, *options) <= total_bytes
    ]
    remedy = f"It would fit with {fitting[0]}." if fitting else "Even LoRA does not fit: use a smaller model."
    raise UserError(
        f"This fine-tune needs about {required_bytes / 1e9:,.1f} GB of memory, and each rank can use "
        f"{total_bytes / 1e9:.1f} GB. {remedy}"
    )


def _measure_timings(
    config: ResolvedConfig, context: DistributedContext, dataset: ConversationDataset
) -> Timings:
    """Time real batches on a model of constant weights, which is quicker to create than to load."""
    model = build_empty_model(config.model)
    for weight in model.parameters():
        weight.data.fill_(2**-10)
    adapter = (
        LoRAAdapter(model, config.lora_rank, context.dtype, dataset.metadata.new_token_ids)
        if config.lora_rank
        else None
    )
    trainer = Trainer(LanguageModelingObjective(model, adapter=adapter), config.train, context, config.seed)
    # Examples of about the mean length stand for a whole step. The first step is a warmup.
    train, settings, row_tokens = (
        dataset.splits["train"],
        config.settings.finetune,
        get_packed_row_tokens(context.device),
    )
    by_typical_length = np.argsort(abs(np.diff(train.offsets) - len(train.ids) / len(train)), kind="stable")
    new_tokens = int(settings.max_new_tokens) if settings.method in RL_METHODS else 0
    completion = np.zeros(min(new_tokens, config.model.block_size - 1), int)
    examples = [
        Example(*(np.append(array, completion)[-config.model.block_size :] for array in train[index]))
        for index in by_typical_length[:64]
    ]
    rank_size = config.train.batch_size // context.world_size * (4 if new_tokens else 1)
    examples = examples[: max(1, min(rank_size, 2 * row_tokens // len(examples[0].input_ids)))]
    batch, seconds = pack_groups([[example] for example in examples], row_tokens, rank_size), list[float]()
    while len(seconds) < 3 or sum(seconds[1:]) < 0.3:
        start_time = time.perf_counter()
        trainer.run_train_step(batch, TrainState(1000))
        context.wait_for_device()
        seconds.append(context.all_reduce_mean(time.perf_counter() - start_time))
    token_seconds = (
        min(seconds[1:]) / sum(len(example.input_ids) for example in examples) / context.world_size
    )
    # In units of a training pass. A forward pass is about a half, and sampling a token about a whole one.
    step_cost, eval_cost = {"sft": (1, 0.5), "reward": (0.7, 0.3), "dpo": (1.2, 0.35)}.get(
        settings.method, (0, 0)
    )
    if new_tokens:
        step_cost = 1 + int(settings.update_epochs) + (settings.method == "ppo")
        eval_cost = 1 + _count_sampled_tokens(dataset, new_tokens) / len(dataset.splits["val"].ids)
    return Timings(
        step_cost * token_seconds * config.tokens_per_step, eval_cost * token_seconds, compile_seconds=0.0
    )
