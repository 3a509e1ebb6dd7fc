"""Files of a Hugging Face dataset, named by an hf:// glob. They are stored in the Hugging Face cache."""

__lazy_modules__ = ["huggingface_hub"]

import glob
import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import huggingface_hub

from minigpt import storage
from minigpt.console import log_info
from minigpt.errors import UserError


class HubFiles:
    """The constructor lists the files: on the Hub or, if it is unreachable, in the cache."""

    def __init__(self, source: str, cache_directory: Path) -> None:
        self._source, uri = source, None
        with suppress(ValueError):
            uri = huggingface_hub.parse_hf_uri(source)
        if not uri or uri.type != "dataset" or not uri.path_in_repo:
            raise UserError(
                f"Cannot read {source}. The form is hf://datasets/OWNER/NAME[@REVISION]/directory/*.parquet."
            )
        self._repo, self._pattern = uri.id, uri.path_in_repo
        self._options: dict[str, Any] = {"repo_type": "dataset", "revision": uri.revision}
        self._listing_path = cache_directory / "listings" / hashlib.sha256(source.encode()).hexdigest()[:32]
        self._is_offline = False
        try:
            listing: Any = huggingface_hub.HfFileSystem(skip_instance_cache=True).glob(source, detail=True)
        except Exception as error:  # huggingface_hub propagates its HTTP library's errors
            self._sizes = dict.fromkeys(self._list_cached_files(), 0)
            if not self._sizes:
                raise self._build_error(error) from None
            self._is_offline = True
            log_info(
                f"Could not list {source} ({type(error).__name__}); using {len(self._sizes):,} cached files."
            )
            return
        self._sizes = {
            huggingface_hub.parse_hf_uri(f"hf://{path}").path_in_repo: info["size"]
            for path, info in listing.items()
            if info["type"] == "file"
        }
        if not self._sizes:
            raise UserError(
                f"No file matches {source}. Check the dataset's name, and end with e.g. /*.parquet."
            )
        with suppress(OSError):  # a read-only cache
            self._listing_path.parent.mkdir(parents=True, exist_ok=True)
            storage.write_text(self._listing_path, "\n".join(self._sizes))

    def get_missing_bytes(self) -> int:
        return sum(size for filename, size in self._sizes.items() if not self._is_cached(filename))

    def fetch_files(self) -> dict[str, Path]:
        """The name and cached copy of each file."""
        try:
            return {
                f"hf://datasets/{self._repo}/{filename}": Path(
                    huggingface_hub.hf_hub_download(
                        self._repo, filename, local_files_only=self._is_offline, **self._options
                    )
                )
                for filename in self._sizes
            }
        except Exception as error:
            raise self._build_error(error) from None

    def _is_cached(self, filename: str) -> bool:
        return isinstance(huggingface_hub.try_to_load_from_cache(self._repo, filename, **self._options), str)

    def _list_cached_files(self) -> list[str]:
        """The last listing, so that an interrupted download is not taken for the whole dataset."""
        if self._listing_path.exists():
            filenames = self._listing_path.read_text("utf-8").split("\n")
            return filenames if all(map(self._is_cached, filenames)) else []
        try:  # files that another program downloaded
            snapshot = huggingface_hub.snapshot_download(
                self._repo, allow_patterns=self._pattern, local_files_only=True, **self._options
            )
        except (OSError, ValueError):
            return []
        matches = map(Path, glob.glob(self._pattern, root_dir=snapshot, recursive=True))  # noqa: PTH207
        return [path.as_posix() for path in matches if (snapshot / path).is_file()]

    def _build_error(self, error: Exception) -> UserError:
        return UserError(
            f"Could not download {self._source} ({type(error).__name__}), and the cache has no complete "
            "copy. Check the name and the connection; for a private or gated dataset, run: hf auth login"
        )
