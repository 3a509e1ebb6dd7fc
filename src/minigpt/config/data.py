"""Settings that determine the tokens in the shards."""

# ruff: noqa: RUF012 (pydantic copies a default that is a list)

__lazy_modules__ = ["regex"]

from typing import Annotated, Literal, Self

import regex
from pydantic import Field, field_validator, model_validator

from minigpt.config.limits import Seed, StringList
from minigpt.config.section import Auto, Section

Sampling = Literal["sequential", "shifted", "random"]


class DataConfig(Section):
    sources: StringList = []
    """Files, directories, globs or URLs."""
    exclude: StringList = []
    """Glob patterns of files to exclude, such as tests/*. One that starts with ! reads skipped files."""
    dir: str | None = None
    """The directory of the shards; by default RUN/data. Runs can share one."""
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = "auto"
    """The file format; auto selects it by each file's extension."""
    text_field: Annotated[str, Field(min_length=1)] = "text"
    """The field that holds a row's text: a name, a path such as messages.content, or a column number."""
    template: Annotated[str, Field(min_length=1)] | None = None
    """Builds one document from several fields of a row, such as "Q: {question} A: {answer}"."""
    group_by: Annotated[str, Field(min_length=1)] | None = None
    """A field; consecutive rows with the same value in it are one document."""
    remove_patterns: StringList = []
    """Regular expressions whose matches are removed from every document."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The delimiter between documents within one text file, such as <|endoftext|>."""
    encoding: str = "auto"
    """The encoding of text files; auto detects it for each file."""
    quality: list[Literal["length", "symbols", "repetition", "boilerplate"]] = []
    """Quality filters for web text, from: length, symbols, repetition, boilerplate."""
    languages: StringList = []
    """Keep only documents in these languages, such as [en, hi]; empty keeps all."""
    dedup: Literal["near", "exact", "none"] = "near"
    """Which duplicate documents to drop."""
    decontaminate: StringList = []
    """Benchmark files; documents that overlap them are dropped."""
    split: Literal["auto", "document", "contiguous"] = "auto"
    """Hold out whole documents, or the end of the text."""
    split_seed: Seed = 0
    """The seed of the validation split, which is independent of the training seed."""
    val_fraction: Annotated[float, Field(gt=0, lt=1)] | Auto = "auto"
    """The fraction of the text that is held out for validation."""
    val_files: StringList = []
    """Paths, or glob patterns among the sources, that are the validation split."""
    test_fraction: Annotated[float, Field(ge=0, lt=1)] = 0
    """The fraction of the text that is held out as a test split, which only eval --split test reads."""
    test_files: StringList = []
    """Paths, or glob patterns among the sources, that are the test split."""
    leak_words: Annotated[int, Field(ge=0, le=200)] = 20
    """No passage of this many words may occur in both splits; 0 disables the check."""
    weights: dict[Annotated[str, Field(min_length=1)], Annotated[float, Field(gt=0)]] = {}
    """Glob patterns of sources, each with its relative share of the training tokens: {books: 3, code: 1}."""
    sampling: Sampling = "sequential"
    """Shuffled windows without overlap; the same at a new offset each epoch (shifted); or random."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, encoding: str) -> str:
        try:
            "a".encode("utf-8" if encoding == "auto" else encoding)
        except LookupError:
            raise ValueError("not an encoding; use auto, or a name such as utf-8, utf-16 or cp1252") from None
        return encoding

    @field_validator("remove_patterns")
    @classmethod
    def _validate_patterns(cls, patterns: list[str]) -> list[str]:
        for pattern in patterns:
            try:
                regex.compile(pattern)
            except (regex.error, RecursionError) as error:
                raise ValueError(f"{pattern!r} is not a valid regular expression: {error}") from None
        return patterns

    @field_validator("leak_words")
    @classmethod
    def _validate_leak_words(cls, word_count: int) -> int:
        if 0 < word_count < 5:
            raise ValueError("any two texts share phrases this short; use 5 or more, or 0 for no check")
        return word_count

    @model_validator(mode="after")
    def _validate_fractions(self) -> Self:
        if self.test_fraction + (0 if self.val_fraction == "auto" else self.val_fraction) >= 1:
            raise ValueError("test_fraction and val_fraction leave no training text; lower one")
        return self


class TokenizerConfig(Section):
    kind: Literal["char", "bpe", "hf", "gpt2", "file"] = "bpe"
    """Characters, minigpt's BPE, the `tokenizers` library's BPE, GPT-2's vocabulary, or an existing file."""
    vocab_size: Annotated[int, Field(ge=257, le=1_000_000)] = 8192
    """The number of ids that bpe and hf learn, end of text included."""
    pattern: Literal["auto", "qwen35", "gpt2"] = "auto"
    """The pre-tokenizer regex of bpe and hf; auto is qwen35 for bpe and gpt2 for hf."""
    path: str | None = None
    """For kind file, or gpt2 offline: a tokenizer.json, a directory with one, or a Hugging Face model id."""

    @model_validator(mode="after")
    def _validate_path(self) -> Self:
        if self.kind == "file" and not self.path:
            raise ValueError("kind file needs tokenizer.path: a tokenizer.json, a directory or a model id")
        if self.path and self.kind not in ("file", "gpt2"):
            raise ValueError(f"kind {self.kind} would ignore tokenizer.path; set tokenizer.kind=file")
        return self
