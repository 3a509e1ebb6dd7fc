"""A changed block: a learned sigmoid gate on the output of attention, compared with the built-in block.

    python examples/custom_block.py TEXT... [--out DIRECTORY] [--steps N]

If it is interrupted, the same command resumes. docs/custom-models.md describes `model_factory`.
"""

import argparse
from pathlib import Path

from torch import Tensor, nn

import minigpt
from minigpt.model import KVCache
from minigpt.model.gpt import Block
from minigpt.model.ops import apply_dropout


class GatedBlock(Block):
    def __init__(self, config: minigpt.GPTConfig, layer_index: int) -> None:
        super().__init__(config, layer_index)
        self.gate = nn.Linear(config.n_embd, config.n_embd, bias=False)
        nn.init.zeros_(self.gate.weight)  # 2·sigmoid(0) is 1, so the block starts as the built-in one

    def forward(self, x: Tensor, angles: Tensor | None, cache: KVCache | None, mask: Tensor | None) -> Tensor:
        p, normalized = self.dropout if self.training else 0.0, self.attention_norm(x)
        gate = 2 * self.gate(normalized).sigmoid()
        x = x + apply_dropout(gate * self.attention(normalized, angles, cache, mask), p)
        return x + apply_dropout(self.mlp(self.mlp_norm(x)), p)


class GatedGPT(minigpt.GPT):
    def __init__(self, config: minigpt.GPTConfig) -> None:
        super().__init__(config)
        for index, block in enumerate(self.blocks):
            self.blocks[index] = GatedBlock(config, index)
            # With these values, the weights that both models have start equal in both runs.
            self.blocks[index].load_state_dict(block.state_dict(), strict=False)


def compare_blocks(sources: list[str], output_directory: Path, step_count: int) -> None:
    settings = {"train.max_steps": step_count, "data.dir": str(output_directory / "data")}
    runs = {output_directory / "built-in": None, output_directory / "gated": GatedGPT}
    for directory, factory in runs.items():
        result = minigpt.fit(sources, out=directory, settings=settings, model_factory=factory)
        print(f"{directory.name}: {result.parameters:,} parameters, {result.val_bits_per_byte:.4f} bits/byte")
    print(minigpt.load(output_directory / "gated", model_factory=GatedGPT).generate(max_tokens=60, seed=0))
    print(minigpt.write_report(runs, out=output_directory / "comparison.html"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sources", nargs="+", metavar="TEXT")
    parser.add_argument("--out", type=Path, default=Path("runs/custom-block"))
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    compare_blocks(arguments.sources, arguments.out, arguments.steps)
