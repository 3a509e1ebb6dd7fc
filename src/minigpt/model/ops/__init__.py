"""The operations that `gpt.py` is written in, each dispatched to the fastest kernel for the device.

`tests/model/ops` compares each with its reference definition. The CPU kernels are in `cpu/`.
"""

from minigpt.model.ops.attention import apply_rotary_embedding, causal_attention
from minigpt.model.ops.linear import Linear, get_matmul_dtype
from minigpt.model.ops.loss import IGNORE_INDEX, compute_log_probs, linear_cross_entropy
from minigpt.model.ops.pointwise import LayerNorm, RMSNorm, apply_dropout, apply_gelu, apply_swiglu
from minigpt.model.ops.sampled_softmax import sampled_cross_entropy

__all__ = [
    "IGNORE_INDEX",
    "LayerNorm",
    "Linear",
    "RMSNorm",
    "apply_dropout",
    "apply_gelu",
    "apply_rotary_embedding",
    "apply_swiglu",
    "causal_attention",
    "compute_log_probs",
    "get_matmul_dtype",
    "linear_cross_entropy",
    "sampled_cross_entropy",
]
