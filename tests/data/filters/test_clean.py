import hashlib
import json
import re

import pytest

from minigpt.config import DataConfig
from minigpt.data import normalize_text, read_documents
from minigpt.data.filters import clean
from minigpt.errors import UserError

BOOK = "  A TITLE\n\nGutenberg printed books.\n"
NEW = (
    "The Project Gutenberg eBook of A Title\n\nThis eBook is for the use of anyone.\n\n"
    "*** START OF THE PROJECT GUTENBERG EBOOK A TITLE ***\n\nProduced by Some Volunteers\n\n\n"
    f"{BOOK}\n\n*** END OF THE PROJECT GUTENBERG EBOOK A TITLE ***\n\n"
    "Updated editions will replace the previous one.\n\nThe licence.\n\n"
    "Read about Project Gutenberg,\nand subscribe to hear about new eBooks.\n"
)
OLD = (
    "Project Gutenberg's Etext of A Title\n\nCopyright laws are changing.\n\n"
    f"*END*THE SMALL PRINT! FOR PUBLIC DOMAIN ETEXTS*Ver.04.29.93*END*\n\n\n{BOOK}\n\n"
    "End of Project Gutenberg's Etext of A Title\n"
)


def test_only_line_ends_and_the_normal_form_change():
    assert normalize_text("\ufeffa\r\nb\rcafe\u0301\0") == "a\nb\ncafé"
    kept = "\tif x:  \n\n\n    ﬁ ² Ａ\u00a0می\u200cخواهم 👩\u200d👧\x0c"
    assert normalize_text(kept) == kept


@pytest.mark.parametrize("text", [NEW, OLD, BOOK], ids=["new", "old", "none"])
def test_gutenberg_boilerplate_is_removed(text):
    assert clean.strip_gutenberg(text) == BOOK


def test_books_joined_in_one_file_are_all_kept():
    assert clean.strip_gutenberg(NEW + "\n" + NEW) == BOOK + "\n" + BOOK


BARE = f"*** START OF THE PROJECT GUTENBERG EBOOK ***\n\n{BOOK}\n*** END OF THE PROJECT GUTENBERG EBOOK ***\n"


@pytest.mark.parametrize("first", [NEW, OLD, BARE], ids=["new", "old", "bare"])
@pytest.mark.parametrize("second", [NEW, OLD, BARE], ids=["new", "old", "bare"])
@pytest.mark.parametrize("mention", ["", "Project Gutenberg's books are free, at gutenberg.org.\n\n"])
def test_user_text_around_books_is_kept(words, first, second, mention):
    before, between, after = (f"{mention}{words(50)}\n\n{mention}{words(5)}\n" for _ in range(3))
    text = "\n".join([before, first, between, second, after])
    assert clean.strip_gutenberg(text) == "\n".join([before, BOOK, between, BOOK, after])


@pytest.mark.parametrize(
    "marker", [line for line in (NEW + OLD).splitlines() if line.startswith(("*", "End"))]
)
@pytest.mark.parametrize("separator", ["\n", "\n\n"])
def test_a_quoted_marker_is_kept(words, marker, separator):
    text = separator.join(["I love Project Gutenberg.", words(99), marker, words(99), "See gutenberg.org."])
    assert clean.strip_gutenberg(text) == text


def test_user_text_between_real_books_is_kept(corpora):
    paths = sorted([*(corpora / "tales").iterdir(), *(corpora / "editions").iterdir()])
    books = [normalize_text(path.read_bytes().decode("utf-8", "replace")) for path in paths]
    books = [book for book in books if "Project Gutenberg" in book[:30]]  # one edition has no header
    assert len(books) == 27
    note = "My note on Project Gutenberg.\n"
    expected = f"\n{note}\n".join(map(clean.strip_gutenberg, books))
    assert clean.strip_gutenberg(f"\n{note}\n".join(books)).split() == expected.split()


def test_cleaned_books_match_the_text_of_stored_runs(corpora):
    books = read_documents([str(corpora / "tales"), str(corpora / "editions")], DataConfig())
    assert hashlib.sha256("\0".join(books).encode()).hexdigest()[:16] == "45ace4b45f1a560e"


