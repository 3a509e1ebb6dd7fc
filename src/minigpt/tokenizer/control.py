"""Removal of control tokens from a tokenizer model's vocabulary, so that no text can match them.

`encode_special_tokens` only disables the added-token matcher. A Unigram, WordPiece, WordLevel or BPE model
whose own vocabulary contains "</s>" still produces that id from those characters.
"""

from collections.abc import Set
from typing import Any

import tokenizers
from pydantic_core import to_json

_UNMATCHABLE = ""  # a model never looks up the empty string


def build_text_encoder(spec: dict[str, Any], control_ids: Set[int]) -> tokenizers.Tokenizer:
    """The tokenizer `spec` without `control_ids`, except the unknown id for out-of-vocabulary text."""
    encoder = tokenizers.Tokenizer.from_buffer(to_json(spec))
    # Replace the model after loading, because loading renumbers added tokens that the model lacks.
    model = _remove_tokens(spec["model"], control_ids)
    encoder.model = tokenizers.Tokenizer.from_buffer(to_json({"model": model})).model
    encoder.encode_special_tokens = True
    return encoder


def _remove_tokens(model: dict[str, Any], ids: Set[int]) -> dict[str, Any]:
    if model["type"] == "Unigram":  # an entry's index is its id
        entries = enumerate(model["vocab"])
        return model | {"vocab": [(_UNMATCHABLE if id in ids else token, p) for id, (token, p) in entries]}
    vocab = {token: id for token, id in model["vocab"].items() if id not in ids}
    changes: dict[str, Any] = {"vocab": vocab}
    if (unknown_id := model["vocab"].get(model["unk_token"])) in ids:
        vocab[_UNMATCHABLE], changes["unk_token"] = unknown_id, _UNMATCHABLE
    if model["type"] == "BPE":
        prefix_length = len(model["continuing_subword_prefix"] or "")
        changes["merges"] = [
            (left, right)
            for left, right in model["merges"]
            if left in vocab and right in vocab and left + right[prefix_length:] in vocab
        ]
    return model | changes
