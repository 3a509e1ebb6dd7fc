"""Downloads from a scripted server on the loopback interface."""

import gzip
import hashlib
import json
import logging
import random
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import unquote, urlsplit

import pytest
import urllib3
from huggingface_hub import constants

from minigpt.data.ingest.remote.download import download_files
from minigpt.errors import UserError

BODY = random.Random(0).randbytes(1000)
PAGE = b"<!-- header -->\n<!DOCTYPE html><html><body>Text</body></html>"
HTML = {"Content-Type": "text/html; charset=utf-8"}


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Answers with `respond(request)`: a status, headers and a body, which may be truncated."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self)
            status, headers, body = server.respond(self)
            self.send_response_only(status)
            for key, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def do_HEAD(self):
            self.do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.requests, server.delays = f"http://127.0.0.1:{server.server_port}", [], []
        monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        clock = SimpleNamespace(sleep=server.delays.append, time=lambda: 0)
        monkeypatch.setattr(urllib3.util.retry, "time", clock)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def fetch_contents(url):
    return {name: path.read_bytes() for name, path in download_files([url], yes=True)[url].items()}


def respond_with_range(request, body, max_bytes, etag='"1"', *, checks_validator=True):
    headers, offset = {"ETag": etag}, 0
    if request.headers["Range"] and (request.headers["If-Range"] == etag or not checks_validator):
        offset = int(request.headers["Range"].removeprefix("bytes=").removesuffix("-"))
        headers["Content-Range"] = f"bytes {offset}-{len(body) - 1}/{len(body)}"
    return (
        206 if offset else 200,
        {**headers, "Content-Length": len(body) - offset},
        body[offset:][:max_bytes],
    )


def test_retries_wait_for_retry_after(server):
    failures = [
        (429, {"Retry-After": "7"}, b""),
        (503, {"Retry-After": "Thu, 01 Jan 1970 00:00:09 GMT"}, b""),
    ]
    server.respond = lambda _: failures.pop(0) if failures else (200, {}, BODY)
    assert fetch_contents(f"{server.url}/a.txt") == {f"{server.url}/a.txt": BODY}
    assert server.delays == [7, 9]


@pytest.mark.parametrize(("status", "request_count"), [(503, 6), (404, 1)])
def test_retries_are_limited_and_omit_credentials(server, caplog, status, request_count):
    caplog.set_level(logging.DEBUG)
    server.respond = lambda _: (status, {}, b"")
    with pytest.raises(UserError, match=str(status)) as raised:
        fetch_contents(f"{server.url}/a.txt?key=SECRET")
    assert len(server.requests) == request_count
    assert "SECRET" not in f"{raised.value}{caplog.text}"


def test_an_interrupted_transfer_resumes(server):
    server.respond = lambda request: respond_with_range(request, BODY, 100)
    assert [*fetch_contents(f"{server.url}/a.txt").values()] == [BODY]
    ranges = [request.headers["Range"] for request in server.requests[2:]]
    assert ranges == [f"bytes={offset}-" for offset in range(100, 1000, 100)]


@pytest.mark.parametrize(("etag", "checks_validator"), [('"1"', True), ('"2"', True), ('"2"', False)])
def test_a_later_run_resumes_only_an_unchanged_file(server, tmp_path, etag, checks_validator):
    url = f"{server.url.replace('//', '//user:SECRET@')}/a.txt?key=SECRET"
    server.respond = lambda request: respond_with_range(request, BODY, 0 if request.headers["Range"] else 300)
    with pytest.raises(UserError, match="interrupted"):
        fetch_contents(url)
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.glob("cache/*/*"))
    body = BODY if etag == '"1"' else BODY[::-1]
    server.respond = lambda request: respond_with_range(
        request, body, None, etag, checks_validator=checks_validator
    )
    assert [*fetch_contents(url).values()] == [body]
    assert server.requests[-1].headers["Range"] == ("bytes=300-" if checks_validator else None)


@pytest.mark.parametrize(
    ("path", "location", "headers", "expected"),
    [
        ("/latest", "/v2/a.jsonl.gz?key=SECRET", {}, "/latest/a.jsonl.gz"),
        ("/a.jsonl", "/blobs/12ab", {"Content-Type": "application/json"}, "/a.jsonl"),
        ("/a.txt", "/b.txt", {}, "/a.txt"),
        ("/get.php", None, {"Content-Disposition": 'attachment; filename="../a.csv"'}, "/get.php/a.csv"),
        ("/1", None, {"Content-Disposition": "attachment; filename*=UTF-8''%C3%A9.zip"}, "/1/é.zip"),
        ("/1706.03762", None, {"Content-Type": "application/pdf"}, "/1706.03762/download.pdf"),
        ("/a.csv", None, HTML, "/a.csv"),
    ],
)
def test_the_served_name_is_used_and_cached(server, path, location, headers, expected):
    server.respond = lambda request: (
        (302, {"Location": location}, b"") if location and request.path == path else (200, headers, BODY)
    )
    assert fetch_contents(server.url + path) == {server.url + expected: BODY}
    server.requests.clear()
    assert fetch_contents(server.url + path) == {server.url + expected: BODY}
    assert not server.requests


