"""Which of minigpt's choices for one group of a sweep hold for the others.

Every choice is pinned, except where a varied key changes its meaning. Each group then derives its own.
"""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from minigpt.config import Config
from minigpt.config.limits import MAX_COEFFICIENT
from minigpt.config.schema import Values

# These follow the memory and the device, and do not change what is learned. They are chosen on every start.
HARDWARE_KEYS = ("train.device", "train.micro_batch_size", "train.activation_checkpointing")

# Patterns of varied keys, and of the keys that are derived from them.
_DEPENDENT_KEYS = {
    ("model.n_embd",): ("model.n_head", "model.n_hidden"),
    ("model.arch", "model.mlp"): ("model.n_hidden", "model.n_kv_head"),
    ("tokenizer.*",): ("train.shortlist", "train.prime_tokens", "train.sparse_updates"),
    ("train.device",): ("train.precision", "train.compile"),
    ("optimizer_factory",): ("train.optimizer",),
    ("finetune.lora_rank",): ("train.lr", "train.optimizer"),
    ("finetune.method",): ("finetune.*", "train.lr", "train.optimizer", "train.decay_fraction"),
    ("finetune.max_length", "finetune.max_new_tokens"): ("model.block_size",),
    ("model.block_size",): ("finetune.max_length",),
    ("train.init_from",): (
        *("model.*", "tokenizer.*", "finetune.lora_rank", "finetune.max_length"),
        *("train.lr", "train.optimizer"),
    ),
}
# Not a setting. `auto` chooses this product, so it is what stays constant if train.lr is varied.
_DECAY_PER_STEP = "train.lr x train.weight_decay"
_LENGTH_KEYS = ("train.max_steps", "train.minutes", "train.epochs")
_STEP_SIZE_KEYS = ("train.batch_size", "model.block_size", "tokenizer.*", "finetune.method")
_EPOCH_SIZE_KEYS = ("data.*", "train.init_from")
_STEP_COUNT_KEYS = (
    *("train.max_steps", "train.warmup_steps", "train.average_steps"),
    *("train.eval_interval", "train.eval_tokens", "train.checkpoint_interval"),
)


def matches_any(keys: Iterable[str], patterns: Collection[str]) -> bool:
    return any(fnmatchcase(key, pattern) for key in keys for pattern in patterns)


def select_pins(config: Config, varied_keys: Collection[str], *, equal_time: bool) -> Values:
    """The derived values of the resolved `config` that the other groups share."""
    unpinned = [*varied_keys, *HARDWARE_KEYS]
    for patterns, dependent_keys in _DEPENDENT_KEYS.items():
        if matches_any(varied_keys, patterns):
            unpinned += dependent_keys
    if equal_time or _changes_step_count(config, varied_keys):
        unpinned += _STEP_COUNT_KEYS
    pins = {key: value for key, value in config.derived.items() if not matches_any([key], unpinned)}
    if "train.lr" in varied_keys and "train.weight_decay" in pins:
        pins[_DECAY_PER_STEP] = config.train.lr * pins.pop("train.weight_decay")
    return pins


def _changes_step_count(config: Config, varied_keys: Collection[str]) -> bool:
    """If the size of a step is varied, a length in minutes or epochs is held in that unit, not in steps."""
    if matches_any(varied_keys, _LENGTH_KEYS):
        return True
    is_timed = config.train.minutes and not config.train.epochs
    patterns = _STEP_SIZE_KEYS if is_timed else (*_STEP_SIZE_KEYS, *_EPOCH_SIZE_KEYS)
    return "train.max_steps" in config.derived and matches_any(varied_keys, patterns)


def get_initial_pins(varied_keys: Collection[str]) -> Values:
    """Either technique would be a confound if a varied key ruled it out in some groups only."""
    is_confound = matches_any(varied_keys, ("train.optimizer", "model.tie_weights", "*_factory"))
    disabled: Values = {"train.prime_tokens": None, "train.sparse_updates": False}
    return {key: value for key, value in disabled.items() if is_confound and key not in varied_keys}


def apply_pins(config: Config, pins: Values) -> Config:
    """Pins replace what `config` has derived so far, and never what the user has set."""
    pins = dict(pins)
    if _DECAY_PER_STEP in pins:
        weight_decay = min(pins.pop(_DECAY_PER_STEP) / config.train.lr, MAX_COEFFICIENT)
        pins["train.weight_decay"] = float(f"{weight_decay:.4g}")
    replaced = {key: value for key, value in pins.items() if key in config.derived}
    return config.override_values(replaced).fill_unset(pins)
