"""`--devices N`: starting N ranks on this machine, with the environment that `torchrun` would give them.

Unlike `torchrun`, this returns the ranks' result or exception to the caller, which may be a notebook.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import psutil

from minigpt.config.limits import MAX_DEVICES
from minigpt.errors import Interrupted, UserError
from minigpt.resources import get_core_count, get_memory_limit
from minigpt.train.signals import catch_signals, ignore_stderr_errors

_EXIT_TIMEOUT_SECONDS = 10  # for the other ranks to exit after the first has
_MIN_RANK_BYTES = 200_000_000  # an interpreter with torch imported


def check_rank_count(world_size: int) -> None:
    max_ranks = max(1, min(MAX_DEVICES, get_memory_limit() // _MIN_RANK_BYTES))
    if not 1 <= world_size <= max_ranks:
        raise UserError(
            f"--devices must be from 1 to {max_ranks} here, not {world_size}: the limit is {MAX_DEVICES}, "
            f"and each rank needs over {_MIN_RANK_BYTES / 1e9} GB of memory."
        )


def launch_ranks[T](function: Callable[[], T], world_size: int) -> T:
    """Call `function` in `world_size` new processes, and return the result of rank 0."""
    check_rank_count(world_size)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    thread_count = max(1, get_core_count() // world_size)
    environment = {"OMP_NUM_THREADS": str(thread_count), **os.environ, "WORLD_SIZE": str(world_size)}
    environment |= {"LOCAL_WORLD_SIZE": str(world_size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}

    # The pickles pass between our own processes, in a directory that only this user can read.
    with tempfile.TemporaryDirectory() as ipc_directory:
        Path(ipc_directory, "job").write_bytes(cloudpickle.dumps(function))  # a reward may be a closure
        command = [sys.executable, "-P", "-m", __name__, ipc_directory, str(os.getpid()), *map(str, sys.path)]
        exit_codes = _wait_for_ranks(
            [
                # In a new session, a rank gets SIGINT only from the launcher, not also from the terminal.
                subprocess.Popen(
                    command,
                    env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                    start_new_session=True,
                )
                for rank in range(world_size)
            ]
        )
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(Path(ipc_directory).glob("rank-*"))]
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    if any(exit_codes):
        raise UserError(f"A rank exited early (exit codes {exit_codes}). The same command resumes the run.")
    return outcomes[0]


def _wait_for_ranks(processes: list[subprocess.Popen[bytes]]) -> list[int]:
    def forward_signal(signal_number: int) -> None:
        for process in processes if os.name == "posix" else ():  # Windows signals the whole console
            process.send_signal(signal_number)

    try:
        with catch_signals(on_signal=forward_signal):
            while all(process.poll() is None for process in processes):
                time.sleep(0.05)
            deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
            while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
                time.sleep(0.05)
    finally:
        for process in processes:
            process.kill()
    return [process.wait() for process in processes]


def _run_rank(ipc_directory: Path, parent_pid: int) -> None:
    def exit_with_parent() -> None:
        # The parent holds the lock on the run directory, so no rank may outlive it.
        try:
            psutil.Process(parent_pid).wait()
        finally:
            os._exit(1)

    def skip_teardown() -> None:
        # The launcher waits for this exit, and with torch imported the interpreter's teardown takes seconds.
        if outcome_path.exists():
            os._exit(0)

    outcome_path = ipc_directory / f"rank-{os.environ['RANK']}"
    atexit.register(skip_teardown)  # registered before the libraries' handlers, so it runs after them
    threading.Thread(target=exit_with_parent, daemon=True).start()
    try:
        with ignore_stderr_errors():
            outcome = pickle.loads((ipc_directory / "job").read_bytes())()
    except (UserError, OSError, Interrupted, KeyboardInterrupt) as error:
        outcome = error
    outcome_path.write_bytes(pickle.dumps(outcome))


if __name__ == "__main__":
    sys.path += sys.argv[3:]  # the user's classes and functions are unpickled from their own modules
    _run_rank(Path(sys.argv[1]), int(sys.argv[2]))
