"""The two-way map between minigpt's weights and those of Llama, Qwen2 and Qwen3, which share a layout."""

from typing import Any, TypedDict

import torch

from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.model.hf.names import Weights, invert_names, rename_parameter

FAMILIES = ("llama", "qwen2", "qwen3")
MODULE_NAMES = {
    "token_embedding": "model.embed_tokens",
    "blocks": "model.layers",
    ".attention_norm": ".input_layernorm",
    ".attention.q": ".self_attn.q_proj",
    ".attention.k": ".self_attn.k_proj",
    ".attention.v": ".self_attn.v_proj",
    ".attention.q_norm": ".self_attn.q_norm",
    ".attention.k_norm": ".self_attn.k_norm",
    ".attention.out": ".self_attn.o_proj",
    ".mlp_norm": ".post_attention_layernorm",
    ".mlp.gate": ".mlp.gate_proj",
    ".mlp.up": ".mlp.up_proj",
    ".mlp.out": ".mlp.down_proj",
    "final_norm": "model.norm",
    "head": "lm_head",
}
# The fields that change the computation, with their supported values. The first is the default.
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False, None),  # it includes a bias in the output projection
    "mlp_bias": (False, None),
    "use_sliding_window": (False, None),
    "rope_type": ("default", "linear", "llama3"),
    "rope_interleaved": (False, None),
    "partial_rotary_factor": (1, None),
    "is_causal": (True, None),
    "quantization_config": (None,),
    "auto_map": (None,),
}
_ROPE_FIELDS = {
    "factor": "rope_factor",
    "original_max_position_embeddings": "rope_original_context",
    "low_freq_factor": "rope_low_freq_factor",
    "high_freq_factor": "rope_high_freq_factor",
}
_SIZE_FIELDS = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "intermediate_size": "n_hidden",
}


class Settings(TypedDict, total=False):
    """The keys of config.json that `GPTConfig` does not validate."""

    vocab_size: int
    layer_types: list[str] | None
    rope_scaling: dict[str, Any] | None
    rope_parameters: dict[str, Any] | None


def _get_rope_parameters(settings: dict[str, Any]) -> dict[str, Any]:
    """`transformers` 5 writes `rope_parameters`, and earlier versions `rope_theta` and `rope_scaling`."""
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    return {"rope_type": rope.get("type", "default"), "rope_theta": settings.get("rope_theta")} | rope


def _list_scaling_keys(rope_type: str) -> list[str]:
    return {"linear": ["factor"], "llama3": list(_ROPE_FIELDS)}.get(rope_type, [])


def require_supported(source: str, settings: dict[str, Any]) -> None:
    fields = settings | _get_rope_parameters(settings)
    if settings["model_type"] == "qwen2":  # it always has QKV biases, and ignores this key
        fields.pop("attention_bias", None)
    problems = [
        f"{name}={str(fields[name])[:80]} (expected {' or '.join(map(str, values))})"
        for name, values in _SUPPORTED_VALUES.items()
        if fields.get(name, values[0]) not in values
    ]
    if layer_types := set(settings.get("layer_types") or []) - {"full_attention"}:
        problems.append(f"layer_types={min(layer_types)} (expected full_attention)")
    required = [*_SIZE_FIELDS, *_list_scaling_keys(str(fields["rope_type"]))]
    problems += [f"no {name}" for name in required if fields.get(name) is None]
    if problems:
        raise UserError(
            f"Cannot import {source}: its config.json has {', '.join(problems)}. "
            f"Give a {settings['model_type']} checkpoint with the expected values."
        )


def import_config(settings: dict[str, Any], vocab_size: int) -> GPTConfig:
    """Absent settings take `transformers`' defaults."""
    family, rope = settings["model_type"], _get_rope_parameters(settings)
    fields = {field: settings[key] for key, field in _SIZE_FIELDS.items()}
    fields |= {_ROPE_FIELDS[key]: rope[key] for key in _list_scaling_keys(rope["rope_type"])}
    fields["n_kv_head"] = settings.get("num_key_value_heads", None if family == "llama" else 32)
    fields["head_dim"] = settings.get("head_dim", 128 if family == "qwen3" else None)
    return GPTConfig(
        arch="modern",
        bias=False,
        vocab_size=vocab_size,
        block_size=settings.get("max_position_embeddings", 2048 if family == "llama" else 32768),
        tie_weights=settings.get("tie_word_embeddings", False),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        qk_norm=family == "qwen3",
        qkv_bias=family == "qwen2",
        rope_theta=rope["rope_theta"],
        rope_scaling="none" if rope["rope_type"] == "default" else rope["rope_type"],
        **fields,
    )


