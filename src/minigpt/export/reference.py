"""What `transformers` computes from exported tensors, written independently of `model/gpt.py`.

An export holds weights but no code, so an edit to `gpt.py` would be lost. `require_same_logits` detects it.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.export.weights import convert_weights
from minigpt.model.hf.names import Weights
from minigpt.model.verify import create_probe, generate_probe_ids, is_close

_PROBE_LENGTH = 1024  # long enough to detect an attention window below it


def require_same_logits(config: GPTConfig, family: str) -> None:
    with create_probe(config) as probe:
        ids = generate_probe_ids(probe, _PROBE_LENGTH)
        compute_logits = _compute_gpt2_logits if family == "gpt2" else _compute_llama_logits
        try:
            tensors = convert_weights(probe, family)
            logits = compute_logits(tensors, probe.config, ids)
        except (KeyError, RuntimeError) as error:
            problem = f"a parameter is missing or has another shape ({error})"
        else:
            if tensors:
                problem = f"it has the extra parameter {next(iter(tensors))}"
            elif not is_close(logits, probe(ids)[0]):
                problem = "it computes other logits from the same weights"
            else:
                return
    raise UserError(
        f"Cannot export: the GPT in model/gpt.py differs from the {family} architecture: {problem}. "
        "Revert the edit, or use the model with minigpt sample."
    )


# These functions pop each tensor that they read, so that the unused ones remain.


def _compute_gpt2_logits(tensors: Weights, config: GPTConfig, ids: Tensor) -> Tensor:
    def apply_linear(x: Tensor, name: str) -> Tensor:
        return F.linear(x, tensors.pop(f"{name}.weight").T, tensors.pop(f"{name}.bias"))

    def apply_norm(x: Tensor, name: str) -> Tensor:
        weight, bias = tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias")
        return F.layer_norm(x, x.shape[-1:], weight, bias, config.norm_eps)

    embedding = tensors.pop("transformer.wte.weight")
    x = embedding[ids] + tensors.pop("transformer.wpe.weight")[: ids.size(1)]
    for block in (f"transformer.h.{index}" for index in range(config.n_layer)):
        qkv = apply_linear(apply_norm(x, f"{block}.ln_1"), f"{block}.attn.c_attn")
        q, k, v = (_split_heads(part, config) for part in qkv.chunk(3, -1))
        x = x + apply_linear(_compute_attention(q, k, v), f"{block}.attn.c_proj")
        hidden = apply_linear(apply_norm(x, f"{block}.ln_2"), f"{block}.mlp.c_fc")
        x = x + apply_linear(F.gelu(hidden, approximate="tanh"), f"{block}.mlp.c_proj")
    head = embedding if config.tie_weights else tensors.pop("lm_head.weight")
    return F.linear(apply_norm(x, "transformer.ln_f"), head)


def _compute_llama_logits(tensors: Weights, config: GPTConfig, ids: Tensor) -> Tensor:
    def apply_linear(x: Tensor, name: str, has_bias: bool = False) -> Tensor:
        return F.linear(x, tensors.pop(f"{name}.weight"), tensors.pop(f"{name}.bias") if has_bias else None)

    def apply_norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], tensors.pop(f"{name}.weight"), config.norm_eps)

    def compute_heads(x: Tensor, name: str) -> Tensor:
        return _split_heads(apply_linear(x, f"{name}_proj", config.qkv_bias), config)

    def compute_rotated_heads(x: Tensor, name: str) -> Tensor:
        x = compute_heads(x, name)
        first, second = (apply_norm(x, f"{name}_norm") if config.qk_norm else x).chunk(2, -1)
        return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)

    frequencies = _compute_base_frequencies(config) / compute_rope_divisors(config)
    angles = torch.outer(torch.arange(ids.size(1)), frequencies)
    cos, sin = angles.cos(), angles.sin()
    embedding = tensors.pop("model.embed_tokens.weight")
    x = embedding[ids]
    for block in (f"model.layers.{index}" for index in range(config.n_layer)):
        normalized = apply_norm(x, f"{block}.input_layernorm")
        q, k = (compute_rotated_heads(normalized, f"{block}.self_attn.{part}") for part in "qk")
        v = compute_heads(normalized, f"{block}.self_attn.v")
        x = x + apply_linear(_compute_attention(q, k, v), f"{block}.self_attn.o_proj")
        normalized = apply_norm(x, f"{block}.post_attention_layernorm")
        gate, up = (apply_linear(normalized, f"{block}.mlp.{part}_proj") for part in ("gate", "up"))
        x = x + apply_linear(F.silu(gate) * up, f"{block}.mlp.down_proj")
    head = embedding if config.tie_weights else tensors.pop("lm_head.weight")
    return F.linear(apply_norm(x, "model.norm"), head)


def compute_rope_divisors(config: GPTConfig) -> Tensor:
    """What `rope_scaling` divides each frequency by, (D/2,)."""
    if config.rope_scaling != "llama3":
        divisor = config.rope_factor if config.rope_scaling == "linear" else 1.0
        return torch.full((config.head_dim // 2,), divisor)
    period_counts = _compute_base_frequencies(config) * config.rope_original_context / math.tau
    low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
    weights = ((period_counts - low) / (high - low)).clamp(0, 1)
    return 1 / (weights + (1 - weights) / config.rope_factor)


def _compute_base_frequencies(config: GPTConfig) -> Tensor:
    return config.rope_theta ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)


def _split_heads(x: Tensor, config: GPTConfig) -> Tensor:
    return x.unflatten(-1, (-1, config.head_dim)).transpose(1, 2)


def _compute_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)
