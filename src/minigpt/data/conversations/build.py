"""Preparing conversations: deduplicate, tokenize, truncate, and split by prompt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from minigpt.config import DataConfig
from minigpt.config.finetune import RL_METHODS
from minigpt.console import create_progress_bar, log_info
from minigpt.data.conversations.dataset import (
    ConversationDataset,
    ConversationMetadata,
    Examples,
    open_conversations,
)
from minigpt.data.conversations.encode import EncodedRow, UnusableRowError, encode_row
from minigpt.data.conversations.layouts import Message
from minigpt.data.conversations.reader import Location, read_located_rows
from minigpt.data.ingest.inputs import Inputs
from minigpt.data.ingest.sources import MissingSourceError
from minigpt.data.manifest import Split
from minigpt.errors import UserError
from minigpt.tokenizer import Tokenizer

_DEFAULT_VAL_FRACTION, _MAX_DEFAULT_VAL_COUNT = 0.1, 500
_MAX_RL_VAL_COUNT = 64  # each needs completions at every evaluation
_MAX_HELD_OUT_GROUP = 25  # a prompt with more rows, such as a greeting, would dominate a held-out split
_LISTED_LOCATION_COUNT, _SAMPLE_COUNT = 20, 3


@dataclass
class _Conversation:
    row: EncodedRow
    prompt_hash: int
    """Of the first user message, regardless of case and white space. It decides the split."""
    location: Location


def prepare_conversations(
    data: DataConfig,
    directory: Path,
    load_base: Callable[[], tuple[Tokenizer, int]],
    *,
    method: str,
    ignore: Sequence[Path],
    expected_fingerprint: str | None,
    yes: bool,
) -> ConversationDataset:
    """`load_base` returns the starting model's tokenizer and the maximum length.

    A resumed run gives `expected_fingerprint`: its stored data is reused, and any other is refused.
    """
    stored = None
    with suppress(UserError):
        stored = open_conversations(directory, expected_fingerprint) if expected_fingerprint else None
    try:
        inputs = Inputs(data, ignore=ignore)
    except MissingSourceError:
        if stored:
            return stored
        raise
    if stored and stored.metadata.file_stamps == inputs.stamps:
        return stored
    inputs.fetch_files(yes=yes)
    dataset = _build_dataset(inputs, directory, method, *load_base())
    if expected_fingerprint and dataset.fingerprint != expected_fingerprint:
        raise UserError(
            "This run was trained on other data: its conversations or its base model's tokenizer have "
            "changed. Undo that to resume. For a new run, name another directory with -o, or add --overwrite."
        )
    return dataset


def encode_conversations(data: DataConfig, tokenizer: Tokenizer, max_length: int, *, yes: bool) -> Examples:
    """All conversations of `data.sources`, for evaluation."""
    inputs = Inputs(data.model_copy(update={"dedup": "none"}), ignore=())
    inputs.fetch_files(yes=yes)
    conversations, dropped, counts = _tokenize_conversations(inputs, "sft", tokenizer, max_length)
    if dropped or counts["truncated"]:
        causes = [f"{len(rows):,} dropped as {reason}" for reason, rows in dropped.items()]
        causes.append(f"{counts['truncated']:,} truncated")
        log_info(f"Of {counts['read']:,} conversations: {', '.join(causes)}.")
    return _concatenate(conversations)


def _tokenize_conversations(
    inputs: Inputs, method: str, tokenizer: Tokenizer, max_length: int
) -> tuple[list[_Conversation], dict[str, list[Location]], Counter[str]]:
    """The usable conversations, the others' locations by reason, and the counts `read` and `truncated`."""
    conversations, seen = [], set[tuple[int, Split | None]]()
    dropped: dict[str, list[Location]] = defaultdict(list)
    counts: Counter[str] = Counter()
    for location, fields in create_progress_bar(
        "Tokenizing", iterable=read_located_rows(inputs), unit=" rows"
    ):
        counts["read"] += 1
        try:
            row = encode_row(fields, method, tokenizer, max_length)
        except UnusableRowError as error:
            dropped[str(error)].append(location)
            continue
        except UserError as error:
            raise UserError(
                f"{location}: {str(error).rstrip('.')}. Repair or remove the row, or set data.exclude."
            ) from error
        content = b"".join(sequence.ids.tobytes() for sequence in row.sequences) + repr(row.columns).encode()
        if (key := (xxhash.xxh3_64_intdigest(content), location.named_split)) in seen:
            dropped["duplicate"].append(location)
            continue
        if inputs.data.dedup != "none":
            seen.add(key)
        counts["truncated"] += row.is_truncated
        conversations.append(_Conversation(row, _hash_prompt(row.preview, inputs.data.split_seed), location))
    if not conversations:
        causes = ", ".join(f"{len(rows):,} {reason} (first: {rows[0]})" for reason, rows in dropped.items())
        is_too_long = "reply_beyond_max_length" in dropped
        remedy = f" Raise finetune.max_length, which is {max_length:,}." if is_too_long else ""
        raise UserError(f"There are no usable conversations{causes and ': '}{causes}.{remedy}")
    return conversations, dropped, counts


