"""A model's parameter count, FLOPs and memory, computed from its config."""

import re
from typing import NamedTuple

from minigpt.config import GPTConfig, TrainConfig


class Gpu(NamedTuple):
    tflops: float  # the peak for dense 16-bit matmuls
    gigabytes: float
    qualifiers: str = ""  # the other words that may occur in the name of this exact variant


# From NVIDIA's data sheets.
GPUS = {
    "b200": Gpu(2250, 180, "sxm 180gb"),
    "h200-nvl": Gpu(835, 141, "141gb"),
    "h200": Gpu(989, 141, "sxm 141gb"),
    "h100-pcie": Gpu(756, 80, "80gb"),
    "h100-nvl": Gpu(835, 94, "94gb"),
    "h100": Gpu(989, 80, "sxm sxm5 80gb hbm3"),
    "a100-40gb": Gpu(312, 40, "sxm sxm4 pcie"),
    "a100": Gpu(312, 80, "sxm sxm4 pcie 80gb"),
    "l40s": Gpu(362, 48, "48gb"),
    "l4": Gpu(121, 24, "24gb"),
    "a10": Gpu(125, 24, "24gb"),
    "t4": Gpu(65, 16, "16gb"),
}


def find_gpu(name: str) -> Gpu | None:
    """By a short name such as "h100", or the driver's, such as "NVIDIA H100 80GB HBM3".

    Any unknown word gives None: a MIG slice, a vGPU or another variant has a different peak.
    """
    words = set(re.findall(r"[a-z0-9]+", name.lower())) - {"nvidia", "tesla"}
    return next(
        (gpu for key, gpu in GPUS.items() if words - set(gpu.qualifiers.split()) == set(key.split("-"))), None
    )


def count_parameters(model: GPTConfig) -> dict[str, int]:
    """The exact number of parameters in each component."""
    width, bias = model.n_embd, int(model.bias)
    query_size = model.n_head * model.head_dim
    qkv_size = query_size + 2 * model.n_kv_head * model.head_dim
    up_size = model.n_hidden * (2 if model.mlp == "swiglu" else 1)
    norm_size = (2 * model.n_layer + 1) * width + model.qk_norm * model.n_layer * 2 * model.head_dim
    return {
        "token_embedding": model.vocab_size * width,
        "position_embedding": model.block_size * width if model.position_encoding == "learned" else 0,
        "attention": model.n_layer * ((width + model.qkv_bias) * qkv_size + (query_size + bias) * width),
        "mlp": model.n_layer * ((width + bias) * up_size + (model.n_hidden + bias) * width),
        "norms": norm_size * (2 if model.norm == "layernorm" and bias else 1),
        "head": 0 if model.tie_weights else model.vocab_size * width,
    }


def count_flops_per_token(model: GPTConfig, shortlist: int | None = None) -> float:
    """The matmul FLOPs of a forward and a backward pass. Unlike 6·N: with attention, without embeddings."""
    counts = count_parameters(model)
    head = min(shortlist or model.vocab_size, model.vocab_size) * model.n_embd
    # Two matmuls, each over half the context.
    attention = model.n_layer * model.block_size * model.n_head * model.head_dim
    return 6.0 * (counts["attention"] + counts["mlp"] + head + attention)


def estimate_state_bytes(model: GPTConfig, config: TrainConfig, world_size: int) -> int:
    """On each rank: fp32 weights, their gradients, and the optimizers' one or two moments."""
    counts = count_parameters(model)
    muon_parameter_count = counts["attention"] + counts["mlp"] if config.optimizer == "muon" else 0
    bytes_per_parameter = 20 if config.average_steps else 16
    return (bytes_per_parameter * sum(counts.values()) - 4 * muon_parameter_count) // (
        world_size if config.parallel == "fsdp" else 1
    )


def estimate_activation_bytes(model: GPTConfig, config: TrainConfig, *, on_cpu: bool, item_size: int) -> int:
    """The activations that are saved for the backward pass, for each sequence of a micro-batch."""
    width, query_size = model.n_embd, model.n_head * model.head_dim
    block = 4 * 2 * (width + model.qk_norm * query_size)  # the norms' inputs stay fp32
    block += item_size * (3 * width + 4 * query_size + (4 if model.mlp == "swiglu" else 2) * model.n_hidden)
    if on_cpu:  # the attention weights, which flash attention recomputes
        block += item_size * model.n_head * (model.block_size + 64) // 2 * (2 if model.dropout else 1)
    blocks = 4 * width * model.n_layer + block if config.activation_checkpointing else block * model.n_layer
    shortlist = config.get_shortlist(model.vocab_size)
    logits = 12 * (shortlist or (0 if on_cpu else model.vocab_size))  # a CPU computes them in chunks
    if config.compile is True:  # fused kernels keep no fp32 copies
        logits = 2 * item_size * (shortlist or model.vocab_size)
    return model.block_size * (blocks + block + logits)


def estimate_training_bytes(
    model: GPTConfig,
    config: TrainConfig,
    world_size: int,
    *,
    on_cpu: bool,
    item_size: int,
    lora_rank: int = 0,
) -> int:
    """The peak memory of one rank's tensors."""
    micro_batch_size = min(int(config.micro_batch_size), config.batch_size // world_size)
    activations = micro_batch_size * estimate_activation_bytes(
        model, config, on_cpu=on_cpu, item_size=item_size
    )
    head = 4 * model.vocab_size * (2 * model.n_embd + 1024)  # a chunk of logits, and the head's gradient
    can_prime = config.can_prime(tie_weights=model.tie_weights)
    priming_bytes = 45 * (config.prime_tokens or 0) if on_cpu and can_prime else 0  # freed before step 1
    state_bytes = estimate_state_bytes(model, config, world_size)
    if lora_rank:  # the frozen weights, their merged fp32 copy during an evaluation, and the adapters
        adapter_count = model.n_layer * lora_rank * (8 * model.n_embd + 3 * model.n_hidden)
        state_bytes = (item_size + 4) * sum(count_parameters(model).values()) + 16 * adapter_count
    return max(state_bytes + activations + head, priming_bytes)


def choose_micro_batch_size(
    model: GPTConfig, config: TrainConfig, world_size: int, memory: float, *, on_cpu: bool, item_size: int
) -> int:
    """The size of the fewest, most even micro-batches that suit a device with this much memory."""
    # On a CPU a larger micro-batch is no faster once its matmuls are large, and exceeds the cache.
    available_bytes = 2**28 if on_cpu else 0.7 * memory - estimate_state_bytes(model, config, world_size)
    max_size = max(
        1, int(available_bytes / estimate_activation_bytes(model, config, on_cpu=on_cpu, item_size=item_size))
    )
    rank_batch_size = -(-config.batch_size // world_size)
    micro_batch_count = -(-rank_batch_size // max_size)
    if config.compile is True:  # a shorter last micro-batch would cause a recompilation
        micro_batch_count = next(
            (n for n in range(micro_batch_count, 2 * micro_batch_count) if rank_batch_size % n == 0),
            micro_batch_count,
        )
    return -(-rank_batch_size // micro_batch_count)