def export_config(config: GPTConfig, family: str) -> dict[str, Any]:
    scaling = {key: getattr(config, _ROPE_FIELDS[key]) for key in _list_scaling_keys(config.rope_scaling)}
    scaling["rope_type"] = config.rope_scaling
    settings = {
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tie_weights,
        "architectures": [f"{family.capitalize()}ForCausalLM"],
        "model_type": family,
        **{key: getattr(config, field) for key, field in _SIZE_FIELDS.items()},
        "num_key_value_heads": config.n_kv_head,
        "head_dim": config.head_dim,
        "max_position_embeddings": config.block_size,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "attention_dropout": config.dropout,
    }
    if family != "qwen2":  # Qwen2 always has QKV biases, and no key for them
        settings["attention_bias"] = False
    return settings if config.rope_scaling == "none" else settings | {"rope_scaling": scaling}


def export_weights(weights: Weights, config: GPTConfig) -> Weights:
    weights = permute_rotary_channels(split_projections(weights, config), config)
    # safetensors refuses views that share storage.
    return {rename_parameter(name, MODULE_NAMES): tensor.clone() for name, tensor in weights.items()}


def import_weights(tensors: Weights, config: GPTConfig) -> Weights:
    module_names = invert_names(MODULE_NAMES)
    weights = {
        rename_parameter(name, module_names): tensor
        for name, tensor in tensors.items()
        if not name.endswith("rotary_emb.inv_freq")  # a buffer of older checkpoints
    }
    for name in weights.keys() & {"token_embedding.weight", "head.weight"}:
        weights[name] = weights[name][: config.vocab_size]
    weights = permute_rotary_channels(weights, config, inverse=True)
    for fused_name, parts in list_fused_projections(config).items():
        weights[fused_name] = torch.cat([weights.pop(name) for name in parts])
    return weights


def split_projections(weights: Weights, config: GPTConfig) -> Weights:
    """Split `qkv` into `q`, `k` and `v`, and `up` into `gate` and `up`."""
    weights = dict(weights)
    for fused_name, parts in list_fused_projections(config).items():
        weights.update(zip(parts, weights.pop(fused_name).split(list(parts.values())), strict=True))
    return weights


def permute_rotary_channels(weights: Weights, config: GPTConfig, *, inverse: bool = False) -> Weights:
    """minigpt's RoPE pairs a head's channel 2i with 2i + 1, and `transformers`' pairs i with i + D/2."""
    shape = (-1, 2, config.head_dim // 2) if inverse else (-1, config.head_dim // 2, 2)
    return weights | {
        name: tensor.unflatten(0, shape).transpose(1, 2).flatten(0, 2)
        for name, tensor in weights.items()
        if name.rpartition(".")[0].endswith((".q", ".k", ".q_norm", ".k_norm"))
    }


def list_fused_projections(config: GPTConfig) -> dict[str, dict[str, int]]:
    """For each fused parameter, the name and row count of each of its parts."""
    query_size, kv_size = config.n_head * config.head_dim, config.n_kv_head * config.head_dim
    projections = {}
    for index in range(config.n_layer):
        attention, mlp = f"blocks.{index}.attention", f"blocks.{index}.mlp"
        for kind in ("weight", "bias") if config.qkv_bias else ("weight",):
            names = [f"{attention}.{part}.{kind}" for part in "qkv"]
            projections[f"{attention}.qkv.{kind}"] = dict(
                zip(names, (query_size, kv_size, kv_size), strict=True)
            )
        projections[f"{mlp}.up.weight"] = {f"{mlp}.{part}.weight": config.n_hidden for part in ("gate", "up")}
    return projections
