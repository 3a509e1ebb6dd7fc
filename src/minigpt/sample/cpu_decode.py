"""The decode step in NumPy: `GPT.compute_hidden_states` and the head, for one token on a CPU.

At that size dispatch overhead dominates, and a NumPy call costs a fraction of a call to a torch module.
`decoder.py` uses this step only after verifying it against `GPT`, so an edit to `gpt.py` is never bypassed.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import from_numpy

from minigpt.config import GPTConfig
from minigpt.model import KVCache
from minigpt.model.gpt import compute_rotary_angles
from minigpt.model.ops.cpu.quantized import Vector

Layer = Callable[[Vector], Vector]

_MAX_NUMPY_KEY_ELEMENTS = 2**15  # per layer; above it, torch's multithreaded attention is faster
_MAX_SAFE_SCORE = 60  # fp32 ranges from e^-87 to e^88

# As arrays, because NumPy would convert a Python float at every use.
_HALF, _ONE, _GELU_LINEAR, _GELU_CUBIC = (
    np.array(value, np.float32)
    for value in (0.5, 1, math.sqrt(2 / math.pi), math.sqrt(2 / math.pi) * 0.044715)
)


def _build_norm(module: Any, config: GPTConfig) -> Layer:
    """LayerNorm or RMSNorm.

    (x - mean)·scale·weight + bias is a weighted sum of x·weight, weight and bias, and so one matmul.
    """
    size, eps, is_centered = len(module.weight), config.norm_eps, config.norm == "layernorm"
    terms, factors = np.zeros((3, size), np.float32), np.ones(3, np.float32)
    weighted_input, weight, bias = terms
    weight[:] = module.weight.numpy()
    ones = np.ones_like(weight)
    if is_centered and module.bias is not None:
        bias[:] = module.bias.numpy()

    def apply_norm(x: Vector) -> Vector:
        mean = float(x.dot(ones)) / size if is_centered else 0.0
        scale = (abs(float(x.dot(x)) / size - mean * mean) + eps) ** -0.5
        factors[0], factors[1] = scale, -mean * scale
        np.multiply(x, weight, weighted_input)
        y: Vector = factors.dot(terms)
        return y

    return apply_norm


def _apply_gelu(x: Vector) -> Vector:
    """x/2 · (1 + tanh(√(2/π) · (x + 0.044715·x³)))"""
    y: Vector = x * x
    y *= _GELU_CUBIC
    y += _GELU_LINEAR
    y *= x
    np.tanh(y, out=y)
    y += _ONE
    y *= x
    y *= _HALF
    return y


def _apply_swiglu(x: Vector) -> Vector:
    """silu(gate) · value, where silu(x) = x/2 · (1 + tanh(x/2)) cannot overflow."""
    gate, value = x[: len(x) // 2] * _HALF, x[len(x) // 2 :]
    y: Vector = np.tanh(gate)
    y += _ONE
    y *= gate
    y *= value
    return y


def _compute_attention(q: Vector, k: Vector, v: Vector, ones: Vector) -> Vector:
    """softmax(q·kᵀ)·v, for q of (K, G, D) and k and v of (K, T, D)."""
    if k.size > _MAX_NUMPY_KEY_ELEMENTS:
        heads = from_numpy(q[None]), from_numpy(k[None]), from_numpy(v[None])
        return F.scaled_dot_product_attention(*heads, scale=1.0).numpy()
    scores = q @ k.mT
    # Subtracting each row's largest score only keeps exp in range, and checking the range is faster.
    if scores.item(scores.argmax()) > _MAX_SAFE_SCORE or scores.item(scores.argmin()) < -_MAX_SAFE_SCORE:
        scores -= scores.max(-1, keepdims=True)
    np.exp(scores, scores)
    y: Vector = scores @ v
    y /= scores.dot(ones)
    return y


class _Block:
    def __init__(self, block: Any, config: GPTConfig) -> None:
        self.n_head, self.n_kv_head, self.head_dim = config.n_head, config.n_kv_head, config.head_dim
        self.has_qk_norm, self.is_centered = config.qk_norm, config.norm == "layernorm"
        self.eps = config.norm_eps
        self.scale = np.array(self.head_dim**-0.5, np.float32)
        self.attention_norm = _build_norm(block.attention_norm, config)
        self.mlp_norm = _build_norm(block.mlp_norm, config)
        self.qkv: Layer = block.attention.qkv.forward_vector
        self.attention_out: Layer = block.attention.out.forward_vector
        self.up: Layer = block.mlp.up.forward_vector
        self.activation = _apply_swiglu if config.mlp == "swiglu" else _apply_gelu
        self.mlp_out: Layer = block.mlp.out.forward_vector
        if config.qk_norm:  # one row for each query head and key head, so that all are normalized at once
            norms = [block.attention.q_norm] * self.n_head + [block.attention.k_norm] * self.n_kv_head
            self.qk_gains = np.stack([norm.weight.numpy() for norm in norms]) * self.head_dim**0.5
            has_bias = self.is_centered and config.bias
            self.qk_biases = np.stack([norm.bias.numpy() for norm in norms]) if has_bias else None

    def apply_attention(self, x: Vector, rotations: Any, kv: Vector, ones: Vector) -> Vector:
        """`kv` is this layer's KV cache, (2, K, T, D), whose last position this call writes."""
        qkv = self.qkv(x).reshape(-1, self.head_dim)
        if self.has_qk_norm:
            qk = qkv[: -self.n_kv_head]
            if self.is_centered:
                qk -= qk.mean(1, keepdims=True)
            qk *= self.qk_gains / np.sqrt(np.vecdot(qk, qk) + self.eps * self.head_dim)[:, None]
            if self.qk_biases is not None:
                qk += self.qk_biases
        if rotations is not None:
            pairs = qkv[: -self.n_kv_head].view(np.complex64)
            pairs *= rotations
        kv[:, :, -1] = qkv[self.n_head :].reshape(2, self.n_kv_head, -1)
        # The query heads that share a key head form the query dimension of the matmul.
        q = qkv[: self.n_head].reshape(self.n_kv_head, -1, self.head_dim)
        q *= self.scale
        return self.attention_out(_compute_attention(q, kv[0], kv[1], ones).ravel())

    def apply_mlp(self, x: Vector) -> Vector:
        return self.mlp_out(self.activation(self.up(x)))


