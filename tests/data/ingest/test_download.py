import gzip
import hashlib
import json
import logging
import re
import threading
import traceback
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

import minigpt
from minigpt.data.build.summary import summarize_dataset
from minigpt.data.ingest.remote import download
from minigpt.errors import UserError

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path/site on the loopback interface, and lists the paths asked for."""

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            site.requests.append(self.path)

    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path / "site")) as site:
        site.url, site.requests = f"http://127.0.0.1:{site.server_port}", []
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        yield site
        site.shutdown()


def test_a_file_is_downloaded_checked_and_cached(prepare, server, write, words):
    path = write("site/book.txt.gz", gzip.compress(words(200).encode()))
    url = f"{server.url}/book.txt.gz?download=1#sha256={hashlib.sha256(path.read_bytes()).hexdigest()}"
    expected = prepare(path).manifest.fingerprint
    assert prepare(url).manifest.fingerprint == expected
    server.requests.clear()
    assert prepare(url).manifest.fingerprint == expected
    assert not server.requests

    (cached,) = (path.parents[1] / "cache/downloads").iterdir()
    cached.write_text("damaged")
    assert prepare(url).manifest.fingerprint == expected


@pytest.mark.parametrize(
    ("address", "message"),
    [("a.txt#sha256=" + "0" * 64, "does not match"), ("a.txt#sha256=12", "64 hex"), ("b.txt", "404")],
)
def test_a_failed_download_leaves_nothing(prepare, server, write, tmp_path, address, message):
    write("site/a.txt", "some text")
    with pytest.raises(UserError, match=message):
        prepare(f"{server.url}/{address}")
    assert not list(tmp_path.glob("cache/downloads/*"))


@pytest.mark.parametrize("password", ["SECRET", "SECRET@SECRET", "SECRET/SECRET", "SECRET#SECRET", "[SECRET"])
@pytest.mark.parametrize("target", ["b.txt?key=SECRET", "a.txt?key=SECRET#sha256=" + "0" * 64])
def test_download_errors_omit_credentials(prepare, server, write, caplog, password, target):
    write("site/a.txt", "some text")
    caplog.set_level(logging.DEBUG)
    with pytest.raises(UserError, match=re.escape(server.url)) as raised:
        prepare(f"{server.url.replace('//', f'//user:{password}@')}/{target}")
    assert "SECRET" not in "".join(traceback.format_exception(raised.value)) + caplog.text


def test_summaries_omit_credentials(prepare, server, write, words, capsys):
    write("site/a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in [words(50), words(50)] * 2))
    url = f"{server.url.replace('//', '//user:SECRET%2F@')}/a.jsonl?key=SECRET"
    first = prepare(url)
    second = prepare(url + "2", url + "2", directory=first.directory)
    stderr = capsys.readouterr().err
    assert "data.sources changed" in stderr
    assert "named more than once" in stderr
    assert second.read_log()
    assert "SECRET" not in f"{stderr}{second.read_log()}{summarize_dataset(second.dataset)}"


def test_a_large_download_needs_consent(prepare, server, write, words, monkeypatch):
    monkeypatch.setattr(download, "CONFIRMATION_THRESHOLD_BYTES", 100)
    write("site/a.txt", words(100))
    with pytest.raises(UserError, match="--yes"):
        prepare(f"{server.url}/a.txt")
    assert prepare(f"{server.url}/a.txt", options={"yes": True}).manifest.documents.kept == 1


@pytest.mark.parametrize("preset", ["shakespeare-cpu", "tales"])
def test_a_presets_checksums_fit_its_corpus(server, corpora, write, tmp_path, preset):
    text = (CONFIGS / f"{preset}.yaml").read_text(encoding="utf-8")
    copies = [corpora / "tinyshakespeare.txt", *(corpora / "tales").iterdir()]
    by_checksum = {f"sha256={hashlib.sha256(path.read_bytes()).hexdigest()}": path for path in copies}
    addresses = list(map(urlsplit, yaml.safe_load(text)["data"]["sources"]))
    for address in addresses:
        write(f"site{address.path}", by_checksum[address.fragment].read_bytes())
    sources = [f"{server.url}{address.path}#{address.fragment}" for address in addresses]
    settings = {"data.sources": sources, "tokenizer.kind": "char"}
    summary = minigpt.prepare(config=preset, out=tmp_path / "run", settings=settings).data
    assert summary["documents"]["kept"] == len(addresses)
    assert summary["split_method"] == ("files" if preset == "tales" else "contiguous")
