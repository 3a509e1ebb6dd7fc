"""The time from starting a process to its first output, beside `import torch` and `transformers`."""

import functools
import subprocess
import sys
import time

from common import (
    build_model_parser,
    has_peer,
    iterate_models,
    measure_interleaved,
    print_hardware,
    print_header,
    print_row,
)

from minigpt.export import export_model

MINIGPT = "import sys, minigpt; print(next(minigpt.load(sys.argv[1]).stream(seed=0, ignore_eot=True)))"
TRANSFORMERS = """import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
tokenizer, model = (kind.from_pretrained(sys.argv[1]) for kind in (AutoTokenizer, AutoModelForCausalLM))
print(tokenizer.decode(model.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=1)[0]))"""


def seconds_to_first_text(arguments: list[str]) -> float:
    start_time, pipe = time.perf_counter(), subprocess.PIPE
    with subprocess.Popen([sys.executable, "-u", *arguments], stdout=pipe, stderr=pipe) as process:
        printed = process.stdout.read(1)
        seconds = time.perf_counter() - start_time
        if not printed:
            raise SystemExit(process.communicate()[1].decode(errors="replace"))
        process.kill()
    return seconds


def print_startup_times(commands: dict[str, list[str]]) -> None:
    measures = {label: functools.partial(seconds_to_first_text, line) for label, line in commands.items()}
    for label, seconds in measure_interleaved(measures, rounds=3).items():
        print_row([label, f"{min(seconds):.2f}"])


if __name__ == "__main__":
    parser = build_model_parser(__doc__)
    parser.set_defaults(models=["tales"])
    arguments = parser.parse_args()
    print_hardware()
    with_peer = has_peer("transformers")
    print_header("command", "seconds to the first text")
    for name, model, scratch_directory in iterate_models(arguments.models):
        commands = {
            "`minigpt --help`": ["-m", "minigpt", "--help"],
            "`import torch`": ["-c", "import torch; print()"],
            f"`minigpt sample`, {name}": ["-m", "minigpt", "sample", model, "--seed", "0", "--ignore-eot"],
            f"`minigpt.load` and `stream`, {name}": ["-c", MINIGPT, model],
        }
        if with_peer:
            export_model(model, to="hf", out=scratch_directory / "hf")
            commands[f"`transformers`' `generate`, {name}"] = [
                "-c",
                TRANSFORMERS,
                str(scratch_directory / "hf"),
            ]
        print_startup_times(commands)
