"""The two-way map between minigpt's config and weights and those of `GPT2LMHeadModel`."""

from typing import Any, TypedDict

import torch
from torch import Tensor

from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.model.hf.names import Weights, invert_names, rename_parameter

MODULE_NAMES = {
    "token_embedding": "transformer.wte",
    "position_embedding": "transformer.wpe",
    "blocks": "transformer.h",
    ".attention_norm": ".ln_1",
    ".attention.qkv": ".attn.c_attn",
    ".attention.out": ".attn.c_proj",
    ".mlp_norm": ".ln_2",
    ".mlp.up": ".mlp.c_fc",
    ".mlp.out": ".mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "head": "lm_head",
}
_TANH_GELU_NAMES = ("gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_accurate")


class Settings(TypedDict, total=False):
    """The keys of config.json that `GPTConfig` does not validate."""

    vocab_size: int
    scale_attn_weights: bool
    scale_attn_by_inverse_layer_idx: bool


def _is_transposed(name: str, tensor: Tensor) -> bool:
    """GPT-2 stores the matrices of its blocks as (in, out), where `nn.Linear` has (out, in)."""
    return name.startswith("blocks.") and tensor.ndim == 2


def require_supported(source: str, settings: dict[str, Any]) -> None:
    activation = settings.get("activation_function", "gelu_new")
    if activation not in _TANH_GELU_NAMES:
        problem = f"is a GPT-2 with the activation {activation} instead of gelu_new"
    elif settings.get("add_cross_attention") or settings.get("auto_map"):
        problem = "is a GPT-2 with cross-attention or custom code"
    else:
        return
    raise UserError(f"{source} {problem}. Give a model trained by minigpt, or a plain GPT-2 checkpoint.")


def import_config(settings: dict[str, Any], vocab_size: int) -> GPTConfig:
    """Absent settings take `transformers`' defaults."""
    return GPTConfig(
        vocab_size=vocab_size,
        n_layer=settings.get("n_layer", 12),
        n_head=settings.get("n_head", 12),
        n_embd=settings.get("n_embd", 768),
        n_hidden=settings.get("n_inner"),  # type: ignore[arg-type]  # None is resolved by the preset
        block_size=settings.get("n_positions", 1024),
        tie_weights=settings.get("tie_word_embeddings", True),
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
    )


def export_config(config: GPTConfig) -> dict[str, Any]:
    return {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_weights,
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": config.n_layer,
        "n_head": config.n_head,
        "n_embd": config.n_embd,
        "n_inner": config.n_hidden,
        "n_positions": config.block_size,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": config.norm_eps,
        "attn_pdrop": config.dropout,
        "resid_pdrop": config.dropout,
        "embd_pdrop": config.embedding_dropout,
    }


def import_weights(tensors: Weights, config: GPTConfig, settings: dict[str, Any]) -> Weights:
    """A checkpoint's tensors under minigpt's names, without its attention masks and auxiliary heads."""
    module_names, weights = invert_names(MODULE_NAMES), {}
    for key, tensor in tensors.items():
        full_key = key if key.startswith(("transformer.", "lm_head.")) else f"transformer.{key}"
        name = rename_parameter(full_key, module_names)
        if name.startswith(("token_embedding.", "head.")):
            weights[name] = tensor[: config.vocab_size]
        elif not name.startswith("transformer.") and not name.endswith((".attn.bias", ".attn.masked_bias")):
            weights[name] = tensor.T if _is_transposed(name, tensor) else tensor
    for name in [name for name in weights if ".qkv." in name]:
        # Two settings scale the attention scores differently, which is the same as scaling the queries.
        scale = 1.0 if settings.get("scale_attn_weights", True) else config.head_dim**0.5
        if settings.get("scale_attn_by_inverse_layer_idx"):
            scale /= int(name.split(".")[1]) + 1
        if scale != 1.0:
            weights[name] = weights[name].to(torch.float32, copy=True)
            weights[name][: config.n_embd] *= scale
    return weights


def export_weights(weights: Weights) -> Weights:
    return {
        rename_parameter(name, MODULE_NAMES): tensor.T if _is_transposed(name, tensor) else tensor
        for name, tensor in add_zero_biases(weights).items()
    }


def add_zero_biases(weights: Weights) -> Weights:
    """GPT-2 in `transformers` and llama.cpp always adds biases, so a layer without one gets zeros."""
    weights = dict(weights)
    for name in [name for name in weights if name.startswith(("blocks.", "final_norm."))]:
        weights.setdefault(name.replace(".weight", ".bias"), torch.zeros(len(weights[name])))
    return weights
