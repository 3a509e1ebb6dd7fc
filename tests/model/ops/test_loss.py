"""The fused losses against torch's plain ones: the value and every gradient."""

import pytest
import torch
import torch.nn.functional as F

from minigpt.model import ops


def generate_inputs(row_count, vocab_size, ignored_share):
    torch.manual_seed(7)
    labels = torch.randint(vocab_size, (row_count,))
    labels[torch.rand(row_count) < ignored_share] = ops.IGNORE_INDEX
    return (
        torch.randn(row_count, 8, requires_grad=True),
        torch.randn(vocab_size, 8, requires_grad=True),
        labels,
    )


def assert_same_gradients(actual, expected, inputs, tolerance=1e-4):
    upstream = torch.randn(expected.shape)
    results = [[output, *torch.autograd.grad(output, inputs, upstream)] for output in (actual, expected)]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("is_compiling", [False, True])
@pytest.mark.parametrize("ignored_share", [0, 0.4, 1])
@pytest.mark.parametrize("scale", [1, 100])
def test_linear_cross_entropy_over_several_chunks(monkeypatch, is_compiling, ignored_share, scale):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: is_compiling)
    x, weight, labels = generate_inputs(1100, 5000, ignored_share)
    expected = F.cross_entropy(x * scale @ weight.T, labels, reduction="sum")
    actual = ops.linear_cross_entropy(x * scale, weight, labels)
    assert_same_gradients(actual, expected, (x, weight), 1e-4 * scale)


@pytest.mark.parametrize("ignored_share", [0, 0.4, 1])
@pytest.mark.parametrize("scale", [1, 100])
def test_log_probs_over_several_chunks(ignored_share, scale):
    x, weight, labels = generate_inputs(1100, 5000, ignored_share)
    expected = -F.cross_entropy(x * scale @ weight.T, labels, reduction="none")
    assert_same_gradients(
        ops.compute_log_probs(x * scale, weight, labels), expected, (x, weight), 1e-4 * scale
    )


def test_log_probs_save_no_logits_for_the_backward_pass():
    x, weight, labels = generate_inputs(1100, 5000, 0)
    saved_sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.numel()) or t, lambda t: t):
        ops.compute_log_probs(x, weight, labels)
    assert max(saved_sizes) == weight.numel()


def test_log_probs_under_autocast_have_fp32_gradients_close_to_the_exact_ones():
    x, weight, labels = generate_inputs(64, 100, 0.3)
    with torch.autocast("cpu", torch.bfloat16):
        actual = ops.compute_log_probs(x, weight, labels)
    assert_same_gradients(actual, -F.cross_entropy(x @ weight.T, labels, reduction="none"), (x, weight), 0.1)


@pytest.mark.parametrize("ignored_share", [0, 0.4])
def test_a_sampled_softmax_over_every_id_is_the_full_loss(ignored_share):
    x, weight, labels = generate_inputs(70, 50, ignored_share)
    actual = ops.sampled_cross_entropy(x, weight, labels, torch.arange(50), torch.zeros(50))
    assert_same_gradients(actual, F.cross_entropy(x @ weight.T, labels, reduction="sum"), (x, weight))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_sampled_softmax_corrects_for_the_inclusion_probabilities(is_sparse):
    x, weight, labels = generate_inputs(70, 50, 0.2)
    sampled_ids, log_inclusion = torch.arange(1, 50, 2), torch.rand(50).log()
    estimate = objective = 0
    for logits, label in zip(x @ weight.T, labels.tolist(), strict=True):
        if label != ops.IGNORE_INDEX:
            negatives = (logits - log_inclusion)[sampled_ids[sampled_ids != label]].exp().sum()
            estimate += (1 + negatives / logits[label].exp()).log()
            objective += (1 + negatives / (logits - log_inclusion)[label].exp()).log()
    actual = ops.sampled_cross_entropy(x, weight, labels, sampled_ids, log_inclusion, is_sparse=is_sparse)
    torch.testing.assert_close(actual, estimate)
    grad_x, grad_weight = torch.autograd.grad(actual * 3, (x, weight))
    assert grad_weight.is_sparse == is_sparse
    expected = torch.autograd.grad(objective * 3, (x, weight))
    torch.testing.assert_close((grad_x, grad_weight.to_dense()), expected, atol=1e-4, rtol=1e-4)


def test_a_label_outside_the_vocabulary_is_an_error():
    x, weight, labels = generate_inputs(70, 50, 0)
    with pytest.raises(IndexError):
        ops.linear_cross_entropy(x, weight, labels + 50)
    with pytest.raises((IndexError, ValueError)):
        ops.linear_cross_entropy(x, weight, labels[1:])
