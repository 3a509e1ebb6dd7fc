"""`train.init_from`: fine-tuning a model, with its architecture and tokenizer and a lower learning rate."""

__lazy_modules__ = ["huggingface_hub"]

from pathlib import Path

import torch
from huggingface_hub import cached_assets_path

from minigpt import hub
from minigpt.config import Config, GPTConfig
from minigpt.config.model import ADJUSTABLE
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.model import GPT
from minigpt.model.custom import get_model_factory
from minigpt.model.store import (
    TOKENIZER,
    WEIGHTS,
    StoredModel,
    build_empty_model,
    load_custom_weights,
    locate_model,
    read_config,
    read_facts,
    read_tokenizer,
)
from minigpt.run_directory import RunDirectory
from minigpt.tokenizer import Tokenizer
from minigpt.train.planning.cost import count_parameters

_MAX_LR = 3e-4
_LR_TIMES_WIDTH = 0.08  # AdamW's best rate falls with the width; this is a sixth of GPT-2's from scratch
WARMUP_STEPS = 10  # the optimizer's moments start at zero, so its first updates are noisy
SMALL_MODEL_PARAMETERS = 30_000_000  # below this, training every weight is fast, and learns more than LoRA
_MAX_FULL_TEXT_PARAMETERS = 500_000_000  # a new text teaches more than low-rank updates can hold
_DEFAULT_LORA_RANK = 16
_LORA_LR_MULTIPLIER = 8
# In full, and with LoRA.
_METHOD_LR_MULTIPLIERS = {"dpo": (0.1, 0.25), "reward": (0.5, 0.5), "grpo": (0.2, 0.5), "ppo": (0.2, 0.5)}


def apply_source_config(config: Config, directory: RunDirectory) -> Config:
    """`config` with the architecture and tokenizer of `init_from`. Only context and dropout can differ."""
    name = str(config.train.init_from)
    if Path(locate_model(name)).resolve() == directory.model.resolve():
        raise UserError(
            "A run cannot start from its own model, which it would replace. Use another directory with -o."
        )
    model_config, given = read_config(name), config.get_given_values()
    if (
        model_config.position_encoding == "learned"
        and given.get("model.block_size", 0) > model_config.block_size
    ):
        raise UserError(
            f"model.block_size cannot be above {model_config.block_size}, the context of train.init_from."
        )
    inherited = {
        f"model.{key}": value for key, value in model_config if key not in ("vocab_size", *ADJUSTABLE)
    }
    inherited |= {"tokenizer.kind": "file", "tokenizer.path": _get_tokenizer_path(name)}
    if replaced := [key for key, value in inherited.items() if given.get(key) not in (None, value)]:
        log_info(f"train.init_from brings its own {', '.join(replaced)}.")
    config = config.unset_keys(inherited)
    optimizer = _read_source_optimizer(name)
    if not config.is_unset("finetune.method"):
        limit = SMALL_MODEL_PARAMETERS if config.finetune.has_conversations else _MAX_FULL_TEXT_PARAMETERS
        is_large = sum(count_parameters(model_config).values()) >= limit
        config = config.fill_unset({"finetune.lora_rank": _DEFAULT_LORA_RANK if is_large else 0})
    if lora_rank := config.finetune.get_lora_rank():
        optimizer = "adamw"
        if not config.is_unset("train.optimizer") and config.train.optimizer != optimizer:
            raise UserError("LoRA trains with AdamW. Leave train.optimizer unset, or use --lora-rank 0.")
    config = config.fill_unset(
        inherited | {"model.block_size": model_config.block_size, "train.optimizer": optimizer}
    )
    # Muon's learning rate transfers across widths, but only for weights at the scale of its initialization.
    both_muon = config.train.optimizer == optimizer == "muon"
    lr = _MAX_LR if both_muon else float(f"{min(_MAX_LR, _LR_TIMES_WIDTH / model_config.n_embd):.1g}")
    if lora_rank:
        lr = min(_LORA_LR_MULTIPLIER * lr, 1e-3)
    lr = float(f"{lr * _METHOD_LR_MULTIPLIERS.get(config.finetune.method, (1, 1))[bool(lora_rank)]:.2g}")
    lr = max(lr, config.train.min_lr or 0)
    if not config.finetune.has_conversations:  # its warmup depends on its length
        config = config.fill_unset({"train.warmup_steps": WARMUP_STEPS})
    return config.fill_unset({"train.lr": lr, "train.shortlist": None})


def _read_source_optimizer(name: str) -> str:
    """An imported checkpoint records none, and its weights need not be downloaded yet."""
    has_weights = Path(locate_model(name), WEIGHTS).is_file()
    return str(read_facts(name).get("optimizer", "adamw")) if has_weights else "adamw"


def _get_tokenizer_path(name: str) -> str:
    """A `tokenizer.path` for the source's tokenizer. A model id is kept, since it is portable."""
    if path := hub.find_cached_file(locate_model(name), TOKENIZER):
        return str(path) if Path(name).exists() else name
    # An older checkpoint, whose vocab.json and merges.txt the data stage cannot read.
    tokenizer = read_tokenizer(name)
    path = cached_assets_path("minigpt", "tokenizers", tokenizer.fingerprint) / TOKENIZER
    tokenizer.save(path)
    return str(path)


def load_source_weights(
    name: str, source: StoredModel, model_config: GPTConfig, tokenizer_fingerprint: str
) -> GPT:
    """The weights of the MODEL `name` under the run's config, which may have another context or more ids."""
    if source.tokenizer.fingerprint != tokenizer_fingerprint:
        raise UserError(f"The data was made with another tokenizer than that of {name}. Prepare it again.")
    weights = source.model.state_dict()
    if "position_embedding.weight" in weights:
        weights["position_embedding.weight"] = weights["position_embedding.weight"][: model_config.block_size]
    for key in ("token_embedding.weight", "head.weight"):
        weights[key] = _append_token_rows(weights[key], model_config.vocab_size)
    if factory := get_model_factory(source.model):
        return load_custom_weights(name, factory, model_config, weights)
    model = build_empty_model(model_config)
    model.load_state_dict(weights, assign=True)
    if model_config.tie_weights:
        model.head.weight = model.token_embedding.weight
    return model


def _append_token_rows(table: torch.Tensor, vocab_size: int) -> torch.Tensor:
    """New rows start near the mean row, which barely changes the model's predictions."""
    if len(table) >= vocab_size:
        return table
    noise = torch.randn(vocab_size - len(table), table.size(1), generator=torch.Generator().manual_seed(0))
    return torch.cat([table, table.mean(0) + 0.1 * table.std(0) * noise])


def can_grow_context(config: Config) -> bool:
    """RoPE has no table of positions, so a context that the user has not set can grow."""
    return config.model.position_encoding == "rope" and "model.block_size" in config.derived


def read_base_tokenizer(config: Config) -> tuple[Tokenizer, int]:
    """The tokenizer of `init_from`, and the length at which conversations are truncated."""
    name, context, max_length = (
        str(config.train.init_from),
        config.model.block_size,
        config.finetune.max_length,
    )
    can_grow = can_grow_context(config)
    if max_length == "auto":
        max_length = min(max(context, 512) if can_grow else context, 2048)
    elif max_length > context and not can_grow:
        raise UserError(
            f"finetune.max_length ({max_length:,}) cannot be above model.block_size ({context:,})."
        )
    return read_tokenizer(name), max_length
