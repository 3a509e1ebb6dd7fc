import copy

import pytest
import torch

from minigpt.model.lora import LoRAAdapter
from tests.small_models import build_random_model, compute_logits

IDS = [5, 7, 599, 12, 598, 3]


def merge_adapter(base, model, adapter):
    merged = copy.deepcopy(base)
    weights = {name: weight.detach() for name, weight in model.named_parameters(remove_duplicate=False)}
    merged.load_state_dict(adapter.merge_weights(weights))
    return merged


@pytest.mark.parametrize("shape", ["gpt2", "modern-untied", "qwen2"])
def test_the_merged_model_computes_base_plus_adapter(shape):
    base, model = build_random_model(shape), build_random_model(shape)
    adapter = LoRAAdapter(model, 4, torch.float32, token_ids=[598, 599])
    for name, weight in model.named_parameters():
        assert weight.requires_grad == name.endswith(("lora_a", "lora_b", "token_offsets"))
        if weight.requires_grad:
            weight.data.normal_(std=0.1)
    ids = torch.tensor([IDS])
    expected = (model.compute_hidden_states(ids)[0] @ model.head.weight.T).log_softmax(1)
    actual = compute_logits(merge_adapter(base, model, adapter), IDS).log_softmax(1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    assert (actual - compute_logits(base, IDS).log_softmax(1)).abs().max() > 0.1


def test_merging_an_untrained_adapter_restores_the_base_exactly_from_bf16():
    base, model = build_random_model("llama"), build_random_model("llama")
    merged = merge_adapter(base, model, LoRAAdapter(model, 4, torch.bfloat16))
    assert model.blocks[0].mlp.up.weight.dtype == torch.bfloat16
    torch.testing.assert_close(merged.state_dict(), base.state_dict(), atol=0, rtol=0)
