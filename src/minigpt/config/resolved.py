"""The config that training runs with: every value is concrete, with no `auto` and no `None`."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from pydantic import ValidationError

from minigpt.config.factories import Factories
from minigpt.config.model import GPTConfig
from minigpt.config.schema import Config, validate_config


@dataclass(frozen=True)
class ResolvedTrainConfig:
    """The fields of `TrainConfig` that training reads. Zero or an empty string turns a feature off."""

    max_steps: int
    """The planned length. `TrainState.total_steps` is the current one."""
    batch_size: int
    micro_batch_size: int
    optimizer: Literal["adamw", "muon"]
    schedule: Literal["cosine", "wsd"]
    lr: float
    min_lr: float
    warmup_steps: int
    decay_fraction: float
    weight_decay: float
    grad_clip: float
    average_steps: int
    shortlist: int
    prime_tokens: int
    sparse_updates: bool
    compile: bool
    parallel: Literal["ddp", "fsdp"]
    activation_checkpointing: bool
    eval_interval: int
    eval_tokens: int
    tasks: list[str]
    task_limit: int
    hellaswag: str
    checkpoint_interval: int
    keep_checkpoints: int
    trackers: list[str]
    init_from: str


@dataclass(frozen=True)
class ResolvedConfig:
    seed: int
    model: GPTConfig
    train: ResolvedTrainConfig
    lora_rank: int
    tokens_per_step: int
    """For conversations, whose lengths vary, the mean."""
    settings: Config
    """The same in the form of config.yaml, with the data settings and the origin of each value."""
    factories: Factories = field(default_factory=Factories)


def build_model_config(config: Config, vocab_size: int) -> GPTConfig:
    try:
        return GPTConfig(**config.model.model_dump(), vocab_size=vocab_size)
    except ValidationError:
        validate_config(config.get_given_values(), is_complete=True)  # raises an error that names the keys
        raise


def finalize_config(config: Config, vocab_size: int) -> ResolvedConfig:
    """Validate a config whose step count and machine settings are chosen, and apply the other defaults."""
    train = validate_config(config.get_given_values(), is_complete=True).train
    default_min_lr = train.lr / 10 if train.schedule == "cosine" else 0.0
    values: dict[str, Any] = train.model_dump(include={each.name for each in fields(ResolvedTrainConfig)}) | {
        "min_lr": default_min_lr if train.min_lr is None else train.min_lr,
        "average_steps": train.average_steps or 0,
        "shortlist": train.get_shortlist(vocab_size) or 0,
        "prime_tokens": train.can_prime(tie_weights=config.model.tie_weights) * (train.prime_tokens or 0),
        "sparse_updates": train.sparse_updates
        and train.can_update_sparsely(vocab_size, tie_weights=config.model.tie_weights),
        "task_limit": train.task_limit or 0,
        "hellaswag": train.hellaswag or "",
        "init_from": train.init_from or "",
    }
    assert not {"max_steps", "micro_batch_size", "compile", "eval_tokens"} - train.model_fields_set
    return ResolvedConfig(
        seed=config.seed,
        model=build_model_config(config, vocab_size),
        train=ResolvedTrainConfig(**values),
        lora_rank=config.finetune.get_lora_rank(),
        tokens_per_step=train.batch_size * config.model.block_size,
        settings=config,
    )
