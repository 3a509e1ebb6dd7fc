"""Loading pretrained tokenizers: tokenizer.kind=gpt2 and tokenizer.kind=file."""

from contextlib import suppress
from pathlib import Path

from tokenizers import models

from minigpt import hub, storage
from minigpt.errors import UserError
from minigpt.tokenizer.bytelevel import END_OF_TEXT, build_byte_level_tokenizer
from minigpt.tokenizer.tokenizer import Tokenizer

GPT2 = "openai-community/gpt2"
_VOCABULARY_FILES = ("vocab.json", "merges.txt")


def load_pretrained(name: str) -> Tokenizer:
    """The tokenizer of a tokenizer.json, a run, data or model directory, or a Hugging Face model id."""
    path = Path(name).expanduser()
    for file in (path, *(path / directory / "tokenizer.json" for directory in ("", "model", "data"))):
        if file.is_file():
            return Tokenizer.load(file)
    if path.suffix == ".json":
        raise UserError(f"There is no file {name}. Set tokenizer.path to a tokenizer.json that exists.")
    return Tokenizer.load(hub.fetch_file(name, "tokenizer.json"))


def load_gpt2_files(name: str, *, with_added_tokens: bool = True) -> Tokenizer:
    """Build a tokenizer from the vocab.json, merges.txt and added_tokens.json of a directory or model id."""
    try:
        vocab, merges = (str(hub.fetch_file(name, filename)) for filename in _VOCABULARY_FILES)
    except hub.MissingFile as error:
        raise UserError(
            f"{name} has no tokenizer.json, nor a readable vocab.json and merges.txt. Copy them there."
        ) from error
    try:
        backend = build_byte_level_tokenizer(models.BPE.from_file(vocab, merges), "gpt2")
    except Exception as error:  # the library raises nothing more specific
        raise UserError(f"{vocab} or {merges} is damaged ({error}). Copy them again.") from error
    if with_added_tokens:
        with suppress(hub.MissingFile):
            path = hub.fetch_file(name, "added_tokens.json")
            added_ids = storage.parse_json(path.read_bytes(), dict[str, int], path)
            backend.add_tokens(sorted(added_ids, key=added_ids.__getitem__))
    if backend.token_to_id(END_OF_TEXT) is not None:
        backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)


def load_gpt2(name: str | None = None) -> Tokenizer:
    """OpenAI's GPT-2 vocabulary, from Hugging Face or from a copy, which may be vocab.json and merges.txt."""
    if name and all(hub.find_cached_file(name, filename) for filename in _VOCABULARY_FILES):
        tokenizer = load_gpt2_files(name, with_added_tokens=False)
    else:
        tokenizer = load_pretrained(name or GPT2)
    if tokenizer.kind != "gpt2":
        raise UserError(f"{name or GPT2} is not GPT-2's vocabulary. To use it, set tokenizer.kind=file.")
    return tokenizer
