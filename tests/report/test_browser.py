"""The report in real Chromium."""

import json
import shutil
from contextlib import ExitStack

import pytest

import minigpt

LAPTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 740}, "has_touch": True, "color_scheme": "dark"}


@pytest.fixture
def visit(browser):
    """Open a report. Afterwards, it must have made no other request and logged no error."""
    problems = []

    def open_page(path, device):
        page = pages.enter_context(browser.new_page(**device))
        page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", problems.append)
        page.goto(path.as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") == device["viewport"]["width"]
        return page

    with ExitStack() as pages:
        yield open_page
    assert problems == []


@pytest.mark.parametrize("device", [LAPTOP, PHONE], ids=["laptop", "phone"])
def test_markup_stays_text(run, visit, edit_metrics, texts, device):
    markup, name = texts["markup"], "<script>alert(1)<script>.txt"
    # Windows allows no such file, but an archive can hold one anywhere.
    dropped = run / "data" / "dropped.jsonl"
    dropped.write_text(json.dumps(json.loads(dropped.read_bytes()) | {"source": name}) + "\n")
    edit_metrics(
        run, lambda rows: [*rows[:-1], rows[-1] | {"sample": markup, "diagnosis": {"spikes": markup}}]
    )
    page = visit(minigpt.write_report(run, prompt=markup), device)
    for selector in (".finding", ".samples", ".reading .passage", ".cut", "#data blockquote"):
        assert markup in page.inner_text(selector)
    assert name in page.inner_text("#data")
    assert page.locator("img").count() == 0
    assert page.locator("script:not([type='application/json'])").count() == 1
    assert page.title() == "run · minigpt"


def test_hindi_and_chinese_are_whole(run, visit, texts):
    prompt = f"{texts['hindi']} {texts['chinese']}"
    page = visit(minigpt.write_report(run, prompt=prompt), LAPTOP)
    assert page.inner_text(".cut") == prompt
    assert page.inner_text(".reading .passage").startswith(prompt)
    assert page.locator(".cut [data-size]").count() > 5
    page.focus(".reading .passage")
    page.keyboard.press("Home")
    panels = ""
    for _ in range(page.locator(".reading .piece").count()):
        panels += page.inner_text(".guesses")
        page.keyboard.press("ArrowRight")
    assert "part of 春" in panels
    assert "\ufffd" not in panels + page.inner_text("body")


@pytest.mark.parametrize(("device", "point"), [(LAPTOP, "hover"), (PHONE, "tap")], ids=["mouse", "finger"])
def test_pointer_selection(run, visit, device, point):
    page = visit(minigpt.write_report(run, prompt="QWXYZJKVQWXYZ"), device)
    getattr(page.locator(".reading .piece").nth(3), point)()
    assert page.inner_text(".context b") == page.inner_text(".guesses .real bdi") == "Y"
    getattr(page.locator(".plot").first, point)()
    assert page.locator(".readout").first.is_visible()
    assert page.inner_text(".readout").startswith("step 6")
    page.get_by_title("Layer 2, head 1").click()
    getattr(page.locator(".cell").nth(2), point)()
    assert page.inner_text(".gaze h3") == "Layer 2, head 1"
    assert page.inner_text(".gaze .passage") == "QW"


def test_keyboard_navigation(run, visit):
    page = visit(minigpt.write_report(run), LAPTOP)
    for selector, keys, shown, expected in [
        (".plot", ["Home", "ArrowRight"], ".readout div", "step 2"),
        (".reading .passage", ["End"], ".guesses .note", "Its guesses for the next token"),
        (".heads [tabindex='0']", ["Home", "ArrowDown", "ArrowRight"], ".gaze h3", "Layer 2, head 2"),
        (".map", ["Home"], ".gaze .note", "100%"),
    ]:
        page.focus(selector)
        for key in keys:
            page.keyboard.press(key)
        assert expected in page.inner_text(shown)


def test_a_comparison_fits_a_phone(run, visit, tmp_path):
    other = shutil.copytree(run, tmp_path / "a&lt;b")
    page = visit(minigpt.write_report([run, other], out=tmp_path / "both.html", prompt="Hello"), PHONE)
    page.locator(".plot").last.tap()
    assert "a&lt;b" in page.locator(".readout").last.inner_text()
    assert page.locator(".guesses .context").count() == 2
