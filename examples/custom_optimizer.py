"""Another optimizer: Lion, which moves each weight by the sign of its momentum, compared with AdamW.

    python examples/custom_optimizer.py TEXT... [--out DIRECTORY] [--steps N]

If it is interrupted, the same command resumes. docs/custom-models.md describes `optimizer_factory`.
"""

import argparse
from pathlib import Path

import torch

import minigpt
from minigpt.config import ResolvedTrainConfig


class Lion(torch.optim.Optimizer):
    def __init__(self, groups: list[dict], lr: float, betas: tuple[float, float] = (0.9, 0.99)) -> None:
        super().__init__(groups, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        for group in self.param_groups:
            lr, (update_beta, momentum_beta) = group["lr"], group["betas"]
            for weight in (each for each in group["params"] if each.grad is not None):
                state = self.state[weight]  # minigpt saves and restores it
                if not state:
                    state["momentum"] = torch.zeros_like(weight)
                direction = weight.grad.lerp(state["momentum"], update_beta).sign_()
                weight.mul_(1 - lr * group["weight_decay"]).sub_(direction, alpha=lr)
                state["momentum"].lerp_(weight.grad, 1 - momentum_beta)


def build_optimizers(model: minigpt.GPT, config: ResolvedTrainConfig) -> list[torch.optim.Optimizer]:
    """A sign update is larger than AdamW's, so the learning rate is lower and the weight decay higher."""
    matrices = [weight for weight in model.parameters() if weight.ndim >= 2]
    vectors = [weight for weight in model.parameters() if weight.ndim < 2]
    groups = [{"params": matrices, "weight_decay": 3 * config.weight_decay}, {"params": vectors}]
    return [Lion(groups, lr=config.lr / 3)]


def compare_optimizers(sources: list[str], output_directory: Path, step_count: int) -> None:
    settings = {"train.max_steps": step_count, "train.optimizer": "adamw", "train.lr": 3e-3}
    settings["data.dir"] = str(output_directory / "data")
    runs = {output_directory / "adamw": None, output_directory / "lion": build_optimizers}
    for directory, factory in runs.items():
        result = minigpt.fit(sources, out=directory, settings=settings, optimizer_factory=factory)
        print(f"{directory.name}: {result.val_bits_per_byte:.4f} bits/byte")
    print(minigpt.load(output_directory / "lion").generate(max_tokens=60, seed=0))  # an ordinary MODEL
    print(minigpt.write_report(runs, out=output_directory / "comparison.html"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", metavar="TEXT")
    parser.add_argument("--out", type=Path, default=Path("runs/custom-optimizer"))
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    compare_optimizers(arguments.sources, arguments.out, arguments.steps)
