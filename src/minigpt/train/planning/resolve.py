"""Resolving a config: choose every unset value, the same on every rank."""

from dataclasses import replace

from minigpt.config import Config, ResolvedConfig
from minigpt.config.factories import Factories
from minigpt.config.resolved import build_model_config, finalize_config
from minigpt.config.unused import warn_unused_training_settings
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning.auto import TrainingResources, choose_recipe, fill_steps_from_epochs
from minigpt.train.planning.budget import (
    TimeBudget,
    choose_eval_tokens,
    measure_step_seconds,
    measure_timings,
    plan_time_budget,
)
from minigpt.train.planning.machine import choose_machine_settings, require_memory


def resolve_config(
    config: Config,
    context: DistributedContext,
    vocab_size: int,
    train_tokens: int,
    val_tokens: int,
    factories: Factories | None = None,
) -> tuple[ResolvedConfig, TimeBudget | None]:
    """Also returns the time budget, if the step count was derived from `train.minutes` by this call."""

    def fill_machine_settings(config: Config) -> Config:
        model_config = build_model_config(config, vocab_size)
        config = choose_machine_settings(config, model_config, context)
        require_memory(config, model_config, context)
        return config.fill_unset({"train.eval_tokens": choose_eval_tokens(config, model_config)})

    def finalize_with_factories(config: Config) -> ResolvedConfig:
        return replace(finalize_config(config, vocab_size), factories=factories or Factories())

    def finalize_for_timing(config: Config) -> ResolvedConfig:
        return finalize_with_factories(config.fill_unset({"train.max_steps": 1}))

    def measure_throughput(candidate: Config, *, is_compiled: bool = False) -> float:
        candidate = candidate.override_values({"train.compile": is_compiled})
        timed = finalize_for_timing(fill_machine_settings(candidate))
        duration = min(0.1 + (candidate.train.minutes or 0) / 10, 0.5)  # the first few steps are slow
        return timed.tokens_per_step / measure_step_seconds(timed, context, duration)

    def choose_recipe_at(speedup: float) -> Config:
        on_cpu = context.device.type == "cpu"
        resources = TrainingResources(
            vocab_size,
            train_tokens,
            val_tokens,
            on_cpu,
            context.world_size,
            lambda each: speedup * measure_throughput(each),
        )
        return choose_recipe(config, resources)

    if config.auto:
        chosen = choose_recipe_at(1.0)
        is_sized_by_time = config.is_unset("model.n_embd") and not (
            config.train.max_steps or config.train.epochs
        )
        # Compiling every candidate would take minutes, so the speedup of one stands for all.
        if is_sized_by_time and fill_machine_settings(chosen).train.compile:
            chosen = choose_recipe_at(
                measure_throughput(chosen, is_compiled=True) / measure_throughput(chosen)
            )
        config = chosen
    config, budget = fill_machine_settings(fill_steps_from_epochs(config, train_tokens)), None
    if (minutes := config.train.minutes) and config.is_unset("train.max_steps"):
        timed = finalize_for_timing(config)
        timings = measure_timings(timed, context, duration=min(max(1.5 * minutes, 0.3), 6))
        budget = plan_time_budget(minutes, timed.train, timings, val_tokens)
        config = config.fill_unset({"train.max_steps": budget.step_count})
    warn_unused_training_settings(config, vocab_size, context.world_size)
    return finalize_with_factories(config), budget
