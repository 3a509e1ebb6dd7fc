"""Timing a model on this machine, and converting `train.minutes` to a number of steps."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from minigpt.config import Config, GPTConfig, ResolvedConfig, ResolvedTrainConfig
from minigpt.config.limits import MAX_STEPS
from minigpt.console import log_info
from minigpt.data.batches import Batch, build_next_token_batch
from minigpt.evaluate.text import get_eval_batch_tokens
from minigpt.model.lora import LoRAAdapter
from minigpt.model.ops import compute_log_probs
from minigpt.run_directory import Row
from minigpt.train.custom.model import initialize_run_model
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.objectives import LanguageModelingObjective
from minigpt.train.objectives.negative_sampling import NegativeSampler
from minigpt.train.planning.cost import count_flops_per_token
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer


@dataclass(frozen=True)
class Timings:
    """For all ranks together."""

    step_seconds: float
    eval_token_seconds: float
    compile_seconds: float

    def estimate_run_seconds(self, config: ResolvedTrainConfig, val_tokens: int) -> float:
        eval_count = -(-config.max_steps // config.eval_interval)
        eval_tokens = sum(get_eval_token_counts(config.eval_tokens, val_tokens)) * eval_count + val_tokens
        return (
            self.compile_seconds
            + config.max_steps * self.step_seconds
            + eval_tokens * self.eval_token_seconds
        )


@dataclass(frozen=True)
class TimeBudget:
    """The seconds available for steps and periodic evaluations, and the plan for spending them."""

    seconds: float
    step_count: int
    recalibration_step: int | None
    decay_fraction: float
    max_step_count: int = MAX_STEPS

    def recalibrate_step_count(
        self, state: TrainState, rows: Sequence[Row], context: DistributedContext
    ) -> int:
        """The length that fits at the measured speed, such that the decay phase has not yet begun."""
        elapsed = state.elapsed_seconds
        first_step_seconds = next(row["seconds"] for row in rows if row["step"] == 1)
        step_seconds = (elapsed - state.initial_eval_seconds - first_step_seconds) / (state.step - 1)
        shortest = math.ceil(state.step / (1 - self.decay_fraction))
        fitting = state.step + round((self.seconds - elapsed) / step_seconds)
        step_count = context.run_on_rank_zero(lambda: max(min(fitting, self.max_step_count), shortest))
        if step_count < self.max_step_count:
            log_info(f"At the speed so far, the time allows {step_count:,} steps.")
        return step_count


def plan_time_budget(
    minutes: float,
    config: ResolvedTrainConfig,
    timings: Timings,
    val_tokens: int,
    max_step_count: int = MAX_STEPS,
) -> TimeBudget:
    """Steps get what compilation and the final evaluation leave of `minutes`, and at least half."""
    periodic_tokens = sum(get_eval_token_counts(config.eval_tokens, val_tokens))
    fixed_seconds = timings.compile_seconds + (val_tokens + periodic_tokens / 2) * timings.eval_token_seconds
    if fixed_seconds > 30 * minutes:
        log_info(
            f"Compilation and the final evaluation alone take about {fixed_seconds:.0f} s, so this run will "
            "exceed its budget. Give it more --minutes, or lower data.val_fraction."
        )
    seconds = max(60 * minutes - fixed_seconds, 30 * minutes)
    eval_seconds_per_step = periodic_tokens * timings.eval_token_seconds / config.eval_interval
    step_count = min(max(1, round(seconds / (timings.step_seconds + eval_seconds_per_step))), max_step_count)
    return TimeBudget(
        seconds, step_count, get_recalibration_step(config, step_count), config.decay_fraction, max_step_count
    )


def get_recalibration_step(config: ResolvedTrainConfig, total_steps: int, min_step: int = 10) -> int | None:
    """The step at which the run's length can change without affecting any earlier learning rate.

    In the stable phase of a wsd schedule, no step depends on the length. Recalibrating at 70% of that phase
    leaves room to shorten the run by 30%.
    """
    step = int(0.7 * (1 - config.decay_fraction) * total_steps)
    return step if config.schedule == "wsd" and step >= max(config.warmup_steps, min_step) else None


def get_eval_token_counts(eval_tokens: int, val_tokens: int) -> tuple[int, int]:
    """The tokens that a periodic evaluation takes from the validation and the training split."""
    token_count = min(eval_tokens, val_tokens)
    return token_count, token_count // 2


def choose_eval_tokens(config: Config, model_config: GPTConfig) -> int:
    """Enough to rank checkpoints, for about 3% of the time. A forward pass is a third of a step."""
    train = config.train
    interval_tokens = train.eval_interval * train.batch_size * model_config.block_size
    cost_ratio = count_flops_per_token(model_config, train.shortlist) / count_flops_per_token(model_config)
    return min(max(int(0.06 * interval_tokens * cost_ratio), 4096), 2**22)


def measure_step_seconds(config: ResolvedConfig, context: DistributedContext, duration: float) -> float:
    """The time of a step, from about `duration` seconds of measurement."""
    return _time_steps(_build_timing_trainer(config, context), duration)[1]


def measure_timings(config: ResolvedConfig, context: DistributedContext, duration: float) -> Timings:
    trainer = _build_timing_trainer(config, context)
    first_step_seconds, step_seconds = _time_steps(trainer, duration)
    model = trainer.get_eval_model().eval()
    row_count = max(1, get_eval_batch_tokens(context.device) // config.model.block_size)
    ids = torch.tensor(_generate_batch(row_count, config.model).input_ids, device=context.device)

    def evaluate_batch() -> None:
        with torch.no_grad(), context.autocast():
            compute_log_probs(
                model.compute_hidden_states(ids).flatten(0, 1), model.head.weight, ids.flatten()
            )

    evaluate_batch()  # the first call compiles kernels
    token_seconds = _measure_median(evaluate_batch, context, duration / 5) / ids.numel() / context.world_size
    return Timings(step_seconds, token_seconds, first_step_seconds if config.train.compile else 0.0)


def _build_timing_trainer(config: ResolvedConfig, context: DistributedContext) -> Trainer:
    zipf_counts = 1e6 / np.arange(1, config.model.vocab_size + 1)
    sampler = (
        NegativeSampler(zipf_counts, size, reuses_orders=config.train.sparse_updates)
        if (size := config.train.shortlist)
        else None
    )
    model, _ = initialize_run_model(config)
    adapter = LoRAAdapter(model, config.lora_rank, context.dtype) if config.lora_rank else None
    objective = LanguageModelingObjective(model, sampler, adapter)
    return Trainer(objective, config.train, context, 0, config.factories.optimizer_factory)


def _generate_batch(row_count: int, config: GPTConfig) -> Batch[np.ndarray]:
    windows = np.random.default_rng(0).integers(config.vocab_size, size=(row_count, config.block_size + 1))
    return build_next_token_batch(windows)


def _time_steps(trainer: Trainer, duration: float) -> tuple[float, float]:
    """The seconds of the first pass, which compiles, and of a later step. A long step is extrapolated."""
    rank_rows = trainer.config.batch_size // trainer.context.world_size
    micro_rows = min(rank_rows, trainer.config.micro_batch_size)

    def time_rows(row_count: int, duration: float) -> float:
        batch = _generate_batch(row_count, trainer.objective.model.config)
        return _measure_median(
            lambda: trainer.run_train_step(batch, TrainState(1000)), trainer.context, duration
        )

    first_seconds = time_rows(micro_rows, 0)
    if rank_rows <= 4 * micro_rows:
        return first_seconds, time_rows(rank_rows, duration)
    one_pass, three_passes = time_rows(micro_rows, duration / 4), time_rows(3 * micro_rows, 3 * duration / 4)
    pass_seconds = min(max((three_passes - one_pass) / 2, three_passes / 6), three_passes / 3)
    return first_seconds, three_passes + (rank_rows / micro_rows - 3) * pass_seconds


def _measure_median(function: Callable[[], object], context: DistributedContext, duration: float) -> float:
    """The median seconds of `function`, repeated for `duration`. Every rank calls it equally often."""
    call_count = 4 if duration and context.device.type != "cpu" else 1  # on a GPU, steps overlap
    samples: list[float] = []
    while not samples or sum(samples) < duration:
        start_time = time.perf_counter()
        for _ in range(call_count):
            function()
        context.wait_for_device()
        samples.append(context.all_reduce_mean(time.perf_counter() - start_time))
    return statistics.median(samples) / call_count
