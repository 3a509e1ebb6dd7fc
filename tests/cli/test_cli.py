import json
import re
import subprocess
import sys

import pytest
import yaml

import minigpt
from minigpt.cli import main


@pytest.fixture
def cli(monkeypatch, capsys, tmp_path):
    """Run a command line in this process, from an empty directory. Gives exit code, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["minigpt", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run_cli


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere.txt"], "There is no file or directory .*nowhere.txt"),
        (["empty"], "There are no files to read in .*empty"),
        (["short.txt", "-c", "shakespeare-cpu"], "has 2 tokens, but one window needs 65"),
        (["short.txt"], "one window needs"),
        (["short.txt", "-s", "train.lr_=1"], r"train.lr_: unknown key; did you mean train.lr\?"),
        (
            ["short.txt", "-s", "model.n_embd=100", "-s", "model.n_head=8"],
            r"n_embd \(100\) must be divisible",
        ),
        (["short.txt", "-c", "tinny"], "neither a config file nor a preset"),
        (["short.txt", "-s", "train.device=cuda:99"], "There is no device 'cuda:99'"),
        ([], "Name the text"),
    ],
)
def test_invalid_input_exits_2_with_one_message(cli, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    (tmp_path / "short.txt").write_text("To be, or not to be.")
    code, out, err = cli("run", *arguments)
    assert (code, out, err.count("error:")) == (2, "", 1)
    assert re.search(message, err)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run a.txt -s seed=99999999999999999999999", "seed: should be at most"),
        ("run a.txt --minutes 1e300", "train.minutes: should be at most 525,600"),
        ("run a.txt --devices 100000", "the limit is 64"),
        ("run a.txt --minutes 1 -s train.minutes=2", "train.minutes is set twice"),
        ("run a.txt -s data.sources=b.txt", "data.sources is set twice"),
        ("run a.txt -c tiny -c tales", "--config takes one value"),
        (f"plan -c gpt2 --gpu h100 --gpus {10**400}", "--gpus must be from 1 to"),
        ("plan -c gpt2 --gpu h100 --mfu 1e-320", "--mfu must be"),
        ("sample model -n 100000000", "1 to 100,000"),
        ("sample model -n 1000 --max-tokens 1000000", "at most 100,000,000 tokens"),
        ("sample model --max-tokens 1000001", "max_tokens is 1000001"),
        (f"sample model --seed {2**64}", "seed is"),
        ("sample model --repetition-penalty 1e300", "repetition_penalty is"),
    ],
    ids=lambda value: value[:40],
)
def test_an_invalid_argument_is_rejected_before_any_input_is_read(cli, line, message):
    code, _, err = cli(*line.split())
    assert code == 2 and message in err


def test_every_command_prints_one_json_object(cli, command, small, prose):
    options = small(kind="bpe", vocab_size=300)

    def run_json_command(*arguments):
        code, out, _ = cli(*arguments, "--json")
        assert code == 0
        return json.loads(out)

    def run_stage(name):
        return run_json_command(*command(name, prose, options)[3:])

    plan = run_stage("plan")
    assert not options["out"].exists()
    assert {"bytes_per_token", "vocab_used"} < run_stage("tokenize").keys()
    prepared = run_stage("prepare")
    assert (prepared["documents"], prepared["vocab_size"]) == ({"read": 1, "kept": 1, "dropped": {}}, 300)
    assert run_stage("check")["passed"]
    trained, ran = run_stage("train"), run_stage("run")
    assert (plan["parameters"], plan["tokens_per_step"]) == (trained["parameters"], 128)
    assert trained["initial_loss"] > trained["val_loss"] and trained["tokens_per_second"] > 0
    assert (ran["steps"], ran["train_seconds"]) == (12, trained["train_seconds"])  # nothing was left to do
    assert ran["sample"] and (options["out"] / "report.html").samefile(ran["report"])
    scores = run_json_command("eval", options["out"], "--precision", "fp32")
    assert scores["bits_per_byte"] == pytest.approx(trained["val_bits_per_byte"], abs=1e-4)
    assert (
        len(
            run_json_command("sample", options["out"], "--max-tokens", 5, "--ignore-eot")["samples"][0]["ids"]
        )
        == 5
    )


def test_a_run_is_named_after_its_text_and_its_config_repeats_it(cli, prose, tmp_path):
    code, out, err = cli("run", prose, "--minutes", 0.01, "--json")
    assert code == 0 and "n_embd=" in err
    config = yaml.safe_load((tmp_path / "runs/help/config.yaml").read_text())
    assert config["model"]["arch"] == "modern"
    again = json.loads(cli("run", "-c", "runs/help/config.yaml", "-o", "again", "--json")[1])
    assert [again[key] for key in ("steps", "val_loss", "sample")] == [
        json.loads(out)[key] for key in ("steps", "val_loss", "sample")
    ]


def test_what_init_prints_is_a_config(cli, prose, tmp_path):
    (tmp_path / "mine.yaml").write_text(cli("init", "tiny")[1])
    assert minigpt.plan(prose, config="mine.yaml", gpu="h100").parameters == 172_288


@pytest.mark.parametrize("arguments", [["--help"], ["run", "--help"], ["init"], ["prepare", "TEXT"]])
def test_commands_that_need_no_torch_load_none(arguments, prose, tmp_path):
    line = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "minigpt",
        *[prose if w == "TEXT" else w for w in arguments],
    ]
    imports = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "minigpt.cli" in imports and not re.search(r"\| +torch$", imports, re.MULTILINE)