def test_a_document_cleaned_in_parts_is_the_same(write, monkeypatch):
    path = write("long.txt", "cafe\u0301 \r\n" * 40_000)
    monkeypatch.setattr(clean, "PART_CHARS", 40_003)
    assert list(read_documents([str(path)], DataConfig())) == ["café \n" * 40_000]


def test_each_quality_rule_is_opt_in_and_logged(prepare, words):
    good = [words(80) for _ in range(10)]
    bad = {"length": words(20), "symbols": " ".join(map(str, range(80))), "repetition": f"{words(9)}\n" * 9}
    texts = [*bad.values(), good[0] + "\nThis site uses cookies.", *good[1:]]
    assert prepare(texts=texts).manifest.documents.kept == 13
    result = prepare(texts=texts, quality=[*bad, "boilerplate"])
    assert [(row["line"], row["reason"]) for row in result.read_log()] == list(enumerate(bad, 1))
    assert sorted(result.read_documents("train") + result.read_documents("val")) == sorted(good)


def test_quality_rules_keep_other_scripts_and_most_cleaned_pages(prepare, corpora):
    rules = ["length", "symbols", "repetition", "boilerplate"]
    assert prepare(corpora / "languages", quality=rules).manifest.documents.kept == 4
    assert prepare(corpora / "c4_en_1000.jsonl", quality=rules).manifest.documents.kept > 800


def test_the_language_filter(prepare, write):
    texts = [
        "The farmer walked to the market every morning with his two daughters.",
        "Le fermier allait au marché tous les matins avec ses deux filles.",
        "किसान हर सुबह अपनी दो बेटियों के साथ बाज़ार जाता था।",
    ]
    path = write("a.json", json.dumps(texts))
    (row,) = prepare(path, languages=["en", "hi"]).read_log()
    assert (row["line"], row["reason"], row["matched"]) == (2, "language", "fr")
    with pytest.raises(UserError, match="unknown code english"):
        prepare(path, languages=["english"])


def test_no_licence_text_is_left_in_any_book(corpora):
    books = list(read_documents([str(corpora / "tales"), str(corpora / "editions")], DataConfig()))
    assert len(books) == 28
    for book in books:
        assert len(book) > 50_000
        assert not re.findall(r"(?i)project\s+gutenberg|small print|gutenberg\.(?:org|net)|refund of", book)


@pytest.mark.parametrize("encoding", ["latin-1", "cp1252"])
@pytest.mark.parametrize("text", ["la forêt", "À demain, voilà", "it’s 😀", "да", "山河"])
def test_mojibake_is_repaired(write, text, encoding):
    path = write("a.json", json.dumps([{"text": text.encode().decode(encoding)}]))
    assert list(read_documents([str(path)], DataConfig())) == [text]
    assert list(read_documents([str(path)], DataConfig(template="→{text}"))) == [f"→{text}"]


@pytest.mark.parametrize(
    "text",
    ["NESTLÉ® milk", "so groß“ sagte er", "IRMÃ E IRMÃO", "é shows as Ã©", "CAFÉ…", "ﬁ &amp; “a” \x92"],
)
def test_correct_text_is_not_repaired(text):
    assert clean.repair_mojibake(text) == text


def test_remove_patterns(prepare, write):
    path = write("a.txt", "［＃注］山羊《やぎ》と｜水車《すいしゃ》\nPage 1\n" * 20)
    patterns = ["《.*?》", "［＃.*?］", "｜", r"^Page \d+\n"]
    assert list(read_documents([str(path)], DataConfig(remove_patterns=patterns))) == ["山羊と水車\n" * 20]
    result = prepare(path, remove_patterns=patterns, leak_words=0)
    assert set(result.read_split_text("train")) == set("山羊と水車\n")


def test_a_long_document_is_divided_between_lines_for_patterns(write, monkeypatch):
    monkeypatch.setattr(clean, "PART_CHARS", 100)
    path = write("a.txt", "word [a long note]\n" * 100)
    assert list(read_documents([str(path)], DataConfig(remove_patterns=[r" \[.*\]"]))) == ["word\n" * 100]


def test_a_catastrophic_pattern_times_out(prepare, write, monkeypatch):
    monkeypatch.setattr(clean, "_PATTERN_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(UserError, match=r"a\.txt, line 1: .* data\.remove_patterns exceeded the timeout"):
        prepare(write("a.txt", "a" * 80 + "!"), remove_patterns=["(a|aa)+$"])
