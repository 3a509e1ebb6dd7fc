"""Periodic evaluation during training, and saving the model with the lowest validation loss."""

import math
import os
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.evaluate.tasks import TaskOptions, TaskRunner, read_tasks
from minigpt.model import GPT
from minigpt.model.adapter_file import save_adapter
from minigpt.model.custom_facts import describe_custom_model
from minigpt.model.score_head import SCORE_WEIGHT, attach_score_head
from minigpt.model.store import WEIGHTS, load_model, read_facts, save_model
from minigpt.run_directory import Row, RunDirectory
from minigpt.schemas import EVALUATION_FACTS
from minigpt.source_names import get_source_name, redact_source_name
from minigpt.train.planning.budget import get_eval_token_counts
from minigpt.train.tasks.task import Scores, Split, Task
from minigpt.train.trainer import Trainer
from minigpt.urls import redact_urls


def create_task_runners(task: Task, *, yes: bool) -> list[TaskRunner]:
    """The benchmark tasks to score at every evaluation."""
    train, block_size = task.config.train, task.config.model.block_size
    eval_tasks = task.context.run_on_rank_zero(
        lambda: read_tasks(train.tasks, hellaswag=train.hellaswag, yes=yes)
    )
    options = TaskOptions(limit=train.task_limit or None)
    return [TaskRunner(each, task.tokenizer, block_size, options) for each in eval_tasks]


