"""What the user is told before the first step: the chosen settings, the changes, and the cost."""

import textwrap
from dataclasses import replace

from minigpt.config import Config, ResolvedConfig
from minigpt.config.changes import EXTEND_KEYS, find_changes, format_changes
from minigpt.config.model import ADJUSTABLE
from minigpt.config.schema import SECTIONS, nest_sections
from minigpt.console import confirm_cost, format_duration, log_info
from minigpt.device import get_device_name
from minigpt.errors import UserError
from minigpt.train.custom.model import count_run_parameters
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning.budget import measure_step_seconds
from minigpt.train.planning.cost import count_flops_per_token

_CONFIRM_ABOVE_SECONDS = 2 * 3600
_EXTEND_HINT = "To continue, give --extend with more --minutes or a higher train.max_steps."


def announce_run(
    config: ResolvedConfig,
    context: DistributedContext,
    previous: Config | None,
    start_step: int,
    *,
    yes: bool,
) -> None:
    """Raises UserError if the run cannot resume as configured, or if the user declines a long one."""
    settings, total_steps = config.settings, config.train.max_steps
    if previous:
        _announce_resumption(config, previous, start_step)
    elif settings.auto or config.train.init_from:
        _log_derived_settings(settings)
    if settings.train.minutes is not None and "train.max_steps" not in settings.derived:
        log_info("Both train.max_steps and train.minutes are set. train.max_steps decides the length.")
    if names := config.factories.names:
        log_info(f"Your code: {', '.join(f'{keyword}={name}' for keyword, name in names.items())}.")
    log_info(
        f"{count_run_parameters(config):,} parameters; {total_steps:,} steps of "
        f"{config.tokens_per_step:,} tokens; "
        f"{settings.train.precision} on {context.world_size} x {get_device_name(context.device)}."
    )
    is_longer = not previous or total_steps > (previous.train.max_steps or 0)
    if settings.train.minutes is None and is_longer and not yes and not settings.finetune.has_conversations:
        confirm_long_run(config, context, total_steps - start_step)


def _announce_resumption(config: ResolvedConfig, previous: Config, start_step: int) -> None:
    total_steps = config.train.max_steps
    if total_steps < start_step:
        raise UserError(f"train.max_steps={total_steps} is below the checkpoint's step {start_step}.")
    changes, is_finished = find_changes(config.settings, previous), start_step == total_steps
    if is_finished and changes.keys() & EXTEND_KEYS:
        raise UserError(f"No steps are left for these settings:{format_changes(changes)}\n{_EXTEND_HINT}")
    if changes:
        log_info(f"Changed for this run:{format_changes(changes)}")
    log_info(f"This run is finished. {_EXTEND_HINT}" if is_finished else f"Resuming at step {start_step}.")


def _log_derived_settings(settings: Config) -> None:
    log_info("Chosen by minigpt (-s SECTION.KEY=VALUE overrides any):")
    for section in SECTIONS:
        values = nest_sections(settings.derived).get(section, {})
        if section == "model" and settings.train.init_from:  # the other fields are the starting model's
            values = {key: value for key, value in values.items() if key in ADJUSTABLE}
        if chosen := [f"{key}={value}" for key, value in values.items() if value is not None]:
            log_info(textwrap.fill(f"  {section:<11}{' '.join(chosen)}", 100, subsequent_indent=" " * 13))


def confirm_long_run(config: ResolvedConfig, context: DistributedContext, step_count: int) -> None:
    train = config.train
    flops = step_count * config.tokens_per_step * count_flops_per_token(config.model, train.shortlist)
    # Most runs would be short even at 25 GFLOP/s and 10 ms a step, and need no measurement.
    if flops / 25e9 + step_count * 0.01 < _CONFIRM_ABOVE_SECONDS:
        return
    if train.compile:  # time an eager step, which needs up to three times the memory
        train = replace(train, compile=False, micro_batch_size=max(1, train.micro_batch_size // 3))
    seconds = step_count * measure_step_seconds(replace(config, train=train), context, duration=1)
    if seconds > _CONFIRM_ABOVE_SECONDS:
        message = f"Training will take about {format_duration(seconds)} here."
        context.run_on_rank_zero(lambda: confirm_cost(message, yes=False))
