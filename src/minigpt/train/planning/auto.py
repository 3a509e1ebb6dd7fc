"""The preset `auto`: a recipe from the size of the corpus and the run's length, in minutes or in steps.

docs/auto.md gives these rules in words, with the sweeps behind their constants. Each rule sees what was
decided before it, by the user or by another rule. Nothing here needs torch.
"""

import importlib.metadata
import math
import os
import re
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace

from minigpt.config import Config
from minigpt.config.limits import MAX_COEFFICIENT, MAX_STEPS
from minigpt.config.resolved import build_model_config
from minigpt.config.schema import Values
from minigpt.errors import UserError
from minigpt.train.planning.cost import count_flops_per_token, count_parameters

BASE_RECIPE = {
    "data.sampling": "shifted",
    "model.arch": "modern",
    "train.optimizer": "muon",
    "train.schedule": "wsd",
    "train.lr": 1e-3,
    "train.decay_fraction": 0.75,
}
WIDTHS = (32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 512, 640, 768, 1024, 1280, 1536, 2048)
MAX_TOKENS_PER_PARAMETER = 18
MAX_TOKENS_PER_SAMPLED_PARAMETER = 30  # with a sampled softmax, most of the head is not counted
MIN_CONTEXT = 8
BYTES_PER_TOKEN = 4
MIN_TOKENS = 450_000  # with fewer, a run has too few steps to benefit from a wider model
MAX_PARAMETERS_PER_TOKEN = 250
REGULARIZATION_EPOCHS = 4  # up to this many, repeated text is nearly as useful as new text
SATURATION_EPOCHS = 14  # beyond this, a small model stops improving and a large one overfits
MAX_EPOCHS = 30
MAX_DECAY_PER_STEP = 0.04  # the limit on lr x weight_decay


@dataclass(frozen=True)
class TrainingResources:
    """The corpus and the hardware of a run."""

    vocab_size: int
    train_tokens: int
    val_tokens: int
    on_cpu: bool
    world_size: int
    measure_throughput: Callable[[Config], float]  # tokens/s of a candidate, over all ranks


def choose_vocab_size(config: Config, text_bytes: int) -> int:
    """Proportional to the square root of the bytes that the run can train on.

    The throughput is nominal, so that `prepare` measures nothing and always agrees with `train`.
    """
    min_size = 512
    if steps := config.train.max_steps:
        batch_tokens = _round_to_power_of_two(steps, 1024, 2**19)
        if not config.is_unset("train.batch_size"):
            batch_tokens = config.train.batch_size * config.model.block_size
        trainable_bytes: float = BYTES_PER_TOKEN * steps * batch_tokens
    elif config.train.epochs:
        trainable_bytes = config.train.epochs * text_bytes
    elif _expects_gpu(config.train.device):
        trainable_bytes = _get_minutes(config) * 3e9
    else:  # with a sampled softmax and sparse updates, more ids cost a step little
        trainable_bytes = _get_minutes(config) * 6e7
        min_size = max(min_size, _round_to_power_of_two(min(text_bytes, trainable_bytes) / 2000, 1, 32768))
    return _round_to_power_of_two(2.5 * math.sqrt(min(text_bytes, trainable_bytes)), min_size, 32768)


def _expects_gpu(device: str) -> bool:
    """Whether training will use CUDA, as far as that can be known without importing torch."""
    if device != "auto":
        return device.startswith("cuda")
    is_visible = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    return bool(is_visible and shutil.which("nvidia-smi")) and "+cpu" not in importlib.metadata.version(
        "torch"
    )


