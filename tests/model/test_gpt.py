import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from minigpt import GPT, GPTConfig
from minigpt.config import ModelConfig
from minigpt.config.files import read_values
from minigpt.config.resolved import build_model_config
from minigpt.config.schema import validate_config
from minigpt.model.verify import require_linear_head
from minigpt.sample.decoder import Decoder
from minigpt.train.planning.cost import count_parameters

TINY = {"vocab_size": 1000, "n_embd": 64, "n_layer": 2, "n_head": 4, "block_size": 128}
both_architectures = pytest.mark.parametrize("arch", ["gpt2", "modern"])


def build_model(**changes):
    torch.manual_seed(0)
    return GPT(GPTConfig(**TINY | changes))


def count_elements(model):
    return sum(weight.numel() for weight in model.parameters())


@both_architectures
def test_shapes(arch):
    ids = torch.randint(1000, (2, 4))
    logits, loss = build_model(arch=arch)(ids)
    assert logits.shape == (2, 4, 1000) and loss is None
    assert build_model(arch=arch)(ids, ids)[1].shape == ()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, 172_288),
        ({"tie_weights": False}, 236_288),
        ({"block_size": 256}, 180_480),
        ({"n_head": 2}, 172_288),
    ],
)
def test_parameter_count(changes, expected):
    assert count_elements(build_model(**changes)) == expected


@pytest.mark.parametrize(
    ("preset", "parameters", "first_loss"),
    [
        ("tiny", 172_288, 6.91),
        ("shakespeare", 10_770_816, 4.17),
        ("shakespeare-cpu", 809_856, 4.17),
        ("tales", 8_966_144, 9.01),
        ("gpt2", 124_439_808, 10.82),
    ],
)
def test_presets_have_their_size_and_start_near_ln_v(preset, parameters, first_loss):
    config = validate_config(read_values(preset))
    shape = build_model_config(config, config.known.vocab_size)
    torch.manual_seed(0)
    model = GPT(shape).eval()
    assert count_elements(model) == sum(count_parameters(shape).values()) == parameters
    with torch.no_grad():
        loss = model(*torch.randint(shape.vocab_size, (2, 4, 32)))[1]
    assert loss == pytest.approx(first_loss, abs=0.3)


@given(
    st.fixed_dictionaries(
        {
            "arch": st.sampled_from(["gpt2", "modern"]),
            "n_layer": st.integers(1, 3),
            "n_hidden": st.integers(1, 40),
            "block_size": st.sampled_from([1, 12]),
            "norm": st.sampled_from(["layernorm", "rmsnorm"]),
            "position_encoding": st.sampled_from(["learned", "rope"]),
            "mlp": st.sampled_from(["gelu", "swiglu"]),
            "n_kv_head": st.sampled_from([1, 2, 4]),
            "head_dim": st.sampled_from([None, 6]),
            "rope_scaling": st.sampled_from(["none", "linear", "llama3"]),
            **dict.fromkeys(["bias", "tie_weights", "qk_norm", "qkv_bias"], st.booleans()),
        }
    )
)
def test_every_combination_of_fields_is_counted_trains_and_decodes_on_the_fast_path(fields):
    model, ids = build_model(**fields), torch.randint(1000, (2, fields["block_size"]))
    assert sum(count_parameters(model.config).values()) == count_elements(model)
    require_linear_head(model.config)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(ids, ids.flip(0), loss_only=True)[1]
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss, list(model.parameters())))
    assert Decoder(model, "fp32").step  # which it has only if the step gives the logits of `GPT`


def test_arch_is_a_preset_for_the_unset_fields():
    config = GPTConfig(**ModelConfig(arch="modern", mlp="gelu", bias=True).model_dump(), vocab_size=10)
    assert (config.norm, config.position_encoding, config.qk_norm) == ("rmsnorm", "rope", True)
    assert (config.mlp, config.n_hidden, config.head_dim) == ("gelu", 1024, 32)
    assert not config.bias and not config.qkv_bias
    assert None not in config.model_dump().values()
    assert GPTConfig(**config.model_dump()) == config


def test_init_scales():
    for name, weight in build_model(n_embd=256, n_layer=8).named_parameters():
        if name.endswith("bias"):
            assert not weight.any(), name
        elif "norm" in name:
            assert (weight == 1).all(), name
        else:
            expected = 0.02 / math.sqrt(16) if name.endswith("out.weight") else 0.02
            assert weight.std().item() == pytest.approx(expected, rel=0.03), name


def test_tying():
    tied, untied = build_model(), build_model(tie_weights=False)
    assert tied.head.weight is tied.token_embedding.weight
    assert untied.head.weight is not untied.token_embedding.weight


@both_architectures
@pytest.mark.parametrize("gradients", [True, False])
@pytest.mark.parametrize("position", [1, 63, 64, 127])
def test_a_later_token_never_changes_an_earlier_logit(arch, gradients, position):
    model, ids = build_model(arch=arch), torch.randint(999, (1, 128))
    changed = ids.clone()
    changed[:, position:] += 1
    with torch.set_grad_enabled(gradients):
        before, after = model(ids)[0], model(changed)[0]
    assert torch.equal(before[:, :position], after[:, :position])
    assert not torch.allclose(before[:, position], after[:, position])


@both_architectures
def test_the_loss_alone_is_the_mean_cross_entropy(arch):
    model, (x, y) = build_model(arch=arch), torch.randint(1000, (2, 3, 70))
    plain = F.cross_entropy(model(x)[0].flatten(0, 1), y.flatten())
    logits, fast = model(x, y, loss_only=True)
    assert logits is None
    gradients = [torch.autograd.grad(loss, list(model.parameters())) for loss in (fast, plain)]
    torch.testing.assert_close([fast, gradients[0]], [plain, gradients[1]])


@pytest.mark.parametrize("kind", ["dropout", "embedding_dropout"])
def test_dropout_acts_only_in_training(kind):
    model, ids = build_model(**{kind: 0.5}), torch.randint(1000, (2, 8))
    assert not torch.equal(model(ids)[0], model(ids)[0])
    assert torch.equal(model.eval()(ids)[0], build_model()(ids)[0])


def test_more_tokens_than_the_context_are_refused():
    with pytest.raises(ValueError, match="context of 128"):
        build_model()(torch.zeros(1, 129, dtype=torch.long))
