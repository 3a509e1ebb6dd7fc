"""Models and optimizers that a user might write, and helpers to interrupt and compare their runs."""

import os
import runpy
import signal
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import minigpt
from minigpt.model.gpt import MLP
from minigpt.run_directory import RunDirectory
from minigpt.train.trainer import Trainer

EXAMPLES = Path(__file__).parents[1] / "examples"
BLOCK_EXAMPLE = runpy.run_path(str(EXAMPLES / "custom_block.py"))
OPTIMIZER_EXAMPLE = runpy.run_path(str(EXAMPLES / "custom_optimizer.py"))
GatedGPT, build_lion = BLOCK_EXAMPLE["GatedGPT"], OPTIMIZER_EXAMPLE["build_optimizers"]
MUON = {"optimizer": "muon", "arch": "modern", "tie_weights": False, "prime_tokens": 2000, "shortlist": 32}


def build_with_mlp(config, mlp_class):
    model = minigpt.GPT(config)
    for block in model.blocks:
        block.mlp = mlp_class(config)
    return model


class ClampedMLP(MLP):
    """The same tensors as the built-in MLP, and another function."""

    def forward(self, x):
        return super().forward(x).clamp(max=0)


class ConvolutionMLP(MLP):
    """It mixes positions outside attention, with a weight of three dimensions."""

    def __init__(self, config):
        super().__init__(config)
        self.filter = nn.Conv1d(config.n_embd, config.n_embd, 3, groups=config.n_embd)

    def forward(self, x):
        return super().forward(x) + self.filter(F.pad(x.mT, (2, 0))).mT


class RunningMeanMLP(MLP):
    """A buffer that training changes, and a frozen random parameter."""

    def __init__(self, config):
        super().__init__(config)
        self.register_buffer("mean", torch.zeros(config.n_embd))
        self.gain = nn.Parameter(torch.rand(config.n_embd), requires_grad=False)

    def forward(self, x):
        y = super().forward((x - self.mean) * self.gain)
        if self.training:
            self.mean.lerp_(x.detach().mean((0, 1)), 0.5)
        return y


class SoftcapGPT(minigpt.GPT):
    """Its own logits, and a loss with a further term."""

    def forward(self, ids, targets=None):
        logits = torch.tanh(super().forward(ids)[0])
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten()) + 1


def interrupt_at_step(step, train):
    """Call `train`, and send SIGTERM to this process during the given step."""
    run_train_step = Trainer.run_train_step

    def run_step_and_signal(self, batch, state):
        if state.step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return run_train_step(self, batch, state)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(minigpt.Interrupted):
        patch.setattr(Trainer, "run_train_step", run_step_and_signal)
        train()


def assert_same_weights(first_directory, second_directory):
    first, second = (
        [load_file(path) for path in (run.list_checkpoints()[0], run.model / "model.safetensors")]
        for run in map(RunDirectory, (first_directory, second_directory))
    )
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def assert_exact_resume(text, small, metrics, settings, **factories):
    whole, resumed = small("whole", **settings), small("resumed", **settings)
    result = minigpt.fit(text, **whole, **factories)
    interrupt_at_step(7, lambda: minigpt.fit(text, **resumed, **factories))
    assert 7 <= len(metrics(resumed)) < 12
    assert minigpt.fit(text, **resumed, **factories).val_loss == result.val_loss < result.initial_loss
    assert_same_weights(whole["out"], resumed["out"])
    for column in ("loss", "grad_norm", "val_loss", "sample"):
        assert metrics(whole, column) == metrics(resumed, column)
    return resumed["out"]
