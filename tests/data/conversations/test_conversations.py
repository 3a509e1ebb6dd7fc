import csv
import gzip
import json
import zipfile

import pyarrow
import pyarrow.parquet
import pytest

from minigpt import UserError
from minigpt.config import DataConfig
from minigpt.data.conversations.build import prepare_conversations
from minigpt.data.conversations.dataset import get_conversation_path, open_conversations
from minigpt.data.conversations.layouts import parse_conversation
from minigpt.data.conversations.reader import detect_method
from minigpt.data.conversations.summary import summarize_conversations
from tests.chat_models import build_chat_tokenizer, build_messages, write_conversations

PAIRS = [{"question": f'Is {index}, "naïve"\nor not?', "answer": f"It is {index}."} for index in range(20)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def prepare_file(path, max_length=256, method="sft", **settings):
    data, base = DataConfig(sources=[str(path)], **settings), (build_chat_tokenizer(), max_length)
    options = {"method": method, "ignore": [], "expected_fingerprint": None, "yes": False}
    return prepare_conversations(data, path.parent / "data", lambda: base, **options)


def decode_split(dataset, split):
    examples = dataset.splits[split]
    return [
        dataset.tokenizer.decode(examples.get_conversation(index)[0].tolist())
        for index in range(len(examples))
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": build_messages("Q\n\nC", "A")},
        {"messages": json.dumps(build_messages("Q\n\nC", "A"))},
        {"messages": build_messages([{"type": "text", "text": "Q\n\nC"}], "A")},
        {"conversations": [{"from": "human", "value": "Q\n\nC"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "C", "output": "A"},
        {"instruction": "Q", "context": "C", "response": "A"},
        {"prompt": "Q\n\nC", "completion": "A", "messages": None},
        {"prompt": build_messages("Q\n\nC"), "completion": [{"role": "assistant", "content": "A"}]},
        {"prompt": "Q\r\n\r\nC", "response": "A"},
        {"instruction": "Q\n\nC", "input": float("nan"), "output": "", "response": "A"},
        {"Question ": "Q\n\nC", "Answer": "A"},
    ],
)
def test_every_layout_gives_the_same_messages(row):
    assert parse_conversation(row) == build_messages("Q\n\nC", "A")


def test_every_file_format_gives_the_same_tokens(tmp_path):
    expected = prepare_file(write_rows(tmp_path / "a.jsonl", PAIRS)).fingerprint
    (tmp_path / "a.json").write_text(json.dumps(PAIRS, indent=1))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((tmp_path / "a.jsonl").read_bytes()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    saves = {"a.CSV": ("utf-8-sig", ","), "b.csv": ("utf-8", ";"), "a.tsv": ("utf-16", "\t")}
    for name, (encoding, delimiter) in saves.items():
        with (tmp_path / name).open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([PAIRS[0], *map(dict.values, PAIRS)])
    for name in ("a.json", "a.jsonl.gz", "a.parquet", *saves):
        assert detect_method(DataConfig(sources=[str(tmp_path / name)]), yes=False) == "sft"
        assert prepare_file(tmp_path / name).fingerprint == expected, name


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "Q"}, "not a conversation"),
        ({"messages": [{"role": "robot", "content": "A"}]}, "role 'robot'"),
        ({"messages": "[{"}, "not a JSON list"),
        ({"prompt": "Q", "completion": {"a": 1}}, "expected text"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(tmp_path, row, message):
    with pytest.raises(UserError, match=rf"a\.jsonl, line 3: .*{message}"):
        prepare_file(write_rows(tmp_path / "a.jsonl", [*PAIRS[:2], row]))


def test_the_method_follows_the_rows(tmp_path):
    def detect_rows(row, **settings):
        data = DataConfig(sources=[str(write_rows(tmp_path / "a.jsonl", [row]))], **settings)
        return detect_method(data, yes=False)

    assert detect_rows({"text": "A"}) == detect_rows(PAIRS[0], template="{question}") == "text"
    with pytest.raises(UserError, match=r"neither a conversation nor a text.*'query', 'reply'"):
        detect_rows({"query": "Q", "reply": "A"})


def test_duplicates_are_dropped_and_a_prompt_stays_in_one_split(tmp_path):
    rows = [
        {"prompt": prompt, "completion": f"A{reply}"}
        for index in range(60)
        for reply, prompt in ((0, f"Q {index}?"), (0, f"Q {index}?"), (1, f"q  {index}"))
    ]
    dataset = prepare_file(write_rows(tmp_path / "a.jsonl", rows), val_fraction=0.2, test_fraction=0.2)
    assert dataset.metadata.dropped_counts == {"duplicate": 60}
    prompts = [
        {text.split("<|turn|>")[0].split()[-1].rstrip("?") for text in decode_split(dataset, split)}
        for split in ("train", "val", "test")
    ]
    assert all(prompts) and sum(map(len, prompts)) == 60


def test_added_rows_move_no_training_row_to_validation(tmp_path):
    before, after = (prepare_file(write_conversations(tmp_path / f"{n}.jsonl", n)) for n in (50, 200))
    assert set(decode_split(before, "train")) <= set(decode_split(after, "train"))


def test_a_prompt_of_the_validation_files_is_not_trained_on(tmp_path):
    held_out = write_rows(tmp_path / "val.jsonl", [PAIRS[0] | {"answer": "Another."}])
    dataset = prepare_file(write_rows(tmp_path / "a.jsonl", PAIRS), val_files=[str(held_out)])
    assert {split: len(examples) for split, examples in dataset.splits.items()} == {"train": 19, "val": 1}
    assert dataset.metadata.dropped_counts == {"prompt_in_held_out_file": 1}


def test_rows_whose_labels_are_all_truncated_are_dropped_and_counted(tmp_path):
    rows = [{"prompt": "the " * 200, "completion": "A"}, {"prompt": "Q", "completion": "the " * 200}]
    path = write_rows(tmp_path / "a.jsonl", [*rows, {"prompt": "Why", "completion": " "}, *PAIRS])
    metadata = prepare_file(path, max_length=80).metadata
    assert metadata.dropped_counts == {"reply_beyond_max_length": 1, "no_reply": 1}
    assert metadata.truncated_count == 1
    with pytest.raises(UserError, match=r"finetune\.max_length, which is 4"):
        prepare_file(path, max_length=4)


def test_exactly_the_replies_and_their_end_tokens_are_marked(tmp_path):
    rows = [{"messages": build_messages(f"Q{index}", "A", "<|turn|>", "B", system="S")} for index in range(4)]
    summary = summarize_conversations(prepare_file(write_rows(tmp_path / "a.jsonl", rows)), 1)
    assert [part["text"] for part in summary.data["examples"][0] if part["trained"]] == [
        "A<|turn|>",
        "B<|turn|>",
    ]
    assert "⟦A<|turn|>⟧" in summary.text


def test_stored_conversations_open_and_damage_is_refused(tmp_path):
    dataset = prepare_file(write_conversations(tmp_path / "a.jsonl"))
    dataset.save_file()
    assert open_conversations(dataset.directory, dataset.fingerprint).fingerprint == dataset.fingerprint
    path = get_conversation_path(dataset.directory, dataset.fingerprint)
    content = path.read_bytes()
    path.write_bytes(content[:-3000] + bytes(200) + content[-2800:])
    with pytest.raises(UserError, match="damaged"):
        open_conversations(dataset.directory, dataset.fingerprint)


def test_a_directory_may_hold_one_conversation_in_each_json_file(tmp_path):
    (tmp_path / "chats").mkdir()
    for index in range(4):
        messages = build_messages(f"Q{index}", "A", "Why", "B")
        (tmp_path / f"chats/{index}.json").write_text(
            json.dumps({"messages": messages} if index % 2 else messages)
        )
    dataset = prepare_file(tmp_path / "chats")
    assert dataset.metadata.read_count == 4
    assert all(text.endswith("B<|turn|>") for text in decode_split(dataset, "train"))


def test_a_repository_with_a_few_conversations_and_broken_json_is_text(tmp_path, prose):
    (tmp_path / "README.md").write_bytes(prose.read_bytes())
    (tmp_path / "tsconfig.json").write_text('{\n// a comment\n"strict": true}')
    write_rows(tmp_path / "fixture.json", PAIRS[:1])
    assert detect_method(DataConfig(sources=[str(tmp_path)]), yes=False) == "text"


def test_one_conversation_in_a_json_object_keeps_its_system_prompt(tmp_path):
    for index in range(2):
        turns = [{"from": "human", "value": f"Q{index}"}, {"from": "gpt", "value": "A"}]
        (tmp_path / f"{index}.json").write_text(json.dumps({"system": "Be exact.", "conversations": turns}))
    assert "Be exact." in decode_split(prepare_file(tmp_path / "*.json"), "train")[0]


def test_a_greeting_and_a_frequent_prompt_do_not_decide_the_split(tmp_path):
    greeting = [{"role": "system", "content": "S"}, {"role": "assistant", "content": "Hello"}]
    rows = [
        {"messages": greeting + build_messages("Hi" if index > 9 else f"Q{index}", f"A{index}")}
        for index in range(50)
    ]
    dataset = prepare_file(write_rows(tmp_path / "a.jsonl", rows), val_fraction=0.99)
    assert len(dataset.splits["val"]) == 9


def test_a_conversation_ends_before_its_first_empty_reply(tmp_path):
    rows = [{"messages": build_messages(f"Q{index}", "A", "Why", "", "Why", "B")} for index in range(3)]
    assert decode_split(prepare_file(write_rows(tmp_path / "a.jsonl", rows)), "train")[0].endswith(
        "\nA<|turn|>"
    )


def test_a_test_pattern_that_matches_no_archive_member_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_rows(tmp_path / "test.jsonl", PAIRS), "test.jsonl")
    with pytest.raises(UserError, match=r"data\.test_files names tset"):
        prepare_file(tmp_path / "a.zip", test_files=["tset.jsonl"])
