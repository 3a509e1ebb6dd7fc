import json
import random
import re

import pytest

from minigpt.config import DataConfig
from minigpt.data import read_documents
from minigpt.data.build import spool
from minigpt.data.filters import clean
from minigpt.errors import UserError


def compute_jaccard(one, other):
    first, second = ({tuple(units[i : i + 5]) for i in range(len(units) - 4)} for units in (one, other))
    return len(first & second) / len(first | second)


def replace_words(units, count, rng, pool):
    copy = list(units)
    for index in rng.sample(range(len(copy)), count):
        copy[index] = rng.choice(pool)
    return copy


def test_a_drop_is_logged_with_what_it_matched(prepare, write, words):
    text, other = words(300), words(300)
    path = write("a.jsonl", "\n".join(map(json.dumps, [text, other, text, text.upper() + " more", " "])))
    result = prepare(path)
    assert result.manifest.documents.model_dump() == {
        "read": 5,
        "kept": 2,
        "dropped": {"empty": 1, "exact_duplicate": 1, "near_duplicate": 1},
    }
    empty, exact, near = result.read_log()
    assert (empty["line"], exact["line"], near["line"]) == (5, 3, 4)
    assert exact["matched"] == near["matched"] == {"source": path.as_posix(), "line": 1}
    assert near["similarity"] == round(296 / 297, 3)
    assert prepare(path, dedup="exact", leak_words=0).manifest.documents.kept == 3
    assert prepare(path, dedup="none", leak_words=0).manifest.documents.kept == 4


def test_documents_shorter_than_a_shingle_are_not_duplicates(prepare, words):
    texts = {words(count) for count in (1, 2, 3, 4) for _ in range(50)} | {"?", "!", "山", "水"}
    assert prepare(texts=sorted(texts)).manifest.documents.kept == len(texts)


def test_a_chain_of_books_is_verified_against_the_kept_one(prepare, write, words):
    units = words(12_000).split()
    chain = [units[start : start + 7000] for start in range(0, 4900, 700)]  # neighbours are 81% alike
    paths = [write(f"books/{index}.txt", " ".join(book)) for index, book in enumerate(chain)]
    dropped = {row["source"]: row["matched"]["source"] for row in prepare(*paths, leak_words=0).read_log()}
    assert dropped == {paths[index + 1].as_posix(): paths[index].as_posix() for index in (0, 2, 4)}


def test_documents_longer_than_a_block_are_compared_whole(prepare, write, words, monkeypatch):
    monkeypatch.setattr(spool, "BLOCK_BYTES", 5000)
    start, rest = words(2000), words(8000)
    texts = [f"{start} {rest}", f"{start} {words(8000)}", f"{words(300)} {rest}"]
    paths = [write(f"books/{index}.txt", text) for index, text in enumerate(texts)]
    assert [row["source"] for row in prepare(*paths).read_log()] == [paths[2].as_posix()]


def test_a_copy_is_exact_however_it_was_read_in_parts(prepare, words, monkeypatch):
    monkeypatch.setattr(clean, "PART_CHARS", 1000)
    text, other = words(2000).replace(" ", "\n"), words(2000)
    result = prepare(texts=[text, "", other, text.replace("\n", "\r\n"), "short"], dedup="exact")
    assert [(row["line"], row["reason"]) for row in result.read_log()] == [
        (2, "empty"),
        (4, "exact_duplicate"),
    ]
    assert sorted("".join(result.read_documents("train") + result.read_documents("val"))) == sorted(
        text + other + "short"
    )


@pytest.fixture(params=["random", "english", "chinese"])
def passages(request, words):
    """Distinct documents as lists of words, and what joins the words."""
    if request.param == "random":
        return [words(150).split() for _ in range(200)], " "
    corpora = request.getfixturevalue("corpora")
    name = {"english": "tales/pg38488.txt", "chinese": "languages/zh_luxun_nahan_27166-0.txt"}[request.param]
    (book,) = read_documents([str(corpora / name)], DataConfig())
    units = book.split() if request.param == "english" else re.findall(r"\S", book)
    documents = [units[start : start + 200] for start in range(0, len(units) - 200, 200)]
    return documents, " " if request.param == "english" else ""


