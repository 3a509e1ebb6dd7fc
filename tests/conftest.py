import json
import os
import shutil
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from hypothesis import settings

from minigpt.config.schema import FIELDS

# Test workers and their child processes share few cores, so torch's threads would contend.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def corpora():
    """The directory of real corpora that MINIGPT_CORPORA names."""
    directory = os.environ.get("MINIGPT_CORPORA")
    if not directory:
        pytest.skip("MINIGPT_CORPORA is not set")
    return Path(directory).resolve()


@pytest.fixture(scope="session")
def prose(tmp_path_factory):
    """60 KB of real English that every Python has: its own help pages."""
    path = tmp_path_factory.mktemp("prose") / "help.txt"
    path.write_text("\n".join(topics.values())[:60_000], encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def small(tmp_path):
    """Build the keyword arguments of a very small run. Settings are named without their section."""

    def build_options(out="run", **changes):
        settings = {
            "kind": "char",
            "n_layer": 2,
            "n_head": 2,
            "n_embd": 32,
            "block_size": 16,
            "batch_size": 8,
        }
        settings |= {"max_steps": 12, "warmup_steps": 2, "lr": 3e-3, "eval_interval": 6, "eval_tokens": 256}
        settings |= {"checkpoint_interval": 4, "device": "cpu", "precision": "fp32", "auto": False}
        keys = {key.split(".")[-1]: key for key in reversed(FIELDS)}
        return {
            "out": tmp_path / out,
            "settings": {keys[name]: value for name, value in (settings | changes).items()},
        }

    return build_options


@pytest.fixture
def command():
    """Convert those keyword arguments to a command line."""

    def build_command_line(name, text, options, *extra_arguments):
        values = {key: "null" if value is None else value for key, value in options["settings"].items()}
        assignments = [f"--set={key}={value}" for key, value in values.items()]
        return [
            sys.executable,
            "-m",
            "minigpt",
            name,
            str(text),
            "-o",
            str(options["out"]),
            *assignments,
            *extra_arguments,
        ]

    return build_command_line


@pytest.fixture
def metrics():
    """Read one column of a run's metrics.jsonl, or all rows."""

    def read_metrics(options, column=None):
        path = options["out"] / "metrics.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        rows = [json.loads(line) for line in lines]
        return [row[column] for row in rows if column in row] if column else rows

    return read_metrics


@pytest.fixture
def wait_until():
    def poll_condition(condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, "timed out"
            time.sleep(0.001)

    return poll_condition
