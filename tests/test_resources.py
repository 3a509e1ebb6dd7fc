"""CPU, memory and GPU detection, on a mock cgroup tree and mock GPUs."""

import functools
import os
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import minigpt
from minigpt import UserError, resources
from minigpt.device import select_device
from minigpt.tokenizer.parallel import get_worker_count
from minigpt.train.distributed import launch

V1 = "4:memory:/job/task\n1:cpu,cpuacct:/job/task\n0::/\n"
V2 = "0::/job/task\n"


@pytest.fixture
def mock_machine(tmp_path, monkeypatch):
    """64 cores and 100 GB, with the given cgroup files and affinity mask."""

    def configure_mocks(cgroups="", files=(), cpu_count=64):
        for name, content in {"membership": cgroups, **dict(files)}.items():
            (tmp_path / "cgroup" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "cgroup" / name).write_text(content)
        monkeypatch.setattr(resources, "PROCESS_CGROUPS", tmp_path / "cgroup/membership")
        monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path / "cgroup")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cpu_count)), raising=False)
        monkeypatch.setattr("psutil.cpu_count", lambda logical: 64)
        monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=10**11))

    return configure_mocks


@pytest.mark.parametrize(
    ("cgroups", "files", "cpu_count", "memory"),
    [
        ("", {}, 64, 10**11),
        (V2, {"job/task/cpu.max": "max 100000", "job/task/memory.max": "max"}, 64, 10**11),
        (V2, {"job/cpu.max": "250000 100000", "job/memory.max": "500", "job/task/memory.max": "900"}, 3, 500),
        (V1, {"cpu/job/cpu.cfs_quota_us": "-1", "cpu/job/cpu.cfs_period_us": "100000"}, 64, 10**11),
        (V1, {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1, 10**11),
        (
            V1,
            {"memory/job/task/memory.limit_in_bytes": "700", "memory/memory.limit_in_bytes": "9" * 18},
            64,
            700,
        ),
    ],
)
def test_cgroup_limits(mock_machine, cgroups, files, cpu_count, memory):
    mock_machine(cgroups, files)
    assert (resources.get_cpu_count(), resources.get_memory_limit()) == (cpu_count, memory)


@pytest.mark.parametrize("limit", [{"cpu_count": 6}, {"cgroups": V2, "files": {"cpu.max": "600 100"}}])
def test_threads_workers_and_ranks_share_the_available_cpus(mock_machine, monkeypatch, limit):
    mock_machine(**limit)
    thread_counts = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    select_device("cpu")
    assert thread_counts == []  # the tests set OMP_NUM_THREADS
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.delenv("MKL_NUM_THREADS", raising=False)
    select_device("cpu")
    assert (thread_counts, get_worker_count()) == ([6], 6)
    assert launch.launch_ranks(functools.partial(os.getenv, "OMP_NUM_THREADS"), 2) == "3"


def test_a_run_past_the_cgroup_memory_limit_is_refused(mock_machine, prose, small):
    mock_machine(V2, {"job/memory.max": "50000000"})
    with pytest.raises(UserError, match="GB of memory"):
        minigpt.fit(prose, **small(n_embd=512, max_steps=1))


@pytest.fixture
def mock_gpus(monkeypatch):
    def configure_mocks(architectures, *capabilities):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", capabilities.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Mock GPU")

    return configure_mocks


@pytest.mark.parametrize(
    ("architectures", "capabilities", "expected"),
    [
        ("sm_75 sm_80 sm_120", [(8, 9)], "cuda"),
        ("sm_75 sm_80 sm_120", [(12, 1)], "cuda"),
        ("sm_75 sm_80 sm_120", [(7, 0)], "cpu"),
        ("sm_75 sm_80 sm_120", [(6, 1), (8, 0)], "cuda:1"),
        ("sm_80 sm_90", [(12, 0)], "cpu"),
        ("sm_80 sm_90 compute_90", [(12, 0)], "cuda"),
        ("sm_100a compute_100a", [(10, 3)], "cpu"),
        ("sm_100f", [(10, 3)], "cuda"),
        ("gfx90a gfx942", [(9, 4)], "cuda"),
    ],
)
def test_auto_selects_a_gpu_that_torch_has_kernels_for(
    mock_gpus, capsys, architectures, capabilities, expected
):
    mock_gpus(architectures, *capabilities)
    assert str(select_device()) == expected
    assert ("no kernels" in capsys.readouterr().err) == (expected == "cpu")


def test_naming_an_unsupported_gpu_is_an_error(mock_gpus):
    mock_gpus("sm_80", (6, 1), (8, 0))
    with pytest.raises(UserError, match=r"no kernels for Mock GPU \(sm_61\)"):
        select_device("cuda:0")


def test_the_documented_torchrun_waits_for_most_of_slurms_notice():
    from torch.distributed.run import get_args_parser

    page = (Path(__file__).parents[1] / "docs/distributed.md").read_text("utf-8")
    notice = int(re.search(r"--signal=TERM@(\d+)", page)[1])
    arguments = re.search(r"srun torchrun (.*?)```", page, re.DOTALL)[1].replace("\\", "").split()
    assert 0.9 * notice < get_args_parser().parse_args(arguments).shutdown_timeout < notice


@pytest.mark.parametrize(("given", "expected"), [({}, "1000"), ({"GOMP_SPINCOUNT": "7"}, "7")])
def test_a_spin_count_that_the_user_chose_is_kept(monkeypatch, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    resources.limit_openmp_spinning()
    assert os.environ["GOMP_SPINCOUNT"] == expected
