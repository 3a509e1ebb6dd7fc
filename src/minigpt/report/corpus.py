"""The report's corpus sections: a tokenized passage, and examples of dropped documents."""

import functools
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any

from minigpt import hub
from minigpt.data import Dataset
from minigpt.data.inspection import read_dropped_entries
from minigpt.errors import UserError
from minigpt.report.spans import TokenSpan, split_graphemes, tokenize_spans
from minigpt.source_names import get_source_name
from minigpt.tokenizer import Tokenizer
from minigpt.tokenizer.pretrained import GPT2
from minigpt.urls import redact_urls

_EXCERPT_GRAPHEMES = 240


def compare_tokenizers(tokenizer: Tokenizer, text: str) -> dict[str, list[TokenSpan]]:
    """The start of `text` under the run's tokenizer, and under GPT-2's if that is cached."""
    excerpt = "".join(split_graphemes(text[: 20 * _EXCERPT_GRAPHEMES])[:_EXCERPT_GRAPHEMES])
    if excerpt != text and " " in excerpt[-20:]:
        excerpt = excerpt.rpartition(" ")[0]
    tokenizations = {"This run": tokenize_spans(tokenizer, excerpt)}
    if (path := hub.find_cached_file(GPT2, "tokenizer.json")) and tokenizer.kind != "gpt2":
        with suppress(UserError):
            tokenizations["GPT-2"] = _tokenize_with_file(path, excerpt)
    return tokenizations


@functools.lru_cache(maxsize=4)  # the runs of a sweep show the same text
def _tokenize_with_file(tokenizer_path: Path, text: str) -> list[TokenSpan]:
    return tokenize_spans(Tokenizer.load(tokenizer_path), text)


def read_dropped_examples(dataset: Dataset) -> dict[str, list[dict[str, str]]]:
    """For each reason, the first few documents that were dropped for it."""
    examples: dict[str, list[dict[str, str]]] = defaultdict(list)
    for entry in read_dropped_entries(dataset):
        locations = {"location": _format_location(entry), "matched": _format_location(entry.get("matched"))}
        examples[entry["reason"]].append(locations | {"excerpt": entry["excerpt"]})
    return dict(examples)


def _format_location(location: Any) -> str:
    if isinstance(location, dict) and "source" in location:
        line = location.get("line", 1)
        return get_source_name(location["source"]) + (f", line {line:,}" if line > 1 else "")
    return redact_urls(location) if isinstance(location, str) else ""