def _build_dataset(
    inputs: Inputs, directory: Path, method: str, base: Tokenizer, max_length: int
) -> ConversationDataset:
    tokenizer, new_token_ids = (base, []) if base.chat_template else base.add_chat_template()
    conversations, dropped, counts = _tokenize_conversations(inputs, method, tokenizer, max_length)
    is_rl = method in RL_METHODS
    splits = _split_by_prompt(
        conversations, inputs.data, dropped, _MAX_RL_VAL_COUNT if is_rl else _MAX_DEFAULT_VAL_COUNT
    )
    samples = {
        each.prompt_hash: each.row.preview
        for each in splits["val"]
        if each.row.sequences[0].is_target.argmax() < max_length - 1  # a preview needs room
    }
    metadata = ConversationMetadata(
        method=method,
        reward_rows={
            split: [(str(each.location), each.row.columns) for each in members]
            for split, members in splits.items()
            if is_rl
        },
        tokenizer_json=tokenizer.backend.to_str(),
        tokenizer_settings=tokenizer.settings,
        base_tokenizer_fingerprint=base.fingerprint,
        new_token_ids=new_token_ids,
        file_stamps=inputs.stamps,
        max_length=max_length,
        read_count=counts["read"],
        truncated_count=counts["truncated"],
        dropped_counts={reason: len(rows) for reason, rows in dropped.items()},
        dropped_locations={
            reason: list(map(str, rows[:_LISTED_LOCATION_COUNT])) for reason, rows in dropped.items()
        },
        skipped_files=inputs.finder.report.skipped,
        held_out_samples=sorted(samples.values(), key=lambda turns: len(str(turns)) > 2000)[:_SAMPLE_COUNT],
    )
    examples = {split: _concatenate(members) for split, members in splits.items() if members}
    return ConversationDataset(directory, metadata, examples)


def _hash_prompt(messages: list[Message], seed: int) -> int:
    prompt = next((message for message in messages if message["role"] == "user"), messages[0])["content"]
    canonical = " ".join(prompt.casefold().split()).rstrip(".!?")
    return xxhash.xxh3_64_intdigest(canonical.encode(errors="surrogatepass"), seed)


def _split_by_prompt(
    conversations: list[_Conversation],
    data: DataConfig,
    dropped: dict[str, list[Location]],
    max_val_count: int,
) -> dict[str, list[_Conversation]]:
    """Prompts with the lowest hashes are for validation and the highest for the test, whatever is added."""
    split_by_hash: dict[int, Split] = {}
    for split in ("val", "test"):  # a prompt in the files of both stays in the test split
        split_by_hash |= {
            each.prompt_hash: split for each in conversations if each.location.named_split == split
        }
    counts = Counter(each.prompt_hash for each in conversations if each.prompt_hash not in split_by_hash)
    hashes = sorted(value for value, count in counts.items() if count <= _MAX_HELD_OUT_GROUP) or sorted(
        counts
    )
    if data.test_fraction and not data.test_files:
        test_hashes = [value for value in hashes if value >= (1 - data.test_fraction) * 2**64] or hashes[-1:]
        split_by_hash |= dict.fromkeys(test_hashes, "test")
        hashes = hashes[: len(hashes) - len(test_hashes)]
    if not data.val_files:
        fraction = data.val_fraction
        if fraction == "auto":
            fraction = min(_DEFAULT_VAL_FRACTION, max_val_count / len(conversations))
        val_hashes = [value for value in hashes[:-1] if value < fraction * 2**64] or hashes[:1]
        split_by_hash |= dict.fromkeys(val_hashes, "val")
    splits: dict[str, list[_Conversation]] = {"train": [], "val": [], "test": []}
    has_named_files = {"train": False, "val": bool(data.val_files), "test": bool(data.test_files)}
    for each in conversations:
        side = split_by_hash.get(each.prompt_hash, "train")
        if each.location.named_split == (side if has_named_files[side] else None):
            splits[side].append(each)
        else:
            dropped["prompt_in_held_out_file"].append(each.location)
    if not splits["train"] or not splits["val"]:
        raise UserError(
            "Training and validation each need a conversation with a prompt of its own, and there is none "
            f"for {'validation' if splits['train'] else 'training'}. Add rows, or change data.val_files."
        )
    return splits


def _concatenate(conversations: list[_Conversation]) -> Examples:
    ids, is_target = zip(
        *(sequence for each in conversations for sequence in each.row.sequences), strict=True
    )
    return Examples(np.concatenate(ids), np.concatenate(is_target), np.cumsum([0, *map(len, ids)]))
