"""`minigpt serve` beside llama-server, both with fp16 weights, through /v1/completions on loopback.

Every request has a prompt of its own, so that neither server answers from its prompt cache.
"""

import http.client
import json
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from common import (
    build_model_parser,
    get_corpus_path,
    has_peer,
    iterate_models,
    print_hardware,
    print_header,
    print_row,
)

from minigpt.export import export_model
from minigpt.model.store import read_config, read_tokenizer


class Case(NamedTuple):
    client_count: int
    prompt_tokens: int
    new_tokens: int
    round_count: int


CASES = [Case(1, 32, 64, 3), Case(16, 32, 64, 2), Case(1, 1500, 16, 2)]


@contextmanager
def start_server(command: list[str]) -> Iterator[int]:
    """Run `command --port PORT`, and yield the port once the server is ready."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                    connection.request("GET", "/health")
                    if connection.getresponse().status == 200:
                        break
                time.sleep(0.2)
            yield port
        finally:
            process.terminate()


def stream_completion(port: int, body: dict[str, Any]) -> float:
    """The seconds to the first token."""
    start_time, first_token_seconds, events = time.perf_counter(), None, []
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        for line in connection.getresponse():
            if line.startswith(b"data: {"):
                first_token_seconds = first_token_seconds or time.perf_counter() - start_time
                events.append(line)
    usage = json.loads(events[-1][6:]).get("usage", {})
    assert usage.get("completion_tokens") == body["max_tokens"], events[-1]
    assert first_token_seconds
    return first_token_seconds


def measure_case(port: int, case: Case, seed: int, ids: list[int]) -> tuple[float, float]:
    """New tokens a second over all clients, prefill included, and the median time to the first token."""
    rng = random.Random(f"{case} {seed}")
    options = {"max_tokens": case.new_tokens, "temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0}
    options |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    starts = rng.sample(range(len(ids) - case.prompt_tokens), case.client_count)
    bodies = [options | {"prompt": ids[start : start + case.prompt_tokens]} for start in starts]
    start_time = time.perf_counter()
    with ThreadPoolExecutor(case.client_count) as pool:
        latencies = list(pool.map(stream_completion, [port] * len(bodies), bodies))
    return case.client_count * case.new_tokens / (time.perf_counter() - start_time), statistics.median(
        latencies
    )


def compare_servers(name: str, model: str, scratch_directory: Path) -> None:
    context = min(read_config(model).block_size, 2048)
    ids = read_tokenizer(model).encode(get_corpus_path("tinyshakespeare.txt").read_text()[:200_000])
    commands = {
        "minigpt": [sys.executable, "-m", "minigpt", "serve", model, "--precision", "fp16", "--device", "cpu"]
    }
    if has_peer("llama-server"):
        export_model(model, to="gguf", out=scratch_directory / "model.gguf")
        options = f"-t {torch.get_num_threads()} -np 16 -c {16 * max(context, 256)} --cache-ram 0"
        for flash_attention in ("on", "off"):
            arguments = [
                "-m",
                str(scratch_directory / "model.gguf"),
                *options.split(),
                "-fa",
                flash_attention,
            ]
            commands[flash_attention] = ["llama-server", *arguments]
    with ExitStack() as stack:
        ports = {label: stack.enter_context(start_server(command)) for label, command in commands.items()}
        for port in ports.values():
            measure_case(port, Case(2, 8, 4, 1), 0, ids)
        for case in (case for case in CASES if case.prompt_tokens + case.new_tokens <= context):
            rounds = [
                [measure_case(port, case, seed, ids) for port in ports.values()]
                for seed in range(case.round_count)
            ]
            own, *peers = (
                tuple(map(statistics.median, zip(*results, strict=True)))
                for results in zip(*rounds, strict=True)
            )
            cells = [f"{own[0]:,.1f}", f"{own[1]:.3f} s"]
            if peers:  # for each figure, the better of the peer's settings
                rate, latency = max(rate for rate, _ in peers), min(latency for _, latency in peers)
                cells += [f"{rate:,.1f}", f"{latency:.3f} s", f"{own[0] / rate:.2f}x"]
            print_row([name, *map(str, case[:3]), *cells])


if __name__ == "__main__":
    parser = build_model_parser(__doc__)
    parser.set_defaults(models=["HuggingFaceTB/SmolLM2-135M-Instruct", "auto"])
    arguments = parser.parse_args()
    print_hardware()
    print_header(
        "model",
        "clients",
        "prompt",
        "new",
        "tokens a second",
        "first token",
        "llama-server",
        "first token",
        "ratio",
    )
    for found in iterate_models(arguments.models):
        compare_servers(*found)
