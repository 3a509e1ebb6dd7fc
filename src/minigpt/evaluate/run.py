"""Evaluating a saved model on a held-out split, on other text, or on tasks."""

import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from minigpt.config import DataConfig
from minigpt.config.factories import ModelFactory
from minigpt.config.finetune import RL_METHODS
from minigpt.console import log_info
from minigpt.data import Dataset, read_documents
from minigpt.data.conversations.build import encode_conversations
from minigpt.data.conversations.dataset import open_conversations
from minigpt.data.conversations.reader import contains_conversations
from minigpt.data.manifest import SPLIT_NAMES, Split
from minigpt.device import create_autocast, get_dtype_name, has_native_bf16, select_dtype
from minigpt.errors import UserError
from minigpt.evaluate.byte_counts import calibrate_byte_lengths
from minigpt.evaluate.conversations import require_packing_support, score_examples
from minigpt.evaluate.tasks import (
    Prediction,
    TaskOptions,
    TaskRunner,
    TaskScore,
    read_tasks,
    summarize_predictions,
)
from minigpt.evaluate.text import LossTotals, Stream, score_stream
from minigpt.model import GPT
from minigpt.model.quantize import round_weights, select_inference_device
from minigpt.model.store import StoredModel, load_model
from minigpt.model.verify import require_linear_head
from minigpt.storage import write_text
from minigpt.tokenizer import Tokenizer, encode_blocks


@dataclass(frozen=True)
class Evaluation:
    """The text metrics are None if only tasks could be scored."""

    precision: str
    loss: float | None = None
    perplexity: float | None = None
    bits_per_byte: float | None = None
    tokens: int | None = None
    bytes: int | None = None
    tokens_per_second: float | None = None
    tasks: dict[str, TaskScore] = field(default_factory=dict)
    hellaswag: TaskScore | None = None
    """The entry of `tasks` for the file `hellaswag`."""


@dataclass(frozen=True)
class ArrayStream:
    """Token ids in memory."""

    ids: NDArray[Any]

    def __len__(self) -> int:
        return len(self.ids)

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return self.ids[start:stop]


def evaluate_model(
    model: str | Path,
    texts: str | Path | Sequence[str | Path] = (),
    *,
    split: str = "val",
    tasks: str | Path | Sequence[str | Path] = (),
    hellaswag: str | Path | None = None,
    limit: int | None = None,
    shots: int = TaskOptions.shots,
    max_tokens: int = TaskOptions.max_tokens,
    chat: bool = TaskOptions.chat,
    subset_field: str | None = None,
    predictions: str | Path | None = None,
    precision: str = "auto",
    device: str = "auto",
    text_field: str = "text",
    encoding: str = "auto",
    yes: bool = False,
    model_factory: ModelFactory | None = None,
) -> Evaluation:
    """Score a model on `texts` (files, directories, globs or URLs), or else on its `split`: val or test.

    Conversations are scored on the assistant's turns, as in fine-tuning. `tasks` are task files, to which
    the fields of `TaskOptions` apply. `predictions` is a new JSONL file for the result of each of their rows.
    """
    if split not in ("val", "test"):
        raise UserError(f"--split is val or test, not {split!r}.")
    if texts and split == "test":
        raise UserError("--split test scores the model's own test split. Leave out the text or --split.")
    target_device = select_inference_device(device, precision)
    options = TaskOptions(limit, shots, max_tokens, chat)
    if not (tasks or hellaswag) and (options != TaskOptions() or subset_field or predictions):
        raise UserError(
            "--limit, --shots, --max-tokens, --no-chat, --subset-field and --predictions need --task."
        )
    if predictions and (predictions := Path(predictions).expanduser()).exists():
        raise UserError(f"{predictions} already exists. Delete it, or give --predictions another path.")
    eval_tasks = read_tasks(_list_sources(tasks), hellaswag=hellaswag, subset_field=subset_field, yes=yes)
    if model_factory and (precision == "int8" or (precision == "fp16" and target_device.type == "cpu")):
        raise UserError(f"A model from model_factory has no {precision} layers. Leave precision at auto.")
    stored = load_model(model, model_factory=model_factory)
    require_linear_head(stored.model.config)
    runners = [
        TaskRunner(task, stored.tokenizer, stored.model.config.block_size, options) for task in eval_tasks
    ]
    score: Callable[[GPT], LossTotals] | None = None
    if sources := _list_sources(texts):
        data = DataConfig(sources=sources, text_field=text_field, encoding=encoding)
        score = _open_sources(stored, data, yes=yes)
    elif not runners or split == "test":
        score = _open_split(stored, str(model), "test" if split == "test" else "val")
    elif stored.data_directory:
        try:
            score = _open_split(stored, str(model), "val")
        except UserError as error:
            log_info(f"Scoring only the tasks. {error}")

    gpt = stored.model.to(target_device)
    metrics: dict[str, Any] = {}
    precision, dtype = _apply_precision(gpt, precision)
    with create_autocast(target_device, dtype):
        if score is not None:
            start_time = time.perf_counter()
            totals = score(gpt)
            _require_finite([totals.loss])
            names = ("loss", "perplexity", "bits_per_byte", "tokens")
            metrics = {name: getattr(totals, name) for name in names} | {"bytes": round(totals.bytes)}
            metrics["tokens_per_second"] = totals.tokens / (time.perf_counter() - start_time)
        results = {runner.task.name: runner.predict_rows(gpt) for runner in runners}
    _require_finite(value for rows in results.values() for row in rows for value in row.log_likelihoods or ())
    if predictions:
        _write_predictions(Path(predictions), results)
    scores = {task.name: summarize_predictions(task.kind, results[task.name]) for task in eval_tasks}
    return Evaluation(
        precision, **metrics, tasks=scores, hellaswag=scores["hellaswag"] if hellaswag else None
    )