def choose_recipe(config: Config, resources: TrainingResources) -> Config:
    """Choose the unset settings. With a fixed train.max_steps, nothing is timed."""
    config = config.fill_unset(BASE_RECIPE)
    if not (steps := config.train.max_steps):
        return _search_widths(config, resources)
    # Model and batch size come from a reference run, so that devices and optimizers are comparable.
    reference = _search_widths(
        config.override_values({"train.optimizer": BASE_RECIPE["train.optimizer"]}),
        replace(resources, on_cpu=True, world_size=1),
    )
    choices = {key: value for key, value in reference.derived.items() if key.startswith("model.")}
    choices["train.batch_size"] = (
        max(1, reference.train.batch_size // resources.world_size) * resources.world_size
    )
    config = config.fill_unset(choices)
    config = config.fill_unset(_choose_model_shape(config, config.model.n_embd, resources))
    return _choose_hyperparameters(
        config, steps * config.train.batch_size * config.model.block_size, resources
    )


def _search_widths(config: Config, resources: TrainingResources) -> Config:
    """The smallest model that the run would not overtrain, in tokens per parameter or in epochs.

    The corpus limits the width: beyond MAX_PARAMETERS_PER_TOKEN, a larger model does not improve.
    """
    chosen, measured_work = None, 0.0  # in tokens x parameters
    for width in WIDTHS if config.is_unset("model.n_embd") else [config.model.n_embd]:
        sized_config = config.fill_unset(_choose_model_shape(config, width, resources))
        parameter_count = (
            count_flops_per_token(
                build_model_config(sized_config, resources.vocab_size), sized_config.train.shortlist
            )
            / 6
        )
        epochs = MAX_EPOCHS if _can_memorize(sized_config, resources) else SATURATION_EPOCHS
        max_ratio = (
            MAX_TOKENS_PER_SAMPLED_PARAMETER if sized_config.train.shortlist else MAX_TOKENS_PER_PARAMETER
        )
        max_useful_tokens = min(max_ratio * parameter_count, epochs * resources.train_tokens)
        is_widest = width == WIDTHS[-1] or parameter_count > MAX_PARAMETERS_PER_TOKEN * resources.train_tokens
        candidate = _choose_hyperparameters(sized_config, max_useful_tokens, resources)
        if candidate.derived == config.derived:  # nothing was left to choose, as when a run resumes
            return config
        if steps := config.train.max_steps:
            tokens: float = steps * candidate.train.batch_size * candidate.model.block_size
        elif config.train.epochs:
            tokens = config.train.epochs * resources.train_tokens
        # A wider model does more work a second, so one that even this bound overtrains need not be timed.
        elif (tokens := measured_work / parameter_count) <= max_useful_tokens or is_widest:
            tokens = 60 * _get_minutes(config) * resources.measure_throughput(candidate)
            measured_work = tokens * parameter_count
        if chosen is None or tokens >= MIN_TOKENS:
            chosen = _choose_hyperparameters(sized_config, tokens, resources)
        if tokens <= max_useful_tokens or is_widest:
            break
    return chosen or config


def _choose_model_shape(config: Config, width: int, resources: TrainingResources) -> Values:
    given_values = config.get_given_values()
    kv_head_count = given_values.get("model.n_kv_head") or 1
    fields = config.model.resolve_fields()
    head_size_multiple = (
        2 if fields["position_encoding"] == "rope" else 1
    )  # rotary embeddings need an even head size
    if "model.n_embd" not in given_values:
        width += -width % (head_size_multiple * (given_values.get("model.n_head") or kv_head_count))
    head_counts = [
        n for n in range(kv_head_count, width + 1, kv_head_count) if width % (head_size_multiple * n) == 0
    ]
    if not head_counts:
        suggestion = width + -width % (32 * kv_head_count)
        raise UserError(f"model.n_embd ({width}) is not divisible into heads. Try {suggestion}.")
    head_size, shortlist = min(64, width / 2), _round_to_power_of_two(8 * width, 512, 8192)
    max_block_size = _round_to_power_of_two(
        min(resources.train_tokens, resources.val_tokens) / 3, MIN_CONTEXT, 2048
    )
    return {
        "model.n_embd": width,
        "model.n_head": min(head_counts, key=lambda n: abs(width / n - head_size)),
        "model.n_kv_head": 1 if width < 256 and config.model.arch == "modern" else None,
        "model.n_layer": max(2, math.ceil(width / 64)),
        "model.n_hidden": 2 * width if width < 256 and fields["mlp"] == "swiglu" else None,
        "model.block_size": min(
            _round_to_power_of_two(max(1.25 * width, min(2 * width, 256)), 64, 2048), max_block_size
        ),
        "train.shortlist": shortlist if resources.on_cpu and resources.vocab_size > 2 * shortlist else None,
    }


def _choose_hyperparameters(config: Config, tokens: float, resources: TrainingResources) -> Config:
    """Batch size, regularization and intervals for a run of about `tokens` tokens."""
    # A longer run can use a larger batch, as long as an epoch still takes several steps.
    # tokens = steps x batch, so a batch of sqrt(tokens) has as many tokens as the run has steps.
    fixed_steps = config.train.max_steps
    # Up to 2,048 tokens, a step's fixed cost outweighs the benefit of more than 500 steps.
    batch_tokens = _round_to_power_of_two(
        fixed_steps or max(math.sqrt(tokens), min(tokens / 500, 2048)),
        1024 if resources.on_cpu else 8192,
        2**19,
    )
    batch_tokens = min(batch_tokens, _round_to_power_of_two(resources.train_tokens / 16, 256, 2**19))
    rank_batch_size = max(1, batch_tokens // config.model.block_size // resources.world_size)
    config = config.fill_unset({"train.batch_size": rank_batch_size * resources.world_size})

    tokens_per_step = config.train.batch_size * config.model.block_size
    steps = fixed_steps or min(max(1, tokens / tokens_per_step), MAX_STEPS)
    epochs = steps * tokens_per_step / resources.train_tokens
    config = _choose_embedding_settings(config, steps * tokens_per_step, resources)
    # The weight decay's timescale is the whole run, or about one epoch if there are several. Sparse updates
    # apply it mainly to the embedding and the head, which need more.
    timescale_count = 1.2 + 2 * epochs if config.train.sparse_updates else max(1, epochs)
    decay_per_step = min(timescale_count / steps, MAX_DECAY_PER_STEP) if not config.train.init_from else 0.0
    # Over many epochs the model overfits as the learning rate decays, so the lowest validation loss can
    # precede the last step. An EMA of the weights and more frequent evaluations capture that minimum.
    is_multi_epoch = epochs > REGULARIZATION_EPOCHS
    eval_interval = max(10, int(float(f"{steps / (15 if is_multi_epoch else 6):.1g}")))
    checkpoint_interval: float = eval_interval * (3 if is_multi_epoch else 1)
    if config.train.minutes:  # at least every ten minutes
        checkpoint_interval = min(checkpoint_interval, 10 * steps / config.train.minutes)
    config = config.fill_unset({"model.dropout": round(min(max(0.05 * math.log2(epochs / 3), 0), 0.25), 2)})
    return config.fill_unset(
        {
            "model.embedding_dropout": config.model.dropout,
            "train.weight_decay": float(f"{min(decay_per_step / config.train.lr, MAX_COEFFICIENT):.2g}"),
            "train.average_steps": math.ceil(steps * min(1 / 20, REGULARIZATION_EPOCHS / epochs))
            if is_multi_epoch
            else None,
            "train.warmup_steps": int(steps / 100),
            "train.eval_interval": eval_interval,
            "train.checkpoint_interval": max(10, int(checkpoint_interval)),
        }
    )


def _choose_embedding_settings(config: Config, tokens: float, resources: TrainingResources) -> Config:
    """Use bigram initialization, or weight tying if an untied embedding and head would overfit."""
    use_bigram_init = resources.on_cpu and config.train.can_prime(tie_weights=False)
    epochs = tokens / resources.train_tokens
    may_overfit = (
        epochs > SATURATION_EPOCHS and _can_memorize(config, resources)
        if use_bigram_init
        else epochs > REGULARIZATION_EPOCHS
    )
    is_embedding_large = resources.vocab_size * config.model.n_embd > resources.train_tokens / 4
    config = config.fill_unset({"model.tie_weights": may_overfit and is_embedding_large})
    bigram_tokens = min(int(8 * tokens), resources.train_tokens, 2**24)
    use_bigram_init = use_bigram_init and config.train.can_prime(tie_weights=config.model.tie_weights)
    is_sparse = config.train.can_update_sparsely(resources.vocab_size, tie_weights=config.model.tie_weights)
    return config.fill_unset(
        {
            "train.prime_tokens": bigram_tokens if use_bigram_init else None,
            "train.sparse_updates": resources.on_cpu and is_sparse and not config.train.init_from,
        }
    )


def _can_memorize(config: Config, resources: TrainingResources) -> bool:
    counts = count_parameters(build_model_config(config, resources.vocab_size))
    return sum(counts.values()) - counts["head"] > 2 * resources.train_tokens


def _get_minutes(config: Config) -> float:
    assert config.train.minutes is not None
    return config.train.minutes


def _round_to_power_of_two(value: float, low: int, high: int) -> int:
    return min(max(2 ** round(math.log2(max(value, 1))), low), high)


def fill_steps_from_epochs(config: Config, train_tokens: int) -> Config:
    if not config.train.epochs:
        return config
    step_count = config.train.epochs * train_tokens / (config.train.batch_size * config.model.block_size)
    return config.fill_unset({"train.max_steps": min(math.ceil(step_count), MAX_STEPS)})
