"""Messages, progress bars and confirmation prompts. They go to stderr, which leaves stdout for results."""

__lazy_modules__ = ["tqdm"]

import os
import re
import sys
from typing import Any

from tqdm import tqdm

from minigpt.errors import UserError
from minigpt.urls import redact_urls

# C0 and C1 controls except tab and newline, bidirectional overrides, and surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace terminal control characters with their escape sequences."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def is_rank_zero_process() -> bool:
    """False on the other ranks of a distributed run, which neither log nor write shared files."""
    return os.environ.get("RANK", "0") == "0"


def log_info(message: str) -> None:
    """Print a line without breaking a progress bar. URL credentials are redacted."""
    if is_rank_zero_process():
        tqdm.write(escape_control_characters(redact_urls(message)), file=sys.stderr)


def create_progress_bar(description: str, total: float | None = None, **options: Any) -> "tqdm[Any]":
    """A progress bar that is drawn only on a terminal."""
    is_disabled = None if is_rank_zero_process() else True
    return tqdm(
        desc=description, total=total, disable=is_disabled, leave=False, dynamic_ncols=True, **options
    )


def confirm_cost(cost: str, *, yes: bool) -> None:
    """Ask the user to confirm an expensive operation, unless `yes` is set. Raises UserError if declined."""
    if yes:
        return
    if not (sys.stdin and sys.stdin.isatty()):
        raise UserError(f"{cost} Add --yes to go ahead.")
    log_info(f"{cost} Go ahead? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise UserError("Cancelled.")


def format_duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} seconds"
