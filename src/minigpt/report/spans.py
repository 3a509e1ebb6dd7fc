"""Displayable spans of tokens. A token that ends inside a character cannot be rendered alone."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import regex

from minigpt.console import escape_control_characters
from minigpt.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenSpan:
    """The shortest sequence of consecutive tokens that decodes to complete grapheme clusters."""

    text: str
    ids: list[int]


def split_graphemes(text: str) -> list[str]:
    """Unicode grapheme clusters: characters with their accents and vowel signs."""
    clusters: list[str] = regex.findall(r"\X", text)
    return clusters


def tokenize_spans(tokenizer: Tokenizer, text: str) -> list[TokenSpan]:
    ids = tokenizer.encode(text)
    tokens = [tokenizer.get_token_bytes(id) for id in ids]
    text_bytes = b"".join(tokens)
    clusters = split_graphemes(text_bytes.decode(errors="surrogateescape"))
    boundaries = set(accumulate(len(cluster.encode(errors="surrogateescape")) for cluster in clusters))
    spans, first, start = [], 0, 0
    for count, end in enumerate(accumulate(map(len, tokens)), 1):
        if end in boundaries:
            spans.append(TokenSpan(text_bytes[start:end].decode(errors="replace"), ids[first:count]))
            first, start = count, end
    return spans


def truncate_spans(spans: Sequence[TokenSpan], max_tokens: int) -> list[TokenSpan]:
    """The longest prefix of `spans` with at most `max_tokens` tokens."""
    totals = accumulate(len(span.ids) for span in spans)
    return [span for span, total in zip(spans, totals, strict=True) if total <= max_tokens]


def escape_whitespace(text: str) -> str:
    return escape_control_characters(text).replace("\n", "↵").replace("\t", "⇥")


def format_token_label(token: bytes, before: bytes, after: bytes) -> tuple[str, str]:
    """The characters that a token completes, and a note on any incomplete character.

    The token follows the bytes `before`, where the actual text continues with `after`.
    """
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    decoder.decode(before)
    pending_before = decoder.getstate()[0]
    text = decoder.decode(token)
    if "\ufffd" in text and "\ufffd".encode() not in pending_before + token:
        return "", "bytes that make no character here"
    note = ""
    if pending_after := decoder.getstate()[0]:
        actual = (pending_after + after[len(token) :]).decode(errors="replace")[0]
        other = "another character" if after else "a character"
        note = f"part of {escape_whitespace(actual) if after.startswith(token) else other}"
    return escape_whitespace(text).replace(" ", "␣"), note
