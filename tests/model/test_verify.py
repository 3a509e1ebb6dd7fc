"""After an edit to gpt.py, simulated by monkeypatching, each fast path follows the edit or refuses."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from minigpt.errors import UserError
from minigpt.export import export_model
from minigpt.model import gpt
from minigpt.model.verify import require_linear_head
from minigpt.sample import LanguageModel
from minigpt.sample.decoder import Decoder
from tests.small_models import (
    ENGLISH,
    build_random_model,
    compute_logits,
    generate_greedy_ids,
    get_tokenizer,
    save_small_model,
)


def wrap_forward(patch, module_class, transform):
    forward = module_class.forward
    patch.setattr(module_class, "forward", lambda self, *args: transform(self, forward(self, *args)))


def use_squared_relu(patch):
    patch.setattr(gpt, "apply_gelu", lambda x: x.relu() ** 2)
    patch.setattr(gpt, "apply_swiglu", lambda x: x.chunk(2, -1)[0].relu() ** 2 * x.chunk(2, -1)[1])


def use_sliding_window(patch):
    def compute_attention(q, k, v, *_):
        distances = torch.arange(k.size(2) - q.size(2), k.size(2))[:, None] - torch.arange(k.size(2))
        return F.scaled_dot_product_attention(q, k, v, (distances >= 0) & (distances < 20), enable_gqa=True)

    patch.setattr(gpt, "causal_attention", compute_attention)


def use_other_norm(patch):
    patch.setattr(gpt, "build_norm", lambda config, size: nn.Sequential(nn.Tanh(), nn.LayerNorm(size)))


def add_zero_initialized_parameter(patch):
    initialize = gpt.MLP.__init__

    def initialize_with_gain(self, config):
        initialize(self, config)
        self.gain = nn.Parameter(torch.zeros(config.n_embd))

    patch.setattr(gpt.MLP, "__init__", initialize_with_gain)
    wrap_forward(patch, gpt.MLP, lambda self, y: y * (1 + self.gain))


def mix_positions_in_mlp(patch):
    wrap_forward(patch, gpt.MLP, lambda self, y: y + F.pad(y, (0, 0, 1, -1)))


def read_weight_directly(patch):
    wrap_forward(patch, gpt.MLP, lambda self, y: y + self.out.weight[:, 0])


def add_logit_softcap(patch):
    wrap_forward(patch, gpt.GPT, lambda self, output: (50 * torch.tanh(output[0] / 50), output[1]))


def add_z_loss(patch):
    wrap_forward(patch, gpt.GPT, lambda self, y: (y[0], y[1] + 1e-4 * y[0].logsumexp(-1).square().mean()))


def add_head_bias(patch):
    patch.setattr(gpt, "Linear", lambda *sizes, bias: nn.Linear(*sizes))


CACHEABLE_EDITS = [use_squared_relu, use_sliding_window, use_other_norm, add_zero_initialized_parameter]
BLOCK_EDITS = [*CACHEABLE_EDITS, mix_positions_in_mlp, read_weight_directly]


@pytest.mark.parametrize("shape", ["gpt2", "modern"])
@pytest.mark.parametrize("edit", [*BLOCK_EDITS, add_logit_softcap])
def test_sampling_follows_an_edit_and_export_refuses_it(monkeypatch, tmp_path, shape, edit):
    edit(monkeypatch)
    model, prompt = build_random_model(shape), ENGLISH[:60]
    decoder, ids = Decoder(model, "fp32"), get_tokenizer().encode(prompt)
    assert (decoder.step, decoder.has_kv_cache) == (None, edit in CACHEABLE_EDITS)
    lm = LanguageModel(model, get_tokenizer(), precision="fp32")
    torch.testing.assert_close(
        torch.tensor(lm.probabilities(prompt)), compute_logits(model, ids)[-1].softmax(0)
    )
    samples = lm.sample(prompt, n=2, max_tokens=8, temperature=0, ignore_eot=True).samples
    assert [sample.ids for sample in samples] == [generate_greedy_ids(model, ids, 8)] * 2
    for export_format in ("hf", "gguf"):
        with pytest.raises(UserError, match=r"gpt\.py differs"):
            export_model(
                save_small_model(tmp_path / "model", model), to=export_format, out=tmp_path / "export"
            )
    assert not (tmp_path / "export").exists()


@pytest.mark.parametrize("edit", [add_logit_softcap, add_z_loss, add_head_bias])
def test_the_fused_losses_refuse_an_edit_to_the_head(monkeypatch, edit):
    config = build_random_model().config
    edit(monkeypatch)
    with pytest.raises(UserError, match="fused losses"):
        require_linear_head(config)


@pytest.mark.parametrize("edit", BLOCK_EDITS)
def test_the_fused_losses_accept_an_edit_to_a_block_and_keep_the_rng_state(monkeypatch, edit):
    edit(monkeypatch)
    config, expected = build_random_model(dropout=0.1).config, torch.get_rng_state()
    require_linear_head(config)
    assert torch.equal(torch.get_rng_state(), expected)


@pytest.mark.parametrize("shape", ["gpt2", "llama"])
def test_an_unedited_deep_model_with_a_long_context_uses_the_numpy_step(shape):
    assert Decoder(build_random_model(shape, n_layer=32, block_size=8192), "fp32").step
