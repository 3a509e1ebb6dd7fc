"""Crash-safe replacement of a data directory's content, leaving all other files in it untouched.

New data is built in a hidden subdirectory. One atomic rename commits it; its files then move to the parent,
the manifest last. The next holder of the lock discards an uncommitted build, or completes an interrupted
move.

Data in a shared directory is immutable: a build with other content becomes a `variant-HASH` subdirectory.
"""

import filecmp
import functools
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import xxhash

from minigpt import storage
from minigpt.console import log_info
from minigpt.data.manifest import DROPPED, HISTORY, LEAKS, MANIFEST, SHARD_NAME, SOURCES, TOKENIZER, Manifest
from minigpt.errors import UserError

_LOCK, _BUILDING, _FINISHED = ".minigpt-lock", ".minigpt-building", ".minigpt-finished"
_REPLACED = "replaced.json"
_SHARED = ".minigpt-shared"
_FIXED_NAMES = (MANIFEST, TOKENIZER, DROPPED, LEAKS)


def is_own_output(directory: Path) -> bool:
    """Whether this is a data, model, run or sweep directory of minigpt's."""

    def contains_all(*names: str) -> bool:
        return all((directory / name).exists() for name in names)

    return (
        contains_all(MANIFEST, TOKENIZER, DROPPED)
        or contains_all("model.safetensors", "config.json", TOKENIZER)
        or contains_all("config.yaml", "metrics.jsonl")
        or contains_all("sweep.json", ".lock")
        or contains_all("config.yaml", f"data/{MANIFEST}", f"data/{DROPPED}")
    )


def is_half_installed(directory: Path) -> bool:
    return (directory / _FINISHED).exists()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Hold the exclusive write lock of `directory`, and recover from any interrupted build."""
    log_once = functools.cache(
        lambda: log_info(f"Waiting for another process that is preparing {directory}.")
    )
    with storage.hold_lock(directory / _LOCK, log_once):
        try:
            _finish_install(directory)
            shutil.rmtree(directory / _BUILDING, ignore_errors=True)
            yield
        finally:
            shutil.rmtree(directory / _BUILDING, ignore_errors=True)


def mark_shared(directory: Path) -> None:
    """Record that a run uses `directory` as its data.dir, so that a run which contains it keeps its data."""
    if not is_marked_shared(directory):
        with suppress(OSError):  # read-only
            (directory / _SHARED).touch()


def is_marked_shared(directory: Path) -> bool:
    return (directory / _SHARED).exists()


def list_variants(directory: Path) -> list[Path]:
    return sorted(directory.glob("variant-" + "[0-9a-f]" * 16))


def install_variant(directory: Path, same_tokens_directory: Path | None) -> Path:
    """Move the finished build to a subdirectory. Shards equal to existing ones become hard links."""
    build = directory / _BUILDING
    if same_tokens_directory:
        with suppress(OSError):  # the file system has no hard links
            for shard in list(build.glob("*.npy")):
                if filecmp.cmp(shard, original := same_tokens_directory / shard.name, shallow=False):
                    (build / "link").hardlink_to(original)
                    (build / "link").replace(shard)
    variant = directory / f"variant-{xxhash.xxh3_64_hexdigest((build / MANIFEST).read_bytes())}"
    variant.mkdir(exist_ok=True)  # it exists if its files are damaged
    for name in sorted(_list_owned_files(build / MANIFEST), key=lambda name: name == MANIFEST):
        if (build / name).exists():
            (build / name).replace(variant / name)
    return variant


def start_build(directory: Path) -> Path:
    """Create an empty build directory. Raises if installing it could overwrite a user's file."""
    owned_names = _list_owned_files(directory / MANIFEST)
    for path in directory.iterdir():
        is_reserved = path.name in (*_FIXED_NAMES, SOURCES, HISTORY) or re.match(SHARD_NAME, path.name)
        if is_reserved and path.name not in owned_names:
            raise UserError(
                f"{path} would be overwritten, and no {MANIFEST} of minigpt's lists it. "
                "Move or delete it, or set data.dir to another directory."
            )
    (directory / _BUILDING).mkdir()
    return directory / _BUILDING


def install_build(directory: Path) -> None:
    (directory / _BUILDING).rename(directory / _FINISHED)
    _finish_install(directory)


def _finish_install(directory: Path) -> None:
    """Move a committed build into `directory`. Each step is idempotent, so it can resume after a crash."""
    finished = directory / _FINISHED
    if (finished / MANIFEST).exists():
        if (directory / MANIFEST).exists():
            (directory / MANIFEST).replace(finished / _REPLACED)
        new = _list_owned_files(finished / MANIFEST)
        for name in _list_owned_files(finished / _REPLACED) - new:
            (directory / name).unlink(missing_ok=True)
        for name in [*sorted(new - {MANIFEST}), MANIFEST]:
            if (finished / name).exists():
                (finished / name).replace(directory / name)
    shutil.rmtree(finished, ignore_errors=True)


def _list_owned_files(manifest: Path) -> set[str]:
    if not manifest.exists():
        return set()
    try:
        content = Manifest.load(manifest)
    except UserError as error:
        raise UserError(f"{error} To rebuild the data, delete {manifest.parent} or set data.dir.") from error
    return {*_FIXED_NAMES, *content.shard_lengths, *((SOURCES, HISTORY) if content.has_sources else ())}
