"""One GGUF file for llama.cpp. It is written directly, as llama.cpp's converter rejects new tokenizers."""

__lazy_modules__ = ["gguf"]

from pathlib import Path
from typing import Any

import gguf
import torch

from minigpt import storage
from minigpt.config import GPTConfig
from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.export.reference import compute_rope_divisors
from minigpt.export.vocabulary import build_gguf_vocabulary, get_special_ids, list_stop_ids
from minigpt.export.weights import cast_tensor, get_weights
from minigpt.model import GPT
from minigpt.model.hf import gpt2, llama
from minigpt.model.hf.names import Weights, rename_parameter
from minigpt.model.store import StoredModel
from minigpt.tokenizer import Tokenizer

FILE_TYPES = {"f16": "MOSTLY_F16", "q8_0": "MOSTLY_Q8_0", "f32": "ALL_F32"}
FORMAT_VERSION = 1
Q8_BLOCK_SIZE = 32  # weights that share one scale
CONTEXT_ALIGNMENT = 256  # llama.cpp rounds its context length up to a multiple of this
# GGUF has no list of end ids. llama.cpp ends generation at the token of each of these keys.
_STOP_ID_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_VERSION_KEY = "minigpt.format_version"

GGUF_NAMES = {
    "token_embedding": "token_embd",
    "position_embedding": "position_embd",
    "blocks": "blk",
    ".attention_norm": ".attn_norm",
    **{f".attention.{part}": f".attn_{part}" for part in ("qkv", "q", "k", "v", "q_norm", "k_norm")},
    ".attention.out": ".attn_output",
    ".mlp_norm": ".ffn_norm",
    ".mlp.gate": ".ffn_gate",
    ".mlp.up": ".ffn_up",
    ".mlp.out": ".ffn_down",
    "final_norm": "output_norm",
    "head": "output",
}


def write_gguf(stored: StoredModel, family: str, path: Path, dtype: str) -> list[Path]:
    _require_replaceable(path)
    config = stored.model.config
    writer = gguf.GGUFWriter(None, family)
    writer.add_uint32(_VERSION_KEY, FORMAT_VERSION)
    writer.add_name(path.stem.encode(errors="replace").decode())
    writer.add_file_type(gguf.LlamaFileType[FILE_TYPES[dtype]])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    weights, context_length = _convert_weights(stored.model, family), config.block_size
    if family == "gpt2":
        # llama.cpp indexes the position embedding up to its rounded context length. Repeat the last row.
        context_length += -context_length % CONTEXT_ALIGNMENT
        positions = torch.arange(context_length).clamp(max=config.block_size - 1)
        weights["position_embedding.weight"] = weights["position_embedding.weight"][positions]
    writer.add_context_length(context_length)
    _add_hyperparameters(writer, config)
    _add_tokenizer(writer, stored.tokenizer)
    unquantized_count = 0
    for name, tensor in weights.items():
        # llama.cpp adds and scales by these in fp32 only.
        is_fp32 = dtype == "f32" or tensor.ndim == 1 or name.startswith("position_embedding")
        array, raw_dtype = (
            cast_tensor(name, tensor, torch.float32 if is_fp32 else torch.float16).numpy(),
            None,
        )
        if dtype == "q8_0" and not is_fp32 and tensor.size(1) % Q8_BLOCK_SIZE == 0:
            raw_dtype = gguf.GGMLQuantizationType.Q8_0
            array = gguf.quantize(tensor.numpy(), raw_dtype)
        elif dtype == "q8_0" and not is_fp32:
            unquantized_count += 1
        writer.add_tensor(rename_parameter(name, GGUF_NAMES), array, raw_dtype=raw_dtype)
    if unquantized_count:
        log_info(
            f"{unquantized_count} matrices stay F16: "
            f"Q8_0 needs a row length that is a multiple of {Q8_BLOCK_SIZE}."
        )
    with storage.write_atomically(path) as partial:
        try:
            writer.write_header_to_file(partial)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
    return [path]


def _convert_weights(model: GPT, family: str) -> Weights:
    """The tensors in llama.cpp's layout, under minigpt's names."""
    config, weights = model.config, get_weights(model)
    if family == "gpt2":
        return gpt2.add_zero_biases(weights)
    weights = llama.split_projections(weights, config)
    if config.rope_scaling == "llama3":
        weights["rope_freqs.weight"] = compute_rope_divisors(config)
    # llama.cpp's Llama pairs adjacent channels, as minigpt does. Its Qwen pairs them as `transformers` does.
    return weights if family == "llama" else llama.permute_rotary_channels(weights, config)


def _add_hyperparameters(writer: Any, config: GPTConfig) -> None:
    writer.add_block_count(config.n_layer)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(config.n_hidden)
    writer.add_head_count(config.n_head)
    writer.add_head_count_kv(config.n_kv_head)
    if config.norm == "layernorm":
        writer.add_layer_norm_eps(config.norm_eps)
    else:
        writer.add_layer_norm_rms_eps(config.norm_eps)
        writer.add_key_length(config.head_dim)
        writer.add_value_length(config.head_dim)
        writer.add_rope_freq_base(config.rope_theta)
        writer.add_rope_dimension_count(config.head_dim)
        if config.rope_scaling == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(config.rope_factor)


def _add_tokenizer(writer: Any, tokenizer: Tokenizer) -> None:
    vocabulary = build_gguf_vocabulary(tokenizer)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    writer.add_token_merges(vocabulary.merges)
    writer.add_add_bos_token(tokenizer.bos_id is not None)
    writer.add_add_eos_token(False)
    stop_ids = list_stop_ids(tokenizer)
    if len(stop_ids) > len(_STOP_ID_KEYS):
        raise UserError(
            f"The model has {len(stop_ids)} ids in eos_token_id, and a GGUF file holds at most "
            f"{len(_STOP_ID_KEYS)}. Use --to hf."
        )
    for key, id in zip(_STOP_ID_KEYS, stop_ids, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{key}_token_id", id)
    if stop_ids:  # without this key, llama.cpp takes id 11 for BOS
        writer.add_bos_token_id(get_special_ids(tokenizer).get("bos_token", stop_ids[-1]))
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _require_replaceable(path: Path) -> None:
    """Only an earlier export may be replaced. Its version key is among the first keys of the header."""
    if path.is_dir():
        raise UserError(f"{path} is a directory, and --to gguf writes a file. Try: -o {path / 'model.gguf'}")
    if path.exists():
        with path.open("rb") as file:
            header = file.read(256)
        if header and not (header.startswith(b"GGUF") and _VERSION_KEY.encode() in header):
            raise UserError(f"{path} exists and is not an earlier export. Choose another path, or move it.")
