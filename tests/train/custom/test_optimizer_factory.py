"""A user's optimizer follows the schedule, and all of its state is restored."""

import functools

import pytest
import torch

import minigpt
from minigpt import UserError
from minigpt.model.store import read_facts
from tests.custom_code import (
    OPTIMIZER_EXAMPLE,
    GatedGPT,
    assert_exact_resume,
    assert_same_weights,
    build_lion,
    interrupt_at_step,
)


class ManyStateOptimizer(torch.optim.Optimizer):
    """It keeps state in every form: bf16 and integer tensors, lists, Python numbers and group options."""

    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr, "scale": 1.0})

    @torch.no_grad()
    def step(self, closure=None):
        group = self.param_groups[0]
        group["scale"] *= 0.95
        self.state["global"]["count"] = count = self.state["global"].get("count", 0) + 1
        for weight in group["params"]:
            state = self.state[weight]
            state["momentum"] = state.get("momentum", 0) * 0.9 + weight.grad.bfloat16()
            state["signs"] = state.get("signs", 0) + weight.grad.sign().to(torch.int8)
            state["history"] = [*state.get("history", [])[-1:], weight.grad.clone()]
            update = state["momentum"].sign() + state["signs"] / count + sum(state["history"])
            weight.sub_(update, alpha=group["lr"] * group["scale"])


def build_many_state_optimizer(model, config):
    return ManyStateOptimizer(model.parameters(), config.lr)


def build_muon_and_adafactor(model, config):
    matrices = {weight: None for weight in model.blocks.parameters() if weight.ndim == 2}
    others = [weight for weight in model.parameters() if weight not in matrices]
    return torch.optim.Muon(list(matrices), lr=config.lr), torch.optim.Adafactor(others, lr=config.lr)


def test_the_optimizer_example_runs(prose, tmp_path, capsys):
    OPTIMIZER_EXAMPLE["compare_optimizers"]([str(prose)], tmp_path, 4)
    adamw, lion = read_facts(tmp_path / "adamw"), read_facts(tmp_path / "lion")
    assert f"lion: {lion['val_bits_per_byte']:.4f}" in capsys.readouterr().out
    assert lion["val_loss"] != adamw["val_loss"]
    export = minigpt.export_model(tmp_path / "lion", to="hf", out=tmp_path / "hf")
    assert "build&#95;optimizers" in (tmp_path / "hf" / "README.md").read_text() and export.bytes


@pytest.mark.parametrize("factory", [build_lion, build_many_state_optimizer, build_muon_and_adafactor])
def test_resuming_is_exact(prose, small, metrics, factory):
    settings = {"dropout": 0.1, "average_steps": 3}
    directory = assert_exact_resume(prose, small, metrics, settings, optimizer_factory=factory)
    assert len(minigpt.generate(directory, "The", max_tokens=9).samples[0].ids) == 9


def test_each_group_follows_the_schedule_at_its_own_rate(prose, small, metrics):
    rates = []

    def build_sgd(model, config):
        first, *others = model.parameters()
        optimizer = torch.optim.SGD(
            [{"params": [first], "lr": 10 * config.lr}, {"params": others}], config.lr
        )
        optimizer.register_step_pre_hook(
            lambda *_: rates.extend(each["lr"] for each in optimizer.param_groups)
        )
        return optimizer

    minigpt.fit(prose, **small(), optimizer_factory=build_sgd)
    assert rates == pytest.approx([factor * lr for lr in metrics(small(), "lr") for factor in (10, 1)])


def test_extend_changes_the_options_that_the_factory_reads(prose, small):
    decays = []

    def build_sgd(model, config):
        optimizer = torch.optim.SGD(model.parameters(), config.lr, weight_decay=config.weight_decay)
        optimizer.register_step_pre_hook(lambda *_: decays.append(optimizer.param_groups[0]["weight_decay"]))
        return optimizer

    minigpt.fit(prose, **small(max_steps=2), optimizer_factory=build_sgd)
    minigpt.fit(prose, **small(max_steps=3, weight_decay=0.5), optimizer_factory=build_sgd, extend=True)
    assert decays == [0.1, 0.1, 0.5]


def test_resuming_needs_the_same_optimizer(prose, small):
    def build_optimizer(model, config, optimizer_class=torch.optim.Adam):
        return optimizer_class(model.parameters(), config.lr)

    train = functools.partial(minigpt.fit, prose, **small())
    interrupt_at_step(3, lambda: train(optimizer_factory=build_optimizer))
    with pytest.raises(UserError, match="build_optimizer, but this call has optimizer_factory=None"):
        train()
    build_optimizer.__defaults__ = (torch.optim.SGD,)
    with pytest.raises(UserError, match="builds other optimizers"):
        train(optimizer_factory=build_optimizer)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda model, config: None, "returned a NoneType"),
        (lambda model, config: torch.optim.SGD(model.blocks.parameters()), "such as token_embedding.weight"),
        (lambda model, config: [torch.optim.SGD(model.parameters())] * 2, "update it twice"),
        (lambda model, config: torch.optim.SGD([torch.zeros(1)]), "not in the model"),
        (lambda model, config: torch.optim.Optimizer(model.parameters(), {}), "without `lr`"),
    ],
)
def test_a_protocol_violation_is_refused(prose, small, factory, message):
    with pytest.raises(UserError, match=message):
        minigpt.fit(prose, **small(), optimizer_factory=factory)


def test_fsdp_is_refused(prose, small):
    with pytest.raises(UserError, match="cannot be sharded"):
        minigpt.fit(prose, **small(parallel="fsdp"), optimizer_factory=build_lion)


@pytest.mark.slow
def test_two_ranks_resume_exactly_with_both_factories(prose, small):
    keywords = {"devices": 2, "model_factory": GatedGPT, "optimizer_factory": build_lion}
    constant = {"min_lr": 3e-3}
    minigpt.fit(prose, **small("whole", **constant), **keywords)
    minigpt.fit(prose, **small("resumed", max_steps=6, **constant), **keywords)
    minigpt.fit(prose, **small("resumed", **constant), extend=True, **keywords)
    assert_same_weights(small("whole")["out"], small("resumed")["out"])
