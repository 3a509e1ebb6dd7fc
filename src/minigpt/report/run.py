"""A run's files, read without the lock. Any of them except the config may be missing."""

__lazy_modules__ = ["minigpt.model.store"]  # only a run with a model needs torch

import math
from collections.abc import Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from minigpt.config import Config, GPTConfig
from minigpt.config.factories import FACTORY_KEYWORDS, ModelFactory, get_factory_name
from minigpt.config.files import read_values
from minigpt.config.resolved import build_model_config
from minigpt.config.schema import validate_config
from minigpt.data import Dataset, open_dataset
from minigpt.data.conversations.dataset import ConversationDataset, open_conversations
from minigpt.errors import UserError
from minigpt.model.store import StoredModel, load_model, read_config, read_facts, read_tokenizer
from minigpt.report.metrics import Metric, get_metric
from minigpt.run_directory import Row, RunDirectory
from minigpt.tokenizer import Tokenizer
from minigpt.train.monitoring.throughput import compute_mean_throughput
from minigpt.train.planning.cost import count_parameters

# A type alias is evaluated lazily. In an annotation, the name itself could import torch.
type _OptionalModel = StoredModel | None


@dataclass
class Run:
    name: str
    directory: RunDirectory
    config: Config
    rows: list[Row]
    dataset: Dataset | None
    facts: dict[str, Any] | None  # of the stored model, if there is one
    conversations: ConversationDataset | None = None
    factory_names: dict[str, str] = field(default_factory=dict)
    model_factory: ModelFactory | None = None  # the caller's, which may be that of another run

    @cached_property
    def stored(self) -> _OptionalModel:
        """Loaded on first use, so that a comparison of many runs holds no weights."""
        if self.facts is None:
            return None
        name = self.facts.get("model_factory")
        if name and not (self.model_factory and get_factory_name(self.model_factory) == name):
            return None
        factory = self.model_factory if name else None
        return load_model(self.directory.model, allows_reward_model=True, model_factory=factory)

    @cached_property
    def tokenizer(self) -> Tokenizer | None:
        if self.facts is not None:
            return read_tokenizer(self.directory.model)
        return self.dataset.tokenizer if self.dataset else None

    @cached_property
    def model_config(self) -> GPTConfig | None:
        if self.facts is not None:
            return read_config(self.directory.model)
        is_unresolved = not self.rows and (self.config.auto or self.config.train.init_from)
        if is_unresolved or not self.dataset or "model_factory" in self.factory_names:
            return None
        return build_model_config(self.config, self.dataset.manifest.vocab_size)

    @property
    def parameters(self) -> dict[str, int]:
        if self.facts and "parameters" in self.facts:  # of a user's model
            return dict(self.facts["parameters"])
        return count_parameters(self.model_config) if self.model_config else {}

    @property
    def last_row(self) -> Row:
        return self.rows[-1] if self.rows else {"step": 0, "tokens": 0, "seconds": 0.0}

    @cached_property
    def evaluations(self) -> list[Row]:
        return [row for row in self.rows if row.get("val_loss") is not None]

    @property
    def best(self) -> dict[str, Any] | None:
        """The metrics of the best model. After training they cover the whole validation split."""
        if self.facts and {"step", "val_loss", "val_bits_per_byte"} <= self.facts.keys():
            return self.facts
        return min(self.evaluations, key=lambda row: row["val_loss"], default=None)

    @property
    def metric(self) -> Metric:
        return get_metric(self.config.finetune.method)

    @property
    def score(self) -> float | None:
        """The best model's value of `metric`, if that is finite."""
        score = (self.best or {}).get(self.metric.key)
        return score if score is not None and math.isfinite(score) else None

    @property
    def validation_signature(self) -> Hashable | None:
        """Equal for runs whose scores are on the same data, whatever their tokenizers."""
        if self.conversations:
            metadata = self.conversations.metadata
            prompts = tuple(turns[0]["content"] for turns in metadata.held_out_samples)
            truncation_length = metadata.max_length if metadata.truncated_count else None
            row_count = self.conversations.count_rows("val")
            return row_count, prompts, truncation_length, self.config.finetune.reward
        return self.dataset.manifest.text_bytes.val if self.dataset else None

    @property
    def settings(self) -> dict[str, Any]:
        return self.factory_names | select_settings(self.config.to_flat_dict())

    @cached_property
    def diagnosis(self) -> dict[str, str] | None:
        """The newest diagnosis, or None if there has not been one."""
        return next((row["diagnosis"] for row in reversed(self.rows) if "diagnosis" in row), None)

    @property
    def state(self) -> str:
        if not self.rows:
            return "untrained"
        if "diverged" in (self.diagnosis or {}):
            return "diverged"
        return "finished" if self.last_row["step"] == self.config.train.max_steps else "unfinished"

    @property
    def is_finalized(self) -> bool:
        """Whether the last step is evaluated, and the best model is scored on the whole validation split."""
        is_evaluated = self.state == "finished" and "val_loss" in self.last_row
        return is_evaluated and bool((self.facts or {}).get("whole_split")) and self.score is not None

    @cached_property
    def throughput(self) -> float | None:
        return compute_mean_throughput(self.rows)


def select_settings(values: dict[str, Any]) -> dict[str, Any]:
    """A flat config without its bookkeeping keys."""
    hidden = ("format_version", "derived", "known.")
    return {key: value for key, value in values.items() if not key.startswith(hidden)}


def read_runs(paths: Sequence[Path], model_factory: ModelFactory | None = None) -> list[Run]:
    """Each run once, named by the shortest unique suffix of its path."""
    directories = {path.resolve(): RunDirectory(path) for path in paths}
    for directory in directories.values():
        if not directory.path.exists():
            raise UserError(
                f"There is no directory {directory.path}. Name a run directory, such as runs/my_text."
            )
        if not directory.config.is_file():
            raise UserError(
                f"{directory.path} is not a run directory: it has no {directory.config.name}. "
                "Name the directory that `minigpt run` or `minigpt train` wrote."
            )
    depth = 1
    while len({path.parts[-depth:] for path in directories}) < len(directories):
        depth += 1
    return [
        read_run(Path(*path.parts[-depth:]).as_posix(), directory, model_factory)
        for path, directory in directories.items()
    ]


def read_run(name: str, directory: RunDirectory, model_factory: ModelFactory | None = None) -> Run:
    metadata, dataset, facts, conversations = None, None, None, None
    with suppress(UserError):  # the checkpoints may have been deleted
        metadata = directory.read_metadata()
    config = metadata.config if metadata else validate_config(read_values(directory.config))
    rows = directory.read_metrics()
    if (directory.model / "model.safetensors").is_file():
        facts = read_facts(directory.model)
    fingerprint = metadata.data_fingerprint if metadata else (facts or {}).get("data_fingerprint")
    fingerprint = fingerprint or directory.read_prepared_fingerprint()
    with suppress(UserError):
        if config.finetune.has_conversations:
            conversations = open_conversations(directory.get_data_directory(config), fingerprint or "")
        else:
            dataset = open_dataset(directory.get_data_directory(config), fingerprint)
    stored_names = metadata.factory_names if metadata else facts or {}
    factory_names = {key: stored_names[key] for key in FACTORY_KEYWORDS if key in stored_names}
    return Run(name, directory, config, rows, dataset, facts, conversations, factory_names, model_factory)
