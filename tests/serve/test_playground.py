"""The playground in real Chromium."""

import json

import pytest
import requests
from playwright.sync_api import expect

LAPTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}
expect.set_options(timeout=30_000)


@pytest.fixture
def open_page(browser, url):
    """Afterwards, the page must have requested nothing from elsewhere and raised no error."""
    problems, pages = [], []

    def open_playground(device=LAPTOP, url=url):
        pages.append(page := browser.new_page(**device))
        page.on("request", lambda request: request.url.startswith(url) or problems.append(request.url))
        page.on("pageerror", problems.append)
        page.goto(url)
        return page

    yield open_playground
    for page in pages:
        page.close()
    assert problems == []


def send_text(page, text):
    page.get_by_label("Your text", exact=True).fill(text)
    page.keyboard.press("Enter")


def test_a_conversation_is_edited_regenerated_and_survives_a_reload(open_page):
    page = open_page()
    page.fill("[name=temperature]", "0")
    for text, replies in (("The", ["a value"]), ("Why", ["a value", "it is set"])):
        send_text(page, text)
        expect(page.locator(".reply:not([aria-busy]) .passage")).to_have_text(replies)
    page.reload()
    expect(page.locator(".passage")).to_have_text(["a value", "it is set"])
    page.get_by_role("button", name="Regenerate").first.click()
    expect(page.locator(".reply:not([aria-busy]) .passage")).to_have_text(["a value"])
    page.get_by_role("button", name="Edit").click()
    page.keyboard.press("End")
    page.keyboard.type(" name\n")
    expect(page.locator(".prompt")).to_have_text(["The name"])
    page.get_by_role("button", name="Clear").click()
    expect(page.locator("#empty")).to_be_visible()


def test_two_models_complete_one_prompt_and_tokens_show_alternatives_by_keyboard(open_page):
    page = open_page()
    page.get_by_text("Completion", exact=True).click()
    page.select_option("[name=comparison]", "base")
    page.fill("[name=max_tokens]", "8")
    page.fill("[name=temperature]", "0")
    send_text(page, "The name")
    expect(page.locator(".reply:not([aria-busy]) h3 bdi")).to_have_text(["runs/chat", "base"])
    first, second = (reply.bounding_box() for reply in page.locator(".reply").all())
    assert first["y"] == second["y"] and first["x"] < second["x"]
    page.locator(".passage").last.focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#alternatives .chosen").first).to_contain_text("%")
    assert page.locator("#alternatives .row").count() >= 5
    assert page.locator(".selected").evaluate("span => +span.style.getPropertyValue('--surprisal')") > 0.3


def test_stop_ends_the_generation_on_a_phone(open_page, url, wait_until):
    page = open_page(PHONE)
    page.get_by_text("Completion", exact=True).tap()
    page.get_by_role("button", name="Settings").tap()
    page.select_option("[name=model]", "base")
    page.fill("[name=max_tokens]", "30000")
    page.fill("[name=temperature]", "0")
    page.get_by_role("button", name="Settings").tap()
    page.get_by_label("Your text").fill("The name")
    page.get_by_role("button", name="Continue").tap()
    expect(page.locator(".token").first).to_be_attached()
    page.get_by_role("button", name="Stop").dispatch_event("click")
    expect(page.locator(".reply small")).to_have_text("Stopped")
    wait_until(lambda: requests.get(f"{url}/health").json()["sequences"] == 0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_model_output_and_errors_are_text(open_page):
    page, markup = open_page(), '<img src=x onerror="throw 1"><b>नमस्ते</b>'
    entry = {"token": markup, "logprob": -1, "top_logprobs": []}
    chunk = {
        "choices": [{"delta": {"content": markup}, "logprobs": {"content": [entry]}, "finish_reason": None}]
    }
    body = "".join(f"data: {json.dumps(event)}\n\n" for event in (chunk, {"error": {"message": markup}}))
    page.route("**/chat/completions", lambda route: route.fulfill(body=body))
    send_text(page, markup)
    for selector in (".error", ".prompt", ".passage"):
        expect(page.locator(selector)).to_have_text(markup)
    page.locator(".token").click()
    expect(page.locator("#alternatives")).to_contain_text("<b>")
    assert page.locator("img, b").count() == 0


def test_the_page_asks_for_the_api_key(open_page, start_server):
    with start_server("secret") as url:
        page = open_page(url=url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        expect(page.locator("[name=model] option")).to_have_text(["runs/chat", "base"])
        page.close()
