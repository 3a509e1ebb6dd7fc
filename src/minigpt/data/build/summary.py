"""The summaries of `prepare` and `tokenize`: an object for --json, and a text table."""

import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import regex

from minigpt.data.dataset import Dataset
from minigpt.data.manifest import DROPPED, LEAKS, MANIFEST, SPLIT_NAMES, Leakage, Manifest, Split
from minigpt.errors import UserError
from minigpt.tokenizer import END_OF_TEXT, Tokenizer, load_gpt2
from minigpt.urls import redact_urls

_SPLIT_METHODS = {
    "document": "whole documents",
    "contiguous": "the end of the text",
    "tails": "the end of each large document",
    "passages": "passages from all of the text, because its end is unlike the rest",
    "inherited": "what the earlier data held out, and a part of any added text",
    "stratified": "a part of each source in data.weights",
    "files": "the files named",
    "lines": "whole lines with all their copies, because the lines of this text repeat",
}
_GPT2_TIMEOUT_SECONDS = 10
_DOMINANT_SHARE = 1 / 3
_WORDS_SHOWN, _WORDS_CONSIDERED = 12, 1000


class Summary(NamedTuple):
    data: dict[str, Any]
    text: str


def summarize_dataset(dataset: Dataset, *, is_stored: bool = True) -> Summary:
    """Unless `is_stored`, the directory is temporary and is not named."""
    manifest = dataset.manifest
    documents, files, tokens, size = manifest.documents, manifest.files, manifest.tokens, manifest.text_bytes
    lines = {"Files": f"{files.read:,} read"} if files.read else {}
    if files.skipped:
        lines["Skipped"] = "; ".join(
            f"{len(n):,} {reason} ({_format_names(n)})" for reason, n in files.skipped.items()
        )
    if files.not_utf8:
        lines["Not UTF-8"] = _format_names(
            f"{name} ({encoding})" for name, encoding in files.not_utf8.items()
        )
    if documents.read:
        lines["Documents"] = f"{documents.read:,} read, {documents.kept:,} kept"
    if documents.dropped:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in documents.dropped.items())
        lines["Dropped"] = f"{reasons} (see {DROPPED})"
    if manifest.boilerplate_bytes:
        lines["Boilerplate"] = f"{manifest.boilerplate_bytes:,} bytes removed"
    total_bytes = max(size.train + size.val + size.test, 1)
    lines["Validation"] = f"{size.val / total_bytes:.1%} of the text: {_SPLIT_METHODS[manifest.split_method]}"
    if template_share := manifest.leakage.template_share:
        lines["Template"] = f"{template_share:.0%} of the words recur throughout, and are in both splits"
    lines |= _describe_leakage(manifest.leakage, "val")
    if manifest.test_method:
        lines["Test"] = f"{size.test / total_bytes:.1%} of the text: {_SPLIT_METHODS[manifest.test_method]}"
        lines |= {
            f"Test {label.lower()}": text
            for label, text in _describe_leakage(manifest.test_leakage, "test").items()
        }
    lines["Tokenizer"] = _describe_vocabulary(manifest)
    test_tokens = f", {tokens.test:,} test" if tokens.test else ""
    lines["Tokens"] = f"{tokens.train:,} train, {tokens.val:,} validation{test_tokens}"
    lines["Tokens"] += f", in {dataset.directory}" * is_stored
    if dominant := _find_dominant_source(dataset):
        lines["Largest"] = f"{dominant['source']} is {dominant['share']:.0%} of the training tokens"
    data = manifest.model_dump(exclude={"recipe", "shards", "checksums", "tokenizer_hash", "has_sources"})
    data["dominant_source"] = dominant
    return Summary(
        {
            **data,
            "bytes_per_token": manifest.bytes_per_token,
            "folder": str(dataset.directory) if is_stored else None,
        },
        format_table(lines),
    )


def _describe_leakage(leakage: Leakage, split: Split) -> dict[str, str]:
    lines = {}
    if leakage.regrouped_documents:
        lines["Groups"] = (
            f"{leakage.regrouped_documents:,} document(s) moved to training, to join related ones"
        )
    if leakage.passages:
        is_moved = leakage.removed_from == split
        action = f"moved from {SPLIT_NAMES[split]} to training" if is_moved else "removed from training"
        lines["Leaks"] = (
            f"{leakage.passages:,} passage(s) ({leakage.bytes:,} bytes) occurred in both splits "
            f"and were {action} (see {LEAKS})"
        )
    return lines


