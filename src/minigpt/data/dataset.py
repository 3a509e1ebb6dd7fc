"""A prepared data directory, opened for reading."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import tokenizers
import xxhash

from minigpt.data.manifest import MANIFEST, SOURCES, SPLITS, TOKENIZER, Manifest, SourceRange, Split
from minigpt.data.shards import Shard, TokenStream, count_blocks, get_token_dtype
from minigpt.errors import UserError
from minigpt.tokenizer import Tokenizer

# Verifying a shard of this size takes about 10 ms. Damage found on opening lets `prepare` rebuild the data.
_VERIFY_ON_OPEN_TOKENS = 2**25


@dataclass(repr=False, eq=False)
class Dataset:
    directory: Path
    manifest: Manifest
    _streams: dict[Split, TokenStream]
    _tokenizer_json: bytes

    @classmethod
    def open(cls, directory: str | Path) -> "Dataset":
        """Open all files immediately, so that a later `prepare` cannot change what is read."""
        directory = Path(directory)
        if not (directory / MANIFEST).is_file():
            raise UserError(f"There is no prepared data in {directory}. Name the text: minigpt prepare TEXT")
        manifest = Manifest.load(directory / MANIFEST)
        try:
            streams = {split: _open_split(directory, manifest, split) for split in SPLITS}
            tokenizer_json = (directory / TOKENIZER).read_bytes()
            if manifest.tokenizer_hash != xxhash.xxh3_128_hexdigest(tokenizer_json):
                raise ValueError(f"{TOKENIZER} is not the one that made the shards")
            if manifest.has_sources:
                (directory / SOURCES).stat()
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"The data in {directory} is damaged ({error}). Prepare it again.") from error
        return cls(directory, manifest, streams, tokenizer_json)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(tokenizers.Tokenizer.from_buffer(self._tokenizer_json))

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    def split(self, name: Split) -> TokenStream:
        return self._streams[name]

    def iterate_source_ranges(self) -> Iterator[SourceRange]:
        """The source of every token, in order. Data of format version 1 yields nothing."""
        if not self.manifest.has_sources:
            return
        path, token_count = self.directory / SOURCES, 0
        try:
            with path.open("rb") as file:
                for line in file:
                    entry = SourceRange(**json.loads(line))
                    token_count += entry.tokens
                    yield entry
            if token_count != sum(map(len, self._streams.values())):
                raise ValueError(f"it covers {token_count:,} tokens")
        except (OSError, ValueError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error}). Delete it, and prepare the data again.") from error


def _open_split(directory: Path, manifest: Manifest, split: Split) -> TokenStream:
    shards = []
    for name, length in manifest.shards.get(split, {}).items():
        shard = Shard(directory / name, manifest.vocab_size, manifest.checksums[name])
        if shard.tokens.shape != (length,) or shard.tokens.dtype != get_token_dtype(manifest.vocab_size):
            raise ValueError(f"{name} does not hold the {length:,} tokens that {MANIFEST} lists")
        if length <= _VERIFY_ON_OPEN_TOKENS:
            shard.verify_blocks(range(count_blocks(length)))
        shards.append(shard)
    return TokenStream(split, shards)
