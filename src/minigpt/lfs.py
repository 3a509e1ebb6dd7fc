"""Git LFS pointers: the short text files that a clone has instead of large files until they are pulled."""

import re
from pathlib import Path

from minigpt.errors import UserError

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(
    rb"(?:\xef\xbb\xbf)?version https://(?:git-lfs|hawser)\.github\.com/spec/v1\s+"
    rb"(?:ext-.*\n)*oid sha256:\w+\s+size \d+\s*"
)


def reject_lfs_pointer(name: str, head: bytes) -> None:
    """Raise UserError if `head`, the first bytes of the file `name`, is a pointer."""
    if _POINTER.fullmatch(head):
        raise UserError(
            f"{name} is a Git LFS pointer, not the file's content. Run `git lfs pull` in its repository. "
            "If it came from an archive or a URL, clone the repository first."
        )


def reject_lfs_pointer_file(name: str, path: Path) -> None:
    if path.stat().st_size <= MAX_POINTER_BYTES:
        reject_lfs_pointer(name, path.read_bytes())
