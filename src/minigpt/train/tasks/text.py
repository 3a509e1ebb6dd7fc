"""Training on every token of a text: pretraining, and fine-tuning by the method `text`."""

import time
from pathlib import Path

import numpy as np

from minigpt.config import Config
from minigpt.config.factories import Factories
from minigpt.console import log_info
from minigpt.data import TokenStream, open_dataset, require_window
from minigpt.data.batches import Batch, WindowBatchSource
from minigpt.data.mixture import open_source_streams, open_training_windows
from minigpt.errors import UserError
from minigpt.evaluate import LossTotals, calibrate_byte_lengths, score_stream
from minigpt.model import GPT
from minigpt.model.custom import has_fusable_head
from minigpt.model.store import WEIGHTS, load_model, read_tokenizer
from minigpt.results import Check
from minigpt.run_directory import Row, RunDirectory
from minigpt.sample import generate_preview
from minigpt.train.bigram_init import initialize_from_bigrams
from minigpt.train.custom.model import find_bigram_conflicts, initialize_run_model
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.lineage import require_unseen_validation, write_lineage
from minigpt.train.monitoring.checks import run_quick_checks
from minigpt.train.monitoring.sample_prompt import get_sample_prompt
from minigpt.train.objectives import LanguageModelingObjective, Objective
from minigpt.train.objectives.negative_sampling import NegativeSampler
from minigpt.train.planning.auto import MIN_CONTEXT
from minigpt.train.planning.init_from import load_source_weights
from minigpt.train.planning.resolve import resolve_config
from minigpt.train.tasks.task import Scores, Split, Task
from minigpt.urls import redact_urls

_FREQUENCY_SAMPLE_TOKENS = 2**20


class TextTask(Task):
    def __init__(
        self,
        settings: Config,
        directory: RunDirectory,
        fingerprint: str,
        context: DistributedContext,
        factories: Factories,
    ) -> None:
        self.dataset = dataset = open_dataset(directory.get_data_directory(settings), fingerprint)
        self.context, self.tokenizer, self.model_directory = context, dataset.tokenizer, directory.model
        self.data_directory, self.data_fingerprint = dataset.directory, fingerprint
        train, val = dataset.split("train"), dataset.split("val")
        self.val_token_count = len(val)
        require_window(
            val, MIN_CONTEXT if settings.is_unset("model.block_size") else settings.model.block_size
        )
        self.config, self.budget = resolve_config(
            settings, context, self.tokenizer.vocab_size, len(train), len(val), factories
        )
        self._bigram_token_count = self.config.train.prime_tokens
        block_size, sampling = self.config.model.block_size, self.config.settings.data.sampling
        require_window(val, block_size)
        self.windows = open_training_windows(
            dataset, settings.data.weights, block_size, sampling=sampling, seed=self.config.seed
        )
        self._batches = WindowBatchSource(self.windows, self.config.train.batch_size)
        self.byte_lengths = calibrate_byte_lengths(self.tokenizer, val, dataset.manifest.text_bytes.val)
        streams = open_source_streams(dataset, "val", settings.data.weights)
        self.source_streams = {pattern: stream for pattern, stream in streams.items() if len(stream) > 1}
        if missing := sorted(streams.keys() - self.source_streams.keys()):
            log_info(
                f"The validation split has no text of {redact_urls(', '.join(missing))} in data.weights, so "
                "there is no loss for it. Name a file that the pattern matches in data.val_files."
            )

    def build_objective(self, *, is_resuming: bool) -> Objective:
        model = self.build_model(is_resuming=is_resuming)
        checks = self.run_checks(model, is_resuming=is_resuming)
        if failures := [f"{check.name}: {check.detail}." for check in checks if not check.passed]:
            raise UserError("\n  ".join(["The checks before training failed:", *failures]))
        if not is_resuming:
            self._initialize_from_bigrams(model)
        sampler = None
        if self.config.train.shortlist and not has_fusable_head(model):
            log_info("train.shortlist has no effect: this model computes its own loss.")
        elif sample_size := self.config.train.shortlist:
            tokens = self.windows.batch(0, _FREQUENCY_SAMPLE_TOKENS // model.config.block_size).ravel()
            counts = np.bincount(tokens, minlength=model.config.vocab_size)
            sampler = NegativeSampler(counts, sample_size, reuses_orders=self.config.train.sparse_updates)
        return LanguageModelingObjective(model, sampler, self.attach_adapter(model))

    def build_model(self, *, is_resuming: bool) -> GPT:
        config, dataset, name = self.config, self.dataset, self.config.train.init_from
        has_own_model = is_resuming and (self.model_directory / WEIGHTS).exists()
        if name and (config.lora_rank or not has_own_model):
            source = load_model(name, model_factory=config.factories.model_factory)
            word_count = config.settings.data.leak_words
            if not is_resuming:
                self.context.run_on_rank_zero(lambda: require_unseen_validation(name, dataset, word_count))
            self.tokenizer = source.tokenizer  # with its chat template and stop ids
            return load_source_weights(name, source, config.model, dataset.tokenizer.fingerprint)
        if name:
            self.tokenizer = read_tokenizer(self.model_directory)
        model, own_names = initialize_run_model(config)
        if own_names and not is_resuming:
            log_info(
                f"model_factory initializes {len(own_names)} of {len(model.state_dict())} tensors, such "
                f"as {min(own_names)}. The others start as in the built-in model."
            )
        if config.train.prime_tokens and (conflicts := find_bigram_conflicts(model, own_names)):
            log_info(f"train.prime_tokens has no effect: model_factory sets or removes {min(conflicts)}.")
            self._bigram_token_count = 0
        return model

    def _initialize_from_bigrams(self, model: GPT) -> None:
        """After the checks, which expect the first prediction to be uniform."""
        if token_count := self._bigram_token_count:
            start_time, stream = time.perf_counter(), self.dataset.split("train")
            initialize_from_bigrams(model, stream, token_count, self.config.seed, self.context)
            self.init_seconds = time.perf_counter() - start_time

    def run_checks(self, model: GPT, *, is_resuming: bool) -> list[Check]:
        untrained = not is_resuming and not self.config.train.init_from
        return run_quick_checks(
            model, self.tokenizer, self.windows.batch(0, 4), self.context, untrained=untrained
        )

    def get_batch(self, step: int, rank: int, world_size: int) -> Batch[np.ndarray]:
        return self._batches.get_batch(step, rank, world_size)

    def evaluate_split(self, model: GPT, split: Split, max_tokens: int | None) -> Scores:
        return self.reduce_loss(self._score_stream(model, self.dataset.split(split), max_tokens))

    def evaluate_sources(self, model: GPT, max_tokens: int) -> dict[str, float]:
        return {
            pattern: self.reduce_loss(
                self._score_stream(model, stream, max_tokens // len(self.source_streams))
            )["loss"]
            for pattern, stream in self.source_streams.items()
        }

    def _score_stream(self, model: GPT, stream: TokenStream, max_tokens: int | None) -> LossTotals:
        rank, world_size = self.context.rank, self.context.world_size
        return score_stream(
            model, stream, self.byte_lengths, max_tokens=max_tokens, rank=rank, world_size=world_size
        )

    def generate_samples(self, model: GPT, step: int) -> Row:
        prompt = get_sample_prompt(self.dataset, model.config.block_size)
        text = generate_preview(
            model, self.tokenizer, prompt, max_tokens=32, seed=self.config.seed, ignore_eot=True
        )
        return {"sample": prompt + text}

    def write_model_files(self, model_directory: Path) -> None:
        write_lineage(model_directory, self.config.settings, self.dataset)
