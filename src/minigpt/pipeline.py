"""The pipeline: one function per command.

Each takes the sources (files, directories, globs or URLs) and the keywords of `Options`. It runs the earlier
stages that are missing, and reuses the others. Modules that import torch are loaded on first use.
"""

__lazy_modules__ = [
    "minigpt.data.conversations.reader",
    "minigpt.report",
    "minigpt.sample",
    "minigpt.train.monitoring.sample_prompt",
    "minigpt.train.planning.plan",
    "minigpt.train.run",
]

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Unpack

from minigpt import data
from minigpt.config import Config
from minigpt.config.schema import CorpusSize
from minigpt.console import is_rank_zero_process, log_info
from minigpt.data.conversations.dataset import ConversationDataset
from minigpt.data.conversations.reader import contains_conversations
from minigpt.data.conversations.summary import summarize_conversations
from minigpt.errors import UserError
from minigpt.job import Job, open_job
from minigpt.job.datasets import open_preview_dataset, open_stored_dataset, prepare_job_conversations
from minigpt.job.options import (
    Options,
    Sources,
    add_finetune_settings,
    get_factories,
    load_run_config,
    parse_arguments,
)
from minigpt.report import write_report
from minigpt.results import Check, FinetuneResult, Plan, TrainResult
from minigpt.run_directory import RunDirectory
from minigpt.sample import load
from minigpt.train.distributed.launch import check_rank_count, launch_ranks
from minigpt.train.monitoring.sample_prompt import get_sample_prompt
from minigpt.train.planning.plan import plan_for_gpus, plan_for_local_machine
from minigpt.train.run import run_checks, run_training

_SAMPLE_BYTES = 700
_INSPECTED_CONVERSATIONS = 3


def prepare(sources: Sources = (), **options: Unpack[Options]) -> data.Summary:
    """Clean, deduplicate, split and tokenize the text, and write shards."""
    with open_job(sources, options) as job:
        return job.summarize_data()


def tokenize(sources: Sources = (), **options: Unpack[Options]) -> data.Summary:
    """Train or fetch the tokenizer, and report its compression of the text."""
    with open_job(sources, options) as job:
        return data.summarize_tokenizer(job.text_dataset)


def inspect(sources: Sources = (), **options: Unpack[Options]) -> data.Summary:
    """Describe the data of a run or data directory, or the data that `prepare` would make. Writes nothing."""
    sources = [sources] if isinstance(sources, str | Path) else list(sources)
    paths = sources or ([] if options.get("texts") is not None else [options.get("out") or ""])
    if len(paths) == 1 and paths[0] and (dataset := open_stored_dataset(Path(paths[0]).expanduser())):
        if options.get("config") or options.get("settings", {}).keys() - {"data.sources"}:
            raise UserError(f"{paths[0]} is prepared already. To try other settings, inspect its text.")
        if isinstance(dataset, ConversationDataset):
            return summarize_conversations(dataset, _INSPECTED_CONVERSATIONS)
        return data.inspect_dataset(dataset)
    directory, settings = parse_arguments(sources, options)
    has_model = bool(settings.get("train.init_from") and sources)
    config, _ = load_run_config(directory, settings, options | {"overwrite": True}, is_finetune=has_model)
    if config.finetune.has_conversations:
        conversations = prepare_job_conversations(config, directory, options, None)
        return summarize_conversations(conversations, _INSPECTED_CONVERSATIONS)
    if sources and contains_conversations(config.data, yes=options.get("yes", False), prefers_text=True):
        raise UserError(
            "These rows are conversations, whose tokens depend on the model. Name it with "
            "-s train.init_from=MODEL. To read them as text, set data.text_field or data.template."
        )
    with open_preview_dataset(config, directory, options) as dataset:
        return data.inspect_dataset(dataset, is_stored=False)


def check(sources: Sources = (), **options: Unpack[Options]) -> list[Check]:
    """Test the data, the model and the optimizer together, before training them."""
    with open_job(sources, options) as job:
        return run_checks(job.config, job.directory, job.text_dataset.fingerprint, job.factories)


def fit(sources: Sources = (), *, devices: int = 1, **options: Unpack[Options]) -> TrainResult:
    """Train, or resume. With `devices` above one, that many ranks start on this machine."""
    check_rank_count(devices)
    with open_job(sources, options, will_train=True) as job:
        return _train_model(job, devices, options)


