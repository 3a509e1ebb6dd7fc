"""From nothing to reinforcement learning, without a download: pretraining, SFT and GRPO on sums.

    python examples/arithmetic.py [DIRECTORY] [--seed N]

The SFT examples come from a demonstrator that usually forgets the carry, and SFT imitates that. GRPO sees no
answer, only whether a reply is right. The test sums occur in no training stage,
in either order of their terms.
"""

import argparse
import json
import random
from itertools import combinations_with_replacement
from pathlib import Path

import minigpt

MAX_TERM = 39
TEST_COUNT, SFT_COUNT = 200, 400
CARRY_ERROR_RATE = 0.7


def generate_document(pairs: list[tuple[int, int]], rng: random.Random) -> str:
    """Some plain sums, and two in a dialogue."""
    lines = [f"{a}+{b}={a + b}" for a, b in rng.sample(pairs, 5)]
    lines += [f">user\n{a}+{b}=?\n>assistant\n{a + b}." for a, b in rng.sample(pairs, 2)]
    return "\n".join(rng.sample(lines, len(lines)))


def write_questions(path: Path, pairs: list[tuple[int, int]], error_rate: float, rng: random.Random) -> Path:
    rows = []
    for a, b in pairs:
        forgets_carry = a % 10 + b % 10 > 9 and rng.random() < error_rate
        rows.append({"question": f"{a}+{b}=", "answer": str(a + b - 10 * forgets_carry)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def measure_accuracy(model: Path, pairs: list[tuple[int, int]], temperature: float) -> float:
    lm, options = minigpt.load(model), {"temperature": temperature, "max_tokens": 4}
    replies = [
        lm.chat([{"role": "user", "content": f"{a}+{b}="}], seed=index, **options)
        for index, (a, b) in enumerate(pairs)
    ]
    return sum(reply == str(a + b) for reply, (a, b) in zip(replies, pairs, strict=True)) / len(pairs)


def run_recipe(directory: Path, seed: int) -> None:
    pairs = list(combinations_with_replacement(range(MAX_TERM + 1), 2))
    random.Random(0).shuffle(pairs)
    test_pairs = pairs[:TEST_COUNT]
    train_pairs = [ordered for a, b in pairs[TEST_COUNT:] for ordered in dict.fromkeys([(a, b), (b, a)])]
    directory.mkdir(parents=True, exist_ok=True)

    shape = {"model.n_layer": 2, "model.n_embd": 64, "model.block_size": 64, "tokenizer.kind": "char"}
    rng = random.Random(seed)
    texts = [generate_document(train_pairs, rng) for _ in range(30_000)]
    settings = {"seed": seed, "train.max_steps": 2500, "train.batch_size": 16, **shape}
    base = minigpt.fit(texts=texts, out=directory / "base", settings=settings)

    examples = write_questions(directory / "examples.jsonl", train_pairs[:SFT_COUNT], CARRY_ERROR_RATE, rng)
    sft = minigpt.finetune(base.folder, examples, out=directory / "sft", settings={"seed": seed})

    prompts = write_questions(directory / "prompts.jsonl", train_pairs, 0, rng)
    settings = {"seed": seed, "train.max_steps": 300, "finetune.max_new_tokens": 4}
    grpo = minigpt.finetune(
        sft.folder, prompts, reward="exact_match", out=directory / "grpo", settings=settings
    )

    for name, result in (("SFT", sft), ("GRPO", grpo)):
        greedy, sampled = (measure_accuracy(result.folder, test_pairs, temperature) for temperature in (0, 1))
        print(f"{name}: {greedy:.1%} of the test sums are right when greedy, and {sampled:.1%} when sampled.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", nargs="?", type=Path, default=Path("runs/arithmetic"))
    parser.add_argument("--seed", type=int, default=0)
    run_recipe(**vars(parser.parse_args()))