def _find_dominant_source(dataset: Dataset) -> dict[str, Any] | None:
    """The largest training source, if it has over _DOMINANT_SHARE of the tokens and 1.5 times the next."""
    counts = Counter[str]()
    for entry in dataset.iterate_source_ranges():
        if entry.split == "train":
            counts[entry.source] += entry.tokens
    if len(counts) < 2:
        return None
    (name, largest), (_, second) = counts.most_common(2)
    share = largest / counts.total()
    is_dominant = share > _DOMINANT_SHARE and largest >= 1.5 * second
    return {"source": redact_urls(name), "share": share} if is_dominant else None


def summarize_tokenizer(dataset: Dataset) -> Summary:
    """Report the tokenizer's compression and vocabulary use, compared with GPT-2's if that is available."""
    manifest, gpt2 = dataset.manifest, _try_load_gpt2(dataset)
    words = [
        {
            "word": word,
            "tokens": _tokenize_word(dataset.tokenizer, word),
            "gpt2": gpt2 and _tokenize_word(gpt2, word),
        }
        for word in _find_frequent_words(dataset, gpt2)
    ]
    lines = {
        "Tokenizer": _describe_vocabulary(manifest),
        "Bytes a token": f"{manifest.bytes_per_token:.2f}",
        "Ids in use": f"{manifest.vocab_used:.1%}",
    }
    rows = [["|".join(word[key] or []) for key in ("tokens", "gpt2")] for word in words]
    rows.insert(0, ["Frequent words", "GPT-2's tokens" if gpt2 else "(GPT-2's vocabulary is unavailable)"])
    width = max(len(own_tokens) for own_tokens, _ in rows)
    comparison = "\n".join(
        f"{own_tokens:<{width}}  {gpt2_tokens}".rstrip() for own_tokens, gpt2_tokens in rows
    )
    data = {
        "kind": manifest.tokenizer_kind,
        **manifest.model_dump(include={"vocab_size", "vocab_size_asked", "vocab_used"}),
        "bytes_per_token": manifest.bytes_per_token,
        "frequent_words": words,
    }
    return Summary(data, f"{format_table(lines)}\n\n{comparison}")


def _find_frequent_words(dataset: Dataset, gpt2: Tokenizer | None) -> list[str]:
    """Frequent words in evenly spaced samples of the training split. Those that GPT-2 splits come first."""
    stream, counts = dataset.split("train"), Counter[str]()
    sample_length = min(len(stream) // 100 + 1, 5000)
    for start in np.unique(np.linspace(0, len(stream), 100, endpoint=False, dtype=np.int64)).tolist():
        text = dataset.tokenizer.decode(stream.read(start, start + sample_length))
        counts.update(regex.findall(r" ?[\p{L}\p{M}]+", text.replace(END_OF_TEXT, "\n")))
    words = [word for word, _ in counts.most_common(_WORDS_CONSIDERED) if 2 < len(word) < 25]
    if gpt2:
        words.sort(key=lambda word: len(gpt2.encode(word)) == 1 or not word.startswith(" "))
    return words[:_WORDS_SHOWN]


def _tokenize_word(tokenizer: Tokenizer, word: str) -> list[str]:
    return [tokenizer.get_token_bytes(id).decode(errors="backslashreplace") for id in tokenizer.encode(word)]


def _try_load_gpt2(dataset: Dataset) -> Tokenizer | None:
    """Load GPT-2's tokenizer in a daemon thread with a timeout: offline, the Hub retries for minutes."""
    if dataset.manifest.tokenizer_kind == "gpt2":
        return dataset.tokenizer
    results: list[Tokenizer] = []

    def load_tokenizer() -> None:
        with suppress(UserError):
            results.append(load_gpt2())

    thread = threading.Thread(target=load_tokenizer, daemon=True)
    thread.start()
    thread.join(_GPT2_TIMEOUT_SECONDS)
    return results[0] if results else None


def _describe_vocabulary(manifest: Manifest) -> str:
    text = f"{manifest.tokenizer_kind}, {manifest.vocab_size:,} ids"
    if manifest.vocab_size < (manifest.vocab_size_asked or 0):
        text += f" ({manifest.vocab_size_asked:,} were asked for, but the text ran out of pairs to merge)"
    return text


def _format_names(names: Iterable[str], max_count: int = 3) -> str:
    listed = list(names)
    return ", ".join(listed[:max_count]) + (
        f" and {len(listed) - max_count:,} more in {MANIFEST}" * (len(listed) > max_count)
    )


def format_table(lines: dict[str, str]) -> str:
    width = max(map(len, lines))
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines.items())
