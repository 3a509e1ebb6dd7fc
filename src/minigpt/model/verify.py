"""Numerical checks that a fast path computes the same function as `gpt.py`, which a user may have edited.

They run on a probe: a narrow model of the same architecture in which every parameter is random. The real
weights would be slower, and a zero-initialized parameter would hide the branch that it scales.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from minigpt.config import GPTConfig
from minigpt.errors import UserError
from minigpt.model.custom import is_custom_model, use_eval_mode
from minigpt.model.gpt import GPT

_MAX_PROBE_LAYERS = 64
_MAX_PROBE_CONTEXT = 2048
_RELATIVE_TOLERANCE = 1e-4  # about a hundred times the rounding error of fp32 in a probe
# What a fast path raises if an edit to gpt.py removed, replaced or resized a module that it reads.
INCOMPATIBILITY_ERRORS = (AttributeError, IndexError, RuntimeError, TypeError, ValueError)


@contextmanager
def create_probe(config: GPTConfig, max_layers: int = _MAX_PROBE_LAYERS) -> Iterator[GPT]:
    """A probe in eval mode, in a context with a forked and seeded RNG, no gradients and no autocast."""
    sizes = {
        "vocab_size": 64,
        "n_layer": min(config.n_layer, max_layers),
        "block_size": min(config.block_size, _MAX_PROBE_CONTEXT),
        "n_embd": 64,
        "n_hidden": 64,
        "n_head": 4,
        "n_kv_head": 4 if config.n_kv_head == config.n_head else 2,
        "head_dim": 16 if config.n_head * config.head_dim == config.n_embd else 8,
    }
    with torch.random.fork_rng(devices=[]), torch.no_grad(), torch.autocast("cpu", enabled=False):
        torch.default_generator.manual_seed(0)
        probe = GPT(config.model_copy(update=sizes))
        for name, parameter in probe.named_parameters():
            if parameter.ndim < 2:
                parameter.uniform_(0.5, 2)
            else:  # large logits, so that a softcap changes them
                parameter.uniform_(-1, 1).mul_(0.2 if name.startswith("blocks.") else 2)
        yield probe.eval()


@contextmanager
def open_probe(model: GPT, max_layers: int = _MAX_PROBE_LAYERS) -> Iterator[GPT]:
    """`create_probe` for a built-in model. A user's model is its own probe, since no config describes it."""
    if not is_custom_model(model):
        with create_probe(model.config, max_layers) as probe:
            yield probe
        return
    with torch.random.fork_rng(devices=[]), use_eval_mode(model):
        torch.default_generator.manual_seed(0)
        yield model


def generate_probe_ids(probe: GPT, max_length: int) -> Tensor:
    """Random token ids, (1, T)."""
    return torch.randint(probe.config.vocab_size, (1, min(max_length, probe.config.block_size)))


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether the largest error is within rounding, relative to the largest expected magnitude."""
    tolerance = _RELATIVE_TOLERANCE * expected.abs().max()
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= tolerance)


def require_linear_head(config: GPTConfig) -> None:
    """The fused losses read `head.weight` and never call `GPT.forward`. Refuse if the two would differ."""
    with create_probe(config, max_layers=2) as probe:
        ids, targets = generate_probe_ids(probe, 8), generate_probe_ids(probe, 8)
        for is_training in (False, True):
            with torch.random.fork_rng(devices=[]):  # the same dropout masks in both passes
                logits, loss = probe.train(is_training)(ids, targets)
            fused_logits = F.linear(probe.compute_hidden_states(ids), probe.head.weight)
            if not (
                is_close(fused_logits, logits) and is_close(F.cross_entropy(logits[0], targets[0]), loss)
            ):
                raise UserError(
                    "GPT.forward is not the cross-entropy of compute_hidden_states(ids) @ head.weight.T, "
                    "which the fused losses of training and evaluation compute. Move the edit of "
                    "model/gpt.py into compute_hidden_states, or revert it."
                )
