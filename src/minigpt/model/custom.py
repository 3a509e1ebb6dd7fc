"""A user's own model, from `model_factory`: building it, and which of minigpt's assumptions it meets.

A fast path that reimplements part of `gpt.py` never applies to such a model. docs/custom-models.md has the
protocol.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from minigpt.config import GPTConfig
from minigpt.config.factories import ModelFactory, get_factory_name, require_factory
from minigpt.errors import UserError
from minigpt.model.gpt import GPT
from minigpt.model.ops import Linear
from minigpt.model.score_head import SCORE_WEIGHT, attach_score_head

_FACTORY_ATTRIBUTE = "_model_factory"


def build_custom_model(factory: ModelFactory, config: GPTConfig, seed: int = 0) -> GPT:
    """Call `factory` under `seed`. The global random state is unchanged."""
    require_factory("model_factory", factory)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        model = factory(config)
    if problem := _find_protocol_violation(model, config):
        raise UserError(f"model_factory={get_factory_name(factory)} {problem}.")
    setattr(model, _FACTORY_ATTRIBUTE, factory)
    return model  # type: ignore[no-any-return]


def _find_protocol_violation(model: Any, config: GPTConfig) -> str | None:
    if not isinstance(model, GPT):
        return f"returned a {type(model).__name__}. It must return a minigpt.GPT or a subclass"
    if get_model_factory(model):
        return "returned the same object twice. It must build a new model at each call"
    if getattr(model, "config", None) != config:
        return "changed the config. Pass it on to GPT.__init__ as it is, and set its fields in `settings`"
    if not isinstance(getattr(model, "blocks", None), nn.ModuleList | nn.Sequential):
        return "must keep its layers in `blocks`, an nn.ModuleList"
    tables = [getattr(getattr(model, name, None), "weight", None) for name in ("token_embedding", "head")]
    shape = config.vocab_size, config.n_embd
    if not all(isinstance(table, nn.Parameter) and table.shape == shape for table in tables):
        return f"must have the parameters token_embedding.weight and head.weight, each of shape {shape}"
    if not any(parameter.requires_grad for parameter in model.parameters()):
        return "has no parameter with requires_grad=True"
    if (tables[0] is tables[1]) != config.tie_weights:
        return (
            f"{'does not tie' if config.tie_weights else 'ties'} head.weight to token_embedding.weight, but "
            f"model.tie_weights is {config.tie_weights}. Follow config.tie_weights, or change that setting"
        )
    if names := [name for name, value in model.state_dict().items() if not isinstance(value, Tensor)]:
        return f"has {names[0]} in its state_dict, which is not a tensor. Use register_buffer"
    return None


def get_model_factory(model: GPT) -> ModelFactory | None:
    return getattr(model, _FACTORY_ATTRIBUTE, None)


def is_custom_model(model: GPT) -> bool:
    """Whether `model` may compute something other than `GPT(model.config)` with the same weights."""
    return get_model_factory(model) is not None or type(model) is not GPT


def has_fusable_head(model: GPT) -> bool:
    """Whether `forward` is known to be the cross-entropy of `compute_hidden_states(ids) @ head.weight.T`.

    This is decided by structure, because a numerical test would miss a clamp that its inputs do not reach.
    """
    if not is_custom_model(model):
        return True  # `verify.require_linear_head` covers edits to gpt.py
    is_patched = any(
        "forward" in vars(module) or module._forward_hooks or module._forward_pre_hooks
        for module in (model, model.head)
    )
    is_linear = type(model.head) in (Linear, nn.Linear) and model.head.bias is None
    return type(model).forward is GPT.forward and is_linear and not is_patched


def rebuild_model(model: GPT, weights: Mapping[str, Tensor], seed: int = 0) -> GPT:
    """A new CPU model from the factory of `model`, with copies of `weights` and of its buffers."""
    factory = get_model_factory(model)
    assert factory is not None
    copy = build_custom_model(factory, model.config, seed)
    if SCORE_WEIGHT in weights:
        attach_score_head(copy)
    copy.load_state_dict({**model.state_dict(), **weights})
    return copy


@contextmanager
def use_eval_mode(model: nn.Module) -> Iterator[None]:
    """Eval mode without gradients or autocast. Each module's mode is restored afterwards."""
    training_modules = [module for module in model.modules() if module.training]
    if training_modules:
        model.eval()
    try:
        with torch.no_grad(), torch.autocast(next(model.parameters()).device.type, enabled=False):
            yield
    finally:
        for module in training_modules:
            module.training = True


def generate_test_ids(model: GPT, row_count: int, max_length: int) -> Tensor:
    """Scattered token ids on the model's device. A formula gives the same ones in every version of torch."""
    length = min(max_length, model.config.block_size)
    indices = torch.arange(row_count * length, device=model.head.weight.device).view(row_count, length)
    return (indices + 11) ** 3 % 1_000_003 % model.config.vocab_size


def compute_logits(model: GPT, ids: Tensor) -> Tensor:
    """The logits (B, T, V) of the model's own `forward`, in fp32."""
    output = model(ids)
    logits = output[0] if isinstance(output, tuple) and len(output) == 2 else None
    if not isinstance(logits, Tensor) or logits.shape != (*ids.shape, model.config.vocab_size):
        raise UserError(
            f"{type(model).__name__}.forward must return (logits, loss), with logits of shape "
            "(batch, length, vocab_size)."
        )
    return logits.float()