def run(sources: Sources = (), *, devices: int = 1, **options: Unpack[Options]) -> TrainResult:
    """Run all stages, from text to a trained model, a sample and a report."""
    check_rank_count(devices)
    with open_job(sources, options, will_train=True) as job:
        return _add_sample_and_report(job, _train_model(job, devices, options))


def finetune(
    model: str | Path,
    sources: Sources = (),
    *,
    method: str | None = None,
    lora_rank: int | None = None,
    reward: str | Path | Callable[..., Sequence[float]] | None = None,
    devices: int = 1,
    **options: Unpack[Options],
) -> FinetuneResult:
    """Train any MODEL further by "text", "sft", "dpo", "reward", "grpo" or "ppo", or resume that.

    `reward` is "exact_match", "numeric_match", a reward model, "FILE.py:FUNCTION", or a function.
    """
    check_rank_count(devices)
    reward = str(reward) if isinstance(reward, Path) else reward
    options["settings"] = add_finetune_settings(options.get("settings", {}), model, method, lora_rank, reward)
    with open_job(sources, options, will_train=True, is_finetune=True) as job:
        result = _add_sample_and_report(job, _train_model(job, devices, options, reward=reward))
    assert isinstance(result, FinetuneResult)
    return result


def _add_sample_and_report(job: Job, result: TrainResult) -> TrainResult:
    if not is_rank_zero_process():
        return result
    text, model_factory = None, job.factories.model_factory
    if isinstance(job.dataset, data.Dataset):
        language_model = load(
            job.directory.model, device=job.config.train.device, model_factory=model_factory
        )
        prompt = get_sample_prompt(job.dataset, language_model.model.config.block_size)
        token_count = round(_SAMPLE_BYTES / job.dataset.manifest.bytes_per_token)
        text = prompt + language_model.generate(
            prompt, max_tokens=token_count, seed=job.config.seed, ignore_eot=True
        )
    report = write_report(job.directory.path, model_factory=model_factory)
    return dataclasses.replace(result, sample=text, report=report)


def plan(
    sources: Sources = (),
    *,
    gpu: str | None = None,
    gpus: int = 1,
    mfu: float = 0.4,
    **options: Unpack[Options],
) -> Plan:
    """Estimate a run's cost: measured locally, or computed for `gpus` x `gpu` at utilisation `mfu`."""
    if gpus != 1 and gpu is None:
        raise UserError("Say which GPUs to plan for, such as --gpus 8 --gpu h100.")
    if get_factories(options).names:
        raise UserError("plan counts the built-in model and optimizers. Leave out the factories.")
    directory, settings = parse_arguments(sources, options)
    config, previous = load_run_config(directory, settings, options)
    if previous:
        log_info(
            f"This plan keeps the model of the run in {directory.path}. For a new run, name another with -o."
        )
    if config.finetune.has_conversations:
        raise UserError("plan does not cover conversations. finetune prints its choices before it trains.")
    corpus = config.known
    if corpus.vocab_size is None:
        corpus = _measure_corpus(config, directory, options)
    assert corpus.vocab_size is not None

    if gpu is None:
        return plan_for_local_machine(config, corpus, corpus.vocab_size)
    return plan_for_gpus(config, corpus, corpus.vocab_size, gpu, gpus, mfu)


def _measure_corpus(config: Config, directory: RunDirectory, options: Options) -> CorpusSize:
    with open_preview_dataset(config, directory, options) as dataset:
        tokens = dataset.manifest.tokens
        return CorpusSize(
            vocab_size=dataset.manifest.vocab_size, train_tokens=tokens.train, val_tokens=tokens.val
        )


def _train_model(job: Job, devices: int, options: Options, **keywords: Any) -> TrainResult:
    log_info(job.summarize_data().text)
    arguments = job.config, job.directory, job.previous, job.dataset.fingerprint, job.factories
    run_rank = functools.partial(_run_rank, *arguments, yes=options.get("yes", False), **keywords)
    return launch_ranks(run_rank, devices) if devices > 1 else run_rank()


def _run_rank(*arguments: Any, **keywords: Any) -> TrainResult:
    """Pickling `run_training` itself would make the launcher import torch before it starts the ranks."""
    return run_training(*arguments, **keywords)
