import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn

from minigpt.sample import LanguageModel
from minigpt.serve import build_app
from tests.chat_models import get_chat_model
from tests.small_models import build_random_model, get_tokenizer


@pytest.fixture(scope="session")
def models():
    return {
        "runs/chat": LanguageModel(*get_chat_model(), precision="fp32"),
        "base": LanguageModel(build_random_model("gpt2"), get_tokenizer(), precision="fp32"),
    }


@pytest.fixture(scope="session")
def start_server(models):
    @contextmanager
    def run_server(api_key=None, served=models):
        server = uvicorn.Server(uvicorn.Config(build_app(served, api_key), log_level="warning", ws="none"))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            thread.start()
            try:
                yield url
            finally:
                server.should_exit = True
                thread.join(30)

    return run_server


@pytest.fixture(scope="module")
def url(start_server):
    with start_server() as url:
        yield url
