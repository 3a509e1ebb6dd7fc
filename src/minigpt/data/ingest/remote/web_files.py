"""Files at http:// and https:// URLs: their names, their validation and their cache."""

__lazy_modules__ = ["minigpt.data.ingest.remote.transfer", "requests"]

import hashlib
import mimetypes
import re
from email.message import Message
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urldefrag, urlsplit

import requests

from minigpt import storage
from minigpt.data.ingest.remote.transfer import (
    decode_body,
    download_body,
    get_content_length,
    open_response,
    open_session,
)
from minigpt.errors import UserError
from minigpt.urls import redact_urls

# The extensions that identify a format other than HTML. Others, as in get.php or /wiki/Node.js, may not.
_FILE_SUFFIX = re.compile(
    r"\.(txt|md|rst|json|jsonl|ndjson|jsonlines|csv|tsv|parquet|pq|arrow|npy|pdf|docx|odt|epub|ipynb|srt|vtt"
    r"|zip|tar|gz|bz2|xz|zstd?|tgz|tbz2|txz|tzst)$",
    re.IGNORECASE,
)
_HTML_TYPES = ("text/html", "application/xhtml+xml")
_HTML_START = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|<\?xml[^>]*>|<!--.*?-->)*+<(?:!doctype\s+html|html|head|body|meta|title|script)\b",
    re.IGNORECASE | re.DOTALL,
)
_PASSWORD_INPUT = re.compile(rb"""<input[^>]{0,500}type=["']?password""", re.IGNORECASE)
_DOWNLOAD_URL = re.compile(r"/download/?(\?|$)|[?&](export=download|download=(1|true)|dl=1)(&|$)")
_HEAD_BYTES = 2**16


class WebFile:
    """A URL and its entry in the download cache."""

    def __init__(self, source: str, cache_directory: Path) -> None:
        _validate_authority(source)
        self._url, fragment = urldefrag(source)
        if not self._url.lower().startswith(("http://", "https://")):
            raise UserError(
                f"Cannot read {source}. An address starts with https://, http:// or hf://datasets/."
            )
        if fragment.startswith("sha256") and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
            raise UserError(f"{source}: write a checksum as #sha256= and 64 hexadecimal digits.")
        self._checksum = fragment.removeprefix("sha256=").lower() if fragment.startswith("sha256") else None
        key = hashlib.sha256(self._url.encode()).hexdigest()[:32]
        self._path = cache_directory / "downloads" / key
        self._filename_path = self._path.with_suffix(".filename")
        self._partial_path = cache_directory / "partial-downloads" / key
        # The name appears in logs, so it omits the query and the user information.
        parts = urlsplit(self._url)
        self._name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{unquote(parts.path)}"

    def get_missing_bytes(self) -> int:
        if self._path.exists():
            return 0
        # GET and not HEAD, which signed URLs refuse.
        with open_session(self._name) as session, open_response(session, self._url) as response:
            response.raise_for_status()
            return get_content_length(response)

    def fetch_files(self) -> dict[str, Path]:
        """The name, whose extension determines the format, and the cached copy."""
        if not self._is_valid(self._path):
            with storage.hold_lock(self._partial_path.with_suffix(".lock"), lambda: None):
                if not self._is_valid(self._path):  # another process may have downloaded it
                    self._download_file()
        filename = self._filename_path.read_text("utf-8") if self._filename_path.exists() else ""
        return {self._join_name(filename): self._path}

    def _join_name(self, filename: str) -> str:
        """The URL stays a prefix of the name, so that patterns match it and the sort order is stable."""
        return f"{self._name.rstrip('/')}/{filename}" if filename else self._name

    def _is_valid(self, path: Path) -> bool:
        if not self._checksum or not path.exists():
            return path.exists()
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self._checksum

    def _download_file(self) -> None:
        path = self._partial_path
        with open_session(self._name) as session:
            response = download_body(session, self._url, self._name, path)
            filename = _get_served_filename(response, self._name)
            try:
                decode_body(response, self._join_name(filename), path)
                if self._check_html(response, self._join_name(filename)):
                    filename = "" if self._name.lower().endswith((".html", ".htm")) else "index.html"
                if not self._is_valid(path):
                    raise UserError(
                        f"{self._name} does not match its sha256 checksum, so it was discarded. "
                        "Try again; if the file has really changed, correct the checksum."
                    )
                self._path.parent.mkdir(exist_ok=True)
                self._filename_path.unlink(missing_ok=True)
                if filename:
                    storage.write_text(self._filename_path, filename)
                path.replace(self._path)
            finally:
                path.unlink(missing_ok=True)

    def _check_html(self, response: requests.Response, name: str) -> bool:
        """Whether the body is an HTML page. Raises if the URL is that of another kind of file."""
        with self._partial_path.open("rb") as file:
            head = file.read(_HEAD_BYTES)
        has_html_type = _parse_headers(response).get_content_type() in _HTML_TYPES
        # Scripts send data as text/html by default, and Markdown may start with a tag.
        if not (_HTML_START.match(head) or (has_html_type and re.match(rb"\s*<(h1|p|div)\b", head))):
            return False
        expects_file = _FILE_SUFFIX.search(self._name) or _FILE_SUFFIX.search(name)
        if not has_html_type and name.lower().endswith((".txt", ".md")):
            return False
        is_login_page = response.history and _PASSWORD_INPUT.search(head) and _is_other_path(response)
        if expects_file or is_login_page or _DOWNLOAD_URL.search(self._url):
            raise UserError(
                f"{self._name} returned an HTML page instead of the file, such as a login or preview page. "
                "Use the direct (raw) link, or save the file or page with a browser and name that copy."
            )
        return True


def _is_other_path(response: requests.Response) -> bool:
    """Whether the redirects changed more than the scheme, the host or a trailing slash."""
    return len({urlsplit(url).path.rstrip("/") for url in (response.history[0].url, response.url)}) > 1


def _parse_headers(response: requests.Response) -> Message:
    message = Message()
    for key in ("Content-Type", "Content-Disposition"):
        message[key] = response.headers.get(key, "")
    return message


def _get_served_filename(response: requests.Response, name: str) -> str:
    """The file name according to the server. Empty if it adds nothing to the extensions of `name`."""
    headers = _parse_headers(response)
    for candidate in (headers.get_filename(""), unquote(urlsplit(response.url).path)):
        path = PurePosixPath(candidate.replace("\\", "/"))
        if _FILE_SUFFIX.search(path.name) and path.name.isprintable():
            return "" if path.suffixes == PurePosixPath(name).suffixes else path.name
    # The built-in table, unlike the system's, is the same on every machine.
    suffix = mimetypes.MimeTypes().guess_extension(headers.get_content_type()) or ""
    is_informative = suffix != ".txt" and _FILE_SUFFIX.search(suffix) and not _FILE_SUFFIX.search(name)
    return f"download{suffix}" if is_informative else ""


def _validate_authority(url: str) -> None:
    """An unescaped "/", "?" or "#" ends the authority early, and part of a password becomes the host."""
    try:
        parts, redacted = urlsplit(url), urlsplit(redact_urls(url))
        is_valid = (parts.hostname, parts.port) == (
            redacted.hostname,
            redacted.port,
        ) and "\\" not in parts.netloc
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UserError(
            f"Invalid host or port in {url}. Percent-encode special characters in a user name, password or "
            "path: %2F for /, %3F for ?, %23 for #, %40 for @, %5B for [, %5D for ], %5C for a backslash."
        )
