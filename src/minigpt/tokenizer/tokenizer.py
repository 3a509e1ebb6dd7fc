"""One class for every kind of tokenizer, on one saved format: the `tokenizers` library's tokenizer.json."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from pydantic_core import from_json, to_json  # several times as fast as json on a vocabulary

from minigpt import storage
from minigpt.errors import UserError
from minigpt.tokenizer.bytelevel import (
    END_OF_TEXT,
    PATTERNS,
    bytes_to_unicode,
    list_split_patterns,
    unicode_to_bytes,
)
from minigpt.tokenizer.chat_template import (
    CHATML_TEMPLATE,
    ROLES,
    TURN_END,
    TURN_START,
    ChatEncoder,
    Messages,
)
from minigpt.tokenizer.control import build_text_encoder

# The end-of-text token's names in published tokenizers, in order of preference.
_END_TOKENS = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "<｜end▁of▁sentence｜>", "[SEP]")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Case, white space, an accent, compatibility characters and a rare script: what lossy tokenizers discard.
_ROUND_TRIP_PROBE = "Aa  b,c\n\n\t\u00e9 \ufb01\uff21 \U00013000."
_GPT2_FINGERPRINT = "c61c99294243af7f4ade7516a544a095"


@dataclass(frozen=True)
class TokenizerSettings:
    """What a model adds to a tokenizer.json. It is stored in the model's config.json."""

    chat_template: str | None = None
    special_tokens: dict[str, str] = field(default_factory=dict)  # template variables, such as eos_token
    bos_id: int | None = None  # set only if the model expects it before every text
    stop_ids: tuple[int, ...] = ()


