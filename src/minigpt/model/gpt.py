"""The GPT, parts before the whole.

Shapes: B sequences of T tokens, width C, H heads of size D (K heads for keys and values), V token ids.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from minigpt.config import GPTConfig
from minigpt.model.cache import KVCache
from minigpt.model.ops import (
    IGNORE_INDEX,
    LayerNorm,
    Linear,
    RMSNorm,
    apply_dropout,
    apply_gelu,
    apply_rotary_embedding,
    apply_swiglu,
    causal_attention,
    get_matmul_dtype,
    linear_cross_entropy,
)

INIT_STD = 0.02


def build_norm(config: GPTConfig, size: int) -> nn.Module:
    if config.norm == "rmsnorm":
        return RMSNorm(size, eps=config.norm_eps)
    return LayerNorm(size, eps=config.norm_eps, bias=config.bias)


def compute_rotary_angles(config: GPTConfig, positions: Tensor) -> Tensor:
    """RoPE rotates each pair of a head's channels by position x frequency: (T, 1, D/2)."""
    exponents = torch.arange(0, config.head_dim, 2, device=positions.device) / config.head_dim
    frequencies = config.rope_theta**-exponents
    if config.rope_scaling == "linear":
        frequencies = frequencies / config.rope_factor
    elif config.rope_scaling == "llama3":  # scale the low frequencies, keep the high, interpolate between
        period_counts = frequencies * config.rope_original_context / math.tau
        low, high = config.rope_low_freq_factor, config.rope_high_freq_factor
        weights = ((period_counts - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / config.rope_factor, frequencies, weights)
    return positions[..., None, None] * frequencies


class Attention(nn.Module):
    """Causal self-attention. With K < H it is grouped-query attention."""

    def __init__(self, config: GPTConfig, layer_index: int) -> None:
        super().__init__()
        self.layer_index = layer_index
        self.dropout = config.dropout
        self.head_dim = config.head_dim
        self.head_counts = [config.n_head, config.n_kv_head, config.n_kv_head]
        self.qkv = Linear(config.n_embd, sum(self.head_counts) * self.head_dim, bias=config.qkv_bias)
        self.out = Linear(config.n_head * self.head_dim, config.n_embd, bias=config.bias)
        self.q_norm = build_norm(config, self.head_dim) if config.qk_norm else nn.Identity()
        self.k_norm = build_norm(config, self.head_dim) if config.qk_norm else nn.Identity()

    def project(self, x: Tensor, angles: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """Queries (B, H, T, D), keys and values (B, K, T, D)."""
        q, k, v = self.qkv(x).unflatten(2, (-1, self.head_dim)).split(self.head_counts, dim=2)
        q, k = self.q_norm(q), self.k_norm(k)
        if angles is not None:
            q, k = apply_rotary_embedding(q, angles), apply_rotary_embedding(k, angles)
        return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)

    def forward(self, x: Tensor, angles: Tensor | None, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        q, k, v = self.project(x, angles)
        if cache is not None:  # the KV cache has the keys and values of the earlier positions
            k, v = cache.update_layer(self.layer_index, k, v)
        y = causal_attention(q, k, v, self.dropout if self.training else 0.0, mask)  # (B, H, T, D)
        return self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)


class MLP(nn.Module):
    """Up-projection, activation, down-projection. In SwiGLU, the first half of `up` gates the second."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.is_gated = config.mlp == "swiglu"
        self.up = Linear(config.n_embd, config.n_hidden * (2 if self.is_gated else 1), bias=config.bias)
        self.out = Linear(config.n_hidden, config.n_embd, bias=config.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        return self.out(apply_swiglu(x) if self.is_gated else apply_gelu(x))


class Block(nn.Module):
    """A pre-norm transformer block."""

    def __init__(self, config: GPTConfig, layer_index: int) -> None:
        super().__init__()
        self.attention_norm = build_norm(config, config.n_embd)
        self.attention = Attention(config, layer_index)
        self.mlp_norm = build_norm(config, config.n_embd)
        self.mlp = MLP(config)
        self.dropout = config.dropout

    def forward(self, x: Tensor, angles: Tensor | None, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        p = self.dropout if self.training else 0.0
        x = x + apply_dropout(self.attention(self.attention_norm(x), angles, cache, mask), p)
        return x + apply_dropout(self.mlp(self.mlp_norm(x)), p)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        self.token_embedding = nn.Embedding(config.vocab_size, config.n_embd)
        if config.position_encoding == "learned":
            self.position_embedding = nn.Embedding(config.block_size, config.n_embd)
        self.blocks = nn.ModuleList(Block(config, index) for index in range(config.n_layer))
        self.final_norm = build_norm(config, config.n_embd)
        self.head = Linear(config.n_embd, config.vocab_size, bias=False)
        if config.tie_weights:
            self.head.weight = self.token_embedding.weight
        self.init_weights()

    def init_weights(self) -> None:
        # 2·n_layer branches add to the residual stream; this makes its variance independent of depth.
        residual_std = INIT_STD / math.sqrt(2 * self.config.n_layer)
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                nn.init.zeros_(parameter)
            elif parameter.ndim == 2:
                nn.init.normal_(parameter, std=residual_std if name.endswith("out.weight") else INIT_STD)

    def compute_hidden_states(
        self,
        ids: Tensor,
        cache: KVCache | None = None,
        *,
        positions: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        """Token ids (B, T) to the head's input (B, T, C). `ids` continue the tokens in the KV cache.

        Packed examples, and cached rows of unequal length, have their own `positions` and attention `mask`.
        """
        start = cache.length if cache is not None else 0
        end, is_packed = start + ids.size(1), positions is not None
        if positions is None:
            if end > self.config.block_size:
                raise ValueError(f"{end} tokens do not fit a context of {self.config.block_size}")
            positions = torch.arange(start, end, device=ids.device)
        x, angles = self.token_embedding(ids), None
        if self.config.position_encoding == "learned":
            x = x + self.position_embedding(positions)
        else:
            angles = compute_rotary_angles(self.config, positions)
        if self.training and not is_packed and get_matmul_dtype(x) == torch.bfloat16:
            x = x.bfloat16()  # half the memory traffic; scoring and post-training need fp32's precision
        x = apply_dropout(x, self.config.embedding_dropout if self.training else 0.0)
        for block in self.blocks:
            x = block(x, angles, cache, mask)
        if cache is not None:
            cache.length = end
        return self.final_norm(x)

    def forward(
        self,
        ids: Tensor,
        targets: Tensor | None = None,
        *,
        loss_only: bool = False,
    ) -> tuple[Tensor | None, Tensor | None]:
        """Logits (B, T, V) and, given targets (B, T), their mean cross-entropy.

        `loss_only` fuses `head.weight` with the loss, as training does, and never materializes the logits.
        """
        x = self.compute_hidden_states(ids)
        if targets is None:
            return self.head(x), None
        if loss_only:
            total = linear_cross_entropy(x.flatten(0, 1), self.head.weight, targets.flatten())
            return None, total / (targets != IGNORE_INDEX).sum()
        logits = self.head(x)
        return logits, F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
