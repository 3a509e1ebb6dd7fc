from pathlib import Path

import pytest
import torch

from minigpt.config.merge import load_config
from minigpt.train.distributed.context import DistributedContext
from minigpt.train.planning import machine, resolve
from minigpt.train.planning.budget import Timings
from minigpt.train.planning.cost import count_flops_per_token


@pytest.fixture
def choose_width(monkeypatch):
    monkeypatch.setattr(machine, "_can_compile", lambda _: True)
    monkeypatch.setattr(resolve, "measure_timings", lambda *_, **__: Timings(0.1, 0, 0))

    def choose_for_speeds(eager_flops, compiled_flops, should_compile):
        def estimate_step_seconds(config, *_):
            flops = count_flops_per_token(config.model, config.train.shortlist) * config.tokens_per_step
            return flops / (compiled_flops if config.train.compile else eager_flops)

        monkeypatch.setattr(resolve, "measure_step_seconds", estimate_step_seconds)
        config = load_config("auto", Path(), {"train.minutes": 5, "train.compile": should_compile})
        context = DistributedContext(torch.device("cpu"), torch.float32)
        return resolve.resolve_config(config, context, 8192, 10**8, 10**5)[0].model.n_embd

    return choose_for_speeds


def test_auto_sizes_a_compiled_run_by_its_compiled_speed(choose_width):
    compiled_width = choose_width(1e11, 1e12, should_compile=True)
    assert compiled_width == choose_width(1e12, None, should_compile=False)
    assert compiled_width > choose_width(1e11, None, should_compile=False)
