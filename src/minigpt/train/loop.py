"""The training loop of every method: get a batch, step, log, evaluate, save."""

from minigpt.data.batches import BatchSource
from minigpt.errors import Interrupted, UserError
from minigpt.train.checkpoint import Checkpointer
from minigpt.train.evaluator import Evaluator
from minigpt.train.monitoring.diagnose import find_divergence, is_diverged
from minigpt.train.monitoring.metrics import MetricsLogger
from minigpt.train.planning.budget import TimeBudget
from minigpt.train.signals import catch_signals
from minigpt.train.state import TrainState
from minigpt.train.trainer import Trainer


def run_training_loop(
    state: TrainState,
    batches: BatchSource,
    trainer: Trainer,
    evaluator: Evaluator,
    logger: MetricsLogger,
    checkpointer: Checkpointer,
    budget: TimeBudget | None,
) -> None:
    """Train until `state.step` reaches `state.total_steps`, or until a signal arrives."""
    config, context, vocab_size = trainer.config, trainer.context, trainer.objective.model.config.vocab_size

    def is_stop_requested() -> bool:
        return context.all_reduce_sum([len(signals)])[0] > 0  # all ranks stop at the same step

    with catch_signals() as signals:
        if state.is_due(config.eval_interval) and logger.lacks_evaluation():
            with logger.pause_timer():
                logger.update_last_row(evaluator.evaluate_model(logger.rows))
            state.initial_eval_seconds = state.elapsed_seconds

        while state.step < state.total_steps:
            batch = batches.get_batch(state.step, context.rank, context.world_size)
            logger.record_step(trainer.run_train_step(batch, state))

            should_evaluate = state.is_due(config.eval_interval)
            should_save = state.is_due(config.checkpoint_interval)
            should_recalibrate = budget is not None and state.step == budget.recalibration_step
            if not (should_evaluate or should_save or should_recalibrate or logger.is_flush_due()):
                continue
            row = logger.flush_metrics()
            if reason := find_divergence(logger.rows, vocab_size, scaled=trainer.scaler.is_enabled()):
                logger.update_last_row({"diagnosis": {"diverged": reason}})
                raise UserError(f"{reason} The last good checkpoint is kept; --extend resumes from it.")

            should_stop = is_stop_requested()
            with logger.pause_timer():
                if should_evaluate and not should_stop:  # SIGKILL may follow soon: the resumed run evaluates
                    row |= evaluator.evaluate_model(logger.rows)
                    should_stop = is_stop_requested()
                logger.write_rows(sync=should_save or should_stop)
                is_last = state.step == state.total_steps
                if is_last or should_stop or (should_save and not is_diverged(row, vocab_size)):
                    checkpointer.save_checkpoint(state)
            if should_stop:
                message = f"Stopped and saved at step {state.step}. The same command resumes."
                raise Interrupted(message, max(signals, default=15))
            if budget and should_recalibrate:
                state.total_steps = budget.recalibrate_step_count(state, logger.rows, context)
                checkpointer.save_metadata(state)
