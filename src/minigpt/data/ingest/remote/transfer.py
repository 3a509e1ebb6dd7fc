"""HTTP transfers with retries, resumption and content decoding."""

import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import requests
import urllib3
from requests.adapters import HTTPAdapter

from minigpt import storage
from minigpt.console import create_progress_bar, log_info
from minigpt.errors import UserError
from minigpt.urls import redact_urls

_TIMEOUT_SECONDS = 30
_MAX_RETRIES = 5
_CHUNK_BYTES = 2**16
_GZIP_MAGIC = b"\x1f\x8b"


class _LoggingRetry(urllib3.Retry):
    def sleep_for_retry(self, response: urllib3.BaseHTTPResponse) -> bool:
        if seconds := self.get_retry_after(response):
            log_info(f"The server answered {response.status}; retrying in {seconds:.0f} seconds.")
        return super().sleep_for_retry(response)


_RETRY_POLICY = _LoggingRetry(
    total=_MAX_RETRIES,
    connect=2,
    other=0,  # such as an invalid certificate
    backoff_factor=0.5,
    status_forcelist=(408, 429, 500, 502, 503, 504),
    raise_on_status=False,
    retry_after_max=300,
)


def _redact_log_record(record: logging.LogRecord) -> bool:
    """urllib3 logs request targets without a scheme, such as "GET /a.txt?token=..."."""
    record.msg, record.args = re.sub(r"\?\S+", "", redact_urls(record.getMessage())), None
    return True


@contextmanager
def open_session(name: str) -> Iterator[requests.Session]:
    """A session that retries requests. Its errors become a UserError about `name`."""
    for logger_name in ("connection", "connectionpool", "response", "util.retry"):
        logging.getLogger(f"urllib3.{logger_name}").addFilter(_redact_log_record)
    with requests.Session() as session:
        session.headers["Accept-Encoding"] = "identity"  # so that sizes and ranges refer to the file
        for scheme in ("http://", "https://"):
            session.mount(scheme, HTTPAdapter(max_retries=_RETRY_POLICY))
        try:
            yield session
        except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
            response = getattr(error, "response", None)
            cause = type(error).__name__ if response is None else f"{response.status_code} {response.reason}"
            raise UserError(
                f"Could not download {name} ({cause}). Check the address and try again, or give a local copy."
            ) from None  # the original message contains the URL's credentials


def open_response(session: requests.Session, url: str, **headers: str) -> requests.Response:
    """Send a GET request, without reading the response's body."""
    return session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)


def get_content_length(response: requests.Response) -> int:
    """The length of the body in bytes, or 0 if it is unknown."""
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else 0


def download_body(session: requests.Session, url: str, name: str, path: Path) -> requests.Response:
    """Write the undecoded body of `url` to `path`, and resume from the bytes that `path` already holds."""
    validator_path = path.with_suffix(".validator")
    failure_count = max_size = 0
    while failure_count <= _MAX_RETRIES:
        validator = validator_path.read_text("utf-8") if validator_path.exists() and path.exists() else ""
        offset = path.stat().st_size if validator else 0
        headers = {"Range": f"bytes={offset}-", "If-Range": validator} if offset else {}
        with open_response(session, url, **headers) as response:
            content_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
            is_resumed = response.status_code == 206
            if is_resumed and content_range and int(content_range[1]) == offset:
                is_valid, total = _get_validator(response) in (validator, ""), int(content_range[2])
            else:
                is_valid, total = response.status_code not in (206, 416), get_content_length(response)
            if not is_valid:  # the server ignored If-Range, or sent another range: restart at byte 0
                validator_path.unlink(missing_ok=True)
                failure_count += 1
                continue
            response.raise_for_status()
            if not is_resumed:
                path.write_bytes(b"")
                storage.write_text(validator_path, _get_validator(response))
            if _append_body(response, name, path, total):
                validator_path.unlink(missing_ok=True)
                return response
        # Attempts that extend a resumable transfer do not count towards the limit.
        size = path.stat().st_size if _get_validator(response) else 0
        failure_count, max_size = 0 if size > max_size else failure_count + 1, max(size, max_size)
    raise UserError(
        f"Could not download {name}: the transfer was interrupted {failure_count} times in a row. "
        "Run the command again to resume it, or give a local copy."
    )


def _get_validator(response: requests.Response) -> str:
    """The value for If-Range, which does not permit a weak ETag. Empty if there is none."""
    etag = response.headers.get("ETag", "")
    return "" if etag.startswith("W/") else etag or response.headers.get("Last-Modified", "")


def _append_body(response: requests.Response, name: str, path: Path, total: int) -> bool:
    """Append the body to `path`, and return whether the file is complete."""
    description, offset = f"Downloading {name.rpartition('/')[2]}", path.stat().st_size
    with (
        path.open("ab") as file,
        create_progress_bar(description, total or None, initial=offset, unit="B", unit_scale=True) as bar,
    ):
        try:
            for chunk in response.raw.stream(_CHUNK_BYTES, decode_content=False):
                bar.update(file.write(chunk))
        except urllib3.exceptions.HTTPError:
            return False
        return file.tell() >= total


def decode_body(response: requests.Response, name: str, path: Path) -> None:
    """Remove the Content-Encoding of `response` from its body in `path`."""
    encoding = response.headers.get("Content-Encoding", "").lower()
    if encoding not in urllib3.HTTPResponse.CONTENT_DECODERS:
        if encoding in ("br", "zstd", "compress"):
            raise UserError(f"{name} has the unsupported Content-Encoding {encoding}. Give a local copy.")
        return
    decoded_path = path.with_suffix(".decoded")
    with path.open("rb") as file, decoded_path.open("wb") as output:
        body = urllib3.HTTPResponse(file, {"Content-Encoding": encoding}, preload_content=False)
        head = body.read(len(_GZIP_MAGIC))
        # Some servers declare the compression of a .gz file as its Content-Encoding.
        is_gzip_file = "gzip" in encoding and name.lower().endswith((".gz", ".tgz")) and head != _GZIP_MAGIC
        if not is_gzip_file:
            output.write(head)
            shutil.copyfileobj(body, output)
    if is_gzip_file:
        decoded_path.unlink()
    else:
        decoded_path.replace(path)
