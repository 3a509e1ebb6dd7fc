import json

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt.cli import app
from minigpt.errors import UserError
from minigpt.sample import ChatSession, LanguageModel, generate_preview_reply
from minigpt.sample.chat import encode_recent_turns
from minigpt.sample.decoder import Decoder
from tests.chat_models import CONVERSATION, build_messages, get_chat_model, save_chat_model
from tests.small_models import CONTEXT, build_random_model, generate_greedy_ids, save_small_model


def run_chat(directory, *arguments, stdin=None):
    command = ["chat", str(directory), "--temperature", "0", *arguments]
    return CliRunner().invoke(app, command, stdin, catch_exceptions=False)


@pytest.mark.parametrize("kind", ["bpe", "char", "bos"])
def test_a_tuned_model_replies_and_stops(tmp_path, kind):
    assert minigpt.load(save_chat_model(tmp_path, kind)).chat(CONVERSATION[:3], temperature=0) == "it is set"
    assert generate_preview_reply(*get_chat_model(kind), CONVERSATION[:1]) == "a value"
    assert json.loads(run_chat(tmp_path, "-m", "The", "--json").stdout) == {
        "text": "a value",
        "finish": "eot",
    }


def test_interactive_chat_keeps_the_history_and_survives_an_overlong_message(tmp_path):
    result = run_chat(save_chat_model(tmp_path), stdin=f"The\n\n{'x ' * CONTEXT}\nWhy\n")
    assert result.stdout == "a value\nit is set\n"
    assert "Shorten the message" in result.stderr


def test_the_system_message_is_sent_and_control_characters_are_escaped(tmp_path, monkeypatch):
    monkeypatch.setattr(
        ChatSession, "stream_reply", lambda _, messages, **__: (m["content"] for m in messages)
    )
    assert run_chat(save_chat_model(tmp_path), "--system", "\x1b[2J", "-m", "a").stdout == "\\x1b[2Ja\n"


def test_a_base_model_points_to_finetune(tmp_path):
    with pytest.raises(UserError, match="minigpt finetune"):
        run_chat(save_small_model(tmp_path, build_random_model()))


def test_a_session_prefills_only_new_tokens_and_matches_uncached_decoding(monkeypatch):
    tokenizer = get_chat_model()[1]
    model = build_random_model("llama", vocab_size=tokenizer.vocab_size)
    session, lengths = LanguageModel(model, tokenizer, precision="fp32").create_chat_session(), []
    compute_logits = Decoder.compute_logits

    def record_length(self, rows, cache, **options):
        lengths.append(len(rows[0]))
        return compute_logits(self, rows, cache, **options)

    monkeypatch.setattr(Decoder, "compute_logits", record_length)
    prompts, prefill_lengths = [], []
    for messages in (CONVERSATION[:1], CONVERSATION[:3], CONVERSATION[:3], build_messages("Other")):
        lengths.clear()
        text = "".join(session.stream_reply(messages, temperature=0, max_tokens=8, ignore_eot=True))
        prompts.append(tokenizer.encode_chat(messages, add_generation_prompt=True))
        assert session.reply.ids == generate_greedy_ids(model, prompts[-1], 8) and text == session.reply.text
        prefill_lengths.append(lengths[0])
    assert prefill_lengths[:3] == [len(prompts[0]), len(prompts[1]) - len(prompts[0]), 1]


def test_overflow_drops_the_oldest_turns_and_keeps_the_system_message():
    model, tokenizer = get_chat_model()
    messages = build_messages(*map(str, range(41)), system="S")
    expected = tokenizer.encode_chat([messages[0], *messages[-3:]], add_generation_prompt=True)
    assert encode_recent_turns(tokenizer, messages, len(expected) + 2, 1) == (expected, 38)
    session = LanguageModel(model, tokenizer).create_chat_session()
    list(session.stream_reply(messages, ignore_eot=True))
    assert session.reply.finish == "length" and CONTEXT // 4 <= len(session.reply.ids) < CONTEXT
