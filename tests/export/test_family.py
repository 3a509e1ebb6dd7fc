import pytest

from minigpt import GPTConfig
from minigpt.errors import UserError
from minigpt.export.family import select_family
from minigpt.export.reference import require_same_logits
from tests.small_models import FAMILY_SHAPES


@pytest.mark.parametrize(("family", "fields"), [("gpt2", {}), *FAMILY_SHAPES.items()])
def test_a_deep_model_has_its_family_and_passes_the_numerical_check(family, fields):
    config = GPTConfig(vocab_size=100, n_layer=32, **fields)
    assert select_family(config, "hf") == select_family(config, "gguf") == family
    require_same_logits(config, family)


@pytest.mark.parametrize(
    ("arch", "name", "value"),
    [
        ("gpt2", "norm", "rmsnorm"),
        ("gpt2", "mlp", "swiglu"),
        ("gpt2", "qk_norm", True),
        ("gpt2", "n_kv_head", 2),
        ("gpt2", "head_dim", 64),
        ("modern", "norm", "layernorm"),
        ("modern", "mlp", "gelu"),
        ("modern", "qkv_bias", True),
        ("modern", "rope_scaling", "llama3"),
    ],
)
def test_an_unsupported_field_is_refused_by_name(arch, name, value):
    with pytest.raises(UserError, match=f"model.{name}={value} "):
        select_family(GPTConfig(vocab_size=100, arch=arch, **{name: value}), "gguf")
