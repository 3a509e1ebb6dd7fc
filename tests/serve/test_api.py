"""The server on loopback, through the `openai` client and plain HTTP."""

import http.client
import json
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import pytest
import requests
from openai.types import completion_create_params
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.chat import completion_create_params as chat_create_params

import minigpt
from minigpt.sample import LanguageModel
from minigpt.serve import worker
from tests.chat_models import CONVERSATION, save_chat_model
from tests.processes import start_cli, wait_for_exit
from tests.small_models import ENGLISH, build_random_model, compute_logits, get_tokenizer

ENDLESS = {"model": "base", "prompt": "The", "max_tokens": 30_000, "ignore_eos": True}
CHAT = {"model": "runs/chat", "messages": CONVERSATION[:1], "temperature": 0}


@pytest.fixture(scope="module")
def client(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def get_sequence_count(url):
    return requests.get(f"{url}/health").json()["sequences"]


def start_request(url, body):
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", json.dumps(body))
    return closing(connection)


def test_models_are_listed_and_only_they_can_be_selected(client, tmp_path):
    assert [model.id for model in client.models.list()] == ["runs/chat", "base"]
    assert client.models.retrieve("runs/chat").id == client.models.retrieve("chat").id == "runs/chat"
    with pytest.raises(openai.NotFoundError, match="model must be one of"):
        client.completions.create(model=str(save_chat_model(tmp_path)), prompt="The")


def test_chat_replies_as_the_library_does_and_has_the_types_of_openai(client, models):
    messages = [{"role": "user", "content": [{"type": "text", "text": text} for text in ("T", "he")]}]
    options = CHAT | {"messages": messages, "logprobs": True, "top_logprobs": 3}
    response = ChatCompletion.model_validate(client.chat.completions.create(**options).to_dict(), strict=True)
    (choice,), lm = response.choices, models["runs/chat"]
    assert (choice.message.content, choice.finish_reason) == (
        lm.chat(CONVERSATION[:1], temperature=0),
        "stop",
    )
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == "a value"
    assert response.usage.prompt_tokens == len(
        lm.tokenizer.encode_chat(CONVERSATION[:1], add_generation_prompt=True)
    )
    assert response.usage.completion_tokens == len(choice.logprobs.content) + 1

    stream = client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
    *chunks, last = (ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True) for chunk in stream)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == "a value"
    assert [entry.token for chunk in chunks for entry in chunk.choices[0].logprobs.content] == [
        entry.token for entry in choice.logprobs.content
    ]
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "stop")
    assert last.usage == response.usage

    history = [*CONVERSATION[:1], choice.message.model_dump(), CONVERSATION[2]]
    assert (
        client.chat.completions.create(**CHAT | {"messages": history}).choices[0].message.content
        == "it is set"
    )


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "a val"}, "", "stop"),
        ({"stop": ["zzz", "value!"]}, "a value", "stop"),
        ({"max_completion_tokens": 1, "stop": "a vx"}, "a", "length"),
        ({"max_tokens": 0}, "", "length"),
    ],
)
def test_stop_strings_and_limits_apply_alike_when_streamed(client, options, text, reason):
    choice = client.chat.completions.create(**CHAT, **options).choices[0]
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**CHAT, **options, stream=True)]
    assert (choice.message.content, choice.finish_reason) == (text, reason)
    assert ("".join(chunk.delta.content for chunk in chunks), chunks[-1].finish_reason) == (text, reason)


def test_a_request_gives_the_same_text_alone_and_among_15_others(client, models):
    def complete_prompt(index, stream=False):
        options = {
            "model": "base",
            "prompt": ENGLISH[index : 12 * index + 3],
            "max_tokens": 30,
            "seed": index,
        }
        response = client.completions.create(**options, temperature=index % 2, stream=stream)
        return "".join(chunk.choices[0].text for chunk in (response if stream else [response]))

    alone = list(map(complete_prompt, range(16)))
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(complete_prompt, range(16), [True] * 16)) == alone
    assert alone[1] == models["base"].generate(ENGLISH[1:15], max_tokens=30, seed=1, temperature=1)


def test_choices_are_ordered_by_prompt_and_differ_by_sample(client):
    options = {"model": "base", "n": 2, "seed": 3, "echo": True, "max_tokens": 5}
    response = client.completions.create(prompt=["The", "A name"], **options)
    texts = [choice.text for choice in response.choices]
    assert [text[:3] for text in texts] == ["The", "The", "A n", "A n"] and len(set(texts)) == 4
    assert response.usage.prompt_tokens == len(
        get_tokenizer().encode("The") + get_tokenizer().encode("A name")
    )


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_log_probabilities_of_the_prompt(client, models, max_tokens):
    ids = get_tokenizer().encode(ENGLISH[:100])
    options = {"model": "base", "echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
    choice = client.completions.create(prompt=[ids, ids[:5]], **options).choices[0]
    expected, actual = compute_logits(models["base"].model, ids).log_softmax(1), choice.logprobs
    assert len(actual.tokens) == len(ids) + max_tokens and actual.token_logprobs[0] is None
    assert actual.token_logprobs[1 : len(ids)] == pytest.approx(
        expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4
    )
    assert max(actual.top_logprobs[3].values()) == pytest.approx(expected[2].max().item(), abs=1e-4)
    assert all(map(choice.text.startswith, actual.tokens[: len(ids)], actual.text_offset))


@pytest.mark.parametrize(
    ("changes", "param"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"n": 65}, "n"),
        ({"max_tokens": 10**9}, "max_tokens"),
        ({"stop": ""}, "stop"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "A"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "messages.*"),
        ({"messages": [{"role": "user", "content": ENGLISH[:900]}]}, "messages"),
        ({"model": "base"}, "messages"),
    ],
    ids=range(15),
)
def test_a_bad_or_unsupported_field_gets_a_400_that_names_it(url, changes, param):
    response = requests.post(f"{url}/v1/chat/completions", json=CHAT | changes)
    assert response.status_code == 400 and re.fullmatch(param, response.json()["error"]["param"])


