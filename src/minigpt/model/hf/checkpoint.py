"""Reading a Hugging Face checkpoint: its config, weights and tokenizer."""

import pickle
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

import safetensors.torch
import torch
from torch import Tensor

from minigpt import hub, storage
from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.model.hf import gpt2, llama
from minigpt.tokenizer import Tokenizer, TokenizerSettings, load_gpt2_files

_WEIGHT_FILES = [
    name + suffix for name in ("model.safetensors", "pytorch_model.bin") for suffix in ("", ".index.json")
]
_OPTIONAL_FILES = ("config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja")


class Settings(TypedDict, total=False):
    """The keys of config.json that identify the architecture."""

    model_type: str
    architectures: list[str] | None


class _ShardIndex(TypedDict):
    weight_map: dict[str, str]


class _AddedToken(TypedDict):
    content: str


class _NamedTemplate(TypedDict):
    name: str
    template: str


class _TokenizerConfig(TypedDict, total=False):
    chat_template: str | list[_NamedTemplate] | None
    bos_token: str | _AddedToken | None
    eos_token: str | _AddedToken | None
    pad_token: str | _AddedToken | None
    unk_token: str | _AddedToken | None


class _GenerationConfig(TypedDict, total=False):
    eos_token_id: int | list[int] | None


def read_settings(path: Path, schema: Any) -> dict[str, Any]:
    try:
        return dict(storage.parse_json(path.read_bytes(), schema, path))
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error}). Copy or download the model again.") from error


def import_metadata(source: str, settings: dict[str, Any]) -> tuple[GPTConfig, Tokenizer]:
    """The config and the tokenizer. Embedding rows beyond the tokenizer's ids are dropped."""
    if (model_type := settings.get("model_type")) not in ("gpt2", *llama.FAMILIES):
        names = ", ".join(settings.get("architectures") or ["unnamed"])
        raise UserError(
            f"{source} has the model_type {model_type or 'unknown'} ({names}). Give a model trained by "
            f"minigpt, or a checkpoint of gpt2, {', '.join(llama.FAMILIES)}."
        )
    family: Any = gpt2 if model_type == "gpt2" else llama
    read_settings(hub.fetch_file(source, "config.json"), family.Settings)
    family.require_supported(source, settings)
    tokenizer = _apply_tokenizer_config(_fetch_optional_files(source), _load_vocabulary(source, model_type))
    if tokenizer.vocab_size > (row_count := settings.get("vocab_size", tokenizer.vocab_size)):
        raise UserError(
            f"The tokenizer of {source} has {tokenizer.vocab_size:,} ids, but the model only {row_count:,}. "
            "Use the tokenizer that it was trained with."
        )
    return family.import_config(settings, tokenizer.vocab_size), tokenizer


def import_weights(source: str, config: GPTConfig, settings: dict[str, Any]) -> dict[str, Tensor]:
    """The checkpoint's tensors under minigpt's names and in its layout."""
    tensors = read_tensors(source)
    try:
        if settings["model_type"] == "gpt2":
            weights = gpt2.import_weights(tensors, config, settings)
        else:
            weights = llama.import_weights(tensors, config)
    except (KeyError, IndexError, RuntimeError) as error:
        raise UserError(
            f"The weights of {source} do not fit its config.json: a tensor is missing or has another shape "
            f"({error}). Copy the model again."
        ) from error
    embedding, head = weights.get("token_embedding.weight"), weights.get("head.weight")
    if config.tie_weights and embedding is not None and head is not None and not embedding.equal(head):
        raise UserError(
            f"{source} has tie_word_embeddings=true, but its lm_head differs from its embedding. "
            "Set it to false in config.json."
        )
    return weights


