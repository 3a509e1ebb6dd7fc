import json
import re
import shutil
import subprocess

import pytest

from minigpt.data.ingest.extract.formats import detect_document_format, extract_text

PROSE = "The miller carried seven baskets over the bridge before the ferry left."
LINKS = "".join(f'<a href="/{name}">{name}</a> ' for name in ("Home", "About", "Contact"))
PAGES = {
    "short": ("<title>Site</title><p>Closed today.</p>", "Closed today."),
    "landmarks": (
        f"<header>Acme <h1>Title</h1></header><nav>{LINKS}</nav><script>x()</script><style>p{{}}</style>"
        f"<p>{PROSE}</p><aside>Buy now</aside><footer>Copyright</footer>",
        f"Title\n\n{PROSE}",
    ),
    "divs": (
        f'<div>{LINKS}</div><div class="cookie-banner">Accept</div><div>{PROSE}</div>'
        '<div id="footer">Copyright</div><p style="display: none">Hidden</p>',
        PROSE,
    ),
    "main": (f"<div>Tagline</div><main><p>{PROSE}</p></main>", PROSE),
    "short article, long footer": (
        "<article><header><h1>Notice</h1></header><p>Closed all of today.</p></article>"
        f"<footer>{PROSE}</footer>",
        "Notice\n\nClosed all of today.",
    ),
    "misleading class": (f'<div class="sidebar"><p>{PROSE}</p></div>', PROSE),
    "unclosed nav": (f"<nav><p>{PROSE}</p>", PROSE),
    "after the end": (f"<html><body><p>One</p></body></html><p>{PROSE}</p>", f"One\n\n{PROSE}"),
    "unclosed tags": ("<font>a " * 400 + "end", "a " * 400 + "end"),
    "inline": ("<p>b<b>ol</b>d\n &amp; <i>so</i> <!-- x -->on<br>hy&shy;phen</p>", "bold & so on\nhyphen"),
    "code": (
        '<p>Run:</p><pre><code>if a &lt; b:\n    <span class="nav">go</span>()</code></pre>',
        "Run:\n\nif a < b:\n    go()",
    ),
    "table and list": (
        "<table><tr><th>a<th>b<tr><td><p>1</p><td>2</table><ul><li>x<li><p>y</ul>",
        "a\tb\n1\t2\n\nx\ny",
    ),
    "footnote": (
        f'<p>{PROSE}<a href="#n"><sup>1</sup></a></p><aside class="footnotes">A note.</aside>',
        f"{PROSE}\n\nA note.",
    ),
}
SUBTITLES = {
    "srt": "1\n00:00:01,000 --> 00:00:02,000\n<i>Tom & I</i>\nleft in\n\n"
    "2\n00:00:03,000 --> 00:00:04,000\n1984\n",
    "vtt": "WEBVTT\nKind: captions\n\nSTYLE\n::cue { color: red }\n\n"
    "intro\n00:01.000 --> 00:02.000 align:start\n"
    "<v Ann>Tom &amp; I\nleft in\n\nNOTE a comment\n\nsecond\n00:03.000 --> 00:04.000\n1984\n",
    "automatic vtt": "WEBVTT\n\n"
    "00:01.000 --> 00:02.000\n \nTom<00:01.200><c> &amp;</c><00:01.400><c> I</c>\n\n"
    "00:02.000 --> 00:03.000\nTom &amp; I\nleft<00:02.500><c> in</c>\n\n"
    "00:03.000 --> 00:04.000\nleft in\n1984\n",
    "ass": "[Script Info]\nScriptType: v4.00+\n\n[V4+ Styles]\n\n[Events]\n"
    "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\i1}Tom & I{\\i0}\\Nleft in\n"
    "Comment: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,a comment\n"
    "Dialogue: 0,0:00:01.00,0:00:02.00,Default,,0,0,0,,{\\p1}m 0 0 l 9 9\n"
    "Dialogue: 0,0:00:03.00,0:00:04.00,Default,,0,0,0,,1984\n",
}


@pytest.mark.parametrize("name", PAGES)
def test_html_yields_its_main_text(name):
    markup, expected = PAGES[name]
    assert extract_text("html", markup) == expected + "\n"


@pytest.mark.parametrize("name", SUBTITLES)
def test_subtitles_yield_the_spoken_lines(name):
    assert extract_text("subtitles", SUBTITLES[name]) == "Tom & I\nleft in\n1984\n"


