"""A tokenizer in an export's terms. llama.cpp has the split patterns built in, and a GGUF file names one."""

from dataclasses import dataclass
from typing import Any

from minigpt.errors import UserError
from minigpt.tokenizer import PATTERNS, Tokenizer
from minigpt.tokenizer.bytelevel import bytes_to_unicode, list_split_patterns

NORMAL, CONTROL, USER_DEFINED, UNUSED = 1, 3, 4, 5  # GGUF's token types

_QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# By a tokenizer's split patterns and its `ignore_merges` flag, llama.cpp's name for its pre-tokenizer.
LLAMA_CPP_PATTERNS = {
    ((PATTERNS["gpt2"],), False): "gpt-2",
    ((PATTERNS["qwen35"],), False): "qwen35",
    ((_QWEN2_PATTERN,), False): "qwen2",
    ((_QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),), True): "llama-bpe",
    ((r"\p{N}", PATTERNS["gpt2"]), False): "smollm",
}


@dataclass(frozen=True)
class Vocabulary:
    pre_tokenizer: str
    tokens: list[str]
    types: list[int]
    merges: list[str]


def get_special_ids(tokenizer: Tokenizer) -> dict[str, int]:
    """The ids of `bos_token`, `eos_token` and the like. End of text stands in for unnamed ones."""
    named_ids = {
        name: tokenizer.backend.token_to_id(token)
        for name, token in tokenizer.settings.special_tokens.items()
    }
    # A template may print `bos_token`, so a model with one gets no default for it.
    ids = {"bos_token": None if tokenizer.chat_template else tokenizer.eot_id, "eos_token": tokenizer.eot_id}
    ids |= {name: id for name, id in named_ids.items() if id is not None}
    ids.setdefault("pad_token", ids["eos_token"] if tokenizer.eot_id is None else tokenizer.eot_id)
    return {name: id for name, id in ids.items() if id is not None}


def list_stop_ids(tokenizer: Tokenizer) -> list[int]:
    """Every id that ends generation, with that of `eos_token` first."""
    eos_id = get_special_ids(tokenizer).get("eos_token")
    return sorted(tokenizer.stop_ids, key=lambda id: (id != eos_id, id))


def build_gguf_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    added = {token["id"]: token for token in tokenizer.spec["added_tokens"]}
    ids = range(tokenizer.vocab_size)
    tokens = [tokenizer.backend.id_to_token(id) or "" for id in ids]
    types = [NORMAL if token else UNUSED for token in tokens]
    for id, token in added.items():
        types[id] = CONTROL if token["special"] else USER_DEFINED
    if tokenizer.kind == "char":
        # Byte-level BPE whose merges only assemble characters. llama.cpp skips a character that has no id.
        tokens = [
            token if id in added else bytes_to_unicode(token.encode()) for id, token in enumerate(tokens)
        ]
        characters = [token for id, token in enumerate(tokens) if id not in added]
        pairs = (f"{token[:index]} {token[index]}" for token in characters for index in range(1, len(token)))
        pre_tokenizer, merges = "qwen2", list(dict.fromkeys(pairs))  # no pattern splits a character
    else:
        pre_tokenizer = _get_pre_tokenizer_name(tokenizer.spec)
        merges = [" ".join(merge) for merge in tokenizer.spec["model"]["merges"]]
    tokens = [token or f"[unused {id}]" for id, token in enumerate(tokens)]
    # llama.cpp requires at least one merge. Byte 0xFF never occurs in UTF-8, so this one never applies.
    return Vocabulary(pre_tokenizer, tokens, types, merges or [" ".join(bytes_to_unicode(b"\xff\xff"))])


def _get_pre_tokenizer_name(spec: dict[str, Any]) -> str:
    model, patterns = spec["model"], list_split_patterns(spec["pre_tokenizer"])
    is_byte_level = patterns or (spec["decoder"] or {}).get("type") == "ByteLevel"
    if model["type"] != "BPE" or not is_byte_level:
        problem = f"is a {model['type']} model that does not work on bytes"
    elif any(model.get(key) for key in ("dropout", "continuing_subword_prefix", "end_of_word_suffix")):
        problem = "has subword affixes or BPE dropout"
    elif spec["normalizer"] not in (None, {"type": "NFC"}):  # training text is NFC anyway
        problem = f"rewrites text with a {spec['normalizer']['type']} normalizer"
    elif name := LLAMA_CPP_PATTERNS.get((patterns, bool(model.get("ignore_merges")))):
        return name
    else:
        problem = "splits text by a pattern that minigpt has no llama.cpp name for"
    raise UserError(
        f"This model's tokenizer {problem}, so llama.cpp would give other ids. "
        "Use --to hf, or train with tokenizer.kind bpe, hf, gpt2 or char."
    )
