"""Shared by the byte-level tokenizers: pre-tokenization patterns and the byte-to-Unicode mapping."""

from typing import Any

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

END_OF_TEXT = "<|endoftext|>"

# Merges never cross the boundary between two pre-tokens. The names are llama.cpp's.
PATTERNS = {
    "gpt2": r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
    # Keeps combining marks (\p{M}) with their letters; GPT-2's pattern splits Hindi at every vowel sign.
    "qwen35": (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
        r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    ),
}

# tokenizer.json stores a printable byte as itself, and maps the others to code points from U+0100 on.
_UNPRINTABLE_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_BYTE_TO_CODE_POINT = {byte: 0x100 + index for index, byte in enumerate(_UNPRINTABLE_BYTES)}
_CODE_POINT_TO_BYTE = {code_point: byte for byte, code_point in _BYTE_TO_CODE_POINT.items()}


def bytes_to_unicode(token: bytes) -> str:
    return token.decode("latin-1").translate(_BYTE_TO_CODE_POINT)


def unicode_to_bytes(token: str) -> bytes:
    return token.translate(_CODE_POINT_TO_BYTE).encode("latin-1")


def build_byte_level_tokenizer(model: models.BPE, pattern: str) -> tokenizers.Tokenizer:
    """Combine `model` with the byte-level pre-tokenizer for `pattern` and the byte-level decoder."""
    backend = tokenizers.Tokenizer(model)
    # GPT-2's pattern is built into the ByteLevel step.
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern == "gpt2")
    split = pre_tokenizers.Split(tokenizers.Regex(PATTERNS[pattern]), behavior="isolated")
    backend.pre_tokenizer = to_bytes if pattern == "gpt2" else pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def list_split_patterns(pre_tokenizer: dict[str, Any] | None) -> tuple[str, ...]:
    """The regular expressions that the `pre_tokenizer` of a tokenizer.json splits by, in order.

    Empty unless it consists of regular-expression splits followed by one ByteLevel step.
    """
    steps = pre_tokenizer.get("pretokenizers", [pre_tokenizer]) if pre_tokenizer else []
    if not steps or steps[-1].get("type") != "ByteLevel":
        return ()
    patterns = []
    for step in steps:
        match step:
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": regex} if step is steps[-1]:
                patterns += [PATTERNS["gpt2"]] if regex else []
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(r"\p{N}")
            case _:
                return ()
    return tuple(patterns)
