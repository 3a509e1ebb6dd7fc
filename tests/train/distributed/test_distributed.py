"""Two ranks compared with one process, on the CPU with gloo."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import minigpt
from tests.processes import (
    build_rank_environments,
    find_free_port,
    run_on_two_ranks,
    start_cli,
    wait_for_exit,
)

MUON = {"optimizer": "muon", "arch": "modern", "tie_weights": False, "shortlist": 32, "lr": 1e-3}


def assert_runs_agree(expected, actual, metrics):
    for column in ("step", "loss", "grad_norm", "val_loss"):
        assert metrics(actual, column) == pytest.approx(metrics(expected, column), abs=1e-4), column
    weights = [load_file(options["out"] / "model/model.safetensors") for options in (actual, expected)]
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)  # a single step moves a weight by about 1e-3


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_agree_with_one_process(prose, small, metrics, parallel):
    # An evaluation of one window leaves rank 1 with nothing to score.
    one = small("one", eval_tokens=16)
    two = small("two", eval_tokens=16, parallel=parallel, micro_batch_size=3)
    expected, actual = minigpt.fit(prose, **one), run_on_two_ranks(minigpt.fit, prose, **two)
    assert actual.val_loss == pytest.approx(expected.val_loss, abs=1e-4)
    assert_runs_agree(one, two, metrics)


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_muon_run_moves_from_two_ranks_to_one_and_back(prose, small, metrics, parallel):
    settings = MUON | {"min_lr": 1e-3, "eval_interval": 4}  # a constant lr does not depend on max_steps
    settings |= {"average_steps": 3, "prime_tokens": 20_000, "sparse_updates": True}
    one = small("one", **settings)
    minigpt.fit(prose, **one)
    settings |= {"parallel": parallel, "activation_checkpointing": True}
    run_on_two_ranks(minigpt.fit, prose, **small(**settings, max_steps=4))
    minigpt.fit(prose, extend=True, **small(**settings, max_steps=8))
    run_on_two_ranks(minigpt.fit, prose, extend=True, **small(**settings, max_steps=12))
    assert_runs_agree(one, small(), metrics)


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_compiled_ranks_agree_with_one_eager_process(prose, small, metrics, parallel):
    one, two = small("one"), small("two", parallel=parallel, compile=True)
    minigpt.fit(prose, **one)
    run_on_two_ranks(minigpt.fit, prose, **two)
    assert_runs_agree(one, two, metrics)


def test_an_error_on_the_ranks_reaches_the_caller(prose, small):
    with pytest.raises(minigpt.UserError, match=r"batch_size \(7\) must be divisible"):
        minigpt.fit(prose, devices=2, **small(batch_size=7))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.slow
def test_two_torchrun_nodes_resume_after_a_rank_is_killed(prose, small, command, metrics, wait_until):
    one, two = (small(name, max_steps=60, eval_interval=30, lr=1e-3) for name in ("one", "two"))
    expected, command_line = minigpt.fit(prose, **one), command("train", prose, two, "--json")
    ranks = [start_cli(command_line, environment=each) for each in build_rank_environments()]
    wait_until(lambda: len(metrics(two)) > 10 or not ranks[0].is_alive())
    ranks[1].kill()
    assert all(wait_for_exit(rank) for rank in ranks)
    assert 10 < len(metrics(two)) < 60

    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    torchrun.append(f"--master-port={find_free_port()}")
    nodes = [
        subprocess.Popen([*torchrun, f"--node-rank={rank}", *command_line[1:]], stdout=subprocess.PIPE)
        for rank in (0, 1)
    ]
    output = b"".join(node.communicate(timeout=120)[0] for node in nodes)
    assert [node.returncode for node in nodes] == [0, 0]
    assert json.loads(output)["val_loss"] == pytest.approx(expected.val_loss, abs=1e-4)
    assert_runs_agree(one, two, metrics)
