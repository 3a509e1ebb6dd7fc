import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st

from minigpt.errors import UserError
from minigpt.model import quantize
from minigpt.model.ops.cpu import quantized
from minigpt.model.ops.cpu.quantized import Fp16Linear, Int8Linear, is_kernel_supported
from minigpt.model.quantize import (
    pack_model,
    round_weights,
    select_inference_device,
)
from tests.small_models import build_random_model


@pytest.mark.parametrize(("layer", "precision"), [(Fp16Linear, "fp16"), (Int8Linear, "int8")])
@given(outputs=st.integers(1, 300), inputs=st.integers(1, 70), with_bias=st.booleans())
@example(outputs=1100, inputs=9, with_bias=True)
def test_a_packed_layer_is_a_matmul_with_rounded_weights(layer, precision, outputs, inputs, with_bias):
    if not is_kernel_supported(layer):
        pytest.skip("this CPU lacks the operator")
    torch.manual_seed(0)
    weight, x = torch.randn(outputs, inputs), torch.randn(2, 3, inputs)
    bias = torch.randn(outputs) if with_bias else None
    assert (round_weights(weight, precision) - weight).abs().max() <= weight.abs().max() / 254
    expected, module = F.linear(x, round_weights(weight, precision), bias), layer(weight, bias)
    torch.testing.assert_close(module(x), expected, atol=2e-2 if layer is Int8Linear else 1e-4, rtol=0)
    torch.testing.assert_close(
        torch.from_numpy(module.forward_vector(x[0, 0].numpy())), expected[0, 0], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_packing_does_not_modify_the_model(precision):
    model = build_random_model().train()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    pack_model(model, precision)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert model.training
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_without_the_private_operators_auto_is_fp32(monkeypatch):
    monkeypatch.setattr(quantize, "is_kernel_supported", is_kernel_supported.__wrapped__)
    monkeypatch.setattr(quantized, "_get_operator", lambda name: getattr(torch.ops.quantized, f"no_{name}"))
    assert quantize.select_fastest_precision(torch.device("cpu")) == "fp32"
    with pytest.raises(UserError, match="no 8-bit operators"):
        select_inference_device("cpu", "int8")


def test_unsupported_precisions_are_refused():
    with pytest.raises(UserError, match="auto, fp32, bf16, fp16, int8"):
        select_inference_device("cpu", "int4")
    with pytest.raises(UserError, match="CPU only"):
        select_inference_device("cuda", "int8")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)])
def test_a_dense_layer_gives_the_same_result_after_a_batch_has_packed_it(dtype, tolerance):
    torch.manual_seed(0)
    weight, bias = torch.randn(1024, 256) / 16, torch.randn(1024)
    layer = quantized.DenseLinear(weight, bias, dtype)
    for x in (torch.randn(1, 5, 256), torch.randn(4, 5, 256)[:, -1:], torch.randn(256)):
        torch.testing.assert_close(layer(x), F.linear(x, weight, bias), atol=tolerance, rtol=0)