def test_a_notebook_yields_cell_sources_without_images():
    cells = [
        {"cell_type": "markdown", "source": ["# Title\n", "See![plot](data:image/png;base64,AAAA)"]},
        {"cell_type": "code", "source": "x = 1\nx", "outputs": [{"data": {"image/png": "AAAA"}}]},
        {"cell_type": "code", "source": []},
    ]
    assert extract_text("notebook", json.dumps({"cells": cells})) == "# Title\nSee\n\nx = 1\nx\n"


def test_pdf_lines_are_joined_into_paragraphs(build_pdf):
    lines = [
        "A heading",
        "",
        "The \1rst line is well known to run on until it ends in an exam-",
        "ple of hyphenation, and the second line then ends in a well-",
        "known compound, and the third line is wrapped between words by",
        "London.",
        "Verse is short,",
        "And stays so.",
    ]
    assert extract_text("pdf", build_pdf(lines)) == (
        "A heading\n\nThe first line is well known to run on until it ends in an example of hyphenation, and "
        "the second line then ends in a well-known compound, and the third line is wrapped between words by "
        "London.\nVerse is short,\nAnd stays so.\n"
    )


def test_pdf_headers_and_page_numbers_are_removed(build_pdf):
    names = ["one", "two", "six"]
    pages = [["Annual report", "", name, "and", name * 2, "", str(i)] for i, name in enumerate(names, 1)]
    expected = [word for name in names for word in (name, "and", name * 2)]
    assert extract_text("pdf", build_pdf(*pages)).split() == expected


def test_docx_yields_tables_lists_and_footnotes_with_changes_accepted(build_docx):
    def build_run(text, properties=""):
        return f"<w:r><w:rPr>{properties}</w:rPr><w:t>{text}</w:t></w:r>"

    def build_row(*cells):
        return f"<w:tr>{''.join(f'<w:tc><w:p>{build_run(cell)}</w:p></w:tc>' for cell in cells)}</w:tr>"

    body = (
        f"<w:p><w:pPr><w:tabs><w:tab/></w:tabs></w:pPr>{build_run('Sp')}<w:ins>{build_run('lit')}</w:ins>"
        f"<w:moveFrom>{build_run('moved')}</w:moveFrom>{build_run('hidden', '<w:vanish/>')}"
        "<w:r><w:instrText>PAGE</w:instrText></w:r></w:p>"
        f"<w:tbl>{build_row('a', 'b')}{build_row('1', '2')}</w:tbl><w:p>{build_run('Items:')}</w:p>"
        + "".join(f"<w:p><w:pPr><w:numPr/></w:pPr>{build_run(item)}</w:p>" for item in "xy")
    )
    content = build_docx(body, f"<w:footnote><w:p>{build_run('A note.')}</w:p></w:footnote>")
    assert extract_text("docx", content) == "Split\n\na\tb\n1\t2\n\nItems:\nx\ny\n\nA note.\n"


def test_epub_chapters_follow_the_spine(build_epub):
    content = build_epub("<nav>Contents</nav>", "<h1>Forêt</h1>", "<p>Two&nbsp;words</p>")
    assert extract_text("epub", content) == "Forêt\n\nTwo\xa0words\n"


@pytest.mark.parametrize(
    ("suffix", "head", "expected"),
    [
        (".00001", b"%PDF-1.5\n%\xd0", "pdf"),
        ("", b"\n<!DOCTYPE HTML>", "html"),
        (".php", b"<!DOCTYPE html>", None),
        (".txt", b"%PDF-1.5 is how such a file starts", None),
        (".txt", rb"{\rtf1\ansi", "unsupported"),
    ],
)
def test_a_signature_identifies_a_file_without_its_extension(suffix, head, expected):
    assert detect_document_format(suffix, head) == expected


@pytest.mark.skipif(not shutil.which("pandoc"), reason="pandoc is not installed")
@pytest.mark.parametrize("format", ["html", "docx", "epub"])
def test_files_from_pandoc_yield_every_word_in_order(format, tmp_path, words):
    markdown = f"# {words(3)}\n\n{words(200)} *{words(2)}*\n\n- {words(5)}\n- {words(5)}\n\n> {words(50)}\n"
    path = tmp_path / f"text.{format}"
    subprocess.run(["pandoc", "--quiet", "-s", "-o", path], input=markdown.encode(), check=True)
    text = extract_text(format, path.read_text() if format == "html" else path.read_bytes())
    assert text.split() == re.findall(r"\w+", markdown)
