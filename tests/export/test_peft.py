import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minigpt
from minigpt.model.store import load_model
from tests.chat_models import CONVERSATION, build_finetune_options, save_chat_model, write_conversations
from tests.small_models import build_random_model, compute_logits, save_small_model


@pytest.mark.parametrize("shape", ["chat", "gpt2", "modern-untied", "qwen2"])
def test_peft_and_the_merged_export_give_the_logits_of_the_run(tmp_path, shape):
    """All but the first base model get new chat tokens."""
    base = tmp_path / "base"
    save_chat_model(base) if shape == "chat" else save_small_model(base, build_random_model(shape))
    options = build_finetune_options(tmp_path / "run")
    assert minigpt.finetune(base, write_conversations(tmp_path / "a.jsonl"), lora_rank=4, **options).best_step
    for model, to, name in (
        (base, "hf", "base-hf"),
        (options["out"], "hf", "hf"),
        (options["out"], "peft", "peft"),
    ):
        minigpt.export_model(model, to=to, out=tmp_path / name)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "peft")
    ids = tokenizer.apply_chat_template(CONVERSATION, return_tensors="pt")["input_ids"]
    expected = compute_logits(load_model(options["out"]).model, ids[0].tolist())
    base_model = AutoModelForCausalLM.from_pretrained(tmp_path / "base-hf")
    base_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "hf")
    for model in (peft.PeftModel.from_pretrained(base_model, tmp_path / "peft"), merged):
        torch.testing.assert_close(model(ids).logits[0], expected, atol=1e-3, rtol=0)


def test_a_model_without_an_adapter_is_refused(tmp_path):
    with pytest.raises(minigpt.UserError, match="no adapter"):
        minigpt.export_model(save_chat_model(tmp_path / "model"), to="peft", out=tmp_path / "peft")
