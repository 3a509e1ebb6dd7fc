import json
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import minigpt
from minigpt.errors import UserError
from minigpt.model.store import load_model, read_config, save_model
from minigpt.sample import LanguageModel
from tests.chat_models import build_chat_tokenizer, build_messages, convert_to_transformers
from tests.small_models import ENGLISH, FAMILY_SHAPES, build_random_model, compute_logits, save_small_model

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3_ROPE |= {"low_freq_factor": 2.0, "high_freq_factor": 5.0, "rope_theta": 500.0}
FAMILIES = {
    "llama": {"head_dim": 32, "rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "qwen2": {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e6}},
    "qwen3": {"head_dim": 8},
}


def save_checkpoint(directory, family="llama"):
    """A sharded bf16 checkpoint whose embedding has more rows than its tokenizer has ids."""
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 640}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
    tokenizer = build_chat_tokenizer()
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **sizes, **FAMILIES[family], eos_token_id=tokenizer.eot_id)
    )
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    model.generation_config.eos_token_id = [tokenizer.eot_id, tokenizer.backend.token_to_id("<|tool|>")]
    model.bfloat16().save_pretrained(directory, max_shard_size="100KB")
    convert_to_transformers(tokenizer).save_pretrained(directory)
    return directory


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_at_every_position(tmp_path, family):
    stored = load_model(save_checkpoint(tmp_path, family))
    assert (tmp_path / "model.safetensors.index.json").exists()
    ids = stored.tokenizer.encode(ENGLISH)[:512]
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)(torch.tensor([ids])).logits
    actual = compute_logits(stored.model, ids)
    torch.testing.assert_close(actual, expected[0, :, : stored.tokenizer.vocab_size], atol=1e-3, rtol=0)
    assert LanguageModel(stored.model, stored.tokenizer)._decoder.step is not None


def test_rope_settings_of_transformers_4_are_read(tmp_path):
    expected = read_config(save_checkpoint(tmp_path, "qwen2"))
    update_config(
        tmp_path, rope_parameters=None, rope_theta=1e6, rope_scaling={"type": "linear", "factor": 2}
    )
    assert read_config(tmp_path) == expected


def test_the_template_bos_and_end_ids_are_imported_and_stored(tmp_path):
    stored, expected = load_model(save_checkpoint(tmp_path / "hf")), build_chat_tokenizer()
    save_model(tmp_path / "model", stored.model.config, stored.model.state_dict(), stored.tokenizer, {})
    for actual in (stored.tokenizer, load_model(tmp_path / "model").tokenizer):
        assert (actual.chat_template, actual.bos_id) == (expected.chat_template, expected.bos_id)
        assert actual.stop_ids == expected.stop_ids and len(actual.stop_ids) == 3


def test_sample_and_eval_start_with_bos(tmp_path):
    lm, text = minigpt.load(save_checkpoint(tmp_path), precision="fp32"), ENGLISH[:200].strip()
    ids = AutoTokenizer.from_pretrained(tmp_path).encode(text)
    assert ids[0] == lm.tokenizer.bos_id
    logits = compute_logits(lm.model, ids)
    assert lm.probabilities(text) == pytest.approx(logits[-1].softmax(0).numpy(), abs=1e-5)
    (tmp_path / "text.txt").write_text(text)
    expected = torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])).item()
    result = minigpt.evaluate_model(tmp_path, tmp_path / "text.txt", precision="fp32")
    assert result.loss == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_act": "gelu"}, "hidden_act=gelu"),
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"layer_types": ["sliding_attention"]}, "layer_types"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "rope_type=yarn"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "no factor"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"auto_map": {"AutoModel": "custom.Model"}}, "auto_map"),
        ({"rope_scaling": 5}, "rope_scaling"),
        ({"hidden_size": None}, "no hidden_size"),
        ({"num_hidden_layers": 3}, "do not fit"),
        ({"head_dim": 6}, "do not fit"),
        ({"tie_word_embeddings": True}, "tie_word_embeddings"),
    ],
)
def test_unsupported_fields_are_refused_by_name(tmp_path, changes, message):
    update_config(save_checkpoint(tmp_path, "qwen3"), **changes)
    with pytest.raises(UserError, match=message):
        load_model(tmp_path)


@pytest.mark.parametrize("shape", ["modern", "modern-untied", *FAMILY_SHAPES])
def test_an_export_imports_back(tmp_path, shape):
    model, ids = build_random_model(shape), list(range(90))
    minigpt.export_model(save_small_model(tmp_path / "model", model), to="hf", out=tmp_path / "hf")
    stored = load_model(tmp_path / "hf")
    assert torch.equal(compute_logits(stored.model, ids), compute_logits(model, ids))
    assert stored.tokenizer.bos_id is stored.tokenizer.chat_template is None


@pytest.mark.slow
@torch.no_grad()
def test_smollm2_gives_the_logits_and_greedy_reply_of_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        lm = minigpt.load(name, precision="fp32")
    except UserError as error:
        if "could not be downloaded" not in str(error):
            raise
        pytest.skip(str(error))
    reference = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = lm.tokenizer.encode(ENGLISH)[:1500]
    error = (compute_logits(lm.model, ids) - reference(torch.tensor([ids])).logits[0]).abs().max()
    assert len(ids) == 1500 and error < 1e-3
    messages, tokenizer = (
        build_messages("What is the capital of France?"),
        AutoTokenizer.from_pretrained(name),
    )
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    expected = reference.generate(**inputs, max_new_tokens=20, do_sample=False)[0, inputs.input_ids.size(1) :]
    assert lm.chat(messages, temperature=0, max_tokens=20) == tokenizer.decode(
        expected, skip_special_tokens=True
    )


def test_a_downloaded_model_loads_without_a_request(tmp_path, monkeypatch):
    (save_checkpoint(tmp_path) / "chat_template.jinja").unlink()
    paths = {path.name: str(path) for path in tmp_path.iterdir()}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda _, name: paths.get(name))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_: pytest.fail("made a request"))
    assert load_model("owner/model").tokenizer.bos_id == build_chat_tokenizer().bos_id


def test_a_404_from_a_mirror_is_a_missing_file_and_other_errors_are_raised(tmp_path, monkeypatch):
    save_checkpoint(tmp_path)
    cause = OSError()

    def download_file(_, name):
        if (tmp_path / name).exists():
            return tmp_path / name
        raise LocalEntryNotFoundError(name) from cause

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    cause.response = SimpleNamespace(status_code=404)
    assert load_model("owner/model").tokenizer.chat_template
    cause.response = SimpleNamespace(status_code=503)
    with pytest.raises(UserError, match="could not be downloaded"):
        load_model("owner/model")
