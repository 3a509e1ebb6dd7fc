"""Child processes that start quickly: they are forked from a server that has already imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from minigpt.cli import main

sys.path.append(str(Path(__file__).parents[1]))  # a child imports the module of its target function
CONTEXT = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
CONTEXT.set_forkserver_preload(["minigpt.cli", "minigpt.pipeline", "minigpt.train.run", "torch._dynamo"])


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def build_rank_environments():
    """The variables that `torchrun` gives to two ranks."""
    common = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    return [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def run_on_two_ranks(function, *args, **kwargs):
    """Call `function` on both ranks, and return the result of rank 0."""
    with ProcessPoolExecutor(2, CONTEXT) as pool:
        futures = [
            pool.submit(_call_with_environment, environment, function, args, kwargs)
            for environment in build_rank_environments()
        ]
        first_result, _ = (future.result() for future in futures)
    return first_result


def start_cli(command_line, output_path=None, environment=()):
    """Start a `python -m minigpt ...` command line. Its stdout and stderr go to `output_path`, if given."""
    process = CONTEXT.Process(target=_run_cli, args=(command_line[3:], output_path, environment))
    process.start()
    return process


def wait_for_exit(process, timeout=120):
    process.join(timeout)
    return process.exitcode


def _call_with_environment(environment, function, args, kwargs):
    os.environ.update(environment)
    return function(*args, **kwargs)


def _run_cli(arguments, output_path, environment):
    os.environ.update(environment)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # the server may have started under nohup
    if output_path:
        descriptor = os.open(output_path, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        # The inherited stream objects cache whether the previous file was seekable.
        sys.stdout, sys.stderr = (os.fdopen(fd, "w", buffering=1, closefd=False) for fd in (1, 2))
    sys.argv = ["minigpt", *arguments]
    main()
