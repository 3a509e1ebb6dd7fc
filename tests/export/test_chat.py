import re

import gguf
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from minigpt.export import export_model
from minigpt.model.store import read_tokenizer
from tests.chat_models import CONVERSATION, get_chat_model, save_chat_model
from tests.export.test_gguf import run_llama_cpp

pytestmark = pytest.mark.parametrize("kind", ["bpe", "char", "bos"])


def test_transformers_gives_the_same_ids_and_reply(tmp_path, monkeypatch, capsys, kind):
    path, tokenizer = tmp_path / "hf", get_chat_model(kind)[1]
    export_model(save_chat_model(tmp_path / "model", kind), to="hf", out=path)
    exported, model = AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path)
    inputs = exported.apply_chat_template(CONVERSATION[:3], add_generation_prompt=True, return_tensors="pt")
    assert inputs.input_ids[0].tolist() == tokenizer.encode_chat(CONVERSATION[:3], add_generation_prompt=True)
    assert exported.encode("The") == tokenizer.encode_with_bos("The")
    reply = model.generate(**inputs, max_new_tokens=30)[0, inputs.input_ids.size(1) :].tolist()
    assert exported.decode(reply[:-1]) == "it is set" and reply[-1] in tokenizer.stop_ids
    imported = read_tokenizer(path)
    assert (imported.stop_ids, imported.bos_id) == (tokenizer.stop_ids, tokenizer.bos_id)

    card = (path / "README.md").read_text()
    monkeypatch.chdir(path)
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], {})
    assert "a value" in capsys.readouterr().out and "not been tuned" not in card


def test_llama_cpp_chats_through_the_embedded_template(tmp_path, kind):
    path, tokenizer = tmp_path / "model.gguf", get_chat_model(kind)[1]
    export_model(save_chat_model(tmp_path / "model", kind), to="gguf", out=path)
    fields = gguf.GGUFReader(path).fields
    stop_ids = {field.contents() for name, field in fields.items() if re.search(r"\.eo._token_id", name)}
    assert stop_ids == tokenizer.stop_ids
    options = ["--jinja", "-cnv", "--single-turn", "--temp", 0, "-n", 30, "-t", 1, "--no-display-prompt"]
    # On a busy machine its output sometimes is truncated. A complete one ends with a blank line.
    outputs = (run_llama_cpp("llama-completion", path, *options, text="The") for _ in range(10))
    assert next(output for output in outputs if output.endswith("\n\n")).strip() == "a value [end of text]"
