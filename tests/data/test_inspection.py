import pytest

import minigpt
from tests.data.test_manifest import downgrade_to_version_1


@pytest.fixture
def texts(write, words):
    texts = {"large.txt": words(3000), "small.txt": words(400), "tiny.txt": words(30)}
    for name, text in (texts | {"tiny2.txt": texts["tiny.txt"], ".hidden": "x"}).items():
        write(f"text/{name}", text)
    return texts


@pytest.mark.parametrize("tokenizer", [{"kind": "char"}, {"kind": "bpe", "vocab_size": 300}])
def test_the_range_of_a_source_holds_its_text(prepare, texts, tmp_path, tokenizer):
    dataset = prepare(tmp_path / "text", tokenizer=tokenizer, test_fraction=0.1).dataset
    decoded = dict.fromkeys(texts, "")
    for entry in sorted(dataset.iterate_source_ranges(), key=lambda entry: entry.split == "val"):
        ids = dataset.split(entry.split).read(entry.start, entry.start + entry.tokens)
        decoded[entry.source.rpartition("/")[2]] += dataset.tokenizer.decode(
            ids[ids != dataset.tokenizer.eot_id]
        )
    assert decoded == texts


def test_inspecting_text_writes_nothing_and_equals_inspecting_its_run(texts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = {"tokenizer.kind": "char"}
    preview = minigpt.inspect("text", settings=settings)
    assert [path.name for path in tmp_path.iterdir()] == ["text"]
    assert [source["source"].rpartition("/")[2] for source in preview.data["sources"]] == list(texts)
    assert all(words in preview.text for words in ("exact_duplicate: ", "tiny2.txt", "hidden: "))
    for example in preview.data["examples"]:
        assert example["text"][:100] in texts[example["source"].rpartition("/")[2]]

    summary = minigpt.prepare("text", settings=settings)
    share = preview.data["sources"][0]["tokens"]["train"] / summary.data["tokens"]["train"]
    assert f"large.txt is {share:.0%} of the training tokens" in summary.text
    for path in ("runs/text", "runs/text/data"):
        assert minigpt.inspect(path).data | {"folder": None} == preview.data
    downgrade_to_version_1(tmp_path / "runs/text/data")
    old = minigpt.inspect("runs/text")
    assert (old.data["sources"], old.data["tokens"]) == ([], preview.data["tokens"])
    assert old.data["examples"][0]["text"] == preview.data["examples"][0]["text"]
