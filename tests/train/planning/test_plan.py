from types import SimpleNamespace

import pytest

import minigpt
from minigpt.model import GPT
from minigpt.train.planning import budget
from minigpt.train.planning.cost import find_gpu
from minigpt.train.trainer import Trainer


def test_gpt2_on_eight_h100s(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plan = minigpt.plan(config="gpt2", gpus=8, gpu="h100", mfu=0.4)
    assert (plan.parameters, plan.tokens_per_step) == (124_439_808, 524_288)
    assert (plan.flops, plan.seconds, plan.epochs) == pytest.approx((7.47e18, 2360, 1), rel=2e-3)
    state_bytes = 16 * 124_439_808  # fp32 weights, gradients and two Adam moments
    # Per token, a block saves 2 fp32 norm inputs, and in bf16 2 norm outputs, q, k, v, the attention output
    # and 8 widths of the MLP. The backward pass adds one block of gradients.
    activation_bytes = (12 + 1) * 768 * (2 * 4 + 14 * 2)
    logit_bytes = 2 * 2 * 50_257  # bf16 logits and their gradient
    expected_bytes = state_bytes + 524_288 // 8 * (activation_bytes + logit_bytes)
    assert plan.memory_bytes == pytest.approx(expected_bytes, rel=0.06)
    assert not list(tmp_path.iterdir())


def test_a_plan_for_text_matches_the_run_and_writes_nothing(prose, small, tmp_path):
    plan = minigpt.plan(prose, gpu="a100", **small())
    assert not list(tmp_path.iterdir())
    assert plan.parameters == minigpt.fit(prose, **small()).parameters
    assert plan.epochs == pytest.approx(
        12 * 8 * 16 / minigpt.prepare(prose, **small()).data["tokens"]["train"]
    )


@pytest.fixture
def fake_clock(monkeypatch):
    """A clock that advances by 0.5 s for each training step, and by 0.1 ms for each evaluated token."""
    clock = SimpleNamespace(seconds=0.0)
    run_train_step, compute_hidden_states = Trainer.run_train_step, GPT.compute_hidden_states

    def run_timed_step(*arguments):
        clock.seconds += 0.5
        return run_train_step(*arguments)

    def compute_timed_hidden_states(model, input_ids):
        clock.seconds += 0 if model.training else 1e-4 * input_ids.numel()
        return compute_hidden_states(model, input_ids)

    monkeypatch.setattr(Trainer, "run_train_step", run_timed_step)
    monkeypatch.setattr(GPT, "compute_hidden_states", compute_timed_hidden_states)
    monkeypatch.setattr(budget, "time", SimpleNamespace(perf_counter=lambda: clock.seconds))


def test_a_local_plan_extrapolates_the_measured_times(fake_clock):
    settings = {"train.max_steps": 100, "train.eval_interval": 25, "train.eval_tokens": 2000}
    plan = minigpt.plan(
        config="tiny", settings=settings | {"known.val_tokens": 50_000, "train.device": "cpu"}
    )
    assert plan.parameters == 172_288 and "measured" in plan.hardware
    # Four periodic evaluations of 2,000 validation and 1,000 training tokens, and the whole split once.
    assert plan.seconds == pytest.approx(100 * 0.5 + (4 * 3000 + 50_000) * 1e-4)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA A10G", None),
        ("AMD EPYC", None),
        ("Tesla T4", 65),
        ("NVIDIA H200 NVL", 835),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA A100-SXM4-40GB MIG 3g.20gb", None),
        ("NVIDIA A10-4Q", None),
        ("NVIDIA H100 96GB HBM2e", None),
    ],
)
def test_peak_tflops_are_exact_for_the_device_or_unknown(name, tflops):
    assert (find_gpu(name) and find_gpu(name).tflops) == tflops


@pytest.mark.parametrize(
    ("name", "gigabytes"),
    [("NVIDIA A100-SXM4-40GB", 40), ("a100-40gb", 40), ("NVIDIA A100 80GB PCIe", 80), ("a100", 80)],
)
def test_memory_is_that_of_the_variant(name, gigabytes):
    assert find_gpu(name).gigabytes == gigabytes


def test_a_fixed_step_count_gives_one_model_on_any_hardware(prose, tmp_path, fake_clock):
    options = {"out": tmp_path / "run", "settings": {"train.max_steps": 600}}
    plans = [minigpt.plan(prose, gpu=gpu, gpus=count, **options) for gpu, count in (("t4", 1), ("b200", 8))]
    plans.append(minigpt.plan(prose, **options))
    assert len({(plan.parameters, plan.tokens) for plan in plans}) == 1
