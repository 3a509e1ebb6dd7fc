"""A model's weights in the layout and dtype of an export."""

import math

import torch
from torch import Tensor

from minigpt.errors import UserError
from minigpt.model import GPT
from minigpt.model.hf import gpt2, llama
from minigpt.model.hf.names import Weights


def get_weights(model: GPT) -> Weights:
    """The parameters by name. A tied head appears once, as the token embedding."""
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


def convert_weights(model: GPT, family: str) -> Weights:
    """The parameters under the names and in the layout of `transformers`."""
    weights = get_weights(model)
    return gpt2.export_weights(weights) if family == "gpt2" else llama.export_weights(weights, model.config)


def cast_tensor(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor` in `dtype`. Values that are not finite or that overflow it are refused."""
    low, high = map(float, tensor.aminmax())
    if not math.isfinite(high - low):
        raise UserError(f"{name} has values that are not finite: training diverged. Train with a lower rate.")
    if max(-low, high) > torch.finfo(dtype).max:
        raise UserError(f"{name} has values too large for 16 bits. Export with --dtype f32.")
    return tensor.to(dtype)
