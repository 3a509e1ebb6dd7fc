import math

import pytest
import torch

from minigpt.model.ops import linear
from minigpt.train.optimizers.adamw import AdamW
from minigpt.train.optimizers.muon import Muon, orthogonalize_matrices
from minigpt.train.optimizers.sparse_rmsprop import (
    BETA,
    SparseRMSProp,
    coalesce_gradient,
    compute_whitening_matrix,
)

BETAS, GROUP = (0.6, 0.99), {"lr": 0.01, "weight_decay": 0.5}


@pytest.fixture(params=[0, math.inf], ids=["kernel", "torch"])
def implementation(request, monkeypatch):
    monkeypatch.setattr(linear, "MIN_KERNEL_ELEMENTS", request.param)


def train_weight(build_optimizer, gradients):
    weight = torch.nn.Parameter(torch.ones(gradients[0].shape))
    optimizer = build_optimizer([{"params": [weight], **GROUP}])
    for gradient in gradients:
        weight.grad = gradient.clone()
        optimizer.step()
    return weight.detach()


def test_adamw_is_that_of_torch():
    gradients = torch.randn(20, 3, 21, generator=torch.Generator().manual_seed(0))
    expected = train_weight(lambda groups: torch.optim.AdamW(groups, betas=BETAS, fused=True), gradients)
    assert train_weight(lambda groups: AdamW(groups, BETAS), gradients).equal(expected)


def test_sparse_rmsprop_on_one_channel_is_adamw_without_momentum(implementation):
    gradients = torch.randn(20, 3, 1, generator=torch.Generator().manual_seed(0))
    gradients[:, 1] = 0
    sparse = train_weight(SparseRMSProp, gradients)
    dense = train_weight(lambda groups: torch.optim.AdamW(groups, betas=(0.0, BETA)), gradients)
    torch.testing.assert_close(sparse[::2], dense[::2])
    assert sparse[1] == 1


def test_sparse_rmsprop_moves_a_rare_row_about_as_far_as_adamw(implementation):
    gradients = torch.zeros(200, 2, 1)
    gradients[19::20, 0] = gradients[:, 1] = 1
    dense = train_weight(lambda groups: torch.optim.AdamW(groups, betas=(0.0, BETA)), gradients)
    torch.testing.assert_close(train_weight(SparseRMSProp, gradients), dense)
    assert dense[0] < 0.2


def test_the_fused_rmsprop_step_is_the_plain_one(monkeypatch):
    generator, results = torch.Generator().manual_seed(0), []
    gradients = torch.randn(20, 50, 21, generator=generator) * (
        torch.rand(20, 50, 1, generator=generator) < 0.3
    )
    for min_elements in (0, math.inf):
        monkeypatch.setattr(linear, "MIN_KERNEL_ELEMENTS", min_elements)
        results.append(train_weight(SparseRMSProp, gradients))
    torch.testing.assert_close(*results)


def test_whitening_equalizes_the_directions_above_the_damping():
    rotation = torch.linalg.qr(torch.randn(3, 3, generator=torch.Generator().manual_seed(0))).Q
    covariance = rotation @ torch.diag(torch.tensor([0.0, 10.0, 20.0])) @ rotation.T
    matrix = compute_whitening_matrix(covariance)
    expected = torch.tensor([0, 10 / 1.05, 20 / 2.05])
    torch.testing.assert_close(
        torch.linalg.eigvalsh(matrix @ covariance @ matrix), expected, atol=1e-3, rtol=0
    )


@pytest.mark.parametrize("value", [0, math.nan, math.inf])
def test_sparse_rmsprop_leaves_a_degenerate_gradient_to_the_divergence_check(implementation, value):
    weight = train_weight(SparseRMSProp, torch.full((2, 4, 6), float(value)))
    assert ((weight == 1) | weight.isnan()).all()


def test_coalescing_sums_the_terms_of_each_row():
    weight, rows = torch.nn.Parameter(torch.zeros(70_000, 2)), torch.tensor([[69_999, 3, 0, 3, 65_539]])
    weight.grad = torch.sparse_coo_tensor(rows, torch.randn(5, 2), weight.shape, check_invariants=True)
    expected = weight.grad.coalesce()
    torch.testing.assert_close(coalesce_gradient(weight), expected.values())
    assert weight.grad.indices().equal(expected.indices())


@pytest.mark.parametrize("shape", [(40, 24), (24, 40)])
def test_the_fused_muon_step_is_the_plain_one(monkeypatch, shape):
    gradients, results = torch.randn(4, *shape), []
    for min_elements in (0, math.inf):
        monkeypatch.setattr(linear, "MIN_KERNEL_ELEMENTS", min_elements)
        results.append(train_weight(lambda groups: Muon(groups, torch.float32), gradients))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("scale", [0, 1e-20, 1e-8, 1, 1e6])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_orthogonalization_is_bounded_at_any_gradient_scale(implementation, scale, dtype):
    x = torch.randn(2, 63, 16, generator=torch.Generator().manual_seed(0)) * scale
    singular_values = torch.linalg.svdvals(orthogonalize_matrices(x, dtype).float())
    assert singular_values.max() < 1.25
    assert singular_values.min() > 0.6 or scale < 1e-8