def _list_sources(sources: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(source) for source in ([sources] if isinstance(sources, str | Path) else sources)]


def _require_finite(losses: Iterable[float]) -> None:
    if not all(map(math.isfinite, losses)):
        raise UserError("The loss is not finite. Try --precision fp32; if it stays, training diverged.")


def _write_predictions(path: Path, results: dict[str, list[Prediction]]) -> None:
    lines = []
    for name, predictions in results.items():
        for prediction in predictions:
            row = prediction.row
            fields = {"task": name, "line": row.line, "subset": row.subset, **vars(row.question)}
            fields |= vars(prediction) | {"row": None}
            lines.append(
                json.dumps({key: value for key, value in fields.items() if value is not None}) + "\n"
            )
    try:
        write_text(path, "".join(lines))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give --predictions another path.") from error


def pack_documents(documents: Iterable[str], tokenizer: Tokenizer) -> tuple[ArrayStream, int]:
    """One stream with end of text between the documents, as in training, and their size in UTF-8 bytes."""
    text_bytes = 0

    def encode_utf8() -> Iterator[bytes]:
        nonlocal text_bytes
        for block in map(str.encode, documents):
            text_bytes += len(block)
            yield block

    separator = np.array([] if tokenizer.eot_id is None else [tokenizer.eot_id], np.uint32)
    bos = np.array(tokenizer.encode_with_bos(""), np.uint32)
    encoded = encode_blocks(tokenizer, encode_utf8())
    parts = [part for ids in encoded for part in (separator, bos, ids.astype(np.uint32))]
    if (count := sum(map(len, parts[1:]))) < 2:
        raise UserError(f"The text has {count} token(s), and the first cannot be predicted. Give more text.")
    return ArrayStream(np.concatenate(parts[1:])), text_bytes


def _open_sources(stored: StoredModel, data: DataConfig, *, yes: bool) -> Callable[[GPT], LossTotals]:
    """A function that scores a model on the text, or on the replies if the rows are conversations."""
    tokenizer = stored.tokenizer
    if tokenizer.chat_template and contains_conversations(data, yes=yes, prefers_text=False):
        require_packing_support(stored.model)
        examples = encode_conversations(data, tokenizer, stored.model.config.block_size, yes=yes)
        return partial(score_examples, examples=examples, byte_lengths=tokenizer.get_byte_lengths())
    stream, text_bytes = pack_documents(read_documents(data.sources, data, yes=yes), tokenizer)
    return _bind_stream(stream, text_bytes, tokenizer)


def _bind_stream(stream: Stream, text_bytes: int, tokenizer: Tokenizer) -> Callable[[GPT], LossTotals]:
    byte_lengths = calibrate_byte_lengths(tokenizer, stream, text_bytes)
    return lambda model: score_stream(model, stream, byte_lengths)


def _open_split(stored: StoredModel, name: str, split: Split) -> Callable[[GPT], LossTotals]:
    remedy = f"Name the text to score: minigpt eval {name} TEXT..."
    if not (directory := stored.data_directory):
        raise UserError(f"{name} has no {SPLIT_NAMES[split]} split beside it. {remedy}")
    missing_split_error = UserError(
        f"The data of {name} has no {SPLIT_NAMES[split]} split. A new run gets one from "
        f"data.{split}_fraction or data.{split}_files. {remedy}"
    )
    if (method := stored.facts.get("method")) in ("dpo", *RL_METHODS):
        raise UserError(
            f"The validation of {method} is not a loss on text; the run's report has it. {remedy}"
        )
    if method == "sft":
        if not (
            examples := open_conversations(directory, stored.facts["data_fingerprint"]).splits.get(split)
        ):
            raise missing_split_error
        return partial(score_examples, examples=examples, byte_lengths=stored.tokenizer.get_byte_lengths())
    dataset = Dataset.open(directory)
    if dataset.tokenizer.fingerprint != stored.tokenizer.fingerprint:
        raise UserError(f"The data in {directory} was made by another tokenizer than the model's. {remedy}")
    # A new split may hold out text that the model was trained on.
    if stored.facts.get("data_fingerprint") not in (None, dataset.fingerprint):
        raise UserError(f"The data in {directory} has changed since the model was trained. {remedy}")
    if len(dataset.split(split)) < 2:
        raise missing_split_error
    return _bind_stream(dataset.split(split), getattr(dataset.manifest.text_bytes, split), stored.tokenizer)


def _apply_precision(model: GPT, precision: str) -> tuple[str, torch.dtype]:
    """The precision's name, and the autocast dtype. Weights are quantized as in sampling."""
    device = model.head.weight.device
    if precision == "int8" or (precision == "fp16" and device.type == "cpu"):
        for module in model.modules():
            if isinstance(module, torch.nn.Linear):  # a new tensor, so a tied embedding stays exact
                module.weight = torch.nn.Parameter(round_weights(module.weight.data, precision))
        return precision, torch.float32
    dtype = select_dtype(device, precision)
    if dtype == torch.bfloat16 and device.type == "cpu" and not has_native_bf16(device):
        log_info("This CPU emulates bf16, which is many times slower than --precision fp32.")
    return get_dtype_name(dtype), dtype
