import pytest
import torch

from minigpt.export.weights import get_weights
from minigpt.model.hf import gpt2, llama
from tests.small_models import FAMILY_SHAPES, build_random_model


@pytest.mark.parametrize("tie_weights", [True, False])
@pytest.mark.parametrize("shape", ["gpt2", *FAMILY_SHAPES])
def test_import_inverts_export(shape, tie_weights):
    model = build_random_model(shape, tie_weights=tie_weights)
    config, expected = model.config, get_weights(model)
    if shape == "gpt2":
        actual = gpt2.import_weights(exported := gpt2.export_weights(expected), config, {})
    else:
        actual = llama.import_weights(exported := llama.export_weights(expected, config), config)
    assert not exported.keys() & expected.keys()
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