def test_every_field_of_openai_is_either_accepted_or_named(url):
    routes = {"completions": completion_create_params, "chat/completions": chat_create_params}
    for route, module in routes.items():
        body = CHAT if "chat" in route else {"model": "base", "max_tokens": 1}
        names = list(module.CompletionCreateParamsBase.__annotations__)
        assert requests.post(f"{url}/v1/{route}", json=dict.fromkeys(names) | body).ok
        for name in names:
            response = requests.post(f"{url}/v1/{route}", json=body | {name: {"key": [1]}})
            assert response.ok or response.json()["error"]["param"].startswith(name), name


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b'{"model": "base", "temperature": NaN}', 400),
        (b'{"model": "base", "prompt": [600]}', 400),
        (json.dumps({"model": "base", "prompt": [1] * 97}).encode(), 400),
        (b'{"prompt": "The"}', 404),
        (b" " * (2**22 + 1), 413),
    ],
    ids=range(8),
)
def test_a_bad_body_gets_an_error_body(url, body, status):
    response = requests.post(f"{url}/v1/completions", body)
    assert response.status_code == status and response.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_gets_429_and_a_disconnect_frees_its_slots(url, wait_until, monkeypatch, stream):
    monkeypatch.setattr(worker, "MAX_SEQUENCES", 64)
    with start_request(url, ENDLESS | {"n": 64, "stream": stream}):
        wait_until(lambda: get_sequence_count(url) == 64)
        response = requests.post(f"{url}/v1/completions", json=ENDLESS)
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
    wait_until(lambda: get_sequence_count(url) == 0, timeout=10)
    assert requests.post(f"{url}/v1/completions", json={"model": "base", "n": 64}, timeout=20).ok


def test_a_model_that_fails_gets_a_500_and_the_server_goes_on(start_server, models):
    broken = LanguageModel(build_random_model(), get_tokenizer(), precision="fp32")
    broken.model.position_embedding.weight.data[5] = float("nan")
    with start_server(served={"broken": broken}) as url:
        responses = [
            requests.post(f"{url}/v1/completions", json={"max_tokens": n, "seed": 0}) for n in (9, 2)
        ]
    assert [response.status_code for response in responses] == [500, 200]
    assert "not finite" in responses[0].json()["error"]["message"]


def test_another_site_cannot_use_the_server(url):
    def get_status(**headers):
        return requests.post(f"{url}/v1/completions", json={"model": "base"}, headers=headers).status_code

    assert get_status(Origin=url) == get_status(Host="localhost:80") == 200
    assert get_status(Origin="https://site.example") == get_status(Origin="null") == 403
    assert get_status(Host="localhost.example") == get_status(Origin="http://127.0.0.1:1") == 403


def test_the_api_key_is_required_when_it_is_set(start_server):
    with start_server("secret") as url:
        for key, status in (("Bearer secret", 200), ("Bearer secre", 401), ("Bearer é", 401), (None, 401)):
            assert requests.get(f"{url}/v1/models", headers={"Authorization": key}).status_code == status
        assert requests.get(url).ok


def test_an_open_address_without_a_key_and_a_used_port_are_refused_before_loading(url):
    with pytest.raises(minigpt.UserError, match="--api-key"):
        minigpt.serve_models("missing", host="0.0.0.0")
    with pytest.raises(minigpt.UserError, match="Cannot listen"):
        minigpt.serve_models("missing", port=int(url.rpartition(":")[2]))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_finishes_what_is_in_flight_and_prompts_are_not_logged(tmp_path, wait_until):
    log, model = tmp_path / "log.txt", save_chat_model(tmp_path / "model")
    with ExitStack() as stack:
        process = start_cli([sys.executable, "-m", "minigpt", "serve", str(model), "--port=0"], log)
        stack.callback(process.kill)
        wait_until(lambda: log.exists() and "/v1" in log.read_text())
        url = re.search(r"http://[\d.:]+", log.read_text())[0]
        body = {"prompt": "The password", "max_tokens": 1500, "ignore_eos": True, "stream": True}
        response = stack.enter_context(start_request(url, body)).getresponse()
        process.terminate()
        events = response.read().decode().split("\n\n")
        assert len(events) == 1502 and events[-2] == "data: [DONE]"
        assert wait_for_exit(process) == -signal.SIGTERM
    assert "password" not in log.read_text() and "Traceback" not in log.read_text()


def test_truncation_drops_the_oldest_turns_of_a_long_history(client):
    messages = [*CONVERSATION * 500, *CONVERSATION[:1]]
    response = client.chat.completions.create(
        **CHAT | {"messages": messages}, extra_body={"truncation": "auto"}
    )
    assert 50 < response.usage.prompt_tokens < 96
