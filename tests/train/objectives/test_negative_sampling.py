import numpy as np
import pytest
import torch
import torch.nn.functional as F

from minigpt.model.ops import sampled_cross_entropy
from minigpt.train.objectives.negative_sampling import NegativeSampler


@pytest.mark.parametrize("reuses_orders", [False, True])
def test_each_id_is_sampled_with_its_inclusion_probability(reuses_orders):
    sampler = NegativeSampler(5000 // np.arange(1, 201), 40, reuses_orders=reuses_orders)
    rng = np.random.default_rng(0)
    samples = np.stack([sampler.sample_ids(rng) for _ in range(3000)])
    assert (np.diff(samples) > 0).all()
    np.testing.assert_allclose(np.bincount(samples.ravel()) / 3000, sampler.inclusion_probs, atol=0.035)


def test_training_with_a_sampled_softmax_finds_the_true_distribution():
    torch.manual_seed(7)
    expected = F.normalize(1 / torch.arange(1.0, 101), p=1, dim=0)
    sampler, rng = NegativeSampler(100 - np.arange(100), 16), np.random.default_rng(0)
    log_inclusion = torch.tensor(sampler.inclusion_probs).log().float()
    logits = torch.zeros(100, 1, requires_grad=True)
    for step in range(1200):
        labels = torch.multinomial(expected, 512, replacement=True)
        sampled_ids = torch.from_numpy(sampler.sample_ids(rng))
        loss = sampled_cross_entropy(torch.ones(512, 1), logits, labels, sampled_ids, log_inclusion) / 512
        logits.data -= 4 * (1 - step / 1200) * torch.autograd.grad(loss, logits)[0]
    assert F.kl_div(logits[:, 0].log_softmax(0), expected, reduction="sum") < 0.005
