"""Each kernel against its reference definition: the value and every gradient."""

import math

import pytest
import torch
import torch.nn.functional as F

from minigpt.model import ops
from minigpt.model.ops import linear
from minigpt.model.ops.cpu import onednn


def generate_input(*shape):
    return torch.randn(*shape, requires_grad=True)


def assert_same(fast, reference, *inputs, tolerance=2e-5):
    results = []
    for function in (fast, reference):
        torch.manual_seed(0)
        y = function(*inputs).float()
        upstream_grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
        results.append([y, *torch.autograd.grad(y, inputs, upstream_grad)])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def compute_reference_attention(q, k, v, dropout_mask=1.0):
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), dim=1) for x in (k, v))
    query_length, key_length = q.size(2), k.size(2)
    causal_mask = torch.arange(key_length) > torch.arange(key_length - query_length, key_length)[:, None]
    scores = (q @ k.mT / math.sqrt(q.size(3))).masked_fill(causal_mask, -math.inf)
    return (scores.softmax(-1) * dropout_mask) @ v


@pytest.fixture(params=["mkl", "onednn"])
def library(request, monkeypatch):
    if request.param == "onednn" and not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(onednn, "is_faster_than_mkl", lambda: request.param == "onednn")


@pytest.mark.parametrize(
    ("query_length", "key_length"), [(1, 1), (5, 5), (64, 64), (151, 151), (1, 9), (4, 9), (37, 90)]
)
@pytest.mark.parametrize("kv_heads", [4, 2])
def test_attention(query_length, key_length, kv_heads):
    q, k, v = (
        generate_input(2, 4, query_length, 8),
        generate_input(2, kv_heads, key_length, 8),
        generate_input(2, kv_heads, key_length, 8),
    )
    assert_same(ops.causal_attention, compute_reference_attention, q, k, v)
    with torch.no_grad():
        torch.testing.assert_close(ops.causal_attention(q, k, v), compute_reference_attention(q, k, v))


@pytest.mark.parametrize(("size", "dtype"), [(8, torch.float32), (7, torch.bfloat16), (80, torch.bfloat16)])
def test_attention_with_a_mask_and_strided_heads(size, dtype):
    mask = (torch.rand(67, 67) < 0.5).tril() | torch.eye(67, dtype=torch.bool)

    def split_heads(qkv):
        return qkv.transpose(1, 2).split([6, 2, 2], dim=1)

    assert_same(
        lambda qkv: ops.causal_attention(*split_heads(qkv), mask=mask),
        lambda qkv: F.scaled_dot_product_attention(*split_heads(qkv.float()), mask, enable_gqa=True),
        generate_input(2, 67, 10, size).to(dtype),
        tolerance=2e-5 if dtype == torch.float32 else 0.05,
    )


def test_attention_drops_weights_after_the_softmax(monkeypatch):
    monkeypatch.setattr(linear, "MIN_KERNEL_ELEMENTS", 0)
    zeros = torch.zeros(3, 2, 40, 40)
    torch.manual_seed(0)  # as in assert_same. With identity values, the output is the dropped weights.
    is_kept = ops.causal_attention(zeros, zeros, zeros + torch.eye(40), 1 / 3) > 0
    assert is_kept.sum() / torch.ones_like(zeros).tril().sum() == pytest.approx(2 / 3, abs=0.02)
    assert not is_kept[0, 0].equal(is_kept[0, 1])
    assert_same(
        lambda q, k, v: ops.causal_attention(q, k, v, 1 / 3),
        lambda q, k, v: compute_reference_attention(q, k, v, is_kept * 1.5),
        *(generate_input(3, 2, 40, 40) for _ in "qkv"),
    )


@pytest.mark.parametrize("p", [0.01, 0.2, 0.9])
def test_dropout_drops_a_fraction_p_and_keeps_the_mean(p):
    x = torch.ones(999, 1001, requires_grad=True)
    y = ops.apply_dropout(x, p)
    assert torch.autograd.grad(y.sum(), x)[0].equal(y)
    assert y.max().item() == pytest.approx(1 / (1 - p))
    is_dropped = y == 0
    assert is_dropped.float().mean() == pytest.approx(p, abs=0.002)
    for other in (is_dropped.roll(1, 0), is_dropped.roll(1, 1), ops.apply_dropout(x, p) == 0):  # independent
        assert (is_dropped & other).float().mean() == pytest.approx(p**2, abs=0.002)


