"""Deferring SIGINT, SIGTERM and SIGHUP, so that training stops between two steps."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from types import FrameType
from typing import Any, TextIO, cast


@contextmanager
def catch_signals(on_signal: Callable[[int], None] | None = None) -> Iterator[list[int]]:
    """Yield the list of the signals received so far. A second SIGINT raises KeyboardInterrupt."""
    received: list[int] = []

    def handle_signal(signal_number: int, frame: FrameType | None) -> None:
        if signal_number == signal.SIGINT and signal_number in received:
            raise KeyboardInterrupt
        received.append(signal_number)
        if on_signal:
            on_signal(signal_number)

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal_numbers.append(signal.SIGHUP)
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in signal_numbers
        if is_main_thread
    }
    try:
        with ignore_stderr_errors():  # writes can fail before SIGHUP arrives
            yield received
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


@contextmanager
def ignore_stderr_errors() -> Iterator[None]:
    """Discard messages once stderr's terminal or pipe is closed, instead of raising from each one."""
    with redirect_stderr(sys.stderr and cast(TextIO, _DiscardOnError(sys.stderr))):
        yield


class _DiscardOnError:
    def __init__(self, stream: TextIO) -> None:
        self._wrapped = stream  # tqdm compares streams by this attribute, to find the bars to redraw

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def write(self, text: str) -> int:
        try:
            self._wrapped.write(text)
            self._wrapped.flush()
        except OSError:
            with open(os.devnull, "wb") as null:  # noqa: PTH123
                os.dup2(null.fileno(), self._wrapped.fileno())
        return len(text)