class Evaluator:
    """Every rank must call each method, and gets the same losses."""

    def __init__(
        self, trainer: Trainer, task: Task, runners: list[TaskRunner], directory: RunDirectory
    ) -> None:
        self.trainer, self.task, self.runners, self.directory = trainer, task, runners, directory
        self.config, self.context = task.config, task.context
        self.reported_findings: set[str] = set()
        # The saved model defines the best loss so far: it can be newer than the latest checkpoint.
        self.best_facts = self.context.run_on_rank_zero(self._read_best_facts)

    def evaluate_model(self, rows: Sequence[Row]) -> Row:
        """The metrics to add to the last of `rows`. Saves the model if it is the best so far."""
        model, row = self.trainer.get_eval_model().eval(), rows[-1]
        split_tokens = self.task.val_token_count
        val_tokens, train_tokens = get_eval_token_counts(self.config.train.eval_tokens, split_tokens)
        whole_split = val_tokens == split_tokens
        val = self._evaluate_split(model, "val", None if whole_split else val_tokens)
        train = self._evaluate_split(model, "train", train_tokens) if self.task.evaluates_train_split else {}
        metrics: Row = {"train_loss": train.get("loss"), **_name_validation_scores(val)}
        if not row["step"] and self.config.settings.finetune.method != "auto":
            metrics["initial_val_loss"] = (val if whole_split else self._evaluate_split(model, "val", None))[
                "loss"
            ]
        with self.context.autocast():
            source_losses = self.task.evaluate_sources(model, val_tokens)
        if source_losses and all(map(math.isfinite, source_losses.values())):
            metrics["val_loss_by_source"] = source_losses
        task_scores = self._score_tasks(model) if math.isfinite(val["loss"]) else {}
        metrics |= task_scores
        is_best = val["loss"] < self.best_facts.get("selection_loss", math.inf)
        if is_best:
            self._save_adapter(row["step"])
            self._save_best_model(model, self._build_facts(row, val, whole_split))
        scores = "".join(f", {name} {value:.3f}" for name, value in (source_losses | task_scores).items())
        log_info(f"step {row['step']:>6}: {_format_scores(train, val)}{scores}{' *' if is_best else ''}")
        if math.isfinite(val["loss"]) and self.context.is_rank_zero:
            metrics |= self.task.generate_samples(model, row["step"])
            metrics["diagnosis"] = self._report_diagnosis(model, [*rows[:-1], row | metrics])
        self.trainer.objective.train()
        return metrics

    def finalize_best_model(self, rows: Sequence[Row]) -> dict[str, Any]:
        """The facts of the best model, with its loss over the whole validation split."""
        # There is no best model if every loss was infinite, or if its directory has been moved.
        if not self.best_facts and not math.isfinite(self.evaluate_model(rows)["val_loss"]):
            raise UserError("Training diverged: no evaluation gave a finite loss. Lower train.lr.")
        if not self.best_facts["whole_split"]:
            stored = load_model(
                self.directory.model,
                allows_reward_model=True,
                model_factory=self.config.factories.model_factory,
            )
            if stored.score_weight is not None:
                attach_score_head(stored.model, stored.score_weight)
            val = self._evaluate_split(stored.model.to(self.context.device), "val", None)
            self._save_best_model(
                stored.model, self.best_facts | _name_validation_scores(val) | {"whole_split": True}
            )
        return self.best_facts

    def _evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        with self.context.autocast():
            return self.task.evaluate_split(model, split, max_tokens)

    def _score_tasks(self, model: GPT) -> Row:
        """NAME_acc for each task, and NAME_acc_norm for multiple choice."""
        context, scores = self.context, {}
        for runner in self.runners:
            with context.autocast():
                rows = runner.predict_rows(model, rank=context.rank, world_size=context.world_size)
            normalized = [row.correct_norm for row in rows if row.correct_norm is not None]
            correct_count, correct_norm_count, normalized_count = context.all_reduce_sum(
                [sum(row.correct for row in rows), sum(normalized), len(normalized)]
            )
            scores[f"{runner.task.name}_acc"] = correct_count / len(runner.rows)
            if normalized_count:
                scores[f"{runner.task.name}_acc_norm"] = correct_norm_count / normalized_count
        return scores

    def _save_adapter(self, step: int) -> None:
        if adapter := self.trainer.objective.adapter:
            weights = self.trainer.gather_eval_weights(trainable_only=True)
            self.context.run_on_rank_zero(
                lambda: save_adapter(self.directory.model, weights, adapter.token_ids, step)
            )

    def _read_best_facts(self) -> dict[str, Any]:
        path = self.directory.model / WEIGHTS
        if not path.exists():
            return {}
        facts = read_facts(self.directory.model)
        if missing := EVALUATION_FACTS - facts.keys():
            raise UserError(
                f"The facts in {path} lack {', '.join(sorted(missing))}. "
                f"Move {self.directory.model} elsewhere to resume from the checkpoints."
            )
        return facts | {"sources": [redact_source_name(name) for name in facts.get("sources", [])]}

    def _build_facts(self, row: Row, val: Scores, whole_split: bool) -> dict[str, Any]:
        try:
            data_dir = os.path.relpath(self.task.data_directory, self.directory.model)
        except ValueError:  # on Windows, another drive
            data_dir = str(self.task.data_directory)
        init_from = self.config.train.init_from
        if PurePath(init_from).is_absolute():
            init_from = PurePath(init_from).name
        return {
            **{"step": row["step"], "tokens_seen": row["tokens"], "train_seconds": row["seconds"]},
            **_name_validation_scores(val),
            "whole_split": whole_split,
            "selection_loss": val["loss"],
            "method": self.config.settings.finetune.method.replace("auto", "text"),
            "lora_rank": self.config.lora_rank,
            "optimizer": self.config.train.optimizer,
            **self.config.factories.names,
            "sources": [get_source_name(source) for source in self.config.settings.data.sources],
            "data_dir": data_dir,
            "data_fingerprint": self.task.data_fingerprint,
            "init_from": redact_urls(init_from) or None,
        }

    def _save_best_model(self, model: GPT, facts: dict[str, Any]) -> None:
        def write_model() -> None:
            weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
            if not self.task.stores_score_head:  # PPO's value head is only in the checkpoints
                weights.pop(SCORE_WEIGHT, None)
            save_model(
                self.directory.model,
                model.config,
                weights,
                self.task.tokenizer,
                facts | describe_custom_model(model),
            )

        self.context.run_on_rank_zero(write_model)
        self.best_facts = facts

    def _report_diagnosis(self, model: GPT, rows: Sequence[Row]) -> dict[str, str]:
        """All current findings. Each is printed the first time it appears."""
        findings = self.task.diagnose_run(model, rows)
        for name in sorted(findings.keys() - self.reported_findings):
            log_info(findings[name])
        self.reported_findings |= findings.keys()
        return findings


def _name_validation_scores(val: Scores) -> Row:
    return {"val_bits_per_byte": None} | {f"val_{name}": value for name, value in val.items()}


def _format_scores(train: Scores, val: Scores) -> str:
    if "bits_per_byte" in val:
        return (
            f"train {train['loss']:.4f}, validation {val['loss']:.4f} ({val['bits_per_byte']:.3f} bits/byte)"
        )
    names = [name for name in val if name != "loss" or "reward" not in val]
    return "validation " + ", ".join(f"{name.replace('_', ' ')} {val[name]:.3f}" for name in names)