def _read_tensor_file(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a pickle that holds nothing but tensors."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        content = torch.load(path, map_location="cpu", weights_only=True)
        return {str(name): value for name, value in content.items() if isinstance(value, Tensor)}
    except pickle.UnpicklingError as error:
        raise UserError(
            f"{path} is damaged or holds more than tensors, and minigpt runs no code from a model. "
            "Use a copy with a model.safetensors."
        ) from error
    except Exception as error:  # what a truncated file raises depends on its length
        raise UserError(f"{path} is damaged ({error}). Copy or download the model again.") from error


def read_tensors(source: str) -> dict[str, Tensor]:
    """The tensors of a checkpoint in one file or in shards."""
    for name in sorted(_WEIGHT_FILES, key=lambda name: hub.find_cached_file(source, name) is None):
        if not (path := _fetch_if_present(source, name)):
            continue
        if path.suffix != ".json":
            return _read_tensor_file(path)
        shards = sorted(set(read_settings(path, _ShardIndex)["weight_map"].values()))
        return {
            key: tensor
            for file in shards
            for key, tensor in _read_tensor_file(hub.fetch_file(source, file)).items()
        }
    raise UserError(
        f"{source} has neither {' nor '.join(_WEIGHT_FILES[::2])}. Give a checkpoint with PyTorch weights."
    )


def _apply_tokenizer_config(paths: dict[str, Path], tokenizer: Tokenizer) -> Tokenizer:
    """`tokenizer` with its chat template, its BOS, and the end ids of every file that names some."""
    backend = tokenizer.backend
    config = _read_optional_settings(paths.get("tokenizer_config.json"), _TokenizerConfig)
    special_tokens = {
        name: token if isinstance(token, str) else token["content"]
        for name in ("bos_token", "eos_token", "pad_token", "unk_token")
        if (token := config.get(name))
    }
    stop_ids = [backend.token_to_id(special_tokens.get("eos_token", ""))]
    for filename in ("config.json", "generation_config.json"):
        ids = _read_optional_settings(paths.get(filename), _GenerationConfig).get("eos_token_id")
        stop_ids += ids if isinstance(ids, list) else [ids]
    # As in `transformers`, the post-processor decides whether a text starts with BOS.
    bos_id = backend.token_to_id(special_tokens.get("bos_token", ""))
    if backend.encode("").ids[:1] != [bos_id]:
        bos_id = None
    settings = TokenizerSettings(
        _read_chat_template(paths.get("chat_template.jinja"), config), special_tokens, bos_id
    )
    with suppress(UserError):  # a missing or invalid template is reported when it is used
        stop_ids.append(Tokenizer(backend, settings).chat_encoder.find_end_of_turn_id())
    valid_ids = {id for id in stop_ids if id is not None and 0 <= id < tokenizer.vocab_size}
    return Tokenizer(backend, replace(settings, stop_ids=tuple(sorted(valid_ids))))


def _fetch_optional_files(source: str) -> dict[str, Path]:
    """Those of `_OPTIONAL_FILES` that exist. A model that is already downloaded makes no request."""
    has_weights = any(hub.find_cached_file(source, name) for name in _WEIGHT_FILES)
    is_downloaded = has_weights and hub.find_cached_file(source, "tokenizer.json")
    names = [name for name in _OPTIONAL_FILES if not is_downloaded or hub.find_cached_file(source, name)]
    return {name: path for name in names if (path := _fetch_if_present(source, name))}


def _fetch_if_present(source: str, filename: str) -> Path | None:
    try:
        return hub.fetch_file(source, filename)
    except UserError as error:
        # A mirror answers 404 without the Hub's error header, and the client reports a failed connection.
        response = getattr(getattr(error.__cause__, "__cause__", None), "response", None)
        if isinstance(error, hub.MissingFile) or getattr(response, "status_code", None) == 404:
            return None
        raise


def _read_optional_settings(path: Path | None, schema: Any) -> dict[str, Any]:
    return read_settings(path, schema) if path else {}


def _read_chat_template(path: Path | None, config: dict[str, Any]) -> str | None:
    if path:
        return path.read_text(encoding="utf-8", errors="replace")
    template = config.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template or None


def _load_vocabulary(source: str, model_type: str) -> Tokenizer:
    try:
        return Tokenizer.load(hub.fetch_file(source, "tokenizer.json"))
    except hub.MissingFile:  # older GPT-2 checkpoints have a vocab.json and a merges.txt
        if model_type != "gpt2":
            raise
        return load_gpt2_files(source)
