"""The time to read a model and write it again, beside `transformers` and llama.cpp's quantizer."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from common import (
    build_model_parser,
    create_process_pool,
    has_peer,
    iterate_models,
    load_transformers_model,
    measure_seconds,
    print_hardware,
    print_header,
    print_row,
)

from minigpt.export import export_model

# `resave_with_transformers` for a separate process that imports nothing of minigpt.
RESAVE = """import sys, transformers
for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer):
    kind.from_pretrained(sys.argv[1]).save_pretrained(sys.argv[2])"""


def resave_with_transformers(directory: Path, out: Path) -> None:
    from transformers import AutoTokenizer

    load_transformers_model(directory).save_pretrained(out)
    AutoTokenizer.from_pretrained(directory).save_pretrained(out)


def bind_command(*arguments: str | Path) -> Callable[[], object]:
    return functools.partial(subprocess.run, arguments, capture_output=True, check=True)


def run_comparison(name: str, model: str, scratch_directory: Path, installed: set[str]) -> None:
    out = scratch_directory / "out" / "model"

    def measure_job(job: str, call: Callable[[], object] | None, process: Callable[[], object]) -> None:
        """The better of two calls from Python, and one whole process."""
        seconds = []
        for work in (call, call, process):
            shutil.rmtree(out.parent, ignore_errors=True)
            out.parent.mkdir()
            seconds.append(measure_seconds(work) if work else 0.0)
        size = sum(path.stat().st_size for path in out.parent.rglob("*") if path.is_file())
        in_python = f"{min(seconds[:2]):.2f}" if call else ""
        print_row([name, job, f"{size / 1e6:,.0f}", in_python, f"{seconds[2]:.2f}"])

    for to, dtype in (("hf", "f32"), ("gguf", "f16"), ("gguf", "q8_0")):
        flags = ["--to", to, "--dtype", dtype]
        call = functools.partial(export_model, model, to=to, out=out, dtype=dtype)
        line = bind_command(sys.executable, "-m", "minigpt", "export", model, "-o", out, *flags)
        measure_job(f"`export {' '.join(flags)}`", call, line)
        out.rename(scratch_directory / dtype)  # for the peers to read
    if "transformers" in installed:
        with create_process_pool() as pool:
            measure_job(
                "`transformers`: load and `save_pretrained`",
                lambda: pool.submit(resave_with_transformers, scratch_directory / "f32", out).result(),
                bind_command(sys.executable, "-c", RESAVE, scratch_directory / "f32", out),
            )
    if "llama-quantize" in installed:
        measure_job(
            "`llama-quantize`: F16 to Q8_0",
            None,
            bind_command("llama-quantize", scratch_directory / "f16", out, "Q8_0"),
        )


if __name__ == "__main__":
    arguments = build_model_parser(__doc__).parse_args()
    print_hardware()
    installed = set(filter(has_peer, ["transformers", "llama-quantize"]))
    print_header("model", "job", "MB", "seconds from Python", "seconds as a process")
    for found in iterate_models(arguments.models):
        run_comparison(*found, installed)