class Tokenizer:
    """Text to ids and back. Text never yields a control id, not even the characters `<|endoftext|>`."""

    def __init__(self, backend: tokenizers.Tokenizer, settings: TokenizerSettings | None = None) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.encode_special_tokens = True  # despite its name, this encodes their strings as plain text
        self.backend = backend
        self._added_tokens = backend.get_added_tokens_decoder()
        control = {token.content: id for id, token in self._added_tokens.items() if token.special}
        self.settings = settings or TokenizerSettings()
        self.chat_template, self.bos_id = self.settings.chat_template, self.settings.bos_id
        self.eot_id: int | None = next((control[name] for name in _END_TOKENS if name in control), None)
        self.stop_ids = frozenset(id for id in (*self.settings.stop_ids, self.eot_id) if id is not None)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle without the cached properties, which include a compiled template."""
        return Tokenizer, (self.backend, self.settings)

    @classmethod
    def load(cls, path: str | Path, settings: TokenizerSettings | None = None) -> "Tokenizer":
        """Read any tokenizer.json."""
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)), settings)
        except Exception as error:  # the library raises nothing more specific
            raise UserError(f"{path} is missing, damaged or not a tokenizer.json ({error}).") from error

    def save(self, path: str | Path) -> None:
        storage.write_text(Path(path), self._serialized)

    def encode(self, text: str) -> list[int]:
        self.require_covered(text)
        ids: list[int] = self.encoder.encode(text, add_special_tokens=False).ids
        return ids

    def encode_with_bos(self, text: str) -> list[int]:
        """The ids of the start of a document: `encode(text)`, after BOS if the model expects one."""
        return ([] if self.bos_id is None else [self.bos_id]) + self.encode(text)

    def encode_chat(self, messages: Messages, *, add_generation_prompt: bool) -> list[int]:
        """The ids of a conversation. Only the template yields control ids, and it supplies any BOS."""
        return self.chat_encoder.encode_messages(messages, add_generation_prompt)

    def encode_chat_for_training(self, messages: Messages) -> tuple[list[int], list[bool]]:
        """The ids of a conversation, and whether each is part of an assistant turn or its end token."""
        return self.chat_encoder.encode_with_targets(messages, self.stop_ids)

    def add_chat_template(self) -> tuple["Tokenizer", list[int]]:
        """A copy with a ChatML template, and the ids of the template's tokens, which are added if absent."""
        backend = tokenizers.Tokenizer.from_str(self._serialized)
        backend.add_special_tokens([TURN_START, TURN_END])
        # A char tokenizer may lack characters of the role names.
        characters = sorted(set("\n".join(ROLES)) - backend.get_vocab().keys()) if self.is_char else []
        backend.add_tokens(characters)
        vocab = backend.get_vocab()
        ids = [vocab[token] for token in (TURN_START, TURN_END, *characters)]
        special_tokens, prefix = self.settings.special_tokens | {"eos_token": TURN_END}, ""
        if self.bos_id is not None:
            special_tokens["bos_token"], prefix = self.decode([self.bos_id]), "{{ bos_token }}"
        settings = replace(
            self.settings,
            chat_template=prefix + CHATML_TEMPLATE,
            special_tokens=special_tokens,
            stop_ids=tuple(sorted(self.stop_ids | {ids[1]})),
        )
        return Tokenizer(backend, settings), ids

    def decode(self, ids: Sequence[int] | np.ndarray) -> str:
        """Decode `ids`, end-of-text tokens included. An incomplete character becomes U+FFFD."""
        text: str = self.backend.decode([int(id) for id in ids], skip_special_tokens=False)
        return text

    def require_covered(self, text: str) -> None:
        """Raise if `text` has an out-of-vocabulary character, which `tokenizers` would silently drop."""
        if self._unknown_character_pattern and (match := self._unknown_character_pattern.search(text)):
            raise UserError(
                f"The character {match[0]!r} (U+{ord(match[0]):04X}) is not in this char tokenizer's "
                "vocabulary. Remove it, or train with tokenizer.kind=bpe, which covers all text."
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise UserError(
                f"The text is not valid Unicode at character {error.start}. Use UTF-8."
            ) from error

    def get_token_bytes(self, id: int) -> bytes:
        """The UTF-8 bytes of token `id`, which may be part of a character."""
        token = self.backend.id_to_token(id) or ""
        if id in self._added_tokens or self.is_char:
            return token.encode()
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return unicode_to_bytes(token)
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        # Other decoders treat the first token specially, so measure what a second token adds.
        return self.decode([id, id]).encode()[len(self.decode([id]).encode()) :]

    def get_byte_lengths(self) -> np.ndarray:
        """For each id, its length in bytes of text: 0 for a control token."""
        lengths = np.array([len(self.get_token_bytes(id)) for id in range(self.vocab_size)], dtype=np.int64)
        lengths[[id for id, token in self._added_tokens.items() if token.special]] = 0
        return lengths

    @cached_property
    def encoder(self) -> tokenizers.Tokenizer:
        """The backend to encode text with: `backend`, unless its model could produce a control id."""
        control_ids = self._list_matchable_control_ids()
        return build_text_encoder(self.spec, control_ids) if control_ids else self.backend

    def _list_matchable_control_ids(self) -> set[int]:
        model = self.backend.model
        control = {
            id: token.content
            for id, token in self._added_tokens.items()
            if token.special and model.id_to_token(id) and not _BYTE_TOKEN.fullmatch(token.content)
        }
        if control and self.pattern:  # skip ids that no merge produces, such as GPT-2's end of text
            control = {id: text for id, text in control.items() if id in [t.id for t in model.tokenize(text)]}
        return set(control)

    @cached_property
    def chat_encoder(self) -> ChatEncoder:
        if self.chat_template is None:
            raise UserError(
                "This is a base model: it has no chat template. Train it on conversations with "
                "`minigpt finetune MODEL DATA`, or continue a text with `minigpt sample`."
            )
        control = {id: token for id, token in self._added_tokens.items() if token.special}
        return ChatEncoder(self.chat_template, self.settings.special_tokens, control, self._encode_segment)

    def _encode_segment(self, text: str, is_first: bool) -> list[int]:
        """Encode the start of a text, or else what follows a control token."""
        self.require_covered(text)
        encoder = self.encoder if is_first else self._continuation_encoder
        ids: list[int] = encoder.encode(text, add_special_tokens=False).ids
        return ids

    @cached_property
    def _continuation_encoder(self) -> tokenizers.Tokenizer:
        """`encoder` without the space that a SentencePiece tokenizer prepends to the first segment only."""
        step = self.spec["pre_tokenizer"] or {}
        if step.get("prepend_scheme") != "first":
            return self.encoder
        spec = self.spec | {"pre_tokenizer": step | {"prepend_scheme": "never"}}
        return build_text_encoder(spec, self._list_matchable_control_ids())

    @cached_property
    def unknown_id(self) -> int | None:
        """The id that replaces out-of-vocabulary text, if there is one."""
        model = self.spec["model"]
        id: int | None = (
            model["unk_id"] if model["type"] == "Unigram" else model["vocab"].get(model["unk_token"])
        )
        return id

    @cached_property
    def is_lossy(self) -> bool:
        """Whether encoding discards information, by normalization or for lack of an id."""
        if self.is_char:  # raises on a character that it lacks
            return False
        try:
            return self.decode(self.encode(_ROUND_TRIP_PROBE)) != _ROUND_TRIP_PROBE
        except Exception:  # the library's error for out-of-vocabulary text in a model without an unknown id
            return False

    @cached_property
    def vocab_size(self) -> int:
        vocab = self.spec["model"]["vocab"]  # a list for Unigram, and otherwise the ids by token
        return (
            int(
                max(
                    *self._added_tokens,
                    *(vocab.values() if isinstance(vocab, dict) else range(len(vocab))),
                    0,
                )
            )
            + 1
        )

    @cached_property
    def spec(self) -> dict[str, Any]:
        """The content of tokenizer.json."""
        spec: dict[str, Any] = from_json(self._serialized, cache_strings=False)
        return spec

    @cached_property
    def pattern(self) -> str | None:
        """For plain byte-level BPE, the name of its split pattern in PATTERNS. Otherwise None."""
        model = self.spec["model"]
        options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
        if model["type"] != "BPE" or self.spec["normalizer"] or any(model.get(key) for key in options):
            return None
        pre_tokenizer = self.spec["pre_tokenizer"]
        # Stored fingerprints include this name, so it is limited to the layouts that minigpt itself builds.
        name = "qwen35" if "pretokenizers" in (pre_tokenizer or {}) else "gpt2"
        return name if list_split_patterns(pre_tokenizer) == (PATTERNS[name],) else None

    @cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, whichever program saved them."""
        model = self.spec["model"]
        steps = self.pattern or [self.spec["normalizer"], self.spec["pre_tokenizer"]]
        added = sorted((id, token.content) for id, token in self._added_tokens.items())
        content = to_json([steps, model["vocab"], model.get("merges"), added])
        return hashlib.sha256(content).hexdigest()[:32]

    @cached_property
    def kind(self) -> str:
        """The `tokenizer.kind` that makes a file like this one. tokenizer.json has no field to record it."""
        if self.is_char:
            return "char"
        if self.fingerprint == _GPT2_FINGERPRINT:
            return "gpt2"
        if not self.pattern or list(self._added_tokens) != [self.vocab_size - 1]:
            return "file"
        # minigpt orders the byte tokens by value, and `tokenizers` by their Unicode mapping.
        return {bytes_to_unicode(b"\0"): "bpe", "!": "hf"}.get(self.backend.id_to_token(0) or "", "file")

    @cached_property
    def is_char(self) -> bool:
        return self.backend.pre_tokenizer is None and isinstance(
            self.backend.decoder, tokenizers.decoders.Fuse
        )

    @cached_property
    def _serialized(self) -> str:
        return str(self.backend.to_str())

    @cached_property
    def _unknown_character_pattern(self) -> re.Pattern[str] | None:
        if not self.is_char:
            return None
        characters = "".join(token for token in self.backend.get_vocab() if len(token) == 1)
        return re.compile(f"[^{re.escape(characters)}]")
