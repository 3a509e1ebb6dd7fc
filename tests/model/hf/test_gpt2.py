import json
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

from minigpt.errors import UserError
from minigpt.model.store import load_model
from minigpt.sample import LanguageModel
from tests.small_models import SCRIPTS, compute_logits, get_tokenizer, require_openai_gpt2

IDS = list(range(100, 132))


def save_checkpoint(directory, shard_size="1GB", **settings):
    torch.manual_seed(0)
    sizes = {"vocab_size": 600, "n_layer": 2, "n_head": 4, "n_embd": 32, "n_positions": 32}
    model = GPT2LMHeadModel(GPT2Config(**sizes | settings, bos_token_id=599, eos_token_id=599)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.2
    model.save_pretrained(directory, max_shard_size=shard_size)
    get_tokenizer("hf").save(directory / "tokenizer.json")
    return model


def assert_same_logits(directory, reference):
    expected = reference(torch.tensor([IDS])).logits[0, :, :600]
    torch.testing.assert_close(compute_logits(load_model(directory).model, IDS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"tie_word_embeddings": False, "n_inner": 40, "layer_norm_epsilon": 1e-2},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"vocab_size": 640, "activation_function": "gelu_pytorch_tanh"},
        {"shard_size": "50KB"},
    ],
    ids=str,
)
def test_a_checkpoint_gives_the_logits_of_transformers(tmp_path, settings):
    assert_same_logits(tmp_path, save_checkpoint(tmp_path, **settings))


def test_an_old_checkpoint_with_a_pickle_and_a_vocab_file(tmp_path):
    model = save_checkpoint(tmp_path)
    masks = {"h.0.attn.bias": torch.ones(1, 1, 32, 32), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    torch.save(model.transformer.state_dict() | masks, tmp_path / "pytorch_model.bin")
    get_tokenizer("hf").backend.model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<|endoftext|>": 599}))
    (tmp_path / "model.safetensors").unlink()
    (tmp_path / "tokenizer.json").unlink()
    assert_same_logits(tmp_path, model)
    text, loaded = "".join(SCRIPTS.values()), load_model(tmp_path).tokenizer
    assert (loaded.encode(text), loaded.eot_id) == (get_tokenizer("hf").encode(text), 599)


def test_a_pickle_is_not_run(tmp_path):
    class Touches:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    save_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save({"wte.weight": Touches()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="runs no code"):
        load_model(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma", "architectures": ["GemmaForCausalLM"]}, r"gemma \(GemmaForCausalLM\)"),
        ({"activation_function": "relu"}, "activation relu"),
        ({"add_cross_attention": True}, "cross-attention"),
        ({"vocab_size": 300}, "600 ids"),
    ],
)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, settings, message):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"} | settings))
    get_tokenizer("hf").save(tmp_path / "tokenizer.json")
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


def test_importing_needs_no_transformers(tmp_path):
    save_checkpoint(tmp_path)
    code = "import sys, minigpt; sys.modules['transformers'] = None; minigpt.load(sys.argv[1])"
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 0


def test_openai_gpt2_gives_the_logits_and_greedy_tokens_of_transformers():
    name, prompt = require_openai_gpt2(), "The jackal and the Brahman met by the river, and"
    stored, reference = load_model(name), AutoModelForCausalLM.from_pretrained(name)
    ids = AutoTokenizer.from_pretrained(name).encode(prompt)
    assert stored.tokenizer.encode(prompt) == ids
    assert sum(parameter.numel() for parameter in stored.model.parameters()) == 124_439_808
    lm = LanguageModel(stored.model, stored.tokenizer, precision="fp32")
    ids += lm.sample(prompt, max_tokens=100, temperature=0, ignore_eot=True).samples[0].ids
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0]
    actual = compute_logits(stored.model, ids)
    torch.testing.assert_close(actual[:-100], expected[:-100], atol=1e-3, rtol=0)
    # In fp32 all logits of a position can shift together by 3e-3, even between transformers' own attentions.
    torch.testing.assert_close(actual.log_softmax(1), expected.log_softmax(1), atol=1e-3, rtol=0)
    # Each token is the likeliest after those before it, so transformers' greedy loop makes the same ones.
    assert expected[-101:-1].argmax(1).tolist() == ids[-100:]


@pytest.mark.parametrize(
    "settings",
    [{"n_layer": 2_000_000}, {"vocab_size": "many"}, {"model_type": "other", "architectures": 5}],
    ids=str,
)
def test_invalid_settings_are_refused(tmp_path, monkeypatch, settings):
    save_checkpoint(tmp_path)
    path = tmp_path / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    monkeypatch.setattr("minigpt.model.store.GPT", lambda _: pytest.fail("built a model"))
    with pytest.raises(UserError, match=r"config\.json"):
        load_model(tmp_path)


def test_imported_nan_weights_are_refused(tmp_path):
    model = save_checkpoint(tmp_path)
    model.transformer.ln_f.bias.data[0] = torch.nan
    model.save_pretrained(tmp_path)
    with pytest.raises(UserError, match="NaN"):
        load_model(tmp_path)
