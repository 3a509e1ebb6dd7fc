import pytest
import torch

import minigpt
from minigpt.model import gpt
from minigpt.model.ops.cpu.graph import CpuGraph, ReplayError
from minigpt.train import cpu_graph

MODERN = {"arch": "modern", "optimizer": "muon", "tie_weights": False, "lr": 1e-3}
SHAPE = {"n_embd": 32, "block_size": 32, "batch_size": 8, "max_steps": 6}


@pytest.fixture
def train_with_and_without_graph(prose, small, metrics, monkeypatch):
    """Returns the number of replays, after asserting that the two runs are equal bit for bit."""
    replay_calls, replays = CpuGraph.replay_calls, []
    monkeypatch.setattr(CpuGraph, "replay_calls", lambda *args: replays.append(1) or replay_calls(*args))

    def train_twice(settings):
        results = []
        for name, min_steps in (("eager", 1000), ("graph", 1)):
            monkeypatch.setattr(cpu_graph, "MIN_STEPS", min_steps)
            minigpt.fit(prose, **(options := small(name, **SHAPE | settings)))
            results.append([(row["loss"], row["grad_norm"], row.get("val_loss")) for row in metrics(options)])
        assert results[0] == results[1]
        return len(replays)

    return train_twice


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "settings",
    [
        {"dropout": 0.2},
        MODERN | {"shortlist": 16},
        MODERN | {"shortlist": 16, "sparse_updates": True, "n_kv_head": 1},
        MODERN | {"block_size": 8},  # too small for the kernels, so RoPE multiplies complex numbers
    ],
    ids=["classic", "sampled", "sparse", "plain"],
)
def test_replayed_steps_equal_eager_steps(train_with_and_without_graph, settings, precision):
    assert train_with_and_without_graph(settings | {"precision": precision}) == 1 + SHAPE["max_steps"]


@pytest.mark.parametrize(
    "get_scale",
    [lambda x: 1 + float(x.detach().mean()), lambda x: 1 + float(x.detach().float().numpy()[0, 0, 0])],
    ids=["item", "numpy"],
)
def test_an_edit_that_reads_a_tensor_is_not_bypassed(train_with_and_without_graph, monkeypatch, get_scale):
    apply_gelu = gpt.apply_gelu
    monkeypatch.setattr(gpt, "apply_gelu", lambda x: apply_gelu(x) * (get_scale(x) if x.requires_grad else 1))
    assert train_with_and_without_graph({}) == 1


@pytest.mark.parametrize(
    "function", [lambda x: [x[x > 0] * 2], lambda x: [x * 2 if (x > 0).all() else x * 3]]
)
def test_a_replay_fails_if_a_shape_or_a_branch_changes(function):
    graph = CpuGraph(function, [torch.ones(3)])
    assert graph.replay_calls([torch.tensor([1.0, 2, 3])])[0].tolist() == [2, 4, 6]
    with pytest.raises(ReplayError):
        graph.replay_calls([torch.tensor([1.0, -2, 3])])


def test_a_buffer_is_reused_only_after_its_last_view():
    def compute_chain(x):
        first = (x + 1)[1:]
        for _ in range(5):
            x = (x * 2).add_(1)
        return [first, x[1:] + first]

    inputs = [torch.arange(4.0)]
    torch.testing.assert_close(
        CpuGraph(compute_chain, [torch.zeros(4)]).replay_calls(inputs), compute_chain(*inputs)
    )


def test_a_difference_that_zero_initialized_weights_hide_is_found(train_with_and_without_graph, monkeypatch):
    def scale_by_value(x):
        return apply_swiglu(x) * (1 + float(x.detach().float().numpy()[0, 0, 0]) if x.requires_grad else 1)

    apply_swiglu = gpt.apply_swiglu
    monkeypatch.setattr(gpt, "apply_swiglu", scale_by_value)
    assert train_with_and_without_graph(MODERN) == 1
