"""Choosing the precision of inference, and converting a model's linear layers to it."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from minigpt.device import DTYPES, get_dtype_name, select_device, select_dtype
from minigpt.errors import UserError
from minigpt.model.gpt import GPT
from minigpt.model.ops.cpu.quantized import (
    DenseLinear,
    Fp16Linear,
    Int8Linear,
    is_kernel_supported,
    round_to_int8,
)
from minigpt.model.score_head import SCORE_WEIGHT
from minigpt.model.store import build_empty_model

PRECISIONS = ("auto", *DTYPES, "int8")


def round_weights(weight: Tensor, precision: str) -> Tensor:
    """The fp32 values that a packed layer computes with, in "int8" or "fp16"."""
    return round_to_int8(weight) if precision == "int8" else weight.half().float()


def center_head(head: Tensor) -> Tensor:
    """A head with the same softmax, whose logits average zero.

    GPT-2's logits are near -100, where adjacent bf16 numbers are 0.5 apart.
    """
    return head - head.mean(0)


def cast_head(head: Tensor, dtype: torch.dtype) -> Tensor:
    """A head with the same softmax in `dtype`. In fp32 it is `head` itself."""
    return head if dtype == torch.float32 else center_head(head).to(dtype)


def select_inference_device(name: str, precision: str) -> torch.device:
    """The device `name`, which must support `precision`."""
    if precision not in PRECISIONS:
        raise UserError(f"Unknown precision '{precision}'. Use one of: {', '.join(PRECISIONS)}.")
    if precision != "int8":
        return select_device(name)
    if name not in ("auto", "cpu"):
        raise UserError("int8 runs on the CPU only. Omit --device, or choose another precision.")
    if not is_kernel_supported(Int8Linear):
        raise UserError("This build of torch has no 8-bit operators. Choose another precision.")
    return select_device("cpu")


def select_fastest_precision(device: torch.device) -> str:
    """What "auto" means for sampling."""
    if device.type == "cpu":
        return "fp16" if is_kernel_supported(Fp16Linear) else "fp32"
    return get_dtype_name(select_dtype(device))


def create_inference_copy(model: GPT) -> GPT:
    """A frozen copy of `model` in eval mode. It shares the weights' storage."""
    copy = build_empty_model(model.config)
    copy.load_state_dict(
        {name: each for name, each in model.state_dict().items() if name != SCORE_WEIGHT}, assign=True
    )
    return copy.to(model.head.weight.device).eval().requires_grad_(False)


def pack_model(model: GPT, precision: str) -> GPT:
    """An inference copy of `model` with its linear layers in `precision`."""
    packed = create_inference_copy(model)
    build_layer: Callable[[Tensor, Tensor | None], nn.Module]
    if precision == "int8":
        build_layer = Int8Linear
    elif precision == "fp16" and packed.head.weight.is_cpu and is_kernel_supported(Fp16Linear):
        build_layer = Fp16Linear
    else:
        build_layer = functools.partial(DenseLinear, dtype=DTYPES[precision])
        if precision != "fp32":
            packed.head.weight = nn.Parameter(center_head(packed.head.weight), requires_grad=False)

    def replace_linear(name: str) -> None:
        linear = packed.get_submodule(name)
        assert isinstance(linear, nn.Linear)
        packed.set_submodule(
            name, build_layer(linear.weight.data, None if linear.bias is None else linear.bias.data)
        )

    names = [name for name, module in packed.named_modules() if isinstance(module, nn.Linear)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # packing a layer is single-threaded
        list(pool.map(replace_linear, reversed(names)))  # the head first, as it takes the longest
    return packed
