"""Warnings for settings that the user gave and that other settings make ineffective."""

from collections.abc import Iterator

from minigpt.config.data import DataConfig
from minigpt.config.finetune import RL_METHODS
from minigpt.config.schema import Config
from minigpt.console import log_info

_CONVERSATION_KEYS = {
    *("sources", "exclude", "dir", "format", "encoding", "dedup", "split_seed"),
    *("val_fraction", "val_files", "test_fraction", "test_files"),
}

# Whether the rule applies, the keys that it makes ineffective, and the reason.
Rule = tuple[object, tuple[str, ...], str]


def warn_unused_data_settings(config: Config) -> None:
    _warn_unused(config, _get_data_rules(config))


def warn_unused_training_settings(config: Config, vocab_size: int, world_size: int) -> None:
    """`config` must be resolved: `auto` and `train.init_from` choose values that these rules read."""
    _warn_unused(config, _get_training_rules(config, vocab_size, world_size))


def _warn_unused(config: Config, rules: Iterator[Rule]) -> None:
    values = config.to_flat_dict()
    remaining = {key for key in config.user_keys if values.get(key) not in (None, "auto")}
    for applies, keys, reason in rules:
        for key in keys:
            if applies and key in remaining:
                remaining.remove(key)
                log_info(f"{key}={values[key]} has no effect: {reason}.")


def _get_data_rules(config: Config) -> Iterator[Rule]:
    data, kind = config.data, config.tokenizer.kind
    bpe_keys = ("tokenizer.vocab_size", "tokenizer.pattern")
    yield config.train.init_from, bpe_keys, "train.init_from supplies the tokenizer"
    yield kind not in ("bpe", "hf"), bpe_keys, f"it needs tokenizer.kind bpe or hf, not {kind}"
    split_keys = ("data.val_fraction", *(() if data.test_fraction else ("data.split", "data.split_seed")))
    yield data.val_files, split_keys, "data.val_files is the validation split"
    yield data.test_files, ("data.test_fraction",), "data.test_files is the test split"
    yield data.split == "contiguous", ("data.split_seed",), "data.split=contiguous holds out the end"
    row_keys = ("data.text_field", "data.template", "data.group_by")
    yield data.format == "text", row_keys, "data.format=text has no fields"
    yield data.template, ("data.text_field",), "data.template selects the fields"
    yield data.format not in ("auto", "text"), ("data.separator",), f"data.format={data.format} has rows"
    yield data.format in ("parquet", "arrow"), ("data.encoding",), "Parquet and Arrow strings are UTF-8"


def _get_training_rules(config: Config, vocab_size: int, world_size: int) -> Iterator[Rule]:
    model, train = config.model, config.train
    fields = model.resolve_fields()
    yield model.bias and not fields["bias"], ("model.bias",), f"model.arch={model.arch} has no biases"
    llama3_keys = ("model.rope_original_context", "model.rope_low_freq_factor", "model.rope_high_freq_factor")
    rope_keys = ("model.rope_theta", "model.rope_scaling", "model.rope_factor", *llama3_keys)
    yield fields["position_encoding"] != "rope", rope_keys, "it needs model.position_encoding=rope"
    yield fields["rope_scaling"] == "none", ("model.rope_factor",), "it needs model.rope_scaling"
    yield fields["rope_scaling"] != "llama3", llama3_keys, "it needs model.rope_scaling=llama3"
    yield not train.init_from, ("finetune.method", "finetune.lora_rank"), "it needs train.init_from"
    has_conversations = config.finetune.has_conversations
    yield not has_conversations, ("finetune.max_length",), "it applies only to conversations"
    rl_keys = ("finetune.group_size", "finetune.max_new_tokens", "finetune.update_epochs")
    yield config.finetune.method not in RL_METHODS, rl_keys, "it needs finetune.method=grpo or ppo"
    yield config.finetune.method not in ("dpo", *RL_METHODS), ("finetune.beta",), "it needs dpo, grpo or ppo"
    text_keys = tuple(f"data.{name}" for name in DataConfig.model_fields if name not in _CONVERSATION_KEYS)
    yield has_conversations, text_keys, "it does not apply to conversations"
    yield train.schedule != "wsd", ("train.decay_fraction",), "it needs train.schedule=wsd"
    decay_keys = ("train.schedule", "train.decay_fraction")
    yield train.min_lr == train.lr, decay_keys, "train.min_lr equals train.lr, so the rate does not decay"
    yield (
        train.warmup_steps >= (train.max_steps or 0),
        (*decay_keys, "train.min_lr"),
        f"the run ends within train.warmup_steps={train.warmup_steps}",
    )
    yield (
        not train.can_prime(tie_weights=model.tie_weights),
        ("train.prime_tokens",),
        "it needs train.optimizer=muon, model.tie_weights=false and no train.init_from",
    )
    yield (
        not train.can_update_sparsely(vocab_size, tie_weights=model.tie_weights),
        ("train.sparse_updates",),
        "it needs train.optimizer=muon, model.tie_weights=false and train.shortlist",
    )
    yield not train.get_shortlist(vocab_size), ("train.shortlist",), f"the vocabulary has {vocab_size:,} ids"
    yield train.average_steps == 1, ("train.average_steps",), "an EMA over one step equals the weights"
    yield not (train.tasks or train.hellaswag), ("train.task_limit",), "it needs train.tasks"
    yield world_size == 1, ("train.parallel",), "there is one rank; --devices starts more"
    rank_batch_size = train.batch_size // world_size
    yield (
        int(train.micro_batch_size) > rank_batch_size,
        ("train.micro_batch_size",),
        f"train.batch_size gives each rank only {rank_batch_size} sequences",
    )
