"""manifest.json: the contents of a data directory, its inputs, and what the filters dropped."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypedDict

from pydantic import BaseModel, Field, ValidationError

from minigpt import storage
from minigpt.config import DataConfig, TokenizerConfig
from minigpt.data.ingest.remote.download import is_url
from minigpt.data.shards import count_blocks
from minigpt.errors import UserError

FORMAT_VERSION = 2
MANIFEST, TOKENIZER, DROPPED, LEAKS = "manifest.json", "tokenizer.json", "dropped.jsonl", "leaks.jsonl"
SOURCES, HISTORY = "sources.jsonl", "splits.npz"
SHARD_NAME = r"^(train|val|test)-\d{5}\.npy$"

Split = Literal["train", "val", "test"]
SPLITS: tuple[Split, ...] = ("train", "val", "test")
SPLIT_NAMES: dict[Split, str] = {"train": "training", "val": "validation", "test": "test"}
SplitMethod = Literal[
    "document", "contiguous", "tails", "passages", "files", "lines", "inherited", "stratified"
]


class SplitCounts(BaseModel):
    train: int = 0
    val: int = 0
    test: int = 0


class SourceRange(NamedTuple):
    """A line of sources.jsonl: consecutive tokens of a split that come from one source."""

    source: str
    split: Split
    start: int
    tokens: int


class Documents(BaseModel):
    read: int = 0
    kept: int = 0
    dropped: dict[str, int] = {}
    """By reason. dropped.jsonl has a line for each."""


class Files(BaseModel):
    read: int = 0
    skipped: dict[str, list[str]] = {}
    """By reason, the files and directories that were not read."""
    not_utf8: dict[str, str] = {}
    """The encoding that each such file was read in."""


class Leakage(BaseModel):
    """The passages that occurred in both splits. leaks.jsonl has a line for each."""

    passages: int = 0
    bytes: int = 0
    removed_from: Split = "val"
    regrouped_documents: int = 0
    """Documents moved from validation to training, to keep related documents in one split."""
    template_share: float = 0.0
    """The share of the words that belong to a template, which stays in both splits."""

    def __add__(self, other: "Leakage") -> "Leakage":
        return Leakage(
            passages=self.passages + other.passages,
            bytes=self.bytes + other.bytes,
            removed_from=other.removed_from if other.passages else self.removed_from,
            regrouped_documents=self.regrouped_documents + other.regrouped_documents,
            template_share=other.template_share,
        )


class Recipe(BaseModel):
    """The cache key: everything that the shards depend on. They are reused while it is unchanged."""

    sources: list[str]
    settings: dict[str, Any]
    files: dict[str, str]
    """For each local file, its size, mtime and ctime."""
    has_texts: bool
    """Whether documents came from a Python iterable."""
    parent_fingerprint: str | None = None
    """The data of train.init_from, whose split is inherited."""


def get_recipe_settings(data: DataConfig, tokenizer: TokenizerConfig) -> dict[str, Any]:
    """The settings that determine the shards. Local sources are identified by file, not by argument."""
    unused = {"path"} if tokenizer.kind in ("bpe", "hf") else {"path", "pattern"}
    tokenizer_settings = tokenizer.model_dump(exclude={"vocab_size", *unused})
    return get_data_settings(data) | {f"tokenizer.{key}": value for key, value in tokenizer_settings.items()}


def get_data_settings(data: DataConfig) -> dict[str, Any]:
    settings = data.model_dump(exclude={"dir", "sampling"})
    settings["sources"] = sorted(source for source in data.sources if is_url(source))
    settings["weights"] = sorted(data.weights)  # the split depends on the patterns, and not on their weights
    return {f"data.{key}": value for key, value in settings.items()}


class Provenance(BaseModel):
    """Statistics of reading, filtering and splitting, before tokenization."""

    documents: Documents = Documents()
    files: Files = Files()
    boilerplate_bytes: int = 0
    """Bytes removed: Project Gutenberg headers and licences, and lines matching the boilerplate rule."""
    split_method: SplitMethod = "contiguous"
    leakage: Leakage = Leakage()
    test_method: SplitMethod | None = None
    test_leakage: Leakage = Leakage()


class _Header(TypedDict):
    format_version: int


class Manifest(Provenance):
    fingerprint: str
    """A hash of the tokenizer and of each split's tokens."""
    tokenizer_kind: str
    tokenizer_hash: str
    """The hash of tokenizer.json, to detect its replacement."""
    vocab_size: int
    vocab_size_asked: int | None
    """For bpe and hf. Larger than `vocab_size` if the text ran out of pairs to merge."""
    vocab_used: float
    """The fraction of the ids that occur in the shards."""
    tokens: SplitCounts
    text_bytes: SplitCounts
    shards: dict[Split, dict[Annotated[str, Field(pattern=SHARD_NAME)], int]]
    """For each split, its files in order, with the tokens in each."""
    checksums: dict[str, list[int]]
    """For each shard, the XXH3 hash of each block of 2**20 tokens. The lists are empty for version 1."""
    recipe: Recipe
    has_sources: bool = True
    """Whether sources.jsonl and splits.npz belong to the data. Version 1 has neither."""

    @property
    def shard_lengths(self) -> dict[str, int]:
        return {name: length for shards in self.shards.values() for name, length in shards.items()}

    @property
    def bytes_per_token(self) -> float:
        return (self.text_bytes.train + self.text_bytes.val) / (self.tokens.train + self.tokens.val)

    def is_equivalent(self, other: "Manifest") -> bool:
        """Whether both describe the same data, ignoring the fields that format version 1 does not record."""
        exclude: Any = {
            "checksums": True,
            "has_sources": True,
            "leakage": {"regrouped_documents", "template_share"},
        }
        return self.model_dump(exclude=exclude) == other.model_dump(exclude=exclude)

    def save(self, path: Path) -> None:
        storage.write_json(path, self.model_dump(), version=FORMAT_VERSION)

    @classmethod
    def load(cls, path: Path) -> "Manifest":
        """Read a manifest of any supported format version. Migration happens in memory only."""
        try:
            content = storage.parse_json(path.read_bytes(), _Header, path)
            storage.check_version(path, content["format_version"], FORMAT_VERSION)
            if content["format_version"] == 1:
                return cls._migrate_version_1(content)
            manifest = cls.model_validate(content)
        except OSError as error:
            raise UserError(f"{path} is missing or unreadable ({error}).") from error
        except ValidationError as error:
            raise UserError(f"{path} is damaged or was not written by minigpt's prepare.") from error
        for name, token_count in manifest.shard_lengths.items():
            if len(manifest.checksums.get(name, ())) != count_blocks(token_count):
                raise UserError(f"{path} is damaged: it lacks a checksum for each block of {name}.")
        return manifest

    @classmethod
    def _migrate_version_1(cls, content: dict[str, Any]) -> "Manifest":
        """Version 1 has no checksums. Hashing the shards now would verify nothing, so none is added."""
        manifest = cls.model_validate(content | {"checksums": {}, "has_sources": False})
        manifest.recipe.settings = get_data_settings(DataConfig()) | manifest.recipe.settings
        manifest.checksums = {name: [] for name in manifest.shard_lengths}
        return manifest
