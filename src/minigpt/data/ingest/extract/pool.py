"""Extraction in worker processes, so that a file that hangs or crashes a parser affects no other file."""

__lazy_modules__ = ["loky.backend"]

import signal
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psutil
from loky.backend import get_context

from minigpt.data.ingest.extract.errors import ExtractionError
from minigpt.data.ingest.extract.formats import extract_text
from minigpt.tokenizer.parallel import get_worker_count

# The limits for one file. Time is CPU time, so that the outcome does not depend on the machine's load.
MAX_FILE_BYTES = 2**29
MAX_CPU_SECONDS = 60.0
MAX_MEMORY_BYTES = 2**31
_POLL_SECONDS = 0.05


class ExtractionPool:
    """Each thread supervises one worker process, which starts at the thread's first file."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(get_worker_count())
        self._idle_workers: list[_Worker] = []
        self._closed = threading.Event()
        self._lock = threading.Lock()

    def submit_document(self, format: str, content: str | bytes) -> Future[str]:
        """The future's result is the text, or it raises ExtractionError."""
        return self._threads.submit(self._extract_document, format, content)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._idle_workers:
            worker.kill_process()

    def _extract_document(self, format: str, content: str | bytes) -> str:
        with self._lock:
            worker = self._idle_workers.pop() if self._idle_workers else _Worker()
        try:
            result = worker.run_extractor(format, content, self._closed)
        except BaseException:
            worker.kill_process()
            raise
        self._idle_workers.append(worker)
        if isinstance(result, BaseException):
            raise result
        return result


class _Worker:
    def __init__(self) -> None:
        # Unlike multiprocessing, loky neither forks nor runs the caller's script again.
        context = get_context("loky")
        self._connection, child_connection = context.Pipe()
        self._process = context.Process(target=_serve_requests, args=(child_connection,), daemon=True)
        self._process.start()
        child_connection.close()
        self._usage = psutil.Process(self._process.pid)
        self._cpu_seconds: float | None = None

    def run_extractor(self, format: str, content: str | bytes, closed: threading.Event) -> str | Exception:
        """Returns what the extractor returned or raised. Raises if the process cannot be used again."""
        if self._cpu_seconds is None:  # a failure to start is not the file's fault, so it is not caught
            self._cpu_seconds = self._connection.recv()
        try:
            self._connection.send((format, content))
            while not self._connection.poll(_POLL_SECONDS):
                if closed.is_set() or sum(self._usage.cpu_times()[:2]) - self._cpu_seconds > MAX_CPU_SECONDS:
                    raise ExtractionError("timeout", f"over {MAX_CPU_SECONDS:g} seconds of CPU time")
                if self._usage.memory_info().rss > MAX_MEMORY_BYTES:
                    raise ExtractionError("out of memory", f"over {MAX_MEMORY_BYTES / 2**30:g} GiB")
            result, self._cpu_seconds = self._connection.recv()
        except (EOFError, OSError, psutil.NoSuchProcess) as error:
            raise ExtractionError("damaged", "the extractor process crashed") from error
        return result

    def kill_process(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self._usage.kill()
        self._process.join()
        self._connection.close()


def _serve_requests(connection: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    with suppress(EOFError, OSError):  # the parent has exited
        connection.send(time.process_time())
        while True:
            format, content = connection.recv()
            try:
                result: str | Exception = extract_text(format, content)
            except (ExtractionError, ImportError) as error:
                result = error
            connection.send((result, time.process_time()))
