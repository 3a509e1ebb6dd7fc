import json
import re

import pytest
from typer.testing import CliRunner

import minigpt
from minigpt.cli import app
from tests.small_models import ENGLISH, build_random_model, get_trained_model, save_small_model

PROMPT = ENGLISH[:30]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return save_small_model(tmp_path_factory.mktemp("model"), get_trained_model())


def run_command(*arguments, stdin=None):
    result = CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_sample_prints_the_prompt_and_what_python_generates(directory):
    expected = minigpt.load(directory).generate(PROMPT, max_tokens=20, seed=3, top_k=5, temperature=2)
    flags = ["--prompt", PROMPT, "--max-tokens", 20, "--seed", 3, "--top-k", 5, "--temperature", 2]
    assert run_command("sample", directory, *flags) == f"{PROMPT}{expected}\n"
    result = json.loads(
        run_command("sample", directory, *flags, "-p", "The", "-n", 2, "--ignore-eot", "--json")
    )
    assert result["samples"][0]["text"] == expected
    assert [len(sample["ids"]) for sample in result["samples"]] == [20] * 4
    assert result["tokens_per_second"] > 0


@pytest.mark.parametrize("n", [1, 2])
def test_generated_text_has_control_characters_escaped(tmp_path, n):
    flags = [
        "sample",
        save_small_model(tmp_path, build_random_model(kind="bytes"), "bytes"),
        "--seed",
        0,
        "--ignore-eot",
        "-n",
        n,
    ]
    flags += ["--max-tokens", 1000, "--temperature", 100]
    assert "\x1b" in json.loads(run_command(*flags, "--json"))["samples"][0]["text"]
    output = run_command(*flags)
    assert "\\x1b" in output
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", output)


def test_the_interactive_prompt_continues_after_an_invalid_line(tmp_path):
    save_small_model(tmp_path, build_random_model(kind="char"), "char")
    lm, options = minigpt.load(tmp_path), {"max_tokens": 5, "temperature": 0}
    output = run_command(
        "sample", tmp_path, "-i", "--max-tokens", 5, "--temperature", 0, stdin="The\nЖ\nSay\n"
    )
    assert output == "".join(f"{line}{lm.generate(line, **options)}\n" for line in ("The", "Say"))


def test_next_tokens(directory):
    best = minigpt.load(directory).next_tokens(PROMPT, 2)
    lines = run_command("sample", directory, "-p", PROMPT, "--next-tokens", 2).splitlines()
    assert [line.split()[:2] for line in lines] == [
        [f"{each.probability:.2%}", str(each.id)] for each in best
    ]


def test_eval_and_export(directory, tmp_path):
    text, rows = tmp_path / "text.txt", tmp_path / "rows.jsonl"
    text.write_text(ENGLISH[:900], encoding="utf-8")
    rows.write_text(json.dumps({"ctx": "The", "endings": list("abcd"), "label": 0}))
    result = json.loads(run_command("eval", directory, text, "--hellaswag", rows, "--json"))
    assert result["hellaswag"].keys() >= {"n", "acc", "acc_norm"}
    output = run_command("eval", directory, text, "--hellaswag", rows)
    assert f"{result['loss']:.4f}" in output
    assert f"{result['bits_per_byte']:.4f}" in output
    result = json.loads(run_command("export", directory, "--to", "gguf", "-o", tmp_path / "a.gguf", "--json"))
    assert result["bytes"] == (tmp_path / "a.gguf").stat().st_size
