import pytest

from minigpt.console import log_info
from minigpt.errors import UserError
from minigpt.urls import redact_urls


@pytest.mark.parametrize("password", ["pw", "", "p@w", "p/w", "p?w", "p#w", "p w", "p:w'\"", "12/w"])
@pytest.mark.parametrize("host", ["example.org", "localhost:8000", "[::1]:80", "server"])
@pytest.mark.parametrize("query", ["", "?key=1", "?email=a@b.org&key=1"])
def test_credentials_are_removed(password, host, query):
    text = f"Cannot read https://user:{password}@{host}/a.txt{query}. Try again."
    assert redact_urls(text) == f"Cannot read https://{host}/a.txt. Try again."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://user:p@s/s?w@example.org/a", "https://example.org/a"),
        ("https://token@example.org/a", "https://example.org/a"),
        ("https://me@mail.org:pw@example.org/a", "https://example.org/a"),
        ("https:/user:pw@example.org/a?key=1", "https:/example.org/a"),
        ("https://example.org?email=a@b.org&key=1", "https://example.org"),
        ("https://example.org/a?key=1#sha256=00", "https://example.org/a#sha256=00"),
        ("https://a.org/x,https://user:pw@b.org/y", "https://a.org/x,https://b.org/y"),
        ("['http://u:p@a.org/x?k=1', 'http://u:p@b.org/y?k=2']", "['http://a.org/x', 'http://b.org/y']"),
    ],
)
def test_url_forms(text, expected):
    assert redact_urls(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/owner/name@main/a.parquet",
        "https://example.org:8000/package@1.0/a.txt",
        "Is http://localhost:8000 up? Ask me@example.org.",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert redact_urls(text) == text


def test_errors_and_messages_are_redacted(capsys):
    url = "https://user:pw@example.org/a?key=1"
    log_info(url)
    assert capsys.readouterr().err.strip() == str(UserError(url)) == "https://example.org/a"
