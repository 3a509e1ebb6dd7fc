"""Sources on the network: https:// files and hf:// dataset files. Each is downloaded once, into a cache."""

__lazy_modules__ = [
    "minigpt.data.ingest.remote.hub_files",
    "minigpt.data.ingest.remote.web_files",
]

import re
from collections.abc import Sequence
from pathlib import Path

from minigpt.console import confirm_cost
from minigpt.data.ingest.remote.hub_files import HubFiles
from minigpt.data.ingest.remote.web_files import WebFile
from minigpt.storage import get_cache_directory

CONFIRMATION_THRESHOLD_BYTES = 10**9


def is_url(source: str) -> bool:
    return bool(re.match(r"[a-z][a-z0-9]+://", source, re.IGNORECASE))


def download_files(urls: Sequence[str], *, yes: bool) -> dict[str, dict[str, Path]]:
    """For each of `urls`, the name and local copy of each file that it names."""
    remotes = {url: _resolve_url(url) for url in urls}
    size = sum(remote.get_missing_bytes() for remote in remotes.values())
    if size > CONFIRMATION_THRESHOLD_BYTES:
        minutes = size / 12.5e6 / 60
        confirm_cost(
            f"This downloads {size / 1e9:.1f} GB, about {minutes:.0f} minutes at 100 Mbit/s.", yes=yes
        )
    return {url: remote.fetch_files() for url, remote in remotes.items()}


def _resolve_url(url: str) -> HubFiles | WebFile:
    cache_directory = get_cache_directory()
    return HubFiles(url, cache_directory) if url.startswith("hf://") else WebFile(url, cache_directory)
