"""Atomic writes, directory locks, and reading stored JSON with its types checked."""

__lazy_modules__ = ["filelock", "platformdirs"]

import functools
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import platformdirs
from filelock import FileLock, Timeout
from pydantic import TypeAdapter, ValidationError

from minigpt.errors import UserError

STAGING_SUFFIX = ".minigpt-partial"
_LOCK_POLL_SECONDS = 0.1
_MAX_LOCK_RETRIES = 100


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to. The file replaces `path` once it is complete and synced to disk."""
    # A directory, so that it also contains the randomly named temporary files of libraries.
    staging_directory = path.with_name(f".{path.name}{STAGING_SUFFIX}")
    staging_directory.mkdir(parents=True, exist_ok=True)
    staging_path = staging_directory / path.name
    try:
        yield staging_path
        with staging_path.open("rb+") as file:
            os.fsync(file.fileno())
        staging_path.replace(path)
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)


@contextmanager
def hold_lock(lock_path: Path, on_busy: Callable[[], None]) -> Iterator[None]:
    """Hold an exclusive lock. While another process has it, call `on_busy`, which may raise, and retry.

    If the body raises, the lock file and the empty directories that were created for it are removed.
    """
    lock, created, retry_count = FileLock(lock_path), set[Path](), 0
    try:
        while not lock.is_locked:
            created.update(path for path in (lock_path, *lock_path.parents) if not path.exists())
            try:
                lock.acquire(blocking=False)  # creates the parent directories
            except Timeout:
                on_busy()
                time.sleep(_LOCK_POLL_SECONDS)
            except (FileNotFoundError, FileExistsError):  # a failed holder was removing the directory
                if (retry_count := retry_count + 1) > _MAX_LOCK_RETRIES:
                    raise
        yield
    except BaseException:
        # Unlinking before the release is safe: filelock rejects a lock that it got on an unlinked file.
        if lock.is_locked and lock_path in created:
            with suppress(OSError):
                lock_path.unlink()
        lock.release()
        for directory in (path for path in lock_path.parents if path in created):
            with suppress(OSError):  # not empty
                directory.rmdir()
        raise
    lock.release()


def write_text(path: Path, text: str) -> None:
    with write_atomically(path) as staging_path:
        staging_path.write_text(text, encoding="utf-8", newline="\n")


def write_json(path: Path, content: dict[str, Any], *, version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Path, *, version: int, schema: Any = dict) -> dict[str, Any]:
    """Read what `write_json` wrote, refusing other files, newer formats and content of another `schema`."""
    try:
        text = path.read_bytes()
    except OSError as error:
        raise UserError(f"{path} is missing or unreadable ({error}).") from error
    content: dict[str, Any] = parse_json(text, dict[str, Any], path)
    if not isinstance(stored := content.pop("format_version", None), int):
        raise UserError(f"{path} is damaged or not written by minigpt: it has no integer format_version.")
    check_version(path, stored, version)
    parse_json(text, schema, path)
    return content


def parse_json(text: str | bytes, schema: Any, origin: str | Path) -> Any:
    """Parse `text`, which must have the type `schema`. `origin` names it in the error message."""
    try:
        content = json.loads(text)
        _get_adapter(schema).validate_python(content, strict=True)  # its result would omit unknown keys
    except (ValueError, RecursionError) as error:
        problem = str(error)
        if isinstance(error, ValidationError):
            first = error.errors()[0]
            problem = f"{'.'.join(map(str, first['loc'])) or 'top level'}: {first['msg']}"
        raise UserError(
            f"{origin} is damaged or has content that minigpt did not write ({problem}). "
            "Repair the file, or restore it from a copy."
        ) from error
    return content


@functools.cache
def _get_adapter(schema: Any) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def check_version(path: Path, stored: int, supported: int) -> None:
    if stored > supported:
        raise UserError(f"{path} has format {stored}; this minigpt reads up to {supported}. Upgrade minigpt.")


def get_cache_directory() -> Path:
    """For what can be downloaded or compiled again."""
    return Path(os.environ.get("MINIGPT_CACHE") or platformdirs.user_cache_dir("minigpt"))
