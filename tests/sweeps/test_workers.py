import functools
import os
import time

import pytest
import torch

from minigpt import UserError
from minigpt.config.schema import validate_config
from minigpt.sweeps import workers


@pytest.fixture
def assign_devices(monkeypatch):
    """On a mock machine with three GPUs."""
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(workers, "select_device", lambda name: torch.device(name.replace("auto", "cuda")))
    return lambda count, *names: workers.assign_devices(
        [validate_config({"train.device": name}) for name in names], count
    )


def test_each_visible_gpu_gets_a_worker(assign_devices, monkeypatch):
    assert assign_devices(None, "auto") == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7, GPU-abc,4")
    assert assign_devices(2, "cuda") == ["7", "GPU-abc"]
    with pytest.raises(UserError, match="Use --devices 3"):
        assign_devices(4, "auto")


def test_a_named_device_is_kept(assign_devices):
    assert assign_devices(None, "cuda:1") == assign_devices(None, "cpu", "cuda") == [None]
    assert assign_devices(None, "cpu") == [None] and assign_devices(2, "cpu") == [None, None]
    with pytest.raises(UserError, match="Use --devices 1"):
        assign_devices(2, "cuda:1")


def test_each_job_runs_once_on_an_idle_worker_that_sees_one_gpu(tmp_path):
    def run_job(index):
        (tmp_path / str(index)).touch(exist_ok=False)
        deadline = time.monotonic() + 60
        while index == 0 and not (tmp_path / "3").exists() and time.monotonic() < deadline:
            time.sleep(0.01)  # the other worker has to take all other jobs
        assert not os.environ.keys() & {"RANK", "WORLD_SIZE"}
        return os.environ["CUDA_VISIBLE_DEVICES"]

    results = workers.run_on_workers([functools.partial(run_job, index) for index in range(4)], ["7", "4"])
    assert results in (["7", "4", "4", "4"], ["4", "7", "7", "7"])
