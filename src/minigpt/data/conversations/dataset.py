"""Tokenized conversations, stored as one file that is named by its fingerprint."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
import xxhash
from pydantic import BaseModel

from minigpt import storage
from minigpt.config.finetune import PREFERENCE_METHODS
from minigpt.data.batches import IGNORE_INDEX
from minigpt.data.conversations.layouts import Message
from minigpt.data.conversations.packing import Example
from minigpt.errors import UserError
from minigpt.tokenizer.tokenizer import Tokenizer, TokenizerSettings

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Examples(Sequence[Example]):
    """The conversations of one split, concatenated. A pair is two: the chosen, and then the rejected."""

    ids: np.ndarray
    is_target: np.ndarray
    offsets: np.ndarray
    """Conversation i is `ids[offsets[i] : offsets[i + 1]]`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: Any) -> Any:
        ids, is_target = self.get_conversation(index)
        return Example(ids[:-1], np.where(is_target[1:], ids[1:], IGNORE_INDEX))

    def get_conversation(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        part = slice(self.offsets[index], self.offsets[index + 1])
        return self.ids[part].astype(np.int64), self.is_target[part]

    @property
    def max_length(self) -> int:
        return int(np.diff(self.offsets).max()) - 1


class ConversationMetadata(BaseModel):
    format_version: int = FORMAT_VERSION
    method: str
    tokenizer_json: str
    tokenizer_settings: TokenizerSettings
    base_tokenizer_fingerprint: str
    new_token_ids: list[int]
    """The chat tokens of a model that had no template. They are trained even under LoRA."""
    file_stamps: dict[str, str]
    max_length: int
    read_count: int
    truncated_count: int
    dropped_counts: dict[str, int]
    dropped_locations: dict[str, list[str]]
    """By reason, the first few."""
    skipped_files: dict[str, list[str]]
    held_out_samples: list[list[Message]]
    """A few validation conversations, up to their first reply."""
    reward_rows: dict[str, list[tuple[str, dict[str, Any]]]]
    """For grpo and ppo: by split, each row's location and columns."""


@dataclass
class ConversationDataset:
    directory: Path
    metadata: ConversationMetadata
    splits: dict[str, Examples]
    """train, val, and test if there is one."""
    is_saved: bool = False

    @cached_property
    def tokenizer(self) -> Tokenizer:
        backend = tokenizers.Tokenizer.from_str(self.metadata.tokenizer_json)
        return Tokenizer(backend, self.metadata.tokenizer_settings)

    def count_rows(self, split: str) -> int:
        return len(self.splits[split]) // (2 if self.metadata.method in PREFERENCE_METHODS else 1)

    def select_rows(self, split: str, max_tokens: int | None) -> list[int]:
        """Evenly spaced rows of about `max_tokens` tokens in all, and at least one."""
        count = total = self.count_rows(split)
        if max_tokens is not None:
            count = min(total, max(1, total * max_tokens // len(self.splits[split].ids)))
        return [index * total // count for index in range(count)]

    @cached_property
    def fingerprint(self) -> str:
        digest = xxhash.xxh3_128(
            f"{self.metadata.method} {self.tokenizer.fingerprint} {self.tokenizer.chat_template}".encode()
        )
        for array in self._list_arrays().values():
            digest.update(array.data)
        for rows in self.metadata.reward_rows.values():
            digest.update(json.dumps([columns for _, columns in rows]).encode())
        return digest.hexdigest()

    def save_file(self) -> None:
        if self.is_saved:
            return
        metadata = np.frombuffer(json.dumps(self.metadata.model_dump()).encode(), np.uint8)
        # Ranks, and runs that share data.dir, may write the same file at once.
        with (
            storage.hold_lock(self.directory / ".minigpt-lock", on_busy=lambda: None),
            storage.write_atomically(get_conversation_path(self.directory, self.fingerprint)) as partial,
        ):
            np.savez(partial, metadata=metadata, **self._list_arrays())

    def _list_arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{split}_{name}": array
            for split, examples in self.splits.items()
            for name, array in vars(examples).items()
        }


def get_conversation_path(directory: Path, fingerprint: str) -> Path:
    return directory / f"conversations-{fingerprint[:16]}.npz"


def open_conversations(directory: Path, fingerprint: str) -> ConversationDataset:
    path = get_conversation_path(directory, fingerprint)
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:  # zip verifies each CRC
            fields = json.loads(arrays["metadata"].tobytes())
            storage.check_version(path, fields["format_version"], FORMAT_VERSION)
            names = ("ids", "is_target", "offsets")
            splits = {
                split: Examples(*(arrays[f"{split}_{name}"] for name in names))
                for split in ("train", "val", "test")
                if split != "test" or "test_ids" in arrays
            }
        return ConversationDataset(
            directory, ConversationMetadata.model_validate(fields), splits, is_saved=True
        )
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is missing or damaged ({error}). Run minigpt finetune again.") from error
