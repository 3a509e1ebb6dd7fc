"""The settings that follow from the machine: device, precision, micro-batch and compilation."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from minigpt.config import Config, GPTConfig
from minigpt.console import log_info
from minigpt.device import get_dtype_name, get_total_memory
from minigpt.errors import UserError
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning.cost import (
    choose_micro_batch_size,
    count_flops_per_token,
    estimate_training_bytes,
)

# Compilation takes about 30 s. On a GPU, runs above these thresholds amortize it.
_MIN_COMPILE_MINUTES, _MIN_COMPILE_FLOPS = 2, 1e16
_MEMORY_HINT = (
    "Lower train.micro_batch_size or set train.activation_checkpointing=true; neither changes what is "
    "learned. If the model is too large by itself, use train.parallel=fsdp over several devices, or "
    "fine-tune it with --lora-rank 16."
)


def choose_machine_settings(config: Config, model_config: GPTConfig, context: DistributedContext) -> Config:
    if config.train.batch_size % context.world_size:
        raise UserError(
            f"train.batch_size ({config.train.batch_size}) must be divisible by the number of ranks "
            f"({context.world_size}), since they share each batch equally."
        )
    should_compile = config.is_unset("train.compile") and _should_compile(config, model_config, context)
    config = config.fill_unset(context.run_on_rank_zero(lambda: {"train.compile": should_compile}))
    choices = {
        "train.device": context.device.type,
        "train.precision": get_dtype_name(context.dtype),
        "train.micro_batch_size": choose_micro_batch_size(
            model_config,
            config.train,
            context.world_size,
            get_total_memory(context.device),
            on_cpu=context.device.type == "cpu",
            item_size=context.dtype.itemsize,
        ),
    }
    if config.train.compile is True and not _can_compile(context.device):
        raise UserError(
            "torch.compile does not work here; it needs a C++ compiler. Use -s train.compile=auto."
        )
    return config.fill_unset(context.run_on_rank_zero(lambda: choices))


def require_memory(config: Config, model_config: GPTConfig, context: DistributedContext) -> None:
    """Raise UserError if the run cannot fit. On a CPU, the OOM killer would end it without a message."""
    required_bytes = estimate_training_bytes(
        model_config,
        config.train,
        context.world_size,
        on_cpu=context.device.type == "cpu",
        item_size=context.dtype.itemsize,
        lora_rank=config.finetune.get_lora_rank(),
    )
    if required_bytes > 1.3 * (
        total_bytes := get_total_memory(context.device)
    ):  # the margin is for the estimate's error
        raise UserError(
            f"This run needs about {required_bytes / 1e9:,.1f} GB of memory, and each rank can use "
            f"{total_bytes / 1e9:.1f} GB. {_MEMORY_HINT}"
        )


@contextmanager
def explain_memory_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # Only CUDA's allocator has an exception of its own.
        messages = ("out of memory", "can't allocate memory", "not enough memory", "bad_alloc")
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(
            message in str(error) for message in messages
        ):
            raise UserError(f"Out of memory. Saved checkpoints are safe. {_MEMORY_HINT}") from error
        raise


def is_worth_compiling(config: Config, model_config: GPTConfig, gpu_count: int) -> bool:
    train = config.train
    if train.minutes is not None:
        return train.minutes >= _MIN_COMPILE_MINUTES
    token_count = (train.max_steps or 0) * train.batch_size * model_config.block_size / gpu_count
    return token_count * count_flops_per_token(model_config, train.shortlist) >= _MIN_COMPILE_FLOPS


def _should_compile(config: Config, model_config: GPTConfig, context: DistributedContext) -> bool:
    is_worthwhile = context.device.type == "cuda" and is_worth_compiling(
        config, model_config, context.world_size
    )
    if is_worthwhile and not _can_compile(context.device):
        log_info("torch.compile does not work here (it needs a C++ compiler), so training runs eagerly.")
        return False
    return is_worthwhile


@functools.cache
def _can_compile(device: torch.device) -> bool:
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device))
    except Exception:  # a missing compiler, header or Triton each fail in their own way
        return False
    return True
