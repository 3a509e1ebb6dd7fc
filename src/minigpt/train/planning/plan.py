"""Cost estimates for a run, on the local machine or on named GPUs."""

import psutil

from minigpt.config import Config
from minigpt.config.limits import MAX_PLANNED_GPUS, MAX_STEPS, MAX_TOKENS, MIN_MFU
from minigpt.config.resolved import build_model_config
from minigpt.config.schema import CorpusSize
from minigpt.config.unused import warn_unused_training_settings
from minigpt.device import get_device_name
from minigpt.errors import UserError
from minigpt.results import Plan
from minigpt.train.distributed.context import init_distributed
from minigpt.train.planning.auto import TrainingResources, choose_recipe, fill_steps_from_epochs
from minigpt.train.planning.budget import measure_timings
from minigpt.train.planning.cost import (
    GPUS,
    choose_micro_batch_size,
    count_parameters,
    estimate_training_bytes,
    find_gpu,
)
from minigpt.train.planning.machine import explain_memory_errors, is_worth_compiling
from minigpt.train.planning.resolve import resolve_config

_UNKNOWN_TOKEN_COUNT = MAX_TOKENS  # a corpus of unknown size is assumed never to repeat


def plan_for_local_machine(config: Config, corpus: CorpusSize, vocab_size: int) -> Plan:
    """Time a few steps of the real model on this machine."""
    with init_distributed(config.train) as context, explain_memory_errors():
        on_cpu = context.device.type == "cpu"
        baseline_bytes = psutil.Process().memory_info().rss if on_cpu else 0
        resolved, _ = resolve_config(
            config,
            context,
            vocab_size,
            corpus.train_tokens or _UNKNOWN_TOKEN_COUNT,
            corpus.val_tokens or _UNKNOWN_TOKEN_COUNT,
        )
        timings = measure_timings(resolved, context, duration=3)
    config, model_config = resolved.settings, resolved.model
    seconds = timings.estimate_run_seconds(resolved.train, corpus.val_tokens or 0)
    memory_bytes = baseline_bytes + estimate_training_bytes(
        model_config, config.train, context.world_size, on_cpu=on_cpu, item_size=context.dtype.itemsize
    )
    if on_cpu:  # the RSS includes torch's loaded kernels, which exceed a small model's tensors
        memory_bytes = max(memory_bytes, psutil.Process().memory_info().rss)
    hardware = (
        f"{context.world_size} x {get_device_name(context.device)} in {config.train.precision}, measured"
    )
    return _build_plan(config, corpus, vocab_size, memory_bytes, seconds, hardware)


def plan_for_gpus(
    config: Config, corpus: CorpusSize, vocab_size: int, name: str, gpu_count: int, mfu: float
) -> Plan:
    """Time as FLOPs / (devices x peak x utilisation)."""
    gpu = find_gpu(name)
    if gpu is None:
        raise UserError(f"Unknown GPU '{name}'. Name one of: {', '.join(GPUS)}.")
    if not 1 <= gpu_count <= MAX_PLANNED_GPUS:
        raise UserError(f"--gpus must be from 1 to {MAX_PLANNED_GPUS:,}, not {gpu_count}.")
    if not MIN_MFU <= mfu <= 1:
        raise UserError(f"--mfu must be a fraction from {MIN_MFU} to 1, such as 0.4, not {mfu}.")
    flops_per_second = gpu_count * gpu.tflops * 1e12 * mfu

    def estimate_throughput(candidate: Config) -> float:
        return flops_per_second / (
            6 * sum(count_parameters(build_model_config(candidate, vocab_size)).values())
        )

    if config.auto:
        sizes = corpus.train_tokens or _UNKNOWN_TOKEN_COUNT, corpus.val_tokens or _UNKNOWN_TOKEN_COUNT
        config = choose_recipe(
            config, TrainingResources(vocab_size, *sizes, False, gpu_count, estimate_throughput)
        )
    config = fill_steps_from_epochs(config, corpus.train_tokens or _UNKNOWN_TOKEN_COUNT)
    model_config = build_model_config(config, vocab_size)
    config = config.fill_unset({"train.compile": is_worth_compiling(config, model_config, gpu_count)})
    train = config.train
    step_seconds = train.batch_size * model_config.block_size / estimate_throughput(config)
    micro_batch_size = choose_micro_batch_size(
        model_config, train, gpu_count, gpu.gigabytes * 1e9, on_cpu=False, item_size=2
    )
    config = config.fill_unset({"train.micro_batch_size": micro_batch_size})
    if train.minutes is not None:
        config = config.fill_unset(
            {"train.max_steps": min(max(1, round(60 * train.minutes / step_seconds)), MAX_STEPS)}
        )
    warn_unused_training_settings(config, vocab_size, gpu_count)
    memory_bytes = estimate_training_bytes(model_config, config.train, gpu_count, on_cpu=False, item_size=2)
    hardware = f"{gpu_count} x {name} at {mfu:.0%} of peak"
    return _build_plan(
        config, corpus, vocab_size, memory_bytes, (config.train.max_steps or 0) * step_seconds, hardware
    )


def _build_plan(
    config: Config, corpus: CorpusSize, vocab_size: int, memory_bytes: int, seconds: float, hardware: str
) -> Plan:
    components = count_parameters(build_model_config(config, vocab_size))
    parameters, tokens_per_step = sum(components.values()), config.train.batch_size * config.model.block_size
    step_count = config.train.max_steps or 0
    tokens = step_count * tokens_per_step
    return Plan(
        parameters=parameters,
        components=components,
        steps=step_count,
        tokens_per_step=tokens_per_step,
        tokens=tokens,
        epochs=corpus.train_tokens and tokens / corpus.train_tokens,
        tokens_per_parameter=tokens / parameters,
        flops=6.0 * parameters * tokens,
        memory_bytes=memory_bytes,
        seconds=seconds,
        hardware=hardware,
    )