@pytest.mark.parametrize(
    ("name", "sent_layers", "stored_layers"), [("a.txt", 1, 0), ("a.txt.gz", 1, 1), ("a.txt.gz", 2, 1)]
)
def test_content_encoding_is_removed_after_resuming(server, name, sent_layers, stored_layers):
    layers = [BODY, gzip.compress(BODY)]
    layers.append(gzip.compress(layers[1]))

    def respond(request):
        status, headers, body = respond_with_range(request, layers[sent_layers], 400)
        return status, {**headers, "Content-Encoding": "gzip"}, body

    server.respond = respond
    assert [*fetch_contents(f"{server.url}/{name}").values()] == [layers[stored_layers]]


@pytest.mark.parametrize("path", ["/a.txt", "/a.jsonl.gz", "/uc?export=download&id=1", "/private"])
def test_an_html_page_instead_of_the_file_is_refused(server, tmp_path, path):
    server.respond = lambda request: (
        (302, {"Location": "/login"}, b"")
        if request.path == "/private"
        else (200, HTML, PAGE + b'<input type="password">' * (request.path == "/login"))
    )
    with pytest.raises(UserError, match="HTML page instead of the file"):
        fetch_contents(server.url + path)
    assert not list(tmp_path.glob("cache/*/*"))


@pytest.mark.parametrize("path", ["", "/", "/a.html", "/wiki/Node.js", "/index.php?page=1"])
def test_a_web_page_is_named_as_html(server, path):
    server.respond = lambda _: (200, HTML, PAGE)
    ((name, content),) = fetch_contents(server.url + path).items()
    assert (name.endswith(".html"), content) == (True, PAGE)


def test_a_cache_entry_without_metadata_is_used(server, write):
    url = f"{server.url}/a.txt"
    write(f"cache/downloads/{hashlib.sha256(url.encode()).hexdigest()[:32]}", BODY)
    assert fetch_contents(url) == {url: BODY}
    assert not server.requests


@pytest.fixture
def hub(server, tmp_path, monkeypatch):
    """The dataset some/set, whose two files hold their own name and revision."""

    def respond(request):
        path, commit = unquote(urlsplit(request.path).path), "a" * 40
        if "/resolve/" in path:
            body = json.dumps({"text": path.partition("/resolve/")[2]}).encode()
            return 200, {"ETag": f'"{hashlib.sha1(body).hexdigest()}"', "X-Repo-Commit": commit}, body
        entries = [{"type": "file", "path": f"{index}.jsonl", "size": 9, "oid": "b"} for index in range(2)]
        return (
            200,
            {},
            json.dumps(entries if "/tree/" in path else {"id": "some/set", "sha": commit}).encode(),
        )

    server.respond = respond
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", server.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    return server


@pytest.mark.parametrize("revision", ["", "@v1", "@refs/convert/parquet", "@refs%2Fconvert%2Fparquet"])
def test_hub_revisions_are_read_online_and_offline(hub, tmp_path, monkeypatch, revision):
    url = f"hf://datasets/some/set{revision}/*.jsonl"
    expected = {
        f"hf://datasets/some/set/{name}": f'{{"text": "{unquote(revision[1:]) or "main"}/{name}"}}'.encode()
        for name in ("0.jsonl", "1.jsonl")
    }
    assert fetch_contents(url) == expected
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert fetch_contents(url) == expected
    shutil.rmtree(tmp_path / "cache/listings")
    assert fetch_contents(url) == expected
    assert not hub.requests


def test_an_incomplete_hub_cache_is_refused_offline(hub, tmp_path, monkeypatch):
    fetch_contents("hf://datasets/some/set/*.jsonl")
    next(tmp_path.glob("hub/*/snapshots/*/1.jsonl")).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match="no complete copy"):
        fetch_contents("hf://datasets/some/set/*.jsonl")


def test_val_files_selects_among_hub_files(hub, prepare):
    result = prepare("hf://datasets/some/set/*.jsonl", val_files=["1.jsonl"])
    assert (result.read_split_text("train"), result.read_split_text("val")) == (
        "main/0.jsonl",
        "main/1.jsonl",
    )
