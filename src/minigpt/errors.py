"""Exceptions for invalid input and for interruption, as opposed to bugs."""

import importlib
from types import ModuleType

from minigpt.urls import redact_urls


class UserError(Exception):
    """A mistake in the input or settings. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_urls(message))


def import_extra(module: str, extra: str) -> ModuleType:
    """Import a library that only an optional extra installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UserError(
            f"This needs the package '{module}'. In minigpt's source directory, run: pip install '.[{extra}]'"
        ) from error


class Interrupted(BaseException):
    """A signal stopped training, which saved. Like KeyboardInterrupt, it bypasses `except Exception`."""

    def __init__(self, message: str, signal: int) -> None:
        super().__init__(message, signal)
        self.message, self.signal = message, signal
