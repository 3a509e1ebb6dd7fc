import pytest
import torch.nn.functional as F

import minigpt
from minigpt.data.batches import Batch
from minigpt.model import GPT
from minigpt.train.custom import model as custom_model


def remove_label_shift(patch):
    patch.setattr("minigpt.data.batches.build_next_token_batch", lambda ids: Batch(ids[:, :-1], ids[:, :-1]))


def remove_causal_mask(patch):
    patch.setattr(
        "minigpt.model.gpt.causal_attention", lambda q, k, v, *_: F.scaled_dot_product_attention(q, k, v)
    )


def enlarge_initial_weights(patch):
    patch.setattr("minigpt.model.gpt.INIT_STD", 1.0)


def freeze_block(patch):
    initialize_model = custom_model.initialize_model

    def initialize_with_frozen_block(*arguments):
        model = initialize_model(*arguments)
        model.blocks[1].requires_grad_(False)
        return model

    patch.setattr(custom_model, "initialize_model", initialize_with_frozen_block)


@pytest.mark.parametrize(
    "recipe", [{}, {"optimizer": "muon"}, {"arch": "modern", "optimizer": "muon", "tie_weights": False}]
)
def test_a_correct_setup_passes(prose, small, recipe):
    checks = minigpt.check(prose, **small(dropout=0.2, **recipe))
    assert len(checks) == 5 and all(check.passed for check in checks), checks


def test_a_setup_with_sparse_updates_passes(prose, small):
    options = small(
        arch="modern", optimizer="muon", tie_weights=False, shortlist=16, sparse_updates=True, lr=1e-3
    )
    assert all(check.passed for check in minigpt.check(prose, **options))


@pytest.mark.parametrize(
    ("inject_fault", "cause"),
    [
        (remove_label_shift, "not shifted"),
        (remove_causal_mask, "mask is missing"),
        (enlarge_initial_weights, "too large"),
        (freeze_block, "frozen, such as blocks.1"),
    ],
)
def test_an_injected_fault_is_reported(prose, small, monkeypatch, inject_fault, cause):
    inject_fault(monkeypatch)
    assert any(cause in check.detail for check in minigpt.check(prose, **small()) if not check.passed)


@pytest.mark.parametrize("inject_fault", [remove_label_shift, remove_causal_mask, enlarge_initial_weights])
def test_the_quick_checks_run_before_training(prose, small, metrics, monkeypatch, inject_fault):
    inject_fault(monkeypatch)
    with pytest.raises(minigpt.UserError, match="checks before training failed"):
        minigpt.fit(prose, **small())
    assert not metrics(small())


def test_training_refuses_a_forward_pass_that_the_fused_loss_would_bypass(prose, small, metrics, monkeypatch):
    forward = GPT.forward

    def forward_with_scaled_logits(*args, **kwargs):
        logits, loss = forward(*args, **kwargs)
        return 2 * logits, loss

    monkeypatch.setattr(GPT, "forward", forward_with_scaled_logits)
    with pytest.raises(minigpt.UserError, match="compute_hidden_states"):
        minigpt.fit(prose, **small())
    assert not metrics(small())