class NumpyDecodeStep:
    """Built from the result of `pack_model`, on the CPU."""

    def __init__(self, model: Any) -> None:
        config = model.config
        self.has_rope = config.position_encoding == "rope"
        self.token_embedding = model.token_embedding.weight.numpy()
        if self.has_rope:  # a rotation is a multiplication by a unit complex number
            angles = compute_rotary_angles(config, torch.arange(config.block_size))
            self.position_table = torch.polar(torch.ones_like(angles), angles).numpy()
        else:
            self.position_table = model.position_embedding.weight.numpy()
        self.ones = np.ones((config.block_size, 1), np.float32)  # a matmul with ones is the fastest sum
        self.blocks = [_Block(block, config) for block in model.blocks]
        self.final_norm = _build_norm(model.final_norm, config)
        self.head: Layer = model.head.forward_vector

    def __call__(self, token_id: int, cache: KVCache) -> Vector:
        """Append `token_id` to the sequence in `cache`, and return the next token's logits."""
        length = cache.length + 1
        embedding, position = self.token_embedding[token_id], self.position_table[cache.length]
        x, rotations = (embedding.copy(), position) if self.has_rope else (embedding + position, None)
        ones = self.ones[:length]
        for block, kv in zip(self.blocks, cache.arrays, strict=True):
            x += block.apply_attention(block.attention_norm(x), rotations, kv[:, 0, :, :length], ones)
            x += block.apply_mlp(block.mlp_norm(x))
        cache.length = length
        return self.head(self.final_norm(x))
