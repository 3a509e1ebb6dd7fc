"""The dataset of a job: preparing it, previewing it, or opening a stored one."""

__lazy_modules__ = [
    "minigpt.data.conversations.build",
    "minigpt.train.lineage",
    "minigpt.train.planning.init_from",
]

import functools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from minigpt import data
from minigpt.config import Config
from minigpt.config.files import read_values
from minigpt.config.schema import validate_config
from minigpt.data.conversations.build import prepare_conversations
from minigpt.data.conversations.dataset import ConversationDataset, open_conversations
from minigpt.errors import UserError
from minigpt.job.options import Options
from minigpt.run_directory import RunDirectory
from minigpt.train.lineage import open_model_dataset
from minigpt.train.planning.auto import choose_vocab_size
from minigpt.train.planning.init_from import read_base_tokenizer

type AnyDataset = data.Dataset | ConversationDataset


def prepare_job_conversations(
    config: Config, directory: RunDirectory, options: Options, expected_fingerprint: str | None
) -> ConversationDataset:
    if options.get("texts") is not None or not config.data.sources:
        raise UserError("Name the files of conversations, as in: minigpt finetune MODEL support.csv")
    return prepare_conversations(
        config.data,
        directory.get_data_directory(config),
        lambda: read_base_tokenizer(config),
        method=config.finetune.method,
        ignore=[directory.path],
        expected_fingerprint=expected_fingerprint,
        yes=options.get("yes", False),
    )


def prepare_job_dataset(
    config: Config,
    output_directory: Path,
    directory: RunDirectory,
    options: Options,
    expected_fingerprint: str | None,
) -> data.Dataset:
    if not (
        config.data.sources
        or options.get("texts") is not None
        or directory.get_data_directory(config).exists()
    ):
        raise UserError("Name the text to learn from, as in: minigpt run my_text/")
    reader_options, yes = _get_reader_options(config, directory, options), options.get("yes", False)
    expected_fingerprint = expected_fingerprint or _find_prepared_fingerprint(config, directory, options)
    is_shared = bool(config.data.dir) and output_directory.resolve() != (directory.path / "data").resolve()
    dataset = data.prepare_dataset(
        config.data,
        config.tokenizer,
        output_directory,
        yes=yes,
        expected_fingerprint=expected_fingerprint,
        shared=is_shared,
        **reader_options,
    )
    if is_shared:
        data.mark_shared(output_directory)
    return dataset


def _find_prepared_fingerprint(config: Config, directory: RunDirectory, options: Options) -> str | None:
    """If no text is named: the fingerprint of the run's earlier data, provided that data.dir still has it."""
    if config.data.sources or options.get("texts") is not None:
        return None
    fingerprint = directory.read_prepared_fingerprint()
    is_present = any(
        dataset.fingerprint == fingerprint
        for dataset in data.list_datasets(directory.get_data_directory(config))
    )
    return fingerprint if is_present else None


def _get_reader_options(config: Config, directory: RunDirectory, options: Options) -> dict[str, Any]:
    get_vocab_size = functools.partial(_get_vocab_size, config) if config.auto else None
    return {
        "texts": options.get("texts"),
        "ignore": [directory.path],
        "choose_vocab_size": get_vocab_size,
        "parent": open_model_dataset(config.train.init_from) if config.train.init_from else None,
    }


def _get_vocab_size(config: Config, text_bytes: int) -> int:
    if not config.is_unset("tokenizer.vocab_size"):
        return config.tokenizer.vocab_size
    # Reusing the vocabulary size of a shared directory also reuses its shards.
    for dataset in data.list_datasets(Path(config.data.dir)) if config.data.dir else ():
        if dataset.manifest.vocab_size_asked and dataset.manifest.text_bytes.train == text_bytes:
            return dataset.manifest.vocab_size_asked
    return choose_vocab_size(config, text_bytes)


@contextmanager
def open_preview_dataset(config: Config, directory: RunDirectory, options: Options) -> Iterator[data.Dataset]:
    """The run's dataset if that is up to date, and otherwise a temporary one."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        yield data.find_prepared_dataset(
            config.data,
            config.tokenizer,
            directory.get_data_directory(config),
            expected_fingerprint=_find_prepared_fingerprint(config, directory, options),
            **_get_reader_options(config, directory, options),
        ) or prepare_job_dataset(config, Path(temporary_directory), directory, options, None)


def open_stored_dataset(path: Path) -> AnyDataset | None:
    """The data of the run, model or data directory `path`, or None if it is none of these."""
    if not data.is_own_output(path) and not (path / ".minigpt-run").exists():
        return None
    directory = RunDirectory(path)
    if directory.config.is_file():
        config = validate_config(read_values(directory.config))
        data_directory = directory.get_data_directory(config)
        fingerprint = directory.read_prepared_fingerprint()
        if config.finetune.has_conversations:
            return open_conversations(data_directory, fingerprint or "")
        return data.open_dataset(data_directory, fingerprint)
    if (path / "manifest.json").exists():
        return data.Dataset.open(path)
    if dataset := open_model_dataset(str(path)):
        return dataset
    raise UserError(f"The data of the model {path} is not available. Inspect its text instead.")
