"""Which architecture of `transformers` and llama.cpp a config corresponds to."""

from fractions import Fraction
from typing import Any

from minigpt.config import GPTConfig
from minigpt.errors import UserError


def select_family(config: GPTConfig, export_format: str) -> str:
    """One of gpt2, llama, qwen2 and qwen3. A config that matches none is refused by field name."""
    default_head_dim = {"head_dim": Fraction(config.n_embd, config.n_head)}
    required: dict[str, Any]
    if config.position_encoding == "learned":
        family = "gpt2"
        required = {"norm": "layernorm", "mlp": "gelu", "qk_norm": False, "n_kv_head": config.n_head}
        required |= default_head_dim
    else:
        family = "qwen3" if config.qk_norm else "qwen2" if config.qkv_bias else "llama"
        required = {"norm": "rmsnorm", "mlp": "swiglu", "bias": False, "qkv_bias": family == "qwen2"}
        if family == "qwen2":
            required |= default_head_dim
        if family == "llama" and config.n_embd % config.n_head:  # `LlamaConfig` validates this
            required |= default_head_dim
        if family != "llama" and export_format == "gguf" and config.rope_scaling == "llama3":
            required["rope_scaling"] = "none or linear"
    if problems := [
        f"model.{name}={getattr(config, name)} (expected {value})"
        for name, value in required.items()
        if getattr(config, name) != value
    ]:
        raise UserError(
            f"Cannot export --to {export_format}: the nearest architecture, {family}, does not support "
            f"{', '.join(problems)}. Train a model with those values to export it."
        )
    return family
