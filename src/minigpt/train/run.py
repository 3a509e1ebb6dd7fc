"""A training run from end to end: resolve the config, start or resume, run the loop, and build the result."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from minigpt.config import Config, ResolvedConfig
from minigpt.config.factories import Factories
from minigpt.config.finetune import RL_METHODS
from minigpt.device import get_device_name
from minigpt.errors import UserError
from minigpt.model.ops.cpu.spinning import adapt_openmp_spinning
from minigpt.model.store import WEIGHTS, load_model
from minigpt.model.verify import require_linear_head
from minigpt.results import Check, FinetuneResult, TrainResult
from minigpt.run_directory import Row, RunDirectory, RunMetadata
from minigpt.train.checkpoint import Checkpointer, find_latest_checkpoint
from minigpt.train.custom.model import count_run_parameters
from minigpt.train.distributed.context import init_distributed
from minigpt.train.evaluator import Evaluator, create_task_runners
from minigpt.train.loop import run_training_loop
from minigpt.train.monitoring.checks import run_overfit_check
from minigpt.train.monitoring.metrics import open_metrics_logger
from minigpt.train.monitoring.throughput import compute_mean_throughput
from minigpt.train.monitoring.trackers import require_trackers
from minigpt.train.planning.announce import announce_run
from minigpt.train.planning.cost import count_flops_per_token, find_gpu
from minigpt.train.planning.machine import explain_memory_errors
from minigpt.train.state import TrainState
from minigpt.train.tasks import RewardFunction, Task, TextTask, create_task
from minigpt.train.trainer import Trainer


def run_training(
    settings: Config,
    directory: RunDirectory,
    previous: RunMetadata | None,
    data_fingerprint: str,
    factories: Factories,
    *,
    yes: bool,
    reward: str | RewardFunction | None = None,
) -> TrainResult:
    """Train on the prepared data. Given `previous`, resume from the latest checkpoint."""
    with _open_task(settings, directory, data_fingerprint, factories, reward) as task:
        config, context = task.config, task.context
        if previous and factories.model_factory and (directory.model / WEIGHTS).exists():
            # Loading refuses a factory whose code has changed since this model was saved.
            load_model(directory.model, allows_reward_model=True, model_factory=factories.model_factory)
        latest = context.run_on_rank_zero(lambda: find_latest_checkpoint(directory)) if previous else None
        checkpoint_path, start_step = latest or (None, 0)
        task_runners = create_task_runners(task, yes=yes)
        require_trackers(config.train.trackers)
        announce_run(config, context, previous.config if previous else None, start_step, yes=yes)

        objective = task.build_objective(is_resuming=latest is not None)
        trainer = Trainer(objective, config.train, context, config.seed, factories.optimizer_factory)
        task.get_current_model = trainer.get_eval_model
        checkpointer = Checkpointer(
            directory, trainer, config.settings, data_fingerprint, task.base_checksum, factories.names
        )
        state = TrainState(config.train.max_steps, start_step, train_seconds=task.init_seconds)
        if checkpoint_path:
            checkpointer.load_checkpoint(checkpoint_path)
        else:  # every check has passed, so the new run is certain to start
            context.run_on_rank_zero(directory.discard_training)
        evaluator = Evaluator(trainer, task, task_runners, directory)
        checkpointer.save_metadata(state)
        if not checkpoint_path:
            checkpointer.save_checkpoint(state)
        context.run_on_rank_zero(lambda: task.write_model_files(directory.model))

        state.start_time = time.perf_counter() - task.init_seconds
        with open_metrics_logger(directory, config, state, context) as logger:
            budget = None if start_step else task.budget
            run_training_loop(state, task, trainer, evaluator, logger, checkpointer, budget)
        rows = logger.rows or [
            {"step": state.step, "tokens": state.step * config.tokens_per_step, "seconds": 0.0}
        ]
        return _build_result(task, directory, state, rows, evaluator.finalize_best_model(rows))


def run_checks(
    settings: Config, directory: RunDirectory, data_fingerprint: str, factories: Factories
) -> list[Check]:
    """All the checks, on the model and data that training would start with."""
    with _open_task(settings, directory, data_fingerprint, factories) as task:
        assert isinstance(task, TextTask)
        model = task.build_model(is_resuming=False)
        checks = task.run_checks(model, is_resuming=False)
        if checks[0].passed:
            train, windows = task.config.train, task.windows.batch(0, 1)
            checks.append(run_overfit_check(model, train, windows, task.context, factories.optimizer_factory))
        return checks


def resolve_run_config(
    settings: Config,
    directory: RunDirectory,
    data_fingerprint: str,
    factories: Factories,
    reward: str | RewardFunction | None,
) -> ResolvedConfig:
    """The config that training would start with. Writes nothing."""
    with _open_task(settings, directory, data_fingerprint, factories, reward) as task:
        return task.config


@contextmanager
def _open_task(
    settings: Config,
    directory: RunDirectory,
    data_fingerprint: str,
    factories: Factories,
    reward: str | RewardFunction | None = None,
) -> Iterator[Task]:
    with (
        torch.random.fork_rng(devices=[]),
        init_distributed(settings.train) as context,
        explain_memory_errors(),
        adapt_openmp_spinning(),
    ):
        rank_zero_fingerprint = context.run_on_rank_zero(lambda: data_fingerprint)
        if any(context.all_reduce_sum([rank_zero_fingerprint != data_fingerprint])):
            raise UserError("The ranks prepared different data. Run minigpt prepare first, then train.")
        task = create_task(settings, directory, data_fingerprint, context, factories, reward)
        require_linear_head(task.config.model)
        yield task


def _build_result(
    task: Task, directory: RunDirectory, state: TrainState, rows: list[Row], best_facts: Row
) -> TrainResult:
    config, context, last_row = task.config, task.context, rows[-1]
    throughput = compute_mean_throughput(rows) or (
        last_row["seconds"] and last_row["tokens"] / last_row["seconds"]
    )
    has_known_flops = context.dtype != torch.float32 and isinstance(task, TextTask) and not config.lora_rank
    has_known_flops &= not config.factories.model_factory
    gpu = find_gpu(get_device_name(context.device)) if has_known_flops else None
    tflops = (
        throughput * count_flops_per_token(config.model, config.train.shortlist) / context.world_size / 1e12
    )
    result = TrainResult(
        folder=directory.path,
        steps=state.total_steps,
        parameters=count_run_parameters(config),
        initial_loss=next((row["loss"] for row in rows if "loss" in row), None),
        best_step=best_facts["step"],
        val_loss=best_facts["val_loss"],
        val_bits_per_byte=best_facts["val_bits_per_byte"],
        train_seconds=last_row["seconds"],
        seconds=state.elapsed_seconds,
        tokens_per_second=throughput,
        utilisation=tflops / gpu.tflops if gpu else None,
        diagnosis=last_row.get("diagnosis", {}),
    )
    if (method := config.settings.finetune.method) == "auto":
        return result
    initial_loss, is_rl = rows[0].get("initial_val_loss"), method in RL_METHODS
    return FinetuneResult(
        **vars(result),
        method=method,
        lora_rank=config.lora_rank,
        examples_per_second=last_row["seconds"]
        and last_row["step"] * config.train.batch_size / last_row["seconds"],
        initial_val_loss=initial_loss,
        val_accuracy=best_facts.get("val_accuracy"),
        initial_val_reward=-initial_loss if is_rl and initial_loss is not None else None,
        val_reward=best_facts.get("val_reward"),
        kl=best_facts.get("val_kl"),
    )
