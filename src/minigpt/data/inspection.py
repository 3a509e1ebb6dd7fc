"""`inspect`: the tokens of each source and split, what was left out and why, and decoded examples."""

import json
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from typing import Any

from minigpt.data.build.summary import Summary, summarize_dataset
from minigpt.data.dataset import Dataset
from minigpt.data.manifest import DROPPED, SPLIT_NAMES, SPLITS, Split
from minigpt.urls import redact_urls

_MAX_TEXT_ROWS = 30  # in each table of the text; --json lists all sources and skipped files
_EXAMPLE_BYTES, _EXAMPLES_PER_SPLIT = 300, 3
_DROPPED_PER_REASON = 3
_MAX_SCANNED_LINES = 50_000  # a web corpus drops millions of documents


def inspect_dataset(dataset: Dataset, *, is_stored: bool = True) -> Summary:
    summary, skipped = summarize_dataset(dataset, is_stored=is_stored), dataset.manifest.files.skipped
    sources, dropped = count_source_tokens(dataset), read_dropped_entries(dataset)
    examples = [example for split in SPLITS for example in _decode_examples(dataset, split)]
    skipped_lines = [
        f"{reason}: {name}" for reason, names in skipped.items() for name in names[:_MAX_TEXT_ROWS]
    ]
    dropped_lines = [
        f"{entry['reason']}: {entry['source']}, line {entry['line']:,}: {entry['excerpt'][:60]!r}"
        for entry in dropped
    ]
    sections = {
        "Tokens by source": _format_sources(dataset, sources),
        f"Skipped files (up to {_MAX_TEXT_ROWS} for each reason)": skipped_lines,
        f"Dropped documents (up to {_DROPPED_PER_REASON} for each reason)": dropped_lines,
    }
    blocks = [redact_urls("\n  ".join([title, *lines])) for title, lines in sections.items() if lines]
    for example in examples:
        origin = f", from {example['source']}" if example["source"] else ""
        title = f"Example of {SPLIT_NAMES[example['split']]} text{origin}"
        blocks.append("\n  | ".join([title, *example["text"].splitlines()]))
    data = summary.data | {"sources": sources, "dropped_examples": dropped, "examples": examples}
    return Summary(data, "\n\n".join([summary.text, *blocks]))


def count_source_tokens(dataset: Dataset) -> list[dict[str, Any]]:
    """Each source with its token count in each split, the largest first."""
    counts: dict[str, dict[Split, int]] = defaultdict(lambda: dict.fromkeys(SPLITS, 0))
    for entry in dataset.iterate_source_ranges():
        counts[entry.source][entry.split] += entry.tokens
    names = sorted(counts, key=lambda name: -sum(counts[name].values()))
    return [{"source": redact_urls(name), "tokens": counts[name]} for name in names]


def read_dropped_entries(dataset: Dataset) -> list[dict[str, Any]]:
    """The first few lines of dropped.jsonl for each reason."""
    entries: dict[str, list[dict[str, Any]]] = defaultdict(list)
    with suppress(OSError, ValueError), (dataset.directory / DROPPED).open("rb") as file:
        for entry in map(json.loads, islice(file, _MAX_SCANNED_LINES)):
            if len(entries[entry["reason"]]) < _DROPPED_PER_REASON:
                entries[entry["reason"]].append(entry)
    return [entry for group in entries.values() for entry in group]


def _decode_examples(dataset: Dataset, split: Split) -> list[dict[str, Any]]:
    """Evenly spaced passages, so that a source is represented in proportion to its tokens."""
    stream, length = dataset.split(split), round(_EXAMPLE_BYTES / dataset.manifest.bytes_per_token)
    count = min(_EXAMPLES_PER_SPLIT, -(-len(stream) // length))
    passages: dict[int, tuple[str | None, int]] = {
        index * len(stream) // count: (None, len(stream)) for index in range(count)
    }
    for entry in dataset.iterate_source_ranges():
        for start in passages:
            if entry.split == split and entry.start <= start < entry.start + entry.tokens:
                passages[start] = redact_urls(entry.source), entry.start + entry.tokens
    return [
        {
            "split": split,
            "source": source,
            "text": dataset.tokenizer.decode(stream.read(start, min(start + length, stop))),
        }
        for start, (source, stop) in passages.items()
    ]


def _format_sources(dataset: Dataset, sources: list[dict[str, Any]]) -> list[str]:
    if not sources:
        return ["Not recorded in data of format version 1. To see them, inspect the text."]
    splits = [split for split in SPLITS if len(dataset.split(split))]
    total = sum(len(dataset.split(split)) for split in splits)
    names = [source["source"] for source in sources]
    root = names[0]
    while root and not (root.endswith("/") and all(name.startswith(root) for name in names)):
        root = root[:-1]
    header = "".join(f"{SPLIT_NAMES[split]:>15}" for split in splits)
    lines = [f"{'share':>6}{header}  source{root and f' in {root}'}"]
    for source in sources[:_MAX_TEXT_ROWS]:
        counts = "".join(f"{source['tokens'][split]:>15,}" for split in splits)
        share = sum(source["tokens"].values()) / total
        lines.append(f"{share:>6.1%}{counts}  {source['source'].removeprefix(root)}")
    if len(sources) > _MAX_TEXT_ROWS:
        lines.append(f"and {len(sources) - _MAX_TEXT_ROWS:,} smaller sources, which --json lists")
    return lines
