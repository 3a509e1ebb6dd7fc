"""What `finetune` and `inspect` report about conversations."""

from itertools import groupby
from typing import Any

from minigpt.config.finetune import PREFERENCE_METHODS, RL_METHODS
from minigpt.data.build.summary import Summary, format_table
from minigpt.data.conversations.dataset import ConversationDataset

TARGET_START, TARGET_END = "⟦", "⟧"


def summarize_conversations(dataset: ConversationDataset, example_count: int = 0) -> Summary:
    """With `example_count`, also that many training conversations with their trained tokens marked."""
    metadata, train = dataset.metadata, dataset.splits["train"]
    names = {"train": "train", "val": "validation", "test": "test"}
    counts = ", ".join(f"{dataset.count_rows(split):,} {names[split]}" for split in dataset.splits)
    is_rl = metadata.method in RL_METHODS
    noun = "Pairs" if metadata.method in PREFERENCE_METHODS else "Prompts" if is_rl else "Conversations"
    lines = {noun: f"{metadata.read_count:,} read; {counts}"}
    if metadata.skipped_files:
        lines["Skipped"] = "; ".join(
            f"{len(names):,} {why} ({names[0]})" for why, names in metadata.skipped_files.items()
        )
    if metadata.dropped_counts:
        lines["Dropped"] = "; ".join(
            f"{count:,} {reason} (first: {metadata.dropped_locations[reason][0]})"
            for reason, count in metadata.dropped_counts.items()
        )
    if metadata.truncated_count:
        lines["Truncated"] = f"{metadata.truncated_count:,} at finetune.max_length={metadata.max_length:,}"
    if metadata.new_token_ids:
        lines["Template"] = "the model has no chat template, so it gets ChatML and its tokens"
    lines["Tokens"] = f"{len(train.ids):,} train"
    lines["Tokens"] += (
        "" if is_rl else f", of which {int(train.is_target.sum()):,} are in the trained replies"
    )
    count = min(example_count, len(train))
    examples = [_split_segments(dataset, index * len(train) // count) for index in range(count)]
    data = {
        "conversations": {split: dataset.count_rows(split) for split in dataset.splits},
        "tokens": {split: len(examples.ids) for split, examples in dataset.splits.items()},
        "trained_tokens": {
            split: int(examples.is_target.sum()) for split, examples in dataset.splits.items()
        },
        "dropped": metadata.dropped_counts,
        "dropped_locations": metadata.dropped_locations,
        "truncated": metadata.truncated_count,
        "examples": examples,
    }
    texts = [
        "".join(
            f"{TARGET_START}{part['text']}{TARGET_END}" if part["trained"] else part["text"]
            for part in example
        )
        for example in examples
    ]
    legend = [f"The trained tokens are between {TARGET_START} and {TARGET_END}."] if texts else []
    return Summary(data, "\n\n".join([format_table(lines), *legend, *texts]))


def _split_segments(dataset: ConversationDataset, index: int) -> list[dict[str, Any]]:
    tokens = zip(*dataset.splits["train"].get_conversation(index), strict=True)
    return [
        {"text": dataset.tokenizer.decode([id for id, _ in group]), "trained": bool(is_target)}
        for is_target, group in groupby(tokens, key=lambda token: token[1])
    ]
