import os
import sys
import time

import psutil
import pytest
import torch

from minigpt.model.ops.cpu import jit, spinning
from minigpt.model.ops.cpu.array import emit_lane_loop
from minigpt.model.ops.cpu.simd import compute_exp


@pytest.fixture
def implementation():
    """These tests call the kernels directly."""


def exponentiate_rows(row, x, y, *, width):
    for lanes in emit_lane_loop(width):
        y[row, lanes] = compute_exp(x[row, lanes])


def compute_exponentials(x):
    y = torch.full((len(x), x.size(1) + 1), -1.0)
    jit.Kernel(exponentiate_rows)(len(x), x, y, width=x.size(1))
    assert (y[:, -1] == -1).all()  # a partial vector is stored partially
    return y[:, :-1]


def test_exp_is_accurate_and_keeps_special_values():
    x = torch.linspace(-80, 80, 37 * 100).view(100, 37)
    assert ((compute_exponentials(x) / x.double().exp() - 1).abs() < 2e-7 * (1 + x.abs())).all()
    special = compute_exponentials(torch.tensor([[-torch.inf, -100, 0, torch.nan]]))
    torch.testing.assert_close(special, torch.tensor([[0, 0, 1, torch.nan]]), atol=0, rtol=0, equal_nan=True)


def test_the_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path))
    expected = compute_exponentials(x := torch.randn(3, 20))
    (path,) = (tmp_path / "kernels").iterdir()
    with monkeypatch.context() as patch:
        patch.delattr(jit, "_generate_machine_code")
        assert compute_exponentials(x).equal(expected)
        path.chmod(0o666)  # another user could have replaced the code
        with pytest.raises(NameError):
            compute_exponentials(x)
    path.chmod(0o600)
    path.write_bytes(path.read_bytes()[:-100])
    assert compute_exponentials(x).equal(expected)
    monkeypatch.setenv("MINIGPT_CACHE", str(path))  # a file, in which no directory can be created
    assert compute_exponentials(x).equal(expected)


@pytest.mark.skipif(sys.platform != "linux", reason="other builds of torch have no libgomp")
def test_a_sleeping_team_exists_only_while_the_cpus_are_shared(monkeypatch):
    def wait_until(condition):
        deadline = time.monotonic() + 30
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    def list_new_threads():
        return {thread.id for thread in psutil.Process().threads()} - initial_threads

    initial_threads, loads = set(), [0]
    initial_threads = list_new_threads()
    monkeypatch.setattr(torch, "get_num_threads", lambda: len(os.sched_getaffinity(0)) + 1)
    monkeypatch.setattr(spinning, "_measure_foreign_load", lambda stop: stop.wait(0.01) or loads[-1])
    with spinning.adapt_openmp_spinning():
        for load, thread_count in ((0, 1), (1, 3), (0, 1), (1, 3)):  # the monitor, the holder and its team
            loads.append(load)
            wait_until(lambda count=thread_count: len(list_new_threads()) == count)
    wait_until(lambda: not list_new_threads())