def test_near_duplicate_recall_and_precision(prepare, passages):
    originals, space = passages
    rng = random.Random(0)
    edits = [rng.choice([1, 2, 3, 3, 15, 17, 20]) for _ in originals]
    copies = [replace_words(units, n, rng, originals[0]) for units, n in zip(originals, edits, strict=True)]
    result = prepare(texts=map(space.join, originals + copies), leak_words=0)
    dropped = {row["line"] - len(originals) - 1 for row in result.read_log()}
    similarity = list(map(compute_jaccard, originals, copies))
    close = {index for index, value in enumerate(similarity) if value >= 0.85}
    far = {index for index, value in enumerate(similarity) if value < 0.5}
    assert min(len(close), len(far)) > 40
    assert len(close & dropped) >= 0.99 * len(close)
    assert not far & dropped
    assert min(dropped) >= 0


def test_tales_and_their_editions_are_twelve_books(prepare, corpora):
    result = prepare(corpora / "tales", corpora / "editions")
    assert (result.manifest.documents.read, result.manifest.documents.kept) == (28, 12)
    for row in result.read_log():
        names = row["source"], row["matched"]["source"]
        assert len({re.search(r"\d+", name.rpartition("/")[2])[0] for name in names}) == 1


@pytest.mark.slow
def test_no_novel_is_dropped(prepare, corpora):
    documents = prepare(corpora / "novels.tar.bz2").manifest.documents
    assert (documents.read, documents.kept) == (84, 84)


def test_a_benchmark_row_removes_the_document_that_holds_it(prepare, write, words):
    question, answer, short = words(8), words(7), words(9)
    rows = [{"question": question, "choices": [words(7), answer]}, {"question": short}, {"q": "of the"}]
    benchmark = write("benchmark.jsonl", "\n".join(map(json.dumps, rows)))
    planted = [f"{question.title()}?\n{answer}", short, " ".join(short.split()[:7]), "of the"]
    texts = [f"{words(50)} {text} {words(50)}" for text in planted]
    log = prepare(texts=texts, decontaminate=[str(benchmark)]).read_log()
    assert [(row["line"], row["reason"], row["matched"]["line"]) for row in log] == [
        (1, "contaminated", 1),
        (2, "contaminated", 2),
    ]
    with pytest.raises(UserError, match="no text of 8 words"):
        prepare(texts=texts, decontaminate=[str(write("few.txt", "too few words"))])


def test_task_rows_of_every_layout_remove_their_documents(prepare, write, words):
    planted = [words(9) for _ in range(4)]
    rows = [
        {"query": f"Question: {planted[0]}\nAnswer:", "choices": ["yes", "no"], "gold": 0},
        {"sentence_good": planted[1], "sentence_bad": words(9), "UID": "agreement"},
        {"context": planted[2], "continuation": "word"},
        {"question": planted[3], "answer": "#### 4"},
    ]
    task = write("task.jsonl", "\n".join(map(json.dumps, rows)))
    texts = [f"{words(50)} {text} {words(50)}" for text in [*planted, words(9), words(9)]]
    log = prepare(texts=texts, decontaminate=[str(task)]).read_log()
    assert [(row["line"], row["matched"]["line"]) for row in log] == [(1, 1), (2, 2), (3, 3), (4, 4)]


def test_a_hellaswag_row_removes_its_c4_page_and_no_other(prepare, corpora):
    pages = list(read_documents([str(corpora / "c4_en_1000.jsonl")], DataConfig()))
    benchmark = corpora / "hellaswag_200.jsonl"
    row = json.loads(benchmark.read_bytes().splitlines()[41])
    pages[500] += f"\n{row['ctx']} {row['endings'][int(row['label'])]}\nThanks for reading."
    (dropped,) = prepare(texts=pages, decontaminate=[str(benchmark)]).read_log()
    assert (dropped["line"], dropped["reason"], dropped["matched"]["line"]) == (501, "contaminated", 42)
