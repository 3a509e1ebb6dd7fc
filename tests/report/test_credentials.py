import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import minigpt
from minigpt.model.store import read_facts


@pytest.fixture
def server_address(prose, tmp_path, monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(prose.read_bytes())

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("MINIGPT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def test_url_credentials_reach_no_model_export_or_report(server_address, small, run, tmp_path):
    suffixes = ["/a.txt?token=SECRET", "/b.txt?key=a/SECRET c&d=SECRET", ""]
    urls = [f"http://user:SECRET@{server_address}{suffix}" for suffix in suffixes]
    directory = minigpt.fit(urls, **small("downloaded")).folder
    assert read_facts(directory)["sources"] == ["a.txt", "b.txt", server_address]
    minigpt.export_model(directory, to="hf", out=tmp_path / "hf")
    minigpt.export_model(directory, to="gguf", out=tmp_path / "hf" / "model.gguf")
    reports = [
        minigpt.write_report(directory),
        minigpt.write_report([directory, run], out=tmp_path / "comparison.html"),
    ]
    for path in [*(directory / "model").iterdir(), *(tmp_path / "hf").iterdir(), *reports]:
        assert b"SECRET" not in path.read_bytes(), path
    assert all(f"a.txt, b.txt, {server_address}" in path.read_text(encoding="utf-8") for path in reports)
