"""A directory that `transformers` loads with its own GPT-2, Llama, Qwen2 or Qwen3 code."""

import hashlib
import json
from pathlib import Path
from typing import Any

import tokenizers
from safetensors import SafetensorError, safe_open

from minigpt import storage
from minigpt.device import DTYPES
from minigpt.errors import UserError
from minigpt.export.card import render_model_card
from minigpt.export.vocabulary import get_special_ids, list_stop_ids
from minigpt.export.weights import cast_tensor, convert_weights
from minigpt.model.hf import gpt2, llama
from minigpt.model.hf.names import Weights
from minigpt.model.store import WEIGHTS, StoredModel, write_weights
from minigpt.tokenizer import Tokenizer

EXPORT_DTYPES = {name.replace("fp", "f"): dtype for name, dtype in DTYPES.items()}  # spelled as in GGUF
FORMAT_VERSION = 1
_METADATA_KEY = "minigpt_export"  # in the weights' header: the format version and each other file's digest


def write_hf(stored: StoredModel, family: str, directory: Path, dtype: str) -> list[Path]:
    tokenizer = stored.tokenizer
    special_ids, stop_ids = get_special_ids(tokenizer), list_stop_ids(tokenizer)
    eos_ids = stop_ids if len(stop_ids) > 1 else next(iter(stop_ids), None)
    ids = {"bos_token_id": special_ids.get("bos_token"), "eos_token_id": eos_ids, "pad_token_id": None}
    precision = {"dtype": str(EXPORT_DTYPES[dtype]).removeprefix("torch.")}
    config = stored.model.config
    settings = gpt2.export_config(config) if family == "gpt2" else llama.export_config(config, family)
    documents = {
        "config.json": settings | ids | precision,
        "generation_config.json": ids | {"pad_token_id": special_ids.get("pad_token")},
        **build_tokenizer_documents(stored),
    }
    card = render_model_card(stored, family, directory.resolve().name, _get_example_prompt(tokenizer))
    return write_directory(directory, documents, card, WEIGHTS, convert_weights(stored.model, family), dtype)


def build_tokenizer_documents(stored: StoredModel) -> dict[str, Any]:
    tokenizer = stored.tokenizer
    return {
        "tokenizer.json": tokenizer.spec | {"post_processor": _build_post_processor(tokenizer)},
        "tokenizer_config.json": _build_tokenizer_config(tokenizer, stored.model.config.block_size),
    }


def write_directory(
    directory: Path, documents: dict[str, Any], card: str, weights_file: str, weights: Weights, dtype: str
) -> list[Path]:
    """Write the JSON `documents`, README.md and the weights. Only an earlier export is replaced."""
    texts = {
        name: json.dumps(content, indent=2, ensure_ascii=False) + "\n" for name, content in documents.items()
    }
    texts["README.md"] = card
    weights = {name: cast_tensor(name, tensor, EXPORT_DTYPES[dtype]) for name, tensor in weights.items()}
    _require_replaceable(directory, weights_file, list(texts))
    # In this order, the files of an interrupted export are still recognised as an export.
    for name in texts:
        (directory / name).unlink(missing_ok=True)
    metadata = {
        "format_version": FORMAT_VERSION,
        "files": {name: _compute_digest(text.encode()) for name, text in texts.items()},
    }
    write_weights(directory / weights_file, weights, {_METADATA_KEY: json.dumps(metadata)})
    for name, text in texts.items():
        storage.write_text(directory / name, text)
    return [directory / name for name in (weights_file, *texts)]


def _build_post_processor(tokenizer: Tokenizer) -> Any:
    """minigpt adds no control token to a text but BOS, and so neither may the exported tokenizer."""
    if tokenizer.bos_id is None:
        return None
    bos = {
        "id": "bos",
        "ids": [tokenizer.bos_id],
        "tokens": [tokenizer.backend.id_to_token(tokenizer.bos_id)],
    }
    processor = tokenizers.processors.TemplateProcessing("bos $A", "bos $A bos:1 $B:1", [bos])
    return json.loads(processor.__getstate__())


def _build_tokenizer_config(tokenizer: Tokenizer, block_size: int) -> dict[str, Any]:
    return {
        # The generic class runs tokenizer.json as it is; GPT-2's and Qwen's replace its split pattern.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_max_length": block_size,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        "split_special_tokens": False,  # fine-tuning libraries append `eos_token` as text
        "padding_side": "left",
        **{name: tokenizer.backend.id_to_token(id) for name, id in get_special_ids(tokenizer).items()},
        **({"chat_template": tokenizer.chat_template} if tokenizer.chat_template else {}),
    }


def _get_example_prompt(tokenizer: Tokenizer) -> str:
    try:
        return tokenizer.decode(tokenizer.encode("The"))
    except UserError:  # a char tokenizer of another script
        return tokenizer.decode([tokenizer.vocab_size // 2])


def _require_replaceable(directory: Path, weights_file: str, names: list[str]) -> None:
    """Only the files of an earlier export may be replaced, and only if their digests match."""
    if directory.exists() and not directory.is_dir():
        raise UserError(f"{directory} is a file, and this format is a directory. Choose another path.")
    try:
        with safe_open(directory / weights_file, "pt") as file:
            digests = json.loads((file.metadata() or {})[_METADATA_KEY])["files"]
    except (OSError, SafetensorError, KeyError, ValueError):
        digests = {}
    for path in filter(Path.exists, (directory / name for name in (weights_file, *names))):
        if not digests or (
            path.name != weights_file and digests.get(path.name) != _compute_digest(path.read_bytes())
        ):
            raise UserError(
                f"Exporting would overwrite {path}, which is not from an earlier export or has been edited. "
                "Choose another directory, or move the file."
            )


def _compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
