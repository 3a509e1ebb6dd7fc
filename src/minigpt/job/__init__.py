"""What every command of the pipeline starts from: the run directory, its config and its dataset."""

import dataclasses
import errno
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from minigpt import data
from minigpt.config import Config
from minigpt.config.changes import format_continuation_command, require_resumable
from minigpt.config.factories import Factories
from minigpt.console import is_rank_zero_process
from minigpt.data.conversations.dataset import ConversationDataset
from minigpt.data.conversations.summary import summarize_conversations
from minigpt.errors import UserError
from minigpt.job.datasets import AnyDataset, prepare_job_conversations, prepare_job_dataset
from minigpt.job.options import Options, Sources, get_factories, load_run_config, parse_arguments
from minigpt.run_directory import RunDirectory, RunMetadata


@dataclasses.dataclass(frozen=True)
class Job:
    config: Config
    directory: RunDirectory
    previous: RunMetadata | None  # if there is training to resume
    dataset: AnyDataset
    factories: Factories

    @property
    def text_dataset(self) -> data.Dataset:
        if isinstance(self.dataset, ConversationDataset):
            raise UserError(
                f"{self.directory.path} is a fine-tune on conversations. Use minigpt finetune or inspect."
            )
        return self.dataset

    def summarize_data(self) -> data.Summary:
        if isinstance(self.dataset, ConversationDataset):
            return summarize_conversations(self.dataset)
        return data.summarize_dataset(self.dataset)


@contextmanager
def open_job(
    sources: Sources, options: Options, *, will_train: bool = False, is_finetune: bool = False
) -> Iterator[Job]:
    """Lock the run directory, load the config, and update the dataset. Every rank does this."""
    directory, settings = parse_arguments(sources, options)
    directory.require_ownership()
    with (
        explain_disk_errors(directory),
        directory.hold_lock() if is_rank_zero_process() else nullcontext(),
    ):
        config, previous = load_run_config(directory, settings, options, is_finetune=is_finetune)
        factories = get_factories(options)
        if previous and will_train:
            factories.require_names(previous.factory_names)
        if previous:
            require_resumable(config, previous.config, extend=options.get("extend", False))
        fingerprint = previous.data_fingerprint if previous else None
        dataset: AnyDataset
        try:
            if config.finetune.has_conversations:
                dataset = prepare_job_conversations(config, directory, options, fingerprint)
                dataset.save_file()
            else:
                output_directory = directory.get_data_directory(config)
                dataset = prepare_job_dataset(config, output_directory, directory, options, fingerprint)
        except data.DataMismatchError as error:
            if not (directory.model / "model.safetensors").exists():
                raise
            remedy = (
                format_continuation_command(config, directory.path)
                if config.data.sources
                else f"use another `out`, and set train.init_from to {directory.path}"
            )
            raise UserError(f"{error}\nTo go on from its model with the new text: {remedy}") from error
        if isinstance(dataset, data.Dataset) and config.auto and dataset.manifest.vocab_size_asked:
            config = config.fill_unset({"tokenizer.vocab_size": dataset.manifest.vocab_size_asked})
        yield Job(config, directory, previous, dataset, factories)
        # The config is stored only on success. Training stores it itself, after its checks pass.
        if not (previous or will_train) and is_rank_zero_process():
            directory.discard_training()
            directory.write_prepared_config(config, dataset.fingerprint)


@contextmanager
def explain_disk_errors(directory: RunDirectory) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise UserError(
                f"The disk is full ({error.strerror}). What was saved in {directory.path} is intact. "
                "Free some space, or lower train.keep_checkpoints, and the same command resumes."
            ) from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise UserError(
                f"Cannot use {error.filename}: {error.strerror}. Name another directory with -o."
            ) from error
        raise