def test_gelu():
    x = torch.linspace(-30, 30, 2001, requires_grad=True)
    assert_same(ops.apply_gelu, lambda x: F.gelu(x, approximate="tanh"), x)


def test_gelu_in_bf16_is_within_rounding_error():
    x = torch.linspace(-8, 8, 2001).bfloat16()
    expected = F.gelu(x.float(), approximate="tanh")
    torch.testing.assert_close(ops.apply_gelu(x).float(), expected, atol=6e-4, rtol=2**-8)


def test_swiglu():
    assert_same(
        ops.apply_swiglu, lambda x: x[..., :6] * x[..., :6].sigmoid() * x[..., 6:], generate_input(3, 5, 12)
    )


@pytest.mark.parametrize("shape", [(3, 50, 24), (3, 5, 4, 24)])
@pytest.mark.parametrize("kind", ["rms", "layer", "layer without bias", "frozen"])
def test_norms(shape, kind):
    is_rms = kind in ("rms", "frozen")
    norm = ops.RMSNorm(24, eps=1e-5) if is_rms else ops.LayerNorm(24, bias=kind == "layer")
    weights = [torch.nn.init.normal_(weight) for weight in norm.requires_grad_(kind != "frozen").parameters()]

    def normalize_plainly(x, *_):
        x = x[:, 1:] + 1
        x = x if is_rms else x - x.mean(-1, keepdim=True)
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weights[0] + sum(weights[1:])

    trainable = [weight for weight in weights if weight.requires_grad]
    assert_same(lambda x, *_: norm((x + 1)[:, 1:]), normalize_plainly, generate_input(*shape), *trainable)


@pytest.mark.parametrize("complex_form", [True, False])
def test_rotary_embedding(complex_form, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: not complex_form)
    angles = torch.randn(5, 1, 4)
    cos, sin = angles.cos(), angles.sin()
    matrices = torch.stack((cos, -sin, sin, cos), dim=-1).view(5, 1, 4, 2, 2)
    assert_same(
        lambda x: ops.apply_rotary_embedding(x, angles),
        lambda x: (matrices @ x.view(2, 5, 3, 4, 2, 1)).view(x.shape),
        generate_input(2, 5, 3, 8),
    )


def test_linear(library):
    layer = ops.Linear(16, 24)
    assert_same(lambda x, *_: layer(x), F.linear, generate_input(3, 40, 16), layer.weight, layer.bias)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("depth", "width"), [(96, 128), (50, 70)])
def test_a_narrow_linear_layer(monkeypatch, dtype, depth, width):
    if dtype not in linear._get_matmul_kernel_dtypes() and dtype != torch.float32:
        pytest.skip("the kernel needs AVX-512's bf16 instructions")
    monkeypatch.setattr(linear, "_get_matmul_kernel_dtypes", lambda: [dtype])
    monkeypatch.setattr(linear, "MIN_THREAD_ROWS", 0)
    layer = ops.Linear(depth, width)

    def project_in_dtype(x, *_):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            return layer(x) / 16

    inputs = generate_input(3, 111, depth), layer.weight, layer.bias
    tolerance = 2e-5 if dtype == torch.float32 else 0.02
    assert_same(project_in_dtype, lambda *each: F.linear(*each) / 16, *inputs, tolerance=tolerance)


@pytest.mark.parametrize(
    "layer", [ops.RMSNorm(32, eps=1e-5), ops.LayerNorm(32), ops.Linear(32, 32), ops.Linear(128, 32)], ids=str
)
def test_a_width_mismatch_is_an_error(layer):
    with pytest.raises(RuntimeError):
        layer(torch.ones(2048 * torch.get_num_threads(), 64))


@pytest.mark.parametrize("options", [{}, {"elementwise_affine": False}])
def test_norms_accept_the_arguments_of_torch(options):
    x = torch.randn(9, 16)
    torch.testing.assert_close(ops.RMSNorm(16, **options)(x), F.rms_norm(x, (16,)))
    torch.testing.assert_close(ops.LayerNorm(16, **options)(x), F.layer_norm(x, (16,)))


def test_attention_broadcasts_keys_and_accepts_narrower_values():
    q, k = torch.randn(3, 2, 20, 8), torch.randn(1, 2, 20, 8)
    for v in (torch.randn(1, 2, 20, 8), torch.randn(3, 2, 20, 4)):
        torch.testing.assert_close(ops.causal_attention(q, k, v), compute_reference_attention(q, k, v))
